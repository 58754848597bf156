import asyncio
import random
import threading

import numpy as np
import pytest
import torch

from tests.support.models import forward_logprobs, tiny_model
from tokengym.errors import ContextOverflow, EngineError, UsageError
from tokengym.sdk.engines.base import Request, Sampling
from tokengym.sdk.engines.local import LocalEngine

VOCAB = 97


def ids(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def gap(model, prompt, generation):
    expected = forward_logprobs(model, prompt + generation.token_ids)[len(prompt) :]
    return np.abs(np.subtract(expected, generation.logprobs)).max()


async def episode(engine, number, opening=20, turns=3):
    """Pairs share a prompt, all share an opening, and turns end at different times."""
    prompt, log = ids(opening) + ids(3 + number // 2, number // 2 + 1), []
    for turn in range(turns):
        seed = 100 * number + turn
        request = Request(prompt_ids=prompt, max_tokens=6, seed=seed, stop_token_ids=(*range(12),), session=str(number))
        log.append((prompt, generation := await engine.generate(request)))
        prompt = prompt + generation.token_ids + ids(1 + (number + turn) % 5, seed)
    engine.release(str(number))
    return log


async def play(engine, count=6, **options):
    async with engine.running():
        logs = await asyncio.gather(*(episode(engine, number, **options) for number in range(count)))
    return [turn for log in logs for turn in log]


def passes(model):
    """A list that gains the number of tokens in each forward pass."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("architecture", "config", "packed"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 11}, True),
        ("gemma2", {"sliding_window": 11, "attn_logit_softcapping": 0.5}, True),
        ("gpt_oss", {"sliding_window": 11, **EXPERTS}, True),
        ("nemotron_h", {}, False),
        ("bloom", {}, False),
    ],
)
async def test_logprobs_equal_one_forward_pass(architecture, config, packed, caplog):
    model = tiny_model(VOCAB, architecture, **config)
    turns = await play(LocalEngine(model))
    assert max(gap(model, *turn) for turn in turns) < 1e-4
    assert ("one by one" not in caplog.text) == packed
    for (before, sampled), (_, generation) in zip(turns[::3], turns[1::3], strict=True):
        assert generation.cached_tokens >= len(before) + len(sampled.token_ids) - 1
