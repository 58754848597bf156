"""Runs a problem's hidden test scripts on a copy of the repository, so that no test's result depends on another's.

One run of the judge takes several scripts. It ends early when a test reaches a limit, ends its process, or leaves a
file or a process behind. The remaining tests then run in a new sandbox, on a new copy.

What the model's work can cause is a failed test, and all else is an EnvError.
"""

import importlib.util
import json
import os
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.code import grading
from tokengym.environments.code.grading import COPYING, Forfeit, Score, closing
from tokengym.environments.code.task import CodeProblem, Test
from tokengym.environments.sandbox import Limits, Sandbox
from tokengym.environments.sandbox.base import MEGABYTE
from tokengym.environments.sandbox.installed import with_installation
from tokengym.errors import EnvError

_JUDGE = [
    files("tokengym.environments.code").joinpath(f"{name}.py").read_text() for name in ("shared", "peer", "judge")
]
_START = """
import sys
sys.path = list(filter(None, sys.path))
for name in "tokengym.environments.code.shared", "tokengym.environments.code.peer":
    sys.modules[name] = type(sys)(name)
    exec(sys.argv.pop(1), vars(sys.modules[name]))
exec(sys.argv.pop(1))
"""
"""Runs the judge from its sources, with the repository off its path. `python -I` would ignore PYTHONHASHSEED."""
_SCRIPTS_PER_RUN = 16
_MAX_REPOSITORY_MB = 32


class _Python(NamedTuple):
    program: str
    mounts: list[Path]
    env: dict[str, str]


@dataclass
class _Progress:
    """What is known of one script. Its cases are its test functions, or the script itself if it has none."""

    test: Test
    cases: int | None = None
    failures: list[str | None] = field(default_factory=list)
    """For each case that has been decided, in order, why it failed, or None if it passed."""

    @property
    def is_done(self) -> bool:
        return self.cases is not None and len(self.failures) >= self.cases

    def fail_the_rest(self, why: str) -> None:
        self.cases = self.cases or 1
        self.failures += [why] * (self.cases - len(self.failures))


async def run_hidden_tests(
    problem: CodeProblem, workspace: Sandbox, open_sandbox: Callable[[], Sandbox], limits: Limits, most_stopped: int
) -> Score:
    """Score the repository in `workspace`. Each test has the whole of `limits`.

    If more than `most_stopped` tests reach a limit, none counts. That bounds the time, whatever the tests' order.
    """
    flags = "--exclude=__pycache__ --exclude=.git"
    archive = await grading.pack(workspace.run, ["."], max_mb=_MAX_REPOSITORY_MB, flags=flags)
    if not archive.strip(b"\0"):
        raise EnvError("The repository could not be copied. The sandbox needs tar and xargs.")
    scripts, python, stopped = [_Progress(test) for test in problem.tests], None, 0
    while waiting := [script for script in scripts if not script.is_done][:_SCRIPTS_PER_RUN]:
        async with closing(open_sandbox()) as fresh:
            python = python or await _python_for(problem, fresh)
            await grading.unpack(fresh.run, archive)
            limit = await _run_judge(waiting, problem.modules, fresh, python, limits)
        if limit and (stopped := stopped + 1) > most_stopped:
            raise Forfeit(f"stopped at the limit on {limit}")
    passed = sum(script.test.weight * script.failures.count(None) / len(script.failures) for script in scripts)
    failure = next((why for script in scripts for why in script.failures if why), None)
    return Score(passed / sum(test.weight for test in problem.tests), failure)


async def _python_for(problem: CodeProblem, sandbox: Sandbox) -> _Python:
    """Return the sandbox's Python. If the tests import numpy and it has none, return tokengym's, with numpy alone."""
    if any("numpy" in test.imported for test in problem.tests) and "numpy" not in problem.modules:
        probe = "import importlib.util; exit(not importlib.util.find_spec('numpy'))"
        numpy = importlib.util.find_spec("numpy")
        if (await sandbox.run(["python3", "-I", "-c", probe], limits=COPYING)).status and numpy and numpy.origin:
            packages = Path(numpy.origin).parents[1]
            (program,), mounts = with_installation([os.path.realpath(sys.executable)])
            mounts += [path for path in (packages / "numpy", packages / "numpy.libs") if path.exists()]
            return _Python(program, mounts, {"PYTHONPATH": str(packages)})
    return _Python("python3", [], {})


async def _run_judge(
    scripts: list[_Progress], modules: list[str], sandbox: Sandbox, python: _Python, limits: Limits
) -> str | None:
    """Run the judge once, which decides at least one case. If that case failed at a limit, return the limit's name."""
    key = secrets.token_hex(16)
    tests = [{"source": script.test.source, "decided": len(script.failures)} for script in scripts]
    ran = await sandbox.run(
        [python.program, "-s", "-c", _START, *_JUDGE, str(len(scripts))],
        stdin=json.dumps({"key": key, "modules": modules, "tests": tests}).encode(),
        env=grading.SAME_EVERYWHERE | {"PYTHONSAFEPATH": "1"} | python.env,
        limits=replace(limits, output_bytes=16 * MEGABYTE),
        mounts=python.mounts,
    )
    reports = grading.signed_reports(ran, key)
    if not reports:
        raise EnvError(f"The hidden tests did not start: {ran.text.strip()[-300:] or ran.stopped or ran.status}")
    for number, kind, value in reports:
        if kind == "lacks":
            raise EnvError(f"The hidden tests need {value!r}. Name an environment that has it in the option `mounts`.")
        if kind == "found":
            scripts[number].cases = max(value, scripts[number].cases or 0)
        elif kind == "case":
            scripts[number].failures.append(value)
        elif kind == "script failed":
            scripts[number].fail_the_rest(value)
    kinds = {kind for _, kind, _ in reports}
    if kinds & {"case", "script failed"}:
        return None  # A later case may have been cut short. It is tried again, with the limits to itself.
    why = f"stopped at the limit on {ran.stopped}" if ran.stopped else "failed: The tests' process was ended."
    if "found" in kinds:
        scripts[0].failures.append(why)
    else:
        scripts[0].fail_the_rest(why)
    return ran.stopped
