"""Loads or borrows a transformers model, and runs it without leaving a trace on it."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.utils import find_adapter_config_file, is_peft_available

from tokengym.errors import UsageError, unknown_name

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()
_loading = threading.Lock()
"""transformers patches its classes while it loads. Two loads at once leave every later model's weights untied."""


class CausalLM:
    """A view of a model as it is now. Make a new one after modules are added or moved."""

    def __init__(self, module: nn.Module) -> None:
        self.module = _unwrap(module)
        modules = list(self.module.modules())
        core: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
        if core is None or core.get_output_embeddings() is None or core.config.is_encoder_decoder:
            raise UsageError(
                f"{type(module).__name__} is not a causal language model. Give a name, a folder, or what "
                "AutoModelForCausalLM or AutoModelForImageTextToText loads, with or without PEFT adapters."
            )
        self.core = core
        self.config = core.config.get_text_config(decoder=True)
        self.name: str = core.name_or_path
        self.vocab_size: int = core.get_input_embeddings().weight.shape[0]
        self.device: torch.device = core.get_input_embeddings().weight.device
        self.max_context = _max_context(self.config)
        self.accepts = set(inspect.signature(type(core).forward).parameters)
        self.image_token_id: int | None = getattr(core.config, "image_token_id", None)
        media = (getattr(core.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        self.placeholder_ids = tuple(token for token in media if isinstance(token, int))
        self.rope_index: Callable[..., Any] | None = getattr(core.base_model, "get_rope_index", None)
        """For a model with M-RoPE, its own function that gives the positions of a prompt with images."""
        self._parameters = list(self.module.parameters())
        self._states = [vars(m) for m in modules]
        self._lock = _locks.setdefault(core, threading.RLock())

    @property
    def computes_in_float32(self) -> bool:
        autocast = hasattr(self.module, "_original_forward")  # accelerate's mixed precision
        # A GPU may round float32 products to TF32.
        return self.device.type == "cpu" and not autocast and all(p.element_size() >= 4 for p in self._parameters)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the block in eval mode without gradients, and then restore each submodule's mode."""
        # Not inference_mode: a buffer made under it would break the trainer's next backward pass.
        with self._lock, torch.no_grad():
            training = [state for state in self._states if state["training"]]
            for state in training:
                state["training"] = False
            try:
                yield
            finally:
                for state in training:
                    state["training"] = True

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def logits(self, token_ids: list[int], positions: list[int], **inputs: Any) -> Tensor:
        """Run one forward pass without a cache, and return the logits that follow each of `positions`."""
        ids, wanted = self.tensor([token_ids]), self.tensor(positions)
        # Prompt tuning puts tokens of its own in front, so there positions count from the end.
        if "logits_to_keep" in self.accepts and not self.has_virtual_tokens:
            logits: Tensor = self.module(input_ids=ids, use_cache=False, logits_to_keep=wanted, **inputs).logits[0]
            return logits
        every: torch.Tensor = self.module(input_ids=ids, use_cache=False, **inputs).logits[0]
        return every[wanted.to(every.device) - len(token_ids)]

    @property
    def has_virtual_tokens(self) -> bool:
        return bool(getattr(getattr(self.module, "active_peft_config", None), "is_prompt_learning", False))


def load(source: str | PathLike[str], device: Any = None, dtype: Any = None) -> nn.Module:
    """Load a model. By default it goes on CUDA in the checkpoint's precision, or else on the CPU in float32."""
    try:
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"Cannot use device {str(device)!r}: {error}") from error
    if isinstance(dtype, str) and dtype != "auto" and dtype not in DTYPES:
        raise unknown_name("dtype", dtype, [*DTYPES, "auto"])
    dtype = DTYPES.get(dtype, dtype) or (torch.float32 if device.type == "cpu" else "auto")
    name = str(Path(source).expanduser()) if str(source).startswith("~") else str(source)
    try:
        with _loading:
            module: nn.Module = _auto_class(name).from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # The hub, safetensors and transformers each have errors of their own.
        raise UsageError(f"Cannot load the model {name!r}; give a Hugging Face name or a folder. {error}") from error
    return module.to(device)


def _auto_class(name: str) -> Any:
    """Return the class that loads a model whole, with its vision encoder if it has one."""
    adapter = None
    if is_peft_available() and find_adapter_config_file(name) and not Path(name, "config.json").exists():
        import peft

        adapter, name = name, peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if sees and (text_only := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
        # Such a model loads either way. Its files may lack the encoder, and an adapter fits only the modules it names.
        sees = text_only.__name__ not in (config.architectures or ())
        if sees and adapter:
            sees = any("language_model" in key for key in peft.load_peft_weights(adapter, device="cpu"))
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


_WRAPPED = {"module", "_orig_mod"}
"""The names under which DDP and torch.compile hold the real module."""


def _unwrap(module: Any) -> nn.Module:
    """Strips wrappers that would talk to other ranks, or compile again, on each forward pass."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model must be a name, a folder or a torch module, not {type(module).__name__}.")
    while not isinstance(module, PreTrainedModel) and (inner := dict(module.named_children()).keys() & _WRAPPED):
        module = module.get_submodule(inner.pop())
    if any(hasattr(p, "ds_id") or hasattr(p, "device_mesh") or hasattr(p, "_fqns") for p in module.parameters()):
        raise UsageError(
            "This model's weights are sharded over processes (FSDP, ZeRO-3 or tensor parallelism), and the local "
            "engine needs them whole. Serve the model with vLLM and use Policy.vllm."
        )
    unwrapped: nn.Module = module
    return unwrapped


def _max_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length every position is encoded anew, so no one pass gives the earlier tokens' logprobs.
        return int(rope["original_max_position_embeddings"])
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)
