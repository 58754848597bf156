"""A folder of Harbor's tasks as an environment. The reward is the one that a task's own tests write."""

import asyncio
import base64
import functools
import os
import random
import shlex
import time
import warnings
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec.structs import asdict, replace

from tokengym.environments.code.grading import COPYING, Forfeit, closing
from tokengym.environments.code.tools import SandboxTools
from tokengym.environments.core.deadline import deadlines_paused
from tokengym.environments.core.environment import progress_of
from tokengym.environments.core.messages import Message, Reply, ToolCall
from tokengym.environments.harbor.task import (
    HarborOptions,
    HarborTask,
    Healthcheck,
    Machine,
    allowed_variables,
    filled,
    find_tasks,
    read_task,
)
from tokengym.environments.harbor.verifier import ROOT, Verdict, copy_artifacts, verify
from tokengym.environments.integrations.schemes import read_options, read_variable, unknown_id
from tokengym.environments.sandbox import Container, Dockerfile, Limits
from tokengym.environments.sandbox.engine import ContainerEngine
from tokengym.environments.sandbox.images import image_of
from tokengym.errors import EnvError, UsageError

_PREPARE = "mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/* && type chown tar xargs sha256sum >/dev/null"
_REFUSALS_SHOWN = 20


class TaskName(msgspec.Struct):
    name: str
    """The path of the task's folder, below the one that was named."""


class Harbor(SandboxTools):
    """Do a task in a container, with a shell and two edit tools."""

    task: TaskName
    settings: ClassVar[HarborOptions]
    folders: ClassVar[dict[str, Path]]
    read: ClassVar[Callable[[str], HarborTask]]
    playable: ClassVar[Callable[[], list[str]]]

    def __init__(self) -> None:
        self._task = type(self).read(self.task.name)
        self._rewards = {"reward": 0.0}
        self.workspace_mb = self._task.machine.storage_mb

    @classmethod
    async def set_up_run(cls, options: Any) -> AsyncIterator[None]:
        """Refuse the whole run on a machine that cannot run containers, before any model is asked."""
        try:
            await ContainerEngine(None).storage()
        except EnvError as error:
            raise UsageError(f"Harbor's tasks need Docker or Podman. {error}") from None
        yield None

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> list[TaskName]:
        if split != "train":
            raise UsageError(
                "Harbor's tasks have no splits. Keep the others in another folder, or list them in a file."
            )
        names = cls.playable()
        return [TaskName(name) for name in rng.sample(names, len(names))]

    @classmethod
    def check_task(cls, task: TaskName, options: Any) -> None:
        if task.name not in cls.folders:
            raise unknown_id("task", task.name, cls.folders)
        try:
            cls.read(task.name)
        except ValueError as error:
            raise ValueError(f"{task.name!r} cannot be played, since {error}.") from None

    async def prompt(self) -> str:
        task = self._task
        self.sandbox = self._container = self._new_container(task.machine, task.agent.user, self.settings.containers)
        await _start(self._container, task.machine)
        if task.verifier.user and not task.verifier_machine:  # if there is no such user, that is not the model's fault
            await self._container.run("true", user=task.verifier.user)
        return task.instruction

    async def reward(self, transcript: list[Message]) -> float:
        try:
            with deadlines_paused():  # the tests have their own limit, and reaching that is no error
                self._rewards, output = await self._verify()
        except Forfeit as why:
            output = str(why)
        except EnvError as error:
            raise EnvError(self._without_variables(str(error))) from None
        if self._rewards["reward"] < 1:
            self.add_note("tests", self._without_variables(output))
        return self._rewards["reward"]

    def metrics(self) -> dict[str, float]:
        others = {name: value for name, value in self._rewards.items() if name != "reward"}
        return {"won": self._rewards["reward"] >= 1} | others

    def solve(self, rng: random.Random) -> Reply:
        """Write the task's solution folder with the model's own tools, and run solve.sh."""
        solution = self._task.folder / "solution"
        if not (solution / "solve.sh").is_file():
            raise UsageError("This task has no solution/solve.sh for the solver to run.")
        if progress_of(self).turns:
            return Reply("That is done.")
        try:
            env = {"DEBIAN_FRONTEND": "noninteractive"} | filled(self._task.solution_env, HarborOptions())
        except ValueError:
            raise UsageError("This task's solution needs a host variable, which its record would hold.") from None
        writes, lines = [], []
        for path in sorted(filter(Path.is_file, solution.rglob("*"))):
            place, content = f"/solution/{path.relative_to(solution)}", path.read_bytes()
            try:
                writes.append(ToolCall("write_file", {"path": place, "content": content.decode()}))
            except UnicodeDecodeError:
                encoded = base64.b64encode(content).decode()
                writes.append(ToolCall("write_file", {"path": f"{place}.base64", "content": encoded}))
                lines.append("base64 -d {0}.base64 > {0} && rm {0}.base64".format(shlex.quote(place)))
            if path.stat().st_mode & 0o100 or path.name == "solve.sh":
                lines.append(shlex.join(["chmod", "+x", place]))
        lines.append(shlex.join(["env", *map("=".join, env.items()), "bash", "-c", "/solution/solve.sh"]))
        return Reply(calls=[*writes, ToolCall("shell", {"command": "\n".join(lines)})])

    async def _verify(self) -> Verdict:
        task = self._task
        machine = task.verifier_machine or task.machine
        user = task.verifier.user or (await image_of(ContainerEngine(None), self._image(machine))).config.user or ROOT
        if not task.verifier_machine:
            return await verify(task, self._container, user)
        async with closing(separate := self._new_container(machine)):
            await _start(separate, machine)
            await copy_artifacts(task.artifacts, self._container, separate)
            return await verify(task, separate, user)

    def _image(self, machine: Machine) -> str | Dockerfile:
        if isinstance(machine.image, str):
            return machine.image
        return Dockerfile(machine.image, network=bool(self.settings.network), seconds=machine.build_seconds)

    def _new_container(self, machine: Machine, user: str | None = None, at_once: int | None = None) -> Container:
        return Container(
            self._image(machine),
            limits=Limits(
                seconds=self._task.agent.seconds,
                memory_mb=machine.memory_mb,
                processes=4096,
                file_mb=machine.storage_mb,
            ),
            workspace_mb=machine.storage_mb,
            env=machine.env,
            user=user,
            workdir=machine.workdir,
            network=machine.network,
            cpus=machine.cpus,
            entrypoint=True,
            at_once=at_once,
        )

    def _without_variables(self, text: str) -> str:
        for name in allowed_variables(self.settings):
            text = text.replace(os.environ[name], f"${name}")
        return text


