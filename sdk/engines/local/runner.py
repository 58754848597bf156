"""Defines a `Runner`, which runs the model for the scheduler, and `PlainRunner`, which suits any model."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tokengym.sdk.engines.local.images import ImageEncoder, ImagePart, ImageSpan
from tokengym.sdk.engines.local.model import CausalLM


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then what has been sampled."""
    session: str = ""
    images: list[ImageSpan] = field(default_factory=list)
    wanted: int = 1
    """For how many of its last tokens it needs logits."""
    cached_tokens: int | None = None
    """How many tokens were already there when it first ran."""
    path: "array[int]" = field(default_factory=lambda: array("q"))
    """For the packed runner: the pool slots of the tokens computed so far."""

    def keys(self, start: int = 0) -> list[int]:
        """Return the tokens from `start` on as a cache must compare them.

        All images have the same tokens, so an image's hash is added to its first token, above the lowest 96 bits.
        """
        keys = self.tokens[start:]
        for span in self.images:
            if start <= span.start < len(self.tokens):
                keys[span.start - start] += span.key << 96
        return keys


class Runner(Protocol):
    capacity: int
    """Most tokens that the sequences of one step may hold together."""

    def step(self, batch: list[Sequence]) -> tuple[list[int], Tensor]:
        """Advance the batch. Return the indices of the sequences that reached their end, and their wanted logits."""

    def park(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch.

        Its cache may be kept, since its session may return with a longer prompt.
        """

    def release(self, session: str) -> None: ...


class PlainRunner:
    """One pass for each sequence, with the model's own cache or with none. A recurrent state cannot be cut back or
    shared, so a cache is used again only by a prompt of the same session that extends it."""

    def __init__(self, model: CausalLM, capacity: int, max_parked: int, use_cache: bool) -> None:
        self.capacity, self._model, self._max_parked = capacity, model, max_parked
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in model.accepts]
        self._cache_name = names[0] if names and use_cache else None
        self._images = ImageEncoder(model)
        self._running: dict[Sequence, tuple[int, Any]] = {}
        self._parked: dict[str, tuple[list[int], Any]] = {}

    def step(self, batch: list[Sequence]) -> tuple[list[int], Tensor]:
        logits = torch.cat([self._advance(sequence) for sequence in batch])
        room = self.capacity - sum(len(sequence.tokens) for sequence in batch)
        while len(self._parked) > self._max_parked or sum(len(t) for t, _ in self._parked.values()) > max(room, 0):
            del self._parked[next(iter(self._parked))]
        return list(range(len(batch))), logits

    def park(self, sequence: Sequence) -> None:
        seen, cache = self._running.pop(sequence, (0, None))
        if sequence.session and seen:
            self._parked[sequence.session] = sequence.keys()[:seen], cache

    def release(self, session: str) -> None:
        self._parked.pop(session, None)

    def _advance(self, sequence: Sequence) -> Tensor:
        model, tokens = self._model, sequence.tokens
        seen, cache = self._running.get(sequence) or self._resume(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = seen
        positions, wanted = range(seen, len(tokens)), sequence.wanted
        parts = [ImagePart(sequence.images, seen, len(tokens), 0)] if sequence.images else []
        inputs = self._images.inputs(tokens[seen:], positions, parts)
        if self._cache_name is None:
            return model.logits(tokens, list(positions[-wanted:]), **inputs)
        inputs |= {self._cache_name: cache} | ({"logits_to_keep": wanted} if "logits_to_keep" in model.accepts else {})
        if "position_ids" in model.accepts:
            inputs.setdefault("position_ids", torch.arange(seen, len(tokens), device=model.device)[None])
        output = model.module(input_ids=model.tensor([tokens[seen:]]), use_cache=True, **inputs)
        self._running[sequence] = len(tokens), output[self._cache_name]
        logits: Tensor = output.logits[0, -wanted:]
        return logits

    def _resume(self, sequence: Sequence) -> tuple[int, Any]:
        earlier, cache = self._parked.pop(sequence.session, ([], None))
        extends = len(earlier) <= len(sequence.tokens) - sequence.wanted and sequence.keys()[: len(earlier)] == earlier
        return (len(earlier), cache) if extends else (0, None)
