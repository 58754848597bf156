"""Repeated measurements, and the table rows that compare them with a target."""

import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

ROUNDS = 5


class Figure(NamedTuple):
    values: list[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        low, median, high = (_three_digits(value) for value in (min(self.values), self.median, max(self.values)))
        return f"{median} {self.unit}" + (f" ({low}-{high})" if len(self.values) > 1 else "")


class Row(NamedTuple):
    work: str
    ours: str
    beside: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None


def times_less(work: str, ours: Figure, peer: str, theirs: Figure, target: float | None) -> Row:
    ratio = theirs.median / ours.median
    result = f"{ratio:,.1f}x less" if ratio >= 1 else f"{1 / ratio:.1f}x more"
    verdict = (f"{target:g}x less" if target > 1 else "less", ratio >= target) if target else ("", None)
    return Row(work, str(ours), f"{peer}: {theirs}", result, *verdict)


def within(work: str, ours: Figure, base: str, theirs: Figure, target: float | None) -> Row:
    ratio = ours.median / theirs.median
    verdict = (f"within {target:g}x", ratio <= target) if target else ("", None)
    return Row(work, str(ours), f"{base}: {theirs}", f"{ratio:.2f}x", *verdict)


def interleaved(unit: str, rounds: int = ROUNDS, **measures: Callable[[], float]) -> dict[str, Figure]:
    """One warm-up, then rounds in turn, so that a change in the machine's load falls on all alike."""
    results = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)][1:]
    return {name: Figure([values[name] for values in results], unit) for name in measures}


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time of these processes, with all their threads."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def milliseconds_each(count: int, pids: list[int], work: Callable[[], object]) -> float:
    before = cpu_seconds(pids)
    work()
    return (cpu_seconds(pids) - before) / count * 1e3


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
