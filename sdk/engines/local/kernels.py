"""Gives a pass's float32 linear layers to oneDNN, which on AVX-512 is faster than torch's usual choice, MKL.

The products are still float32, and read the weights where they lie. Only the calling thread is affected.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tokengym.sdk.engines.local.model import CausalLM

# Below these, the detour costs more than it saves.
_MIN_WIDTH = 512
_MIN_ROWS = 16
_MIN_WEIGHTS = 1 << 16

_FEW_ROWS = 64


def fast_kernels(model: CausalLM, tokens: int) -> AbstractContextManager[Any]:
    """Return a context that uses oneDNN, if that is faster for a pass over this many tokens without gradients."""
    pays = tokens >= _MIN_ROWS and getattr(model.config, "hidden_size", 0) >= _MIN_WIDTH
    applies = model.device.type == "cpu" and model.core.dtype == torch.float32
    return _OneDnnLinear() if pays and applies and _has_onednn() else nullcontext()


def _has_onednn() -> bool:
    is_on = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return bool(is_on) and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits(*args):
            return _linear(*args)
        return func(*args, **kwargs or {})


def _suits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        _is_plain(states)
        and _is_plain(weight)
        and (bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and weight.dim() == 2
        and weight.numel() >= _MIN_WEIGHTS
        and states.shape[:-1].numel() >= _MIN_ROWS
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.is_cpu


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = states.flatten(0, -2)
    count = len(rows)
    # oneDNN keeps nearly a megabyte of code for each shape, so rows are padded to one of 16 sizes for each doubling.
    if missing := -count % max(16, 1 << count.bit_length() >> 5):
        rows = nn.functional.pad(rows, (0, 0, 0, missing))
    if count > _FEW_ROWS:
        result = _product(rows, weight, bias)[:count]
    else:  # It first rearranges its second operand, so that should be the small one.
        result = _product(weight, rows).T[:count].contiguous()
        result = result if bias is None else result.add_(bias)
    return result.view(*states.shape[:-1], -1)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")  # noqa: SLF001
    return product
