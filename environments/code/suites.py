"""Scores a repository with a pytest suite.

The suite runs in a clean sandbox, which gets the hidden tests and then the model's changes. A change that would alter
the tests or how they are run is left out.
"""

import asyncio
import json
import re
import secrets
import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import PurePosixPath
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from tokengym.environments.code import grading
from tokengym.environments.code.grading import COPYING, Forfeit, Score, closing
from tokengym.environments.code.task import CodeProblem, Suite, is_test_file
from tokengym.environments.sandbox import Limits, Sandbox
from tokengym.environments.sandbox.base import MEGABYTE
from tokengym.errors import EnvError

USE_VENV = '[ ! -d .venv/bin ] || export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"'
_PYTHON = ["bash", "-c", f'{USE_VENV}; exec python3 -c "$0"']
_RUNNER = files("tokengym.environments.code").joinpath("pytest_runner.py").read_text()
_LIST_MODULES = """
import importlib.util, pkgutil, sys
if not importlib.util.find_spec("pytest"): sys.exit("No module named 'pytest'")
print(*sys.builtin_module_names, *(module[1] for module in pkgutil.iter_modules()))
"""
_LIST_FILES = r"""[ "$PWD" != / ] && find . -mindepth 1 \( -name .git -o -name .venv -o -name __pycache__ \) -prune \
    -o -type d -printf '%P\0folder\0' -o -printf '%P\0%y %m %s %T@ %l\0'"""
_STEERS_THE_TESTS = re.compile(
    r"(conftest|sitecustomize|usercustomize)(\..*)?|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml"
    r"|pyvenv\.cfg|site-packages|.*\.(pth|pyc|egg-link|egg-info|dist-info)|\.git|\.venv|__pycache__",
    re.IGNORECASE,
)
"""The name of a file or folder that pytest or Python would obey without any test importing it."""
_MAX_CHANGES_MB = 256
_REFERENCES_KEPT = 1024

_Listing: TypeAlias = dict[str, str]
"""For each path of a repository, "folder" or a text that changes when the file does."""


class _Outcome(NamedTuple):
    kind: str
    """`passed`, `failed`, `skipped` or `xfailed`."""
    why: str
    is_marked: bool = False
    """Whether the test has a decorator that may skip it, or expect it to fail."""


@dataclass
class _Results:
    tests: dict[str, list[_Outcome]] = field(default_factory=dict)
    """A name that SWE-bench has cut short can stand for several tests."""
    not_collected: dict[str, _Outcome] = field(default_factory=dict)
    trouble: str = "it was not found"
    """Why any other test did not run."""

    def kinds(self, name: str) -> list[str]:
        return [outcome.kind for outcome in self.tests.get(name, ())]

    def ended_as(self, name: str, *kinds: str) -> bool:
        return name in self.tests and all(kind in kinds for kind in self.kinds(name))

    def why_not(self, name: str) -> str:
        whys = [each.why or each.kind for each in self.tests.get(name, ()) if each.kind != "passed"]
        return f"{name} failed: {(whys[0] if whys else self.trouble).strip()[-300:]!r}"

    @property
    def has_a_pass(self) -> bool:
        return any(self.ended_as(name, "passed") for name in self.tests)


