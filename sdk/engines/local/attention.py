"""Attention for one row of tokens that belong to many sequences, whose keys and values lie in a shared pool.

It plugs into transformers' attention interface, so the rest of the model runs unchanged and with no padding. Which
key a query may see is decided by the model's own mask function, which is how sliding windows come out right.
"""

import math
import sys
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from transformers import AttentionInterface, AttentionMaskInterface

MAX_RUN = 256
"""The most queries in one `TokenRun`. With the two limits below, it bounds attention's temporary memory."""
_MAX_GROUP_KEYS = 1 << 15
_MAX_GROUP_SCORES = 1 << 18
_MIN_SHARED_KEYS = 512

MaskFunction = Callable[..., Tensor]
_current = threading.local()


class TokenRun(NamedTuple):
    """The last `size` tokens of a path through the pool, which sit at `offset` in the packed row."""

    size: int
    length: int
    offset: int
    path: "array[int]"


class Pool:
    """Keys and values by slot, as [heads, slots, width], for each attention call of a forward pass."""

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []
        self.slots = 0

    def grow(self, slots: int) -> None:
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = old.new_empty(old.shape[0], slots, old.shape[2])
                layer[index][:, : self.slots] = old
        self.slots = slots

    def write(self, layer: int, slots: Tensor, *states: Tensor) -> list[Tensor]:
        if layer == len(self.layers):
            self.layers.append([new.new_empty(new.shape[0], self.slots, new.shape[2]) for new in states])
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored.index_copy_(1, slots, new)
        return self.layers[layer]

    @property
    def bytes_per_slot(self) -> int:
        return sum(stored[:, 0].nbytes for layer in self.layers for stored in layer)


