"""Runs hidden tests. This file is a program for the sandbox's own Python, which is given only two other files of
tokengym's: `peer.py` and `shared.py`.

The tests and the model's code never share a process. What a test imports from the repository runs in a child, which
was forked before the tests were read. So the model's code can neither read a test nor decide a comparison, and
if it exits, the test that needs it fails.

Each script has a new pair of such processes. `hidden_tests.py` starts this program and reads its reports.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import functools
import glob
import hmac
import importlib
import inspect
import itertools
import json
import os
import random
import re
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tokengym.environments.code.peer import ENDED, Handle, Peer, serve_repository, tests_peer


def importer(peer: Peer, modules: list[str], lacking: list[str]) -> Callable[..., Any]:
    """Return a script's `__import__`, which takes `modules` from the other process and notes what is `lacking` here."""

    def import_(name: str, scope: Any = None, _: Any = None, wanted: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if top not in modules:
            try:
                return __import__(name, scope, None, wanted, level)
            except ModuleNotFoundError:
                lacking.append(name)
                raise
        module = peer.ask("import", name)
        if not wanted:
            return peer.ask("import", top)
        if "*" in wanted:  # it must not replace what the test relies on, such as `sorted` or `math`
            wanted = [key for key in peer.ask("dir", module) if key not in scope and not hasattr(builtins, key)]
        found = {
            key: getattr(module, key) if hasattr(module, key) else peer.ask("import", f"{name}.{key}") for key in wanted
        }
        return types.SimpleNamespace(**found)

    return import_


class ScriptRun:
    """Runs a script, and then each of its cases: its `test_` functions and the methods of its test classes.

    As under pytest, the cases of one script share a process. The first `decided` of them were run by an earlier judge.
    """

    def __init__(self, peer: Peer, decided: int, report: Callable[[str, Any], None]) -> None:
        self.peer, self.decided, self.report = peer, decided, report
        self.lacking: list[str] = []

    def run(self, source: str, modules: list[str]) -> None:
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(script)["__builtins__"] = {**vars(builtins), "__import__": importer(self.peer, modules, self.lacking)}
        functions: list[Callable[[], None]] = []
        methods: list[Any] = []

        def load() -> None:
            try:
                exec(compile(without_runner(source), "<hidden test>", "exec"), vars(script))
            except SystemExit as leaving:
                if leaving.code:
                    raise
            functions.extend(test_functions(script))
            if unittest := sys.modules.get("unittest"):
                methods.extend(cases_of(unittest.defaultTestLoader.loadTestsFromModule(script)))

        if failure := self.failure_of(load):
            self.report("script failed", failure)
            return
        if not (functions or methods):
            functions.append(lambda: None)  # the script is its own case, and has passed
        self.report("found", len(functions) + len(methods))
        for function in functions[self.decided :]:
            self.decide(self.failure_of(function))
        for _, of_one_class in itertools.groupby(methods[max(self.decided - len(functions), 0) :], type):
            self.run_unittest(list(of_one_class))

    def run_unittest(self, waiting: list[Any]) -> None:
        """Run one class's cases as a suite, so that `setUpClass` runs once, and decide each case as it ends."""
        unittest = sys.modules["unittest"]
        result = unittest.TestResult()

        def take_failure() -> str | None:
            traces = [trace for _, trace in result.errors + result.failures]
            result.errors, result.failures = [], []
            if self.lacking and any(f"No module named {self.lacking[-1]!r}" in trace for trace in traces):
                self.report("lacks", self.lacking[-1])
            return failed(traces[0].strip().splitlines()[-1]) if traces else None

        def on_end_of_case(_: object) -> None:
            if len(waiting) > 1:  # the last one also answers for `tearDownClass`
                waiting.pop(0)
                self.decide(take_failure())

        result.stopTest = on_end_of_case
        failure = self.failure_of(lambda: unittest.TestSuite(waiting).run(result)) or take_failure()
        for _ in waiting:  # all of them, if `setUpClass` has failed
            self.decide(failure)

    def failure_of(self, action: Callable[[], object]) -> str | None:
        try:
            action()
        except BaseException as error:
            if self.lacking and isinstance(error, ModuleNotFoundError) and error.name:
                self.report("lacks", self.lacking[-1])
            return failed(traceback.format_exception_only(type(error), error)[-1])
        return failed(ENDED) if self.peer.gone else None

    def decide(self, failure: str | None) -> None:
        self.report("case", failed(ENDED) if self.peer.gone else failure)
        if self.peer.gone:  # the remaining cases need a new process for the repository
            os._exit(1)


def failed(why: str) -> str:
    return f"failed: {why.strip()[:200]!r}"


def without_runner(source: str) -> ast.Module | str:
    """Take out the closing lines in which a script runs its own tests, since those would stop at the first failure."""
    if not re.search(r"\btest\w*\(\)|test\.main\(", source):  # which spares a large suite a slow conversion
        return source
    tree = ast.parse(source)
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test")]
    runners = ("unittest.main(", "pytest.main(", "print('", *(f"{name}()" for name in functions))
    body = tree.body
    if isinstance(body[-1], ast.If) and ast.unparse(body[-1].test) == "__name__ == '__main__'":
        body = body[-1].body
    for index in reversed(range(len(body))):
        statement = body[index]
        if not (isinstance(statement, ast.Expr) and is_runner(statement.value, runners)):
            break
        body[index] = ast.copy_location(ast.Pass(), statement)
    return tree


def is_runner(call: ast.expr, runners: tuple[str, ...]) -> bool:
    return sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1 and ast.unparse(call).startswith(runners)


def test_functions(script: types.ModuleType) -> Iterator[Callable[[], None]]:
    """Yield a script's `test_` functions, and the methods of its test classes that are not unittest's."""
    for name, value in list(vars(script).items()):
        if name.startswith("test") and is_test(value):
            yield functools.partial(call_test, value)
        elif name.startswith("Test") and type(value) is type and not hasattr(value, "assertEqual"):
            for method in dir(value):
                if method.startswith("test") and is_test(getattr(value(), method)):
                    yield functools.partial(call_method, value, method)


def cases_of(suite: Any) -> Iterator[Any]:
    for item in suite:
        yield from cases_of(item) if hasattr(item, "__iter__") else [item]


def is_test(value: Any) -> bool:
    """A function that takes arguments is a helper of the script's: a row in which nothing calls it is refused."""
    if type(value) is Handle or not callable(value):
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    return True


def call_method(kind: type, method: str) -> None:
    instance = kind()
    call_test(getattr(instance, "setup_method", None))
    try:
        call_test(getattr(instance, method))
    finally:
        call_test(getattr(instance, "teardown_method", None))


def call_test(test: Any) -> None:
    if not is_test(test):
        return
    if type(result := test()) is types.CoroutineType:
        importlib.import_module("asyncio").run(result)
    elif type(result) is types.GeneratorType:
        list(result)


def in_child(work: Callable[[], None]) -> int:
    """Fork a process that does `work` with no input or output, and return its number."""
    if pid := os.fork():
        return pid
    try:
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in 0, 1, 2:
            os.dup2(nothing, stream)
        random.seed(0)  # so that a test which draws its inputs gives the same verdict each time
        work()
    finally:
        os._exit(0)


def start_repositories(count: int) -> list[tuple[int, socket.socket]]:
    """Fork a process for each script's imports from the repository. Each waits to be asked for one."""
    started: list[tuple[int, socket.socket]] = []

    def serve() -> None:
        for channel in [ours, *(channel for _, channel in started)]:
            channel.close()
        serve_repository(theirs)

    for _ in range(count):
        ours, theirs = socket.socketpair()
        started.append((in_child(serve), ours))
        theirs.close()
    return started


def run_script(test: dict[str, Any], modules: list[str], channel: socket.socket) -> Iterator[list[Any]]:
    """Run a script in a child and yield its reports. The last is `finished`, unless the child ended early."""
    reading, writing = os.pipe()

    def work() -> None:
        def report(kind: str, value: Any) -> None:
            os.write(writing, json.dumps([kind, value]).encode() + b"\n")

        ScriptRun(tests_peer(channel), test["decided"], report).run(test["source"], modules)
        report("finished", None)

    pid = in_child(work)
    os.close(writing)
    channel.close()
    with open(reading) as reports:
        yield from map(json.loads, reports)
    os.waitpid(pid, 0)


def traces() -> set[Any]:
    """Return what a script could leave behind for the next: the processes, and the files with their times of change."""
    paths = [os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp")]
    for folder, _, names in os.walk("."):
        paths += [folder, *(os.path.join(folder, name) for name in names)]
    changes = {(path, os.lstat(path).st_ctime_ns) for path in paths if os.path.lexists(path)}
    return {*glob.glob("/proc/[0-9]*"), *changes}


def main() -> NoReturn:
    """Print a line for each report, signed with a key that no process of the repository's can know."""
    getattr(sys, "set_int_max_str_digits", int)(0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: others of this user may not read this process
    count, sys.argv = int(sys.argv[1]), ["tests"]
    repositories = start_repositories(count)
    job, lines = json.load(sys.stdin), itertools.count()

    def report(*parts: Any) -> None:
        text = json.dumps(parts)
        print(hmac.new(job["key"].encode(), f"{next(lines)} {text}".encode(), "sha256").hexdigest(), text, flush=True)

    at_first, has_failed = traces(), False
    report(0, "begun", None)
    for number, (pid, channel) in enumerate(repositories):
        kind = None
        for kind, value in run_script(job["tests"][number], job["modules"], channel):
            report(number, kind, value)
            has_failed |= isinstance(value, str)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        if kind != "finished":
            os._exit(1)
        if number + 1 < count and not traces() <= at_first:
            break
    os._exit(has_failed)  # by the status, the sandbox knows to distrust a failure on a nearly full disk


if __name__ == "__main__":
    this = sys.modules["__main__"]  # kept alive, since each test takes its place
    main()
