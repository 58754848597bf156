"""Holds back one policy's generations, on every thread and loop of this process, while its weights change.

An open gate takes no lock. A turn joins `in_flight` before its last look at the gate, and an update closes the gate
before it reads `in_flight`, so one of the two always sees the other.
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


class Gate:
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
        self.reopened: Future[None] | None = None
        """Set while the gate is closed."""
        self.in_flight: dict[Deadline, asyncio.AbstractEventLoop] = {}
        self._closing = threading.Lock()

    async def wait(self) -> None:
        while (reopened := self.reopened) is not None:
            await asyncio.wrap_future(reopened)
        if self.fault:
            raise EngineError(self.fault)

    def close(self) -> None:
        with self._closing:
            if self.reopened is not None:
                raise UsageError("This policy is in a weight update already. Let that one end first.")
            reopened: Future[None] = Future()
            reopened.set_running_or_notify_cancel()  # or one cancelled episode would cancel it for all
            self.reopened = reopened
            self.updates += 1

    def advance(self, version: str | None) -> None:
        """The weights are new. With no `version`, the engine goes on calling them what it did."""
        recent = {step: name for step, name in self.versions.copy().items() if step > self.step - _STEPS_NAMED}
        self.versions = recent | {self.step + 1: version or self.versions.get(self.step)}
        self.step += 1

    def step_of(self, version: str | None, began: int) -> int:
        """The oldest step that tokens of this version can be from, in a request that was sent at step `began`."""
        if began == self.step:
            if self.reopened is None:
                self.versions[began] = version
            return began
        return next(
            (step for step in range(began, self.step + 1) if version and self.versions.get(step) == version), began
        )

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

    def open(self, fault: str | None) -> None:
        """With a fault, every turn fails now: those that a paused worker holds would otherwise hang."""
        self.fault = fault
        reopened, self.reopened = self.reopened, None
        if reopened is not None:
            reopened.set_result(None)
        for tell in self.copies[:]:
            tell()
        for deadline, loop in self.in_flight.copy().items() if fault else ():
            with contextlib.suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(self._expire, deadline)

    def _expire(self, deadline: Deadline) -> None:
        if deadline in self.in_flight:
            deadline.expire()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process knows no version, unless it is told: see `copies`."""
        return Gate, ()
