"""The held-out recipe: its split, and the best and the taught ways to play."""

import itertools
import random
import sys

import pytest

from tests.support.processes import ROOT
from tokengym import sdk
from tokengym.environments import Reply, ToolCall
from tokengym.environments.core.importing import import_named
from tokengym.errors import UsageError
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.loop import train

RECIPE = ROOT / "examples" / "safe_tiny.yaml"
Safe = import_named(load_config(RECIPE).env)
hints = sys.modules[Safe.__module__].hints


def codes(split, seed):
    return [secret.code for secret in Safe.tasks(None, split, random.Random(seed))]


def test_every_code_is_in_one_split_whatever_the_seed():
    for first, second in itertools.product(range(3), repeat=2):
        trained, held_out = codes("train", first), codes("validation", second)
        assert (len(trained), len(held_out)) == (8000, 2000)
        assert sorted(trained + held_out) == [f"{number:04}" for number in range(10_000)]


def test_the_recipe_scores_each_held_out_code_once_and_its_teacher_wins_about_a_third():
    batch = Games(load_config(RECIPE)).validate(sdk.Policy.solver())
    assert sorted(episode.task["code"] for episode in batch) == sorted(codes("validation", 0))

    def chance(digits, tries):
        """That a dial with so many fitting digits is found in time."""
        if not (digits and tries):
            return 0
        sides = (side * chance(side, tries - 1) for n in range(digits) for side in (n, digits - 1 - n))
        return (digits + sum(sides)) / digits**2

    assert chance(10, 4) ** 4 == pytest.approx(0.337, abs=0.001)
    assert sum(episode.reward for episode in batch) / 2000 == pytest.approx(chance(10, 4) ** 4, abs=0.03)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_no_stage_of_a_run_but_validation_meets_a_held_out_secret(tmp_path, monkeypatch, max_staleness):
    played, prompt, validate = [], Safe.prompt, Games.validate
    monkeypatch.setattr(Safe, "prompt", lambda self: played.append(self.task.code) or prompt(self))
    scored = []
    monkeypatch.setattr(Games, "validate", lambda *args: scored.append(validate(*args)) or scored[-1])
    short = ["steps=2", "group_size=2", "validation.tasks=5", "warm_start={steps: 1, episodes: 50, batch_size: 2}"]
    train(load_config(RECIPE, [*short, f"max_staleness={max_staleness}"]), tmp_path)
    held_out = set(codes("validation", 0))
    assert len(played) >= 400 + 50 + 2 * 32 + 10, "the tokenizer's episodes, the demonstrations, GRPO and validation"
    assert sorted(filter(held_out.__contains__, played)) == sorted(e.task["code"] for batch in scored for e in batch)


def test_the_middle_digit_always_wins_and_a_bad_code_costs_a_try():
    class Halving(Safe):
        def solve(self, rng):
            fitting = [
                [d for d in "0123456789" if all(hints(code[dial], d) == said[dial] for code, said in self.heard)]
                for dial in range(4)
            ]
            return Reply(calls=[ToolCall("try_code", {"code": "".join(each[len(each) // 2] for each in fitting)})])

    class Clumsy(Safe):
        def solve(self, rng):
            return Reply(calls=[ToolCall("try_code", {"code": self.task.code + "0"})])

    tasks = [{"code": digit * 4} for digit in "0123456789"]
    assert [episode.reward for episode in sdk.rollout(Halving, sdk.Policy.solver(), tasks)] == [1] * 10
    assert sdk.rollout(Clumsy, sdk.Policy.solver())[0].metrics == {"won": 0, "tries": 4}
    assert hints("5555", "0595") == "-=+="
    with pytest.raises(UsageError, match="4 digits"):
        sdk.rollout(Safe, sdk.Policy.solver(), [{"code": "12"}])
