"""Runs one program in a process group of its own. However the call or this process ends, the group ends too."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tokengym.environments.sandbox import watchdog
from tokengym.environments.sandbox.base import MEGABYTE, LimitName, Limits, Ran
from tokengym.environments.sandbox.usage import WATCH_SECONDS, Clock, holds_more_than

_FLOOD_BYTES = 64 * MEGABYTE
"""Output is read on the event loop, so a program that prints this much beyond what is kept is stopped."""
_DRAIN_SECONDS, _DRAIN_STEPS = 1.0, 10


class Process:
    """asyncio's own would wait for every child that holds the output open, and under uvloop copy this whole process."""

    def __init__(
        self,
        argv: Sequence[str],
        limits: Limits,
        *,
        stdin: bytes = b"",
        env: Mapping[str, str],
        cwd: str | Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Starts the program, or raises OSError. Await `wait` next."""
        if not shutil.which(argv[0], path=os.pathsep.join(os.get_exec_path(env))):
            cause = errno.EACCES if os.sep in argv[0] and os.path.exists(argv[0]) else errno.ENOENT
            raise OSError(cause, os.strerror(cause), argv[0])
        argv, to_watchdog = watchdog.watched(argv)
        self._popen = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=to_watchdog,
            env=env,
            cwd=cwd,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        for pipe in self._popen.stdin, self._popen.stdout:
            if pipe and sys.platform == "linux":  # or a program that runs as another user cannot open /dev/stdout
                os.fchmod(pipe.fileno(), 0o666)
        self._limits, self.output = limits, CommandOutput(limits.output_bytes)
        self._output_ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pid = self._popen.pid
        self._stopped: LimitName | None = None
        exited: Future[int] = Future()
        self.exited = asyncio.wrap_future(exited)
        threading.Thread(target=self._feed_and_reap, args=(stdin, exited), daemon=True).start()

    async def wait(
        self,
        confined: Callable[[], list[Path]] | None = None,
        is_past_disk_limit: Callable[[], Awaitable[bool]] | None = None,
        wind_down: Callable[[], Awaitable[None]] | None = None,
    ) -> Ran:
        """Wait for the program to end, or stop it at a limit.

        `confined` lists the processes of a sandbox. Without it, memory is not limited. If this call is cancelled,
        `wind_down` has a chance to end the program before it is killed.
        """
        loop = asyncio.get_running_loop()
        clock, pipe = Clock(), self._popen.stdout
        assert pipe is not None
        try:
            # uvloop's `connect_read_pipe` closes the descriptor twice, by when another thread may have reused it.
            os.set_blocking(pipe.fileno(), False)
            loop.add_reader(pipe.fileno(), self._read_from, pipe.fileno())
            while not (await asyncio.wait([self.exited], timeout=WATCH_SECONDS))[0]:
                processes = confined() if confined else watchdog.family_of(self.pid)
                if clock.is_past(self._limits.seconds, processes):
                    self.stop("time")
                elif confined and holds_more_than(self._limits.memory_mb * MEGABYTE, processes):
                    self.stop("memory")
                elif is_past_disk_limit and await is_past_disk_limit():
                    self.stop("disk")
        except asyncio.CancelledError:
            if wind_down:
                await wind_down()
            raise
        finally:
            self.stop()
            try:
                watchdog.forget(self._popen.pid)
                await self._drain()
            finally:
                loop.remove_reader(pipe.fileno())
                pipe.close()
        status = self.exited.result()
        return Ran(status if status >= 0 else 128 - status, self.output.kept(), self._stopped)

    def _read_from(self, pipe: int) -> None:
        try:
            data = os.read(pipe, 256 * 1024)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(pipe)
            self._output_ended.set_result(None)
        self.output.add(data)
        if self.output.is_flood:
            self.stop("output")

    async def _drain(self) -> None:
        """Read what is left in the pipe. A process that has left the group may hold it open, so the wait is short."""
        ends: list[asyncio.Future[Any]] = [self.exited, self._output_ended]
        for _ in range(_DRAIN_STEPS):  # in steps, since one timer could run out before a busy loop has read anything
            if not (await asyncio.wait(ends, timeout=_DRAIN_SECONDS / _DRAIN_STEPS))[1]:
                return

    def _feed_and_reap(self, stdin: bytes, exited: Future[int]) -> None:
        if pipe := self._popen.stdin:
            with contextlib.suppress(OSError), pipe:
                left = memoryview(stdin)
                while left:
                    left = left[pipe.write(left) :]
        exited.set_result(self._popen.wait())

    def stop(self, limit: LimitName | None = None) -> None:
        if self._popen.returncode is None:
            self._stopped = self._stopped or limit
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)


class CommandOutput:
    """Keeps the beginning and the end of what a command prints."""

    def __init__(self, limit: int) -> None:
        self.limit, self._head = limit, (limit + 1) // 2
        self._kept, self._left_out = bytearray(), 0

    @property
    def is_flood(self) -> bool:
        return self._left_out > _FLOOD_BYTES

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self.limit) > 0:
            del self._kept[self._head : self._head + excess]
            self._left_out += excess

    def kept(self) -> bytes:
        gap = f"\n[{self._left_out:,} bytes are left out here]\n".encode() if self._left_out else b""
        return bytes(self._kept[: self._head] + gap + self._kept[self._head :])
