"""`--tasks all`, and asking for more held-out tasks than there are."""

import pytest

from tests.support.processes import tokengym
from tokengym import sdk
from tokengym.environments import Environment, Opening, Step
from tokengym.testing import ScriptedEngine


class Five(Environment):
    @classmethod
    def tasks(cls, options, split, rng):
        return [{"n": number} for number in range(5)]

    def start(self):
        return Opening([{"role": "user", "content": "Hello."}])

    def step(self, reply):
        return Step(done=True)


class FiveOneByOne(Five):
    @classmethod
    def tasks(cls, options, split, rng):
        yield from super().tasks(options, split, rng)


class FiveAtRandom(Five):
    @classmethod
    def tasks(cls, options, split, rng):
        return [{"n": rng.random()} for _ in range(5)]


def test_a_held_out_task_is_played_once():
    policy = ScriptedEngine("Hi.").policy()
    with pytest.warns(UserWarning, match="has 5 validation tasks, not 8"):
        assert [episode.task["n"] for episode in sdk.rollout(Five, policy, 8, split="validation")] == [0, 1, 2, 3, 4]
    with pytest.warns(UserWarning, match="only 5 different validation tasks among 8"):
        sdk.rollout(FiveOneByOne, policy, 8, split="validation")
    assert len(sdk.rollout(Five, policy, 8)) == len(sdk.rollout(FiveAtRandom, policy, 8, split="validation")) == 8


def test_rollout_plays_all_that_tasks_lists(tmp_path):
    flags = "--tasks", "all", "--split", "validation", "--env-option", "validation_share=0.003"
    listed = tokengym("tasks", "wordle", *flags).stdout.splitlines()
    done = tokengym("rollout", "wordle", "--engine", "solver", *flags, "--out", tmp_path / "a.jsonl")
    assert done.returncode == 0, done.stderr
    played = [episode.task_id for episode in sdk.load(tmp_path / "a.jsonl")]
    assert 1 < len(listed) == len(played) == len(set(played))
    assert "no `all`" in tokengym("rollout", "math", "--engine", "solver", "--tasks", "all", cwd=tmp_path).stderr
