"""Remembers each task's pass rate, so that the tasks that are always or never solved are played less often."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokengym.environments.core.messages import Task
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import Trajectory, task_id

_GROWTH = 3
_PLAYS_BETWEEN_RETRIES = 7


class _Memory(msgspec.Struct, frozen=True, array_like=True):
    mean_reward: float
    """The mean reward of the task's latest group."""
    rest: int
    """How many times the task is to be skipped after that group, at the least."""
    has_varied: bool
    """Whether the task has ever had two different rewards."""
    skips: int = 0
    """How many times it has been skipped since that group."""


class _State(msgspec.Struct, forbid_unknown_fields=True):
    tasks: dict[str, _Memory]
    skipped: int
    plays_since_retry: int


class Curriculum:
    """Skips for a while each task whose whole group got the same reward, since such a group gives no gradient.

    The task is skipped the next time that it comes up. While it keeps getting that same reward, each rest is three
    times as long as the last. Tasks whose reward has never varied also take turns: together they get one group in
    eight, so that they do not all come back at once. Give this to `stream` as `curriculum`, with tasks that repeat.

    Args:
        longest_rest: The most times in a row that a task is skipped.
    """

    def __init__(self, longest_rest: int = 81) -> None:
        if not isinstance(longest_rest, int) or longest_rest < 1:
            raise UsageError(f"`longest_rest` must be a whole number of at least 1, not {longest_rest!r}.")
        self._longest_rest = longest_rest
        self._tasks: dict[str, _Memory] = {}
        self._plays_since_retry = 0
        """How many tasks have been played since one whose reward has never varied."""
        self.skipped = 0
        """How many times a task has been skipped."""

    def should_play(self, task: Task) -> bool:
        """Tell whether to play a task that has come up. Each call counts as one time."""
        memory = self._tasks.get(key := _key(task))
        if memory and memory.skips < self._rest_of(memory):
            self._tasks[key] = replace(memory, skips=memory.skips + 1)
            self.skipped += 1
            return False
        self._plays_since_retry = 0 if memory and not memory.has_varied else self._plays_since_retry + 1
        return True

    def observe(self, group: Iterable[Trajectory]) -> None:
        """Remember how one task's group did. With fewer than two scored episodes, it says nothing about the task."""
        records = list(group)
        rewards: dict[str | None, list[float]] = {}
        for record in records:
            if record.reward is not None:
                rewards.setdefault(record.seat, []).append(record.reward)
        if len(rewards.get(None, ())) < 2:
            return
        key, mean_reward = _key(records[0].task), statistics.fmean(rewards[None])
        before = self._tasks.get(key, _Memory(mean_reward, rest=0, has_varied=False))
        if any(len(set(of_seat)) > 1 for of_seat in rewards.values()):
            self._tasks[key] = _Memory(mean_reward, rest=0, has_varied=True)
        elif not math.isclose(mean_reward, before.mean_reward):  # a mean rounds differently in a smaller group
            self._tasks[key] = _Memory(mean_reward, rest=1, has_varied=True)
        else:
            rest = min(max(_GROWTH * before.rest, 1), self._longest_rest)
            self._tasks[key] = _Memory(mean_reward, rest, before.has_varied)

    def mean_reward(self, task: Task) -> float | None:
        """Return the mean reward of the task's latest group, or None if it has not been played."""
        memory = self._tasks.get(_key(task))
        return memory.mean_reward if memory else None

    def state_dict(self) -> dict[str, Any]:
        """Return plain data to save with a checkpoint. A stream's own `state_dict()` includes this."""
        # The copy is made in one step, since a stream's thread may be adding a task.
        return dict(msgspec.to_builtins(_State(self._tasks.copy(), self.skipped, self._plays_since_retry)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict()` gave."""
        try:
            loaded = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what a curriculum's state_dict() gives: {error}") from None
        self._tasks, self.skipped, self._plays_since_retry = loaded.tasks, loaded.skipped, loaded.plays_since_retry

    def _rest_of(self, memory: _Memory) -> int:
        """Return how many times a task must have been skipped, if it is to be played now."""
        has_its_turn = memory.has_varied or self._plays_since_retry >= _PLAYS_BETWEEN_RETRIES
        return memory.rest if has_its_turn else self._longest_rest


def _key(task: Task) -> str:
    return task_id("", task)  # a task for another environment than the run's names it in a field
