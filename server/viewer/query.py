"""Which episodes the list shows, and in what order. A search matches what a task holds, never its fields' names."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokengym.environments.core.messages import as_text
from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.summary import WIN_METRICS

_LABEL_LENGTH = 120
_CHAT_WORDS = {"role": ("system", "developer", "user", "assistant", "tool"), "type": ("text", "input_text")}
"""Every task in chat form has these values, so they count as field names do."""

Only = Literal["", "won", "lost", "malformed", "gradient", "no_gradient"]
Order = Literal["episode", "reward", "turns", "sampled_tokens"]


class Selection(Struct, frozen=True):
    search: str = ""
    stop_reason: str = ""
    only: Only = ""
    order: Order = "episode"
    descending: bool = False


class Search:
    def __init__(self, episodes: Sequence[Digest]) -> None:
        """`episodes` may grow."""
        self._episodes = episodes
        self._task_texts: dict[int, str] = {}

    def run(self, query: Selection, numbers: list[int]) -> list[int]:
        episodes = self._episodes
        if query.only:
            keeps = _test(query.only, [episodes[number] for number in numbers])
            numbers = [number for number in numbers if keeps(episodes[number])]
        if query.stop_reason:
            numbers = [number for number in numbers if episodes[number].stop_reason == query.stop_reason]
        for word in query.search.casefold().split():
            numbers = [number for number in numbers if self._holds(episodes[number], word)]
        if query.order == "episode":
            return numbers[::-1] if query.descending else numbers

        def rank(number: int) -> float:
            value: float | None = getattr(episodes[number], query.order)
            return float("inf") if value is None else -value if query.descending else value

        return sorted(numbers, key=rank)

    def _holds(self, episode: Digest, word: str) -> bool:
        if (text := self._task_texts.get(id(episode.task))) is None:
            text = self._task_texts[id(episode.task)] = "\n".join(_values(episode.task)).casefold()
        return (
            word in text
            or episode.task_id.casefold().startswith(word)
            or word == episode.run_id.casefold()
            or word in f"{episode.error or ''}\n{episode.group_label or ''}\n{episode.seat or ''}".casefold()
        )


def won(episode: Digest) -> bool | None:
    for name in WIN_METRICS if episode.reward is not None else ():
        if (value := episode.metrics.get(name)) is not None:
            return value >= 1
    return None


def label(episode: Digest) -> str:
    """The task's question and plain values, which tell it from others better than its field names do."""
    values = [as_text(value) for value in episode.task.values() if isinstance(value, str | int | float)]
    return " · ".join(filter(None, [_question(episode.task), *values]))[:_LABEL_LENGTH] or episode.task_id


def _question(task: dict[str, Any]) -> str:
    """The last user message of a task in chat form, whose other fields are often the same in every row."""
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
            yield as_text(value)
