"""Runs hidden tests. This file is a program for the sandbox's own Python, so it imports nothing of tokengym's.

The tests and the model's code never share a process. What a test imports from the repository runs in a child, which
was forked before the tests were read. Plain values cross as copies, and all else as handles. So the model's code can
neither read a test nor decide a comparison, and if it exits, the test that needs it fails.

Each script has a new pair of such processes. `hidden_tests.py` starts this program and reads its reports.
"""

from __future__ import annotations

import ast
import base64
import builtins
import collections
import contextlib
import ctypes
import datetime
import decimal
import fractions
import functools
import glob
import hmac
import importlib
import inspect
import io
import itertools
import json
import operator
import os
import pathlib
import pickle
import random
import re
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

OF_ITEMS: dict[Any, Any] = {
    **dict.fromkeys((list, tuple, set, frozenset), iter),
    **dict.fromkeys((dict, collections.OrderedDict), operator.methodcaller("items")),
}
PLAIN: dict[Any, Any] = {
    **OF_ITEMS,
    **dict.fromkeys((slice, range), operator.attrgetter("start", "stop", "step")),
    **dict.fromkeys((bytes, bytearray), lambda value: [value.hex()]),
    **dict.fromkeys((complex, decimal.Decimal, fractions.Fraction, pathlib.PosixPath), lambda value: [str(value)]),
    **dict.fromkeys((datetime.datetime, datetime.date, datetime.time), lambda value: [value.isoformat()]),
    datetime.timedelta: operator.attrgetter("days", "seconds", "microseconds"),
    collections.Counter: lambda value: [dict(value)],
    collections.defaultdict: lambda value: [value.default_factory, dict(value)],
    collections.deque: lambda value: [list(value), value.maxlen],
}
"""For each class that crosses as a copy, the parts from which the copy is `made`."""
CLASSES = {kind.__name__: kind for kind in (*PLAIN, bool, int, float, str)}
OF_ONE: dict[str, Any] = {f.__name__: f for f in (getattr, setattr, len, iter, next, bool, str, repr, hash)}
OF_ONE |= {"getitem": operator.getitem, "setitem": operator.setitem, "contains": operator.contains}
OF_TWO = {name: getattr(operator, name) for name in "eq lt le gt ge add sub mul truediv".split()}  # noqa: SIM905
ENDED = "The repository's code ended its process."


class Gone(BaseException):
    """The other process has ended, or says what makes no sense. A test's `except Exception` does not hide it."""


class BuiltInPickler(pickle.Pickler):
    """Writes numbers, text and the built-in containers of them. Python asks `reducer_override` about all else."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError


class BuiltInUnpickler(pickle.Unpickler):
    """Reads only what `BuiltInPickler` writes. A pickle that can name no class or function can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError


