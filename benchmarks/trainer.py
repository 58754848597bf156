"""Measures a step of `tokengym train` beside one of TRL's `GRPOTrainer`, and the memory of a very long row."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import stage
from benchmarks.figures import Figure, Row, times_less
from tests.support.processes import ROOT
from tests.support.programs import CACHE

_LONG_ROW, _VOCABULARY, _MOST_MEGABYTES = 16_000, 150_000, 2_000
_MOST_DIFFERENCE = 0.25
"""By what share the two trainers' numbers of sampled tokens may differ, since each draws its own."""


def _ask(*arguments: object) -> Any:
    environ = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return stage.ask(sys.executable, "training_step.py", *arguments, env=environ)


def measure() -> Iterator[Row]:
    if not ((models := CACHE / "bench-trainer") / "Warehouse").exists():
        _ask("make_models", models)
    with ThreadPoolExecutor(2) as pool:  # TRL's run with tools takes longer than the other three together
        runs = {
            (side, env): pool.submit(_ask, side, models, env)
            for env in ("Warehouse", "Talk")
            for side in ("trl", "ours")
        }
    for env, work in (
        ("Talk", "a training step of one turn"),
        ("Warehouse", "a training step of four turns with a tool"),
    ):
        ours, theirs = runs["ours", env].result(), runs["trl", env].result()
        if abs(ours["tokens"] / theirs["tokens"] - 1) > _MOST_DIFFERENCE:
            raise RuntimeError(f"The trainers did different work in {work}: {ours} beside TRL's {theirs}.")
        work += f", with {ours['tokens']:,.0f} sampled tokens and {theirs['tokens']:,.0f} in TRL"
        for name, key, unit, target in ("User CPU", "seconds", "s", 8), ("Peak memory", "megabytes", "MB", 4):
            yield times_less(
                f"{name} for {work}", Figure([ours[key]], unit), "TRL", Figure([theirs[key]], unit), target
            )


def measure_long_row() -> Iterator[Row]:
    megabytes = _ask("long_row", _LONG_ROW, _VOCABULARY)["megabytes"]
    work = f"Peak memory to train a row of {_LONG_ROW:,} tokens, with a vocabulary of {_VOCABULARY:,}"
    yield Row(work, str(Figure([megabytes], "MB")), target=f"{_MOST_MEGABYTES:,} MB", met=megabytes <= _MOST_MEGABYTES)
