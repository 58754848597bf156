"""Runs workers as child processes. They are kept between calls until a module is reloaded, and end with the caller.

A worker runs none of the caller's script, so the script needs no main guard. Calls and answers that are ready together
are sent together, since waking a thread or a process costs more than pickling an episode.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import Future
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from tokengym.environments.core import background
from tokengym.errors import TokengymError
from tokengym.sdk.runs.host import JobRunner, WorkerLost
from tokengym.sdk.runs.user_code import code_version

_START = "import sys; sys.path[:] = sys.argv[3:]; from tokengym.sdk.runs.processes import serve; serve(*sys.argv[1:3])"
_WATCHDOG = "read _; sleep 5; kill -9 0"
"""Ends a worker's process group once the caller is gone. A worker that is stuck in C cannot do that for itself."""
_LAST_SECONDS = 30

_Calls = queue.SimpleQueue[bytes | None]
"""Pickled calls, and then None for the end."""


def local_workers(count: int) -> list["LocalWorker"]:
    """Return running workers for a rollout. Those of earlier rollouts are used again."""
    kept = _kept_workers(os.getpid(), code_version())
    kept += [LocalWorker() for _ in range(count - len(kept))]
    for worker in kept[:count]:
        worker.process.start()
        worker.call("copy_surroundings", os.getcwd(), sys.path, dict(os.environ))
    return kept[:count]


@lru_cache(maxsize=1)
def _kept_workers(pid: int, version: int) -> list["LocalWorker"]:
    """Hold workers between rollouts. They are keyed by process, so that a fork does not use its parent's."""
    return []


class LocalWorker:
    """A `Remote` on this machine. Its process ends when nothing refers to this object any more."""

    replays = 1

    def __init__(self) -> None:
        self.process = ChildProcess()
        weakref.finalize(self, self.process.hang_up)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self.process.call(method, *arguments)

    async def recover(self) -> None:
        self.process.start()

    def kill(self) -> None:
        self.process.kill()


class ChildProcess:
    """Calls the methods of a `JobRunner` in a child process, which ends its jobs when this side is gone."""

    def __init__(self) -> None:
        self._unsent: _Calls | None = None
        """The calls that wait to be sent, or None while no process runs."""
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._unsent is not None

    def start(self) -> None:
        with self._lock:
            if self._unsent is None:
                (ours, theirs), (lifeline, watched) = socket.socketpair(), socket.socketpair()
                with theirs, watched:
                    # In a session of its own, so that Ctrl-C reaches the caller alone, which then ends the run.
                    descriptors = [theirs.fileno(), watched.fileno()]
                    command = [sys.executable, "-c", _START, *map(str, [*descriptors, *sys.path])]
                    self._process = subprocess.Popen(
                        command, pass_fds=descriptors, stdin=subprocess.DEVNULL, start_new_session=True
                    )
                self._unsent = queue.SimpleQueue()
                threading.Thread(target=_send_calls, args=[self._unsent, ours.dup()], daemon=True).start()
                connection = Connection(ours.detach())
                self._listener = threading.Thread(target=self._listen, args=[connection, lifeline], daemon=True)
                self._listener.start()

    def hang_up(self) -> bool:
        """Ask the process to end, and return whether it ran. This takes no lock, since a finalizer calls it."""
        if unsent := self._unsent:
            unsent.put(None)
        return unsent is not None

    def kill(self) -> None:
        """Kill the process and all that it started, and wait until its calls have failed."""
        if self.is_running:
            _kill_group(self._process)
            self._listener.join()

    def stop(self) -> None:
        """Ask the process to end, and wait until it has."""
        if self.hang_up():
            self._listener.join()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # only `end` stops what a worker has begun
        message = pickle.dumps((number := next(self._numbers), method, arguments))
        with self._lock:
            if self._unsent is None:
                result.set_exception(WorkerLost("A worker process has ended."))
            else:
                self._waiting[number] = result
                self._unsent.put(message)
        return result

    def _listen(self, connection: Connection, lifeline: socket.socket) -> None:
        """Pass each answer to its caller until the process ends, and then fail the calls that still wait."""
        process = self._process
        with contextlib.suppress(EOFError, OSError):
            while True:
                for number, outcome in connection.recv():
                    result = self._waiting.pop(number)
                    try:
                        value, error = pickle.loads(outcome)
                    except Exception as unreadable:
                        value, error = None, TokengymError(f"A worker's answer cannot be read: {unreadable!r}")
                    result.set_exception(error) if error else result.set_result(value)
        with self._lock, connection, lifeline:
            assert self._unsent is not None
            self._unsent.put(None)
            waiting, self._waiting, self._unsent = self._waiting, {}, None
        _kill_group(process)
        lost = WorkerLost(f"A worker process ended with status {process.wait()}.")
        for result in waiting.values():
            result.set_exception(lost)


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _send_calls(unsent: _Calls, ours: socket.socket) -> None:
    # After an error the listener is about to learn that the worker is gone.
    with ours, Connection(os.dup(ours.fileno())) as connection, contextlib.suppress(OSError):
        while (calls := [unsent.get(), *(unsent.get() for _ in range(unsent.qsize()))]) and None not in calls:
            connection.send(calls)
        connection.send(calls[: calls.index(None)])
        ours.shutdown(socket.SHUT_WR)


class _LocalRunner(JobRunner):
    async def copy_surroundings(self, folder: str, path: list[str], environ: dict[str, str]) -> None:
        """Take the caller's folder, import path and variables, which may have changed since this process started."""
        os.chdir(folder)
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environ)


def serve(descriptor: str, watched: str) -> None:
    """Run a worker's main thread, which passes each call to the event loop until the caller is gone."""
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG], stdin=int(watched), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.close(int(watched))
    os.set_inheritable(int(descriptor), False)
    os.register_at_fork(after_in_child=lambda: connection.close())  # or a child would hide this process's death
    connection, worker = Connection(int(descriptor)), _LocalRunner()
    answers: list[tuple[int, bytes]] = []

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            outcome = pickle.dumps((await getattr(worker, method)(*arguments), None))
        except TokengymError as error:
            outcome = pickle.dumps((None, error))
        except (Exception, asyncio.CancelledError):
            outcome = pickle.dumps((None, TokengymError(f"A worker failed.\n{traceback.format_exc()}")))
        if not answers:
            loop.call_soon(send_answers)
        answers.append((number, outcome))

    def send_answers() -> None:
        with contextlib.suppress(OSError):
            connection.send(answers)
        answers.clear()

    async def running_loop() -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    loop = background.run(running_loop())
    with contextlib.suppress(EOFError, OSError):
        while True:
            for call in connection.recv():
                loop.call_soon_threadsafe(loop.create_task, answer(*pickle.loads(call)))
    watchdog.kill()  # this process is not stuck, so it may take its time to clean up
    with contextlib.suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(worker.end(), loop).result(_LAST_SECONDS)
    os._exit(0)  # a tool's thread may never end