async def _start(box: Container, machine: Machine) -> None:
    """Start a container, and give it the folders that Harbor's has."""
    await box.start()
    if (ran := await box.run(_PREPARE, user=ROOT, limits=COPYING)).status:
        raise EnvError(f"The task's image cannot be used: {ran.text.strip()[-300:]}")
    if (await box.run("test -w /", limits=COPYING)).status:  # or the solver could not write its files
        await box.run("mkdir -p -m 777 /solution", user=ROOT, limits=COPYING)
    if machine.upload:
        await box.copy_in(machine.upload, ".", user=ROOT)
    if machine.healthcheck:
        with deadlines_paused():
            await _wait_until_healthy(box, machine.healthcheck)


async def _wait_until_healthy(box: Container, check: Healthcheck) -> None:
    limits, failures = replace(box.limits, seconds=check.timeout_sec), 0
    end_of_grace = time.monotonic() + check.start_period_sec
    while (ran := await box.run(check.command, limits=limits, keep_processes=True)).status:
        is_starting = time.monotonic() < end_of_grace
        failures += not is_starting
        if failures >= max(check.retries, 1):
            raise EnvError(f"The task's healthcheck failed with status {ran.status}: {ran.text.strip()[-300:]}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def adapt(target: str, options: dict[str, Any]) -> type[Harbor]:
    """Make the environment for the task at `target`, or for those below it."""
    try:
        settings = msgspec.convert(read_options(options, asdict(HarborOptions())), HarborOptions, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid harbor options: {error}") from None
    for name in allowed_variables(settings):
        read_variable(name, "variables")
    if not (folder := Path(target).expanduser().resolve()).is_dir():
        raise UsageError(f"{target} is not a folder.")
    if not (folders := find_tasks(folder)):
        advice = "Convert Terminal-Bench 1's tasks, which have a task.yaml, with `harbor task migrate`."
        raise UsageError(f"There is no task.toml in {target} or below it. {advice}")

    @functools.cache
    def read(name: str) -> HarborTask:
        return read_task(folders[name], settings)

    @functools.cache
    def playable() -> list[str]:
        refused = {}
        for name in folders:
            try:
                read(name)
            except ValueError as error:
                refused[name] = f"\n- {name!r}: {str(error).rstrip('.')}."
        listed = "".join(list(refused.values())[:_REFUSALS_SHOWN]) + "\n- ..." * (len(refused) > _REFUSALS_SHOWN)
        summary = f"{len(refused):,} of the {len(folders):,} tasks in {target} cannot be played"
        if len(refused) == len(folders):
            raise UsageError(f"{summary}:{listed}")
        if refused and not settings.skip_refused:
            raise UsageError(f"{summary}. The option `skip_refused=true` plays the others.{listed}")
        if refused:
            warnings.warn(f"{summary}, and are left out:{listed}", stacklevel=2)
        return [name for name in folders if name not in refused]

    return type("Adapted", (Harbor,), {"settings": settings, "folders": folders, "read": read, "playable": playable})
