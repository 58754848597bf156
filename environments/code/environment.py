"""Coding as an environment. It pays 1 where a fresh copy of the repository passes every hidden test."""

import contextlib
import random
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from tokengym.environments.code.generator import make_task
from tokengym.environments.code.hidden_tests import closing, run_hidden_tests
from tokengym.environments.code.task import CodeTask, read_problem
from tokengym.environments.core.messages import Message, Reply, ToolCall
from tokengym.environments.core.tool_environment import ToolEnvironment
from tokengym.environments.core.tools import ToolError, tool
from tokengym.environments.sandbox import Bubblewrap, Limits, Sandbox, Unconfined
from tokengym.environments.sandbox.base import WORKSPACE_MB
from tokengym.environments.sandbox.disk import DiskFull
from tokengym.environments.sandbox.local import checked_workspace_mb
from tokengym.errors import EnvError, UsageError

_MOST_STOPPED_TESTS = 8
"""Under `reward=partial`, code that takes more tests than this to a limit earns nothing."""


class CodeOptions(Struct):
    server_only: ClassVar[tuple[str, ...]] = "seconds", "memory_mb", "workspace_mb", "unconfined"

    level: Literal["easy", "medium", "hard", "mixed"] = "mixed"
    """Of generated tasks. `easy` is to fix one line, `medium` to write a function from its docstring, and `hard` to fix
    two helpers in another module. A server's client may set only this and `reward`."""
    reward: Literal["exact", "partial"] = "exact"
    """`partial` pays the share of the tests that pass. Each test function of a script is one test."""
    seconds: float = 30.0
    """For each command, and for each hidden test. Waiting for a free core does not count."""
    memory_mb: int = 1024
    mounts: list[Path] = []
    """Folders that commands may read. Python is the system's, unless one has a `bin/python3`. A virtual environment
    needs its base Python too."""
    unconfined: bool = False
    """Run the model's commands with no sandbox. Without it, a machine that cannot run bubblewrap refuses the run."""
    workspace_mb: int = WORKSPACE_MB
    """The most that an episode's files may hold, those in its home folder and /tmp included."""

    def __post_init__(self) -> None:
        Limits(seconds=self.seconds, memory_mb=self.memory_mb)
        checked_workspace_mb(self.workspace_mb)


class Code(ToolEnvironment):
    """Change a repository with a shell and two edit tools, until its hidden tests pass."""

    task: CodeTask
    options: CodeOptions
    deterministic = False  # a command can print the time
    blocking = False

    sandbox: Sandbox | None = None
    """Where the tools run, and `sdk.Command` too."""

    def __init__(self) -> None:
        self._problem, self._passed_share = read_problem(self.task), 0.0

    @classmethod
    def open_sandbox(cls, files: Mapping[str, str], options: CodeOptions) -> Sandbox:
        """Override this to use a sandbox of your own."""
        limits = Limits(seconds=options.seconds, memory_mb=options.memory_mb)
        kind = Unconfined if options.unconfined else Bubblewrap
        return kind(files, limits=limits, mounts=options.mounts, workspace_mb=options.workspace_mb)

    @classmethod
    async def set_up_run(cls, options: CodeOptions) -> AsyncIterator[None]:
        """A machine that cannot run the sandbox refuses the whole run, before any model is asked."""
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

    def prompt(self) -> str:
        self.sandbox = self.open_sandbox(self._problem.files, self.options)
        return self._problem.prompt

    @tool
    async def shell(self, command: str) -> str:
        """Run a bash command in the repository. Files last between calls, and processes and variables do not."""
        ran = await self._box.run(command)
        ending = f"stopped at the limit on {ran.stopped}" if ran.stopped else f"exit status {ran.status}"
        if ran.stopped == "disk":
            ending += f": your files hold more than {self.options.workspace_mb:,} MB, so delete some"
        return f"{ran.text.rstrip()}\n[{ending}]".lstrip("\n")

    @tool
    async def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all that it holds."""
        with _told_to_the_model():
            await self._box.write(path, content)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace a piece of text that occurs exactly once in a file."""
        with _told_to_the_model():
            content = await self._box.read(path)
            if (count := content.count(old.encode()) if old or content else 1) != 1:
                raise ToolError(f"`old` occurs {count} times in the file, and must occur exactly once.")
            await self._box.write(path, content.replace(old.encode(), new.encode()))
        return f"Edited {path}."

    async def reward(self, transcript: list[Message]) -> float:
        is_partial = self.options.reward == "partial"
        self._passed_share, failure = await run_hidden_tests(
            self._problem,
            self._box,
            lambda: self.open_sandbox({}, self.options),
            Limits(seconds=self.options.seconds, memory_mb=self.options.memory_mb),
            most_stopped=_MOST_STOPPED_TESTS if is_partial else 0,
        )
        if failure:
            self.add_note("tests", failure)
        return self._passed_share if is_partial else float(self._passed_share == 1)

    def metrics(self) -> dict[str, float]:
        return {"won": self._passed_share == 1, "passed_share": self._passed_share}

    def solve(self, rng: random.Random) -> Reply:
        """Reads the code as a model must, and then writes the task's own solution."""
        if not (solution := self._problem.solution):
            raise UsageError("This task has no `solution`, `canonical_solution` or `code` for the solver to write.")
        look = ToolCall("shell", {"command": "find . -name '*.py' | sort | xargs tail -v -n +1"})
        writes = [ToolCall("write_file", {"path": path, "content": text}) for path, text in solution.items()]
        replies = [Reply(calls=[look]), Reply(calls=writes), Reply("That is done.")]
        return replies[min(self._tokengym_progress.turns, 2)]

    async def close(self) -> None:
        if self.sandbox:
            await self.sandbox.close()

    @property
    def _box(self) -> Sandbox:
        if self.sandbox is None:
            raise EnvError("This episode has not started, so it has no sandbox.")
        return self.sandbox


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(str(error)) from None
