"""Remembers each task's pass rate, so that the tasks that are always or never solved are played less often."""

import statistics
from collections.abc import Iterable
from typing import Any

import msgspec

from tokengym.environments.core.messages import Task
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import Trajectory, task_id

_GROWTH = 3


class _Memory(msgspec.Struct, frozen=True, array_like=True):
    mean_reward: float
    """The mean reward of the task's latest group."""
    rest: int
    """How many times the task was to be skipped after that group."""
    skips_left: int


class _State(msgspec.Struct, forbid_unknown_fields=True):
    tasks: dict[str, _Memory]
    skipped: int


class Curriculum:
    """Skips for a while each task whose whole group got the same reward, since such a group gives no gradient.

    The task is skipped the next 3 times that it comes up, and then played again. While it keeps getting that same
    reward, each rest is three times as long as the last. Give this to `stream` as `curriculum`, with tasks that repeat.

    Args:
        longest_rest: The most times in a row that a task is skipped.
    """

    def __init__(self, longest_rest: int = 27) -> None:
        if not isinstance(longest_rest, int) or longest_rest < 1:
            raise UsageError(f"`longest_rest` must be a whole number of at least 1, not {longest_rest!r}.")
        self._longest_rest = longest_rest
        self._tasks: dict[str, _Memory] = {}
        self.skipped = 0
        """How many times a task has been skipped."""

    def should_play(self, task: Task) -> bool:
        """Tell whether to play a task that has come up. Each call counts as one time."""
        memory = self._tasks.get(key := _key(task))
        if memory is None or not memory.skips_left:
            return True
        self._tasks[key] = _Memory(memory.mean_reward, memory.rest, memory.skips_left - 1)
        self.skipped += 1
        return False

    def observe(self, group: Iterable[Trajectory]) -> None:
        """Remember how one task's group did. With fewer than two scored episodes, it says nothing about the task."""
        records = list(group)
        rewards: dict[str | None, list[float]] = {}
        for record in records:
            if record.reward is not None:
                rewards.setdefault(record.seat, []).append(record.reward)
        if len(rewards.get(None, ())) < 2:
            return
        key, mean_reward, rest = _key(records[0].task), statistics.fmean(rewards[None]), 0
        if all(len(set(of_seat)) == 1 for of_seat in rewards.values()):
            before = self._tasks.get(key)
            last_rest = before.rest if before and before.mean_reward == mean_reward else 0
            rest = min(_GROWTH * max(last_rest, 1), self._longest_rest)
        self._tasks[key] = _Memory(mean_reward, rest, rest)

    def mean_reward(self, task: Task) -> float | None:
        """Return the mean reward of the task's latest group, or None if it has not been played."""
        memory = self._tasks.get(_key(task))
        return memory.mean_reward if memory else None

    def state_dict(self) -> dict[str, Any]:
        """Return plain data to save with a checkpoint. A stream's own `state_dict()` includes this."""
        # The copy is made in one step, since a stream's thread may be adding a task.
        return dict(msgspec.to_builtins(_State(self._tasks.copy(), self.skipped)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict()` gave."""
        try:
            loaded = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what a curriculum's state_dict() gives: {error}") from None
        self._tasks, self.skipped = loaded.tasks, loaded.skipped


def _key(task: Task) -> str:
    return task_id("", task)  # a task for another environment than the run's names it in a field
