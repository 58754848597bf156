"""Keeps track of the lists, dicts and sets of which both the tests' process and the repository's have a copy.

In one process, both would hold the same object. So each such container has a number, by which it is recognised when it
crosses again, and a change to one copy is made to the other. This file runs in the sandbox, as a part of `judge.py`.
"""

from __future__ import annotations

import collections
import io
import itertools
import pickle
import sys
from typing import Any, NoReturn

MUTABLE = {list, dict, set, bytearray}
MUTABLE |= {collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque}
MOST_ITEMS = 1000
"""A longer container crosses in one piece, since numbering a million lists inside it would take too long."""


class BuiltInPickler(pickle.Pickler):
    """Writes numbers, text and the built-in containers of them. Python asks `reducer_override` about all else."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError


class BuiltInUnpickler(pickle.Unpickler):
    """Reads only what `BuiltInPickler` writes. A pickle that can name no class or function can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError


def pickled(value: Any) -> bytes | None:
    """Return the pickle of a value, or None if it holds anything but numbers, text and the built-in containers."""
    file = io.BytesIO()
    try:
        BuiltInPickler(file, protocol=4).dump(value)
    except pickle.PicklingError:
        return None
    return file.getvalue()


def items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class ValueSnapshot:
    """Records what a container holds, so that a later change can be noticed."""

    def __init__(self, container: Any) -> None:
        self.items = items_of(container)  # kept alive, so that no other object can take one of their ids
        whole = pickled(self.items) if len(container) > MOST_ITEMS else None
        self.fingerprint = hash(whole) if whole else list(map(id, self.items))


class SharedContainers:
    """Holds one process's copies. One process gives out the even numbers, and the other the odd ones."""

    def __init__(self, first_number: int) -> None:
        self.new_numbers = itertools.count(first_number, 2)
        self.containers: dict[int, Any] = {}
        self.numbers_by_id: dict[int, int] = {}
        self.snapshots: dict[int, ValueSnapshot] = {}

    def add(self, container: Any, number: int) -> None:
        if number in self.containers:
            raise ValueError(f"Two containers have the number {number}.")
        self.containers[number], self.numbers_by_id[id(container)] = container, number

    def refill(self, number: int, kind: Any, copy: Any) -> None:
        """Make a container hold what `copy` holds."""
        container = self.containers[number]
        kind.clear(container)
        if kind is collections.deque:
            kind.__init__(container, copy, copy.maxlen)
        elif kind is collections.defaultdict:
            kind.__init__(container, copy.default_factory, copy)
        else:
            kind.__init__(container, copy)
        self.snapshots.pop(number, None)

    def take_snapshots(self) -> None:
        """Record the containers that have just crossed, whose two copies are now the same."""
        for number in self.containers.keys() - self.snapshots.keys():
            self.snapshots[number] = ValueSnapshot(self.containers[number])

    def take_changed(self) -> list[int]:
        """Return the numbers of the containers that have changed since their snapshots, and discard those."""
        changed = [
            number
            for number, snapshot in self.snapshots.items()
            if snapshot.fingerprint != ValueSnapshot(self.containers[number]).fingerprint
        ]
        for number in changed:
            del self.snapshots[number]
        return changed

    def forget_unused(self) -> list[int]:
        """Forget what nothing else in this process refers to, or each call would cost more than the one before."""
        unused = []
        for number in list(self.containers):
            if sys.getrefcount(self.containers[number]) == 2:  # the table's reference, and the argument
                self.forget(number)
                unused.append(number)
        return unused

    def forget(self, number: int) -> None:
        if number in self.containers:
            del self.numbers_by_id[id(self.containers.pop(number))]
            self.snapshots.pop(number, None)
