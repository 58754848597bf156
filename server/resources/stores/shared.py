"""Keeps each session as versioned JSON in a database, so that any worker can serve any session.

A request loads the session and runs on its own copy. It is answered only once that copy has replaced the revision that
it loaded. If another request got there first, it runs again on the new state. There are no locks in the database, so a
killed worker blocks nobody.
"""

import asyncio
import json
import logging
import weakref
from typing import Protocol

import msgspec

from tokengym.environments.core.environment import Progress
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.spec import Snapshot
from tokengym.errors import EnvError, TokengymError, UsageError
from tokengym.server.resources.hosted import HostedEnv, HostedSession, SessionRecord
from tokengym.server.resources.settings import Settings
from tokengym.server.resources.stores.base import Action, Store
from tokengym.serving.guards import Refusal

log = logging.getLogger("tokengym.server")

FORMAT = 1
SWEEP_BATCH = 500
_MAX_RACES = 50


class Database(Protocol):
    """What a shared store needs of a database.

    Each method raises a `store_down` Refusal soon if it cannot be reached.
    """

    async def load(self, key: str) -> tuple[int, bytes] | None:
        """Return a session's revision and data, unless it has expired."""

    async def save(
        self, key: str, revision: int, data: bytes, live: bool, seconds: float, capacity: int
    ) -> bool | None:
        """Store the next revision of a session, if `revision` is still its latest. A new session has the revision 0.

        Return True if it was stored, False if another request got there first, and None if the store is full.
        """

    async def count(self) -> int: ...

    async def take_expired(self, limit: int) -> list[bytes]:
        """Remove expired sessions, and return the data of those that had not ended. No other caller gets them too."""

    async def close(self) -> None: ...


class _Format(msgspec.Struct):
    format: int


class _Stored(_Format):
    record: SessionRecord
    progress: Progress | None = None
    state: str = ""
    """The environment's state. The standard `json` module writes it, since that keeps any infinities."""


class SharedStore(Store):
    def __init__(self, settings: Settings, hosted: dict[str, HostedEnv], database: Database) -> None:
        for host in hosted.values():
            if host.spec.state_type is None:
                raise UsageError(
                    f"{host.name} declares no `state`, so its sessions cannot move between workers. "
                    "Declare one, or serve it from the memory store."
                )
        super().__init__(settings, hosted)
        self._database = database
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def apply(self, key: str, action: Action, new: SessionRecord | None = None) -> bytes:
        async with self._locks.setdefault(key, asyncio.Lock()):  # spares this worker from racing itself
            for _ in range(_MAX_RACES):
                if (reply := await self._attempt(key, action, new)) is not None:
                    return reply
        raise Refusal("full", "Too many requests are changing this session at once. Try again soon.")

    async def peek(self, key: str) -> SessionRecord | None:
        found = await self._database.load(key)
        return _read(found[1]).record if found else None

    async def count(self) -> int:
        return await self._database.count()

    async def sweep(self) -> None:
        while expired := await self._database.take_expired(SWEEP_BATCH):
            for data in expired:
                try:
                    episode = await self._restore(data)
                except Refusal as refusal:
                    log.warning("An expired session was dropped without its close(): %s", refusal.message)
                else:
                    self._expire(episode.record.env, episode.session)

    async def shut_down(self) -> None:
        await super().shut_down()
        await self._database.close()

    async def _attempt(self, key: str, action: Action, new: SessionRecord | None) -> bytes | None:
        """Load a session, run the action, and save. Return None if another request changed the session meanwhile."""
        revision, data = await self._database.load(key) or (0, b"")
        if revision:
            episode = await self._restore(data)
        elif new is None:
            raise self._missing()
        else:
            episode = HostedSession(
                self.hosted[new.env], msgspec.json.decode(msgspec.json.encode(new), type=SessionRecord)
            )
        was_live = not episode.record.ended
        changed = b""

        async def act_and_write(episode: HostedSession) -> bytes:
            nonlocal changed
            reply = await action(episode)
            changed = _write(episode)  # here, so that a state that cannot be written fails its episode
            return reply

        reply = await self._act(episode, act_and_write)
        record, saved = episode.record, None
        try:
            lifetime, capacity = self._lifetime(record), self.settings.max_sessions
            saved = await self._database.save(
                key, revision, changed or _write(episode), not record.ended, lifetime, capacity
            )
        finally:
            if not saved and not revision and episode.session:  # nobody else knows of what this start took
                self._close_later(episode.session)
        if saved is None:
            raise self._full()
        if not saved:
            return None
        if was_live and record.ended:
            await self._retire(episode)
        if isinstance(reply, Refusal):
            raise reply
        return reply

    async def _restore(self, data: bytes) -> HostedSession:
        stored = _read(data)
        if (host := self.hosted.get(stored.record.env)) is None:
            raise Refusal("not_found", f"This server does not host {stored.record.env!r}.")
        session: LocalSession | None = None
        if stored.progress is not None:
            try:
                snapshot = Snapshot(stored.progress, json.loads(stored.state))
                session = (await host.ready(stored.record.options)).open(stored.record.task, snapshot)
            except (TokengymError, ValueError) as error:
                raise Refusal("episode_failed", f"The stored session no longer fits {host.name}: {error}") from None
        return HostedSession(host, stored.record, session)


def _write(episode: HostedSession) -> bytes:
    stored = _Stored(FORMAT, episode.record)
    if episode.session and not episode.record.ended:
        try:
            stored.state = json.dumps(episode.host.spec.snapshot(episode.session).state)
        except (TypeError, ValueError) as error:
            raise EnvError(f"The state of {episode.host.name} cannot be stored: {error}") from error
        stored.progress = episode.session.progress
    return msgspec.json.encode(stored)


def _read(data: bytes) -> _Stored:
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) == FORMAT:
            return msgspec.json.decode(data, type=_Stored)
    except msgspec.DecodeError as error:
        raise Refusal("episode_failed", f"The stored session is damaged: {error}") from None
    raise Refusal(
        "episode_failed", f"The session is stored in format {found}; this tokengym reads {FORMAT}. Upgrade it."
    )
