import random
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pytest

from tokengym.environments import Environment, Opening, Reply, Step, ToolCall, ToolEnvironment, check_environment, tool
from tokengym.errors import EnvError, UsageError

EXAMPLE = Path(__file__).parents[2] / "examples" / "guess_number.py"


@dataclass
class Count:
    total: int = 0


class Sound(ToolEnvironment):
    state: Count

    @classmethod
    def tasks(cls, options, split, rng):
        yield {"goal": rng.randrange(100), "split": split}

    def prompt(self):
        return f"Count to {self.task['goal']}."

    @tool
    def add(self, amount: int) -> int:
        """Add to the total."""
        self.state.total += amount
        return self.state.total


def broken(**members):
    return type("Broken", (Sound,), members)


def stepping(answer):
    return broken(step=lambda self, reply: answer(reply))


def results(reply):
    return [call.result("ok") for call in reply.calls]


class HiddenState(Sound):
    total = 0

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


class SharedState(Sound):
    seen: ClassVar[list[int]] = []

    def add(self, amount: int) -> int:
        self.seen.append(amount)
        return len(self.seen)


class Fragile(Sound):
    def add(self, amount: int) -> float:
        return 1 / (amount - amount)


@dataclass
class Live(Count):
    handle: Any = field(default_factory=object)


@pytest.mark.parametrize("env", ["wordle", "function_calling", "helpdesk", f"{EXAMPLE}:GuessNumber", Sound])
@pytest.mark.filterwarnings("error")
def test_sound_environments_pass(env):
    check_environment(env)


@pytest.mark.parametrize(
    ("env", "breach"),
    [
        (HiddenState, "Keep all that changes in `state`"),
        (SharedState, "another step the second time"),
        (Fragile, "ZeroDivisionError"),
        (broken(__annotations__={"state": Live}), "cannot be stored"),
        (broken(tasks=classmethod(lambda cls, options, split, rng: [{"goal": time.time_ns()}])), "for the same seed"),
        (broken(check_task=classmethod(lambda cls, task, options: int("x"))), "the environment refuses"),
        (broken(prompt=lambda self: random.seed(1) or "Go."), "global random"),
        (broken(prompt=lambda self: []), "must end with a message"),
        (broken(prompt=lambda self: [{"role": "human", "content": "Go."}]), "role 'human'"),
        (broken(prompt=lambda self: [{"role": "user", "content": 5}]), "not text"),
        (broken(prompt=lambda self: None), "Broken.prompt must return text or a list, not NoneType"),
        (broken(prompt=lambda self: [{"role": "user", "content": object()}]), "cannot be sent"),
        (broken(tasks=classmethod(lambda cls, options, split, rng: {}["goal"])), "Broken.tasks raised KeyError"),
        (broken(check_task=classmethod(lambda cls, task, options: task.goal)), "check_task raised AttributeError"),
        (broken(tools=lambda self: Sound.tools(self) * 2), "a name of its own"),
        (broken(reward=lambda self, transcript: float("nan")), "finite number"),
        (broken(reward=lambda self, transcript: 1 / self.state.total), "cuts an episode short"),
        (broken(metrics=lambda self: {"won": "yes"}), "Metric 'won'"),
        (broken(close=lambda self: 1 / 0), "ZeroDivisionError"),
        (broken(solve=lambda self, rng: Reply(calls=[ToolCall("add", {"amount": 1})])), "not over after 30"),
        (stepping(lambda reply: ("observation", 0.0, False)), "must return Step"),
        (stepping(lambda reply: Step(results(reply))), "must give the model a message"),
        (stepping(lambda reply: Step(results(reply)[:1], done=True)), "one result for each call"),
        (stepping(lambda reply: Step(results(reply)[::-1], done=True)), "one result for each call"),
        (stepping(lambda reply: Step([{"role": "assistant", "content": "Hi"}], done=True)), "role 'assistant'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*both of its splits")
def test_each_breach_is_caught(env, breach):
    with pytest.raises(EnvError, match=breach):
        check_environment(env, tasks=1)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (broken(tasks=lambda self, options, split, rng: []), "Broken.tasks must be a @classmethod"),
        (broken(tasks=classmethod(lambda cls, options, split, rng: [7])), "dataclasses or dicts, not 7"),
    ],
)
def test_a_slip_in_tasks_is_named(env, advice):
    with pytest.raises(UsageError, match=advice):
        check_environment(env)


def test_overlapping_splits_warn():
    with pytest.warns(UserWarning, match="both of its splits"):
        check_environment(broken(tasks=classmethod(lambda cls, options, split, rng: [{"goal": 1}])), tasks=1)


async def test_a_live_resource_that_is_not_deterministic_passes_inside_a_running_loop():
    class Database(Environment):
        deterministic = False

        def start(self):
            self.connection = sqlite3.connect(":memory:")  # bound to its thread
            return Opening([{"role": "user", "content": "Go."}])

        def step(self, reply):
            return Step(reward=self.connection.execute("select random() % 9").fetchone()[0], done=True)

        def close(self):
            self.connection.close()

    check_environment(Database, tasks=[{"id": 1}])
