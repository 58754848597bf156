"""Runs each command in fresh Linux namespaces, with no capabilities and no network.

A command sees the system's programs, its own workspace, home and /tmp, and the mounts that were named. It sees nothing
else of the host's, and is never root. The kernel is shared with the host.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokengym.environments.sandbox import relay
from tokengym.environments.sandbox.base import WORKSPACE_MB, Limits, Ran
from tokengym.environments.sandbox.disk import DiskWatch
from tokengym.environments.sandbox.local import LocalSandbox, variables
from tokengym.environments.sandbox.process import Process
from tokengym.errors import EnvError, UsageError

_USER, _NOBODY = 1000, 65534
_HOME, _OWN_PROGRAMS = Path("/home/sandbox"), Path("/run/own/bin")
_SYSTEM = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"
_ETC = {
    "passwd": f"sandbox:x:{_USER}:{_USER}::{_HOME}:/bin/bash\n",
    "group": f"sandbox:x:{_USER}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}
_STARTED = b"\1"
_ADVICE = "It needs Linux with user namespaces, and `bwrap` from the package bubblewrap."


class Bubblewrap(LocalSandbox):
    """Raises EnvError where bubblewrap cannot run. It never falls back to running a command without it."""

    def __init__(
        self,
        files: Mapping[str, str | bytes] | None = None,
        *,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        workspace_mb: int = WORKSPACE_MB,
    ) -> None:
        if not (program := shutil.which("bwrap")):
            raise EnvError(f"The sandbox cannot run, since bwrap is not on the PATH. {_ADVICE}")
        self._program = os.path.abspath(program)
        # The kernel holds root to no limit on processes, so root's commands are run as nobody.
        self._is_root = os.geteuid() == 0 and _has_user(_NOBODY)
        super().__init__(files, limits=limits, mounts=mounts, workspace_mb=workspace_mb)

    def _prepare(self) -> None:
        for name, text in _ETC.items():
            (self._folder / "own" / name).write_text(text)
        if self._is_root:
            for path in self._folder.rglob("*"):
                os.lchown(path, _NOBODY, _NOBODY)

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
        async with contextlib.AsyncExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            gate = stack.enter_context(theirs.dup())  # bwrap closes each descriptor that it has used
            inherited, argv = [theirs, gate] if self._is_root else [theirs], _limited(limits, argv, gate)
            if ports:
                inherited.append(door := await stack.enter_async_context(relay.reaching(ports)))
                argv = [*relay.opening(str(_OWN_PROGRAMS / "python3"), door, ports), *argv]
            process = Process(
                [*self._walls(mounts), "--info-fd", str(theirs.fileno()), *self._user(gate), *argv],
                replace(limits, output_bytes=limits.output_bytes + len(_STARTED)),
                stdin=stdin,
                env=variables(_HOME, Path("/tmp"), _OWN_PROGRAMS, mounts) | dict(env),
                pass_fds=[end.fileno() for end in inherited],
            )
            admitting = asyncio.create_task(self._admit(ours, process))
            stack.callback(admitting.cancel)
            ran = await self._wait(process, disk, lambda: _processes(admitting.result()) if admitting.done() else [])
        _, started, output = ran.output.partition(_STARTED)
        if not started:
            raise EnvError(f"The sandbox did not start: {ran.text.strip()[:500] or 'it gave no answer'}. {_ADVICE}")
        return Ran(ran.status, output, ran.stopped)

    def _walls(self, mounts: list[Path]) -> list[str]:
        words = [self._program, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox"]
        words += [*_system(), "--proc", "/proc", "--dev", "/dev"]
        tmp = self._folder / "tmp"
        if any(mount.is_relative_to("/tmp") for mount in mounts):
            # bwrap would follow a link that an earlier command has left where a mount point goes.
            (tmp := Path(tempfile.mkdtemp(dir=self._folder))).chmod(0o1777)
        for name, place in ("workspace", "/workspace"), ("home", _HOME), (tmp, "/tmp"), (tmp, "/dev/shm"):
            words += ["--bind", str(self._folder / name), str(place)]
        words += ["--ro-bind", str(self._folder / "own"), "/run/own"]
        for mount in sorted(mounts):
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

    async def _admit(self, channel: socket.socket, process: Process) -> int:
        """The sandbox's first process, which bwrap reports. Under root it waits here to be told who its users are."""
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
            process.stop()
            return 0
        return first


def _limited(limits: Limits, argv: list[str], gate: socket.socket) -> list[str]:
    """The byte that comes first tells a command that failed from a sandbox that did."""
    ulimit = f"ulimit -c 0 -u {limits.processes} -d {limits.memory_mb * 1024} -f {limits.file_mb * 1024}"
    return [
        "/bin/bash",
        "-c",
        f'{ulimit} && printf {_STARTED.decode()} && exec -- "$@" {gate.fileno()}>&-',
        "bash",
        *argv,
    ]


@cache
def _system() -> list[str]:
    words = [word for folder in ("/etc", "/home", "/run") for word in ("--perms", "0755", "--dir", folder)]
    for name in _ETC:
        words += ["--symlink", f"/run/own/{name}", f"/etc/{name}"]
    for path in filter(os.path.exists, _SYSTEM):
        words += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    return words


def _has_user(user: int) -> bool:
    """In a container whose root is an ordinary user of the host, there may be no other."""
    ranges = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= user < first + count for first, _, count in ranges)


def _processes(first: int) -> list[Path]:
    """Return the sandbox's processes, from its own /proc, which lists no others. Until that exists, there is one."""
    proc = Path(f"/proc/{first}/root/proc")
    with contextlib.suppress(OSError):
        if proc.stat().st_dev != os.stat("/proc").st_dev:
            return [proc / name for name in os.listdir(proc) if name.isdigit()]
    return [Path(f"/proc/{first}")]
