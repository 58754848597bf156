"""The local engine beside batched `model.generate` on the whole history each turn, on the same work.

Each episode starts from an opening, and each turn samples a fixed number of tokens and gets a result of its own.
All histories are equally long, so `generate` wastes nothing on padding or on rows that have finished.

    python -m benchmarks.local_engine
"""

import argparse
import asyncio
import json
import random
import time

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tokengym.sdk.engines.base import Request
from tokengym.sdk.engines.local import LocalEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORK = {"episodes": 32, "turns": 6, "opening_tokens": 64, "sampled_tokens": 10, "result_tokens": 20}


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


def measure(model_name: str = MODEL, **changes: int) -> dict:
    """`speedup` has one opening for all episodes, as Wordle does; `speedup_unshared` has one for each."""
    work = WORK | changes
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    engine, rng = LocalEngine(model), random.Random(0)

    def tokens(name):
        return rng.choices(range(100, model.config.vocab_size), k=work[name])

    distinct = [tokens("opening_tokens") for _ in range(work["episodes"])]
    shared = [distinct[0]] * work["episodes"]
    results = [[tokens("result_tokens") for _ in range(work["turns"])] for _ in distinct]
    players = {
        "generate": (lambda *args: play_with_generate(model, *args), shared),
        "engine": (lambda *args: asyncio.run(play_with_engine(engine, *args)), shared),
        "engine_unshared": (lambda *args: asyncio.run(play_with_engine(engine, *args)), distinct),
    }
    length = work["opening_tokens"] + work["turns"] * (work["sampled_tokens"] + work["result_tokens"])
    figures = {"model": model_name, "threads": torch.get_num_threads(), **work}
    for name, (play, openings) in players.items():
        play(openings[:1], [results[0][:1]], 2)  # Warm up.
        wall, cpu = time.perf_counter(), time.process_time()
        histories = play(openings, results, work["sampled_tokens"])
        figures[f"{name}_seconds"] = time.perf_counter() - wall
        figures[f"{name}_cpu_seconds"] = time.process_time() - cpu
        assert [len(history) for history in histories] == [length] * work["episodes"]
    return figures | {
        "speedup": figures["generate_seconds"] / figures["engine_seconds"],
        "speedup_unshared": figures["generate_seconds"] / figures["engine_unshared_seconds"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", dest="model_name", default=MODEL)
    for option, default in WORK.items():
        parser.add_argument(f"--{option.replace('_', '-')}", type=int, default=default)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
