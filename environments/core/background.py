"""Runs coroutines for plain callers on one loop in a background thread.

That is why `rollout()` works inside a notebook's running loop, and why connections outlive a call. The checker and the
gymnasium adapter use the same loop, so a client or a semaphore that an environment's module makes works under all.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

from tokengym.errors import UsageError

T = TypeVar("T")

_THREAD_NAME = "tokengym-loop"
_PATIENCE_SECONDS = 1.0
_log = logging.getLogger("tokengym")
_starting = threading.Lock()


def is_current() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for the result. Ctrl-C cancels the coroutine and lets it clean up; a second Ctrl-C does not wait."""
    if is_current():
        coroutine.close()
        raise UsageError("This call would block the loop that it runs on. Await its async twin, such as arollout().")
    with _starting:
        loop = _loop(os.getpid())
    result: Future[T] = Future()
    tasks: list[asyncio.Task[T]] = []

    def settle(task: asyncio.Task[T]) -> None:
        try:
            result.set_result(task.result())
        except BaseException as error:
            result.set_exception(error)

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(settle)

    try:
        loop.call_soon_threadsafe(start)
        return result.result()
    finally:
        if not result.done():
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            if not wait([result], _PATIENCE_SECONDS).done:
                _log.warning("Stopping: waiting for the episodes in play to close. Press Ctrl-C to leave them.")
                result.exception()


def close(generator: AsyncGenerator[Any, None]) -> None:
    """Close a generator that `run` was driving. The collector may call this on any thread, or after exit began."""

    async def aclose() -> None:
        await generator.aclose()

    if generator.ag_frame is None or sys.is_finalizing():  # type: ignore[attr-defined]
        return
    if is_current():
        asyncio.ensure_future(aclose())  # noqa: RUF006 - the loop holds it while it runs
    else:
        run(aclose())


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Keyed by process, because a fork does not inherit the thread."""
    if sys.platform == "win32":
        loop = asyncio.new_event_loop()
    else:
        import uvloop

        loop = uvloop.new_event_loop()
    threading.Thread(target=_keep_running, args=[loop], name=_THREAD_NAME, daemon=True).start()

    @atexit.register
    def close_connections() -> None:
        if os.getpid() == pid:
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(loop.shutdown_asyncgens(), 5), loop).exception(10)

    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A task that raises either of these also stops its loop, which would leave every caller waiting for ever."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
