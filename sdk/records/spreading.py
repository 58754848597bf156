"""Spreads rows over micro-batches and ranks. Each row lands in exactly one, and the same sizes give the same answer."""

from collections.abc import Sequence

import numpy as np


def spread(sizes: Sequence[int], budget: int, ranks: int = 1, *, padded: bool = False) -> list[list[list[int]]]:
    """Return each rank's micro-batches. A micro-batch is a list of row numbers, with the longest row first.

    The ranks' loads differ by at most one row's tokens. Sharded training needs every rank in every pass, so all get the
    same number of micro-batches, of which some may be empty. A row that is longer than `budget` goes alone. With
    `padded`, each row costs as much as the longest in its micro-batch.
    """
    loads, shares = [0] * ranks, [list[int]() for _ in range(ranks)]
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        lightest = loads.index(min(loads))
        shares[lightest].append(number)
        loads[lightest] += sizes[number]
    batches = [_first_fit(share, sizes, budget, padded) for share in shares]
    count = max(map(len, batches))
    for own in batches:
        while len(own) < count:
            fullest = max(own, key=len, default=[])
            own.append(fullest[1::2])
            del fullest[1::2]
    return batches


def _first_fit(numbers: list[int], sizes: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    batches: list[list[int]] = []
    room, least = np.full(len(numbers), budget), np.zeros(len(numbers), np.int64)
    for number in numbers:
        fits = np.flatnonzero(room[: len(batches)] >= np.maximum(least[: len(batches)], sizes[number]))
        place = int(fits[0]) if len(fits) else len(batches)
        if place == len(batches):
            batches.append([])
            least[place] = sizes[number] if padded else 0
        batches[place].append(number)
        room[place] -= max(least[place], sizes[number])
    return batches
