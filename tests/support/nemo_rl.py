"""Reads a Gym rollout as NeMo RL does, and installs what its own entry point needs."""

import os
from pathlib import Path

import pytest

from tests.support.programs import conda_env, python_env
from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tokengym.sdk.api import rollout
from tokengym.sdk.policy import Policy

REASONING = "The answer has five letters, so I will try another word.\n</think>\n\n"


def play_wordle(tokenizer, script=None, env_options=None, **policy_options):
    """A won game of six turns with reasoning on and odd token splits, and the engine's log of it."""
    engine = ScriptedEngine(tokenizer, script or wordle_script(reasoning=REASONING))
    policy = Policy(engine, tokenizer=tokenizer, thinking=True, **policy_options)
    return rollout("wordle", policy, [{"custom_target": "chump"}], seed=0, env_options=env_options)[0], engine.log


def assert_trains_on_the_log(exported, episode, log):
    """Every prompt extends all before it, and what NeMo RL would join is the record, with no token repeated."""
    items = [item for item in exported["response"]["output"] if item.get("generation_token_ids")]
    seen, mask = [], []
    for item in items:
        assert item["prompt_token_ids"][: len(seen)] == seen
        context, sampled = item["prompt_token_ids"][len(seen) :], item["generation_token_ids"]
        seen += context + sampled
        mask += [0] * len(context) + [1] * len(sampled)
    (segment,) = episode.segments
    assert seen == segment.token_ids[: len(seen)] and mask == segment.loss_mask[: len(seen)]
    assert sum(mask) == sum(segment.loss_mask)
    assert [(i["prompt_token_ids"], i["generation_token_ids"], i["generation_log_probs"]) for i in items] == [
        (request.prompt_ids, generation.token_ids, generation.logprobs) for request, generation in log
    ]
    return seen


def nemo_rl_checkout():
    if not (checkout := os.environ.get("TOKENGYM_TEST_NEMO_RL")):
        pytest.skip("NeMo RL is not a package: set TOKENGYM_TEST_NEMO_RL to a checkout, with its Gym submodule.")
    return Path(checkout).resolve()


def nemo_rl_python():
    """A `python` with what NeMo RL's driver imports. It needs Python 3.13, for which conda-forge has a CPU torch."""
    base = conda_env("nemo-rl-torch", "python>=3.13.14,<3.14", "pytorch-cpu=2.10")
    needs = """cloudpickle colored==2.2.3 datasets fastapi hydra-core math-verify matplotlib mlflow-skinny nvidia-ml-py
        nvtx orjson pillow psutil pybase64 pydantic pyvers pyzmq ray[default] rich scipy soundfile swanlab tensorboard
        transformers<5.9 uvicorn wandb zstandard"""
    no_deps = "accelerate", "tensordict", "torchdata"
    python = python_env("nemo-rl", *needs.split(), no_deps=no_deps, python=base / "python")
    packages = "lib/python3.13/site-packages"
    (python.parents[1] / packages / "torch.pth").write_text(str(base.parent / packages))
    return python
