"""What the built-in sandboxes share: a shell that lasts, access to files, and a watch on background processes."""

import asyncio
import contextlib
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from tokengym.environments.core.deadline import deadlines_paused
from tokengym.environments.sandbox.archives import as_bytes, checked_path, pack_folder, unpack
from tokengym.environments.sandbox.base import MEGABYTE, LimitName, Limits, Ran, Sandbox, SetUp
from tokengym.environments.sandbox.channel import Channel, ShellCommand, in_state
from tokengym.environments.sandbox.disk import Disk, DiskWatch
from tokengym.environments.sandbox.usage import WATCH_SECONDS, Clock, holds_more_than
from tokengym.errors import EnvError, UsageError

MAX_READ_BYTES = 16 * MEGABYTE
KILLED = 137
_MAX_COMMAND_BYTES = 128 * 1024
"""Linux's limit on one argument."""
_COPY_SECONDS = 300.0
_SECONDS_TO_DIE = 20.0
_IDLE_WATCH_SECONDS = 1.0
_UNPACK = (
    'if [[ $2 ]]; then rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwX -- "$1"; rm -rf -- "$1"; } || exit; fi; '
    'if [[ -L $1 ]]; then echo "it is a link"; exit 1; fi; mkdir -p -- "$1" && cd -- "$1" && tar -xpof -'
)
_PACK = 'cd -- "$1" || exit; tar -cf - . 2>/dev/null || { echo ": a file cannot be read, or is changing"; exit 1; }'


