"""A source's rows, read only as they are asked for. A seed shuffles any sources of one length into the same order."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from tokengym.environments.core.task_rows import TaskRow

SHUFFLE_BUFFER = 10_000
_FIRST_WINDOW, _LARGEST_WINDOW = 1024, 16_384

Take: TypeAlias = Callable[[Sequence[int]], Iterable[TaskRow]]


@dataclass(frozen=True)
class TaskSet:
    label: str
    scan: Callable[[], Iterator[TaskRow]]
    """Every row, in order."""
    count: int | None = None
    """For a stream, no more than a limit."""
    take: Take | None = None
    """The rows at some places. A stream has no such thing."""
    kind: Literal["held", "lazy", "once"] = "lazy"
    """Whether the rows are in memory, can be read again, or come from an iterator."""

    @classmethod
    def of(cls, label: str, rows: list[TaskRow]) -> "TaskSet":
        return cls(label, lambda: iter(rows), len(rows), lambda indices: (rows[index] for index in indices), "held")

    def limited(self, most: int) -> "TaskSet":
        count = most if self.count is None else min(self.count, most)
        return replace(self, scan=lambda: itertools.islice(self.scan(), most), count=count)

    def shuffled(self, seed: int) -> "TaskSet":
        if (take := self.take) is None or self.count is None:
            return replace(self, scan=lambda: _through_buffer(self.scan(), random.Random(seed)))
        # RandomState, because NumPy promises that its draws never change.
        order = np.random.RandomState(random.Random(seed).getrandbits(32)).permutation(self.count)

        def take_shuffled(indices: Sequence[int]) -> Iterable[TaskRow]:
            return take(order[np.asarray(indices, int)].tolist())

        return replace(self, scan=lambda: in_windows(take_shuffled, len(order)), take=take_shuffled)


def in_windows(take: Take, count: int) -> Iterator[TaskRow]:
    """A small window first, so that play starts soon, and then larger ones, so that a file is read less often."""
    start, size = 0, _FIRST_WINDOW
    while start < count:
        yield from take(range(start, min(start + size, count)))
        start, size = start + size, min(2 * size, _LARGEST_WINDOW)


def _through_buffer(rows: Iterator[TaskRow], rng: random.Random) -> Iterator[TaskRow]:
    buffer = list(itertools.islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        index = rng.randrange(len(buffer))
        yield buffer[index]
        buffer[index] = row
    rng.shuffle(buffer)
    yield from buffer
