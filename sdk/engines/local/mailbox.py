"""Carries messages from event loops to the engine's thread in groups, which are called waves.

A loop sends its wave only once no new message has come for some iterations. After the thread answers a loop, it waits
for that loop's next wave. So episodes that wait only on the engine always meet in the same batches, and a seed gives
exactly the same result. An episode that waits on a slow tool sends nothing, and so holds up nobody.
"""

import asyncio
import contextlib
import queue
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_QUIET_ITERATIONS = 32
_MOST_ITERATIONS = 512
_PATIENCE_SECONDS = 5.0


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._waves: queue.SimpleQueue[tuple[asyncio.AbstractEventLoop | None, list[T]]] = queue.SimpleQueue()
        self._gathering: dict[asyncio.AbstractEventLoop, list[T]] = {}
        self._awaited: set[asyncio.AbstractEventLoop | None] = set()

    def send(self, message: T) -> None:
        """Add a message to the running loop's next wave, or send it now if no loop is running."""
        try:
            self._gather(asyncio.get_running_loop()).append(message)
        except RuntimeError:
            self.send_now(message)

    def send_now(self, message: T) -> None:
        """Send a message ahead of any wave that is still gathering. This also ends the thread's wait for one."""
        self._waves.put((None, [message]))

    def receive(self, block: bool) -> list[T]:
        messages: list[T] = []
        while self._awaited or (block and not messages) or not self._waves.empty():
            try:
                loop, wave = self._waves.get(timeout=_PATIENCE_SECONDS if self._awaited else None)
            except queue.Empty:  # A blocked loop must not hold up the requests of others.
                loop, wave = None, []
            self._awaited = self._awaited - {loop} if loop else set()
            messages += wave
        return messages

    def answer(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        """Runs `callback` on `loop`. The next `receive` waits for the wave that follows."""

        def deliver() -> None:
            self._gather(loop)
            callback()

        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(deliver)
            self._awaited.add(loop)

    def _gather(self, loop: asyncio.AbstractEventLoop) -> list[T]:
        if loop not in self._gathering:
            self._gathering[loop] = []
            loop.call_soon(self._watch, loop, 0, 0, 0)
        return self._gathering[loop]

    def _watch(self, loop: asyncio.AbstractEventLoop, size: int, quiet: int, iterations: int) -> None:
        wave = self._gathering[loop]
        if quiet < _QUIET_ITERATIONS and iterations < _MOST_ITERATIONS:
            loop.call_soon(self._watch, loop, len(wave), quiet + 1 if len(wave) == size else 0, iterations + 1)
        else:
            self._waves.put((loop, wave))
            del self._gathering[loop]
