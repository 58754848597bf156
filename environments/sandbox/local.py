"""A workspace in a temporary folder of this machine, and the sandbox that puts no walls round it."""

import asyncio
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

from msgspec.structs import replace

from tokengym.environments.sandbox import watchdog
from tokengym.environments.sandbox.base import MEGABYTE, WORKSPACE_MB, Limits, Ran
from tokengym.environments.sandbox.disk import DiskWatch
from tokengym.environments.sandbox.process import Process
from tokengym.environments.sandbox.watchdog import SYSTEM_PATH
from tokengym.errors import EnvError, UsageError

MAX_READ_BYTES = 16 * MEGABYTE
_MAX_COMMAND_BYTES = 128 * 1024
"""Linux's limit on one argument."""


class LocalSandbox:
    def __init__(
        self,
        files: Mapping[str, str | bytes] | None = None,
        *,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        workspace_mb: int = WORKSPACE_MB,
    ) -> None:
        """The workspace starts with `files`. Commands may read the host's `mounts`, whose `bin` is on their PATH.

        The workspace, the home folder and /tmp may together hold `workspace_mb`. A command that takes them past it is
        stopped, and later commands cannot write to a file until enough has been deleted.
        """
        self._size, self._size_limit = 0, checked_workspace_mb(workspace_mb) * MEGABYTE
        self.limits, self._mounts = limits or Limits(), _existing(mounts)
        self._running: set[Process] = set()
        try:
            self._folder = Path(tempfile.gettempdir(), f"tokengym-sandbox-{secrets.token_hex(8)}").absolute()
            watchdog.watch(str(self._folder))
            self._folder.mkdir(0o700)
            self._remove = weakref.finalize(self, _remove, self._folder, os.getpid())
            for name in "workspace", "home", "tmp", "own/bin":
                (self._folder / name).mkdir(parents=True)
            python = shutil.which("python3", path=SYSTEM_PATH) or os.path.realpath(sys.executable)
            for name in "python", "python3":  # Debian has no `python`, which is what models type
                (self._folder / "own/bin" / name).symlink_to(python)
            for name, data in (files or {}).items():
                path = self._folder / "workspace" / checked_path(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                self._size += path.write_bytes(_as_bytes(data))
            self._prepare()
        except OSError as error:
            raise EnvError(f"The sandbox's workspace cannot be made: {error}") from None

    def _prepare(self) -> None:
        """Add to the new folder what this kind of sandbox needs."""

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
        if not self._remove.alive:
            raise EnvError("This sandbox is closed.")
        argv = ["bash", "-c", command] if isinstance(command, str) else list(map(os.fspath, command))
        if any("\0" in word or len(os.fsencode(word)) >= _MAX_COMMAND_BYTES for word in argv):
            return Ran(126, f"A command holds no NUL, and is shorter than {_MAX_COMMAND_BYTES:,} bytes.\n".encode())
        try:
            for name in "workspace", "home", "tmp":  # or one command could keep the next from starting
                (self._folder / name).mkdir(exist_ok=True)
                (self._folder / name).chmod(0o755)
            disk = DiskWatch(self._folder, self._size, self._size_limit)
            if disk.began_full:  # or each command could add a little before it is stopped
                argv = ["bash", "-c", 'ulimit -f 0 && exec -- "$@"', "bash", *argv]
            all_mounts = self._mounts + _existing(mounts)
            ran = await self._run(argv, stdin, env or {}, limits or self.limits, all_mounts, ports, disk)
            ran = await disk.checked(ran)
            self._size = disk.size
            return ran
        except OSError as error:
            raise EnvError(f"The sandbox did not start: {error}") from None

    async def read(self, path: str) -> bytes:
        limits = replace(self.limits, output_bytes=MAX_READ_BYTES + 2)
        ran = await self.run(["head", "-c", str(MAX_READ_BYTES + 1), "--", os.path.join(".", path)], limits=limits)
        if len(_checked(ran, path).output) > MAX_READ_BYTES:
            raise OSError(f"{path[:200]}: larger than {MAX_READ_BYTES // MEGABYTE} MB")
        return ran.output

    async def write(self, path: str, data: str | bytes) -> None:
        # Like `read`, this is a command, so a link that the model has made leads nowhere that the model cannot go.
        argv = ["bash", "-c", 'mkdir -p -- "$1" && cat > "$2"', "write", os.path.dirname(path) or ".", path]
        _checked(await self.run(argv, stdin=_as_bytes(data)), path)

    async def close(self) -> None:
        for process in self._running:
            process.stop()
        if self._running:
            await asyncio.wait([process.exited for process in self._running])
        await asyncio.to_thread(self._remove)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(
        self,
        argv: list[str],
        stdin: bytes,
        env: Mapping[str, str],
        limits: Limits,
        mounts: list[Path],
        ports: Sequence[int],
        disk: DiskWatch,
    ) -> Ran:
        raise NotImplementedError

    async def _wait(self, process: Process, disk: DiskWatch, confined: Callable[[], list[Path]] | None = None) -> Ran:
        self._running.add(process)
        try:
            return await process.wait(confined, disk.is_past_limit)
        finally:
            self._running.discard(process)


class Unconfined(LocalSandbox):
    """Commands can do all that you can. Of the limits, only those on time, output and the workspace's size hold."""

    async def _run(
        self,
        argv: list[str],
        stdin: bytes,
        env: Mapping[str, str],
        limits: Limits,
        mounts: list[Path],
        ports: Sequence[int],
        disk: DiskWatch,
    ) -> Ran:
        own = variables(self._folder / "home", self._folder / "tmp", self._folder / "own/bin", mounts)
        argv = ["bash", "-c", 'exec -- "$@"', "bash", *argv]
        process = Process(argv, limits, stdin=stdin, env=own | dict(env), cwd=self._folder / "workspace")
        return await self._wait(process, disk)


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


def checked_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise UsageError(f"{name[:200]!r} is not the relative path of a file inside the workspace.")
    return path


def checked_workspace_mb(size: int) -> int:
    if not size > 0:
        raise UsageError(f"The limit `workspace_mb` must be above 0, not {size!r}.")
    return size


def _existing(mounts: Sequence[str | os.PathLike[str]]) -> list[Path]:
    paths = [Path(os.path.abspath(Path(mount).expanduser())) for mount in mounts]
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} cannot be mounted in the sandbox, since it does not exist.")
    return paths


def _checked(ran: Ran, path: str) -> Ran:
    if ran.status or ran.stopped == "disk":
        cause = f"stopped at the limit on {ran.stopped}" if ran.stopped else ran.text.strip().rpartition(": ")[2]
        raise OSError(f"{path[:200]}: {cause[:200] or 'too large'}")
    return ran


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        watchdog.delete(str(folder))
        watchdog.forget(str(folder))
