"""Reads what a saved model holds, from a folder or from the Hub: its config, and each tensor's type and shape.

Only the files' headers are read. A folder that a worker could not load is refused, since a failed load can kill vLLM.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tokengym.errors import UsageError

_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "_fsdp_wrapped_module.", "base_model.model.")
_TORCH_TYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TORCH_TYPES |= {"float8_e4m3fn": "F8_E4M3", "int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class Tensor(NamedTuple):
    dtype: str
    """The type as safetensors names it, such as BF16."""
    shape: list[int]


class Checkpoint(NamedTuple):
    name: str
    """The folder, or the name on the Hub."""
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """This is empty for a served model of which only the config could be read."""


def read_folder(folder: Path) -> Checkpoint:
    """Read a saved model. Refuse a folder that holds something else, or that has a missing or damaged file."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {problem}. Give the folder that `model.save_pretrained` wrote.")
    if not (folder / "config.json").is_file() and (folder / "adapter_config.json").is_file():
        raise UsageError(f"{folder} holds an adapter. Call `load_adapter`, or save `model.merge_and_unload()`.")
    tensors = _read_tensors(folder)
    config = _read_json(folder / "config.json")
    for name in tensors:
        if name.startswith(_WRAPPER_PREFIXES) or "._orig_mod." in name or ".base_layer." in name:
            raise UsageError(f"{folder} has a wrapper's names, such as {name}. Unwrap the model before saving it.")
    return Checkpoint(str(folder), config, tensors)


def check_adapter(folder: Path) -> None:
    """Refuse a folder that does not hold a whole, readable PEFT adapter."""
    if not (folder / "adapter_config.json").is_file():
        whole = (folder / "config.json").is_file()
        problem = "holds a whole model, which is for `update_weights`" if whole else "has no adapter_config.json"
        raise UsageError(f"{folder} {problem}. Give the folder that a PEFT model's `save_pretrained` wrote.")
    _read_json(folder / "adapter_config.json")
    _read_tensors(folder)


def read_served(name: str, revision: str | None = None) -> Checkpoint | None:
    """Read as much of a server's model as this machine can see. Return None if it cannot see even the config."""
    folder = Path(name) if os.path.isdir(name) else _hub_folder(name, revision)
    if folder is None:
        return None
    try:
        config = _read_json(folder / "config.json")
    except UsageError:
        return None
    try:
        tensors = _read_tensors(folder)
    except (UsageError, OSError):
        tensors = {} if os.path.isdir(name) else _hub_tensors(name, revision)
    return Checkpoint(name, config, tensors)


def _hub_folder(name: str, revision: str | None) -> Path | None:
    """Return the model's folder in the Hub's cache. It holds the config, and the weights if anyone has fetched them."""
    from huggingface_hub import hf_hub_download

    try:
        # A name with no owner is most likely one that the user made up for the server, so the Hub is not asked.
        offline = not _HUB_NAME.fullmatch(name)
        return Path(hf_hub_download(name, "config.json", revision=revision, local_files_only=offline)).parent
    except Exception:  # the Hub's client has many kinds
        return None


def _hub_tensors(name: str, revision: str | None) -> dict[str, Tensor]:
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(name, revision=revision).files_metadata.values()
    except Exception:  # the Hub's client has many kinds
        return {}
    return {key: Tensor(tensor.dtype, tensor.shape) for file in files for key, tensor in file.tensors.items()}


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    if not files:
        raise UsageError(f"{folder} holds no weights: it has no *.safetensors or pytorch_model*.bin file.")
    index = next(folder.glob(f"*{files[0].suffix}.index.json"), None)
    promised = _read_json(index).get("weight_map") if index else None
    if isinstance(promised, dict):
        files = [folder / name for name in sorted(set(map(str, promised.values())))]
    elif any("-of-" in file.name for file in files):
        raise UsageError(f"{folder} has shards but no index of them. Is it still being written?")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _read_pickle(file) if file.suffix == ".bin" else _read_safetensors(file)
        except ImportError:
            raise UsageError(f"{file} cannot be checked without torch. Install it, or save safetensors.") from None
        except Exception as error:  # safetensors, pickle and torch each have errors of their own
            raise UsageError(f"{file} cannot be read ({error}). Is it still being written?") from None
    if not tensors:
        raise UsageError(f"{folder} holds no weights: its files have no tensors.")
    if isinstance(promised, dict) and (missing := promised.keys() - tensors.keys()):
        raise UsageError(f"{folder} lacks {min(missing)}, which its index lists.")
    return tensors


def _read_safetensors(file: Path) -> dict[str, Tensor]:
    from safetensors import safe_open

    with safe_open(file, "numpy") as opened:
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {name: Tensor(part.get_dtype(), part.get_shape()) for name, part in slices.items()}


def _read_pickle(file: Path) -> dict[str, Tensor]:
    import torch

    tensors = {}
    for name, tensor in torch.load(file, map_location="meta", weights_only=True, mmap=True).items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors[name] = Tensor(_TORCH_TYPES.get(dtype, dtype), list(tensor.shape))
    return tensors


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} cannot be read ({error}). `model.save_pretrained` writes it.") from None
