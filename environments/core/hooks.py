"""Calls an environment's methods, plain or async, so that one that blocks never stalls another episode.

An episode's plain methods all run on one thread, in order, so thread-bound resources such as SQLite work.
A tool that is past its time limit is stopped if anything can stop it, and its episode goes on either way.
"""

import asyncio
import contextvars
import ctypes
import inspect
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from tokengym.environments.core.environment import Environment

_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_STOP_SECONDS = 1.0
_running: contextvars.ContextVar["Interruptible | None"] = contextvars.ContextVar("tool_run", default=None)
_log = logging.getLogger("tokengym")


async def call_hook(env: Environment, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if env.blocking and not inspect.iscoroutinefunction(method) and not _is_inherited_default(method):
        result = await _thread_of(env).run(partial(method, *args, **kwargs))
    else:
        result = method(*args, **kwargs)
    return await result if hasattr(result, "__await__") else result


def on_cancel(stop: Callable[[], object]) -> None:
    """Inside a tool, say how to stop its work, as `on_cancel(connection.interrupt)` or `on_cancel(process.kill)`.

    `stop` is called from the event loop if this call passes its time limit or its episode is cancelled.
    """
    if run := _running.get():
        run.stops.append(stop)


class TimedOut(Exception):
    """A tool passed its own limit. A TimeoutError that it raises is a failure like any other."""


async def call_tool(
    env: Environment, tool: Callable[..., Any], arguments: dict[str, Any], timeout: float | None
) -> Any:
    if timeout is None and not env.blocking:
        if not hasattr(begun := tool(**arguments), "__await__"):
            return begun
        is_plain, run = False, Interruptible(lambda: begun)
    else:
        is_plain, run = not inspect.iscoroutinefunction(tool), Interruptible(partial(tool, **arguments))
    token = _running.set(run)
    try:
        async with asyncio.timeout(timeout) as limit:
            result = await _thread_of(env).run(partial(contextvars.copy_context().run, run)) if is_plain else run.call()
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


class Interrupted(BaseException):
    """Raised inside a tool's Python code, where `except Exception` does not catch it."""


class Interruptible:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.stops: list[Callable[[], object]] = []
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


async def _is_free(env: Environment) -> bool:
    done, _ = await asyncio.wait([_thread_of(env).run(lambda: None)], timeout=_STOP_SECONDS)
    return bool(done)


@cache
def _warn_of_runaway(tool: str) -> None:
    _log.warning(
        "%s runs on past its time limit, in a call that Python cannot interrupt, so its episode goes on in a new "
        "thread. Give on_cancel() a way to stop it.",
        tool,
    )


def _is_inherited_default(method: Callable[..., Any]) -> bool:
    return getattr(method, "__module__", None) in (
        Environment.__module__,
        "tokengym.environments.core.tool_environment",
    )


class _EpisodeThread:
    """A daemon, so that a tool that hangs cannot keep the process alive. It ends when it is dropped."""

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


def _thread_of(env: Environment) -> _EpisodeThread:
    if "_tokengym_thread" not in vars(env):
        vars(env)["_tokengym_thread"] = _EpisodeThread()
    thread: _EpisodeThread = vars(env)["_tokengym_thread"]
    return thread


def release_thread(env: Environment) -> None:
    vars(env).pop("_tokengym_thread", None)
