"""Calls the command line of Docker or Podman."""

import asyncio
import math
import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tokengym.environments.sandbox import watchdog
from tokengym.environments.sandbox.base import MEGABYTE, Limits, Ran
from tokengym.environments.sandbox.channel import Launch
from tokengym.environments.sandbox.process import Process
from tokengym.errors import EnvError, SetupError, UsageError

_NAMES = "docker", "podman"
_PROXIES = [form(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all", "no") for form in (str.lower, str.upper)]
_ANSWER = b"answer="
"""Marks the line that was asked for, since warnings come in the same output."""

_storage: dict[tuple[str, ...], Path] = {}


class ContainerEngine:
    """Raises EnvError if the engine is not installed."""

    def __init__(self, name: str | None) -> None:
        name = name or os.environ.get("TOKENGYM_CONTAINER_ENGINE") or None
        if name not in (None, *_NAMES):
            raise UsageError(f"The container engine is `docker` or `podman`, not {name!r}.")
        names = [name] if name else _NAMES
        if not (program := next(filter(None, map(shutil.which, names)), None)):
            raise EnvError(f"A container cannot run, since {' or '.join(names)} is not on the PATH.")
        self.name, self._program = os.path.basename(program), os.path.abspath(program)
        with open(program, "rb") as file:  # the package podman-docker installs a script called docker
            self.is_podman = self.name == "podman" or ((head := file.read(1000))[:2] == b"#!" and b"podman" in head)
        self._env = dict(os.environ)
        settings = [f"{key}={value}" for key, value in self._env.items() if key.startswith(("CONTAINER", "DOCKER"))]
        self.words = ("/usr/bin/env", *sorted(settings), self._program)
        """Words that call this same engine from any process."""

    def launch(self, *words: str) -> Launch:
        is_run = words[0] == "run" and not self.is_podman
        env = {key: value for key, value in self._env.items() if not (is_run and key in _PROXIES)}
        # When a container runs out of memory, Podman writes a file named `oom` into its current folder, if it can.
        return Launch([self._program, *words], env, Path("/proc") if self.is_podman else None)

    def without_proxies(self, flag: str) -> list[str]:
        """Return the flags that stop the engine from handing on the host's proxy settings, which may hold passwords."""
        if self.is_podman:
            return ["--http-proxy=false"]
        return [f"{flag}={name}{'' if flag == '--env' else '='}" for name in _PROXIES]

    async def call(self, *words: str, stdin: bytes = b"", seconds: float = 120) -> Ran:
        """Run one of the engine's commands. Raise EnvError if it fails."""
        return self._checked(await self._process(words, stdin, seconds).wait(), words[0], seconds)

    async def build(self, *words: str, seconds: float) -> None:
        """Build an image. However this call or this process ends, no step of the build runs on."""
        process = self._process(["build", *words], b"", math.inf)
        entry, wind_down = {"build": process.pid}, None
        if self.is_podman:  # Docker's daemon ends a build whose client has gone
            watchdog.watch(entry)
            wind_down = partial(asyncio.to_thread, watchdog.fail_build, process.pid)
        try:
            async with asyncio.timeout(seconds):
                ran = await process.wait(wind_down=wind_down)
        except TimeoutError:
            ran = Ran(1, process.output.kept(), "time")
        finally:
            watchdog.forget(entry)
        self._checked(ran, "build", seconds)

    def _process(self, words: Sequence[str], stdin: bytes, seconds: float) -> Process:
        argv, env, *_ = self.launch(*words)
        try:
            return Process(argv, Limits(seconds=seconds, output_bytes=MEGABYTE), stdin=stdin, env=env)
        except OSError as error:
            raise EnvError(f"{self.name} cannot be run: {error}") from None

    def _checked(self, ran: Ran, command: str, seconds: float) -> Ran:
        if ran.status:
            ending = f"did not end in {seconds:g} s" if ran.stopped == "time" else "failed"
            raise EnvError(f"`{self.name} {command}` {ending}: {ran.text.strip()[-2000:]}")
        return ran

    async def ask(self, words: Sequence[str], field: str) -> Any:
        """Return a field of what a command such as `inspect` reports."""
        ran = await self.call(*words, f"--format={_ANSWER.decode()}{{{{json {field}}}}}")
        try:
            return msgspec.json.decode(ran.output.partition(_ANSWER)[2].partition(b"\n")[0])
        except msgspec.DecodeError:
            raise EnvError(f"`{self.name} {words[0]}` gave no answer: {ran.text.strip()[-500:]}") from None

    async def storage(self) -> Path:
        """Return the folder in which containers' files lie. Raise EnvError if the engine is down."""
        if self.words not in _storage:
            folder, said = "", ""
            try:
                folder = await self.ask(["info"], ".Store.GraphRoot" if self.is_podman else ".DockerRootDir")
            except EnvError as error:
                said = re.sub(rf"{_ANSWER.decode()}.*\n?", "", f"\n{error}")
            if not folder:
                other = "" if self.is_podman else " To use Podman instead, set TOKENGYM_CONTAINER_ENGINE=podman."
                raise EnvError(
                    f"{self.name} is installed, but does not answer. Start it, or check your permissions.{other}{said}"
                )
            if not os.path.isdir(folder):
                raise SetupError(
                    f"{self.name} keeps its files in {folder}, which is not on this machine, so a container's disk "
                    "cannot be limited. Run on the Linux machine that runs the engine."
                )
            _storage[self.words] = Path(folder)
        return _storage[self.words]
