"""Finds a tokenizer and a chat template from what a user typed. A mistake is a UsageError that names it."""

import os
from pathlib import Path
from typing import Any

from tokengym.errors import UsageError


def load_tokenizer(source: Any) -> Any:
    """The tokenizer of a Hub model or a folder. A tokenizer is returned as it is, and a processor gives its own."""
    if not isinstance(source, str | os.PathLike):
        tokenizer = getattr(source, "tokenizer", source) if not hasattr(source, "backend_tokenizer") else source
        if not hasattr(tokenizer, "convert_tokens_to_ids"):
            raise UsageError(f"A tokenizer is a model's name, a folder or a transformers tokenizer, not {source!r}.")
        return tokenizer
    name = os.path.expanduser(source)
    if Path(name).is_file():
        name = str(Path(name).parent)
    elif not Path(name).is_dir() and (name.startswith((".", "/")) or name.count("/") > 1 or not name):
        raise UsageError(f"There is no tokenizer at {name!r}: the folder does not exist.")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many kinds, a bare Exception among them.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load a tokenizer from {name!r}: {reason}\n"
            "Set `tokenizer` (--tokenizer) to a model on the Hugging Face Hub, or to a folder with a tokenizer.json."
        ) from error


def load_template(source: str | os.PathLike[str] | None) -> str | None:
    """A template's text, from the text itself or from a file."""
    if source is None or (isinstance(source, str) and ("{{" in source or "{%" in source)):
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the chat template {str(source)!r}: {error}") from None
