"""Puts time limits on calls. `Deadline` limits any awaited call, and `call_tool` also stops a tool's work."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from time import monotonic
from typing import Any, Self

from tokengym.environments.core.environment import Environment
from tokengym.environments.core.threads import Interruptible, release_thread, thread_of

_Key = tuple[asyncio.AbstractEventLoop, float]
_queues: dict[_Key, dict["Deadline", float]] = {}
_STOP_SECONDS = 1.0
_log = logging.getLogger("tokengym")
_running: contextvars.ContextVar[Interruptible | None] = contextvars.ContextVar("tool_run", default=None)


class Late(TimeoutError):
    """A block passed its `Deadline`. This differs from a TimeoutError that the block raised itself."""


class Deadline:
    """`with Deadline(seconds):` cancels what its block awaits after that long, and raises `Late`.

    `asyncio.timeout` sets a timer for each call, which would cost a tenth of a turn. Limits of equal length fall due in
    the order that they began, so here one timer on each event loop serves them all.
    """

    __slots__ = ("_cancelling", "_queue", "_seconds", "expired", "loop", "task")

    def __init__(self, seconds: float | None) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.task, self._cancelling, self.loop = task, task.cancelling(), task.get_loop()
        self._seconds, self.expired = seconds, False
        self._queue: dict[Deadline, float] | None = None

    def __enter__(self) -> Self:
        if (seconds := self._seconds) is not None:
            if (queue := _queues.get((self.loop, seconds))) is None:
                queue = _open((self.loop, seconds))
            queue[self], self._queue = monotonic() + seconds, queue
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self.stop()
        if self.expired and self.task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise Late from error

    def stop(self) -> None:
        """Stop counting."""
        if self._queue is not None:
            self._queue.pop(self, None)

    def expire(self) -> None:
        """End the block now. Call it on the block's loop, while the block runs."""
        if not self.expired:
            self.expired = self.task.cancel()


@contextlib.contextmanager
def deadlines_paused() -> Iterator[None]:
    """Suspend the current task's deadlines while it waits for its turn at something. Each then starts afresh."""
    task = asyncio.current_task()
    paused = [deadline for queue in _queues.copy().values() for deadline in queue.copy() if deadline.task is task]
    for deadline in paused:
        deadline.stop()
    try:
        yield
    finally:
        for deadline in paused:
            deadline.__enter__()


def _open(key: _Key) -> dict[Deadline, float]:
    for closed in [other for other in _queues.copy() if other[0].is_closed()]:
        _queues.pop(closed, None)
    _queues[key] = {}
    key[0].call_later(key[1], _check, key, context=contextvars.Context())  # or it would hold on to an episode's
    return _queues[key]


def _check(key: _Key) -> None:
    queue, now = _queues[key], monotonic()
    for deadline, due in list(queue.items()):
        if due > now:
            key[0].call_later(due - now, _check, key)
            return
        del queue[deadline]
        deadline.expire()
    del _queues[key]


def on_cancel(stop: Callable[[], object]) -> None:
    """Tell tokengym how to stop the running tool's work, as in `on_cancel(process.kill)`. Call it inside the tool.

    `stop` is called from the event loop if the tool passes its time limit, or if its episode is cancelled.
    """
    if run := _running.get():
        run.stops.append(stop)


class TimedOut(Exception):
    """A tool passed its time limit. A TimeoutError that the tool raises itself is an ordinary failure."""


async def call_tool(
    env: Environment, tool: Callable[..., Any], arguments: dict[str, Any], timeout: float | None
) -> Any:
    """Call a tool. If it passes `timeout`, stop it where that is possible, and raise `TimedOut` either way."""
    if timeout is None and not env.blocking:
        if not hasattr(begun := tool(**arguments), "__await__"):
            return begun
        is_plain, run = False, Interruptible(lambda: begun)
    else:
        is_plain, run = not inspect.iscoroutinefunction(tool), Interruptible(partial(tool, **arguments))
    token = _running.set(run)
    try:
        async with asyncio.timeout(timeout) as limit:
            result = await thread_of(env).run(partial(contextvars.copy_context().run, run)) if is_plain else run.call()
            return await result if hasattr(result, "__await__") else result
    except asyncio.CancelledError:
        run.ask_to_stop()
        raise
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        _running.reset(token)
    run.ask_to_stop()
    if is_plain and not (run.stops and await _is_free(env)):
        run.interrupt()
        if not await _is_free(env):
            _warn_of_runaway(getattr(tool, "__qualname__", "A tool"))
            release_thread(env)
    raise TimedOut


async def _is_free(env: Environment) -> bool:
    """Tell whether the episode's thread becomes idle within a short wait."""
    done, _ = await asyncio.wait([thread_of(env).run(lambda: None)], timeout=_STOP_SECONDS)
    return bool(done)


@cache
def _warn_of_runaway(tool: str) -> None:
    _log.warning(
        "%s runs on past its time limit, in a call that Python cannot interrupt, so its episode goes on in a new "
        "thread. Give on_cancel() a way to stop it.",
        tool,
    )
