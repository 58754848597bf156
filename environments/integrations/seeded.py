"""Makes another library's episodes repeatable from a seed, even if its code uses the global random generators."""

import functools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, cast

import msgspec
import numpy as np

from tokengym.environments.core.threads import Interrupted, Interruptible
from tokengym.environments.core.tools import ToolEnvironment
from tokengym.errors import EnvError

T = TypeVar("T")

LONGEST_TURN_SECONDS = 60.0
_SEEDS_IN_A_SPLIT = 2**30
_generators = threading.RLock()
_calls: list[tuple[Interruptible, float]] = []
"""The call whose turn it is, then those inside it, each with its start."""


class Seed(msgspec.Struct):
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


def draw_seed(split: str, rng: random.Random) -> int:
    return rng.randrange(_SEEDS_IN_A_SPLIT) + _SEEDS_IN_A_SPLIT * (split == "validation")


class OwnRandom:
    """An episode's own state of Python's and NumPy's global generators. Episodes take turns to use them."""

    def __init__(self, seed: int) -> None:
        self._state: Any = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def run(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Call a function with this state in place. One that keeps others waiting too long is interrupted."""
        while not _generators.acquire(timeout=LONGEST_TURN_SECONDS / 60):
            for call, since in _calls[:1]:
                if time.monotonic() - since > LONGEST_TURN_SECONDS:
                    call.interrupt()
        outside = _swap(self._state)
        _calls.append((call := Interruptible(functools.partial(function, *arguments, **keywords)), time.monotonic()))
        try:
            return cast(T, call())
        except Interrupted:
            raise EnvError(f"A call of the environment was stopped after {LONGEST_TURN_SECONDS:g} s.") from None
        finally:
            _calls.pop()
            self._state = _swap(outside)
            _generators.release()


def _swap(state: Any) -> Any:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before


class SeededEnvironment(ToolEnvironment):
    task: Seed

    def __init__(self) -> None:
        self.random = OwnRandom(self.task.seed)

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterator[Any]:
        yield Seed(draw_seed(split, rng))
