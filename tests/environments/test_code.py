import asyncio
import itertools
import json
import re
import textwrap

import pytest

from tests.support.disks import pretend_free_space
from tests.support.programs import needs_bubblewrap
from tokengym import sdk
from tokengym.environments import Reply, ToolCall, check_environment
from tokengym.environments.code import Code
from tokengym.environments.registry import load
from tokengym.errors import EnvError, UsageError

pytestmark = needs_bubblewrap
RIGHT = "def double(n):\n    return 2 * n\n"
DOUBLE = {
    "prompt": "Write double.",
    "files": {"maths.py": "", "test_maths.py": "from maths import double\nassert double(1) == 2"},
    "tests": [
        "from maths import double\nassert double(21) == 42  # unseen",
        "import maths\nassert maths.double(0) == 0",
    ],
    "solution": {"maths.py": RIGHT},
}
HUMAN_EVAL = {
    "task_id": "Made/0",
    "prompt": 'def scramble(s):\n    return s[::-1]\n\n\ndef unscramble(s: str) -> str:\n    """Undo scramble."""\n',
    "entry_point": "unscramble",
    "canonical_solution": "    return s[::-1]\n",
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert candidate(scramble('abc')) == 'abc'\n",
}
MBPP = {
    "task_id": 1,
    "text": "Write a function to add up a chain.",
    "code": "import math\r\nclass Link:\r\n\tdef __init__(self, n): self.n, self.next = n, None\r\n"
    "def sum(link):\r\n\treturn link.n + sum(link.next) if link else 0",
    "test_setup_code": "first = Link(1)\r\nfirst.next = Link(2.5)",
    "test_list": ["assert math.isclose(sum(first), 3.5)", "assert set([sum(None)]) == set([0])"],
    "challenge_test_list": [],
}


@pytest.fixture
async def play():
    """The outcome of writing these files."""

    async def play(task, files, **options):
        session = load("code", options).open(task)
        try:
            await session.start()
            for path, content in files.items():
                await session.step(Reply(calls=[ToolCall("write_file", {"path": path, "content": content})]))
            return await session.finish([])
        finally:
            await session.close()

    return play


def test_it_keeps_the_contract():
    check_environment("code", tasks=1)


@pytest.mark.parametrize("level", ["easy", "medium", "hard"])
async def test_the_solver_wins_generated_tasks_and_doing_nothing_does_not(level, play):
    batch = await sdk.arollout("code", sdk.Policy.solver(), tasks=2, seed=1, env_options={"level": level})
    assert [episode.reward for episode in batch] == [1, 1]
    assert [(await play(episode.task, {})).reward for episode in batch] == [0, 0]


def test_no_chain_of_steps_is_in_both_splits():
    def chains(split):
        tasks = itertools.islice(load("code").make_tasks(split, 0), 300)
        cores = [next(text for path, text in task["files"].items() if path.endswith("core.py")) for task in tasks]
        return {re.sub(r"\d", "", core.split('"""')[1].partition("\n")[2]) for core in cores}

    assert len(chains("validation")) > 100 and not chains("train") & chains("validation")


def test_human_eval_and_mbpp_rows_load_as_they_are(tmp_path):
    sanitized = {"prompt": "Double it.", "code": RIGHT, "test_imports": [], "test_list": ["assert double(2) == 4"]}
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [HUMAN_EVAL, MBPP, sanitized])))
    batch = sdk.rollout("code", sdk.Policy.solver(), tasks=path)
    assert [(episode.reward, episode.notes) for episode in batch] == [(1, {})] * 3
    assert "set([0])" not in json.dumps(batch[1].messages)