class Peer:
    """One end of the conversation. The tests' end calls and iterates what it has lent, and does nothing else."""

    def __init__(self, channel: socket.socket, operations: dict[str, Any]) -> None:
        self.stream, self.operations = channel.makefile("rw"), operations
        self.lent: dict[int, Any] = {}
        self.borrowed: dict[int, Handle] = {}
        self.errors: dict[str, type] = {}
        self.gone = False

    def ask(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        self.send("ask", operation, self.encode(arguments), self.encode(keywords))
        outcome, value, afterwards = self.serve()
        for given, changed in zip(arguments, afterwards):  # noqa: B905 - a call may change its arguments in place
            if type(given) is type(changed) and issubclass(type(given), (list, dict, set)) and given != changed:
                given.clear()
                (given.extend if isinstance(given, list) else given.update)(changed)
        if outcome == "raised":
            raise value[0](*value[1])
        return value

    def serve(self) -> Any:
        """Do what is asked, until an answer comes."""
        while True:
            try:
                kind, name, first, second = json.loads(self.stream.readline())
                first, second = self.decode(first), self.decode(second)
            except Exception:
                self.gone = True
                raise Gone(ENDED) from None
            if kind == "answer":
                return name, first, second
            try:
                answer = "gave", self.encode(self.operations[name](*first, **second))
            except Exception as error:
                answer = "raised", self.encode((type(error), error.args))
            self.send("answer", *answer, self.encode(first if name == "call" else ()))

    def send(self, *message: Any) -> None:
        try:
            print(json.dumps(message), file=self.stream, flush=True)
        except OSError:
            self.gone = True
            raise Gone(ENDED) from None

    def encode(self, value: Any) -> Any:
        if type(value) is Handle:
            return ["yours", vars(value)["number"]]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        # JSON would take seconds and gigabytes for a huge number, or for a list of a million tuples.
        if type(value) in (list, tuple, dict, set) or (type(value) is int and value.bit_length() > 1024):
            with contextlib.suppress(pickle.PicklingError), io.BytesIO() as file:
                BuiltInPickler(file, protocol=4).dump(value)
                return ["pickled", base64.b64encode(file.getvalue()).decode()]
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, type) and issubclass(value, Exception):
            return ["error", [f"{kind.__module__}.{kind.__name__}" for kind in value.__mro__[::-1]]]
        if type(value) is type and value in CLASSES.values():
            return ["class", value.__name__]
        kind = plain_class(value)
        # A subclass has methods and fields of its own, which a handle keeps where they can be asked for.
        if kind and (kind is type(value) or "getattr" not in self.operations):
            return [kind.__name__, *map(self.encode, PLAIN[kind](value))]
        self.lent[id(value)] = value
        return ["mine", id(value), kind and kind.__name__]

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, *parts = value
        if name == "mine":
            return self.borrowed.setdefault(parts[0], Handle(self, parts[0], CLASSES.get(parts[1], Handle)))
        if name in ("yours", "class"):
            return self.lent[parts[0]] if name == "yours" else CLASSES[parts[0]]
        if name == "pickled":
            return BuiltInUnpickler(io.BytesIO(base64.b64decode(parts[0]))).load()
        if name == "error":
            return self.error_class(parts[0])
        return made(CLASSES[name], *map(self.decode, parts))

    def error_class(self, lineage: list[str]) -> type:
        kind: type = Exception
        for name in lineage:
            built_in = getattr(builtins, name.removeprefix("builtins."), None)
            if not isinstance(built_in, type):
                kind = self.errors.setdefault(name, type(name.rpartition(".")[2], (kind,), {}))
            elif issubclass(built_in, Exception):
                kind = built_in
        return kind


def plain_class(value: Any) -> Any:
    return next((kind for kind in type(value).__mro__ if kind in PLAIN), None)


def made(kind: Any, *parts: Any) -> Any:
    read = getattr(kind, "fromisoformat", None) or getattr(kind, "fromhex", kind)
    return kind(parts) if kind in OF_ITEMS else read(*parts)


class Handle:
    """An object of the other process. It is never shown a plain value to compare itself with, or to do arithmetic with.

    Where its `kind` is a plain class, as a named tuple's is, a copy does that in its place.
    """

    def __init__(self, peer: Peer, number: int, kind: type) -> None:
        vars(self).update(peer=peer, number=number, __class__=kind)

    def __getattribute__(self, name: str) -> Any:
        if name == "__dict__":
            return object.__getattribute__(self, name)
        return vars(self)[name] if name == "__class__" else vars(self)["peer"].ask("getattr", self, name)


def _forwarded(name: str) -> Any:
    def method(self: Handle, /, *arguments: Any, **keywords: Any) -> Any:
        ask = vars(self)["peer"].ask
        if name not in OF_TWO or type(arguments[0]) is Handle:
            return ask(name, self, *arguments, **keywords)
        if self.__class__ is Handle:
            return NotImplemented
        return OF_TWO[name](made(self.__class__, *ask("parts", self)), *arguments)

    return method


for _name in {"call", "instancecheck", *OF_ONE, *OF_TWO} - {"getattr"}:
    setattr(Handle, f"__{_name}__", _forwarded(_name))


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def serve_repository(channel: socket.socket) -> None:
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    own: dict[str, Any]
    own = {"call": _call, "import": importlib.import_module, "dir": dir, "instancecheck": lambda a, b: isinstance(b, a)}
    own["parts"] = lambda value: list(PLAIN[plain_class(value)](value))
    Peer(channel, {**OF_ONE, **OF_TWO, **own}).serve()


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

        peer = Peer(channel, {"call": _call, "iter": iter, "next": next})
        ScriptRun(peer, test["decided"], report).run(test["source"], modules)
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
