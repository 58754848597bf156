"""Refuses new weights that are not a whole copy of the served model, with the same shapes and quantization.

An engine loads the tensors that it is given, keeps or zeroes the rest, and reports success. So the new folder is
compared with the checkpoint that the worker started from, and with its own config where that cannot be read.
"""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokengym.errors import UsageError
from tokengym.sdk.engines.base import ServedModel
from tokengym.sdk.policies.weights.checkpoint import Checkpoint, Tensor, read_served

_PLAIN_TYPES = {"F64", "F32", "BF16", "F16"}
"""An engine casts any of these to the type that it computes in."""
_ARCHITECTURE = (
    *("num_hidden_layers", "hidden_size", "vocab_size", "model_type", "rope_theta"),
    *("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"),
)
"""An engine keeps the served model's values for these, whatever a new folder's config says."""
_HEAD = "lm_head.weight"
_SYNONYMS = (
    (re.compile(r"^(model\.language_model|language_model\.model|backbone)\."), "model."),
    (re.compile(r"^(transformer|language_model)\."), ""),
    (re.compile(r"^model\.embedding\."), "model.embeddings."),
)
"""Releases of transformers save the same tensor under these different names."""
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|position_ids|attn\.bias|attention\.bias)$")
"""Old checkpoints hold these buffers, which an engine computes for itself."""
_TOWER = re.compile(r"(^|\.)(visual|(embed_)?(vision|audio)\w*|sound_\w+|multi_modal_projector|mm_projector|mlp1)\.")
_MTP = re.compile(r"(^|\.)mtp\w*\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_log = logging.getLogger("tokengym")


class WeightChecker:
    """Checks the folders of one policy. It remembers each served model, whose files may be gone by the next update."""

    def __init__(self) -> None:
        self._known: dict[ServedModel, Checkpoint] = {}
        self._first_seen: dict[str, Checkpoint | None] = {}

    def note_folder(self, source: str) -> None:
        """Read a served folder when play begins, since a trainer may later save its new weights over it."""
        if (path := os.path.realpath(source)) not in self._first_seen:
            self._first_seen[path] = read_served(source) if any(Path(source).glob("*.safetensors")) else None

    def check(self, new: Checkpoint, served: ServedModel) -> None:
        """Raise UsageError unless a worker that serves this model can take the new weights whole."""
        original = self._read(served, new)
        if original is not None:
            _check_quantized_alike(new, _quantization(original) is not None)
            _check_configs(new, original)
        elif served.is_quantized is not None:
            _check_quantized_alike(new, served.is_quantized)
        if original is not None and original.tensors:
            _check_tensors(new, original)
        else:
            _check_against_own_config(new)

    def remember(self, loaded: Checkpoint, served: ServedModel) -> None:
        """Note a folder that the workers took. It stands for their model from now on, if that cannot be read."""
        if served not in self._known or not self._known[served].tensors:
            self._known[served] = loaded
            _log.warning(
                "The weights of the served model cannot be read here, so %s was not compared with them. "
                "Later folders are compared with this one.",
                loaded.name,
            )

    def _read(self, served: ServedModel, new: Checkpoint) -> Checkpoint | None:
        source = served.source
        if source and (first_seen := self._first_seen.get(os.path.realpath(source))):
            return self._known.setdefault(served, first_seen)
        # A folder that was saved over the served one no longer shows what the worker loaded.
        if source and os.path.realpath(source) != os.path.realpath(new.name):
            is_current = served in self._known and not os.path.isdir(source)
            found = None if is_current else read_served(source, served.revision)
            if found is not None and (found.tensors or served not in self._known):
                self._known[served] = found
        return self._known.get(served)


def _check_quantized_alike(new: Checkpoint, is_server_quantized: bool) -> None:
    ours = _quantization(new)
    if is_server_quantized and not ours:
        raise UsageError(
            f"{new.name} holds plain weights, and the served model is quantized, so its scales would be lost. "
            "Quantize the new weights in the same way, or serve a plain checkpoint that this machine can read."
        )
    if ours and not is_server_quantized:
        raise UsageError(
            f"{new.name} holds quantized weights ({ours}), and the served model has plain ones. "
            "Save them as float32, bfloat16 or float16."
        )


def _check_configs(new: Checkpoint, original: Checkpoint) -> None:
    for key in _ARCHITECTURE:
        ours, theirs = _setting(new, key), _setting(original, key)
        if ours and theirs and ours != theirs:
            raise _another_model(new, original, f"its {key} is {ours}, not {theirs}")
    ours, theirs = _quantization_method(new), _quantization_method(original)
    if ours and theirs and ours != theirs:
        raise _another_model(new, original, f"it is quantized with {ours}, not {theirs}")
    if _has_tied_head(original) and _setting(new, "tie_word_embeddings") is False:
        raise _another_model(new, original, "it has a head of its own, and the served head is tied to the embedding")


def _check_tensors(new: Checkpoint, original: Checkpoint) -> None:
    ours, theirs = _required(new), _required(original)
    if _has_tied_head(original):
        ours.pop(_HEAD, None)
        theirs.pop(_HEAD, None)
    if missing := [theirs[name] for name in theirs.keys() - ours.keys()]:
        raise UsageError(
            f"{new.name} holds only part of the served model ({original.name}): it lacks {_some(missing)}. "
            "Save the whole model with `save_pretrained`, under the names that the served checkpoint has."
        )
    if extra := [ours[name] for name in ours.keys() - theirs.keys()]:
        raise _another_model(new, original, f"the server has no place for {_some(extra)}")
    pairs = {ours[name]: theirs[name] for name in ours}
    pairs |= {name: name for name in new.tensors.keys() & original.tensors.keys() if not _COMPUTED.search(name)}
    for our_name, their_name in sorted(pairs.items()):
        tensor, expected = new.tensors[our_name], original.tensors[their_name]
        if tensor.dtype != expected.dtype and not {tensor.dtype, expected.dtype} <= _PLAIN_TYPES:
            raise _another_model(new, original, f"{our_name} has the type {tensor.dtype}, not {expected.dtype}")
        if tensor.shape != expected.shape:
            raise _another_model(new, original, f"{our_name} is {tensor.shape}, not {expected.shape}")
    # These parts may be left out, and their names differ between releases, so their sizes are compared.
    their_sizes = _optional_sizes(original)
    for part, size in _optional_sizes(new).items():
        if their_sizes[part] not in (0, size):
            raise _another_model(new, original, f"its {part} has {size:,} values, not {their_sizes[part]:,}")


def _check_against_own_config(new: Checkpoint) -> None:
    """Refuse a folder that has fewer layers or parameters than its own config describes."""
    names = _required(new)
    present = {int(match[1]) for name in names if (match := _LAYER.search(name))}
    if present and (missing := set(range(_setting(new, "num_hidden_layers") or 0)) - present):
        raise UsageError(f"{new.name} holds only part of the model in its config.json: it lacks layer {min(missing)}.")
    if _quantization(new) or (described := _described_tensors(new)) is None:
        return
    if _HEAD not in _required(described):
        names.pop(_HEAD, None)
    ours = _size(new.tensors[name] for name in names.values())
    expected = _size(described.tensors[name] for name in _required(described).values())
    if ours < expected:
        raise UsageError(
            f"{new.name} holds only part of the model in its config.json: {ours:,} of its {expected:,} parameters."
        )


def _described_tensors(checkpoint: Checkpoint) -> Checkpoint | None:
    """Build the config's model with no weights, and list its parameters. Return None if that cannot be done here."""
    if not checkpoint.config.get("architectures"):
        return None
    try:
        import torch
        import transformers

        kind = getattr(transformers, checkpoint.config["architectures"][0])
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(checkpoint.config))
    except Exception:  # torch is missing, or the model has code of its own, which is never run
        return None
    return checkpoint._replace(tensors={name: Tensor("F32", list(p.shape)) for name, p in model.named_parameters()})