class _Group:
    """Runs of like shape, padded into one batch. The slots that all of them begin with are read once."""

    def __init__(self, runs: list[TokenRun], device: torch.device) -> None:
        sizes, lengths, offsets = np.array([run[:3] for run in runs]).T
        slots = np.frombuffer(b"".join([run.path for run in runs]), np.int64)
        starts = np.cumsum([0, *(len(run.path) for run in runs[:-1])])
        # Padding repeats a run's last key and query, so it never reads what was not written.
        table = slots[starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)]
        steps = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        shared = min(int((table == table[0]).all(0).cumprod().sum()), lengths.min() - 1)
        self.shared = shared if shared * (len(runs) - 1) >= _MIN_SHARED_KEYS else 0
        self.shape = steps.shape
        self.queries = torch.as_tensor((offsets[:, None] + steps).ravel(), device=device)
        self._positions = torch.as_tensor((lengths - sizes)[:, None] + steps, device=device)
        self._columns = torch.arange(table.shape[1], device=device)
        self._slots = [
            torch.as_tensor(part.ravel(), device=device) for part in (table[0, : self.shared], table[:, self.shared :])
        ]
        self._rows: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._biases: dict[MaskFunction, Tensor] = {}

    def bias(self, visible: MaskFunction) -> Tensor:
        """Return the mask as [runs, queries, 1, keys]. It is 0 where a query sees a key, and -inf elsewhere."""
        if visible not in self._biases:
            zero = self._columns[0]
            seen = visible(zero, zero, self._positions[:, :, None, None], self._columns)
            self._biases[visible] = torch.where(seen, 0.0, -math.inf)
        return self._biases[visible]

    def rows(self, stored: Tensor, repeats: int = 1) -> tuple[Tensor, Tensor]:
        """Return the indices of this group's keys in `stored.flatten(0, 1)`.

        The shared ones come as [heads, keys], and the rest as [heads, runs, repeats, keys].
        """
        heads, slots, _ = stored.shape
        if (heads, repeats) not in self._rows:
            first = torch.arange(heads, device=stored.device)[:, None] * slots
            shared, own = (first + part for part in self._slots)
            self._rows[heads, repeats] = shared, own.view(heads, self.shape[0], 1, -1).repeat(1, 1, repeats, 1)
        return self._rows[heads, repeats]

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """Multiply queries [heads, runs, queries, width] by their keys, giving [heads, runs, queries, keys]."""
        shared, own = self.rows(keys)
        scores = query @ _read(keys, own[:, :, 0]).mT
        if self.shared:
            first = query.flatten(1, 2) @ _read(keys, shared).mT
            scores = torch.cat([torch.unflatten(first, 1, (self.shape[0], -1)), scores], -1)
        return scores

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """Sum the values by weights [heads, runs, queries, keys], giving [heads, runs * queries, width]."""
        shared, own = self.rows(values)
        heads, _, width = values.shape
        if self.shape[1] == 1 and values.is_cpu:
            # For one token, copying the values out would cost more than summing them where they lie.
            bags, shares = self.rows(values, weights.shape[2])[1].flatten(0, 2), weights[..., self.shared :]
            mixed = embedding_bag(bags, values.view(-1, width), mode="sum", per_sample_weights=shares.flatten(0, 2))
        else:
            mixed = weights[..., self.shared :] @ _read(values, own[:, :, 0])
        mixed = mixed.view(heads, -1, width)
        if self.shared:
            mixed += weights.flatten(1, 2)[..., : self.shared] @ _read(values, shared)
        return mixed

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: MaskFunction,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`query` is [key heads, tokens, query heads for each, width], already scaled, and so is the result."""
        heads, _, repeats, width = query.shape
        runs, size = self.shape
        query = query.index_select(1, self.queries).view(heads, runs, size * repeats, width)
        scores = self.scores(query, keys)
        if cap:
            scores = (scores / cap).tanh() * cap
        scores = scores.float().view(heads, runs, size, repeats, -1).add_(self.bias(visible))
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            weights = (scores - scores.logsumexp(-1, True).logaddexp(sinks.view(heads, 1, 1, repeats, 1))).exp()
        return self.mix(weights.to(values.dtype).flatten(2, 3), values).view(heads, runs * size, repeats, -1)


def _read(stored: Tensor, rows: Tensor) -> Tensor:
    # A bag of one row is a gather, and on a CPU up to three times faster than index_select.
    return embedding_bag(rows.view(-1, 1), stored.flatten(0, 1), mode="sum").view(*rows.shape, -1)


class PackedPass:
    """One forward pass: token `i` of the row is stored in `slots[i]`, and `runs` cover the row."""

    def __init__(self, pool: Pool, slots: Tensor, runs: list[TokenRun]) -> None:
        self._pool, self._slots, self._layer = pool, slots, 0
        self._groups = [_Group(like, slots.device) for like in _like_runs(runs)]
        padded = torch.cat([group.queries for group in self._groups])
        self._unpad = torch.empty_like(slots).index_copy_(0, padded, torch.arange(len(padded), device=slots.device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: MaskFunction, **options: Any) -> Tensor:
        keys, values = self._pool.write(self._layer, self._slots, key[0], value[0])
        self._layer += 1
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        query = (query[0] * scale).unflatten(0, (len(keys), -1)).transpose(1, 2)
        cap, sinks = options.get("softcap"), options.get("s_aux")
        mixed = torch.cat([group.attend(query, keys, values, visible, cap, sinks) for group in self._groups], 1)
        return mixed.transpose(0, 1).index_select(0, self._unpad).flatten(1, 2)[None]

    @contextmanager
    def installed(self, config: Any) -> Iterator[None]:
        """Routes the model's attention here. Other threads that call the model still get its own."""
        own = config._attn_implementation  # noqa: SLF001
        name = f"tokengym_{own}"
        if name not in AttentionMaskInterface():
            AttentionInterface.register(name, partial(_attention, own))
            AttentionMaskInterface.register(name, partial(_mask, own))
        _current.packed, config._attn_implementation_internal = self, name  # noqa: SLF001
        try:
            yield
        finally:
            _current.packed, config._attn_implementation_internal = None, own  # noqa: SLF001


def _like_runs(runs: list[TokenRun]) -> Iterator[list[TokenRun]]:
    by_size: dict[int, list[TokenRun]] = {}
    for run in sorted(runs, key=lambda run: -run.length):
        by_size.setdefault((run.size - 1).bit_length(), []).append(run)
    for bits, like in by_size.items():
        while like:
            fit = max(1, min(_MAX_GROUP_KEYS, _MAX_GROUP_SCORES >> bits) // like[0].length)
            yield like[:fit]
            like = like[fit:]


def _mask(own: str, *args: Any, **options: Any) -> Any:
    if getattr(_current, "packed", None):
        return options["mask_function"]
    return AttentionMaskInterface()[own](*args, **options)


def _attention(own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    if packed := getattr(_current, "packed", None):
        return packed.attend(query, key, value, args[0] if args else options["attention_mask"], **options), None
    attend = AttentionInterface().get(own) or sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, query, key, value, *args, **options)
