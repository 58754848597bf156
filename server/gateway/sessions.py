"""The live sessions, and what is remembered of those that are over, in bounded memory.

A live session goes only when it is finished or has lain idle too long: a full gateway refuses, and never evicts.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from cachetools import TTLCache

from tokengym.server.gateway.errors import ApiError, log
from tokengym.server.gateway.history import History, Mark
from tokengym.server.gateway.session import Session
from tokengym.server.gateway.settings import GatewaySettings

# Shares of `max_memory`. New sessions are refused first, so that the live ones have room to reach their end.
_OPENING_SHARE = 0.6
_LIVE_SHARE = 0.9
_ENDED_SHARE = 1 - _LIVE_SHARE


class Ended(NamedTuple):
    first_turn: list[Mark]
    """By which a request that goes on with it is told from one that starts another episode under its ID."""
    outcome: bytes | None = None
    """What it was finished with, or None if it expired."""
    record: bytes = b""


class Sessions:
    def __init__(self, settings: GatewaySettings, release: Callable[[str], None]) -> None:
        self._settings, self._release = settings, release
        self._live: OrderedDict[str, Session] = OrderedDict()
        self._size = 0
        room = int(settings.max_memory * _ENDED_SHARE)
        self.ended: TTLCache[str, Ended] = TTLCache(room, max(settings.session_ttl, 3600), getsizeof=_size_of)

    def __len__(self) -> int:
        return len(self._live)

    def get(self, id_: str) -> Session | None:
        self.expire()
        if session := self._live.get(id_):
            self.touch(id_, session)
        return session

    def admit(self, id_: str, history: History) -> Session:
        """The session for another turn. A new one is kept only once it is given to `keep`."""
        session = self._live.get(id_)
        if not session and (ended := self.ended.get(id_)) and ended.first_turn and history.keeps(ended.first_turn):
            if ended.outcome is None:
                raise self.missing(id_)
            raise finished(id_)
        if self._size > self._settings.max_memory * (_LIVE_SHARE if session else _OPENING_SHARE):
            message = f"The gateway is full, with {len(self)} sessions. Finish some, or raise --max-memory."
            raise ApiError(429, "gateway_full", message)
        return session or Session()

    def keep(self, id_: str, session: Session) -> None:
        if id_ not in self._live:
            self._live[id_] = session
            self._size += session.size
            self.ended.pop(id_, None)

    def touch(self, id_: str, session: Session, grown: int = 0) -> None:
        if not session.closed:
            self._size += grown
            session.used = time.monotonic()
            self._live.move_to_end(id_)

    def close(self, id_: str, outcome: bytes | None = None, record: bytes = b"") -> None:
        session = self._live.pop(id_)
        session.closed = True
        self._size -= session.size
        for task in session.tasks:
            task.cancel()
        self._release(session.key)
        ended = Ended(next((node.marks for node in session.played()), []), outcome, record)
        if _size_of(ended) <= self.ended.maxsize:
            self.ended[id_] = ended

    def expire(self) -> None:
        deadline = time.monotonic() - self._settings.session_ttl
        expired = 0
        while self._live:
            id_, session = next(iter(self._live.items()))
            if session.used > deadline:
                break
            if session.tasks:
                self.touch(id_, session)
            else:
                self.close(id_)
                expired += 1
        if expired:
            log.warning("%d sessions expired unfinished, so their episodes have no record.", expired)

    def missing(self, id_: str) -> ApiError:
        if id_ in self.ended:
            message = f"Session {id_!r} expired after {self._settings.session_ttl:g} idle seconds (--session-ttl)."
            return ApiError(404, "session_expired", message)
        message = f"There is no session {id_!r}. One starts with a chat request that has the header X-Session-ID."
        return ApiError(404, "session_not_found", message)


def finished(id_: str) -> ApiError:
    return ApiError(409, "session_finished", f"Session {id_!r} is finished. Give each episode an ID of its own.")


def _size_of(ended: Ended) -> int:
    return 1024 + 200 * len(ended.first_turn) + len(ended.outcome or b"") + len(ended.record)
