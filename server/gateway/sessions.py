"""Holds the open sessions, and remembers those that have ended, in bounded memory.

An open session is never evicted. It ends when it is finished, or when it has been idle for too long.
"""

import asyncio
import itertools
import secrets
import sys
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from tokengym.environments.core.messages import images_in, text_of
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.errors import MAYBE_CACHED, ApiError, log
from tokengym.sdk.chat_api.history import MessageHash, call_ids
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.session import ChatSession, MatchedRequest, SessionOptions, finished
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.server.gateway.journal import Journal
from tokengym.server.gateway.resuming import resume
from tokengym.server.gateway.settings import GatewaySettings

MOST_LISTED = 1000
IDLE_SECONDS = 10.0
"""In a full gateway only one session goes on. Another takes its place once it has been idle for this long."""
_POLL_SECONDS = 0.1

# Shares of `max_memory`. New sessions are refused first, so that the open ones have room to reach their end.
_NO_NEW_SESSIONS = 0.6
_ONE_AT_A_TIME = 0.8
_FOR_ENDED_SESSIONS = 0.1

# What Python's objects take, beside the text and the tokens that they hold.
_SESSION_BYTES = 3072
_TURN_BYTES = 3072
_MESSAGE_BYTES = 768
_JSON_ID_BYTES = 7


@dataclass(eq=False, slots=True)
class OpenSession:
    """A chat session, and what the gateway keeps track of for it."""

    chat: ChatSession
    used: float = field(default_factory=time.monotonic)
    size: int = _SESSION_BYTES
    lost_turns: bool = False
    """Whether the episode began before the gateway was restarted."""
    was_held_up: bool = False
    """Whether its latest request found the gateway full, and was never answered."""

    @property
    def fault(self) -> str | None:
        """Why the episode cannot be scored fairly, if the gateway itself is to blame."""
        if self.lost_turns:
            return "The gateway was restarted during this episode, so its earlier turns are lost."
        return "The gateway was too full to answer the agent's last request." if self.was_held_up else None


class EndedSession(NamedTuple):
    """What is remembered of a session that has ended, to answer late or repeated requests."""

    openings: list[list[MessageHash]]
    """The first turn of each conversation. It tells a late request of this episode from a new episode with its ID."""
    finish: bytes | None = None
    """The body that finished it, or None if it expired."""
    record: bytes = b""

    def size(self) -> int:
        return 1024 + 200 * sum(map(len, self.openings)) + len(self.finish or b"") + len(self.record)