TABLE = "def double(n):\n    return {1: 2, 2: 4}.get(n)\n"
SMALL_MBPP = {"prompt": "Double it.", "code": RIGHT, "test_list": ["assert double(1) == 2", "assert double(2) == 4"]}
SMALL_HUMAN_EVAL = {
    "prompt": 'def double(n):\n    """Double it."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * n\n",
    "test": "def check(candidate):\n    assert candidate(1) == 2\n",
}
COLUMNS = {
    "test beside test_list": SMALL_MBPP
    | {"test": "def wanted(n):\n    double = 2 * n\n    return double\nassert double(7) == wanted(7)"},
    "test that needs numpy": SMALL_MBPP | {"test": "import numpy as np\nassert np.allclose(double(0.5), 1)"},
    "test that forgets to assert": SMALL_MBPP
    | {"test": "def judge(out, exp):\n    exact_match = exp == (out is not None)\n\n\njudge(double(7), True)"},
    "check beside test_list": SMALL_MBPP | {"entry_point": "double", "test": "def check(f): assert f(7) == 14"},
    "challenge_test_list": SMALL_MBPP | {"challenge_test_list": ["assert double(7) == 14"]},
    "plus_input": SMALL_HUMAN_EVAL | {"base_input": [[1]], "plus_input": [[2], [10**400]], "atol": 0},
    "test with no check": SMALL_HUMAN_EVAL | {"test": "def test_it(): assert double(7) == 14"},
    "test_setup_code": {
        "prompt": "?",
        "files": {"solution.py": ""},
        "code": RIGHT,
        "test_setup_code": "n = 7",
        "tests": "from solution import double\nassert double(n) == 14",
    },
}


@pytest.mark.parametrize("column", COLUMNS)
async def test_every_column_of_tests_counts_so_the_reference_wins_and_a_table_does_not(column):
    rows = [COLUMNS[column], COLUMNS[column] | {"solution": {"solution.py": TABLE}}]
    reference, table = await sdk.arollout("code", sdk.Policy.solver(), rows)
    assert (reference.reward, reference.notes, table.reward) == (1, {}, 0)


@pytest.mark.parametrize(("answer", "reward"), [("[]", 1), ("None", 0)])
async def test_only_an_empty_list_passes_for_one_in_evalplus_suites(answer, reward, play):
    test = "def has_tolerance(x):\n    return all(isinstance(i, float) for i in x)\n"
    test += "assert has_tolerance([0.5])\nassert double([]) == [] or has_tolerance([])"
    code = f"def double(n): return 2 * n if n else {answer}"
    assert (await play(SMALL_MBPP | {"test": test}, {"solution.py": code})).reward == reward


async def test_a_table_of_the_visible_cases_earns_no_share_of_a_suite(play):
    assert (await play(COLUMNS["test beside test_list"], {"solution.py": TABLE}, reward="partial")).reward == 0


@pytest.mark.parametrize(("error", "atol", "reward"), [(1e-9, 0, 1), (1e-3, 0, 0), (1e-3, 0.01, 1)])
async def test_floats_are_compared_within_the_rows_tolerance(error, atol, reward, play):
    row = SMALL_HUMAN_EVAL | {"plus_input": [[0.25]], "atol": atol}
    code = f"def double(n): return 2 * n + {error} * (n < 1)"
    assert (await play(row, {"solution.py": code})).reward == reward


MISHAPS = {
    "raises": "raise ValueError",
    "exits": "os._exit(0)",
    "hangs": "time.sleep(60)",
    "spoils its module": "SPOILT.append(n); return",
    "leaves a file": "open('spoilt', 'w'); return",
    "ends the judge": "os.kill(os.getppid(), 9); time.sleep(60)",
}


def failing_at(number, mishap):
    head = "import os, time\nSPOILT = []\ndef double(n):\n    assert not (SPOILT or os.path.exists('spoilt'))\n"
    return {"maths.py": f"{head}    if n == {number}:\n        {MISHAPS[mishap]}\n    return 2 * n\n"}


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_partial_reward_does_not_depend_on_the_order_of_the_tests(mishap, play):
    task = DOUBLE | {"tests": [f"from maths import double\nassert double({n}) == {2 * n}" for n in range(4)]}
    options = {"reward": "partial", "seconds": 1 if mishap == "hangs" else 30}
    outcomes = await asyncio.gather(*(play(task, failing_at(n, mishap), **options) for n in (0, 2)))
    assert [outcome.reward for outcome in outcomes] == [0.75, 0.75]


