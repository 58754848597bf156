"""Describes a `tokengym train` folder: its curves by step, and how each task fared in the episodes that were saved."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import msgspec
from msgspec import Struct

from tokengym.sdk.records.trajectory import StopReason
from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.steps import step_file
from tokengym.sdk.report.summary import WIN_METRICS
from tokengym.server.viewer.index import Index
from tokengym.server.viewer.query import label

_TASKS_SHOWN = 100


class _MetricsLine(Struct):
    """What the curves need of a line of `metrics.jsonl`."""

    phase: str
    step: int
    reward: float | None = None
    win_rate: float | None = None
    sampled_tokens: float | None = None
    truncated: float | None = None
    loss: float | None = None
    validation_loss: float | None = None
    kl: float | None = None
    teacher_kl: float | None = None
    entropy: float | None = None
    logprob_gap: float | None = None
    episodes: int = 0
    errors: int = 0

    @property
    def error_share(self) -> float | None:
        return self.errors / (self.episodes + self.errors) if self.episodes or self.errors else None

    @property
    def unfinished(self) -> float | None:
        """The share of all episodes that a limit or an error stopped. `truncated` counts only the scored ones."""
        if self.truncated is None or not self.episodes:
            return None
        return (self.truncated * self.episodes + self.errors) / (self.episodes + self.errors)


class Curve(Struct):
    title: str
    is_share: bool
    series: dict[str, list[tuple[int, float]]]
    is_warm_start: bool = False
    """Whether it is of the warm start, which numbers its own steps and saves no episodes."""


def describe_training(folder: Path, saved: dict[int, Index]) -> dict[str, Any]:
    """Describe a training run for the page. `saved` has the episodes of each validation, by step."""
    lines, problem = _metrics(folder / "metrics.jsonl")

    def points(phase: str, field: str) -> list[tuple[int, float]]:
        own = (line for line in lines if line.phase == phase)
        return [(line.step, value) for line in own if (value := getattr(line, field)) is not None]

    def curve(title: str, field: str, is_share: bool = False) -> Curve:
        return Curve(title, is_share, {phase: points(phase, field) for phase in ("train", "validation")})

    def warm_start(title: str, is_share: bool = False, **fields: str) -> Curve:
        series = {name: points("warm_start", field) for name, field in fields.items()}
        return Curve(f"Warm start: {title}", is_share, series, is_warm_start=True)

    # A curve can rise only because its worst episodes failed, so the errors are drawn next to it.
    has_errors = any(line.errors for line in lines)
    without = ", errors left out" if has_errors else ""
    curves = [
        curve(f"Reward{without}", "reward"),
        curve(f"Win rate{without}", "win_rate", is_share=True),
        *([curve("Errors", "error_share", is_share=True)] if has_errors else []),
        curve("Length in sampled tokens", "sampled_tokens"),
        curve("Stopped by a limit or an error", "unfinished", is_share=True),
        _stop_reasons(saved),
        curve("Loss", "loss"),
        curve("KL from the reference", "kl"),
        curve("KL from the teacher", "teacher_kl"),
        curve("Entropy", "entropy"),
        curve("Logprob gap between engine and trainer", "logprob_gap"),
        warm_start("loss", train="loss", validation="validation_loss"),
        warm_start("reward", check="reward"),
        warm_start("win rate", is_share=True, check="win_rate"),
    ]
    return {
        "problem": problem,
        "latest": lines[-1] if lines else None,
        "curves": [curve for curve in curves if any(curve.series.values())],
        "steps": [{"step": step, "file": index.name} for step, index in saved.items()],
        "tasks": _tasks(saved),
    }


def describe_step(path: Path) -> dict[str, Any] | None:
    """Say which step a file holds, and how many episodes that step played. None if no training run saved the file."""
    if not (file := step_file(path.absolute())):
        return None
    lines = [line for line in _metrics(file.folder / "metrics.jsonl")[0] if (line.step, line.phase) == file[:2]]
    return {"step": file.step, "phase": file.phase, "played": lines[-1].episodes + lines[-1].errors if lines else None}


def same_task(episode: Digest, saved: Iterable[Index]) -> Iterator[tuple[Index, int]]:
    """Yield the episode that is most like this one from each step that saved its task."""
    for index in saved:
        alike = [
            ((other.group != episode.group, other.sample != episode.sample), number)
            for number, other in enumerate(index.episodes)
            if (other.task_id, other.seat) == (episode.task_id, episode.seat)
        ]
        if alike:
            yield index, min(alike)[1]


def _metrics(path: Path) -> tuple[list[_MetricsLine], str | None]:
    try:
        return _parsed(path.read_bytes())
    except FileNotFoundError:
        return [], None
    except OSError as error:
        return [], f"Cannot read {path.name}: {error.strerror}."


@lru_cache(2)
def _parsed(content: bytes) -> tuple[list[_MetricsLine], str | None]:
    lines: list[_MetricsLine] = []
    *whole, _being_written = content.split(b"\n")
    for number, text in enumerate(whole, 1):
        try:
            if text.strip():
                fields = {**json.loads(text)}  # unlike msgspec, it takes the NaN of a run that diverged
                win_rate = next((fields[name] for name in WIN_METRICS if name in fields), None)
                lines.append(msgspec.convert(fields | {"win_rate": win_rate}, _MetricsLine))
        except (ValueError, TypeError, RecursionError) as error:
            return lines, f"metrics.jsonl, line {number} is damaged: {error}. The steps before it are shown."
    return lines, None


def _stop_reasons(saved: dict[int, Index]) -> Curve:
    counts = {step: Counter(e.stop_reason for e in index.episodes if not e.seat) for step, index in saved.items()}
    series = {
        reason: [(step, seen[reason] / seen.total()) for step, seen in counts.items() if seen]
        for reason in get_args(StopReason)
        if any(seen[reason] for seen in counts.values())
    }
    return Curve("Stop reasons of saved validation episodes", True, series)


def _tasks(saved: dict[int, Index]) -> list[dict[str, Any]]:
    """Return a table of tasks by step. Each cell has the first episode's address, the mean reward and the errors."""
    played: dict[str, dict[int, list[int]]] = {}
    labels = {}
    for step, index in saved.items():
        for number, episode in enumerate(index.episodes):
            if not episode.seat and (episode.task_id in played or len(played) < _TASKS_SHOWN):
                played.setdefault(episode.task_id, {}).setdefault(step, []).append(number)
                labels[episode.task_id] = label(episode.task) or episode.task_id

    def cell(index: Index, numbers: list[int]) -> dict[str, Any]:
        rewards = [reward for number in numbers if (reward := index.episodes[number].reward) is not None]
        return {
            "address": index.row(numbers[0])["address"],
            "reward": fmean(rewards) if rewards else None,
            "errors": len(numbers) - len(rewards),
        }

    return [
        {"task": labels[id_], "steps": {step: cell(saved[step], numbers) for step, numbers in steps.items()}}
        for id_, steps in played.items()
    ]
