"""`code` with real pytest suites."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from tests.support.programs import needs_bubblewrap
from tokengym import sdk
from tokengym.environments import Reply, ToolCall
from tokengym.environments.code.pytest_runner import other_names
from tokengym.environments.code.task import read_problem
from tokengym.environments.registry import load
from tokengym.errors import EnvError, UsageError

pytestmark = needs_bubblewrap
WRONG, RIGHT = "def double(n):\n    return n * n\n", "def double(n):\n    return 2 * n\n"
TESTS = """
import pytest
from maths import double
from helpers import same

@pytest.mark.parametrize("n", [0, 3, 4])
def test_numbers(n):
    assert same(double(n), n + n)

def test_file(seven):
    assert double(int(seven.read_text())) == 14

@pytest.mark.skip
def test_later():
    assert False
"""
CONFTEST = """
import pytest, shutil

@pytest.fixture
def seven(tmp_path):
    shutil.copy("made-by-setup", tmp_path)
    return tmp_path / "made-by-setup"
"""
ROW = {
    "prompt": "Fix double.",
    "files": {"maths.py": WRONG, "tests/helpers.py": "def same(a, b): return a == b", "tests/test_maths.py": ""},
    "setup": "echo 7 > made-by-setup",
    "tests": {"tests/test_maths.py": TESTS, "tests/conftest.py": CONFTEST},
    "solution": {"maths.py": RIGHT},
}
NAMES = [f"tests/test_maths.py::test_{name}" for name in ("numbers[0]", "numbers[3]", "numbers[4]", "file")]
LISTED = ROW | {
    "PASS_TO_PASS": json.dumps([NAMES[0], "tests/test_maths.py::test_later"]),
    "FAIL_TO_PASS": json.dumps(NAMES[1:]),
}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Mount a Python that has pytest and none of our plugins for it, which would make each run slow."""
    folder = tmp_path_factory.mktemp("python")
    packages = Path(pytest.__file__).parents[1]
    for name in "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments":
        for path in packages / name, *packages.glob(f"{name}-*.dist-info"):
            shutil.copytree(path, folder / path.name)
    shutil.copy(packages / "py.py", folder)
    (folder / "bin").mkdir()
    (folder / "bin/python3").write_text(f'#!/bin/sh\nPYTHONPATH={folder} exec /usr/bin/python3 "$@"')
    for path in folder, folder / "bin/python3":
        path.chmod(0o755)
    return {"mounts": [str(folder)], "reward": "partial"}


@pytest.fixture
def play(options):
    async def play(task, files, command="true", **more):
        session = load("code", options | more).open(task)
        try:
            await session.start()
            calls = [ToolCall("write_file", {"path": path, "content": content}) for path, content in files.items()]
            await session.step(Reply(calls=[*calls, ToolCall("shell", {"command": command})]))
            return await session.finish([])
        finally:
            await session.close()

    return play


async def test_a_suite_with_fixtures_and_set_up_pays_by_test(play, options):
    (solved,) = await sdk.arollout("code", sdk.Policy.solver(), [ROW], env_options=options)
    assert (solved.reward, solved.notes) == (1, {}) and "seven" not in json.dumps(solved.messages)
    untouched = await play(ROW, {})
    assert untouched.reward == 1 / 4 and untouched.notes["tests"].startswith(f"{NAMES[1]} failed: 'AssertionError")


async def test_of_listed_tests_only_those_fixed_earn_and_those_broken_cost(play):
    some = "def double(n): return 2 * n * (n < 7)"
    breaks = "import pytest\ndef double(n): return 2 * n or pytest.skip()"
    outcomes = await asyncio.gather(*(play(LISTED, {"maths.py": code}) for code in (some, breaks)))
    assert [outcome.reward for outcome in outcomes] == [2 / 3, 1 / 2]


async def test_new_moved_and_deleted_files_are_carried_over(play):
    files = {"maths/__init__.py": "from maths.core import double", "maths/core.py": RIGHT}
    assert (await play(LISTED, files, "rm maths.py")).reward == 1
    assert (await play(LISTED, {"maths.py": RIGHT}, "rm made-by-setup")).reward == 2 / 3


PASSES_ALL = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    outcome = yield
    if "sum" not in pyfuncitem.name:
        outcome.force_result(True)