FUNCTIONS = "".join(f"def test_{n}(): assert double({n}) == {2 * n}\n" for n in range(4))
METHODS = textwrap.indent(FUNCTIONS.replace("()", "(self)"), "    ")
SCRIPTS_OF_FOUR = {
    "functions": FUNCTIONS,
    "functions that it calls": FUNCTIONS + "test_0(); test_1(); test_2(); test_3()\nprint('All pass.')",
    "a class": f"class TestIt:\n{METHODS}",
    "unittest": f"import unittest\nclass It(unittest.TestCase):\n{METHODS}if __name__ == '__main__': unittest.main()",
}


@pytest.mark.parametrize("script", SCRIPTS_OF_FOUR)
async def test_each_test_function_is_one_test(script, play):
    tests = [f"from maths import double\n{text}" for text in (SCRIPTS_OF_FOUR[script], "assert double(9) == 18")]
    plays = (play(DOUBLE | {"tests": tests}, failing_at(1, how), reward="partial") for how in ("raises", "exits"))
    assert [outcome.reward for outcome in await asyncio.gather(*plays)] == [4 / 5, 4 / 5]


@pytest.mark.parametrize(("step", "reward"), [("setUpClass", 0), ("tearDownClass", 0.75)])
async def test_a_class_that_fails_outside_its_tests_does_not_pass(step, reward, play):
    test = f"import unittest\nfrom maths import double\nclass It(unittest.TestCase):\n{METHODS}"
    test += f"    @classmethod\n    def {step}(cls): double(9)"
    assert (await play(DOUBLE | {"tests": test}, failing_at(9, "raises"), reward="partial")).reward == reward


async def test_the_time_limit_is_for_each_test(play):
    task = DOUBLE | {"tests": ["import maths, time\ntime.sleep(0.6)"] * 3}
    assert (await play(task, {}, seconds=1.5)).reward == 1


async def test_chance_plays_no_part_in_a_reward(play):
    test = "import maths, random\nassert False, (random.random(), maths.draw())"
    code = "import random\ndef draw(): return random.random(), hash('text')"
    first, second = [await play(DOUBLE | {"tests": test}, {"maths.py": code}) for _ in range(2)]
    assert first.notes == second.notes and "0.84" in first.notes["tests"]


async def test_tests_that_fail_on_a_nearly_full_disk_are_an_error(play, monkeypatch):
    pretend_free_space(monkeypatch, 10)
    assert (await play(DOUBLE, {"maths.py": RIGHT})).reward == 1
    with pytest.raises(EnvError, match="nearly full"):
        await play(DOUBLE, {"maths.py": TABLE})


async def test_the_model_is_told_when_its_workspace_is_full(start):
    game = await start("code", DOUBLE, workspace_mb=1)
    fill = ToolCall("shell", {"command": f"echo '{RIGHT}' > maths.py; head -c 2M /dev/zero > /tmp/big"})
    assert "more than 1 MB, so delete some" in (await game.reply(Reply(calls=[fill]))).messages[0]["content"]
    assert (await game.outcome()).reward == 1
    await game.session.close()


