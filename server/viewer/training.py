"""A `tokengym train` folder as a whole: curves by step, and how each task fared in the episodes that were saved."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import msgspec
from msgspec import Struct

from tokengym.sdk.records.trajectory import StopReason
from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.summary import WIN_METRICS
from tokengym.server.viewer.index import Index
from tokengym.server.viewer.query import label

_TASKS_SHOWN = 100


class _Line(Struct):
    """What the curves need of a line of `metrics.jsonl`."""

    phase: str
    step: int
    reward: float | None = None
    win_rate: float | None = None
    sampled_tokens: float | None = None
    truncated: float | None = None
    episodes: int = 0
    errors: int = 0

    @property
    def error_share(self) -> float | None:
        return self.errors / (self.episodes + self.errors) if self.episodes or self.errors else None

    @property
    def unfinished(self) -> float | None:
        """`truncated` is a share of the scored episodes alone."""
        if self.truncated is None or not self.episodes:
            return None
        return (self.truncated * self.episodes + self.errors) / (self.episodes + self.errors)


class Curve(Struct):
    title: str
    is_share: bool
    series: dict[str, list[tuple[int, float]]]


def describe_training(folder: Path, saved: dict[int, Index]) -> dict[str, Any]:
    lines, problem = _metrics(folder / "metrics.jsonl")

    def curve(title: str, value: Callable[[_Line], float | None], is_share: bool = False) -> Curve:
        series: dict[str, list[tuple[int, float]]] = {"train": [], "validation": []}
        for line in lines:
            if line.phase in series and (found := value(line)) is not None:
                series[line.phase].append((line.step, found))
        return Curve(title, is_share, series)

    # A curve can rise only because its worst episodes failed, so the errors are drawn next to it.
    has_errors = any(line.errors for line in lines)
    without = ", errors left out" if has_errors else ""
    curves = [
        curve(f"Reward{without}", lambda line: line.reward),
        curve(f"Win rate{without}", lambda line: line.win_rate, is_share=True),
        curve("Errors", lambda line: line.error_share if has_errors else None, is_share=True),
        curve("Length in sampled tokens", lambda line: line.sampled_tokens),
        curve("Stopped by a limit or an error", lambda line: line.unfinished, is_share=True),
        _stop_reasons(saved),
    ]
    return {
        "problem": problem,
        "latest": lines[-1] if lines else None,
        "curves": [curve for curve in curves if any(curve.series.values())],
        "steps": [{"step": step, "file": index.name} for step, index in saved.items()],
        "tasks": _tasks(saved),
    }


def same_task(episode: Digest, saved: Iterable[Index]) -> Iterator[tuple[Index, int]]:
    """From each step that saved this task, the episode that is most like this one."""
    for index in saved:
        alike = [
            ((other.group != episode.group, other.sample != episode.sample), number)
            for number, other in enumerate(index.episodes)
            if (other.task_id, other.seat) == (episode.task_id, episode.seat)
        ]
        if alike:
            yield index, min(alike)[1]


def _metrics(path: Path) -> tuple[list[_Line], str | None]:
    lines: list[_Line] = []
    try:
        *whole, _being_written = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return lines, None
    except OSError as error:
        return lines, f"Cannot read {path.name}: {error.strerror}."
    for number, text in enumerate(whole, 1):
        try:
            if text.strip():
                fields = {**json.loads(text)}  # unlike msgspec, it takes the NaN of a run that diverged
                win_rate = next((fields[name] for name in WIN_METRICS if name in fields), None)
                lines.append(msgspec.convert(fields | {"win_rate": win_rate}, _Line))
        except (ValueError, TypeError, RecursionError) as error:
            return lines, f"{path.name}, line {number} is damaged: {error}. The steps before it are shown."
    return lines, None


def _stop_reasons(saved: dict[int, Index]) -> Curve:
    counts = {step: Counter(e.stop_reason for e in index.episodes if not e.seat) for step, index in saved.items()}
    series = {
        reason: [(step, seen[reason] / seen.total()) for step, seen in counts.items() if seen]
        for reason in get_args(StopReason)
        if any(seen[reason] for seen in counts.values())
    }
    return Curve("Stop reasons of the saved episodes", True, series)


def _tasks(saved: dict[int, Index]) -> list[dict[str, Any]]:
    """For each task and step, the first episode's address, the mean reward and the number of errors."""
    played: dict[str, dict[int, list[int]]] = {}
    labels = {}
    for step, index in saved.items():
        for number, episode in enumerate(index.episodes):
            if not episode.seat and (episode.task_id in played or len(played) < _TASKS_SHOWN):
                played.setdefault(episode.task_id, {}).setdefault(step, []).append(number)
                labels[episode.task_id] = label(episode)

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
