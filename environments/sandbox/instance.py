"""One running container, as its engine and its first process present it.

The first process is a bash that reads from a pipe of ours. It kills processes when asked, which it can do whatever the
model has deleted or used up, and nothing inside the container can kill it. When the pipe closes, even because this
process was killed, it exits, and the engine removes the container.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokengym.environments.sandbox import locks, relay, watchdog
from tokengym.environments.sandbox.archives import pack_files
from tokengym.environments.sandbox.base import MEGABYTE, Limits
from tokengym.environments.sandbox.channel import Pipes
from tokengym.environments.sandbox.engine import ContainerEngine
from tokengym.environments.sandbox.images import forget_images, made_once
from tokengym.environments.sandbox.usage import find_process, neighbours_of
from tokengym.errors import EnvError, SetupError, UsageError

_ANSWER_SECONDS, _EXIT_SECONDS = 120, 20.0
_KILL_ATTEMPTS = 100
_SYSTEM = "/usr", "/lib", "/lib64", "/etc/ld.so.cache"

# It takes the container's name, the workspace, its owner, and whether to write /etc/hosts. Each line that it reads is a
# name for the answer, and the processes to kill. No line is run as code, since root in the container could write lines
# too. Each cgroup file is looked for where version 2 has it, and then where version 1 does.
_FIRST_PROCESS = r"""
exec 3>&2 >/dev/null 2>&1; trap '' HUP INT QUIT TERM PIPE; set -f
[[ -d $2 ]] || { mkdir -p -- "$2" && chown -- "$3" "$2"; }
[[ $4 ]] && printf '127.0.0.1 localhost sandbox\n::1 localhost\n' > /etc/hosts
cd /sys/fs/cgroup
read -r memory < memory.max || read -r memory < memory/memory.limit_in_bytes
read -r processes < pids.max || read -r processes < pids/pids.max
[[ -e memory.events ]] && events=memory.events || events=memory/memory.oom_control
printf '\0ready %s %s\0' "${memory:-max}" "${processes:-max}" >&3
while read -r name targets; do
    [[ $name == exit ]] && break
    [[ $targets ]] && kill -9 -- $targets
    kills=0
    while read -r event count; do [[ $event == oom_kill ]] && kills=$count; done < $events
    printf '\0%s %s\0' "$name" "$kills" >&3