class ShellSandbox(Sandbox):
    """A `Sandbox` that also has a persistent shell and can copy folders, as `Bubblewrap` and `Container` do.

    A path in the sandbox is absolute, or relative to the workspace. Only a container has more than one `user`.
    """

    _disk: Disk
    _cores = 1.0

    def __init__(
        self,
        files: Mapping[str, str | bytes] | None,
        limits: Limits,
        mounts: Sequence[str | os.PathLike[str]],
        workspace_mb: int,
        set_up: SetUp | None,
    ) -> None:
        self.limits, self._mounts, self._set_up = limits, existing(mounts), set_up
        self._files = {str(checked_path(name)): as_bytes(data) for name, data in (files or {}).items()}
        self._workspace_mb = checked_workspace_mb(workspace_mb)
        self._is_started = self._is_closed = False
        self._start_failure: Exception | None = None
        self._start_lock, self._shell_lock = asyncio.Lock(), asyncio.Lock()
        self._channels: set[Channel] = set()
        self._shell: Channel | None = None
        self._shell_state, self._busy = b"", 0
        self._guard: asyncio.Task[None] | None = None
        self._passed: LimitName | None = None
        """The limit at which all processes were stopped, until the result of the shell's command has told of it."""

    async def start(self) -> None:
        """Start the sandbox and run its set-up. This is optional, since the first command does it too.

        The time that this takes, which may include waiting for a free container, does not count against `env_timeout`.
        """
        if not self._is_started:
            with deadlines_paused():
                async with self._start_lock:
                    if self._start_failure:
                        raise self._start_failure
                    if not (self._is_started or self._is_closed):
                        await self._start_or_close()
        if self._is_closed:
            raise EnvError("This sandbox is closed.")

    async def shell(self, command: str, *, limits: Limits | None = None) -> Ran:
        """Run bash in a shell that keeps its folder, variables, functions and background processes between calls.

        Of `limits`, only `seconds` and `output_bytes` count. A command that passes one is ended, and the shell stays
        as it was before. What background processes print comes with the next command's output.
        """
        await self.start()
        if refusal := refusal_of([command]):
            return refusal
        async with self._shell_lock:
            limits = limits or self.limits
            script = self._prelude(self.limits) + in_state(self._shell_state, command)
            while True:
                if not (is_old := self._shell in self._channels):
                    opened = await self._open_shell()
                    if isinstance(opened, Ran):
                        return opened
                    self._shell = opened
                channel = self._shell
                assert channel is not None
                ran, has_begun = await self._execute(channel, script, b"", limits, keeps_processes=True)
                self._shell_state = channel.state or self._shell_state
                if has_begun or ran.stopped or not is_old:
                    return ran

    async def read(self, path: str, *, user: str | None = None) -> bytes:
        """Return a file's content. Raise OSError if a command could not read it either."""
        argv = ["head", "-c", str(MAX_READ_BYTES + 1), "--", os.path.join(".", path)]
        limits = replace(self.limits, output_bytes=MAX_READ_BYTES + 2)
        if len(data := _checked(await self._run_as(user, argv, b"", limits), path)) > MAX_READ_BYTES:
            raise OSError(f"{path[:200]}: larger than {MAX_READ_BYTES // MEGABYTE} MB")
        return data

    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        """Write a file, and create its folders. Raise OSError if a command could not write it either."""
        # Like `read`, this is a command, so a link that the model has made leads nowhere that the model cannot go.
        argv = ["bash", "-c", 'mkdir -p -- "$1" && cat > "$2"', "write", os.path.dirname(path) or ".", path]
        _checked(await self._run_as(user, argv, as_bytes(data), self.limits), path)

    async def copy_in(
        self, source: str | os.PathLike[str], folder: str, *, replace: bool = False, user: str | None = None
    ) -> None:
        """Copy what the host's folder `source` holds into `folder`, with its modes. Raises OSError if that fails.

        With `replace`, whatever is at `folder` is deleted first. Without it, `folder` may not be a link.
        """
        packed = await asyncio.to_thread(pack_folder, Path(source))
        _checked(await self._run_as(user, unpacking(folder, replace), packed, self._copy_limits()), folder)

    async def copy_out(
        self, folder: str, target: str | os.PathLike[str], *, max_mb: int = 256, user: str | None = None
    ) -> None:
        """Copy what `folder` holds into a new or empty folder of the host's, with its modes.

        A link is kept only if it leads to something else in the copy. Raises OSError if the copy fails.
        """
        Path(target).mkdir(parents=True, exist_ok=True)
        if os.listdir(target):
            raise UsageError(f"{target} is not empty, so a sandbox's files cannot be copied there.")
        argv = ["bash", "-c", _PACK, "copy", os.path.join(".", folder)]
        ran = await self._run_as(user, argv, b"", self._copy_limits(max_mb * MEGABYTE))
        if len(ran.output) > max_mb * MEGABYTE:
            raise OSError(f"{folder[:200]}: larger than {max_mb} MB (`max_mb`)")
        await asyncio.to_thread(unpack, _checked(ran, folder), Path(target), max_mb * MEGABYTE)

    async def stop_processes(self) -> None:
        """Kill every process in the sandbox, as you should before grading. Its files and the shell's state stay."""
        await self._drop(*self._channels)

    async def close(self) -> None:
        """End all processes, and delete the workspace."""
        self._is_closed = True
        if self._guard:
            self._guard.cancel()
        await self._close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    async def _run_as(self, user: str | None, argv: list[str], stdin: bytes, limits: Limits) -> Ran: ...

    @abstractmethod
    async def _open_shell(self) -> Channel | Ran:
        """Return a new channel for the shell, or the result to give if the model has left no way to open one."""

    @abstractmethod
    async def _kill(self, group: int, processes: list[Path]) -> None:
        """Kill one command. `group` is its process group as the sandbox numbers it."""

    @abstractmethod
    async def _confirmed(self, ran: Ran, channel: Channel) -> Ran:
        """Return a channel's result, or raise EnvError if a failure of the sandbox could explain it."""

    def _prelude(self, limits: Limits) -> str:
        """Return the lines that come before each command of a channel."""
        return ""

    def _on_begun(self, group: int) -> None:
        """Take note of a command's process group."""

    def _background(self) -> list[Path]:
        """Return the channels' processes, if it falls to us to limit their memory."""
        return []

    async def _start_or_close(self) -> None:
        try:
            await self._start()
            self._is_started = True
        except BaseException as error:
            self._start_failure = error if isinstance(error, Exception) else None
            self._is_closed = True
            raise
        finally:
            if self._is_closed:  # by that failure, or by another task meanwhile
                await self._close()

    def _copy_limits(self, output_bytes: int = 4000) -> Limits:
        return replace(self.limits, seconds=_COPY_SECONDS, output_bytes=output_bytes, file_mb=self._workspace_mb)

    async def _execute(
        self, channel: Channel, script: str, stdin: bytes, limits: Limits, keeps_processes: bool
    ) -> tuple[Ran, bool]:
        """Run a script on a channel. Return its result, and whether it began at all: the channel may have died."""
        self._watch = watch = DiskWatch(self._disk)
        if self._guard is None or self._guard.done():
            self._guard = asyncio.create_task(self._guard_background())
        if watch.began_full:  # or each command could add a little before it is stopped
            script = f"ulimit -f 0; {script}"
        command = channel.begin(script, stdin, limits.output_bytes, keeps_processes)
        command.group.add_done_callback(lambda group: self._on_begun(int(group.result() or 0)))
        stopped: LimitName | None = None
        self._busy += 1
        try:
            clock = Clock(self._cores)
            while not stopped and not await _has_ended(channel, command, WATCH_SECONDS):
                if channel.output.is_flood:
                    stopped = "output"
                elif clock.is_past(limits.seconds, channel.command_processes()):
                    stopped = "time"
        finally:
            self._busy -= 1
            await self._end(channel, command)
        if command.status.done() and command.output.done():
            ran = Ran(int(command.status.result()), command.output.result(), stopped)
        else:
            ran = Ran(KILLED, channel.unfinished_output(), stopped)
            await asyncio.wait([channel.exited], timeout=_SECONDS_TO_DIE)
        if self._is_closed:
            return ran, True
        try:
            ran = await self._confirmed(ran, channel)
        finally:
            if channel.is_over:
                await self._drop(channel)
        has_begun = command.group.done()
        if has_begun and (channel is self._shell or channel.is_over):
            ran, self._passed = replace(ran, stopped=ran.stopped or self._passed), None
        return await watch.checked(ran), has_begun

    async def _end(self, channel: Channel, command: ShellCommand) -> None:
        """Kill a command if it still runs. If that does not work, kill everything."""
        for _ in range(int(_SECONDS_TO_DIE / WATCH_SECONDS)):
            if await _has_ended(channel, command, 0):
                return
            if command.group.done():
                if not (group := int(command.group.result() or 0)):
                    break
                await self._kill(group, channel.command_processes())
            await _has_ended(channel, command, WATCH_SECONDS)
        await self.stop_processes()

    async def _drop(self, *channels: Channel) -> None:
        for channel in channels:
            self._channels.discard(channel)
            channel.kill()
            channel.close()
        if exits := [channel.exited for channel in channels if not channel.exited.done()]:
            await asyncio.wait(exits)

    async def _guard_background(self) -> None:
        """Hold processes to the limits that they share, whether or not a command is running."""
        processes: list[Path] = []
        while True:
            await asyncio.sleep(WATCH_SECONDS if self._busy or processes else _IDLE_WATCH_SECONDS)
            processes = self._background()
            # The next command meets the same failure, and can raise it to someone.
            with contextlib.suppress(EnvError, OSError):
                if limit := await self._passed_limit(processes):
                    self._passed = limit
                    await self.stop_processes()
                    self._watch = DiskWatch(self._disk)

    async def _passed_limit(self, processes: list[Path]) -> LimitName | None:
        if holds_more_than(self.limits.memory_mb * MEGABYTE, processes):
            return "memory"
        if not self._busy and any(channel.output.is_flood for channel in self._channels):
            return "output"
        return "disk" if self._channels and await self._watch.is_past_limit() else None


