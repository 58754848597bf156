"""Notices that a live module's weights have changed, by reading them.

A sample of each tensor is read before every token, and every weight before a new turn. torch's version counters are not
enough, since a fused optimizer, a write through `.data` and a switch of adapter do not change them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLED = 64
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightsWatch:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._checksums: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._samples: list[list[Tensor]] = []
        self._adapted: list[Any] = []
        self._glimpse: tuple[list[Any], list[Any], list[Tensor]] = [], [], []

    def has_changed(self, thorough: bool) -> bool:
        """Tell whether the weights have changed since the last call.

        The usual check is nearly free, and sees a write to a whole tensor. A `thorough` one sees a write to a single
        weight too, and costs about as much as one token's forward pass.
        """
        writes, adapters, samples = self._glance()
        changed = adapters != self._glimpse[1] or _differ(samples, self._glimpse[2])
        # A write need not change a value: peft writes to stacked experts in every forward pass.
        if changed or thorough or writes != self._glimpse[0]:
            before = self._checksums
            self._read()
            changed |= _differ(before, self._checksums)
        return changed

    def _glance(self) -> tuple[list[Any], list[Any], list[Tensor]]:
        """Return the marks that writes leave on the tensors, the state of the adapters, and a sample of the values."""
        writes = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in self._tensors]  # noqa: SLF001
        adapters = [
            (layer.disable_adapters, *layer.active_adapters, *layer.scaling.values()) for layer in self._adapted
        ]
        return writes, adapters, [torch.cat(views) for views in self._samples]

    def _read(self) -> None:
        modules = list(self._module.modules())
        self._adapted = [m for m in modules if "_disable_adapters" in vars(m) and "scaling" in vars(m)]
        self._tensors = [t for t in dict.fromkeys(_saved(modules)) if type(t.detach()) is Tensor and not t.is_meta]
        # The weights are summed as integers, since a float sum would round a change away or become NaN.
        bits = [t.detach()[None].view(_BITS[t.element_size()]) for t in self._tensors]
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in bits:
            alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._samples = [[t.reshape(-1)[:: t.numel() // _SAMPLED | 1] for t in group] for group in alike.values()]
        self._glimpse = self._glance()
        self._checksums = [torch.cat([t.sum(-1, dtype=t.dtype).flatten() for t in group]) for group in alike.values()]


def _saved(modules: list[nn.Module]) -> Iterable[Tensor]:
    """Yield the tensors that a checkpoint holds. Other buffers, such as RoPE's, may change in an ordinary pass."""
    for module in modules:
        yield from module.parameters(recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:  # noqa: SLF001
                yield buffer


def _differ(old: list[Tensor], new: list[Tensor]) -> bool:
    return len(old) != len(new) or not all(map(torch.equal, old, new))
