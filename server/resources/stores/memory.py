"""Keeps each session as live objects in this process. It is the fastest store, and needs no state to be declared."""

import asyncio
import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from cachetools import TTLCache

from tokengym.server.resources.hosted import HostedEnv, HostedSession, SessionRecord
from tokengym.server.resources.settings import Settings
from tokengym.server.resources.stores.base import ENDED_SECONDS, Action, Store
from tokengym.serving.guards import Refusal

MAX_ENDED = 10_000


@dataclass(slots=True)
class _Slot:
    episode: HostedSession
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    deadline: float = math.inf


class MemoryStore(Store):
    def __init__(self, settings: Settings, hosted: dict[str, HostedEnv]) -> None:
        super().__init__(settings, hosted)
        self._live: OrderedDict[str, _Slot] = OrderedDict()
        """They are in order of deadline, so a sweep looks only at what has expired."""
        self._ended = TTLCache[str, SessionRecord](MAX_ENDED, ENDED_SECONDS)

    async def apply(self, key: str, action: Action, new: SessionRecord | None = None) -> bytes:
        slot = self._find(key) or self._make(key, new)
        await slot.lock.acquire()  # `async with` costs twice as much
        try:
            episode = slot.episode
            try:
                reply = await self._act(episode, action)
            finally:
                if key in self._live:
                    slot.deadline = time.monotonic() + self.settings.session_ttl
                    self._live.move_to_end(key)
            if episode.record.ended:
                self._ended.setdefault(key, episode.record)
                if self._live.pop(key, None):
                    await self._retire(episode)
        finally:
            slot.lock.release()
        if isinstance(reply, Refusal):
            raise reply
        return reply

    async def peek(self, key: str) -> SessionRecord | None:
        return slot.episode.record if (slot := self._find(key)) else None

    async def count(self) -> int:
        return len(self._live)

    async def sweep(self) -> None:
        self._drop_expired()

    async def shut_down(self) -> None:
        while self._live:
            episode = self._live.popitem()[1].episode
            self._expire(episode.record.env, episode.session, "closed")
        await super().shut_down()

    def _find(self, key: str) -> _Slot | None:
        if slot := self._live.get(key):
            if slot.deadline > time.monotonic() or slot.lock.locked():
                return slot
            self._drop_expired()
        elif ended := self._ended.get(key):
            return _Slot(HostedSession(self.hosted[ended.env], ended))
        return None

    def _make(self, key: str, record: SessionRecord | None) -> _Slot:
        if record is None:
            raise self._missing()
        slot = _Slot(HostedSession(self.hosted[record.env], record))
        if not record.ended:
            self._drop_expired()
            if len(self._live) >= self.settings.max_sessions:
                raise self._full()
            self._live[key] = slot
        return slot

    def _drop_expired(self) -> None:
        now = time.monotonic()
        expired = []
        for key, slot in self._live.items():
            if not slot.lock.locked():
                if slot.deadline > now:
                    break
                expired.append(key)
        for key in expired:
            episode = self._live.pop(key).episode
            self._expire(episode.record.env, episode.session)
            episode.end()
        self._ended.expire()
