"""Reads a coding row, in any of its layouts, as one problem. A column that bears on the reward is used or refused."""

import builtins
import re
import sys
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec

from tokengym.environments.code import evalplus
from tokengym.environments.code.scripts import read_script
from tokengym.environments.sandbox.archives import checked_path

_FILE = "solution.py"


class _UnsupportedColumns(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Columns in which other data sets keep tests, set-up or limits. They are declared so that they can be refused."""

    assertion: Any = None
    generated_tests: Any = None
    hidden_tests: Any = None
    input_output: Any = None
    private_test_cases: Any = None
    private_tests: Any = None
    public_test_cases: Any = None
    public_tests: Any = None
    test_cases: Any = None
    test_code: Any = None
    unit_tests: Any = None
    setup_code: Any = None
    test_setup: Any = None
    memory_limit: Any = None
    time_limit: Any = None
    timeout: Any = None


class CodeTask(_UnsupportedColumns, omit_defaults=True):
    prompt: str | None = None
    files: dict[str, str] | None = None
    """The repository, by path."""
    tests: dict[str, str] | list[str] | str | None = None
    """What the model never sees: the files of a pytest suite by path, or scripts that pass if they raise nothing."""
    solution: dict[str, str] | None = None
    """The files that the solver writes."""

    # What a row with a pytest suite may add
    setup: Any = None
    """A bash script that runs in the repository, once for all the task's episodes."""
    image: Any = None
    workdir: Any = None
    """The folder of the repository in `image`."""

    # SWE-bench's layout
    instance_id: Any = None
    problem_statement: Any = None
    docker_image: Any = None
    patch: Any = None
    test_patch: Any = None
    FAIL_TO_PASS: Any = None
    PASS_TO_PASS: Any = None

    # HumanEval's layout, in which `prompt` is the beginning of the code
    entry_point: str | None = None
    test: str | None = None
    canonical_solution: str | None = None

    # MBPP's
    text: str | None = None
    code: str | None = None
    test_list: list[str] | None = None
    test_imports: list[str] | None = None
    test_setup_code: str | None = None
    challenge_test_list: list[str] | None = None

    # What HumanEval+ adds: the arguments of each call, and the tolerance for floats
    base_input: Any = None
    plus_input: Any = None
    atol: float | None = None


class Test(NamedTuple):
    source: str
    imported: frozenset[str]
    weight: int
    """How many tests the script counts as: one for each test function, or one if it has none."""


class Suite(NamedTuple):
    """Describes a pytest suite, and the sandbox that it needs."""

    files: dict[str, str]
    test_patch: str
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    patch: str
    """The solution, as a diff."""
    setup: str
    image: str
    workdir: str | None

    @property
    def listed(self) -> list[str]:
        """The tests that count. If the row lists none, all do."""
        return self.fail_to_pass + self.pass_to_pass


class CodeProblem(NamedTuple):
    prompt: str
    files: dict[str, str]
    tests: list[Test]
    solution: dict[str, str]
    suite: Suite | None = None
    """A problem has either this or `tests`."""

    @property
    def has_solution(self) -> bool:
        return bool(self.solution or (self.suite and self.suite.patch))

    @property
    def modules(self) -> list[str]:
        """The names that a test imports from the repository."""
        paths = [PurePosixPath(name.removeprefix("src/")) for name in (*self.files, *self.solution)]
        return sorted({path.parts[0].removesuffix(".py") for path in paths if path.suffix == ".py"})


def read_problem(task: CodeTask) -> CodeProblem:
    """Raise ValueError for a row that is incomplete, or whose tests could not all be run."""
    if isinstance(task.tests, dict) or (task.tests is None and (task.test_patch or task.FAIL_TO_PASS)):
        problem = _with_suite(task)
    elif task.tests is not None:
        problem = _repository(task)
    elif task.test_list is not None:
        problem = _mbpp(task)
    elif task.entry_point is not None:
        problem = _human_eval(task)
    else:
        raise ValueError("`tests` is missing. HumanEval's rows have `entry_point` in its place, and MBPP's `test_list`")
    if not problem.suite:
        _refuse_unused(task, "setup", "image", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS")
    hidden = problem.suite.files if problem.suite else {}
    paths = {checked_path(name) for name in (*problem.files, *problem.solution, *hidden)}
    if both := next((folder for path in paths for folder in path.parents if folder in paths), None):
        raise ValueError(f"{str(both)!r} is both a file and a folder.")
    if not (problem.tests or problem.suite):
        raise ValueError("it has no tests, so any reply would pass.")
    for number, test in enumerate(problem.tests, 1):
        if not test.imported & set(problem.modules):
            names = ", ".join(problem.modules) or "none; an empty file will do"
            raise ValueError(f"test {number} imports no module of `files` or `solution` ({names}).")
    return problem


def is_test_file(path: str) -> bool:
    return bool(re.fullmatch(r"(test_.*|.*_test|tests)\.py", PurePosixPath(path).name))


def _with_suite(task: CodeTask) -> CodeProblem:
    """Read a row whose tests are files or a patch, as SWE-bench's are."""
    _refuse_unused(task, "test", "test_list", "challenge_test_list", "base_input", "plus_input", "atol")
    _refuse_unused(task, "test_imports", "test_setup_code")
    for name in "setup", "image", "docker_image", "workdir", "problem_statement", "patch", "test_patch":
        if not isinstance(getattr(task, name), str | None):
            raise ValueError(f"`{name}` must be text.")
    files, image, workdir = task.files or {}, task.image or task.docker_image, task.workdir
    if task.instance_id and task.FAIL_TO_PASS and not (files or task.setup):
        image = image or f"docker.io/swebench/sweb.eval.x86_64.{task.instance_id}".replace("__", "_1776_").lower()
        workdir = workdir or "/testbed"
    if not (files or image or task.setup):
        raise ValueError("it has no repository. Give `files`, an `image` or a `setup` that makes one.")
    if workdir and not image:
        raise ValueError("`workdir` is a folder of an `image`, and it has none.")
    suite = Suite(
        task.tests if isinstance(task.tests, dict) else {},
        _diff(task.test_patch),
        _test_names(task.FAIL_TO_PASS, "FAIL_TO_PASS"),
        _test_names(task.PASS_TO_PASS, "PASS_TO_PASS"),
        _diff(task.patch),
        task.setup or "",
        image or "",
        workdir or ("/workspace" if files else None),
    )
    if suite.pass_to_pass and not suite.fail_to_pass:
        raise ValueError("its `FAIL_TO_PASS` is empty, so doing nothing would pass.")
    patched = re.findall(r"^\+\+\+ b/(.+?)\s*$", suite.test_patch, re.M)
    if not (suite.listed or any(map(is_test_file, (*suite.files, *patched)))):
        raise ValueError("none of its hidden files is named like test_*.py, so it has no tests.")
    return CodeProblem(_given(task.prompt or task.problem_statement, "prompt"), files, [], task.solution or {}, suite)


def _diff(text: str | None) -> str:
    return text.removesuffix("\n") + "\n" if text else ""


def _test_names(cell: Any, column: str) -> list[str]:
    """Read a list of pytest's names for tests. SWE-bench keeps it as JSON text, and a few have `[100%]` in it."""
    try:
        names = msgspec.convert(msgspec.json.decode(cell) if isinstance(cell, str) and cell else cell or [], list[str])
    except msgspec.DecodeError:
        raise ValueError(f"`{column}` must be a list of the names of tests.") from None
    names = [name for name in dict.fromkeys(names) if not re.fullmatch(r"\[\d+%?\]", name)]
    for name in names:
        if "::" not in name or name.startswith("-"):
            raise ValueError(
                f"`{column}` has {name[:80]!r}, which is not a name of pytest's, such as 'tests/test_a.py::test_b'. "
                "Other test runners, such as Django's and SymPy's, are not supported."
            )
        checked_path(name.partition("::")[0])
    return names


def _repository(task: CodeTask) -> CodeProblem:
    _refuse_unused(task, "test", "test_list", "challenge_test_list", "base_input", "plus_input", "atol")
    sources = [task.tests] if isinstance(task.tests, str) else list(task.tests or [])
    tests = [_test(_joined(_set_up(task), source), f"test {number}") for number, source in enumerate(sources, 1)]
    files, solution = task.files or {}, task.solution or {}
    python_files = [path for path in files if path.endswith(".py")]
    if not solution and len(python_files) == 1 and (code := task.canonical_solution or task.code):
        solution = {python_files[0]: code}
    return CodeProblem(_given(task.prompt, "prompt"), files, tests, solution)


def _human_eval(task: CodeTask) -> CodeProblem:
    """Read a row of HumanEval or HumanEval+, which is one test.

    The test has its own copy of the prompt for the helpers in it, so that the model's copies of them do not count.
    """
    if task.test is None and task.plus_input is not None:
        raise ValueError(
            "`plus_input` with no `test` is MBPP+'s raw form, in which tuples and sets have become lists. "
            "Use MbppPlus-OriginFmt.jsonl or the data set evalplus/mbppplus, which have the same inputs in `test`."
        )
    _refuse_unused(task, "challenge_test_list", *([] if task.base_input or task.plus_input else ["atol"]))
    stub, name = _given(task.prompt, "prompt"), _given(task.entry_point, "entry_point")
    if not name.isidentifier():
        raise ValueError(f"`entry_point` must be the name of a function, unlike {name[:80]!r}.")
    reference = stub + task.canonical_solution if task.canonical_solution else task.code
    helpers = stub + "\n    pass" if stub.rstrip().endswith(":") else stub
    suite = _joined(_set_up(task), evalplus.mended(_given(task.test, "test")))
    if not re.search(rf"\b{name}\b|^def check\(", suite, re.M):
        raise ValueError(f"`test` has no `check` and never uses `{name}`, so any reply would pass.")
    test = _test(_joined(suite, _call_of_check(suite, name)), "`test`")
    source = _joined(helpers, f"from solution import {name}", test.source)
    imported = test.imported | read_script(helpers, "`prompt`").imported | {"solution"}
    if inputs := [*_arguments(task.base_input, "base_input"), *_arguments(task.plus_input, "plus_input")]:
        if not reference:
            raise ValueError("it has inputs, and no `canonical_solution` to give the right answers to them.")
        source = _joined(source, evalplus.comparison_with(reference, name, inputs, task.atol))
    prompt = (
        f"Complete `{name}` in {_FILE}, which is in the working directory and now holds:\n\n"
        f"```python\n{stub.strip()}\n```"
    )
    solution = task.solution or ({_FILE: reference} if reference else {})
    return CodeProblem(prompt, {_FILE: stub} | (task.files or {}), [Test(source, imported, test.weight)], solution)


def _mbpp(task: CodeTask) -> CodeProblem:
    """Read a row of MBPP or MBPP+. Its tests import nothing, so what they leave undefined comes from the solution."""
    _refuse_unused(task, "base_input", "plus_input", "atol")
    checks = [check.strip() for check in (*(task.test_list or ()), *(task.challenge_test_list or ()))]
    example = _joined(_set_up(task), *checks[:1])
    if task.test:
        # MBPP+'s suite is the real test. Were the three asserts tests beside it, a table of them would earn 0.75.
        checks = [_joined(*checks, evalplus.mended(task.test), _call_of_check(task.test, task.entry_point))]
    reference = task.code or task.canonical_solution
    defined = read_script(reference or "", "`code`").defined
    tests = []
    for number, check in enumerate(checks, 1):
        source, imports = _joined(_set_up(task), check), ["import solution"]
        for name in sorted(read_script(source, f"test {number}").undefined):
            if name in defined or not (hasattr(builtins, name) or name in sys.stdlib_module_names):
                imports.append(f"from solution import {name}")
            elif not hasattr(builtins, name):
                imports.append(f"import {name}")
        test = _test(source, f"test {number}")
        tests.append(Test(_joined(*imports, source), test.imported | {"solution"}, test.weight))
    prompt = (
        f"{_given(task.text or task.prompt, 'text').strip()}\n\nPut your code in {_FILE}, in the working directory. "
        f"This is one of the tests that it must pass:\n\n```python\n{example}\n```"
    )
    solution = task.solution or ({_FILE: reference} if reference else {})
    return CodeProblem(prompt, {_FILE: ""} | (task.files or {}), tests, solution)


def _test(source: str, what: str) -> Test:
    script = read_script(source, what)
    if script.never_run:
        raise ValueError(
            f"nothing runs `{script.never_run}` of {what}. Call it, or make it `def test_...():`. "
            "For pytest's fixtures, give `tests` as files by path."
        )
    if script.flaw:
        raise ValueError(f"{what} {script.flaw}")
    return Test(source, script.imported, max(script.test_functions, 1))


def _call_of_check(suite: str, name: str | None) -> str:
    """Return the line that runs a suite in HumanEval's style, which defines `check` and leaves it to be called."""
    return f"check({name})" if name and re.search(r"^def check\(", suite, re.M) else ""


def _refuse_unused(task: CodeTask, *not_of_this_layout: str) -> None:
    for name in (*_UnsupportedColumns.__struct_fields__, *not_of_this_layout):
        if getattr(task, name):
            remedy = "Move its tests into `tests`"
            if name in ("setup", "image", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS"):
                raise ValueError(
                    f"`{name}` bears on the reward, and only a pytest suite uses it. Give `tests` as files by path. "
                    "Or move Python that each script begins with into `test_setup_code`, and remove the column."
                )
            if "setup" in name and not isinstance(task.tests, dict):
                remedy = "Move Python that each test begins with into `test_setup_code`, and data into `files`"
            elif name in ("memory_limit", "time_limit", "timeout"):
                remedy = "Set the option `seconds` or `memory_mb`"
            raise ValueError(f"`{name}` bears on the reward, and would not be used. {remedy}, and remove the column.")


def _arguments(inputs: Any, name: str) -> list[list[Any]]:
    if inputs and not (isinstance(inputs, list) and all(isinstance(each, list) for each in inputs)):
        raise ValueError(f"`{name}` must be a list, with a list of arguments for each call.")
    return inputs or []


def _set_up(task: CodeTask) -> str:
    return _joined(*(task.test_imports or ()), task.test_setup_code or "").strip()


def _joined(*sources: str) -> str:
    return "\n".join(filter(None, sources))


def _given(value: str | None, name: str) -> str:
    if not value:
        raise ValueError(f"`{name}` is missing")
    return value
