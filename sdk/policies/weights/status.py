"""Tracks which weights a policy has, and holds back its generations while they change, on every thread and loop.

Sampling takes no lock. A turn joins `in_flight` before its last look at `resumed`, and an update sets `resumed` before
it reads `in_flight`, so one of the two always sees the other.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokengym.environments.core.deadline import Deadline
from tokengym.errors import EngineError, UsageError
from tokengym.sdk.policies.weights.compatibility import WeightChecker

_DRAIN_POLL_SECONDS = 0.005
_STEPS_NAMED = 64


class WeightStatus:
    """The version and step of one policy's weights, and whether an update has paused its sampling."""

    def __init__(self) -> None:
        self.updates = 0
        """How many have begun. A failure that overlaps one is not the engine's fault."""
        self.version: str | None = None
        """The last one that this process set."""
        self.step = 0
        """How many updates have changed the weights."""
        self.versions: dict[int, str | None] = {}
        """The engine's name for each recent step."""
        self.copies: list[Callable[[], Future[Any]]] = []
        """Each tells a copy of the policy in a worker process how things stand now."""
        self.replaced_adapters: list[str] = []
        """The names of adapters that are still loaded, because a turn may be sampling from them."""
        self.checker = WeightChecker()
        """Knows the served model, from one update to the next."""
        self.fault: str | None = None
        """Why nothing may be sampled until an update succeeds."""
        self.resumed: Future[None] | None = None
        """None unless sampling is paused. It is done when sampling resumes."""
        self.in_flight: dict[Deadline, asyncio.AbstractEventLoop] = {}
        self._pausing = threading.Lock()

    async def wait(self) -> None:
        """Wait until sampling is not paused. Raise if the last update failed."""
        while (resumed := self.resumed) is not None:
            await asyncio.wrap_future(resumed)
        if self.fault:
            raise EngineError(self.fault)

    def pause(self) -> None:
        with self._pausing:
            if self.resumed is not None:
                raise UsageError("This policy is in a weight update already. Let that one end first.")
            resumed: Future[None] = Future()
            resumed.set_running_or_notify_cancel()  # or one cancelled episode would cancel it for all
            self.resumed = resumed
            self.updates += 1

    def advance(self, version: str | None) -> None:
        """Count a new step of the weights. With no `version`, the engine goes on calling them what it did."""
        recent = {step: name for step, name in self.versions.copy().items() if step > self.step - _STEPS_NAMED}
        self.versions = recent | {self.step + 1: version or self.versions.get(self.step)}
        self.step += 1

    async def tell_copies(self) -> None:
        """Wait until every copy has heard how things stand. If the wait is cancelled, the news still reaches them."""
        if answers := [asyncio.wrap_future(tell()) for tell in self.copies[:]]:
            # A copy whose process has died holds no turn, so its error does not matter.
            await asyncio.shield(asyncio.gather(*answers, return_exceptions=True))

    async def drain(self, blocked: asyncio.AbstractEventLoop | None) -> None:
        """Wait for the turns now in flight, but for those on a loop that is itself waiting for the update."""
        for turn, loop in self.in_flight.copy().items():
            while turn in self.in_flight and loop is not blocked and loop.is_running():
                await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def resume(self, fault: str | None) -> None:
        """Let sampling go on. With a fault, every turn fails now, since those that a paused worker holds would hang."""
        self.fault = fault
        resumed, self.resumed = self.resumed, None
        if resumed is not None:
            resumed.set_result(None)
        for tell in self.copies[:]:
            tell()
        for deadline, loop in self.in_flight.copy().items() if fault else ():
            with contextlib.suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(self._expire, deadline)

    def _expire(self, deadline: Deadline) -> None:
        if deadline in self.in_flight:
            deadline.expire()

    def __reduce__(self) -> tuple[Any, ...]:
        """Start afresh in another process. A copy there knows no version until it is told: see `copies`."""
        return WeightStatus, ()
