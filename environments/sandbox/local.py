"""Keeps a sandbox's workspace in a temporary folder of this machine. `Unconfined` and `Bubblewrap` build on that."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import sys
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.sandbox import watchdog
from tokengym.environments.sandbox.base import MEGABYTE, WORKSPACE_MB, Limits, Ran, SetUp
from tokengym.environments.sandbox.channel import Channel, Launch, serving
from tokengym.environments.sandbox.disk import Disk, DiskWatch, size_of
from tokengym.environments.sandbox.process import Process
from tokengym.environments.sandbox.shell import ShellSandbox, check_set_up, existing, refusal_of, words_of
from tokengym.environments.sandbox.watchdog import SYSTEM_PATH
from tokengym.errors import EnvError, UsageError

WRITABLE = "workspace", "home", "tmp"


class RunRequest(NamedTuple):
    """A program to run in a sandbox, and what it is granted."""

    argv: list[str]
    limits: Limits
    mounts: list[Path]
    env: Mapping[str, str] = {}
    ports: Sequence[int] = ()
    has_network: bool = False


Launching = tuple[Launch, Callable[[], list[Path]] | None]
"""How to start a program, and a function that lists the processes whose memory counts against its limit."""


class LocalSandbox(ShellSandbox):
    def __init__(
        self,
        files: Mapping[str, str | bytes] | None = None,
        *,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        workspace_mb: int = WORKSPACE_MB,
        set_up: SetUp | None = None,
    ) -> None:
        """The workspace starts with `files`. Commands may read the host's `mounts`, whose `bin` is on their PATH.

        The workspace, the home folder and /tmp may together hold `workspace_mb`. A command that takes them past it is
        stopped, and later commands cannot write to a file until enough has been deleted.
        """
        super().__init__(files, limits or Limits(), mounts, workspace_mb, set_up)
        _refuse_user(set_up.user if set_up else None)
        self._running: set[Process] = set()
        try:
            self._folder = Path(tempfile.gettempdir(), f"tokengym-sandbox-{secrets.token_hex(8)}").absolute()
            watchdog.watch(str(self._folder))
            self._folder.mkdir(0o700)
            self._remove = weakref.finalize(self, _remove, self._folder, os.getpid())
            for name in *WRITABLE, "own/bin":
                (self._folder / name).mkdir(parents=True)
            python = shutil.which("python3", path=SYSTEM_PATH) or os.path.realpath(sys.executable)
            for name in "python", "python3":  # Debian has no `python`, which is what models type
                (self._folder / "own/bin" / name).symlink_to(python)
            measure = partial(asyncio.to_thread, size_of, self._folder)
            remedy = "set TMPDIR to a folder on another disk"
            self._disk = Disk(self._folder.parent, workspace_mb * MEGABYTE, measure, remedy)
            for name, data in self._files.items():
                path = self._folder / "workspace" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                self._disk.size += path.write_bytes(data)
            self._prepare()
        except OSError as error:
            raise EnvError(f"The sandbox's workspace cannot be made: {error}") from None

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        ports: Sequence[int] = (),
    ) -> Ran:
        """Run a line of bash, or a program with its arguments, as `Sandbox.run` describes."""
        await self.start()
        request = RunRequest(
            words_of(command), limits or self.limits, self._mounts + existing(mounts), env or {}, ports
        )
        return await self._run(request, stdin)

    async def stop_processes(self) -> None:
        for process in self._running:
            process.stop()
        if self._running:
            await asyncio.wait([process.exited for process in self._running])
        await super().stop_processes()

    def _prepare(self) -> None:
        """Add to the new folder what this kind of sandbox needs."""

    @abstractmethod
    def _launching(self, request: RunRequest) -> contextlib.AbstractAsyncContextManager[Launching]: ...

    def _result_of(self, ran: Ran) -> Ran:
        """Return the command's result, given that of the program that was launched for it."""
        return ran

    async def _start(self) -> None:
        if set_up := self._set_up:
            limits = replace(self.limits, seconds=set_up.seconds, file_mb=self._workspace_mb)
            request = RunRequest(words_of(set_up.script), limits, self._mounts, has_network=set_up.network)
            check_set_up(await self._run(request, b""))

    async def _close(self) -> None:
        await self.stop_processes()
        await asyncio.to_thread(self._remove)

    async def _run_as(self, user: str | None, argv: list[str], stdin: bytes, limits: Limits) -> Ran:
        _refuse_user(user)
        return await self.run(argv, stdin=stdin, limits=limits)

    async def _run(self, request: RunRequest, stdin: bytes) -> Ran:
        if refusal := refusal_of(request.argv):
            return refusal
        try:
            self._repair()
            if (watch := DiskWatch(self._disk)).began_full:  # or each command could add a little before it is stopped
                request = request._replace(argv=["bash", "-c", 'ulimit -f 0 && exec -- "$@"', "bash", *request.argv])
            async with self._launching(request) as (launch, confined):
                argv, env, cwd, pass_fds = launch
                limits = self._launch_limits(request.limits)
                process = Process(argv, limits, stdin=stdin, env=env, cwd=cwd, pass_fds=pass_fds)
                self._running.add(process)
                try:
                    ran = await process.wait(confined, watch.is_past_limit)
                finally:
                    self._running.discard(process)
            await self._disk.measure()
            return await watch.checked(self._result_of(ran))
        except OSError as error:
            raise EnvError(f"The sandbox did not start: {error}") from None

    def _launch_limits(self, limits: Limits) -> Limits:
        return limits

    def _repair(self) -> None:
        """Undo what one command could have done to keep the next from starting."""
        for name in WRITABLE:
            (self._folder / name).mkdir(exist_ok=True)
            (self._folder / name).chmod(0o755)

    async def _open_shell(self) -> Channel:
        token = secrets.token_hex(8)
        try:
            self._repair()
            async with self._launching(RunRequest(serving(token), self.limits, self._mounts)) as launching:
                self._channels.add(channel := Channel(launching[0], token, self.limits.output_bytes))
                await channel.opened()
        except OSError as error:
            raise EnvError(f"The sandbox did not start: {error}") from None
        if not channel.ready.done():
            await self._drop(channel)
            raise EnvError(f"The sandbox's shell did not start: {channel.complaint}")
        return channel

    async def _kill(self, group: int, processes: list[Path]) -> None:
        numbers = [int(process.name) for process in processes if process.name != "0"]
        for number in numbers:
            with contextlib.suppress(OSError):  # only a group's leader has a group of its number
                os.killpg(number, signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.kill(number, signal.SIGKILL)

    async def _confirmed(self, ran: Ran, channel: Channel) -> Ran:
        await self._disk.measure()
        return ran


class Unconfined(LocalSandbox):
    """A sandbox with no isolation, whose commands can do everything that you can.

    Only the limits on time, output and the workspace's size hold. Its `set_up` runs again for each sandbox.
    """

    def _prepare(self) -> None:
        self._groups: set[int] = set()

    async def stop_processes(self) -> None:
        """Kill the process groups that commands have started. The files stay."""
        self._signal_groups(signal.SIGKILL)
        await super().stop_processes()

    @contextlib.asynccontextmanager
    async def _launching(self, request: RunRequest) -> AsyncIterator[Launching]:
        own = variables(self._folder / "home", self._folder / "tmp", self._folder / "own/bin", request.mounts)
        argv = ["bash", "-c", 'exec -- "$@"', "bash", *request.argv]
        yield Launch(argv, own | dict(request.env), self._folder / "workspace"), None

    def _on_begun(self, group: int) -> None:
        if group > 1:
            self._groups.add(group)
            watchdog.watch(group)

    def _background(self) -> list[Path]:
        self._signal_groups(0)
        return []

    def _signal_groups(self, number: int) -> None:
        """Signal the shell's process groups. Those that have ended are forgotten before their numbers are reused."""
        for group in list(self._groups):
            with contextlib.suppress(OSError):
                os.killpg(group, number)
                if number != signal.SIGKILL:
                    continue
            self._groups.discard(group)
            watchdog.forget(group)


def variables(home: Path, tmp: Path, own_programs: Path, mounts: list[Path]) -> dict[str, str]:
    folders = [mount / "bin" if mount.is_dir() else mount.parent for mount in mounts]
    path = [*(str(folder) for folder in folders if folder.is_dir()), SYSTEM_PATH, str(own_programs)]
    return {
        "PATH": ":".join(path),
        "HOME": str(home),
        "TMPDIR": str(tmp),
        "LANG": "C.UTF-8",
        # Python takes its cache for current after an edit of the same size within the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def _refuse_user(user: str | None) -> None:
    if user is not None:
        raise UsageError(f"Only a container can run a command as another user, such as {user!r}.")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        watchdog.delete(str(folder))
        watchdog.forget(str(folder))
