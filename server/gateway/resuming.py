"""Continues a conversation from the token fields that an agent sends back, when no session holds its turns.

The tokens are used only if they really belong to that conversation: the gateway either remembers sending them, or
checks them. A call's ID proves nothing here, so its arguments must be the ones that were sampled.
"""

import itertools
from array import array
from collections.abc import Callable

from cachetools import LRUCache
from msgspec.structs import replace

from tokengym.environments.core.messages import Reply
from tokengym.errors import HistoryError, UsageError
from tokengym.sdk.chat_api.history import ChatHistory, MessageHash, call_ids
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import RequestOptions
from tokengym.sdk.chat_api.session import ChatSession, MatchedRequest
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.templates import RenderState
from tokengym.sdk.templates.renderer import cut_reply, stop_at

_REMEMBERED_MESSAGES = 200_000
_MOST_MISSES = 32
"""A check gives up after this many renderings that do not fit the tokens."""


class SentTokens:
    """Remembers the token fields that went out lately, with their routing keys. Those need no check."""

    def __init__(self) -> None:
        self._known: LRUCache[int, tuple[list[MessageHash], str]]
        self._known = LRUCache(_REMEMBERED_MESSAGES, lambda kept: len(kept[0]) + 2)

    def add(self, session: ChatSession, matched: MatchedRequest, turn: ChatTurn) -> None:
        history = _as_shown(matched)
        if len(history.hashes) < _REMEMBERED_MESSAGES // 10 and (tokens := turn.node.completion.tokens):
            hashes = [*history.hashes, turn.hashes[-1]]
            self._known[_cache_key(history, tokens.ids(), call_ids(turn.messages[-1]))] = hashes, session.tree.key

    def routing_key(self, history: ChatHistory, reply: int, token_ids: list[int]) -> str | None:
        """Return the routing key, if these are known to be the tokens of the messages up to the one at `reply`."""
        hashes, key = self._known.get(_cache_key(history, token_ids, call_ids(history.messages[reply])), ([], None))
        return key if len(hashes) == reply + 1 and history.keeps(hashes, trusts_ids=False) else None


def resume(session: ChatSession, matched: MatchedRequest, sent: SentTokens | None = None) -> None:
    """Make a request go on from its token fields. If they are not its conversation's own, mark it as edited."""
    tree, completer, history, asked = session.tree, session.tree.completer, _as_shown(matched), matched.request.options
    assert isinstance(completer, TokenCompleter)
    added, mode = len(history.messages) - len(matched.history.messages), completer.chat_format.history

    def fields(index: int) -> tuple[list[int], list[int]]:
        return matched.request.token_ids(index - added)

    reply = next((index for index in reversed(history.replies) if fields(index)[1] or asked.required_prefix), None)
    if reply is None:
        return
    token_ids, news = asked.required_prefix or list(itertools.chain(*fields(reply))), history.messages[reply + 1 :]
    if mode == "template" and news:  # the whole prompt is rendered again, so no earlier token is reused
        return
    key = sent and sent.routing_key(history, reply, token_ids)
    tree.key = key or tree.key
    # Strict mode compares the template's text with the turns as they were sampled, not as they were sent back.
    if mode == "template" or (key and mode != "strict"):
        state: RenderState | None = completer.renderer.resume(history.messages[: reply + 1], history.tools, token_ids)
    else:
        state = _TokenCheck(completer, history, fields, reply, token_ids, asked).state()
    if state is None:
        matched.prefix = "edited"
        matched.edit = f"since the token fields of messages[{reply}] were made, or they are another conversation's"
        return
    matched.query = replace(matched.query, rendered=completer.renderer.extend(state, news))
    matched.prefix = "new" if mode == "template" else "continued"


def _as_shown(matched: MatchedRequest) -> ChatHistory:
    """Return the history as the model sees it, with any sentence that asks for a schema."""
    history = matched.history
    if matched.request.options.schema is None:
        return history
    return ChatHistory(matched.query.messages, history.tools, history.tags)


def _cache_key(history: ChatHistory, token_ids: list[int], calls: list[str]) -> int:
    # Call IDs keep apart the episodes of a group that have sampled the same, so that each keeps its own worker.
    return hash((history.tools_hash, array("I", token_ids).tobytes(), *calls))


class _TokenCheck:
    """Checks that `tokens` are those of a history, up to the end of its message at `last`.

    It plays the conversation again over the tokens. Each prompt must be the one that its messages give, and each turn
    must parse to its message.
    """

    def __init__(
        self,
        completer: TokenCompleter,
        history: ChatHistory,
        fields: Callable[[int], tuple[list[int], list[int]]],
        last: int,
        tokens: list[int],
        asked: RequestOptions,
    ) -> None:
        self._format, self._history, self._tokens = completer.chat_format, history, tokens
        self._renderer = completer.renderer
        self._single_call, self._stops = asked.single_call, asked.sampling.over(RunSettings()).stop
        self._gaps = bool(completer.thinking_budget) or asked.forced_call is not None
        """Whether a turn may begin before its `generation_token_ids`."""
        self._replies = [index for index in history.replies if index <= last]
        self._misses = 0
        self._places: dict[int, range] = {}
        """Where each reply's token fields say that it is. A reply is left out if they are missing or predate an
        edit."""
        for index in self._replies:
            prompt, generation = fields(index)
            if generation and self._begins_with(prompt + generation):
                self._places[index] = range(len(prompt), len(prompt) + len(generation))

    def state(self) -> RenderState | None:
        """Return the state at the end of the last turn, or None if the tokens are not this history's."""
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
        """Return the state after the reply at `index`, or None if the tokens do not go on that way."""
        news = self._history.messages[played:index]
        try:
            if state is None:
                return self._after_reply(self._renderer.open(news, self._history.tools), index)
            return self._after_reply(self._renderer.extend(state, news), index)
        except (UsageError, HistoryError):
            return None

    def _after_reply(self, state: RenderState, index: int) -> RenderState | None:
        """Return the state after the turn that follows this prompt in the tokens, if it reads as its message does."""
        place, sent = self._places.get(index), self._history.hashes[index]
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
            return state if self._history.hash_reply(reply.to_message()).is_kept_by(sent, trusts_ids=False) else None
        return None

    def _read(self, state: RenderState, token_ids: list[int]) -> tuple[RenderState, Reply]:
        """Take known tokens as the next turn, and return the reply as the agent got it."""
        state, reply = self._renderer.parse(self._renderer.add_sampled(state, token_ids))
        cut_reply(reply, stop_at(self._format, token_ids, self._stops)[1])
        if self._single_call:
            del reply.calls[1:]
        return state, reply

    def _after_stop_token(self, start: int, limit: int) -> int:
        stops = self._format.stop_token_ids
        return next((index + 1 for index in range(start, limit) if self._tokens[index] in stops), limit)

    def _begins_with(self, token_ids: list[int]) -> bool:
        return self._tokens[: len(token_ids)] == token_ids
