"""Keeps an event loop responsive while many episodes have long texts to encode, decode or write.

Threads would not help, since that work holds the GIL. One piece of it takes a few milliseconds, but a loop runs all
that is ready before it looks at its timers and sockets again. So pieces wait for a later pass once this one is long.
"""

import asyncio
import threading
from time import monotonic

LONG = 8000
"""From this many characters or tokens on, work is worth pacing."""

_SECONDS_IN_A_PASS = 0.005


class _Pace(threading.local):
    loop: asyncio.AbstractEventLoop | None = None
    queue: asyncio.Lock
    began: float | None = None
    """When the first piece of this pass began."""


_pace = _Pace()


async def before_long_work() -> None:
    """Return at once if the loop has time left, and otherwise in a later pass, to one caller after another."""
    if _pace.loop is not (loop := asyncio.get_running_loop()):
        _pace.loop, _pace.queue, _pace.began = loop, asyncio.Lock(), None
    if _pace.queue.locked() or _is_time_up():
        async with _pace.queue:
            while _is_time_up():
                await asyncio.sleep(0)
    if _pace.began is None:
        _pace.began = monotonic()
        # It takes two passes for a timer or a socket to wake its task, so they count as one.
        loop.call_soon(loop.call_soon, setattr, _pace, "began", None)


def _is_time_up() -> bool:
    return _pace.began is not None and monotonic() - _pace.began > _SECONDS_IN_A_PASS
