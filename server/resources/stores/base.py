"""Defines what every store does. Requests on one session take effect one at a time, each whole or not at all.

An environment that raises or runs out of time fails its own episode and no other. Its `close` runs once the episode has
ended, failed or expired.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from tokengym.environments.core.deadline import Deadline, Late
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.wire import Failure
from tokengym.errors import TokengymError, UsageError
from tokengym.server.common.running import SHUTDOWN_SECONDS
from tokengym.server.resources.hosted import HostedEnv, HostedSession, SessionRecord
from tokengym.server.resources.metrics import Metrics
from tokengym.server.resources.settings import Settings
from tokengym.serving.guards import Refusal

log = logging.getLogger("tokengym.server")

Action: TypeAlias = Callable[[HostedSession], Awaitable[bytes]]

ENDED_SECONDS = 600.0
"""How long an ended session still answers a repeated request, and cannot be started again."""


class Store(ABC):
    def __init__(self, settings: Settings, hosted: dict[str, HostedEnv]) -> None:
        self.settings = settings
        self.hosted = hosted
        self.metrics = Metrics(settings.max_sessions)
        self._closing: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def apply(self, key: str, action: Action, new: SessionRecord | None = None) -> bytes:
        """Run `action` on the session with this key, and return its reply once the change is stored.

        If there is no such session, it is made from `new`. Without `new`, the request is refused.
        """

    @abstractmethod
    async def peek(self, key: str) -> SessionRecord | None:
        """Return a session's record without changing it, or None if there is none."""

    @abstractmethod
    async def count(self) -> int:
        """Count the live sessions."""

    @abstractmethod
    async def sweep(self) -> None:
        """Drop and close the sessions that have expired."""

    async def check(self) -> None:
        """Raise a Refusal if the store cannot be used now."""
        await self.peek("")

    async def shut_down(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=SHUTDOWN_SECONDS)

    async def _act(self, episode: HostedSession, action: Action) -> bytes | Refusal:
        """Run an action. Return its reply, or the refusal to send once the episode's failure is stored."""
        limit = self.settings.tool_timeout
        try:
            with Deadline(limit):
                return await action(episode)
        except (asyncio.CancelledError, Late) as error:
            if not (late := isinstance(error, Late)) and (task := asyncio.current_task()) and task.cancelling():
                raise
            cause = f"took longer than the limit of {limit:g} s" if late else "awaited something that was cancelled"
            failure = Failure(f"The environment {cause}.", "episode_failed")
            log.error("An episode of %s failed: %s", episode.host.name, failure.error)
            if session := episode.session:  # its thread may still hang, so nobody waits for this
                episode.session = None
                self._close_later(session)
        except UsageError as error:
            failure = Failure(_sendable(error), "usage")
        except TokengymError as error:
            failure = Failure(_sendable(error), "episode_failed")
            log.error("An episode of %s failed: %r", episode.host.name, failure.error, exc_info=error.__cause__)
        except Refusal:
            raise
        except Exception as error:  # such as a message that JSON cannot hold
            failure = Failure(f"The environment's answer cannot be sent: {_sendable(error)}", "episode_failed")
            log.exception("An episode of %s failed.", episode.host.name)
        episode.end(failure=failure)
        return Refusal(failure.code, failure.error)

    async def _retire(self, episode: HostedSession) -> None:
        """Count an episode that has just ended, and close its environment."""
        record = episode.record
        ending = "failed" if record.failure else "finished" if record.outcome else "closed"
        self.metrics.count_ending(record.env, ending)
        if session := episode.session:
            episode.session = None
            await self._close(session, self.settings.tool_timeout)

    def _expire(self, env: str, session: LocalSession | None, how: str = "expired") -> None:
        self.metrics.count_ending(env, how)
        if session:
            self._close_later(session)

    def _close_later(self, session: LocalSession) -> None:
        task = asyncio.create_task(self._close(session, None))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _close(self, session: LocalSession, seconds: float | None) -> None:
        try:
            with Deadline(seconds):
                await session.close()
        except (TokengymError, TimeoutError):
            log.exception("Closing %s failed.", type(session.env).__name__)

    def _lifetime(self, record: SessionRecord) -> float:
        return ENDED_SECONDS if record.ended else self.settings.session_ttl

    def _missing(self) -> Refusal:
        idle = self.settings.session_ttl
        return Refusal("no_session", f"No such session: it never began, lay idle for {idle:g} s, or was lost.")

    def _full(self) -> Refusal:
        return Refusal(
            "full", f"The server is at its limit of {self.settings.max_sessions:,} sessions. Try again soon."
        )


def _sendable(error: Exception) -> str:
    return str(error)[:2000].encode(errors="backslashreplace").decode()