_references: dict[str, _Results] = {}
_reference_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass
class SuiteGrader:
    problem: CodeProblem
    suite: Suite
    open_sandbox: Callable[[], Sandbox]
    """Opens a sandbox like the one in which the model began."""
    limits: Limits
    """Each test has the whole of them."""
    key: str
    """Is the same for two graders only if the reference would give them the same results."""

    async def score(self, workspace: Sandbox, most_stopped: int) -> Score:
        """Score the model's repository. If more than `most_stopped` tests reach a limit or exit, none counts."""
        suite = self.suite
        if not suite.listed:
            reference = await self._reference()
            results = await self._test(workspace, most_stopped)
            return _share(results, self._tests_that_count(reference, results))
        results = await self._test(workspace, most_stopped)
        if results.not_collected or not results.has_a_pass:
            reference = await self._reference()  # to tell a broken repository from a broken row
            if not reference.has_a_pass and (self.problem.has_solution or suite.pass_to_pass):
                raise EnvError(f"No test passes without the model's work. {reference.why_not(suite.listed[0])}")
        # SWE-bench accepts these. Since the model's code could ask for them too, the reference must agree.
        excused = [name for name in suite.fail_to_pass if results.ended_as(name, "passed", "xfailed")]
        excused += [name for name in suite.pass_to_pass if results.ended_as(name, "passed", "xfailed", "skipped")]
        if excused := [name for name in excused if not results.ended_as(name, "passed")]:
            reference = await self._reference()
            excused = [name for name in excused if reference.kinds(name) == results.kinds(name)]
        fixed, kept = (_share(results, names, set(excused)) for names in (suite.fail_to_pass, suite.pass_to_pass))
        return Score(fixed.share * kept.share, fixed.failure or kept.failure)

    def _tests_that_count(self, reference: _Results, results: _Results) -> list[str]:
        """Name the tests of a row that lists none. The model's code cannot take any away."""
        names = list(reference.tests)
        if not self.problem.has_solution:  # some tests may be found only once the model has written what they import
            for path, outcome in results.not_collected.items():
                if outcome.kind == "failed" or reference.not_collected.get(path, ("",))[0] != "skipped":
                    raise Forfeit(f"{path} failed: {outcome.why[-300:]!r}")
            if not results.tests:
                raise Forfeit(f"No test ran: {results.trouble[-300:]!r}")
            for name, (outcome, *_) in results.tests.items():
                if name not in reference.tests and not (outcome.is_marked and outcome.kind in ("skipped", "xfailed")):
                    names.append(name)
        if not (names := [name for name in names if not reference.ended_as(name, "skipped", "xfailed")]):
            raise EnvError("All the hidden tests are skipped, so any reply would pass.")
        return names

    async def _reference(self) -> _Results:
        """Return the results of the row's solution, or of the untouched repository. They are worked out once."""
        async with _reference_locks.setdefault(self.key, asyncio.Lock()):
            if self.key not in _references:
                async with closing(self.open_sandbox()) as solved:
                    await _apply(solved, self.problem.solution, self.suite.patch, "The solution")
                    try:
                        results = await self._test(solved, most_stopped=8)
                    except Forfeit as why:
                        raise EnvError(f"The hidden tests do not run without the model's work: {why}") from None
                self._check_reference(results)
                _references[self.key] = results
                if len(_references) > _REFERENCES_KEPT:
                    del _references[next(iter(_references))]
            return _references[self.key]

    def _check_reference(self, results: _Results) -> None:
        faults = [outcome.why for outcome in results.not_collected.values() if outcome.kind == "failed"]
        for why in faults if results.tests else [*faults, results.trouble]:
            lacking = re.search(r"No module named '(\w+)'", why)
            if self.problem.has_solution or (lacking and lacking[1] not in self.problem.modules):
                raise EnvError(f"The hidden tests do not load without the model's work: {why.strip()[-500:]}")

    async def _test(self, workspace: Sandbox, most_stopped: int) -> _Results:
        async with closing(self.open_sandbox()) as clean:
            original = await _clean_listing(clean)
            importable = await _importable(clean)
            await _apply(clean, self.suite.files, self.suite.test_patch, "The hidden tests")
            with_tests = await _clean_listing(clean)
            hidden = {path for path, _ in original.items() ^ with_tests.items()}
            test_files = [name.partition("::")[0] for name in self.suite.listed]
            test_files = list(dict.fromkeys(test_files or sorted(filter(is_test_file, hidden))))
            importable -= {_module_of(path) for path in (*original, *self.problem.solution)}
            protection = _Protection(hidden, with_tests, test_files, importable)
            # These were written just now, perhaps in the same tick of the clock as the model's last edit.
            original |= dict.fromkeys(original.keys() & self.problem.files.keys(), "new")
            await _copy_changes(workspace, clean, original, protection)
            sources = {*hidden, *filter(protection.covers, test_files)}
            before = await grading.digests(clean.run, (path for path in sources if path.endswith(".py")))
            results = await self._run_pytest(clean, test_files, most_stopped)
            await grading.require_unchanged(clean.run, before)
            return results

    async def _run_pytest(self, clean: Sandbox, paths: list[str], most_stopped: int) -> _Results:
        """Run pytest until each test is decided. After a test that ends the process, a new one takes the rest."""
        results, stopped = _Results(), 0
        waiting: dict[str, list[str]] = {}
        """For each undecided test, in order, the names by which the row lists it."""
        while True:
            job = {"key": (key := secrets.token_hex(16)), "files": paths}
            ran = await clean.run(
                [*_PYTHON, _RUNNER],
                stdin=json.dumps(job | {"wanted": list(waiting) or self.suite.listed}).encode(),
                env=grading.SAME_EVERYWHERE,
                limits=replace(self.limits, output_bytes=32 * MEGABYTE),
            )
            is_first, ended, teardown_error = not waiting, {}, None
            for kind, name, value in grading.signed_reports(ran, key):
                if kind == "trap passed":
                    raise Forfeit("A test that cannot pass has passed, so the code has tampered with the test runner.")
                if kind == "found" and is_first:
                    waiting[name] = value
                elif kind == "not collected":
                    results.not_collected[name] = _Outcome(*value)
                    results.trouble = value[1]
                elif kind == "ended" and name in waiting:
                    ended[name] = _Outcome(*value)
                elif kind == "torn down":
                    teardown_error = value
            # The last test to pass answers for the session's teardown, and is not over until that is.
            if len(ended) == len(waiting) and (passed := [name for name in ended if ended[name].kind == "passed"]):
                if teardown_error is None:
                    del ended[passed[-1]]
                elif teardown_error:
                    ended[passed[-1]] = _Outcome("failed", teardown_error)
            why = f"stopped at the limit on {ran.stopped}" if ran.stopped else "The tests' process was ended."
            if not (waiting or results.not_collected):
                results.trouble = why if ran.stopped else ran.text.strip() or "pytest found none of the tests"
            # A test that was stopped after others had run is tried again, with the limits to itself.
            if len(ended) < len(waiting) and not (ran.stopped and ended):
                if (stopped := stopped + 1) > most_stopped:
                    raise Forfeit(why)
                ended[next(name for name in waiting if name not in ended)] = _Outcome("failed", why)
            for name, outcome in ended.items():
                for listed in waiting.pop(name):
                    results.tests.setdefault(listed, []).append(outcome)
            if not waiting:
                return results