async def _has_ended(channel: Channel, command: ShellCommand, seconds: float) -> bool:
    """Wait for the command or its channel to end, and say whether one has."""
    for part in command.status, command.output:
        ends: list[asyncio.Future[Any]] = [part, channel.ended, channel.exited]
        if seconds and not (part.done() or channel.is_over):
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not (part.done() or channel.is_over):
            return False
    return True


def refusal_of(argv: Sequence[str]) -> Ran | None:
    """Return the result of a command that no program could be given."""
    if any("\0" in word or len(os.fsencode(word)) >= _MAX_COMMAND_BYTES for word in argv):
        return Ran(126, f"A command holds no NUL, and is shorter than {_MAX_COMMAND_BYTES:,} bytes.\n".encode())
    return None


def words_of(command: str | Sequence[str]) -> list[str]:
    return ["bash", "-c", command] if isinstance(command, str) else list(map(os.fspath, command))


def unpacking(folder: str, replaces: bool = False) -> list[str]:
    """Return the words that unpack an archive from standard input into a folder."""
    return ["bash", "-c", _UNPACK, "copy", os.path.join(".", folder).rstrip("/") or "/", "yes" if replaces else ""]


def check_set_up(ran: Ran) -> None:
    if ran.status or ran.stopped:
        ending = f"was stopped at the limit on {ran.stopped}" if ran.stopped else f"exited with status {ran.status}"
        raise EnvError(f"The sandbox's set-up {ending}. Its output ended:\n{ran.text.strip()[-2000:]}")


def checked_workspace_mb(size: int) -> int:
    if not size > 0:
        raise UsageError(f"The limit `workspace_mb` must be above 0, not {size!r}.")
    return size


def existing(mounts: Sequence[str | os.PathLike[str]]) -> list[Path]:
    paths = [Path(os.path.abspath(Path(mount).expanduser())) for mount in mounts]
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} cannot be mounted in the sandbox, since it does not exist.")
    return paths


def _checked(ran: Ran, path: str) -> bytes:
    if ran.status or ran.stopped == "disk":
        said = ran.output[-4000:].decode(errors="replace").strip().rpartition(": ")[2]
        cause = f"stopped at the limit on {ran.stopped}" if ran.stopped else said
        raise OSError(f"{path[:200]}: {cause[:200] or 'too large'}")
    return ran.output
