"""Holds what an environment's `set_up_run` yields, from before a run's first episode until after its last.

The set-up begins and ends in one task of its own, as clients built on anyio demand, whichever task asks for either.
"""

import asyncio
import contextlib
import inspect
import logging
from typing import Any

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment
from tokengym.errors import EnvError, TokengymError, UsageError

_CLOSE_SECONDS = 30.0
_log = logging.getLogger("tokengym")


class RunSetUp:
    def __init__(self, cls: type[Environment], options: Any, credentials: Credentials) -> None:
        self._cls, self._options, self._credentials = cls, options, credentials
        self._name = f"{cls.__name__}.set_up_run"
        self._holder: asyncio.Task[None] | None = None
        self.is_needed = getattr(cls.set_up_run, "__module__", None) != Environment.__module__
        self.is_ready = False
        self.shared: Any = None

    async def begin(self) -> None:
        """Any number of callers may ask at once. After a failure, the next one tries again."""
        if self.is_ready or not self.is_needed:
            return
        if self._holder is None or self._holder.done():
            self._settled, self._ending = asyncio.Event(), asyncio.Event()
            self._holder = asyncio.create_task(self._hold())
        holder = self._holder
        await self._settled.wait()
        if not self.is_ready:
            await holder

    async def end(self) -> None:
        """A failure here is logged, since it does not undo the episodes."""
        holder, self._holder = self._holder, None
        if holder is None or holder.done():
            return
        if self.is_ready:
            self._ending.set()
        else:
            holder.cancel()
        await asyncio.wait([holder], timeout=_CLOSE_SECONDS)
        if holder.cancel():
            _log.warning("%s did not end within %g s.", self._name, _CLOSE_SECONDS)
        elif not holder.cancelled() and holder.exception():
            _log.warning("%s", holder.exception(), exc_info=holder.exception())

    async def _hold(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                self.shared = await self._enter(stack)
                self.is_ready = True
                self._settled.set()
                await self._ending.wait()
        except (Exception, SystemExit) as error:
            with self._credentials.hidden_in_errors():
                if isinstance(error, TokengymError):
                    raise
                raise EnvError(f"{self._name} raised {type(error).__name__}: {error}") from error
        finally:
            self.is_ready, self.shared = False, None
            self._settled.set()

    async def _enter(self, stack: contextlib.AsyncExitStack) -> Any:
        if inspect.isfunction(inspect.getattr_static(self._cls, "set_up_run")):
            raise UsageError(f"{self._name} must be a @classmethod.")
        made: Any = self._cls.set_up_run(self._options)
        if inspect.isasyncgen(made):
            return await stack.enter_async_context(contextlib.asynccontextmanager(lambda: made)())
        if inspect.isgenerator(made):
            return stack.enter_context(contextlib.contextmanager(lambda: made)())
        if isinstance(made, contextlib.AbstractAsyncContextManager):
            return await stack.enter_async_context(made)
        if isinstance(made, contextlib.AbstractContextManager):
            return stack.enter_context(made)
        return await made if inspect.isawaitable(made) else made
