"""What only a fresh process can show: the time to its first request, and its peak memory."""

import compileall
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks import stage
from benchmarks.figures import Figure, Row, interleaved, within
from benchmarks.workload import instant_engine, tasks, tokenizer_folder
from tests.support.processes import ROOT
from tokengym import sdk

FILE_BYTES = 70e6


def ask(script: str, *arguments: object) -> Any:
    return stage.ask(sys.executable, script, *arguments, env=os.environ | {"PYTHONPATH": str(ROOT)})


def measure_start() -> Iterator[Row]:
    """Time a program from before Python starts. Nothing is kept between starts, so the first is like any other."""

    def seconds() -> float:
        began = time.monotonic()
        ask("one_turn.py", engine)
        return min(start for start, _ in httpx.get(f"{engine}/busy").json()) - began

    for folder in "tokengym", "environments", "sdk":
        compileall.compile_dir(ROOT / folder, quiet=1)  # as an installer does
    with instant_engine(delay=1e-3) as engine:
        yield Row("Start to first engine request, torch installed", str(interleaved("s", ours=seconds)["ours"]))


def measure_memory() -> Iterator[Row]:
    with instant_engine() as engine, tempfile.TemporaryDirectory() as folder:
        file, policy = Path(folder, "run.jsonl"), sdk.Policy.vllm(engine, thinking=False)
        sdk.rollout("wordle", policy, tasks(64), out=file)
        sdk.rollout("wordle", policy, tasks(round(64 * FILE_BYTES / file.stat().st_size)), out=file, overwrite=True)
        loading = Figure([ask("tokengym_memory.py", "load_megabytes", engine, file)], "MB")
        yield Row(f"Memory to `load` a file of {file.stat().st_size / 1e6:.0f} MB", str(loading))
        megabytes, seconds, rendering = ask("tokengym_memory.py", "template_run", engine)
    work = '300 turns with `history="template"`'
    yield Row(f"Memory for {work}", str(Figure([megabytes], "MB")))
    yield within(
        f"CPU for {work}", Figure([seconds], "s"), "transformers' render alone", Figure([rendering], "s"), None
    )


def measure_wide_tree() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tree.jsonl")
        peaks = {"play and save": ask("tokengym_memory.py", "wide_tree", tokenizer_folder(), file)}
        peaks["load"] = ask("tokengym_memory.py", "load_megabytes", "", file)
        size = Figure([file.stat().st_size / 1e6], "MB")
    for work, peak in peaks.items():
        yield within(f"Peak memory to {work} a tree of 500 branches", Figure([peak], "MB"), "its file", size, 1.5)
