"""Keeps track of the asyncio tasks that an agent starts.

They are cancelled when its episode ends, and the order in which it started them decides the order of its turns in the
record. An agent may use `asyncio.gather` or `create_task` directly, and a loop's task factory is the only place where
asyncio shows who starts a task and when. So a factory is set on the running loop, only for as long as an agent plays.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_STOP_SECONDS = 5.0

_owner: ContextVar[tuple[set[asyncio.Future[Any]], int] | None] = ContextVar("tokengym_agent", default=None)
"""The agent's tasks, and how many calls deep this code is in the engine or the environment."""


class _Clock:
    """Numbers a task's steps in program order. A task that it starts is one step, with its own steps inside that."""

    def __init__(self, began: tuple[int, ...]) -> None:
        self._began, self._steps = began, 0

    def tick(self) -> tuple[int, ...]:
        self._steps += 1
        return *self._began, self._steps


_clocks: weakref.WeakKeyDictionary[asyncio.Future[Any], _Clock] = weakref.WeakKeyDictionary()


def now() -> tuple[int, ...]:
    """Return a sort key for this call that does not depend on how asyncio scheduled it.

    The keys sort as if the agent had run each task to its end at the point where it started it.
    """
    clock = _clocks.get(task) if _clocks and (task := asyncio.current_task()) else None
    return clock.tick() if clock else ()


class _Unowned:
    """Marks a block of engine or environment code. Its tasks may serve other episodes, so they are not the agent's."""

    def __enter__(self) -> None:
        if owner := _owner.get():
            _owner.set((owner[0], owner[1] + 1))

    def __exit__(self, *_: object) -> None:
        if owner := _owner.get():
            _owner.set((owner[0], max(owner[1] - 1, 0)))


UNOWNED = _Unowned()


class _Factory:
    def __init__(self, inner: Any) -> None:
        self.inner, self.users = inner, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Future[Any]:
        task: asyncio.Future[Any]
        task = self.inner(loop, coroutine, **options) if self.inner else asyncio.Task(coroutine, loop=loop, **options)
        if (owner := _owner.get()) and not owner[1]:
            owner[0].add(task)
            _clocks[task] = _Clock(now())
            task.add_done_callback(owner[0].discard)
        return task


@contextlib.contextmanager
def owning(tasks: set[asyncio.Future[Any]]) -> Iterator[None]:
    """Add to `tasks` every task that is started in the block, and every task that those start.

    If the loop has a task factory of its own, that still makes the tasks, and it is put back afterwards.
    """
    loop = asyncio.get_running_loop()
    current = loop.get_task_factory()
    factory = current if isinstance(current, _Factory) else _Factory(current)
    loop.set_task_factory(factory)
    factory.users += 1
    token = _owner.set((tasks, 0))
    if task := asyncio.current_task():
        _clocks[task] = _Clock(())
    try:
        yield
    finally:
        _owner.reset(token)
        factory.users -= 1
        if not factory.users:
            loop.set_task_factory(factory.inner)


async def cancel(tasks: set[asyncio.Future[Any]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=_STOP_SECONDS)
