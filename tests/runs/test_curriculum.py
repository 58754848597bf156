"""A stream that skips the tasks that are always or never solved."""

import itertools
import json
from collections import Counter
from contextlib import closing

import pytest

from tokengym import sdk
from tokengym.environments import Environment, Opening, Reply, Step

TASKS = sdk.Tasks.mix({sdk.Tasks([{"kind": kind} for kind in ("trivial", "impossible", "mixed", "broken")]): 1})


class Kinds(Environment):
    blocking = False
    is_learned = False

    def start(self):
        return Opening([{"role": "user", "content": "Say a number."}])

    def step(self, reply):
        if self.task["kind"] == "broken":
            raise ValueError("The judge is down.")
        usual = {"trivial": 1.0, "impossible": 0.0}.get(self.task["kind"])
        return Step([], float(reply.content) if usual is None or self.is_learned else usual, done=True)

    def solve(self, rng):
        return Reply(content=str(rng.random()))


def stream(curriculum, **options):
    policy = sdk.Policy.solver()
    return closing(
        sdk.stream(Kinds, policy, TASKS, group_size=2, seed=0, look_ahead=1, curriculum=curriculum, **options)
    )


def passes(groups, count):
    """For each kind of task, the passes through the list in which it was played."""
    played = {}
    for group in itertools.takewhile(lambda group: group[0].group < 4 * count, groups):
        played.setdefault(group[0].task["kind"], []).append(group[0].group // 4)
    return played


def test_flat_tasks_rest_longer_each_time_and_a_failure_is_no_reason_to_rest():
    with stream(curriculum := sdk.Curriculum(longest_rest=12)) as groups:
        played = passes(groups, 42)
    assert played["trivial"] == played["impossible"] == [0, 4, 14, 27, 40]
    assert played["mixed"] == played["broken"] == list(range(42))
    assert [curriculum.mean_reward({"kind": kind}) for kind in ("trivial", "impossible", "broken")] == [1, 0, None]


def test_a_task_that_has_come_within_reach_is_played_every_time_again(monkeypatch):
    with stream(sdk.Curriculum()) as groups:
        passes(groups, 2)
        monkeypatch.setattr(Kinds, "is_learned", True)
        assert passes(groups, 8)["impossible"] == [4, 5, 6, 7]


def test_a_restored_stream_remembers_the_pass_rates():
    def numbers(groups, count):
        return [group[0].group for group in itertools.islice(groups, count)]

    with stream(sdk.Curriculum()) as groups:
        numbers(groups, 7)
        state = json.loads(json.dumps(groups.state_dict()))
        expected = numbers(groups, 30)
    with stream(sdk.Curriculum(), state=state) as groups:
        assert numbers(groups, 30) == expected
    assert Counter(number % 4 for number in expected)[0] == 2


def test_what_is_no_curriculum_is_refused():
    with pytest.raises(sdk.UsageError, match=r"sdk\.Curriculum\(\)"):
        stream(True)
    with pytest.raises(sdk.UsageError, match="curriculum's state_dict"):
        sdk.Curriculum().load_state_dict({"drawn": 3})
