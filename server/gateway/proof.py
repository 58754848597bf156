"""Proves that token fields are a conversation's own, by playing the conversation again over the tokens.

Each prompt must be the one that its messages give, and each turn must read as its message.
"""

import itertools
from collections.abc import Callable

from tokengym.environments.core.messages import Reply
from tokengym.errors import HistoryError, UsageError
from tokengym.sdk.chat_api.history import History, call_ids
from tokengym.sdk.chat_api.request import Ask
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.templates import RenderState
from tokengym.sdk.templates.stops import cut_reply, stop_at

_MOST_MISSES = 32
"""How many renderings that do not fit a proof may cost."""


class Proof:
    """Whether `tokens` are those of the history, up to and with its message at `last`."""

    def __init__(
        self,
        completer: TokenCompleter,
        history: History,
        fields: Callable[[int], tuple[list[int], list[int]]],
        last: int,
        tokens: list[int],
        ask: Ask,
    ) -> None:
        self._format, self._history, self._tokens = completer.chat_format, history, tokens
        self._renderer = completer.renderer
        self._one_call, self._stops = ask.one_call, ask.sampling.over(RunSettings()).stop
        self._gaps = bool(completer.thinking_budget) or ask.forced_call is not None
        """Whether a turn may begin before its `generation_token_ids`."""
        self._replies = [index for index in history.replies if index <= last]
        self._misses = 0
        self._places: dict[int, range] = {}
        """Where each reply's own fields put its generation, unless they are missing or from before an edit."""
        for index in self._replies:
            prompt, generation = fields(index)
            if generation and self._begins_with(prompt + generation):
                self._places[index] = range(len(prompt), len(prompt) + len(generation))

    def state(self) -> RenderState | None:
        """The state at the end of the last turn, or None if the proof fails."""
        # The segment starts at the first turn, after example turns, or where the history was last edited.
        placed, pairs = self._places, itertools.pairwise([-1, *self._replies])
        starts = [index for before, index in pairs if index in placed and before not in placed]
        starts += [index for index in self._replies if index not in placed]
        return next(filter(None, map(self._play_from, starts)), None)

    def _play_from(self, start: int) -> RenderState | None:
        state, played = None, 0
        for index in self._replies[self._replies.index(start) :]:
            if self._misses > _MOST_MISSES:
                return None
            if after := self._play(state, played, index):
                state, played = after, index + 1
                continue
            self._misses += 1
            if state is None or index in self._places:
                return None
            # Otherwise the agent wrote this message itself, and it lies in the next prompt.
        return state if state and played > self._replies[-1] and state.prompt.ids() == self._tokens else None

    def _play(self, state: RenderState | None, played: int, index: int) -> RenderState | None:
        """A state that goes on through the reply at `index`, if the tokens do."""
        news = self._history.messages[played:index]
        try:
            if state is None:
                return self._after_reply(self._renderer.open(news, self._history.tools), index)
            return self._after_reply(self._renderer.extend(state, news), index)
        except (UsageError, HistoryError):
            return None

    def _after_reply(self, state: RenderState, index: int) -> RenderState | None:
        """Return the state after the turn that follows this prompt in the tokens, if it reads as its message does."""
        place, sent = self._places.get(index), self._history.marks[index]
        while self._begins_with(state.prompt.ids()):
            start = state.prompt.length
            end = self._after_stop_token(start, place.stop if place else len(self._tokens))
            state, reply = self._read(state, self._tokens[start:end])
            if place and start < end <= place.start and not (reply.content or reply.calls):
                # NeMo Gym folds a turn that only reasoned into the next message.
                state, sent = self._renderer.extend(state, []), sent._replace(reasoning=0)
                continue
            if place and (end != place.stop or start > place.start or (start < place.start and not self._gaps)):
                return None
            for call, id_ in zip(reply.calls, call_ids(self._history.messages[index]), strict=False):
                call.id = id_  # some templates show it beside the result
            return state if self._history.is_kept(self._history.mark(reply.to_message()), sent) else None
        return None

    def _read(self, state: RenderState, token_ids: list[int]) -> tuple[RenderState, Reply]:
        """Take known tokens as the next turn, and read them as the agent was told of them."""
        state, reply = self._renderer.parse(self._renderer.add_sampled(state, token_ids))
        cut_reply(reply, stop_at(self._format, token_ids, self._stops)[1])
        if self._one_call:
            del reply.calls[1:]
        return state, reply

    def _after_stop_token(self, start: int, limit: int) -> int:
        stops = self._format.stop_token_ids
        return next((index + 1 for index in range(start, limit) if self._tokens[index] in stops), limit)

    def _begins_with(self, token_ids: list[int]) -> bool:
        return self._tokens[: len(token_ids)] == token_ids
