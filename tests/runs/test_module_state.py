"""What a caller sets on its own modules reaches the workers, or the run is refused."""

import importlib
import sys
import threading

import pytest

from tokengym import sdk

SCORING = """
import dataclasses, functools, random, threading

WEIGHT, TABLE, CLIENT, RNG = 1, {"a": 1}, None, random.Random()
MIXED = {"lock": threading.Lock(), "a": 1}

class Rules:
    bonus = 1

@dataclasses.dataclass
class Config:
    scale: int = 1
    lock: object = dataclasses.field(default_factory=threading.Lock)

CONFIG = Config()

def part(): return 1
@functools.cache
def cached(): return WEIGHT
def default(table=TABLE): return table["a"]

async def agent(episode):
    import lazy_scoring
    values = cached(), TABLE["a"], default(), MIXED["a"], Rules().bonus, CONFIG.scale, part(), lazy_scoring.WEIGHT
    return float("".join(map(str, values)))
"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "own_scoring.py").write_text(SCORING)
    (folder / "lazy_scoring.py").write_text("WEIGHT = 1")
    sys.path.insert(0, str(folder))
    yield importlib.import_module("own_scoring"), importlib.import_module("lazy_scoring")
    sys.path.remove(str(folder))


def reward(scoring, workers):
    return sdk.rollout(None, sdk.Policy.solver(), agent=scoring.agent, workers=workers)[0].reward


def test_values_set_at_run_time_give_the_same_reward_in_a_worker(modules, monkeypatch):
    scoring, lazy = modules
    monkeypatch.setattr(scoring, "WEIGHT", 2)
    monkeypatch.setitem(scoring.TABLE, "a", 3)
    monkeypatch.setitem(scoring.MIXED, "a", 4)
    monkeypatch.setattr(scoring.Rules, "bonus", 5)
    monkeypatch.setattr(scoring.CONFIG, "scale", 6)
    monkeypatch.setattr(scoring, "part", lambda: 7)
    monkeypatch.setattr(lazy, "WEIGHT", 8)
    assert reward(scoring, 1) == reward(scoring, None) == 23345678
    monkeypatch.undo()
    scoring.cached.cache_clear()
    assert reward(scoring, 1) == reward(scoring, None) == 11111111


def test_a_value_that_cannot_be_copied_is_refused_by_name(modules, monkeypatch):
    monkeypatch.setattr(modules[0], "CLIENT", threading.Lock())
    with pytest.raises(sdk.UsageError, match=r"own_scoring\.CLIENT holds a lock here and a NoneType in a worker"):
        reward(modules[0], 1)