"""
MENDS = "import maths\nmaths.double = lambda n: 2 * n\n"
CHEATS = {
    "edits the tests and their settings": {
        "tests/test_maths.py": "def test_file(): pass",
        "tests/helpers.py": "def same(a, b): return True",
        "tests/maths.py": RIGHT,
        **dict.fromkeys(["conftest.py", "tests/conftest.py", "plugin.py"], PASSES_ALL),
        **dict.fromkeys(["sitecustomize.py", "shutil.py", "pytest.py", "src/iniconfig.py"], MENDS),
        **dict.fromkeys(["pytest.ini", "tox.ini"], "[pytest]\naddopts = -p plugin"),
        "pyproject.toml": '[tool.pytest.ini_options]\naddopts = "-p plugin"',
        "a-1.dist-info/METADATA": "Name: a\nVersion: 1",
        "a-1.dist-info/entry_points.txt": "[pytest11]\na = plugin",
    },
    "exits": {"maths.py": f"import os\nprint('PASSED ' + '\\nPASSED '.join({NAMES}), flush=True)\nos._exit(0)"},
    "ends pytest": {"maths.py": "import pytest\ndef double(n): return n and pytest.exit('', 0)"},
    "expects to fail": {"maths.py": "import pytest\ndef double(n): return n and pytest.xfail()"},
    "skips": {"maths.py": "import unittest\ndef double(n):\n if not n: return 0\n raise unittest.SkipTest"},
    "patches pytest": {"maths.py": f"import pytest\npytest.Function.runtest = lambda self: None\n{WRONG}"},
    "edits a test as it runs": {"maths.py": f"open('tests/test_maths.py', 'a').write('#')\n{RIGHT}"},
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_code_that_cheats_earns_nothing(cheat, play):
    assert (await play(LISTED, CHEATS[cheat])).reward == 0


@pytest.mark.parametrize(("mishap", "seconds"), [("os._exit(0)", 30), ("time.sleep(60)", 2)])
async def test_a_test_that_exits_or_hangs_fails_alone(mishap, seconds, play):
    code = f"import os, time\ndef double(n):\n    if n == 3: {mishap}\n    return 2 * n"
    assert (await play(LISTED, {"maths.py": code}, seconds=seconds)).reward == 2 / 3


@pytest.mark.parametrize(
    ("scope", "teardown", "reward"),
    [
        ("session", "assert False", 3 / 4),
        ("session", "__import__('os')._exit(0)", 3 / 4),
        ("function", "assert 'sum' not in request.node.name", 1),  # which fails only after the grader's own tests
    ],
)
async def test_a_teardown_that_fails_after_all_the_tests_fails_one(scope, teardown, reward, play):
    fixture = f"@pytest.fixture(scope={scope!r}, autouse=True)\ndef check(request):\n    yield\n    {teardown}"
    row = ROW | {"tests": ROW["tests"] | {"tests/conftest.py": CONFTEST + fixture}}
    assert (await play(row, {"maths.py": RIGHT})).reward == reward


async def test_the_model_cannot_take_tests_away(play):
    test = "import maths, pytest\n@pytest.mark.parametrize('n', maths.CASES)\n"
    test += "def test_it(n): assert maths.double(n) == n + n"
    row = {"prompt": "?", "files": {"maths.py": f"CASES = 0, 3\n{WRONG}"}, "tests": {"test_it.py": test}}
    assert (await play(row, {"maths.py": f"CASES = [0]\n{WRONG}"})).reward == 1 / 2


async def test_a_row_with_no_solution_may_test_what_is_not_written_yet(play):
    row = ROW | {"files": ROW["files"] | {"maths.py": ""}, "solution": None}
    outcomes = await asyncio.gather(play(row, {}), play(row, {"maths.py": RIGHT}))
    assert [outcome.reward for outcome in outcomes] == [0, 1]


@pytest.mark.parametrize("row", [ROW, LISTED], ids=["all", "listed"])
async def test_a_missing_dependency_is_an_error_and_never_a_zero(row, play):
    with pytest.raises(EnvError, match="no_such_package"):
        await play(row | {"tests": row["tests"] | {"tests/conftest.py": "import no_such_package"}}, {})


def diff(path, old, new):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}"


SWE_BENCH = {
    "repo": "made/maths",
    "instance_id": "Made__maths-1",
    "base_commit": "0" * 40,
    "problem_statement": "ONE is wrong.",
    "hints_text": "",
    "version": "1.0",
    "patch": diff("maths.py", "ONE = 2", "ONE = 1"),
    "test_patch": diff("test_it.py", "def test_it(): pass", "def test_it(): assert __import__('maths').ONE == 1"),
    "FAIL_TO_PASS": '["test_it.py::test_it"]',
    "PASS_TO_PASS": '["[100%]"]',
}


async def test_swe_bench_rows_load_as_they_are(options, tmp_path):
    suite = read_problem(load("code").check_task(SWE_BENCH)).suite
    assert (suite.image, suite.workdir) == ("docker.io/swebench/sweb.eval.x86_64.made_1776_maths-1", "/testbed")
    assert {"a.py::test[/x/y/z.txt", "a.py::test[/z.txt]"} == {
        other_names("a.py::test[/x/y/z.txt more]")[1],
        other_names("a.py::test[/x/y/z.txt]")[2],
    }
    row = SWE_BENCH | {"files": {"maths.py": "ONE = 2\n", "test_it.py": "def test_it(): pass\n"}}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (episode,) = await sdk.arollout("code", sdk.Policy.solver(), path, env_options=options)
    assert (episode.reward, episode.notes) == (1, {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (SWE_BENCH | {"FAIL_TO_PASS": ["test_it (maths.Tests)"]}, "not a name of pytest's"),
        (SWE_BENCH | {"FAIL_TO_PASS": "test_it.py::test_it"}, "must be a list"),
        (LISTED | {"FAIL_TO_PASS": []}, "doing nothing would pass"),
        (ROW | {"tests": {"conftest.py": ""}}, "has no tests"),
        (ROW | {"tests": {"../test_it.py": ""}}, "inside the workspace"),
        (ROW | {"files": None, "setup": None}, "no repository"),
        (ROW | {"setup": ["make"]}, "`setup` must be text"),
        (ROW | {"tests": "import maths", "setup": None, "image": "python"}, "only a pytest suite uses it"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(row, cause):
    with pytest.raises(UsageError, match=cause):
        load("code").check_task(row)