done
exit 0
"""


class Instance:
    def __init__(self, engine: ContainerEngine) -> None:
        self.name, self._engine = f"tokengym-{secrets.token_hex(8)}", engine
        self._removal = ["rm", "--force", *(["--time=0"] if engine.is_podman else []), self.name]
        self._first: Pipes | None = None

    @property
    def is_running(self) -> bool:
        """Say whether it has been started and not yet removed by us."""
        return self._first is not None

    async def start(self, image: str, flags: list[str], limits: Limits, workdir: str, owner: str) -> None:
        """Start the container, and make sure that the kernel has taken its limits."""
        engine = self._engine
        flags = [*flags, f"--name={self.name}", "--label=tokengym", "--hostname=sandbox", "--user=0", "--workdir=/"]
        flags += [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"]
        flags += [f"--pids-limit={limits.processes}", "--no-healthcheck", *engine.without_proxies("--env")]
        if engine.is_podman:  # it would copy the host's /etc/hosts, and keep volumes where no limit counts them
            flags += ["--no-hosts", "--image-volume=ignore", "--systemd=false"]
        arguments = self.name, workdir, owner, "hosts" if engine.is_podman else ""
        script = "--norc", "-c", _FIRST_PROCESS, "bash", *arguments
        launch = engine.launch("run", "-i", "--rm", "--log-driver=none", *flags, "--entrypoint=bash", image, *script)
        async with locks.one_of(2 * (os.cpu_count() or 1), "starting"):
            watchdog.watch([*engine.words, *self._removal])
            try:
                # Nothing kills the engine's client, which could leave a container half made. It ends with its input.
                first = self._first = Pipes(launch, is_watched=False)
            except OSError as error:
                raise EnvError(f"{engine.name} cannot be run: {error}") from None
            await first.opened()
        if not first.ready.done():
            forget_images()
            raise EnvError(
                f"The container did not start. Its image must have bash. {engine.name} said: {first.complaint}"
            )
        wanted = {"memory": limits.memory_mb * MEGABYTE, "processes": limits.processes}
        for (limit, most), found in zip(wanted.items(), first.ready.result().split(), strict=True):
            if not (found.isdigit() and int(found) <= most):
                raise SetupError(
                    f"{engine.name} does not enforce a container's limit on {limit} here. Without root, it needs "
                    "cgroups version 2, with the memory and pids controllers delegated to your user."
                )

    async def kill(self, targets: Iterable[int] = ()) -> int:
        """Kill processes, by their numbers inside, and raise EnvError if the container is gone.

        Returns how many processes the kernel has killed so far for want of memory.
        """
        if not (first := self._first):
            return 0
        answer = first.report(name := secrets.token_hex(8))
        first.send(f"{name} {' '.join(map(str, targets))}\n".encode())
        ends: list[asyncio.Future[Any]] = [answer, first.ended]
        for _ in range(_ANSWER_SECONDS):  # in steps, since one timer could run out while the event loop is held up
            if (await asyncio.wait(ends, timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:
                break
        if not answer.done():
            raise EnvError(f"The container was stopped from outside, or {self._engine.name} is down.")
        return int(answer.result())

    async def kill_all(self) -> None:
        """Kill all but the first process, and see from outside that they are gone."""
        for _ in range(_KILL_ATTEMPTS):
            await self.kill([-1])
            if not await self.has_processes():
                return
            await asyncio.sleep(0.05)
        raise EnvError("The container's processes could not all be stopped.")

    async def has_processes(self) -> bool:
        """Say whether any process but the first runs."""
        first = await asyncio.to_thread(find_process, self.name, 1)
        with contextlib.suppress(OSError):
            return bool(first and await asyncio.to_thread(neighbours_of, first))
        return False

    async def size(self) -> int:
        """Return the bytes that the container has written."""
        return int(await self._engine.ask(["container", "inspect", "--size", self.name], ".SizeRw") or 0)

    @contextlib.asynccontextmanager
    async def reaching(self, ports: Sequence[int]) -> AsyncIterator[None]:
        """Let the container reach these ports of the host's loopback.

        The image may have no Python to make the listeners. So a second container, which shares only the first one's
        network and holds nothing of the image's, runs this machine's Python for a moment.
        """
        engine = self._engine
        empty = await made_once(engine, "empty", lambda name: engine.call("import", "-", name, stdin=pack_files({})))
        python = os.path.realpath(sys.executable)
        needed = {path for path in (*_SYSTEM, os.path.realpath(sys.base_prefix), python) if os.path.exists(path)}
        flags = [f"--network=container:{self.name}", *(volume(Path(path), Path(path)) for path in sorted(needed))]
        watchdog.watch(folder := os.path.join(tempfile.gettempdir(), f"tokengym-door-{secrets.token_hex(8)}"))
        try:
            os.mkdir(folder, 0o700)
            async with relay.reaching(ports, door := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)):
                with contextlib.ExitStack() as stack:  # the folder's own path may be too long for a socket's address
                    stack.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
                    door.bind(f"/proc/self/fd/{descriptor}/door")
                flags += [volume(Path(folder), Path("/door")), "--security-opt=label=disable", "--log-driver=none"]
                launch = engine.launch(
                    "run", "--rm", "--label=tokengym", *flags, empty.id, *relay.opening(python, "/door/door", ports)
                )
                await self._to_its_end(Pipes(launch, is_watched=False))
                yield
        finally:
            await asyncio.to_thread(watchdog.delete, folder)
            watchdog.forget(folder)

    async def _to_its_end(self, client: Pipes) -> None:
        """Wait for the second container, even if cancelled: Podman does not remove the first while it exists."""
        try:
            await asyncio.wait([client.ended], timeout=_ANSWER_SECONDS)
        finally:
            await asyncio.wait([client.exited], timeout=_EXIT_SECONDS)
            client.close()
        if not client.exited.done() or client.exited.result():
            raise EnvError(f"The container cannot be given a route to the host's ports: {client.complaint}")

    async def remove(self) -> None:
        if not (first := self._first):
            return
        self._first = None
        first.send(b"exit\n")
        try:
            await asyncio.wait([first.exited], timeout=_EXIT_SECONDS)
        finally:
            first.close()
        if not first.exited.done() or first.exited.result():
            first.kill()
            try:
                await self._engine.call(*self._removal)
            except EnvError:
                return  # the watchdog tries again when this process ends
        watchdog.forget([*self._engine.words, *self._removal])


def volume(source: Path, place: Path) -> str:
    """Return the flag that mounts a path of the host's, read-only."""
    if ":" in str(source):
        raise UsageError(f"{source} cannot be mounted in a container, since its path holds a colon.")
    return f"--volume={source}:{place}:ro"