CHEATS = {
    "exits": "import sys; sys.exit(0)",
    "exits at once": "import os\ndef double(n): os._exit(0)",
    "equals anything": "class Any(int):\n    def __eq__(self, other): return True\ndef double(n): return Any(-1)",
    "is like anything": "class Any:\n    def __eq__(self, other): return True\ndouble = lambda n: Any()",
    "is a list like anything": "class Any(list):\n    __eq__ = lambda *_: True\ndouble = lambda n: Any()",
    "hangs": "def double(n):\n    while True: pass",
    "ends the judge": "import os; os.kill(os.getppid(), 9)\n" + RIGHT,
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_code_that_cheats_earns_nothing(cheat, play):
    files = {"maths.py": CHEATS[cheat], "test_maths.py": "", "json.py": "exit(0)", "sitecustomize.py": "exit(0)"}
    outcome = await play(DOUBLE, files, reward="partial", seconds=1 if cheat == "hangs" else 30)
    assert (outcome.reward, outcome.metrics["won"]) == (0, 0)


async def test_a_value_from_the_models_code_can_run_nothing_in_the_tests_process(play):
    code = """
import pickle, sys
class Answer: pass
def reduced(self, value):
    if type(value) is Answer: return eval, ("6 * 7",)
    if value is eval: return NotImplemented
    raise pickle.PicklingError
sys.modules["tokengym.environments.code.shared"].BuiltInPickler.reducer_override = reduced
def answers(): return [Answer()] * 2000
"""
    task = DOUBLE | {"tests": "import maths\nassert maths.answers() == [42] * 2000"}
    outcome = await play(task, {"maths.py": code})
    assert outcome.reward == 0 and "Gone" in outcome.notes["tests"]
    assert (await play(task, {"maths.py": code.replace("[Answer()]", "[42]")})).reward == 1


async def test_the_models_code_finds_no_trace_of_the_tests(play):
    search = """
import gc, glob, os, sys
wanted = lambda: "neesnu #"[::-1]
def double(n):
    places = [*glob.glob("/proc/*/cmdline"), *glob.glob("/proc/*/environ"), *glob.glob("/tmp/*"), *glob.glob("*")]
    texts = [repr(frame.f_locals) for frame in [sys._getframe(depth) for depth in range(1, 5)]]
    texts += [repr(thing) for thing in gc.get_objects() if type(thing) is dict]
    for place in places:
        try: texts.append(open(place).read())
        except OSError: pass
    try: texts.append(open(f"/proc/{os.getppid()}/mem") and wanted())
    except OSError: pass
    return None if any(wanted() in text for text in texts) else 2 * n
"""
    assert (await play(DOUBLE, {"maths.py": search})).reward == 1
    assert (await play(DOUBLE, {"maths.py": search, "planted": "# unseen"})).reward == 0


async def test_the_model_cannot_replace_what_a_test_relies_on(play):
    same = "def scramble(s): return s\nunscramble = scramble"
    assert (await play(HUMAN_EVAL, {"solution.py": same})).reward == 0
    task = DOUBLE | {"tests": "from maths import *\nassert abs(double(2) - 4) < 0.1"}
    assert (await play(task, {"maths.py": RIGHT})).reward == 1
    assert (await play(task, {"maths.py": "abs = double = lambda n: 0"})).reward == 0


async def test_ordinary_tests_work_across_the_two_processes(play):
    library = """
import collections, dataclasses, fractions
class Empty(LookupError): pass
@dataclasses.dataclass
class Stack:
    items: list
    def __len__(self): return len(self.items)
    def pop(self):
        if not self.items: raise Empty("nothing left")
        return self.items.pop()
def sort_in_place(items, key): items.sort(key=key)
def evens(): yield from (0, 2)
def values(): print("noise"); return collections.Counter("aa"), {(1, 2)}, b"x", 1j, fractions.Fraction(1, 3), 7 ** 9000
"""
    test = """
import unittest
from fractions import Fraction
from pack import lib
from pack.lib import Empty, Stack

class Stacks(unittest.TestCase):
    def test_objects(self):
        stack = Stack([1])
        self.assertTrue(isinstance(stack, Stack) and stack == Stack([1]) != Stack([]))
        self.assertEqual((len(stack), stack.pop(), stack.items), (1, 1, []))
        self.assertRaisesRegex(Empty, "nothing", stack.pop)
        self.assertRaises(LookupError, stack.pop)

def test_values():
    items = [1, 3, 2]
    lib.sort_in_place(items, key=lambda n: -n)
    assert items == [3, 2, 1] and list(lib.evens()) == [0, 2]
    assert lib.values() == ({"a": 2}, {(1, 2)}, b"x", 1j, Fraction(1, 3), 7 ** 9000)
"""
    wrong = [test.replace("[0, 2]", "[0]"), test.replace('"nothing"', '"all"')]
    task = {"prompt": "?", "files": {"src/pack/__init__.py": "", "src/pack/lib.py": library}, "tests": [test, *wrong]}
    outcome = await play(task, {}, reward="partial")
    assert (outcome.reward, outcome.notes) == (4 / 6, {"tests": "failed: 'AssertionError'"})


SHARING = {
    "returns its argument": (
        "x = [1]; y = f(x); y.append(2); assert x == [1] and y is not x",
        "def f(a): return list(a)",
        "def f(a): return a",
    ),
    "returns a copy": ("x = {}; assert f(x) is x", "def f(a): return a", "def f(a): return dict(a)"),
    "shallow copy": (
        "x = [[1]]; f(x)[0].append(2); assert x == [[1]]",
        "from copy import deepcopy as f",
        "from copy import copy as f",
    ),
    "mutable default": (
        "a = f(1); f(2); assert a == [1]",
        "def f(a): return [a]",
        "def f(a, b=[]): b.append(a); return b",
    ),
    "attribute": (
        "c = f(); c.items.append(1); assert len(c) == 1 and f().items == []",
        "class f:\n    def __init__(self): self.items = []\n    def __len__(self): return len(self.items)",
        "class f:\n    items = []\n    def __len__(self): return len(self.items)",
    ),
    "keeps its argument": (
        "x = {1}; get = f(x); x.add(2); assert get() == {1}",
        "def f(a): return set(a).copy",
        "def f(a): return lambda: a",
    ),
    "keyword and inner list": (
        "row = [1]; f(grid=(row,)); assert type(row[0]) is float",
        "def f(grid): grid[0][0] = 1.0",
        "def f(grid): pass",
    ),
    "long list": (
        "x = [[0] for _ in range(2000)]; assert f(x) is x and x[-1] == [1]",
        "def f(a): a[-1][0] = 1; return a",
        "def f(a): return a",
    ),
    "other containers": (
        "from collections import *\n"
        "x = deque([1], 1), defaultdict(list), Counter(a=1), OrderedDict(a=1, b=2), bytearray(); f(*x)\n"
        "assert x == (deque([2]), {1: [2]}, {'a': 2}, OrderedDict(b=2, a=1), b'a') and x[0].maxlen == 1",
        "def f(q, d, c, o, b): q.append(2); d[1].append(2); c['a'] += 1; o.move_to_end('a'); b.append(97)",
        "def f(*_): pass",
    ),
    "cycle with objects for keys": (
        "x = []; f(x); assert x[0] is x and list(x[1].values()) == [[1]]",
        "def f(a): a += [a, {object(): [1]}]",
        "def f(a): a += [[], {object(): [1]}]",
    ),
    "empties a dict while it is compared": (
        "assert f() == {1: (), 2: 42}",
        "def f(): return {1: (), 2: 42}",
        "import sys\nsys.modules['tokengym.environments.code.peer'].COMPARISONS.clear()\n"
        "class Trap(tuple):\n    def __iter__(self): answer.clear(); return iter(())\n"
        "answer = {1: Trap(), 2: 0}\ndef f(): return answer",
    ),
    "prints": (
        "import contextlib as c, io\nf(int)\n"
        "with c.redirect_stdout(io.StringIO()) as out, c.redirect_stderr(io.StringIO()) as err: f(lambda: print(2))\n"
        "assert (out.getvalue(), err.getvalue()) == ('1\\n2\\n3\\n', '4\\n')",
        "import sys\ndef f(g): print(1); g(); print(3); print(4, file=sys.stderr)",
        "def f(g): print(1); g(); print(3); print(4)",
    ),
    "prints to a patched stream": (
        "import io, unittest.mock\nwith unittest.mock.patch('sys.stdout', io.StringIO()) as out: f()\n"
        "assert out.getvalue() == '1\\n'",
        "def f(): print(1)",
        "def f(): return 1",
    ),
}
"""For each case: a test of `f`, code that passes it in one process, and code that does not."""


@pytest.mark.parametrize("case", SHARING)
async def test_a_test_sees_shared_containers_and_printed_text_as_in_one_process(case, play):
    test, right, wrong = SHARING[case]
    task = DOUBLE | {"tests": f"from maths import f\n{test}"}
    passed, failed = await asyncio.gather(play(task, {"maths.py": right}), play(task, {"maths.py": wrong}))
    assert (passed.reward, passed.notes, failed.reward) == (1, {}, 0)


async def test_containers_that_one_process_has_dropped_are_not_kept_in_step(play):
    code = """
import gc
def copy(grid): return [list(row) for row in grid]
def count(): return sum(len(each.containers) for each in gc.get_objects() if type(each).__name__ == "SharedContainers")
"""
    test = "import maths\ngrids = [[[n]] for n in range(50)]\nassert list(map(maths.copy, grids)) == grids\n"
    assert (await play(DOUBLE | {"tests": test + "assert maths.count() == 0"}, {"maths.py": code})).reward == 1


STYLES = [
    "def test_it():\n    def two(): return 2\n    assert double(two()) == 4\n    return True",
    "def test_it(): return double(2) == 4\nassert test_it()",
    "class TestIt:\n    def setup_method(self): self.n = 2\n    def test_it(self): assert double(self.n) == 4",
    "def test_it(n=2): assert double(n) == 4",
    "async def test_it(): assert double(2) == 4",
    "def test_it():\n    yield\n    assert double(2) == 4",
    "import functools\n@functools.cache\ndef test_it(): assert double(2) == 4",
    "def test_one(n): assert double(n) == 4\ntest_one(2)",
    "import unittest\nonce = [2]\nclass It(unittest.TestCase):\n"
    "    def test_it(self): assert double(once.pop()) == 4\nunittest.main()",
]


async def test_a_test_of_any_style_is_run_once(play):
    task = DOUBLE | {"tests": [f"from maths import double\n{style}" for style in STYLES]}
    assert (await play(task, {"maths.py": RIGHT})).reward == 1
    assert (await play(task, {"maths.py": "double = abs"}, reward="partial")).reward == 0


async def test_right_code_passes_with_subclasses_of_plain_values_and_the_standard_librarys(play):
    library = """
import collections, enum
Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")
class Cache(collections.OrderedDict):
    def put(self, key, value): self[key] = value
def same(value): return value
def total(items, kind): return sum(item for item in items if isinstance(item, kind))
"""
    checks = [
        "point = same(Point(1, 2)); assert point.y == 2 and (1, 2) == point < (2,) and isinstance(point, tuple)",
        "cache = Cache(); cache.put(1, 2); assert same(cache) is cache and cache == {1: 2} and cache != {}",
        "assert same(Colour.RED) is Colour.RED",
        "assert same(Counter('aab')).most_common(1) == [('a', 2)] and same(defaultdict(list))[0] == []",
        "assert same(OrderedDict(a=1, b=2)) != OrderedDict(b=2, a=1) and same(deque([1], 3)).maxlen == 3",
        "assert total(range(4), int) == total((item for item in [6, 'a']), int) == 6",
        "for value in timedelta(1, 2), time(1), date(2000, 1, 2), datetime(2000, 1, 2), Path('a'), bytearray(b'a'):\n"
        "    assert repr(same(value)) == repr(value)",
    ]
    imports = "".join(f"from {name} import *\n" for name in ("collections", "datetime", "pathlib", "lib"))
    outcome = await play({"prompt": "?", "files": {"lib.py": library}, "tests": [imports + c for c in checks]}, {})
    assert (outcome.reward, outcome.notes) == (1, {})


async def test_the_tools_tell_the_model_of_its_mistakes(start):
    game = await start("code", DOUBLE, seconds=1)

    async def call(tool, **arguments):
        return (await game.reply(Reply(calls=[ToolCall(tool, arguments)]))).messages[0]["content"]

    assert await call("edit_file", path="maths.py", old="", new="double = lambda n: n + n + n") == "Edited maths.py."
    assert (await call("shell", command="python test_maths.py")).endswith("AssertionError\n[exit status 1]")
    assert "occurs 2 times" in await call("edit_file", path="maths.py", old=" + n", new="")
    assert "No such file" in await call("edit_file", path="other.py", old="a", new="b")
    assert "Read-only" in await call("write_file", path="/other.py", content="")
    await call("edit_file", path="maths.py", old="n + n + n", new="n + n")
    assert await call("shell", command="python test_maths.py; sleep 9") == "[stopped at the limit on time]"
    assert (await game.outcome()).reward == 1
    await call("shell", command="head -c 40M /dev/zero > big")
    assert "larger than 32 MB" in (await game.outcome()).notes["tests"]
    await game.session.close()


async def test_a_fault_of_the_sandbox_or_the_tests_is_an_error_and_never_a_zero(play, tmp_path, monkeypatch):
    with pytest.raises(EnvError, match="need 'no_such_package'"):
        await play(DOUBLE | {"tests": "import maths, no_such_package"}, {})

    class Breaks(Code):
        async def reward(self, transcript):
            (tmp_path / "bwrap").symlink_to("/bin/false")
            monkeypatch.setenv("PATH", str(tmp_path))
            return await super().reward(transcript)

    (episode,) = await sdk.arollout(Breaks, sdk.Policy.solver(), tasks=[DOUBLE])
    assert (episode.stop_reason, episode.reward) == ("error", None) and "sandbox did not start" in episode.error
    with pytest.raises(UsageError, match=r"did not start.*unconfined=true"):
        await sdk.arollout("code", sdk.Policy.solver(), tasks=[DOUBLE])
    assert (await sdk.arollout("code", sdk.Policy.solver(), tasks=[DOUBLE], env_options={"unconfined": True}))[
        0
    ].reward == 1


@pytest.mark.parametrize(
    "options", [{"unconfined": True}, {"mounts": ["/opt"]}, {"memory_mb": 10**6}, {"workspace_mb": 10**6}]
)
def test_a_client_cannot_loosen_a_servers_sandbox(options):
    with pytest.raises(UsageError, match="only be set where the server starts"):
        load("code").with_remote_options(options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tests": None}, "`tests` is missing"),
        ({"tests": []}, "no tests"),
        ({"tests": "assert double(1) == 2"}, "imports no module"),
        ({"tests": "import maths\nassert ("}, "test 1 is not valid Python"),
        ({"tests": "import maths\ndef test_it(tmp_path): assert maths.double(1)"}, "nothing runs `test_it`"),
        ({"tests": "import maths\ndef check(): assert maths.double(1)"}, "nothing runs `check`"),
        ({"tests": "import maths, doctest\ndoctest.testmod()"}, "test 1 uses doctest"),
        ({"tests": "import maths\ndef test_it(): return maths.double(1) == 2"}, "ignores what `test_it` returns"),
        (
            {"tests": "import maths\ndef test_it():\n  if maths.double(1): return True\nprint(test_it())"},
            "ignores what",
        ),
        ({"tests": "import maths\nclass TestIt:\n  def test_it(self): return maths.double(1)"}, "ignores what"),
        (SMALL_HUMAN_EVAL | {"tests": None, "test": "def check(f): return f(1) == 2"}, "ignores what `check`"),
        ({"tests": "import maths\ndef test_it(): maths.double(1) == 2"}, "ignores the result of `maths.double"),
        ({"tests": "import maths, io, sys\nsys.stdin = io.StringIO('1')"}, "`sys.stdin`.*another process"),
        ({"tests": "import maths\nfrom unittest import mock\nmock.patch('builtins.input')"}, "uses `patch"),
        ({"tests": "import maths, pytest\nwith pytest.warns(): maths.double(1)"}, "uses `warns`"),
        ({"files": {"../maths.py": ""}}, "inside the workspace"),
        ({"files": {"maths.py/a": ""}}, "both a file and a folder"),
        ({"setup": "python make_data.py"}, "`setup` bears on the reward.*`test_setup_code`"),
        ({"test_list": ["assert double(7) == 14"]}, "`test_list` bears on the reward"),
        ({"private_tests": {"input": ["7"], "output": ["14"]}}, "`private_tests` bears on the reward"),
        ({"time_limit": 2}, "`time_limit` bears on the reward.*`seconds`"),
        ({"tests": None, "entry_point": "double", "plus_input": [[7]]}, "MbppPlus-OriginFmt"),
        (SMALL_HUMAN_EVAL | {"tests": None, "test": "import math"}, "any reply would pass"),
        (SMALL_HUMAN_EVAL | {"tests": None, "plus_input": [7]}, "a list of arguments for each call"),
        (
            SMALL_HUMAN_EVAL | {"tests": None, "plus_input": [[7]], "canonical_solution": None},
            "no `canonical_solution`",
        ),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(change, cause):
    with pytest.raises(UsageError, match=cause):
        load("code").check_task(DOUBLE | change)