class _Protection:
    """Knows the paths at which the model's changes are left out."""

    def __init__(self, hidden: set[str], listing: _Listing, test_files: list[str], importable: set[str]) -> None:
        self._importable = importable
        self._paths = {*hidden, *(str(folder) for path in hidden for folder in PurePosixPath(path).parents)}
        self._folders = set(filter(None, map(_test_folder, (*test_files, *hidden))))
        self._files = {path for path in hidden if listing.get(path) != "folder"}

    def covers(self, path: str) -> bool:
        parts = path.split("/")
        above = {"/".join(parts[:length]) for length in range(1, len(parts) + 1)}
        return (
            path in self._paths
            or not above.isdisjoint(self._folders)
            or not above.isdisjoint(self._files)
            or any(map(_STEERS_THE_TESTS.fullmatch, parts))
            or _module_of(path) in self._importable  # it would hide an installed module, such as pytest
        )


def _test_folder(path: str) -> str | None:
    """Return the folder of tests that holds a path. In `numpy/testing/tests`, only the last is not the library's."""
    parts = path.split("/")[:-1]
    name = next((name for name in ("tests", "test", "testing") if name in parts), None)
    return name and "/".join(parts[: parts.index(name) + 1])


def _module_of(path: str) -> str:
    """Return the top-level module that a path could be part of, or "" for a file such as `token.txt`."""
    name, _, suffix = path.removeprefix("src/").partition("/")[0].partition(".")
    return name if suffix.rpartition(".")[2] in ("", "py", "so") else ""


def _share(results: _Results, names: list[str], excused: Container[str] = ()) -> Score:
    failed = [name for name in names if not (results.ended_as(name, "passed") or name in excused)]
    return Score((len(names) - len(failed)) / len(names), results.why_not(failed[0])) if failed else Score(1.0, None)


async def _copy_changes(workspace: Sandbox, clean: Sandbox, original: _Listing, protection: _Protection) -> None:
    """Make the model's changes in the clean sandbox."""
    ran = await workspace.run(f"{_LIST_FILES} 2>/dev/null", limits=COPYING)
    if ran.stopped or not (edited := _read_listing(ran.output)):
        raise Forfeit("The repository is gone, or too large to be listed.")

    def differing(one: _Listing, other: _Listing) -> Iterable[str]:
        return (path for path, state in one.items() if other.get(path) != state and not protection.covers(path))

    folders = {"", *(path for path, state in edited.items() if state == "folder")}
    changed = [path for path in differing(edited, original) if path.rpartition("/")[0] in folders]
    archive = await grading.pack(workspace.run, changed, max_mb=_MAX_CHANGES_MB, flags="--no-recursion")
    # Deepest first and never recursively, so that a protected file keeps its folder.
    await grading.for_each(clean.run, "rm -df --", sorted(differing(original, edited), reverse=True))
    await grading.unpack(clean.run, archive)


def _read_listing(output: bytes) -> _Listing:
    fields = output.decode(errors="surrogateescape").split("\0")
    return dict(zip(fields[::2], fields[1::2], strict=False))


async def _clean_listing(clean: Sandbox) -> _Listing:
    ran = await clean.run(_LIST_FILES, limits=COPYING)
    if ran.status:
        raise EnvError(
            f"The repository cannot be listed. That needs GNU find, and a `workdir` other than /. {ran.text[-300:]}"
        )
    return _read_listing(ran.output)


async def _importable(clean: Sandbox) -> set[str]:
    ran = await clean.run([*_PYTHON, _LIST_MODULES], limits=COPYING)
    if ran.status:
        raise EnvError(
            f"The hidden tests need python3 with pytest: {ran.text.strip()[-300:]}. Install it with the row's `setup` "
            "or in its `image`, or name a virtual environment that has it in the option `mounts`."
        )
    return set(ran.text.split())


async def _apply(sandbox: Sandbox, contents: dict[str, str], patch: str, what: str) -> None:
    if patch and (ran := await sandbox.run(["git", "apply", "-"], stdin=patch.encode(), limits=COPYING)).status:
        raise EnvError(f"{what} cannot be applied with `git apply`: {ran.text.strip()[-300:]}")
    try:
        for path, content in contents.items():
            await sandbox.write(path, content)
    except OSError as error:
        raise EnvError(f"{what} cannot be written: {error}") from None
