"""Decides which episodes the list shows, in what order, and under what label."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokengym.sdk.records.transcript import readable
from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.summary import WIN_METRICS

_LABEL_LENGTH = 120
_CHAT_WORDS = {
    "role": ("system", "developer", "user", "assistant", "tool"),
    "type": ("text", "input_text", "image", "image_url", "input_image"),
}
"""Every task in chat form has these values, so a search ignores them, as it does the names of fields."""

Only = Literal["", "won", "lost", "malformed", "gradient", "no_gradient"]
Order = Literal["episode", "reward", "turns", "sampled_tokens"]


class Selection(Struct, frozen=True):
    """The filters and the order that the reader has chosen for the list."""

    stop_reason: str = ""
    only: Only = ""
    order: Order = "episode"
    descending: bool = False

    def of(self, episodes: Sequence[Digest], numbers: list[int]) -> list[int]:
        """Return those of `numbers` that it keeps, in its order."""
        if self.only:
            keeps = _test(self.only, [episodes[number] for number in numbers])
            numbers = [number for number in numbers if keeps(episodes[number])]
        if self.stop_reason:
            numbers = [number for number in numbers if episodes[number].stop_reason == self.stop_reason]
        if self.order == "episode":
            return numbers[::-1] if self.descending else numbers

        def rank(number: int) -> float:
            value: float | None = getattr(episodes[number], self.order)
            return float("inf") if value is None else -value if self.descending else value

        return sorted(numbers, key=rank)


def task_text(episode: Digest) -> str:
    """Return all that a task holds, without its fields' names."""
    return "\n".join(_values(episode.task))


def won(episode: Digest) -> bool | None:
    for name in WIN_METRICS if episode.reward is not None else ():
        if (value := episode.metrics.get(name)) is not None:
            return value >= 1
    return None


def label(task: dict[str, Any]) -> str:
    """Return a short label for a task, made of its question and its plain values."""
    values = [readable(value) for value in task.values() if isinstance(value, str | int | float)]
    return " · ".join(filter(None, [_question(task), *values]))[:_LABEL_LENGTH]


def _question(task: dict[str, Any]) -> str:
    """Return the last user message of a task in chat form, whose other fields are often the same in every row."""
    parameters = task.get("responses_create_params")
    for field in [*task.values(), parameters.get("input") if isinstance(parameters, dict) else None]:
        for message in reversed(field) if isinstance(field, list) else ():
            if isinstance(message, dict) and message.get("role") == "user":
                return " ".join(reversed(list(_values(message.get("content")))))
    return ""


def _test(only: Only, episodes: list[Digest]) -> Callable[[Digest], bool]:
    if only == "malformed":
        return lambda episode: episode.malformed_calls > 0
    if only in ("won", "lost"):
        return lambda episode: won(episode) is (only == "won")
    rewards: dict[tuple[str, int], set[float | None]] = {}
    for episode in episodes:
        rewards.setdefault((episode.run_id, episode.group), set()).add(episode.reward)
    return lambda episode: (len(rewards[episode.run_id, episode.group] - {None}) > 1) is (only == "gradient")


def _values(task: object) -> Iterator[str]:
    waiting = [task]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += (item for key, item in value.items() if item not in _CHAT_WORDS.get(key, ()))
        elif isinstance(value, list):
            waiting += value
        elif value is not None:
            yield readable(value)
