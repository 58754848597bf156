"""A coding agent's episode: 20 turns, each of 4,000 sampled tokens and a result of 20 kB of unseen source."""

import asyncio
import contextlib
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from benchmarks import stage
from benchmarks.coding_engine import sampled_turns
from benchmarks.figures import Figure, Row, interleaved, milliseconds_each, within
from benchmarks.workload import (
    CODING_AT_ONCE,
    CODING_RESULT,
    CODING_TOKENS,
    CODING_TURNS,
    source_text,
    tokenizer_folder,
)
from tokengym import sdk
from tokengym.environments import ToolEnvironment, tool
from tokengym.environments.core import background

ROUNDS = 3
POLICY = {"thinking": False, "max_tokens": 2**16}
_MANY, _SLOW_TURNS, _SECONDS_A_TURN = 1024, 5, 10


class Repository(ToolEnvironment):
    """The opening shows a file too, so each turn's prompt has one new file to encode."""

    blocking = False

    def prompt(self) -> str:
        return f"Fix the bug.\n{self.read('file.py')}"

    @tool
    def read(self, path: str) -> str:
        """Read a file."""
        return source_text(self.task.get("result", CODING_RESULT))

    def reward(self, transcript: object) -> float:
        return 0.0


class EngineInProcess(sdk.Engine):
    def __init__(self, tokens: int = CODING_TOKENS) -> None:
        self._turns = sampled_turns(plain_tokenizer(), tokens)

    async def generate(self, request: sdk.Request) -> sdk.Generation:
        assert request.prompt_ids  # any engine reads them
        await asyncio.sleep(0)
        return sdk.Generation(*map(list, random.choice(self._turns)))


def plain_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))


def policy_in_process(tokens: int = CODING_TOKENS, **options: object) -> sdk.Policy:
    return sdk.Policy(EngineInProcess(tokens), tokenizer=str(tokenizer_folder()), **POLICY | options)


def coding_engine(seconds: float = 0) -> contextlib.AbstractContextManager[stage.Server]:
    """The scripted vLLM, in a process whose CPU is never counted."""
    command = sys.executable, "-m", "benchmarks.coding_engine", tokenizer_folder(), seconds
    return stage.server(*command, health="/v1/models")


def play(
    policy: sdk.Policy, count: int, turns: int = CODING_TURNS, env: object = Repository, task: object = None, **options
) -> sdk.Batch:
    """Play and save some episodes."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"concurrency": CODING_AT_ONCE, "max_steps": turns, "out": Path(folder, "run.jsonl")} | options
        batch = sdk.rollout(env, policy, [task or {}] * count, **options)
    assert all(episode.error is None and len(episode.turns) == turns for episode in batch), batch[0].error
    return batch


def cpu_for_a_turn(policy: sdk.Policy, count: int = CODING_AT_ONCE, servers: tuple[int, ...] = (), **options) -> float:
    return milliseconds_each(count * CODING_TURNS, [os.getpid(), *servers], lambda: play(policy, count, **options))


def longest_stall(policy: sdk.Policy) -> tuple[float, float]:
    """The most milliseconds that the event loop took to come round: on the clock, and of its own CPU."""
    ticks: list[tuple[float, float]] = []

    async def start() -> asyncio.Task[None]:
        return asyncio.create_task(tick())

    async def tick() -> None:
        while True:
            ticks.append((time.perf_counter(), time.thread_time()))
            await asyncio.sleep(0.001)

    ticking = background.run(start())
    play(policy, CODING_AT_ONCE)
    ticking.get_loop().call_soon_threadsafe(ticking.cancel)
    wall, cpu = (max(map(float.__sub__, times[1:], times)) for times in zip(*ticks, strict=True))
    return 1e3 * wall, 1e3 * cpu


def measure() -> Iterator[Row]:
    def encoding_alone() -> float:
        texts = [source_text() for _ in range(64)]
        return milliseconds_each(len(texts), [os.getpid()], lambda: [tokenizer.encode(text).ids for text in texts])

    with coding_engine() as engine:
        tokenizer, near, far = plain_tokenizer(), policy_in_process(), sdk.Policy.vllm(engine.url, **POLICY)
        cpu = interleaved(
            "ms", ROUNDS, near=lambda: cpu_for_a_turn(near), far=lambda: cpu_for_a_turn(far), alone=encoding_alone
        )
        stalls = [longest_stall(far) for _ in range(ROUNDS)]
    beside = "`tokenizers` encoding its result", cpu["alone"]
    yield within("CPU for a coding turn, with no HTTP", cpu["near"], *beside, 0.33)
    yield within("CPU for a coding turn, over HTTP", cpu["far"], *beside, 0.5)
    wall, busy = (Figure(list(values), "ms") for values in zip(*stalls, strict=True))
    yield Row("Longest stall of the event loop", str(wall), f"its own CPU: {busy}", "", "50 ms", wall.median <= 50)


def measure_template() -> Iterator[Row]:
    policy = policy_in_process(history="template")
    cpu = interleaved(
        "ms", ROUNDS, one=lambda: cpu_for_a_turn(policy, 8, concurrency=1), eight=lambda: cpu_for_a_turn(policy, 8)
    )
    yield within('CPU for a coding turn with `history="template"`, 8 at once', cpu["eight"], "1", cpu["one"], 1.2)


def measure_busy() -> Iterator[Row]:
    """Busy is the share of the engine's seats in use, from its first request until an episode has had five turns."""
    with coding_engine(_SECONDS_A_TURN) as engine:
        policy = sdk.Policy.vllm(engine.url, **POLICY)
        play(policy, _MANY, _SLOW_TURNS, concurrency=_MANY)
        turns = sorted(httpx.get(f"{engine.url}/busy", timeout=60).json())
    first, last = turns[0][0], turns[-_MANY][1]
    working = sum(min(end, last) - start for start, end in turns if start < last)
    busy = 100 * working / (_MANY * (last - first))
    work = f"Engine kept busy at {_SECONDS_A_TURN} s a turn, {_MANY:,} coding episodes at once"
    yield Row(work, str(Figure([busy], "%")), target="95%", met=busy >= 95)
