"""Computes advantages. An episode's baseline is the mean reward of the other scored episodes of its group."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokengym.environments.core.scores import MAX_REWARD
from tokengym.errors import UsageError
from tokengym.sdk.records.branches import branch_to, with_tree
from tokengym.sdk.records.trajectory import Trajectory

T = TypeVar("T")
K = TypeVar("K")
Credit = Literal["episode", "turn"]
Advantage = float | Sequence[float | Sequence[float]]
"""One number for a whole episode, one for each of its turns, or for each turn a list with one for each trained
token."""

_STD_FLOOR = 1e-6


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Collect the items that have the same key. Both the keys and the items stay in their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_indices(episodes: Sequence[Trajectory]) -> Iterable[list[int]]:
    """Return the indices of each group's episodes."""
    return grouped(range(len(episodes)), lambda index: (episodes[index].run_id, episodes[index].group)).values()


def by_episode(episodes: Sequence[Trajectory], normalize: bool) -> list[float]:
    """Return one advantage for each episode. An episode with no reward gets 0."""
    advantages = [0.0] * len(episodes)
    for members in group_indices(episodes):
        rewards = {index: reward for index in members if (reward := episodes[index].reward) is not None}
        for index, advantage in leave_one_out(rewards, normalize).items():
            advantages[index] = advantage
    return advantages


def by_turn(episodes: Sequence[Trajectory], normalize: bool) -> list[list[float]]:
    """Return one advantage for each turn of each episode.

    A turn's reward to go is compared with what the others of its group had to go after as many turns.
    """
    advantages = [[0.0] * len(episode.turns) for episode in episodes]
    for members in group_indices(episodes):
        scored = {
            i: _RewardsToGo(i, episodes[i], reward) for i in members if (reward := episodes[i].reward) is not None
        }
        at_depth: dict[int, tuple[dict[int, float], dict[int, float]]] = {}
        for index, own in scored.items():
            for number, (depth, to_go) in enumerate(own.turns):
                if depth not in at_depth:
                    values = {other: theirs.after(depth) for other, theirs in scored.items()}
                    at_depth[depth] = values, leave_one_out(values, normalize)
                values, found = at_depth[depth]
                if values[index] != to_go:  # a branch that earned otherwise than the final branch
                    found = leave_one_out(values | {index: to_go}, normalize)
                advantages[index][number] = found[index]
    return advantages


def checked_advantages(episodes: Sequence[Trajectory], given: Any) -> list[Advantage]:
    """Check the advantages that a user gave, as a list, an array or a tensor. Those of failed episodes are ignored."""
    given = _plain(given)
    if isinstance(given, Mapping | Set | str | bytes) or not isinstance(given, Iterable):
        raise UsageError(f"`advantages` must list one for each episode, in the batch's order, not {given!r:.40}.")
    if len(given := list(given)) != len(episodes):
        raise UsageError(
            f"There are {len(given)} advantages for {len(episodes)} episodes. Give one for each, in order."
        )
    checked: list[Advantage] = []
    for index, (episode, value) in enumerate(zip(episodes, given, strict=True)):
        name, value = f"The advantage of episode {index}", _plain(value)
        if episode.reward is None:
            checked.append(0.0)
        elif not isinstance(value, list | tuple):
            checked.append(_number(value, name))
        else:
            turns = value if len(value) == len(episode.turns) else _cut_into_turns(episode, value, name)
            checked.append([_numbers(_plain(each), name) for each in turns])
    return checked


def checked_by_token(episode: int, values: Any, trained: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the trained tokens' part of one row of a user's array or tensor."""
    found: NDArray[np.float64] = np.array(_plain(values[: len(trained)]), np.float64)[trained]
    for wrong in found[~(np.abs(found) <= MAX_REWARD)].tolist():
        _number(wrong, f"The advantage of episode {episode}")
    return found


def _cut_into_turns(episode: Trajectory, values: Sequence[Any], name: str) -> list[Sequence[Any]]:
    """Cut a list with one value for each trained token of an episode into a list for each turn."""
    counts = [sum(span.end - span.start for span in turn.spans) for turn in episode.turns]
    if len(values) != sum(counts) or not values:
        raise UsageError(
            f"{name} has {len(values)} values for {len(counts)} turns and {sum(counts)} trained tokens. Give one, or "
            "one for each turn, or one for each token."
        )
    segments = [span.segment for turn in episode.turns for span in turn.spans]
    if segments != sorted(segments):
        raise UsageError(f"{name} must be a list for each turn, since its turns are not in the order of its segments.")
    return [values[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _numbers(value: Any, name: str) -> float | list[float]:
    return [_number(_plain(each), name) for each in value] if isinstance(value, list | tuple) else _number(value, name)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: object, name: str) -> float:
    if not isinstance(value, Real) or not abs(float(value)) <= MAX_REWARD:
        raise UsageError(f"{name} must be a finite number, not {value!r:.40}.")
    return float(value)


class _RewardsToGo:
    """Computes each turn's reward to go, which is the episode's reward minus what the turns before it had earned."""

    def __init__(self, index: int, episode: Trajectory, reward: float) -> None:
        episode = with_tree(episode)
        # What the environment pays for another seat's turn goes to the main seat.
        earned = [0.0 if episode.seat else turn.reward for turn in episode.turns]
        if episode.run.score_group and any(earned):
            raise UsageError(
                f"Episode {index} has its reward from score_group, so its turns' rewards are no part of it. "
                'Use credit="episode", or pass your own `advantages`.'
            )
        self.turns: list[tuple[int, float]] = []
        """For each turn, how many turns lead to it, and its reward to go."""
        for turn in episode.turns:
            depth, to_go = (-1, reward) if turn.parent is None else self.turns[turn.parent]
            self.turns.append((depth + 1, to_go - (0 if turn.parent is None else earned[turn.parent])))
        branch = branch_to(episode, episode.final)
        left = self.turns[branch[-1]][1] - earned[branch[-1]] if branch else reward
        self._final_branch = [*(self.turns[number][1] for number in branch), left]

    def after(self, depth: int) -> float:
        """Return the reward to go after `depth` turns of the final branch.

        Past its end, only the final reward is left.
        """
        return self._final_branch[min(depth, len(self._final_branch) - 1)]


def leave_one_out(rewards: dict[int, float], normalize: bool) -> dict[int, float]:
    """Return each reward minus the mean of the others."""
    if len(set(rewards.values())) < 2:
        return dict.fromkeys(rewards, 0.0)  # exactly 0, where rounding would leave something for `normalize` to blow up
    total = sum(rewards.values())
    scale = statistics.stdev(rewards.values()) + _STD_FLOOR if normalize else 1.0
    return {index: (reward - (total - reward) / (len(rewards) - 1)) / scale for index, reward in rewards.items()}
