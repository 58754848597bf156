"""Reads a tokenizer with transformers. It also runs as a script, so it imports nothing of ours."""

import gc
import json
import os
import sys
from typing import Any

PARTS = "name_or_path", "chat_template", "special_tokens_map", "eos_token", "response_template"


def from_pretrained(name: str) -> Any:
    """Load a tokenizer, or raise a ValueError that has the cause in one line."""
    # A model's class may split text differently from its bare tokenizer.json.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            # Where mistral-common is installed, a Mistral model gets a class that has no chat template.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    except Exception as error:  # transformers and tokenizers raise many kinds, a bare Exception among them.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot load a tokenizer from {name!r}: {reason}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError(f"{name!r} holds no vocabulary.")
    return tokenizer


def _print_parts(name: str) -> None:
    """Print two lines of JSON for the parent process: the tokenizer's parts or an error, and then its backend."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers imports it wherever it finds it
    try:
        tokenizer = from_pretrained(name)
        parts, backend = {part: getattr(tokenizer, part, None) for part in PARTS}, tokenizer.backend_tokenizer.to_str()
    except ValueError as error:
        parts, backend = {"error": str(error)}, "null"
    sys.stdout.flush()
    sys.stdout.buffer.write(f"\n{json.dumps(parts)}\n{backend}".encode())


if __name__ == "__main__":
    gc.disable()  # Collecting garbage and unloading modules would take a quarter of this short life.
    _print_parts(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)
