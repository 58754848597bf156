"""Lets code that is not async run coroutines, on one event loop in a background thread.

That is why `rollout()` works inside a notebook's running loop, and why connections outlive a call. The checker and the
gymnasium adapter use the same loop, so a client that an environment's module creates works under all three.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from tokengym.errors import UsageError

T = TypeVar("T")

_THREAD_NAME = "tokengym-loop"
_PATIENCE_SECONDS = 1.0
_log = logging.getLogger("tokengym")
_starting = threading.Lock()


def is_current() -> bool:
    """Tell whether the caller is running on the background loop."""
    return threading.current_thread().name == _THREAD_NAME


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine and return its result. Ctrl-C cancels it and waits for it to clean up, unless pressed again."""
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


class SyncRunner:
    """Works like `run`, but may also be called from the background loop, in which case it makes a loop of its own.

    It keeps to the loop of its first call, since an environment's async resources are bound to that loop.
    """

    _own_loop: asyncio.AbstractEventLoop | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._own_loop is None:
            if not is_current():
                return run(coroutine)
            self._own_loop = asyncio.new_event_loop()  # as when an async tool steps a GymnasiumEnv
            weakref.finalize(self, self._own_loop.close)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._own_loop.run_until_complete, coroutine).result()


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Start the background loop. Each process has its own, because a fork does not inherit the thread."""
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
    """Restart the loop if a task stops it with SystemExit or KeyboardInterrupt, or callers would wait for ever."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
