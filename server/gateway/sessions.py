"""The live sessions, and what is remembered of those that are over, in bounded memory.

A live session goes only when it is finished or has lain idle too long: a full gateway refuses, and never evicts.
"""

import itertools
import time
from collections import OrderedDict
from typing import Any, NamedTuple

from cachetools import TTLCache

from tokengym.sdk.chat_api.errors import ApiError, log
from tokengym.sdk.chat_api.history import History, Mark
from tokengym.sdk.chat_api.session import finished
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.server.gateway.journal import Journal
from tokengym.server.gateway.metrics import Metrics
from tokengym.server.gateway.session import GatewaySession
from tokengym.server.gateway.settings import GatewaySettings

# Shares of `max_memory`. New sessions are refused first, so that the live ones have room to reach their end.
_OPENING_SHARE = 0.6
_LIVE_SHARE = 0.9
_ENDED_SHARE = 1 - _LIVE_SHARE
MOST_LISTED = 1000


class Ended(NamedTuple):
    openings: list[list[Mark]]
    """Each conversation's first turn, by which a request that goes on is told from another episode under its ID."""
    outcome: bytes | None = None
    """What it was finished with, or None if it expired."""
    record: bytes = b""


class Sessions:
    def __init__(
        self, completer: TokenCompleter, run: RunSettings, settings: GatewaySettings, journal: Journal
    ) -> None:
        self.completer, self.run, self.settings, self.journal = completer, run, settings, journal
        self.metrics = Metrics(self.__len__, lambda: self._size)
        self._live: OrderedDict[str, GatewaySession] = OrderedDict()
        self._size = 0
        room = int(settings.max_memory * _ENDED_SHARE)
        self.ended: TTLCache[str, Ended] = TTLCache(room, max(settings.session_ttl, 3600), getsizeof=_size_of)

    def __len__(self) -> int:
        return len(self._live)

    def listing(self) -> list[dict[str, Any]]:
        """Those that have lain idle longest come first."""
        self.expire()
        now, sessions = time.monotonic(), itertools.islice(self._live.values(), MOST_LISTED)
        return [
            {"id": s.name, "turns": len(s.turns), "idle_seconds": round(now - s.used, 1), "sampling": s.is_busy}
            for s in sessions
        ]

    def get(self, id_: str) -> GatewaySession | None:
        self.expire()
        if session := self._live.get(id_):
            self.touch(session)
        return session

    def admit(self, session: GatewaySession, history: History) -> bool:
        """Refuses another turn, or says whether the session is new. A new one is kept only by `keep`."""
        id_, is_new = session.name, session.name not in self._live
        if is_new and (ended := self.ended.get(id_)) and any(map(history.keeps, ended.openings)):
            raise self.missing(id_) if ended.outcome is None else finished(id_)
        if self._size > self.settings.max_memory * (_OPENING_SHARE if is_new else _LIVE_SHARE):
            message = f"The gateway is full, with {len(self)} sessions. Finish some, or raise --max-memory."
            raise ApiError(429, "gateway_full", message)
        return is_new

    def keep(self, session: GatewaySession, history: History) -> bool:
        """True if an earlier process had begun this episode."""
        self._live[session.name] = session
        self._size += session.size
        self.ended.pop(session.name, None)
        return self.journal.open(session.name, history.messages)

    def touch(self, session: GatewaySession, grown: int = 0) -> None:
        if not session.closed:
            self._size += grown
            session.used = time.monotonic()
            self._live.move_to_end(session.name)

    def close(self, session: GatewaySession, why: str, outcome: bytes | None = None, record: bytes = b"") -> None:
        if self._live.pop(session.name, None):
            self._size -= session.size
        ended = Ended([said.marks for said in session.played() if not said.parent], outcome, record)
        if _size_of(ended) <= self.ended.maxsize:
            self.ended[session.name] = ended
        session.close()
        session.tree.close()
        self.journal.close(session.name)
        self.metrics.ended.labels(why).inc()

    def expire(self) -> None:
        deadline = time.monotonic() - self.settings.session_ttl
        expired = 0
        while self._live and (session := next(iter(self._live.values()))).used <= deadline:
            if session.is_busy:
                self.touch(session)
            else:
                self.close(session, "expired")
                expired += 1
        if expired:
            log.warning("%d sessions expired unfinished, so their episodes have no record.", expired)

    def missing(self, id_: str) -> ApiError:
        if id_ in self.ended:
            message = f"Session {id_!r} expired after {self.settings.session_ttl:g} idle seconds (--session-ttl)."
            return ApiError(404, "session_expired", message)
        message = f"There is no session {id_!r}. One starts with a chat request that has the header X-Session-ID."
        return ApiError(404, "session_not_found", message)


def _size_of(ended: Ended) -> int:
    return 1024 + 200 * sum(map(len, ended.openings)) + len(ended.outcome or b"") + len(ended.record)
