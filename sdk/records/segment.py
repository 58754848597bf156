"""Defines one training row, and the compact form in which a record holds it until someone asks for its lists."""

import itertools
from array import array
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

_CHUNK_BYTES = 4096
_shared_ids: dict[int, int] = {}


class Segment(Struct):
    """One row to train on. Its three lists are equally long."""

    token_ids: list[int]
    """The tokens that the model saw and sampled, in order."""
    loss_mask: list[int]
    """1 for each token to train on, and 0 for the others."""
    logprobs: list[float]
    """The logprob with which each trained token was sampled, and 0 for the others."""


@dataclass(init=False, repr=False, eq=False)
class PackedSegment:
    """A segment held as bytes.

    It is read, compared and encoded just as its `Segment` would be, but cannot be changed.
    """

    __slots__ = ("_chunks", "_edges", "_trained")

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]

    def __init__(self, chunks: tuple[bytes, ...], edges: tuple[int, ...], trained: bytes) -> None:
        """Take the parts that `pack` makes.

        Args:
            chunks: The token IDs, in 32 bits each.
            edges: The positions at which the loss mask changes.
            trained: The logprobs of the trained tokens, as doubles.
        """
        self._chunks, self._edges, self._trained = chunks, edges, trained

    def __eq__(self, other: object) -> bool:
        return unpack(self) == (unpack(other) if isinstance(other, PackedSegment) else other)

    def __repr__(self) -> str:
        return repr(unpack(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSegment, (self._chunks, self._edges, self._trained)

    def json(self) -> bytes:
        """Return the JSON of its Segment. Most of that is zeros and ones, which need no list."""
        ids, trained, used = self.token_ids, array("d", self._trained), 0
        mask: list[bytes] = []
        logprobs: list[bytes] = []
        for number, (start, end) in enumerate(itertools.pairwise([0, *self._edges, len(ids)])):
            if not (count := end - start):
                continue
            if number % 2:
                mask.append(b"1" + b",1" * (count - 1))
                logprobs.append(msgspec.json.encode(trained[used : (used := used + count)].tolist())[1:-1])
            else:
                mask.append(b"0" + b",0" * (count - 1))
                logprobs.append(b"0.0" + b",0.0" * (count - 1))
        lists = msgspec.json.encode(ids), b",".join(mask), b",".join(logprobs)
        return b'{"token_ids":%b,"loss_mask":[%b],"logprobs":[%b]}' % lists

    def _spread(self, trained: list[Any], other: float) -> list[Any]:
        values, used = [other] * (sum(map(len, self._chunks)) // 4), 0
        for start, end in zip(self._edges[::2], self._edges[1::2], strict=True):
            values[start:end] = trained[used : (used := used + end - start)]
        return values


# Set here, since in the class body they would be the fields' defaults.
for _name, _read in {
    "token_ids": lambda self: array("I", b"".join(self._chunks)).tolist(),
    "loss_mask": lambda self: self._spread([1] * (len(self._trained) // 8), 0),
    "logprobs": lambda self: self._spread(array("d", self._trained).tolist(), 0.0),
}.items():
    setattr(PackedSegment, _name, property(_read))


def pack(segment: Segment, known: dict[bytes, bytes] | None = None) -> Segment | PackedSegment:
    """Return the compact form. Lists that break the rules, as a hand-edited file's may, stay as they are.

    Segments that are packed with one `known` share the memory of the tokens that they begin with.
    """
    try:
        ids, mask = array("I", segment.token_ids), np.frombuffer(bytes(segment.loss_mask), np.uint8)
    except (OverflowError, ValueError):
        return segment
    logprobs, trained = np.frombuffer(array("d", segment.logprobs)), mask == 1
    if mask.max(initial=0) > 1 or logprobs[~trained].any():
        return segment
    edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()
    chunks = [whole := ids.tobytes()]
    if known is not None:
        chunks = [whole[start : start + _CHUNK_BYTES] for start in range(0, len(whole), _CHUNK_BYTES)]
        chunks = [known.setdefault(chunk, chunk) for chunk in chunks]
    return PackedSegment(tuple(chunks), tuple(edges), logprobs[trained].tobytes())


def unpack(segment: Segment | PackedSegment) -> Segment:
    """Return a segment with plain lists. Equal token IDs share one Python object, which saves memory."""
    if not isinstance(segment, PackedSegment):
        return segment
    ids = segment.token_ids
    return Segment(list(map(_shared_ids.setdefault, ids, ids)), segment.loss_mask, segment.logprobs)
