"""A sandbox in a container of Docker's or Podman's. `instance.py` runs the container, and `channel.py` its commands."""

import asyncio
import contextlib
import os
import posixpath
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path

from msgspec.structs import replace

from tokengym.environments.sandbox import locks
from tokengym.environments.sandbox.archives import pack_files
from tokengym.environments.sandbox.base import MEGABYTE, WORKSPACE_MB, Limits, Ran, SetUp
from tokengym.environments.sandbox.channel import Channel, executing, quoted, serving
from tokengym.environments.sandbox.disk import Disk
from tokengym.environments.sandbox.engine import ContainerEngine
from tokengym.environments.sandbox.images import Dockerfile, image_of, made_once
from tokengym.environments.sandbox.installed import place_in_image
from tokengym.environments.sandbox.instance import Instance, volume
from tokengym.environments.sandbox.shell import (
    KILLED,
    ShellSandbox,
    check_set_up,
    existing,
    refusal_of,
    unpacking,
    words_of,
)
from tokengym.environments.sandbox.usage import number_inside
from tokengym.errors import EnvError, UsageError

_COMMIT_SECONDS = 600.0
_expected_mounts: ContextVar[Sequence[Path]] = ContextVar("tokengym_expected_mounts", default=())


@contextlib.contextmanager
def expecting(mounts: Sequence[Path]) -> Iterator[None]:
    """Give these mounts to the containers that start in this block, since none can be added to one that runs."""
    token = _expected_mounts.set(mounts)
    try:
        yield
    finally:
        _expected_mounts.reset(token)


