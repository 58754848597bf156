"""Lets a test use the repository's code, which runs in another process. This file is a part of `judge.py`.

Plain values cross as copies, and all else as handles. Each message also says how the copies of lists, dicts and sets
have changed, so that both processes see the same contents.
"""

from __future__ import annotations

import base64
import builtins
import collections
import contextlib
import datetime
import decimal
import fractions
import importlib
import io
import json
import operator
import os
import pathlib
import socket
import sys
from typing import Any

from tokengym.environments.code.shared import MOST_ITEMS, MUTABLE, BuiltInUnpickler, SharedContainers, items_of, pickled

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
COMPARISONS = {"eq", "bool", "hash", "parts"}
"""These may change no container. A dict that is emptied halfway through a comparison would pass for equal."""
SCALARS = {type(None), bool, int, float, str}
REDIRECTS: dict[str, Any] = {"stdout": contextlib.redirect_stdout, "stderr": contextlib.redirect_stderr}
ENDED = "The repository's code ended its process."


class Gone(BaseException):
    """The other process has ended, or says what makes no sense. A test's `except Exception` does not hide it."""


class Peer:
    """One end of the conversation. The tests' end calls and iterates what it has lent, and does nothing else."""

    def __init__(self, channel: socket.socket, operations: dict[str, Any], shared: SharedContainers) -> None:
        self.stream, self.operations, self.shared = channel.makefile("rw"), operations, shared
        self.lent: dict[int, Any] = {}
        self.borrowed: dict[int, Handle] = {}
        self.errors: dict[str, type] = {}
        self.gone = False
        self.is_decoding = False
        self.open_comparisons = 0

    def ask(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        """Have the other process do something. What it prints goes to any stream that is redirected here."""
        redirected = [name for name in REDIRECTS if getattr(sys, name) not in (None, getattr(sys, f"__{name}__"))]
        request = self.encode((arguments, tuple(keywords.items()), tuple(redirected)))
        # Decoding a set asks for its items' hashes, while other containers are still half filled.
        self.send("ask", operation, request, with_changes=not self.is_decoding)
        outcome, (value, printed) = self.serve()
        for name, text in zip(redirected, printed):  # noqa: B905 - Python 3.9 has no `strict`
            if text:
                getattr(sys, name).write(text)
        if outcome == "raised":
            raise value[0](*value[1])
        return value

    def serve(self) -> Any:
        """Do what is asked, until an answer comes."""
        while True:
            kind, name, body = self.receive()
            if kind == "answer":
                return name, body
            outcome, body = self.perform(name, *body)  # which lets go of the arguments, so that they can be forgotten
            self.send("answer", outcome, body, with_changes=name not in COMPARISONS)

    def perform(self, operation: str, arguments: Any, keywords: Any, redirected: Any) -> tuple[str, Any]:
        """Return how an operation ended, and its encoded result together with what it printed."""
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(REDIRECTS[name](io.StringIO())) for name in redirected]
            try:
                outcome, value = "gave", self.encode(self.operations[operation](*arguments, **dict(keywords)))
            except Exception as error:
                outcome, value = "raised", self.encode((type(error), error.args))
        return outcome, ["tuple", value, ["tuple", *(stream.getvalue() for stream in streams)]]

    def send(self, kind: str, name: str, body: Any, with_changes: bool) -> None:
        changes, forgotten = [], []
        if with_changes:
            changes = [[n, self.encode_contents(self.shared.containers[n])] for n in self.shared.take_changed()]
            forgotten = self.shared.forget_unused()
        self.shared.take_snapshots()
        try:
            print(json.dumps([kind, name, body, changes, forgotten]), file=self.stream, flush=True)
        except OSError:
            self.gone = True
            raise Gone(ENDED) from None

    def receive(self) -> tuple[str, str, Any]:
        was_decoding, self.is_decoding = self.is_decoding, True
        try:
            kind, name, body, changes, forgotten = json.loads(self.stream.readline())
            if changes and self.open_comparisons:
                raise ValueError("A comparison has changed a container.")
            body = self.decode(body)
            for number, contents in changes:
                self.refill(number, contents)
            for number in forgotten:
                self.shared.forget(number)
            self.shared.take_snapshots()
        except Exception:
            self.gone = True
            raise Gone(ENDED) from None
        finally:
            self.is_decoding = was_decoding
        return kind, name, body

    def refill(self, number: int, contents: Any) -> None:
        self.shared.refill(number, plain_class(self.shared.containers[number]), self.decode(contents))

    def encode(self, value: Any) -> Any:
        if type(value) is Handle:
            return ["yours", vars(value)["number"]]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if type(value) is int and value.bit_length() > 1024:  # JSON would take seconds for a huge number
            return ["pickled", base64.b64encode(pickled(value) or b"").decode()]
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, type) and issubclass(value, Exception):
            return ["error", [f"{kind.__module__}.{kind.__name__}" for kind in value.__mro__[::-1]]]
        if type(value) is type and value in CLASSES.values():
            return ["class", value.__name__]
        kind = plain_class(value)
        # A subclass has methods and fields of its own, which a handle keeps where they can be asked for.
        if kind and (kind is type(value) or "getattr" not in self.operations):
            if kind not in MUTABLE:
                return self.encode_contents(value)
            if id(value) in self.shared.numbers_by_id:
                return ["known", self.shared.numbers_by_id[id(value)]]
            self.shared.add(value, number := next(self.shared.new_numbers))
            return ["new", number, kind.__name__, self.encode_contents(value)]
        self.lent[id(value)] = value
        return ["mine", id(value), kind and kind.__name__]

    def encode_contents(self, value: Any) -> Any:
        # JSON would take seconds and gigabytes for a list of a million tuples.
        if type(value) in (list, tuple, dict, set):
            is_one_piece = len(value) > MOST_ITEMS or SCALARS.issuperset(map(type, items_of(value)))
            if is_one_piece and (whole := pickled(value)):
                return ["pickled", base64.b64encode(whole).decode()]
        kind = plain_class(value)
        return [kind.__name__, *map(self.encode, PLAIN[kind](value))]

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, *parts = value
        if name == "mine":
            return self.borrowed.setdefault(parts[0], Handle(self, parts[0], CLASSES.get(parts[1], Handle)))
        if name in ("yours", "class"):
            return self.lent[parts[0]] if name == "yours" else CLASSES[parts[0]]
        if name == "known":
            return self.shared.containers[parts[0]]
        if name == "new":
            number, kind, contents = parts
            self.shared.add(container := CLASSES[kind](), number)  # before its contents, since it may hold itself
            self.refill(number, contents)
            return container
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
        peer = vars(self)["peer"]
        is_comparison = name in COMPARISONS
        peer.open_comparisons += is_comparison
        try:
            if name not in OF_TWO or type(arguments[0]) is Handle:
                return peer.ask(name, self, *arguments, **keywords)
            if self.__class__ is Handle:
                return NotImplemented
            return OF_TWO[name](made(self.__class__, *peer.ask("parts", self)), *arguments)
        finally:
            peer.open_comparisons -= is_comparison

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
    Peer(channel, {**OF_ONE, **OF_TWO, **own}, SharedContainers(first_number=1)).serve()


def tests_peer(channel: socket.socket) -> Peer:
    return Peer(channel, {"call": _call, "iter": iter, "next": next}, SharedContainers(first_number=0))
