"""`python -m benchmarks.learning FOLDER [PART...]` trains the recipes of docs/recipes.md, and checks that they learn.

Each run has a folder of its own in FOLDER, and one that has finished there is not trained again.
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from tests.support.processes import ROOT
from tokengym.environments.core.importing import import_named
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.objectives import OBJECTIVES

Finding = tuple[str, bool]
"""What was measured, and whether it is as it should be."""

EXAMPLES = ROOT / "examples"
_FEWER = "validation.tasks=1000"


def run(out: Path, recipe: str, *overrides: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a run's first and last validation."""
    if not (out / "model").exists():
        began = time.process_time()
        train(load_config(EXAMPLES / recipe, overrides), out, resume=True)
        print(f"{out.name} took {time.process_time() - began:.0f} s of CPU.", flush=True)
    first, *_, last = logged(out, "validation")
    return first, last


def logged(out: Path, phase: str) -> list[dict[str, Any]]:
    """Return the metrics that a run logged in one phase."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["phase"] == phase]


def from_the_warm_start(folder: Path, name: str, *overrides: str) -> tuple[float, float]:
    """Train the safe recipe's starting model. Return its held-out win rate before and after."""
    run(folder / "safe", "safe_tiny.yaml")
    start = ("untrained=null", "warm_start=null", f"model={folder / 'safe' / 'start'}", "validation.every=1000")
    first, last = run(folder / name, "safe_tiny.yaml", *start, *overrides)
    return first["won"], last["won"]


def images(folder: Path) -> Iterator[Finding]:
    for name, shuffled in ("colors", False), ("colors-shuffled", True):
        first, last = run(folder / name, "colors_tiny.yaml", f"env_options.shuffled={shuffled}")
        is_right = last["reward"] < 0.33 if shuffled else last["reward"] > 0.9
        yield f"{name}: {first['reward']:.1%} to {last['reward']:.1%} of held-out pictures", is_right


def distillation(folder: Path) -> Iterator[Finding]:
    steps = load_config(EXAMPLES / "safe_distill.yaml").steps
    _, by_reward = from_the_warm_start(folder, "safe-short", f"steps={steps}")
    models = (f"model={folder / 'safe' / 'start'}", f"teacher.model={folder / 'safe' / 'model'}")
    first, last = run(folder / "safe-student", "safe_distill.yaml", *models)
    text = f"{steps} steps: {first['won']:.1%} to {last['won']:.1%} of held-out codes, and by GRPO {by_reward:.1%}"
    yield text, last["won"] > max(by_reward, 0.9)


def smollm2(folder: Path) -> Iterator[Finding]:
    first, last = run(folder / "smollm2-student", "distill_smollm2.yaml")
    text = f"divergence on held-out requests: {first['teacher_kl']:.3f} to {last['teacher_kl']:.3f}"
    yield text, last["teacher_kl"] < first["teacher_kl"]


def objectives(folder: Path) -> Iterator[Finding]:
    for name in sorted(OBJECTIVES.keys() - {"default"}):
        # Several updates on each batch, since the losses differ only once the ratios have left 1.
        before, after = from_the_warm_start(folder, name, f"objective={name}", "steps=20", "updates_per_step=2", _FEWER)
        yield f"{name}: {before:.1%} to {after:.1%} of held-out codes", after > 2 * before


class MostlyUseless(import_named(f"{EXAMPLES / 'safe.py'}:Safe")):  # type: ignore[misc]
    """Of 256 training tasks, 112 are paid whatever the model does, and 112 are never paid."""

    def reward(self, transcript: Any) -> float:
        kind = _KINDS.get(self.task.code, "real")
        return float(kind == "trivial" or (kind == "real" and self.won))


_TRAINING_CODES = [secret.code for secret in MostlyUseless.tasks(None, "train", random.Random(0))]
_KINDS = dict(zip(_TRAINING_CODES, ["real"] * 32 + ["trivial", "impossible"] * 112, strict=False))


def curriculum(folder: Path) -> Iterator[Finding]:
    (tasks := folder / "mostly-useless.jsonl").write_text("".join(json.dumps({"code": c}) + "\n" for c in _KINDS))
    for seed in range(3):
        common = (f"env={__file__}:MostlyUseless", f"task_file={tasks}", f"seed={seed}", _FEWER)
        names = f"every-task-{seed}", f"curriculum-{seed}"
        _, plain = from_the_warm_start(folder, names[0], *common, "steps=160")
        before, skipping = from_the_warm_start(folder, names[1], *common, "steps=80", "curriculum=true")
        more, fewer = (sum(line["episodes"] for line in logged(folder / name, "train")) for name in names)
        text = f"{before:.1%} to {plain:.1%} in {more:,} episodes, and with `curriculum` {skipping:.1%} in {fewer:,}"
        yield f"seed {seed}: {text}", skipping >= plain and 2 * fewer <= more


PARTS = {part.__name__: part for part in (images, distillation, smollm2, objectives, curriculum)}


def main(folder: str, *names: str) -> int:
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"Unknown part {unknown.pop()!r}. The parts are: {', '.join(PARTS)}.")
    transformers.logging.disable_progress_bar()
    Path(folder).mkdir(parents=True, exist_ok=True)
    misses = 0
    for name in names or PARTS:
        for text, is_right in PARTS[name](Path(folder).absolute()):
            print(f"{'ok  ' if is_right else 'MISS'} {name}: {text}", flush=True)
            misses += not is_right
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
