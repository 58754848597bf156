"""Coding as an environment. It pays 1 where a fresh copy of the repository passes every hidden test."""

import hashlib
import random
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from tokengym.environments.code.generator import make_task
from tokengym.environments.code.grading import Forfeit, Score, closing
from tokengym.environments.code.hidden_tests import run_hidden_tests
from tokengym.environments.code.suites import USE_VENV, SuiteGrader
from tokengym.environments.code.task import CodeTask, read_problem
from tokengym.environments.code.tools import SandboxTools
from tokengym.environments.core.deadline import deadlines_paused
from tokengym.environments.core.messages import Message, Reply, ToolCall
from tokengym.environments.sandbox import Bubblewrap, Container, Limits, Sandbox, SetUp, ShellSandbox, Unconfined
from tokengym.environments.sandbox.base import WORKSPACE_MB
from tokengym.environments.sandbox.disk import DiskFull
from tokengym.environments.sandbox.shell import checked_workspace_mb
from tokengym.errors import EnvError, UsageError

_MOST_STOPPED_TESTS = 8
"""Under `reward=partial`, code that takes more tests than this to a limit earns nothing."""
_SWE_BENCH_PATH = (
    "/opt/miniconda3/envs/testbed/bin:/opt/miniconda3/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/bin"
)
"""SWE-bench's images choose their Python in .bashrc, which only an interactive shell reads."""


class CodeOptions(Struct):
    """The `env_options` of `code`. A server's client may set only `level` and `reward`."""

    server_only: ClassVar[tuple[str, ...]] = (
        "seconds",
        "memory_mb",
        "workspace_mb",
        "unconfined",
        "network",
        "image_seconds",
        "image_memory_mb",
        "containers",
    )
    """The options that only a server's owner may set. This is not itself an option."""

    level: Literal["easy", "medium", "hard", "mixed"] = "mixed"
    """How hard generated tasks are. `easy` is to fix one line, `medium` to write a function from its docstring, and
    `hard` to fix two helpers in another module."""
    reward: Literal["exact", "partial"] = "exact"
    """`partial` pays the share of the tests that pass. Each test function of a script is one test."""
    seconds: float = 30.0
    """The time limit of each command, and of each hidden test. Waiting for a free core does not count."""
    memory_mb: int = 1024
    """The memory limit of each command, in megabytes."""
    mounts: list[Path] = []
    """Folders that commands may read. Python is the system's, unless one has a `bin/python3`. A virtual environment
    needs its base Python too."""
    unconfined: bool = False
    """Run the model's commands with no sandbox. Without it, a machine that cannot run bubblewrap refuses the run."""
    workspace_mb: int = WORKSPACE_MB
    """The most megabytes that an episode's files may hold, those in its home folder and /tmp included."""
    network: bool = False
    """Let each row's `setup` use the network. The model and the tests never have it."""
    image_seconds: float = 600.0
    """Takes the place of `seconds` for a row with an `image`."""
    image_memory_mb: int = 4096
    """Takes the place of `memory_mb` for a row with an `image`."""
    containers: int | None = None
    """How many episodes may have a container at once on this machine. The others wait. Grading takes a second one."""

    def __post_init__(self) -> None:
        Limits(seconds=self.seconds, memory_mb=self.memory_mb)
        Limits(seconds=self.image_seconds, memory_mb=self.image_memory_mb)
        checked_workspace_mb(self.workspace_mb)
        if self.containers is not None and self.containers < 1:
            raise UsageError(f"`containers` must be at least 1, not {self.containers}.")


