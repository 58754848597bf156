"""This checkout beside the first release, each in fresh processes with the same dependencies, torch among them."""

import compileall
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks import stage
from benchmarks.figures import Figure, Row, interleaved, times_less, within
from benchmarks.workload import instant_engine, tasks, tokenizer_folder
from tests.support.processes import ROOT
from tests.support.programs import first_release
from tokengym import sdk

RELEASE = "the first release"
SHORT_ROUNDS = 20
FILE_BYTES = 70e6


@contextlib.contextmanager
def environs() -> Iterator[dict[str, dict[str, str]]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokengym").symlink_to(next(first_release().parents[1].glob("lib/*/site-packages/tokengym")))
        paths = {"ours": str(ROOT), "theirs": f"{folder}{os.pathsep}{ROOT}"}
        yield {name: os.environ | {"PYTHONPATH": path} for name, path in paths.items()}


@contextlib.contextmanager
def both(engine: str) -> Iterator[dict[str, Callable[..., Any]]]:
    """Two functions that each run a measure of `peers/either_release.py`."""

    def side(environ: dict[str, str]) -> Callable[..., Any]:
        return lambda what, *more: stage.ask(sys.executable, "either_release.py", what, engine, *more, env=environ)

    with environs() as found:
        yield {name: side(environ) for name, environ in found.items()}


def measure_cpu() -> Iterator[Row]:
    """Many short rounds in turn, since the machine's speed drifts by far more than the target allows."""

    def play(side: subprocess.Popen, game: str) -> float:
        print(game, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    with instant_engine() as engine, environs() as found, contextlib.ExitStack() as stack:
        command = [sys.executable, stage.PEERS / "either_release.py", "episode_milliseconds", engine]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [stack.enter_context(subprocess.Popen(command, env=environ, **pipes)) for environ in found.values()]
        for game, work, target in (
            ("wordle", "CPU per episode, environment in process", 1.05),
            ("unrepeated", "CPU per episode, if no tool result ever repeats", None),
        ):
            rounds = [[play(side, game) for side in sides] for _ in range(1 + SHORT_ROUNDS)][1:]
            ours, theirs = (Figure(list(values), "ms") for values in zip(*rounds, strict=True))
            yield within(work, ours, RELEASE, theirs, target)
        for side in sides:
            side.communicate()


def measure_start() -> Iterator[Row]:
    """From before Python starts. Nothing is kept between starts, so a machine's first is like any other."""

    def seconds(environ: dict[str, str], *tokenizer: object) -> float:
        began = time.monotonic()
        stage.ask(sys.executable, "one_turn.py", engine, *tokenizer, env=environ)
        return min(start for start, _ in httpx.get(f"{engine}/busy").json()) - began

    # As an installer does, and did for the release.
    for folder in "tokengym", "environments", "sdk":
        compileall.compile_dir(ROOT / folder, quiet=1)
    with instant_engine(delay=1e-3) as engine, environs() as found, tempfile.TemporaryDirectory() as unusual:
        shutil.copytree(tokenizer_folder(), unusual, dirs_exist_ok=True)
        file = Path(unusual, "tokenizer_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"unknown_setting": True}))
        start = interleaved(
            "s",
            ours=partial(seconds, found["ours"]),
            theirs=partial(seconds, found["theirs"]),
            unusual=partial(seconds, found["ours"], unusual),
        )
    yield times_less("Start to first engine request, torch installed", start["ours"], RELEASE, start["theirs"], 3)
    yield within("The same, if transformers must read the tokenizer", start["unusual"], RELEASE, start["theirs"], None)


def measure_memory() -> Iterator[Row]:
    with instant_engine() as engine, both(engine) as sides, tempfile.TemporaryDirectory() as folder:
        file, policy = Path(folder, "run.jsonl"), sdk.Policy.vllm(engine, thinking=False)
        sdk.rollout("wordle", policy, tasks(64), out=file)
        sdk.rollout("wordle", policy, tasks(round(64 * FILE_BYTES / file.stat().st_size)), out=file, overwrite=True)
        ours, theirs = (Figure([ask("load_megabytes", file)], "MB") for ask in sides.values())
        yield times_less(f"Memory to `load` a file of {file.stat().st_size / 1e6:.0f} MB", ours, RELEASE, theirs, 4)
        (our_mb, our_s, render_s), (their_mb, their_s, _) = (ask("template_run") for ask in sides.values())
    work = '300 turns with `history="template"`'
    yield times_less(f"Memory for {work}", Figure([our_mb], "MB"), RELEASE, Figure([their_mb], "MB"), 4)
    yield within(f"CPU for {work}", Figure([our_s], "s"), RELEASE, Figure([their_s], "s"), None)
    yield within(f"CPU for {work}", Figure([our_s], "s"), "transformers' render alone", Figure([render_s], "s"), None)
