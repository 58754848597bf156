"""Fingerprints the files that a run trains on, so that `--resume` can tell moved files from other ones."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*"),
)
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "adapter_config.json", *_TOKENIZER_FILES)
_TASK_SETTINGS = re.compile(r"(mix\..+\.)?task_file|validation\.tasks|warm_start\.(validation_)?data")
_BLOCKS, _BLOCK_BYTES = 4096, 4096


def fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a hash for each of the dotted settings that names a model, tokenizer, template or tasks on this disk."""
    files = {
        key: _files_of(key, os.path.expanduser(value)) for key, value in settings.items() if isinstance(value, str)
    }
    return {key: _hash(found) for key, found in files.items() if found}


def _files_of(key: str, path: str) -> list[Path]:
    """Return only the files that are loaded, since a model card or a log may change beside them."""
    if key in ("model", "teacher.model"):
        return _matching(path, _MODEL_FILES)
    if key == "tokenizer":
        return _matching(os.path.dirname(path) if os.path.isfile(path) else path, _TOKENIZER_FILES)
    if key == "policy.chat_template" or _TASK_SETTINGS.fullmatch(key):
        if os.path.isdir(path):
            return _matching(path, ["[!_]*.parquet", "step-*.jsonl.gz"])
        file = path if os.path.exists(path) else path.partition("#")[0]  # a workbook's sheet is `tasks.xlsx#name`
        return [Path(file)] if os.path.isfile(file) else []
    return []


def _matching(folder: str, patterns: Iterable[str]) -> list[Path]:
    found = {file for pattern in patterns for file in Path(folder).glob(pattern)}
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def _hash(files: Iterable[Path]) -> str:
    """Hash files with their sizes. Of a weight file, only about 4,096 evenly spaced blocks of 4 KiB are read."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            if path.suffix in (".safetensors", ".bin"):
                for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_BLOCK_BYTES))
            else:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
