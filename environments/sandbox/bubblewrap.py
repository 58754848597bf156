"""Defines the sandbox that uses bubblewrap. It shares the host's kernel, and its commands have no capabilities."""

import asyncio
import atexit
import contextlib
import os
import re
import shutil
import socket
import stat
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from tokengym.environments.sandbox import locks, relay, watchdog
from tokengym.environments.sandbox.base import WORKSPACE_MB, Limits, Ran, SetUp
from tokengym.environments.sandbox.channel import Launch
from tokengym.environments.sandbox.local import WRITABLE, Launching, LocalSandbox, RunRequest, variables
from tokengym.environments.sandbox.usage import is_alive
from tokengym.errors import EnvError, UsageError

_USER, _NOBODY = 1000, 65534
_HOME, _OWN_PROGRAMS = Path("/home/sandbox"), Path("/run/own/bin")
_SYSTEM = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"
_ETC = {
    "passwd": f"sandbox:x:{_USER}:{_USER}::{_HOME}:/bin/bash\n",
    "group": f"sandbox:x:{_USER}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}
_NETWORK_FILES = "/etc/resolv.conf", "/etc/ssl/certs", "/etc/pki"
_IDLE_PROCESSES = 3
"""An idle shell is two processes of bwrap's and one bash."""
_STARTED = b"\1"
_ADVICE = "It needs Linux with user namespaces, and `bwrap` from the package bubblewrap."

_MOST_SNAPSHOTS = 64
_snapshots: deque[tuple[int, Path]] = deque()


class Bubblewrap(LocalSandbox):
    """A sandbox that runs each command in fresh Linux namespaces, as an ordinary user with no network.

    A command sees only the system's programs, its own folders and the `mounts`. Where bubblewrap cannot run, this
    raises EnvError. It never falls back to running a command unconfined.
    """

    def __init__(
        self,
        files: Mapping[str, str | bytes] | None = None,
        *,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        workspace_mb: int = WORKSPACE_MB,
        set_up: SetUp | None = None,
    ) -> None:
        if not (program := shutil.which("bwrap")):
            raise EnvError(f"The sandbox cannot run, since bwrap is not on the PATH. {_ADVICE}")
        self._program = os.path.abspath(program)
        # The kernel holds root to no limit on processes, so root's commands are run as nobody.
        self._is_root = os.geteuid() == 0 and _has_user(_NOBODY)
        super().__init__(files, limits=limits, mounts=mounts, workspace_mb=workspace_mb, set_up=set_up)

    async def stop_processes(self) -> None:
        """Kill every process in the sandbox, and wait until all have ended. Its files stay."""
        pids = [*(channel.pid for channel in self._channels), *(process.pid for process in self._running)]
        # A namespace's first process, which is bwrap's child, ends only after all its others have.
        firsts = [first for pid in pids for first in watchdog.family_of(pid)[1:2]]
        await super().stop_processes()
        while any(map(is_alive, firsts)):
            await asyncio.sleep(0.002)

    def _prepare(self) -> None:
        for name, text in _ETC.items():
            (self._folder / "own" / name).write_text(text)
        if self._is_root:
            for path in self._folder.rglob("*"):
                os.lchown(path, _NOBODY, _NOBODY)

    async def _start(self) -> None:
        if self._set_up:
            key = locks.digest(self._files, self._set_up, self._mounts)
            await _set_up_once(key, self._folder, super()._start)
            await self._disk.measure()

    @contextlib.asynccontextmanager
    async def _launching(self, request: RunRequest) -> AsyncIterator[Launching]:
        await self._make_mount_points(request.mounts)
        async with contextlib.AsyncExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            gate = stack.enter_context(theirs.dup())  # bwrap closes each descriptor that it has used
            inherited, argv = [theirs, gate] if self._is_root else [theirs], _limited(request, gate)
            if request.ports:
                our_door, door = map(stack.enter_context, socket.socketpair())
                await stack.enter_async_context(relay.reaching(request.ports, our_door))
                inherited.append(door)
                argv = [*relay.opening(str(_OWN_PROGRAMS / "python3"), door.fileno(), request.ports), *argv]
            argv = [*self._walls(request), "--info-fd", str(theirs.fileno()), *self._user(gate), *argv]
            env = variables(_HOME, Path("/tmp"), _OWN_PROGRAMS, request.mounts) | dict(request.env)
            admitting = asyncio.create_task(self._admit(ours))
            stack.callback(admitting.cancel)
            launch = Launch(argv, env, pass_fds=[end.fileno() for end in inherited])
            yield launch, lambda: _processes(admitting.result()) if admitting.done() else []

    def _launch_limits(self, limits: Limits) -> Limits:
        return replace(limits, output_bytes=limits.output_bytes + len(_STARTED))

    def _result_of(self, ran: Ran) -> Ran:
        _, started, output = ran.output.partition(_STARTED)
        if not started:
            raise EnvError(f"The sandbox did not start: {ran.text.strip()[:500] or 'it gave no answer'}. {_ADVICE}")
        return Ran(ran.status, output, ran.stopped)

    def _background(self) -> list[Path]:
        families = [watchdog.family_of(channel.pid) for channel in self._channels]
        return [process for family in families if len(family) > _IDLE_PROCESSES for process in family]

    async def _make_mount_points(self, mounts: list[Path]) -> None:
        """Make the places for mounts in /tmp, where an earlier command may have left a link or a file."""
        if not (in_tmp := [mount for mount in mounts if mount.parent.is_relative_to("/tmp")]):
            return
        if not _is_safe_from_links(self._program):
            # A running process could put a link back, which this bwrap would follow out of the sandbox.
            while others := [process.exited for process in self._running if not process.exited.done()]:
                await asyncio.wait(others)
            await self._drop(*self._channels)
        for mount in in_tmp:
            owner = _NOBODY if self._is_root else -1
            _make_mount_point(self._folder / "tmp", mount.relative_to("/tmp").parts, mount.is_dir(), owner)

    def _walls(self, request: RunRequest) -> list[str]:
        words = [self._program, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox"]
        words += [*_system(), "--proc", "/proc", "--dev", "/dev"]
        if request.has_network:
            words += ["--share-net", "--perms", "0755", "--dir", "/etc/ssl"]
            words += [word for path in _NETWORK_FILES for word in ("--ro-bind-try", path, path)]
        for name, place in ("workspace", "/workspace"), ("home", _HOME), ("tmp", "/tmp"), ("tmp", "/dev/shm"):
            words += ["--bind", str(self._folder / name), str(place)]
        words += ["--ro-bind", str(self._folder / "own"), "/run/own"]
        for mount in sorted(request.mounts):
            if any(mount.is_relative_to(place) for place in ("/workspace", _HOME, "/dev", "/proc")):
                raise UsageError(f"{mount} cannot be mounted, since the sandbox has a folder of its own there.")
            words += ["--perms", "0755", "--dir", str(mount.parent), "--ro-bind", str(mount), str(mount)]
        # These two live in memory, where no limit would count what is written.
        return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/workspace", "--cap-drop", "ALL"]

    def _user(self, gate: socket.socket) -> list[str]:
        if not self._is_root:
            return ["--uid", str(_USER), "--gid", str(_USER)]
        words = ["--userns-block-fd", str(gate.fileno())]
        for capability in "CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP":
            words += ["--cap-add", capability]
        dropped = "--clear-groups", "--inh-caps=-all", "--bounding-set=-all"
        return [*words, "/usr/bin/setpriv", f"--reuid={_USER}", f"--regid={_USER}", *dropped]

    async def _admit(self, channel: socket.socket) -> int:
        """Return the sandbox's first process, which bwrap reports. Under root, also write its map of users."""
        channel.setblocking(False)
        report = b""
        try:
            while b"}" not in report and (part := await asyncio.get_running_loop().sock_recv(channel, 4096)):
                report += part
            first: int = msgspec.json.decode(report)["child-pid"]
            if self._is_root:
                for name in "uid_map", "gid_map":
                    Path(f"/proc/{first}/{name}").write_text(f"0 0 1\n{_USER} {_NOBODY} 1\n")
                channel.send(b"\n")
        except (OSError, msgspec.DecodeError):
            channel.close()  # bwrap then goes on without its users, and fails
            return 0
        return first


def _limited(request: RunRequest, gate: socket.socket) -> list[str]:
    """Return the command with its limits set. It first prints a byte, which shows that the sandbox itself started."""
    limits = request.limits
    ulimit = f"ulimit -c 0 -u {limits.processes} -d {limits.memory_mb * 1024} -f {limits.file_mb * 1024}"
    script = f'{ulimit} && printf {_STARTED.decode()} && exec -- "$@" {gate.fileno()}>&-'
    return ["/bin/bash", "-c", script, "bash", *request.argv]


def _make_mount_point(tmp: Path, parts: Sequence[str], is_folder: bool, owner: int) -> None:
    """Make a path under `tmp` out of real folders, without following any link. A file or link in the way is deleted."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, parent := os.open(tmp, os.O_DIRECTORY))
        for depth, name in enumerate(parts, 1):
            needs_folder = is_folder or depth < len(parts)
            with contextlib.suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=parent).st_mode
                if stat.S_ISDIR(mode) and not needs_folder:
                    shutil.rmtree(name, dir_fd=parent)
                elif not stat.S_ISDIR(mode) and (needs_folder or not stat.S_ISREG(mode)):
                    os.unlink(name, dir_fd=parent)
            if needs_folder:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
                stack.callback(os.close, parent := os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))
                os.fchown(parent, owner, owner)
                os.fchmod(parent, 0o755)


@cache
def _is_safe_from_links(program: str) -> bool:
    """Say whether this bwrap is 0.12 or later, which keeps a link at a mount point inside the sandbox."""
    version = re.search(rb"(\d+)\.(\d+)", subprocess.run([program, "--version"], capture_output=True).stdout)
    return bool(version and (int(version[1]), int(version[2])) >= (0, 12))


@cache
def _system() -> list[str]:
    words = [word for folder in ("/etc", "/home", "/run") for word in ("--perms", "0755", "--dir", folder)]
    for name in _ETC:
        words += ["--symlink", f"/run/own/{name}", f"/etc/{name}"]
    for path in filter(os.path.exists, _SYSTEM):
        words += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    return words


def _has_user(user: int) -> bool:
    """Tell whether a user ID can be used here. A rootless container may have no user but its root."""
    ranges = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= user < first + count for first, _, count in ranges)


def _processes(first: int) -> list[Path]:
    """Return the sandbox's processes, from its own /proc, which lists no others. Until that exists, there is one."""
    proc = Path(f"/proc/{first}/root/proc")
    with contextlib.suppress(OSError):
        if proc.stat().st_dev != os.stat("/proc").st_dev:
            return [proc / name for name in os.listdir(proc) if name.isdigit()]
    return [Path(f"/proc/{first}")]


async def _set_up_once(key: str, folder: Path, set_up: Callable[[], Awaitable[None]]) -> None:
    """Call `set_up` to fill a sandbox's folders, or else copy the snapshot that an earlier call for `key` left.

    A snapshot is one tar file, which all of a user's processes can read. Each process keeps its latest few until it
    ends. Opening a file is atomic, so a snapshot can be deleted while it is being read.
    """
    path = locks.shared_folder() / f"set-up-{key}.tar"
    async with locks.making(f"set-up-{key}"):
        try:
            snapshot = path.open("rb")
        except FileNotFoundError:
            await set_up()
            await asyncio.to_thread(_save, folder, path)
            return
    await asyncio.to_thread(_restore, folder, snapshot)


def _save(folder: Path, path: Path) -> None:
    unfinished = folder / "own" / "snapshot.tar"
    _tar(["--format=posix", "-cf", str(unfinished), "-C", str(folder), *WRITABLE])
    watchdog.watch(str(path))
    unfinished.rename(path)
    _snapshots.append((os.getpid(), path))
    _delete_all_but(_MOST_SNAPSHOTS)


def _restore(folder: Path, snapshot: BinaryIO) -> None:
    with snapshot:
        for name in WRITABLE:
            watchdog.delete(str(folder / name))
        _tar(["--numeric-owner", "-xpf", "-", "-C", str(folder)], snapshot)


def _tar(words: list[str], stdin: BinaryIO | None = None) -> None:
    done = subprocess.run(["tar", *words], stdin=stdin, env={"PATH": watchdog.SYSTEM_PATH}, capture_output=True)
    if done.returncode:
        raise EnvError(
            f"The result of the sandbox's set-up cannot be copied: {done.stderr.decode(errors='replace'):.500}"
        )


@atexit.register
def _delete_all_but(count: int = 0) -> None:
    while len(_snapshots) > count:
        owner, path = _snapshots.popleft()
        if owner == os.getpid():
            path.unlink(missing_ok=True)
            watchdog.forget(str(path))
