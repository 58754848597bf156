"""Finds a tokenizer and a chat template from what a user typed. A mistake is a UsageError that names it."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokengym.environments.tasks.text_files import read_text
from tokengym.errors import UsageError
from tokengym.sdk.templates.tokenizer import pretrained

_WAY_OUT = "Set `tokenizer` (--tokenizer) to a model on the Hugging Face Hub, or to a folder with a tokenizer.json."
_PLACEHOLDER_KEYS = [
    *(f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")),
    "vision_start_token_id",  # by which some trainers find images
]


def load_tokenizer(source: Any) -> Any:
    """Load a Hub model's or a folder's tokenizer. A tokenizer is returned as it is, and a processor gives its own."""
    if not isinstance(source, str | os.PathLike):
        tokenizer = source if hasattr(source, "convert_tokens_to_ids") else getattr(source, "tokenizer", None)
        if not hasattr(tokenizer, "convert_tokens_to_ids"):
            raise UsageError(
                f"A tokenizer is a name, a folder or a transformers tokenizer, not {type(source).__name__}."
            )
        return tokenizer
    name = _name(source)
    try:
        return pretrained.from_pretrained(name)
    except ValueError as error:
        raise _cannot_load(error) from error


def load_light_tokenizer(source: Any) -> Any:
    """Load as much of a tokenizer as playing needs, without making this process import torch.

    transformers imports torch wherever it finds it, which costs seconds and hundreds of megabytes. So unless torch is
    here already, a child process that cannot see it does the loading.
    """
    if isinstance(source, LightTokenizer):
        return source
    if not isinstance(source, str | os.PathLike) or "torch" in sys.modules:
        return load_tokenizer(source)
    return _load_in_child(_name(source))


def _load_in_child(name: str) -> "LightTokenizer":
    # transformers notes once whether torch is there, so hiding it in this process would hide it for good.
    command = [sys.executable, "-P", pretrained.__file__, name]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ)
    if done.returncode:
        raise _cannot_load(f"Cannot load a tokenizer from {name!r}: {done.stderr[-500:].decode(errors='replace')}")
    _, line, backend = done.stdout.rsplit(b"\n", 2)
    if "error" in (parts := json.loads(line)):
        raise _cannot_load(parts["error"])
    return LightTokenizer(Tokenizer.from_buffer(backend), **parts)


@dataclass
class LightTokenizer:
    """The parts of a transformers tokenizer that a chat format reads, under the same names."""

    backend_tokenizer: Tokenizer
    name_or_path: str
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, Any]
    eos_token: str | None
    response_template: dict[str, Any] | None

    def convert_ids_to_tokens(self, id_: int) -> str | None:
        return self.backend_tokenizer.id_to_token(id_)

    def parse_response(self, text: str, prefix: str) -> Any:
        from transformers import PreTrainedTokenizerFast  # which, unlike AutoTokenizer, does not import torch

        whole = PreTrainedTokenizerFast(tokenizer_object=self.backend_tokenizer)
        whole.response_template = self.response_template
        return whole.parse_response(text, prefix=prefix)


def _name(source: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(source)
    if os.path.isfile(name):
        return str(Path(name).parent)
    if not os.path.isdir(name) and (name.startswith((".", "/")) or name.count("/") > 1 or not name):
        raise UsageError(f"There is no tokenizer at {name!r}: the folder does not exist.")
    return name


def _cannot_load(cause: object) -> UsageError:
    return UsageError(f"{cause}\n{_WAY_OUT}")


def load_stop_tokens(model: str) -> list[int]:
    """Read the end-of-sequence IDs of a Hub model or a folder, from where vLLM and Dynamo read them."""
    for name in "generation_config.json", "config.json":
        if (ids := load_config(model, name).get("eos_token_id")) is not None:
            return [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if isinstance(id_, int)]
    return []


def load_placeholder_tokens(model: str) -> list[int]:
    """Read the IDs that stand for an image, a video or a sound. A model that only reads text has none."""
    config = load_config(model, "config.json")
    return [id_ for key in _PLACEHOLDER_KEYS if isinstance(id_ := config.get(key), int)]


def load_config(model: str, name: str) -> dict[str, Any]:
    """Read one JSON file of a Hub model or a folder. One that is missing is empty, and so is a damaged one."""
    try:
        file = Path(model, name) if os.path.exists(model) else _hub_file(model, name)
        return dict(json.loads(read_text(file))) if file and file.is_file() else {}
    except Exception as error:  # the Hub's client has many kinds
        logging.getLogger("tokengym").warning(
            "Stop tokens and settings in %s of %s are not known: %s", name, model, error
        )
        return {}


def _hub_file(model: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(model, name))
    except RemoteEntryNotFoundError:
        return None


def load_template(source: str | os.PathLike[str] | None) -> str | None:
    """Return a template's text, from the text itself, a Jinja file, or a JSON file such as tokenizer_config.json."""
    if source is None or (isinstance(source, str) and _is_jinja(source)):
        return source
    template: Any = read_text(source)
    if Path(source).suffix == ".json":
        try:
            template = json.loads(template)["chat_template"]
            if isinstance(template, list):
                named = {entry["name"]: entry["template"] for entry in template}
                template = named.get("tool_use") or named["default"]
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{source} is not a JSON object with a `chat_template`.") from None
    if not (isinstance(template, str) and _is_jinja(template)):
        raise UsageError(f"{source} holds no Jinja chat template.")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
