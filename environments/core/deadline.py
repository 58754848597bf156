"""A time limit as `asyncio.timeout` gives, for the calls of every turn, where a timer each costs a tenth of the turn.

Limits of equal length fall due in the order that they began, so one timer on each loop serves them all.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from time import monotonic
from typing import Self

_Key = tuple[asyncio.AbstractEventLoop, float]
_queues: dict[_Key, dict["Deadline", float]] = {}


class Late(TimeoutError):
    """The block passed its deadline, as against raising a TimeoutError of its own."""


class Deadline:
    """`with Deadline(seconds):` cancels what its block awaits after that long, and raises `Late`."""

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
