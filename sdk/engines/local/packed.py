"""The fast way to run a model: one forward pass over all the new tokens of a batch, on a prefix tree of cached ones.

A token's keys and values depend only on the tokens and images before it. So each distinct prefix has one slot in the
pool, and is computed once, whichever turn, episode or group asks for it.
"""

from array import array
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokengym.sdk.engines.local.attention import MAX_RUN, PackedPass, Pool, TokenRun
from tokengym.sdk.engines.local.images import ImageEncoder, ImagePart
from tokengym.sdk.engines.local.kernels import fast_kernels
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.runner import Sequence

_PROMPT_TOKENS_A_STEP = 2048
_FIRST_SLOTS = 4096
_ROOT = -1


@dataclass(slots=True)
class _Row:
    """The tokens of one forward pass, end to end."""

    places: dict[int, int] = field(default_factory=dict)
    """The place in the row of each slot that this pass computes, in order."""
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    runs: list[TokenRun] = field(default_factory=list)
    parts: list[ImagePart] = field(default_factory=list)

    def add(self, sequence: Sequence, start: int, end: int) -> None:
        """Append the tokens `[start:end]` of a sequence, which have their slots already."""
        places, path, offset = self.places, sequence.path, len(self.token_ids)
        for slot in path[start:end]:
            places[slot] = len(places)
        for first in range(start, end, MAX_RUN):
            last = min(first + MAX_RUN, end)
            self.runs.append(TokenRun(last - first, last, offset + first - start, path))
        self.token_ids += sequence.tokens[start:end]
        self.positions += range(start, end)
        if sequence.images and start < end:
            self.parts.append(ImagePart(sequence.images, start, end, offset))

    def add_missing(self, sequence: Sequence, start: int, end: int) -> None:
        """Append those of the tokens `[start:end]` that the row does not hold yet."""
        for position in range(start, end):
            if sequence.path[position] in self.places:
                self.add(sequence, start, position)
                start = position + 1
        self.add(sequence, start, end)


class PackedRunner:
    def __init__(self, model: CausalLM, capacity: int) -> None:
        self.capacity, self._model = capacity, model
        self.pool = Pool()
        self._images = ImageEncoder(model)
        self._children: dict[int, int] = {}
        """The prefix tree. It maps `(slot << 32) + key` to the next slot, where `key` is from `Sequence.keys`."""
        self._free: list[int] = []
        self._parked: dict[str, array[int]] = {}

    def step(self, batch: list[Sequence]) -> tuple[list[int], Tensor]:
        missing = sum(len(sequence.tokens) - len(sequence.path) for sequence in batch)
        self._reserve(min(missing, sum(sequence.wanted for sequence in batch) + _PROMPT_TOKENS_A_STEP), batch)
        children, free, budget, row = self._children, self._free, _PROMPT_TOKENS_A_STEP, _Row()
        ready: list[int] = []
        needed: list[int] = []  # the slots whose logits the ready sequences want
        for index, sequence in enumerate(batch):
            path, length = sequence.path, len(sequence.tokens)
            slot, known = path[-1] if path else _ROOT, len(path)
            keys = sequence.keys(known)
            for key in keys:
                if (child := children.get((slot << 32) + key)) is None:
                    break
                path.append(slot := child)
            start, first_wanted = len(path), length - sequence.wanted
            if not budget and start < first_wanted:
                continue
            end = length if start + budget >= first_wanted else start + 1 + budget
            for key in keys[start - known : end - known]:
                children[(slot << 32) + key] = child = free.pop()
                path.append(slot := child)
            if first_wanted < start:  # Logits are not kept, so a known token that needs them runs again.
                row.add_missing(sequence, first_wanted, end)
            else:
                row.add(sequence, start, end)
                budget = max(0, budget - (first_wanted - start))
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(start, first_wanted)
            if end == length:
                ready.append(index)
                needed += path[first_wanted:length]
        ranks = {slot: rank for rank, slot in enumerate(dict.fromkeys(needed))}
        logits = self._forward(row, [row.places[slot] for slot in ranks] or [0])
        return ready, logits if len(logits) == len(needed) else logits[[ranks[slot] for slot in needed]]

    def park(self, sequence: Sequence) -> None:
        if sequence.session and sequence.path:
            self._parked.pop(sequence.session, None)
            self._parked[sequence.session] = sequence.path
        sequence.path = array("q")

    def release(self, session: str) -> None:
        self._parked.pop(session, None)

    def _forward(self, row: _Row, wanted: list[int]) -> Tensor:
        model = self._model
        position_ids = model.tensor([row.positions])
        # Without a mask, transformers would take each jump in the positions for the start of a new document.
        inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(position_ids, dtype=torch.bool)}
        inputs |= self._images.inputs(row.token_ids, row.positions, row.parts)
        packed = PackedPass(self.pool, model.tensor(list(row.places)), row.runs)
        with packed.installed(model.config), fast_kernels(model, len(row.token_ids)):
            return model.logits(row.token_ids, wanted, **inputs)

    def _reserve(self, needed: int, batch: list[Sequence]) -> None:
        """Frees the slots that no session holds, then grows the pool, and at its limit drops the oldest sessions."""
        if len(self._free) >= needed:
            return
        held = np.zeros(self.capacity, bool)
        for sequence in batch:
            held[sequence.path] = True
        count = int(held.sum())
        spare = self.capacity // 16  # So that a full pool is not swept on every step.
        for session, path in reversed(list(self._parked.items())):
            added = len(path) - int(held[path].sum())
            if count + added + needed + spare > self.capacity:
                del self._parked[session]
            else:
                held[path] = True
                count += added
        if (slots := min(self.capacity, max(_FIRST_SLOTS, 2 * (count + needed)))) > self.pool.slots:
            self.pool.grow(slots)
        kept = held[: self.pool.slots].tolist()
        self._children = {key: slot for key, slot in self._children.items() if kept[slot]}
        self._free = np.flatnonzero(~held[: self.pool.slots])[::-1].tolist()
