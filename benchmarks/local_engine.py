"""The local engine beside batched `model.generate` on the whole history each turn, on the same work.

Each episode starts from an opening, and each turn samples a fixed number of tokens and gets a result of its own.
All histories are equally long, so `generate` wastes nothing on padding or on rows that have finished.
"""

import asyncio
import random
import time
from collections.abc import Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.figures import Figure, Row, times_less
from tests.support.programs import SMALL_MODEL
from tokengym.sdk.engines.local import LocalEngine
from tokengym.sdk.types import Request

EPISODES, TURNS = 32, 6
OPENING_TOKENS, SAMPLED_TOKENS, RESULT_TOKENS = 64, 10, 20


def play_with_generate(model, openings, results, sampled_tokens):
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=sampled_tokens, min_new_tokens=sampled_tokens)
    history = torch.tensor(openings)
    for news in zip(*results, strict=True):
        history = model.generate(history, generation_config=config, attention_mask=torch.ones_like(history))
        history = torch.cat([history, torch.tensor(news)], 1)
    return history.tolist()


async def play_with_engine(engine, openings, results, sampled_tokens):
    async def episode(number, history):
        for turn, news in enumerate(results[number]):
            seed = number * len(results[number]) + turn
            request = Request(prompt_ids=history, max_tokens=sampled_tokens, seed=seed, session=str(number))
            history = history + (await engine.generate(request)).token_ids + news
        engine.release(str(number))
        return history

    async with engine.running():
        return await asyncio.gather(*(episode(number, opening) for number, opening in enumerate(openings)))


def measure() -> Iterator[Row]:
    """Wall time, on all cores. Wordle's episodes share their opening; the second row is for ones that share none."""
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    engine, rng = LocalEngine(model), random.Random(0)

    def tokens(count):
        return rng.choices(range(100, model.config.vocab_size), k=count)

    distinct = [tokens(OPENING_TOKENS) for _ in range(EPISODES)]
    shared = [distinct[0]] * EPISODES
    results = [[tokens(RESULT_TOKENS) for _ in range(TURNS)] for _ in distinct]

    def seconds(play, openings):
        play(openings[:1], [results[0][:1]], 2)  # to warm up
        started = time.perf_counter()
        histories = play(openings, results, SAMPLED_TOKENS)
        length = OPENING_TOKENS + TURNS * (SAMPLED_TOKENS + RESULT_TOKENS)
        assert [len(history) for history in histories] == [length] * EPISODES
        return time.perf_counter() - started

    generate = Figure([seconds(partial(play_with_generate, model), shared)], "s")
    for work, openings, rounds in ("one opening", shared, 2), ("32 openings", distinct, 1):
        times = [seconds(lambda *args: asyncio.run(play_with_engine(engine, *args)), openings) for _ in range(rounds)]
        yield times_less(f"Local engine, 32 episodes, {work}", Figure(times, "s"), "`generate`", generate, 3)
