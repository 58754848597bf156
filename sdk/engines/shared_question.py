"""Lets many episodes ask a server the same thing at the cost of one request."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedQuestion(Generic[T]):
    """Each caller gets an answer to a request that began after its call did."""

    def __init__(self, ask: Callable[[], Awaitable[T]]) -> None:
        self._ask = ask
        self._clock = itertools.count()
        self._latest: tuple[int, T] | None = None
        self._turn: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    async def __call__(self) -> T:
        called, loop, turn = next(self._clock), asyncio.get_running_loop(), self._turn
        if turn is None or turn[0] is not loop:
            turn = self._turn = loop, asyncio.Lock()  # two loops at once share less, and are still right
        async with turn[1]:
            latest = self._latest
            if latest is None or latest[0] < called:
                latest = self._latest = next(self._clock), await self._ask()
            return latest[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedQuestion, (self._ask,)