class SessionTable:
    """The sessions of one process, by their IDs."""

    def __init__(self, completer: TokenCompleter, run: RunSettings, settings: GatewaySettings) -> None:
        self._completer, self._run, self._settings = completer, run, settings
        self.journal = Journal(Path(settings.out) if settings.out else None)
        self.options = SessionOptions(
            in_run=False,
            token_fields=settings.token_fields,
            on_edit=settings.on_edit,
            on_repeat=settings.on_repeat,
            admit=self._admit,
            resume=resume,
            on_turn=self._count_turn,
        )
        self._open: OrderedDict[str, OpenSession] = OrderedDict()
        """The session that has been idle longest comes first."""
        self.size = 0
        """The bytes that the open sessions take."""
        self._going_on: OpenSession | None = None
        """The one session that may still grow while the gateway is full."""
        self.ended: TTLCache[str, EndedSession] = TTLCache(
            int(settings.max_memory * _FOR_ENDED_SESSIONS), max(settings.session_ttl, 3600), getsizeof=EndedSession.size
        )
        self.stop_reasons: Counter[str] = Counter()
        """Why sessions have ended, since the metrics last took these counts."""

    def __len__(self) -> int:
        return len(self._open)

    def new_chat(self, id_: str, options: SessionOptions | None = None) -> ChatSession:
        """Make a chat session. The table keeps it only once it has admitted a request of that session."""
        # An agent's own IDs often share a prefix, which some routers hash badly, so the engine gets a random key.
        tree = Tree(self._completer, self._run, secrets.token_hex(16))
        tree.lead = None  # the agent is elsewhere, and this request's task would keep its whole response in memory
        return ChatSession(tree, options or self.options, id_)

    def get(self, id_: str) -> OpenSession | None:
        self.expire()
        if session := self._open.get(id_):
            self._touch(session)
        return session

    def listing(self) -> list[dict[str, Any]]:
        """Describe the sessions that have been idle longest."""
        self.expire()
        now, sessions = time.monotonic(), itertools.islice(self._open.items(), MOST_LISTED)
        return [
            {"id": id_, "turns": len(s.chat.turns), "idle_seconds": round(now - s.used, 1), "sampling": s.chat.is_busy}
            for id_, s in sessions
        ]

    async def wait_for_room(self, session: OpenSession) -> None:
        """Return when a session may take another turn.

        If all the sessions of a full gateway were refused, none could end and make room. So one of them goes on to its
        end, and the others wait for it.
        """
        limit, session.was_held_up = self._settings.max_memory, True
        while self.size > limit * _ONE_AT_A_TIME and not session.chat.closed:
            other = self._going_on
            if other and other is not session and (other.chat.is_busy or time.monotonic() < other.used + IDLE_SECONDS):
                self._touch(session)
                await asyncio.sleep(_POLL_SECONDS)
                continue
            # Where agents leave their sessions unfinished, taking over from one after another would have no bound.
            if session.size > limit or (other and other is not session and self.size > limit):
                raise self._full()
            self._going_on = session
            break
        session.was_held_up = False

    def close(self, session: OpenSession, why: str, finish: bytes | None = None, record: bytes = b"") -> None:
        chat = session.chat
        if self._open.pop(chat.name, None):
            self.size -= session.size
        if self._going_on is session:
            self._going_on = None
        ended = EndedSession([turn.hashes for turn in chat.played() if not turn.parent], finish, record)
        if ended.size() <= self.ended.maxsize:
            self.ended[chat.name] = ended
        chat.close()
        chat.tree.close()
        self.journal.close(chat.name)
        self.stop_reasons[why] += 1

    def expire(self) -> None:
        """Close the sessions that have been idle for too long."""
        deadline = time.monotonic() - self._settings.session_ttl
        expired = 0
        while self._open and (session := next(iter(self._open.values()))).used <= deadline:
            if session.chat.is_busy:
                self._touch(session)
            else:
                self.close(session, "expired")
                expired += 1
        if expired:
            log.warning("%d sessions expired unfinished, so their episodes have no record.", expired)

    def missing(self, id_: str) -> ApiError:
        """Return the error for a session that is not open."""
        if id_ in self.ended:
            message = f"Session {id_!r} expired after {self._settings.session_ttl:g} idle seconds (--session-ttl)."
            return ApiError(404, "session_expired", message)
        message = f"No chat request has named the session {id_!r}, in its URL or in the header X-Session-ID."
        return ApiError(404, "session_not_found", f"{message} {MAYBE_CACHED}")

    def _admit(self, chat: ChatSession, matched: MatchedRequest) -> None:
        """Open a session at its first request, or refuse to."""
        id_, history = chat.name, matched.history
        if id_ in self._open:
            return
        if (ended := self.ended.get(id_)) and any(map(history.keeps, ended.openings)):
            raise self.missing(id_) if ended.finish is None else finished(id_)
        if self.size > self._settings.max_memory * _NO_NEW_SESSIONS:
            raise self._full()
        has_earlier_turns = any(
            matched.request.token_ids(index)[1]
            or any(matching.is_call_of(id_, call_id) for call_id in call_ids(history.messages[index]))
            for index in history.replies
        )
        self._open[id_] = OpenSession(chat, lost_turns=self.journal.open(id_, history.messages) or has_earlier_turns)
        self.size += _SESSION_BYTES
        self.ended.pop(id_, None)

    def _count_turn(self, chat: ChatSession, matched: MatchedRequest, turn: ChatTurn) -> None:
        self._completer.forget_ids(chat.tree.key)  # the next request may be long in coming
        if not chat.closed:
            has_json = self._settings.token_fields or self._completer.sampler.engine.sends_json
            session, size = self._open[chat.name], _size_of(turn, has_json)
            session.size += size
            self.size += size
            self._touch(session)

    def _touch(self, session: OpenSession) -> None:
        session.used = time.monotonic()
        self._open.move_to_end(session.chat.name)

    def _full(self) -> ApiError:
        message = f"The gateway is full, with {len(self)} sessions. Finish some, or raise --max-memory."
        return ApiError(429, "gateway_full", message)


def _size_of(turn: ChatTurn, has_json: bool) -> int:
    """Estimate the bytes that a turn adds to its session. With `has_json`, its prompt keeps its IDs as JSON too."""
    completion, earlier = turn.node.completion, turn.parent and turn.parent.node.completion.tokens
    # A text is held up to three times, and one emoji makes each of its characters take four bytes.
    texts = [msgspec.json.encode(each | {"content": text_of(each["content"])}).decode() for each in turn.messages]
    size = _TURN_BYTES + sum([_MESSAGE_BYTES + 3 * sys.getsizeof(text) for text in texts])
    size += sum([_MESSAGE_BYTES + len(image.url) for image in images_in(turn.messages)])  # all share the one string
    size += len(kept.gaps) + 40 * (len(kept.index) + len(kept.sizes)) if (kept := completion.kept) else 0
    if tokens := completion.tokens:
        shared = earlier.length if earlier and tokens.extends(earlier) else 0
        size += (4 + _JSON_ID_BYTES * has_json) * (tokens.length - shared) + 8 * len(completion.logprobs)
    size += len(routing.data) if (routing := completion.routed_experts) else 0
    return size if turn.parent else size + 8 * len(msgspec.json.encode(turn.node.query.tools))
