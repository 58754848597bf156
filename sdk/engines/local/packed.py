"""The fast way to run a model: one forward pass over all the new tokens of a batch, on a prefix tree of cached ones.

A token's keys and values depend only on the tokens before it. So each distinct prefix has one slot in the pool, and
is computed once, whichever turn, episode or group asks for it.
"""

from array import array

import numpy as np
import torch
from torch import Tensor

from tokengym.sdk.engines.local.attention import MAX_RUN, PackedPass, Pool, TokenRun
from tokengym.sdk.engines.local.kernels import fast_kernels
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.runner import Sequence

_PROMPT_TOKENS_A_STEP = 2048
_FIRST_SLOTS = 4096
_ROOT = -1


class PackedRunner:
    def __init__(self, model: CausalLM, capacity: int) -> None:
        self.capacity, self._model = capacity, model
        self.pool = Pool()
        self._children: dict[int, int] = {}
        """The slot that follows a slot with a token, keyed by `slot << 32 | token`."""
        self._free: list[int] = []
        self._parked: dict[str, array[int]] = {}

    def step(self, batch: list[Sequence]) -> tuple[list[int], Tensor]:
        missing = sum(len(sequence.tokens) - len(sequence.path) for sequence in batch)
        self._reserve(min(missing, len(batch) + _PROMPT_TOKENS_A_STEP), batch)
        children, free, budget = self._children, self._free, _PROMPT_TOKENS_A_STEP
        row: dict[int, int] = {}  # slot -> its place in this pass
        token_ids: list[int] = []
        positions: list[int] = []
        runs: list[TokenRun] = []
        ready: dict[int, int] = {}  # index in the batch -> the place whose logits it needs
        for index, sequence in enumerate(batch):
            tokens, path = sequence.tokens, sequence.path
            slot = path[-1] if path else _ROOT
            for token in tokens[len(path) :]:
                if (child := children.get(slot << 32 | token)) is None:
                    break
                path.append(slot := child)
            start = len(path)
            if not budget and len(tokens) - start > 1:
                continue
            end = min(len(tokens), start + 1 + budget)
            if start == end and slot not in row:  # Logits are not kept, so a known last token runs again.
                start -= 1
                row[slot] = len(row)
            for token in tokens[len(path) : end]:
                children[slot << 32 | token] = child = free.pop()
                path.append(slot := child)
                row[slot] = len(row)
            for first in range(start, end, MAX_RUN):
                last = min(first + MAX_RUN, end)
                runs.append(TokenRun(last - first, last, len(token_ids), path))
                token_ids += tokens[first:last]
                positions += range(first, last)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(start, len(tokens) - 1)
            if end == len(tokens):
                ready[index] = row[slot]
            budget -= max(0, end - start - 1)
        wanted = {place: rank for rank, place in enumerate(dict.fromkeys(ready.values()))}
        logits = self._forward(token_ids, positions, list(row), runs, list(wanted) or [0])
        if len(logits) != len(ready):
            logits = logits[[wanted[place] for place in ready.values()]]
        return list(ready), logits

    def park(self, sequence: Sequence) -> None:
        if sequence.session and sequence.path:
            self._parked.pop(sequence.session, None)
            self._parked[sequence.session] = sequence.path
        sequence.path = array("q")

    def release(self, session: str) -> None:
        self._parked.pop(session, None)

    def _forward(
        self, token_ids: list[int], positions: list[int], slots: list[int], runs: list[TokenRun], wanted: list[int]
    ) -> Tensor:
        model = self._model
        position_ids = model.tensor([positions])
        # Without a mask, transformers would take each jump in the positions for the start of a new document.
        mask = torch.ones_like(position_ids, dtype=torch.bool)
        packed = PackedPass(self.pool, model.tensor(slots), runs)
        with packed.installed(model.config), fast_kernels(model, len(token_ids)):
            return model.logits(token_ids, wanted, position_ids=position_ids, attention_mask=mask)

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
