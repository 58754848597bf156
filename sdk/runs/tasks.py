"""Decides which tasks a run plays, and in what order. Each is checked before it is played, and an error names its row.

A list or a text file is checked whole before any episode starts. Of a large data set only the beginning is, and the
rest is checked as it is read.
"""

import asyncio
import copy
import itertools
import math
import operator
import os
import random
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Self, TypeAlias

from tokengym.environments.core.messages import Task, as_text
from tokengym.environments.core.spec import SPLITS, EnvSpec
from tokengym.environments.tasks import TaskRow
from tokengym.environments.tasks.reading import Source, TaskSet, all_rows, open_tasks
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.runs.sources import Assignment, EnvLike, Sources
from tokengym.sdk.types import derive_seed

CHECKED_WHOLE = 10_000
_CHECKED_AHEAD = 1000
_READ_AT_ONCE = 256
_MADE_AT_ONCE = 4096


class Tasks:
    """Describes which tasks to play, to be passed as `tasks=`. It can shuffle, limit and mix them.

    Each method returns a new `Tasks`, and nothing is read until a run begins.

    Args:
        source: Anything that `tasks=` takes. None is the environment's own tasks, without end.
        env: The environment that plays them, as a name or a class, where it is not the run's.
    """

    def __init__(self, source: int | Source | None = None, *, env: EnvLike | None = None) -> None:
        if hasattr(source, "__index__") and not isinstance(source, bool | Iterable):
            source = operator.index(source)  # type: ignore[arg-type]
            if source < 1:
                raise UsageError("There must be at least one task.")
        elif not isinstance(source, os.PathLike | Iterable | None) and not hasattr(source, "column_names"):
            raise UsageError(f"`tasks` must be a count, a list or a file, not {type(source).__name__}.")
        self.source, self.env = source, env
        self.parts: list[tuple[Tasks, float]] = []
        self.steps: list[tuple[str, int | None]] = []

    @classmethod
    def mix(cls, weights: Mapping["Tasks | str | os.PathLike[str]", float]) -> Self:
        """Take turns among `Tasks` or files, in proportion to their weights. One that runs out starts again.

        A mix has no end, so `rollout` needs its `limit`.
        """
        if not isinstance(weights, Mapping):
            raise UsageError("A mix is a dict of weights, such as {Tasks('a.jsonl'): 3, Tasks(env='helpdesk'): 1}.")
        if not all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights.values()):
            raise UsageError(f"A mix's weights must be numbers of 0 or more, not {list(weights.values())}.")
        mixed = cls()
        mixed.parts = [(_as_tasks(part), weight) for part, weight in weights.items() if weight]
        if not mixed.parts:
            raise UsageError("A mix needs a part whose weight is above 0.")
        return mixed

    def shuffle(self, seed: int | None = None) -> Self:
        """Shuffle the tasks, by the run's seed unless one is given. A stream is shuffled within 10,000 rows."""
        return self._then("shuffle", None if seed is None else _whole(seed, "A seed", -math.inf))

    def limit(self, count: int) -> Self:
        """Keep only the first `count` tasks."""
        return self._then("limit", _whole(count, "A limit", 1))

    def sample(self, count: int, seed: int | None = None) -> Self:
        """Draw at most `count` tasks at random, and none twice."""
        return self.shuffle(seed).limit(count)

    def _then(self, step: str, value: int | None) -> Self:
        changed = copy.copy(self)
        if self.parts and step == "shuffle":
            changed.parts = [(part.shuffle(value), weight) for part, weight in self.parts]
        else:
            changed.steps = [*self.steps, (step, value)]
        return changed


TasksLike: TypeAlias = int | Source | Tasks
"""How many tasks the environment should make, a task file, the tasks, or a choice among any of these."""


class _OpenedTasks(NamedTuple):
    """Tasks that have been opened. Each call of `assignments` goes through them from the start."""

    size: int | None
    """None where it is not known, or there is no end."""
    assignments: Callable[[], AsyncIterator[Assignment]]


