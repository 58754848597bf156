"""Continues a conversation from the token fields on its replies, once they are proved to be that conversation's.

The proof plays the conversation again over the tokens: each prompt must be the one that its messages give, and each
turn must read as its message. Fields that this process handed out are known without it.
"""

import itertools
from array import array

from cachetools import LRUCache

from tokengym.errors import HistoryError, UsageError
from tokengym.sdk.tokens import ChatFormat, Tape
from tokengym.server.gateway.history import History, Mark, call_ids
from tokengym.server.gateway.turns import Answer, continued, read_turn

_REMEMBERED_MARKS = 200_000
_MOST_MISSES = 32
"""How many renderings that do not fit a proof may cost."""


class HandedOut:
    """The latest token fields that were sent to agents, each with its conversation and its routing key."""

    def __init__(self) -> None:
        self._known: LRUCache[int, tuple[list[Mark], str]] = LRUCache(_REMEMBERED_MARKS, lambda kept: len(kept[0]) + 2)

    def add(self, history: History, answer: Answer, key: str) -> None:
        if len(history.marks) < _REMEMBERED_MARKS // 10:
            marks = [*history.marks, history.mark(answer.message)]
            self._known[_name(history, answer.token_ids, call_ids(answer.message))] = marks, key

    def take(self, history: History, reply: int, token_ids: list[int]) -> str | None:
        """The routing key, if these are known to be the tokens of the messages up to the one at `reply`."""
        marks, key = self._known.get(_name(history, token_ids, call_ids(history.messages[reply])), ([], None))
        return key if len(marks) == reply + 1 and history.keeps(marks) else None


def _name(history: History, token_ids: list[int], calls: list[str]) -> int:
    # Call IDs keep apart the episodes of a group that have sampled the same, so that each keeps its own worker.
    return hash((history.tools_mark, array("I", token_ids).tobytes(), *calls))


class Proof:
    """Whether `token_ids` are the tokens of the history, up to and with its message at `last`."""

    def __init__(
        self, chat_format: ChatFormat, history: History, last: int, token_ids: list[int], stops: list[str], gaps: bool
    ) -> None:
        """With `gaps`, a turn may begin before its `generation_token_ids`, as under a thinking budget."""
        self._format, self._history, self._tokens, self._stops, self._gaps = (
            chat_format,
            history,
            token_ids,
            stops,
            gaps,
        )
        self._replies = [index for index in history.replies if index <= last]
        self._misses = 0
        self._places: dict[int, range] = {}
        """Where each reply's own fields put its generation, unless they are missing or from before an edit."""
        for index in self._replies:
            prompt, generation = history.tokens(index)
            if generation and self._begins_with(prompt + generation):
                self._places[index] = range(len(prompt), len(prompt) + len(generation))

    def holds(self) -> bool:
        # The segment starts at the first turn, after example turns, or where the history was last edited.
        placed = self._places
        starts = [
            now for before, now in itertools.pairwise([-1, *self._replies]) if now in placed and before not in placed
        ]
        starts += [index for index in self._replies if index not in placed]
        return any(map(self._holds_from, starts))

    def _holds_from(self, start: int) -> bool:
        previous: tuple[int, list[int]] | None = None
        for index in self._replies[self._replies.index(start) :]:
            if self._misses > _MOST_MISSES:
                return False
            if (end := self._end_of_turn(index, previous)) is not None:
                previous = index, self._tokens[:end]
                continue
            self._misses += 1
            if previous is None or index in self._places:
                return False
            # Otherwise the agent wrote this message itself, and it lies in the next prompt.
        return previous == (self._replies[-1], self._tokens)

    def _end_of_turn(self, index: int, previous: tuple[int, list[int]] | None) -> int | None:
        history = self._history
        try:
            if previous is None:
                tape = self._format.open(history.messages[:index], history.tools)
            else:
                tape = continued(self._format, history, *previous, index)
            return self._read(tape, index)
        except (UsageError, HistoryError):
            return None

    def _read(self, tape: Tape, index: int) -> int | None:
        place, sent = self._places.get(index), self._history.marks[index]
        while self._begins_with(tape.prompt_ids):
            start = len(tape.prompt_ids)
            end = self._after_stop_token(start, place.stop if place else len(self._tokens))
            reply = read_turn(self._format, tape, self._tokens[start:end], self._stops)
            if place and start < end <= place.start and not (reply.content or reply.calls):
                # NeMo Gym folds a turn that only reasoned into the next message.
                tape.add_messages([])
                sent = sent._replace(reasoning=0)
                continue
            if place and (end != place.stop or start > place.start or (start < place.start and not self._gaps)):
                return None
            whole = self._history.mark(reply.to_message())
            del reply.calls[1:]  # what is left under `parallel_tool_calls: false`
            return end if whole.is_kept_in(sent) or self._history.mark(reply.to_message()).is_kept_in(sent) else None
        return None

    def _after_stop_token(self, start: int, limit: int) -> int:
        stops = self._format.stop_token_ids
        return next((index + 1 for index in range(start, limit) if self._tokens[index] in stops), limit)

    def _begins_with(self, token_ids: list[int]) -> bool:
        return self._tokens[: len(token_ids)] == token_ids
