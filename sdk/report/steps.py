"""Finds the files in which a `tokengym train` folder keeps the episodes of each step."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

Phase = Literal["train", "validation"]

_PHASES: dict[str, Phase] = {"episodes": "train", "samples": "validation"}
_NAME = re.compile(r"step-([0-9]+)\.jsonl(\.gz)?")


class StepFile(NamedTuple):
    """A file with all the episodes of one training step, or with a sample of those of one validation."""

    step: int
    phase: Phase
    path: Path

    @property
    def folder(self) -> Path:
        return self.path.parent.parent


def step_file(path: Path) -> StepFile | None:
    """Tell which step a file holds, if it lies in a training folder."""
    name, phase = _NAME.fullmatch(path.name), _PHASES.get(path.parent.name)
    if name and phase and (path.parent.parent / "run.json").exists():
        return StepFile(int(name[1]), phase, path)
    return None


def step_files(folder: Path) -> list[StepFile]:
    """List a training folder's files of episodes, in the order in which they were played."""
    return sorted(file for inner in _PHASES for path in (folder / inner).glob("step-*") if (file := step_file(path)))


def unsaved_steps(files: Iterable[StepFile]) -> str:
    """Say which training steps a search cannot see, if any. A run deletes the oldest to keep within `episodes_gb`."""
    if (first := min((file.step for file in files if file.phase == "train"), default=None)) is None:
        return "No training step is saved."
    return f"The training steps before {first} are not saved, and were not searched." if first > 1 else ""
