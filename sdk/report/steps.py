"""The episodes that a `tokengym train` folder keeps of each step."""

import re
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
    return (
        StepFile(int(name[1]), phase, path) if name and phase and (path.parent.parent / "run.json").exists() else None
    )


def step_files(folder: Path) -> list[StepFile]:
    """List a training folder's files of episodes, in the order in which they were played."""
    return sorted(file for inner in _PHASES for path in (folder / inner).glob("step-*") if (file := step_file(path)))
