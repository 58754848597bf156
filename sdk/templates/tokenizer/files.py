"""Reads common tokenizers straight from their files, since importing transformers would triple the time to start.

The result is the very backend and parts that AutoTokenizer gives, or None. Only what is listed here is read: any other
class, model type, setting, or version of transformers is left to transformers.
"""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CHECKED_VERSIONS = (5, 19), (5, 27)
"""The first and last transformers on which tests/sdk/test_tokenizer_files.py has passed."""

_AS_SAVED = None, "llama", "nemotron_h", "gpt_oss", "glm4_moe", "smollm3"
MODEL_TYPES = {
    "TokenizersBackend": _AS_SAVED,
    "PreTrainedTokenizerFast": _AS_SAVED,
    "GPT2Tokenizer": (None, "llama", "gpt2"),
    "Qwen2Tokenizer": (None, "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
}
"""For each class that a tokenizer may declare, the models for which AutoTokenizer takes it at its word."""

_OVERRULED_BY_NAME = "allenai/", "deepseek-ai/", "google/", "naver-clova-ix/", "salesforce/", "stepfun-ai/"
_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_DEFAULT_ROLES = {
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
_TOKEN_LISTS = "additional_special_tokens", "extra_special_tokens"
_MUST_BE_OFF = "add_prefix_space", "split_special_tokens"
_KNOWN_SETTINGS = {
    *(*_ROLES, *_TOKEN_LISTS, *_MUST_BE_OFF, "tokenizer_class", "added_tokens_decoder"),
    *("chat_template", "response_template"),
    # These reach neither the backend nor the parts.
    *("add_bos_token", "add_eos_token", "backend", "clean_up_tokenization_spaces", "errors", "is_local"),
    *("local_files_only", "model_input_names", "model_max_length", "padding_side", "vocab_size"),
}
_PLAIN_SPECIAL = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_OLD_FILES = "special_tokens_map.json", "added_tokens.json"
_FILES = "config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja", *_OLD_FILES
_MORE_TEMPLATES = "additional_chat_templates"


class _Saved(msgspec.Struct):
    added_tokens: list[dict[str, Any]]


def read_tokenizer(name: str) -> tuple[Tokenizer, dict[str, Any]] | None:
    """The backend and the parts of a Hub model or a folder."""
    try:
        _require(CHECKED_VERSIONS[0] <= _transformers_version() <= CHECKED_VERSIONS[1])
        _require(not name.lower().startswith(_OVERRULED_BY_NAME))
        folder = Path(name if os.path.isdir(name) else _download(name))
        settings = _settings(folder)
        return _backend(folder, settings), _parts(folder, settings) | {"name_or_path": name}
    except Exception:  # Whatever is wrong or unusual, transformers reads it or names the cause.
        return None


def _require(is_known: object) -> None:
    if not is_known:
        raise NotImplementedError


def _transformers_version() -> tuple[int, ...]:
    spec: Any = importlib.util.find_spec("transformers")
    (version,) = re.findall(rb'\n__version__ = "(\d+)\.(\d+)\.\d+"', Path(spec.origin).read_bytes())
    return tuple(map(int, version))


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    return snapshot_download(name, allow_patterns=[*_FILES, f"{_MORE_TEMPLATES}/*"], tqdm_class=Silent)


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    model = json.loads(file.read_text("utf-8")) if (file := folder / "config.json").exists() else {}
    _require(model.get("model_type") in MODEL_TYPES[settings["tokenizer_class"]])
    _require(model.keys().isdisjoint({"model_name", "configuration_files"}))
    _require(settings.keys() <= _KNOWN_SETTINGS and not any(map(settings.get, _MUST_BE_OFF)))
    _require("added_tokens_decoder" in settings or not any((folder / file).exists() for file in _OLD_FILES))
    return _DEFAULT_ROLES.get(settings["tokenizer_class"], {}) | settings


def _backend(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    saved = (folder / "tokenizer.json").read_bytes()
    backend = Tokenizer.from_buffer(saved)
    _require(backend.padding is None and backend.truncation is None)

    # transformers adds the tokens that the settings name, so each must be there already, just as it would be added.
    added = {str(id_): token.__getstate__() for id_, token in backend.get_added_tokens_decoder().items()}
    listed = {str(token.pop("id")): token for token in msgspec.json.decode(saved, type=_Saved).added_tokens}
    _require(added == listed == settings.get("added_tokens_decoder", listed))
    _require(backend.get_vocab_size(with_added_tokens=False) > len(added))
    lists = [settings.get(key) or [] for key in _TOKEN_LISTS]
    _require(all(isinstance(tokens, list) for tokens in lists))
    plain = {token["content"] for token in added.values() if token.items() >= _PLAIN_SPECIAL.items()}
    _require(plain.issuperset([*_roles(settings).values(), *lists[0], *lists[1]]))

    if settings["tokenizer_class"] in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        _split_as_the_class_does(backend, is_qwen=settings["tokenizer_class"] == "Qwen2Tokenizer")
    if backend.post_processor is None:
        backend.post_processor = processors.TemplateProcessing("$A:0", "$A:0 $B:1", [])
    return backend


def _split_as_the_class_does(backend: Any, is_qwen: bool) -> None:
    """These classes keep the file's vocabulary and merges, and ignore how it splits text."""
    bpe = backend.model
    _require(isinstance(bpe, models.BPE) and bpe.dropout is None and bpe.unk_token is None)
    _require(not (bpe.fuse_unk or bpe.byte_fallback or bpe.ignore_merges))
    _require(not (bpe.continuing_subword_prefix or bpe.end_of_word_suffix))
    _require(isinstance(backend.normalizer, normalizers.NFC) if is_qwen else backend.normalizer is None)
    bpe.continuing_subword_prefix = bpe.end_of_word_suffix = ""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not is_qwen)
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes]) if is_qwen else to_bytes
    backend.decoder = decoders.ByteLevel()


def _parts(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    _require(isinstance(template, str | None) and not (folder / _MORE_TEMPLATES).exists())
    return {
        "chat_template": template,
        "special_tokens_map": _roles(settings),
        "eos_token": settings.get("eos_token"),
        "response_template": settings.get("response_template"),
    }


def _roles(settings: dict[str, Any]) -> dict[str, str]:
    return {role: settings[role] for role in _ROLES if settings.get(role) is not None}