def _required(checkpoint: Checkpoint) -> dict[str, str]:
    """Map the usual name of each tensor that an update must bring to its name in this checkpoint."""
    required = {}
    for name in checkpoint.tensors:
        if not (_COMPUTED.search(name) or _optional_part(checkpoint, name)):
            usual = name
            for pattern, replacement in _SYNONYMS:
                usual = pattern.sub(replacement, usual)
            required[usual] = name
    return required


def _optional_part(checkpoint: Checkpoint, name: str) -> str | None:
    """Name the part that holds this tensor, if it is one that a trainer of text leaves out and an engine keeps."""
    if _TOWER.search(name):
        return "vision or audio tower"
    # DeepSeek and GLM save the head for multi-token prediction as one more layer.
    layer = _LAYER.search(name) if _setting(checkpoint, "num_nextn_predict_layers") else None
    if _MTP.search(name) or (layer and int(layer[1]) >= (_setting(checkpoint, "num_hidden_layers") or math.inf)):
        return "MTP head"
    return None


def _optional_sizes(checkpoint: Checkpoint) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if (part := _optional_part(checkpoint, name)) and not _COMPUTED.search(name):
            sizes[part] += _size([tensor])
    return sizes


def _has_tied_head(checkpoint: Checkpoint) -> bool:
    if (stated := _setting(checkpoint, "tie_word_embeddings")) is not None:
        return bool(stated)
    return bool(checkpoint.tensors) and _HEAD not in _required(checkpoint)


def _quantization(checkpoint: Checkpoint) -> str | None:
    """Say how the weights are quantized. The tensors decide, since a config outlives a conversion to plain weights."""
    matrices = [tensor for name, tensor in checkpoint.tensors.items() if not _COMPUTED.search(name)]
    types = {tensor.dtype for tensor in matrices if len(tensor.shape) > 1} - _PLAIN_TYPES
    if checkpoint.tensors and not types:
        return None
    return _quantization_method(checkpoint) or min(types, default=None)


def _quantization_method(checkpoint: Checkpoint) -> str | None:
    settings = _setting(checkpoint, "quantization_config")
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _setting(checkpoint: Checkpoint, key: str) -> Any:
    """Return a value of the config. A multimodal model keeps its language model's values in a section."""
    config = checkpoint.config
    text = config.get("text_config") or config.get("llm_config") or config
    if key in ("model_type", "rope_theta"):  # the whole model has a type of its own, and newer configs nest the other
        return text.get(key) or (text.get("rope_parameters") or {}).get(key)
    return config.get(key, text.get(key))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _some(names: list[str]) -> str:
    return min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1} more"


def _another_model(new: Checkpoint, original: Checkpoint, difference: str) -> UsageError:
    return UsageError(f"{new.name} holds another model than the one served ({original.name}): {difference}.")