class TaskList:
    """A run's tasks in order. They can be gone through more than once, unless they come from an iterator."""

    def __init__(self, sources: Sources, split: str, seed: int) -> None:
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        self._sources, self._split, self._seed = sources, split, seed
        self._has_unread_rows = False
        self.count: int | None = None

    async def read(self, tasks: TasksLike, *, lazily: bool) -> Self:
        """Open and check the tasks. With `lazily` they may have no end, and an iterator is read only as needed."""
        if tasks is None:
            raise UsageError("`tasks` must be a count, a list or a file, not None.")
        self._lazily = lazily
        await self._sources.get()
        self.count, self._assignments = await self._open(_as_tasks(tasks), None, self._seed)
        if not self._has_unread_rows:
            self._sources.check_options_are_used()
        return self

    def __aiter__(self) -> AsyncIterator[Assignment]:
        return self._assignments()

    async def _open(self, tasks: Tasks, needed: int | None, seed: int) -> _OpenedTasks:
        """Open one `Tasks`. If it is part of a mix, `needed` is the most that the mix will take."""
        key = await self._sources.key_for(tasks.env)
        if not isinstance(tasks.source, int | None):
            found = await asyncio.to_thread(open_tasks, tasks.source, (await self._sources.get(key)).task_fields)
            for step, value in tasks.steps:
                found = (
                    found.limited(value or 0) if step == "limit" else found.shuffled(seed if value is None else value)
                )
            return await self._rows(found.limited(needed) if needed and found.kind == "once" else found, key)
        limits = [value for step, value in [("limit", tasks.source), *tasks.steps] if step == "limit" and value]
        count = min(limits, default=None)
        if count and self._split == "validation" and not tasks.parts and needed is None:
            count = await self._held_out_count(key, count, seed)
        needed = min(filter(None, (count, needed)), default=None)
        if needed is None and not self._lazily:
            raise UsageError("These tasks have no end. Give them a `limit`, or play them with stream().")
        if not tasks.parts:
            return await self._made(key, count, min(needed or _MADE_AT_ONCE, _MADE_AT_ONCE), seed)
        seeds = (derive_seed(seed, "part", number) for number in itertools.count())
        parts = [(await self._open(part, needed, next(seeds)), weight) for part, weight in tasks.parts]
        return _OpenedTasks(count, lambda: _mixed(parts, count))

    async def _held_out_count(self, key: str, count: int, seed: int) -> int:
        """Return `count`, or the size of a smaller validation split. A repeated task would count twice in a mean."""
        source = await self._sources.get(key)
        size = split_size(spec, self._split, seed) if (spec := getattr(source, "spec", None)) else None
        if size is None or size >= count:
            return count
        made = [as_text(task) for task in await source.make_tasks(self._split, seed, size + _READ_AT_ONCE)]
        if not set(made[:size]).issuperset(made):  # its `tasks` gives a new list each time
            return count
        warnings.warn(
            f"{source.name} has {size:,} validation tasks, not {count:,}, so each is played once. For more episodes of "
            "each, raise `group_size`.",
            stacklevel=2,
        )
        return size

    async def _made(self, key: str, count: int | None, at_once: int, seed: int) -> _OpenedTasks:
        """Open the tasks that an environment makes: `count` of them, or else `at_once` at a time without end."""
        source = await self._sources.get(key)

        async def assignments() -> AsyncIterator[Assignment]:
            for number in range(1) if count else itertools.count():
                own_seed = derive_seed(seed, number) if number else seed
                made = await source.make_tasks(self._split, own_seed, count or at_once)
                for task in _warning_of_repeats(made, source.name) if count and self._split == "validation" else made:
                    yield self._sources.assignment(key, task)

        list(await source.make_tasks(self._split, seed, 1))  # an environment that makes no tasks says so now
        return _OpenedTasks(count, assignments)

    async def _rows(self, found: TaskSet, key: str) -> _OpenedTasks:
        """Open the rows of a file, a list or a data set. A small set is checked now, and a large one as it is read."""
        is_small = found.kind == "held" or (found.count is not None and found.count <= CHECKED_WHOLE)
        if not self._lazily if found.kind == "once" else is_small:
            checked = await self._sources.assign(await asyncio.to_thread(all_rows, found.label, found.scan()), key)
            return _OpenedTasks(len(checked), lambda: _each(checked))

        async def assignments(rows: Iterator[TaskRow], at_once: int) -> AsyncIterator[Assignment]:
            # On a thread, since an iterator may wait, as a curriculum does for results.
            while batch := await asyncio.to_thread(list, itertools.islice(rows, at_once)):
                for assignment in await self._sources.assign(batch, key):
                    yield assignment

        self._has_unread_rows = True
        if found.kind == "once":
            return _OpenedTasks(None, lambda: assignments(found.scan(), 1))
        ahead = await asyncio.to_thread(all_rows, found.label, itertools.islice(rest := found.scan(), _CHECKED_AHEAD))
        await self._sources.assign(ahead, key)
        begun = [itertools.chain(ahead, rest)]
        count = found.count if found.take else None
        return _OpenedTasks(count, lambda: assignments(begun.pop() if begun else found.scan(), _READ_AT_ONCE))


def split_size(spec: EnvSpec, split: str, seed: int) -> int | None:
    """Return how many tasks an environment's split has, or None if it yields them one by one."""
    next(spec.make_tasks(split, seed))  # refuses a wrong split, or a `tasks` that fails
    whole = spec.cls.tasks(spec.options, split, random.Random(seed))
    return len(whole) if isinstance(whole, Sized) else None


def _warning_of_repeats(tasks: Iterable[Task], env: str) -> Iterator[Task]:
    """Pass the tasks on, and warn if they started again. A server or a generator does not say when it runs out."""
    seen: set[int] = set()
    count, before_a_repeat = 0, 0
    for count, task in enumerate(tasks, 1):
        seen.add(hash(as_text(task)))
        before_a_repeat += len(seen) == count
        yield task
    if 1 < len(seen) == before_a_repeat < count:
        warnings.warn(
            f"{env} gave only {len(seen):,} different validation tasks among {count:,}, so some count more than once. "
            f"Ask for {len(seen):,}.",
            stacklevel=2,
        )


async def _each(assignments: list[Assignment]) -> AsyncIterator[Assignment]:
    for assignment in assignments:
        yield assignment


async def _mixed(parts: list[tuple[_OpenedTasks, float]], count: int | None) -> AsyncIterator[Assignment]:
    """Take each task from the part that is furthest behind its share. The mix ends if an iterator runs out."""
    runs = [part.assignments() for part, _ in parts]
    owed, total = [0.0] * len(parts), sum(weight for _, weight in parts)
    for _ in itertools.count() if count is None else range(count):
        owed = [debt + weight for debt, (_, weight) in zip(owed, parts, strict=True)]
        turn = owed.index(max(owed))
        owed[turn] -= total
        if (assignment := await anext(runs[turn], None)) is None:
            runs[turn] = parts[turn][0].assignments()
            if (assignment := await anext(runs[turn], None)) is None:
                return
        yield assignment


def _as_tasks(given: TasksLike) -> Tasks:
    return given if isinstance(given, Tasks) else Tasks(given)


def _whole(value: Any, what: str, least: float) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{what} must be a whole number{' of at least 1' if least == 1 else ''}, not {value!r}.")
    return operator.index(value)
