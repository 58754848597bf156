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


def group_of(task, rewards):
    place = {"env": "a", "task": {"n": task}, "task_id": "", "group": 0, "sample": 0, "run_id": "a"}
    return [sdk.Trajectory(reward=reward, stop_reason="done", on_policy=True, **place) for reward in rewards]


def plays(curriculum, tasks, count, rewards):
    """Go through the tasks `count` times. Return each task that was played, with the number of the pass."""
    played = []
    for number, task in itertools.product(range(count), range(tasks)):
        if curriculum.should_play({"n": task}):
            curriculum.observe(group_of(task, rewards(task, number)))
            played.append((task, number))
    return played


def test_a_task_that_has_been_learned_rests_longer_each_time():
    played = plays(sdk.Curriculum(longest_rest=12), 1, 44, lambda task, number: [number > 0, 1])
    assert [number for _, number in played] == [0, 1, 3, 7, 17, 30, 43]


def test_tasks_that_never_varied_take_turns_with_one_group_in_eight():
    played = plays(sdk.Curriculum(), 256, 70, lambda task, number: [0, 1] if task % 8 == 0 else [task % 2] * 2)
    later = [task for task, number in played if number > 1]
    assert {sum(task % 8 > 0 for task in later[at : at + 16]) for at in range(8, len(later) - 16)} <= {1, 2}
    assert Counter(later)[0] == 68


def test_every_task_comes_back_after_the_longest_rest_though_none_teaches():
    played = plays(sdk.Curriculum(longest_rest=5), 3, 13, lambda task, number: [0, 0])
    assert played == [(task, number) for number in (0, 6, 12) for task in range(3)]


def test_a_group_that_lost_episodes_has_the_same_reward_though_its_mean_rounds_differently():
    def played(sizes):
        sizes = itertools.cycle(sizes)
        return plays(sdk.Curriculum(longest_rest=5), 1, 20, lambda task, number: [0.7] * next(sizes))

    assert played([6, 8]) == played([8])


def test_a_stream_skips_flat_tasks_and_a_failure_is_no_reason_to_rest():
    with stream(curriculum := sdk.Curriculum(longest_rest=12)) as groups:
        played = passes(groups, 42)
    assert 4 <= len(played["trivial"]) <= 7 and 4 <= len(played["impossible"]) <= 7
    assert played["mixed"] == played["broken"] == list(range(42))
    assert [curriculum.mean_reward({"kind": kind}) for kind in ("trivial", "impossible", "broken")] == [1, 0, None]


def test_a_task_that_has_come_within_reach_is_played_every_time_again(monkeypatch):
    with stream(sdk.Curriculum()) as groups:
        passes(groups, 2)
        monkeypatch.setattr(Kinds, "is_learned", True)
        played = passes(groups, 16)["impossible"]
    assert played[0] < 8 and played == list(range(played[0], 16))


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