class Container(ShellSandbox):
    """Runs commands in a container, which has no network and none of the host's variables or files unless granted.

    Args:
        image: The name of an image, or a `Dockerfile`. It must have bash, tar and the usual small programs.
        files: What the workspace starts with, beside the image's own files.
        limits: `memory_mb` and `processes` hold for the whole container, and a command cannot change them.
        mounts: Paths of the host's that commands may read. Their `bin` folders come last on the PATH.
        workspace_mb: The limit on all that commands write, anywhere in the container.
        set_up: A script that prepares the workspace before the first command.
        env: Variables for every command, beside the image's.
        user: Who runs the commands. By default it is the image's user.
        workdir: The workspace. By default it is the image's working folder.
        network: Whether commands may use the network.
        cpus: How many cores it may use. Work that is done on them at the same time counts once against `seconds`.
        entrypoint: Start the image's ENTRYPOINT in the background, with a command that sleeps as its arguments.
        at_once: Wait until fewer than this many run, of the containers on this machine that were given a number.
        engine: `docker` or `podman`. By default it is TOKENGYM_CONTAINER_ENGINE, or else the first that is installed.
    """

    def __init__(
        self,
        image: str | Dockerfile,
        files: Mapping[str, str | bytes] | None = None,
        *,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        workspace_mb: int = WORKSPACE_MB,
        set_up: SetUp | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        network: bool = False,
        cpus: float | None = None,
        entrypoint: bool = False,
        at_once: int | None = None,
        engine: str | None = None,
    ) -> None:
        super().__init__(files, limits or Limits(), mounts, workspace_mb, set_up)
        if not isinstance(image, str | Dockerfile):
            raise UsageError(f"An image is a name or Dockerfile(folder), not {image!r:.200}.")
        for name, number in ("cpus", cpus), ("at_once", at_once):
            if number is not None and not number > 0:
                raise UsageError(f"`{name}` must be above 0, not {number!r}.")
        self._image, self._env, self._user, self._workdir = image, dict(env or {}), user or "", workdir or ""
        self._has_network, self._cpus, self._runs_entrypoint, self._at_once = network, cpus, entrypoint, at_once
        self._cores = max(cpus or 1, 1)
        _exporting(self._env)
        self._engine = ContainerEngine(engine)
        self._instance, self._cleanup = Instance(self._engine), contextlib.AsyncExitStack()
        self._idle: dict[str, list[Channel]] = {}
        """For each user, the channels on which `run` may send its next command."""
        self._known_users = {"0", "root"}
        self._killed_for_memory = 0
        self._opening_or_stopping = asyncio.Lock()

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        ports: Sequence[int] = (),
        user: str | None = None,
        workdir: str | None = None,
        keep_processes: bool = False,
    ) -> Ran:
        """Run a line of bash, or a program with its arguments.

        Its process group is killed when it ends, unless `keep_processes` is set. A daemon that it starts runs on.
        `mounts` must be ones that the container started with, unless this is its first command.
        """
        with expecting([*_expected_mounts.get(), *(needed := existing(mounts))]):
            await self.start()
        for mount in needed:
            if not any(mount.is_relative_to(mounted) for mounted in self._mounts):
                raise UsageError(f"{mount} cannot be mounted in a running container. Name it in Container(mounts=).")
        async with self._instance.reaching(ports) if ports else contextlib.nullcontext():
            return await self._run(words_of(command), stdin, limits or self.limits, env, user, workdir, keep_processes)

    async def stop_processes(self) -> None:
        """Kill the processes that run in the container. Its files stay."""
        if self._instance.is_running:
            async with self._opening_or_stopping:
                channels = list(self._channels)
                self._channels.clear()  # so that their commands' ends are known to be our doing
                try:
                    await self._instance.kill_all()
                finally:
                    await self._drop(*channels)

    async def _start(self) -> None:
        storage = await self._engine.storage()
        image = await image_of(self._engine, self._image)
        if image.config.volumes and not self._engine.is_podman:
            raise UsageError(
                f"The image has a VOLUME at {next(iter(image.config.volumes))}, where Docker cannot limit what is "
                "written. Remove that instruction, or use Podman."
            )
        self._user = self._user or image.config.user or "0"
        self._workdir = posixpath.join("/", image.config.working_dir or "", self._workdir)
        image_id = image.id
        if self._set_up:
            inputs = self._files, self._set_up, self._mounts, self._env, self._user, self._workdir
            key = locks.digest(image.id, *inputs)
            image_id = (await made_once(self._engine, key, lambda name: self._set_up_as(image.id, name))).id
        if self._at_once:
            await self._cleanup.enter_async_context(locks.one_of(self._at_once, "container"))
        self._mounts = list(dict.fromkeys([*self._mounts, *_expected_mounts.get()]))
        self._disk = Disk(storage, self._workspace_mb * MEGABYTE, self._instance.size, "remove images that are unused")
        self._cleanup.push_async_callback(self._instance.remove)
        await self._instance.start(image_id, self._flags(), self.limits, self._workdir, self._user)
        if self._files and not self._set_up:
            check_set_up(await self._run(unpacking("."), pack_files(self._files), self._copy_limits()))
        if self._runs_entrypoint and image.config.entrypoint:
            argv = ["bash", "-c", 'set -m; "$@" >/dev/null 2>&1 &', "bash", *image.config.entrypoint]
            check_set_up(await self._run([*argv, "sh", "-c", "sleep infinity"], b"", self.limits))

    def _flags(self) -> list[str]:
        flags = [volume(mount, place_in_image(mount)) for mount in self._mounts]
        if self._mounts:  # or SELinux keeps the container from reading them
            flags.append("--security-opt=label=disable")
        if self._cpus:
            flags.append(f"--cpus={min(self._cpus, os.cpu_count() or 1)}")
        return flags if self._has_network else [*flags, "--network=none"]

    async def _set_up_as(self, image: str, name: str) -> None:
        """Run the set-up in a container of its own, and keep the result as an image."""
        set_up = self._set_up
        assert set_up is not None
        limits = replace(self.limits, seconds=set_up.seconds, file_mb=self._workspace_mb)
        first = Container(
            image,
            self._files,
            limits=limits,
            mounts=self._mounts,
            workspace_mb=self._workspace_mb,
            env=self._env,
            user=self._user,
            workdir=self._workdir,
            network=set_up.network,
            engine=self._engine.name,
        )
        with expecting(()):
            async with first:
                check_set_up(await first.run(set_up.script, user=set_up.user))
                await first.stop_processes()
                await self._engine.call("commit", "--pause=false", first.name, name, seconds=_COMMIT_SECONDS)

    @property
    def name(self) -> str:
        """The name by which the engine knows the container."""
        return self._instance.name

    async def _close(self) -> None:
        try:
            await self._cleanup.aclose()
        finally:
            await self._drop(*self._channels)

    async def _run_as(self, user: str | None, argv: list[str], stdin: bytes, limits: Limits) -> Ran:
        return await self.run(argv, stdin=stdin, limits=limits, user=user)

    async def _run(
        self,
        argv: list[str],
        stdin: bytes,
        limits: Limits,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        keeps_processes: bool = False,
    ) -> Ran:
        if refusal := refusal_of(argv):
            return refusal
        script = self._prelude(limits) + _exporting(env or {})
        if workdir:
            script += f"cd -- {quoted(workdir)} || exit 126; "
        idle = self._idle.setdefault(user := user or self._user, [])
        while True:
            channel = idle.pop() if (is_old := bool(idle)) else await self._open(user)
            if isinstance(channel, Ran):
                return channel
            if is_old and channel not in self._channels:
                continue
            ran, has_begun = await self._execute(channel, script + executing(argv), stdin, limits, keeps_processes)
            if stdin and (ran.status or len(stdin) > MEGABYTE):  # skipping unread input could take long
                await self._drop(channel)
            elif not keeps_processes:
                idle.append(channel)
            if has_begun or ran.stopped or not is_old:
                return ran

    def _prelude(self, limits: Limits) -> str:
        # Out of memory, the kernel then kills a command's process sooner than one of ours.
        script = f"{{ echo 1000 > /proc/self/oom_score_adj; ulimit -c 0 -f {limits.file_mb * 1024}; }} 2>/dev/null; "
        workdir = quoted(self._workdir)
        script += f"cd {workdir} 2>/dev/null || {{ mkdir -p {workdir} && cd {workdir}; }}; {_exporting(self._env)}"
        for mount in self._mounts:
            place = place_in_image(mount)
            script += f"PATH+=:{quoted(str(place / 'bin' if mount.is_dir() else place.parent))}; "
        return script

    async def _open_shell(self) -> Channel | Ran:
        return await self._open(self._user)

    async def _open(self, user: str, may_make_room: bool = True) -> Channel | Ran:
        token = secrets.token_hex(8)
        launch = self._engine.launch("exec", "-i", f"--user={user}", self.name, *serving(token))
        async with self._opening_or_stopping:
            try:
                self._channels.add(channel := Channel(launch, token, self.limits.output_bytes))
            except OSError as error:
                raise EnvError(f"{self._engine.name} cannot be run: {error}") from None
            await channel.opened()
        if channel.ready.done():
            self._known_users.add(user)
            return channel
        said = f"{channel.complaint} {channel.unfinished_output().decode(errors='replace')}".strip()
        await self._drop(channel)
        if self._is_closed:
            return Ran(KILLED, b"")
        status = await self._engine.ask(["container", "inspect", self.name], ".State.Status")
        worked_before = status == "running" and user in self._known_users
        if worked_before and may_make_room and await self._instance.has_processes():  # they may have used up a limit
            await self.stop_processes()
            return await self._open(user, may_make_room=False)
        if worked_before and channel.exited.result() in (126, 127):
            return Ran(127, f"No shell can be started any more: {said}\n".encode())
        raise EnvError(f"No command can be started in the container: {said}")

    async def _kill(self, group: int, processes: list[Path]) -> None:
        await self._instance.kill([-group, *filter(None, map(number_inside, processes))])

    async def _confirmed(self, ran: Ran, channel: Channel) -> Ran:
        before, self._killed_for_memory = self._killed_for_memory, await self._instance.kill()
        # The engine's client passes on the signal that ended our bash, which a command may have sent.
        was_signalled = channel.exited.done() and 128 < channel.exited.result() < 160
        if channel.is_over and channel in self._channels and not was_signalled:
            raise EnvError(f"{self._engine.name} lost its connection to the container: {channel.complaint}")
        if ran.status and self._killed_for_memory > before:
            return replace(ran, stopped=ran.stopped or "memory")
        return ran


def _exporting(env: Mapping[str, str]) -> str:
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
            raise UsageError(f"The variable {name[:100]!r} has a name that bash does not allow, or holds a NUL.")
    return "".join(f"export {name}={quoted(value)}; " for name, value in env.items())
