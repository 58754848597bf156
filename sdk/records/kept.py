"""Lays out the kept sets of one training row as ranges of token IDs.

Ranges are compact for both kinds of set: top-p keeps a few IDs, and a grammar often keeps all but a few.
"""

import numpy as np
from numpy.typing import NDArray

from tokengym.sdk.types import KeptSets

Pairs = NDArray[np.int32]
"""[n, 2]: where each of n things starts, and where it stops."""


class KeptRanges:
    """The different sets of one row, end to end."""

    def __init__(self) -> None:
        self._slices: dict[bytes, tuple[int, int]] = {}
        self._count = 0

    def add(self, kept: KeptSets) -> Pairs:
        """Add a turn's sets, and return the slice of `ranges()` that each of its tokens has."""
        slices = []
        for ranges in _as_ranges(kept):
            if (key := ranges.tobytes()) not in self._slices:
                self._slices[key] = self._count, self._count + len(ranges)
                self._count += len(ranges)
            slices.append(self._slices[key])
        whole_vocabulary = (0, 0)  # which comes last, since its index is -1
        return np.array([*slices, whole_vocabulary], np.int32)[kept.index]

    def ranges(self) -> Pairs:
        return np.frombuffer(b"".join(self._slices), np.int32).reshape(-1, 2)


def _as_ranges(kept: KeptSets) -> list[Pairs]:
    if not kept.sizes:
        return []
    ids, set_starts = np.concatenate(kept.sets()), np.cumsum(kept.sizes)[:-1]
    starts_range = np.diff(ids, prepend=-2) != 1
    starts_range[set_starts] = True
    firsts = np.flatnonzero(starts_range)
    lasts = np.append(firsts[1:], len(ids)) - 1
    ranges = np.stack([ids[firsts], ids[lasts] + 1], axis=1).astype(np.int32)
    return np.split(ranges, np.searchsorted(firsts, set_starts))
