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
from tokengym.server.gateway.request import ChatRequest
from tokengym.server.gateway.turns import Answer, read_turn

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
    """Whether `tokens` are those of the history, up to and with its message at `last`."""

    def __init__(
        self, chat_format: ChatFormat, history: History, last: int, tokens: list[int], request: ChatRequest, gaps: bool
    ) -> None:
        """With `gaps`, a turn may begin before its `generation_token_ids`, as under a thinking budget."""
        self._format, self._history, self._tokens = chat_format, history, tokens
        self._request, self._gaps = request, gaps
        self._replies = [index for index in history.replies if index <= last]
        self._misses = 0
        self._places: dict[int, range] = {}
        """Where each reply's own fields put its generation, unless they are missing or from before an edit."""
        for index in self._replies:
            prompt, generation = history.tokens(index)
            if generation and self._begins_with(prompt + generation):
                self._places[index] = range(len(prompt), len(prompt) + len(generation))

    def tape(self) -> Tape | None:
        """The tape at the end of the last turn, or None if the proof fails."""
        # The segment starts at the first turn, after example turns, or where the history was last edited.
        placed, pairs = self._places, itertools.pairwise([-1, *self._replies])
        starts = [index for before, index in pairs if index in placed and before not in placed]
        starts += [index for index in self._replies if index not in placed]
        return next(filter(None, map(self._play_from, starts)), None)

    def _play_from(self, start: int) -> Tape | None:
        tape, played = None, 0
        for index in self._replies[self._replies.index(start) :]:
            if self._misses > _MOST_MISSES:
                return None
            if after := self._play(tape, played, index):
                tape, played = after, index + 1
                continue
            self._misses += 1
            if tape is None or index in self._places:
                return None
            # Otherwise the agent wrote this message itself, and it lies in the next prompt.
        return tape if tape and played > self._replies[-1] and tape.prompt_ids == self._tokens else None

    def _play(self, tape: Tape | None, played: int, index: int) -> Tape | None:
        """A tape that goes on through the reply at `index`, if the tokens do."""
        news = self._history.messages[played:index]
        try:
            if tape is None:
                tape = self._format.open(news, self._history.tools)
            else:
                (tape := tape.fork()).add_messages(news)
            return tape if self._reads_as(tape, index) else None
        except (UsageError, HistoryError):
            return None

    def _reads_as(self, tape: Tape, index: int) -> bool:
        place, sent = self._places.get(index), self._history.marks[index]
        while self._begins_with(tape.prompt_ids):
            start = len(tape.prompt_ids)
            end = self._after_stop_token(start, place.stop if place else len(self._tokens))
            reply = read_turn(self._format, tape, self._tokens[start:end], self._request)
            if place and start < end <= place.start and not (reply.content or reply.calls):
                # NeMo Gym folds a turn that only reasoned into the next message.
                tape.add_messages([])
                sent = sent._replace(reasoning=0)
                continue
            if place and (end != place.stop or start > place.start or (start < place.start and not self._gaps)):
                return False
            for call, id_ in zip(reply.calls, call_ids(self._history.messages[index]), strict=False):
                call.id = id_  # some templates show it beside the result
            return self._history.mark(reply.to_message()).is_kept_in(sent)
        return False

    def _after_stop_token(self, start: int, limit: int) -> int:
        stops = self._format.stop_token_ids
        return next((index + 1 for index in range(start, limit) if self._tokens[index] in stops), limit)

    def _begins_with(self, token_ids: list[int]) -> bool:
        return self._tokens[: len(token_ids)] == token_ids
