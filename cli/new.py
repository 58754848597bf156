"""`tokengym new`: writes a package with a small working environment, its entry point and its tests."""

import importlib.metadata
import keyword
import re
import shlex
import sys
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from tokengym.environments.core.names import BUILT_IN
from tokengym.errors import UsageError

_PROJECT = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "$name"
version = "0.1.0"
requires-python = ">=3.11"
dependencies = ["tokengym"]

[project.entry-points."tokengym.environments"]
$name = "$name:$cls"

[tool.setuptools]
packages = ["$name"]

[tool.pytest.ini_options]
pythonpath = ["."]
"""
_ENVIRONMENT = '''\
"""The model must bring a counter to a goal. Replace the task, the tool and the reward with your own."""

from dataclasses import dataclass

from tokengym import environments as tg


@dataclass
class ${cls}Task:
    goal: int


@dataclass
class ${cls}State:
    total: int = 0


class $cls(tg.ToolEnvironment):
    name = "$name"
    task: ${cls}Task
    state: ${cls}State

    @classmethod
    def tasks(cls, options, split, rng):
        yield ${cls}Task(rng.randrange(1, 40) if split == "train" else rng.randrange(40, 50))

    def prompt(self):
        return f"Bring the counter from 0 to {self.task.goal}, then say that you are done."

    @tg.tool(timeout=10)
    def add(self, amount: int) -> dict:
        """Add to the counter.

        Args:
            amount: From -9 to 9.
        """
        if abs(amount) > 9:
            raise tg.ToolError("The amount must be from -9 to 9.")
        self.state.total += amount
        return {"total": self.state.total}

    def reward(self, transcript):
        return float(self.state.total == self.task.goal)

    def metrics(self):
        return {"won": self.state.total == self.task.goal}

    def solve(self, rng):
        """A reference player, which lets you test with no model."""
        if missing := self.task.goal - self.state.total:
            return tg.Reply(calls=[tg.ToolCall("add", {"amount": max(-9, min(9, missing))})])
        return tg.Reply("Done.")
'''
_TESTS = """\
from tokengym import environments, sdk

from $name import $cls


def test_it_keeps_the_contract():
    environments.check_environment($cls)


def test_the_solver_wins():
    batch = sdk.rollout($cls, sdk.Policy.solver(), tasks=5, seed=0)
    assert [episode.reward for episode in batch] == [1] * 5


def test_doing_nothing_earns_nothing():
    env = environments.GymnasiumEnv($cls)
    env.reset(seed=0)
    assert env.step("Done.")[1] == 0
"""


def new(
    name: Annotated[str, typer.Argument(help="The environment's name, such as my_game.")],
    out: Annotated[Path | None, typer.Option(help="The folder to make. Default: NAME.")] = None,
) -> None:
    """Write a package with a working environment and its tests, to start your own from."""
    package, folder = name.lower().replace("-", "_"), out or Path(name)
    cls = package.title().replace("_", "")
    if not re.fullmatch(r"[a-z](?:[a-z0-9_]{0,62}[a-z0-9])?", package) or any(map(keyword.iskeyword, (package, cls))):
        raise UsageError(f"{name!r} cannot name a package. Use letters, digits, - and _, as in my_game.")
    taken = {*BUILT_IN, *sys.stdlib_module_names, *importlib.metadata.packages_distributions(), "tokengym", "tests"}
    if package in taken:
        raise UsageError(f"{package!r} is already the name of an environment or a Python package. Choose another.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and is not an empty folder. Name another with --out.")
    files = {"pyproject.toml": _PROJECT, f"{package}/__init__.py": _ENVIRONMENT, f"tests/test_{package}.py": _TESTS}
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(Template(text).substitute(name=package, cls=cls), "utf-8")
    print(
        f"Wrote {folder}. The environment is in {package}/__init__.py. Next:\n\n"
        f"  cd {shlex.quote(str(folder))} && pip install --no-deps -e . && pytest\n"
        f"  tokengym rollout {package} --engine solver --show 1"
    )
