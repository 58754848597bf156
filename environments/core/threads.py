"""Runs an environment's plain methods on a thread, so that one that blocks never stalls another episode.

All of an episode's plain methods run on the same thread, in order, so thread-bound resources such as SQLite work.
"""

import asyncio
import ctypes
import inspect
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from tokengym.environments.core.environment import Environment

_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_log = logging.getLogger("tokengym")


async def call_hook(env: Environment, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of an environment's methods, whether it is plain or async, and return its result."""
    if env.blocking and not inspect.iscoroutinefunction(method) and not _is_inherited_default(method):
        result = await thread_of(env).run(partial(method, *args, **kwargs))
    else:
        result = method(*args, **kwargs)
    return await result if hasattr(result, "__await__") else result


class Interrupted(BaseException):
    """Stops a call from another thread. It is no `Exception`, so the call's own handlers do not catch it."""


class Interruptible:
    """Wraps a call so that another thread can stop it."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.stops: list[Callable[[], object]] = []
        """The functions that were given to `on_cancel` during the call."""
        self._lock = threading.Lock()
        self._thread: ctypes.c_ulong | None = None

    def __call__(self) -> Any:
        self._thread = ctypes.c_ulong(threading.get_ident())
        try:
            return self.call()
        finally:
            with self._lock:
                self._thread = None

    def ask_to_stop(self) -> None:
        for stop in self.stops:
            try:
                stop()
            except Exception:
                _log.warning("What a tool gave to on_cancel() failed.", exc_info=True)

    def interrupt(self) -> None:
        with self._lock:
            if self._thread is not None:  # so it is raised, at the latest, as `__call__` lets go of the lock
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread, ctypes.py_object(Interrupted))


def _is_inherited_default(method: Callable[..., Any]) -> bool:
    """Tell whether a method is one of our base classes' own. Those never block, so they need no thread."""
    is_ours = getattr(method, "__module__", None) in (Environment.__module__, "tokengym.environments.core.tools")
    return is_ours and method.__qualname__.startswith(("Environment.", "ToolEnvironment."))


class _EpisodeThread:
    """Runs jobs in order until it is dropped. It is a daemon, so a tool that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        threading.Thread(target=_work, args=(self._jobs,), name="tokengym-episode", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def run(self, job: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return asyncio.wrap_future(future)


def _work(jobs: _Jobs) -> None:
    while item := jobs.get():
        _settle(*item)
        del item  # or it would keep the environment, and so this thread, alive


def _settle(job: Callable[[], Any], future: Future[Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(job())
    except (StopIteration, SystemExit) as error:  # one would hang the awaiting task, the other end its loop
        future.set_exception(RuntimeError(repr(error)))
    except BaseException as error:
        future.set_exception(error)


def thread_of(env: Environment) -> _EpisodeThread:
    """Return the episode's thread, which starts when it is first needed."""
    if "_tokengym_thread" not in vars(env):
        vars(env)["_tokengym_thread"] = _EpisodeThread()
    thread: _EpisodeThread = vars(env)["_tokengym_thread"]
    return thread


def release_thread(env: Environment) -> None:
    """Let the episode's thread end once it is idle. A later call gets a new thread."""
    vars(env).pop("_tokengym_thread", None)