class Code(SandboxTools):
    """Change a repository with a shell and two edit tools, until its hidden tests pass."""

    task: CodeTask
    options: CodeOptions

    def __init__(self) -> None:
        self._problem, self._passed_share = read_problem(self.task), 0.0
        self.workspace_mb = self.options.workspace_mb
        self._limits = Limits(seconds=self.options.seconds, memory_mb=self.options.memory_mb)
        if self._problem.suite and self._problem.suite.image:
            self._limits = Limits(
                seconds=self.options.image_seconds, memory_mb=self.options.image_memory_mb, processes=1024
            )

    @classmethod
    def open_sandbox(cls, files: Mapping[str, str], options: CodeOptions, set_up: SetUp | None = None) -> Sandbox:
        """Override this to use a sandbox of your own, for rows with no `image`. Only a row's `setup` gives `set_up`."""
        limits = Limits(seconds=options.seconds, memory_mb=options.memory_mb)
        kind = Unconfined if options.unconfined else Bubblewrap
        return kind(files, limits=limits, mounts=options.mounts, workspace_mb=options.workspace_mb, set_up=set_up)

    @classmethod
    async def set_up_run(cls, options: CodeOptions) -> AsyncIterator[None]:
        """Refuse the whole run on a machine that cannot run the sandbox, before any model is asked."""
        try:
            async with closing(cls.open_sandbox({}, options)) as sandbox:
                ran = await sandbox.run(
                    ["python3", "-I", "-c", "import ctypes, sys; assert sys.version_info >= (3, 9)"]
                )
        except DiskFull as error:
            raise UsageError(str(error)) from None
        except EnvError as error:
            raise UsageError(
                f"{error} The option `unconfined=true` runs the model's commands with no sandbox."
            ) from None
        if ran.status:
            raise UsageError(
                "The sandbox has no python3 of 3.9 or later. Install the system's, or name the folder of one in the "
                f"option `mounts`. It said: {ran.text.strip()[-300:]}"
            )
        yield None

    @classmethod
    def tasks(cls, options: CodeOptions, split: str, rng: random.Random) -> Iterator[CodeTask]:
        while True:
            level = rng.choice(["easy", "medium", "hard"]) if options.level == "mixed" else options.level
            yield make_task(level, split, rng)

    @classmethod
    def check_task(cls, task: CodeTask, options: CodeOptions) -> None:
        read_problem(task)

    async def prompt(self) -> str:
        self.sandbox = self._new_workspace(at_once=self.options.containers)
        if self._problem.suite and isinstance(self.sandbox, ShellSandbox):
            await self.sandbox.start()
            await self.sandbox.shell(USE_VENV)
        return self._problem.prompt

    async def reward(self, transcript: list[Message]) -> float:
        is_partial = self.options.reward == "partial"
        if isinstance(self._box, ShellSandbox):
            await self._box.stop_processes()  # or one could change the files while they are copied
        try:
            with deadlines_paused():  # each test has its own limit, and reaching that is no error
                self._passed_share, failure = await self._score(_MOST_STOPPED_TESTS if is_partial else 0)
        except Forfeit as why:
            self._passed_share, failure = 0.0, str(why)
        if failure:
            self.add_note("tests", failure)
        return self._passed_share if is_partial else float(self._passed_share == 1)

    def metrics(self) -> dict[str, float]:
        return {"won": self._passed_share == 1, "passed_share": self._passed_share}

    def solve(self, rng: random.Random) -> Reply:
        """Read the code as a model must, and then write the task's own solution."""
        problem = self._problem
        if not problem.has_solution:
            raise UsageError(
                "This task has no `solution`, `patch`, `canonical_solution` or `code` for the solver to write."
            )
        look = "ls" if problem.suite else "find . -name '*.py' | sort | xargs tail -v -n +1"
        writes = [ToolCall("write_file", {"path": path, "content": text}) for path, text in problem.solution.items()]
        if problem.suite and problem.suite.patch:
            writes[:0] = [
                ToolCall("write_file", {"path": "solution.diff", "content": problem.suite.patch}),
                ToolCall("shell", {"command": "git apply solution.diff && rm solution.diff"}),
            ]
        replies = [Reply(calls=[ToolCall("shell", {"command": look})]), Reply(calls=writes), Reply("That is done.")]
        return replies[min(self._tokengym_progress.turns, 2)]

    async def _score(self, most_stopped: int) -> Score:
        problem = self._problem
        if not problem.suite:
            return await run_hidden_tests(
                problem, self._box, lambda: self.open_sandbox({}, self.options), self._limits, most_stopped
            )
        key = hashlib.sha256(repr((type(self), problem, replace(self.options, reward="exact"))).encode()).hexdigest()
        grader = SuiteGrader(problem, problem.suite, self._new_workspace, self._limits, key)
        return await grader.score(self._box, most_stopped)

    def _new_workspace(self, at_once: int | None = None) -> Sandbox:
        """Open a sandbox that holds the repository as the model first finds it."""
        files, suite, options = self._problem.files, self._problem.suite, self.options
        set_up = SetUp(suite.setup, network=options.network) if suite and suite.setup else None
        if not (suite and suite.image):
            return self.open_sandbox(files, options, set_up) if set_up else self.open_sandbox(files, options)
        return Container(
            suite.image,
            files,
            limits=self._limits,
            mounts=options.mounts,
            workspace_mb=options.workspace_mb,
            set_up=set_up,
            env={"PATH": _SWE_BENCH_PATH} if "sweb.eval." in suite.image else None,
            workdir=suite.workdir,
            at_once=at_once,
        )
