"""Runs where reasoning-gym is installed."""

import faulthandler
import random
import time

import numpy as np
import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

from tokengym import sdk
from tokengym.environments import GymnasiumEnv, check_environment
from tokengym.environments.integrations.evaluated_answers import _is_formula
from tokengym.errors import UsageError
from tokengym.testing import ScriptedEngine

NAMES = sorted(DATASETS.keys() - {"composite", "game_of_life_halting"})


def play(env, index, answer):
    messages, _ = env.reset(options={"task": {"seed": 42, "index": index}})
    return messages[-1]["content"], env.step(f"Let me see. <answer>{answer}</answer>")[1]


def test_every_data_set(tmp_path):
    unequal, solved, raising, fooled, slowest = [], [], set(), {}, 0
    hostile = [
        f"open({str(tmp_path / 'ran')!r}, 'w')",
        f"sin(\"open('{tmp_path / 'ran'}', 'w')\")",
        *(
            "exit()",
            "9**9**9**9",
            "99999999!",
            "exp(exp(exp(99)))",
            "[" * 500,
            "9" * 5000,
            "1e999999999",
            "1e-999_999_999",
            "[1e999999999]",
            "1e999999999/3",
            "1 * 10^999999999",
            "\0",
        ),
    ]
    for name in NAMES:
        faulthandler.dump_traceback_later(600, exit=True)  # a scorer that hangs holds the GIL
        env, data, scores = (
            GymnasiumEnv(f"reasoning-gym:{name}"),
            reasoning_gym.create_dataset(name, seed=42, size=64),
            [],
        )
        for index in range(3):
            random.seed(42 + index)  # codeio draws on the global generators
            np.random.seed(42 + index)
            entry, other = data[index], str(data[index + 1]["answer"])
            for answer in str(entry["answer"]), other, f"It is {entry['answer']}", "7", "[1]":
                try:
                    expected = data.score_answer(answer.strip(), entry)
                except Exception:
                    expected = raising.add(name) or 0
                if play(env, index, answer) != (entry["question"], expected):
                    unequal.append((name, answer[:5]))
            scores.append(play(env, index, entry["answer"])[1])
        solved += [name] * (scores == [1, 1, 1])
        for answer in hostile:
            started = time.process_time()
            if play(env, 0, answer)[1] >= 1:
                fooled.setdefault(name, []).append(answer)
            slowest = max(slowest, time.process_time() - started)
    faulthandler.cancel_dump_traceback_later()
    print(
        f"\n{len(NAMES) - len(dict(unequal))} of {len(NAMES)} are equal. A hostile answer took {slowest:.2f} s at most."
    )
    print(f"{len(solved)} give their own answer 1, but not {sorted(set(NAMES) - set(solved))}.")
    print(f"Scorers that raise on a wrong answer: {sorted(raising)}")
    # Python reads "It is 1 + 2" as a comparison, for which countdown gives 0.05. Here it is no formula, and gets 0.01.
    assert unequal == [("countdown", "It is")] * 3 and len(NAMES) == 104 and not (tmp_path / "ran").exists()
    # This entry's right answer is 0.
    assert fooled == {"polynomial_equations": ["1e-999_999_999"]}


@pytest.mark.parametrize(
    "name", ["countdown", "puzzle24", "polynomial_multiplication", "simple_integration", "intermediate_integration"]
)
def test_the_bound_on_formulas_lets_right_answers_pass(name):
    answers = [entry["answer"] for entry in reasoning_gym.create_dataset(name, seed=1, size=40)]
    assert [answer for answer in answers if not _is_formula(answer)] == []


def test_options_the_solver_workers_and_the_checker():
    options = {"min_terms": "5", "max_terms": "5", "system": "Add."}
    batch = sdk.rollout("reasoning-gym:chain_sum", sdk.Policy.solver(), 70, env_options=options, workers=1)
    assert {(e.reward, e.messages[0]["content"]) for e in batch} == {(1, "Add.")}
    data = reasoning_gym.create_dataset("chain_sum", seed=batch[69].task["seed"], min_terms=5, max_terms=5)
    assert batch[69].messages[1]["content"] == data[batch[69].task["index"]]["question"]
    (bare,) = sdk.rollout("reasoning-gym:leg_counting", ScriptedEngine("It is 4.").policy())
    assert (bare.reward, bare.metrics) == (0, {"won": 0, "answered": 0})
    check_environment("reasoning-gym:leg_counting")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("leg-count", {}, "Did you mean 'leg_counting'"),
        ("composite", {}, "Tasks.mix"),
        ("game_of_life_halting", {}, "takes any answer"),
        ("chain_sum", {"min_term": 3}, "Did you mean 'min_terms'"),
        ("chain_sum", {"min_terms": 9}, "max_terms must be"),
        ("chain_sum", {"seed": 9}, "the run's `seed`"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(UsageError, match=message):
        sdk.rollout(f"reasoning-gym:{name}", sdk.Policy.solver(), env_options=options)
