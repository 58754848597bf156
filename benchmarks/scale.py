"""How the cost moves with concurrency, turns and the length of a run, and how busy a slow engine is kept."""

import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.episodes import play, rollout_command
from benchmarks.figures import ROUNDS, Figure, Row, interleaved, milliseconds_each, within
from benchmarks.workload import instant_engine, tasks, word_pools
from tokengym import sdk
from tokengym.sdk.engines.vllm import VllmEngine

MANY = 4096
STREAMED = 100_000


def measure_busy() -> Iterator[Row]:
    """Busy is the engine's working seconds over all its seats' seconds, from the first request on."""

    def percent_busy(at_once: int, workers: int | None) -> float:
        play("wordle", policy, tasks(3 * at_once), concurrency=at_once, workers=workers)
        turns = httpx.get(f"{engine}/busy", timeout=60).json()
        starts = sorted(start for start, _ in turns)
        last = starts[len(starts) * 2 // 3]  # until a third of the turns are left, there is another episode to start
        working = sum(min(end, last) - start for start, end in turns if start < last)
        return 100 * working / (at_once * (last - starts[0]))

    with instant_engine(delay=1.0) as engine:
        policy = sdk.Policy.vllm(engine, thinking=False)
        play("wordle", policy, tasks(2), workers=2)
        httpx.get(f"{engine}/busy")
        for at_once, workers in (MANY, 2), (MANY, None), (MANY // 2, None):
            busy = Figure([percent_busy(at_once, workers) for _ in range(2)], "%")
            how = f"{at_once:,} at once" + (f", `workers={workers}`" if workers else "")
            yield Row(f"Engine kept busy at 1 s a turn, {how}", str(busy))


def measure_workers() -> Iterator[Row]:
    """The CPU of the caller and its workers together."""

    def turns_a_cpu_second(workers: int) -> float:
        children = [child.pid for child in psutil.Process().children() if "LocalWorker" in " ".join(child.cmdline())]
        options = {"workers": workers, "concurrency": 256}
        each = milliseconds_each(len(games), [os.getpid(), *children], lambda: play("wordle", policy, games, **options))
        return 6e3 / each

    games = tasks(1024)
    with instant_engine() as engine:
        policy = sdk.Policy.vllm(engine, thinking=False)
        rates = interleaved("turns", one=lambda: turns_a_cpu_second(1), two=lambda: turns_a_cpu_second(2))
    ratio = rates["two"].median / rates["one"].median
    work, beside = "Turns for each CPU second, `workers=2`", f"`workers=1`: {rates['one']}"
    yield Row(work, str(rates["two"]), beside, f"{ratio:.2f}x", "at least 0.9x", ratio >= 0.9)


def measure_concurrency() -> Iterator[Row]:
    games = tasks(MANY)
    with instant_engine() as engine:
        policy = sdk.Policy.vllm(engine, thinking=False)

        def at(concurrency: int) -> float:
            return milliseconds_each(
                len(games), [os.getpid()], lambda: play("wordle", policy, games, concurrency=concurrency)
            )

        cpu = interleaved("ms", few=lambda: at(64), many=lambda: at(MANY))
    yield within("CPU per episode, 4,096 at once", cpu["many"], "64 at once", cpu["few"], 1.2)


class _Unsent(VllmEngine):
    """Sends only the prompt's last tokens, which leaves every cost but that of sending the prompt."""

    async def generate(self, request: sdk.Request) -> sdk.Generation:
        request.prompt_ids = request.prompt_ids[-64:]
        return await super().generate(request)


def measure_turns() -> Iterator[Row]:
    with instant_engine() as engine:
        whole, unsent = sdk.Policy.vllm(engine, thinking=False), sdk.Policy(_Unsent(engine), thinking=False)

        def a_turn(policy: sdk.Policy, turns: int) -> float:
            games = [task | {"max_turns": turns} for task in tasks(7680 // turns)]
            return 1e3 * milliseconds_each(7680, [os.getpid()], lambda: play("wordle", policy, games, max_steps=turns))

        cpu = interleaved(
            "µs",
            short=lambda: a_turn(whole, 6),
            long=lambda: a_turn(whole, 60),
            short_unsent=lambda: a_turn(unsent, 6),
            long_unsent=lambda: a_turn(unsent, 60),
        )
    yield within(
        "CPU per turn at 60 turns, less sending the prompt", cpu["long_unsent"], "6 turns", cpu["short_unsent"], 1
    )
    yield within("CPU per turn at 60 turns, in all", cpu["long"], "6 turns", cpu["short"], None)


def measure_long_episode() -> Iterator[Row]:
    """100 turns that each add about 1,000 tokens of new text."""

    async def agent(episode: sdk.Episode) -> float:
        rng = random.Random(episode.seed)
        texts = [" ".join(rng.choices(word_pools()[0], k=700)) for _ in range(100)]
        context = episode.open([{"role": "user", "content": "Read on."}])
        for text in texts:
            began = time.process_time()
            turn = await episode.sample(context)
            context = turn.then({"role": "user", "content": text})
            seconds.append(time.process_time() - began)
        assert turn.context_tokens > 100_000, turn.context_tokens
        return 0.0

    with instant_engine() as engine:
        for how, made in ("less sending the prompt", _Unsent(engine)), ("in all", VllmEngine(engine)):
            policy, early, late = sdk.Policy(made, thinking=False), [], []
            for seed in range(ROUNDS + 1):
                seconds: list[float] = []
                assert not sdk.rollout(None, policy, [{}], agent=agent, seed=seed, max_steps=100)[0].error
                early.append(1e6 * statistics.median(seconds[1:11]))
                late.append(1e6 * statistics.median(seconds[-10:]))
            figures = Figure(late[1:], "µs"), "turns 2 to 11", Figure(early[1:], "µs")
            yield within(f"CPU per turn at 100 turns and 100,000 tokens, {how}", *figures, None)


def measure_memory() -> Iterator[Row]:
    """The memory of `tokengym rollout` over the second and the last tenth of its run, less pages mapped from files."""
    with instant_engine() as engine, tempfile.TemporaryDirectory() as folder:
        out, samples = Path(folder, "run.jsonl"), []
        with subprocess.Popen(rollout_command("wordle", engine, out, STREAMED, 256), stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                if out.exists() and (memory := psutil.Process(run.pid).memory_info()).rss:
                    samples.append((out.stat().st_size, (memory.rss - memory.shared) / 1e6))
                time.sleep(0.25)
        with out.open("rb") as lines:
            assert (run.returncode, sum(1 for _ in lines)) == (0, STREAMED)
        size = out.stat().st_size
    early, late = ([mb for written, mb in samples if tenth <= 10 * written / size < tenth + 1] for tenth in (1, 9))
    yield within("Memory at the end of 100,000 episodes", Figure(late, "MB"), "at 10-20,000", Figure(early, "MB"), 1.05)
