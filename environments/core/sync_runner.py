"""Runs a session's coroutines for plain callers, also from code that is itself on the background loop."""

import asyncio
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tokengym.environments.core import background

T = TypeVar("T")


class SyncRunner:
    """Keeps to the loop of its first call, since an environment's async resources are bound to that."""

    _own_loop: asyncio.AbstractEventLoop | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._own_loop is None:
            if not background.is_current():
                return background.run(coroutine)
            self._own_loop = asyncio.new_event_loop()  # as when an async tool steps a GymnasiumEnv
            weakref.finalize(self, self._own_loop.close)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._own_loop.run_until_complete, coroutine).result()
