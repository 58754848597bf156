"""Estimates a mean score, pass@k and a paired difference when some episodes have no score.

Episodes do not fail at random: a judge may fail on just the worst replies. So a mean is taken over the known scores,
and its interval also covers the cases in which all the unknown scores were the worst, and the best.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import TypeAlias

from tokengym.sdk.report.intervals import Estimate, clipped, estimate, widened

Scores: TypeAlias = list[float | None]
"""The scores of some episodes, with None for one that is unknown."""
Bounds: TypeAlias = tuple[float, float]

SHARE: Bounds = (0.0, 1.0)


def bounds_of(scores: Iterable[float | None]) -> Bounds:
    """Return the worst and the best that an unknown score is taken to be: those that were seen, and at least 0 to 1."""
    seen = [*SHARE, *filled(scores)]
    return min(seen), max(seen)


def filled(scores: Iterable[float | None], unknown: float | None = None) -> list[float]:
    """Put `unknown` in the place of each unknown score, or by default leave those out."""
    return [value for score in scores if (value := unknown if score is None else score) is not None]


def mean_score(tasks: list[list[Scores]], *, share: bool = False) -> Estimate | None:
    """Estimate the mean of the scores in each task's groups. With `share`, they are wins and losses."""
    clusters = [[score for group in task for score in group] for task in tasks]
    bounds = bounds_of(score for cluster in clusters for score in cluster)
    found = _allowing_for_unknown(
        lambda unknown: estimate([filled(cluster, unknown) for cluster in clusters], share=share), clusters, bounds
    )
    return clipped(found, *SHARE) if found and bounds == SHARE else found


def pass_at_k(tasks: list[list[Scores]]) -> dict[int, Estimate]:
    """Estimate the chance that k episodes drawn from a group hold a win, for each power of two and the group size."""
    largest = max((len(filled(group)) for task in tasks for group in task), default=0)
    sizes = sorted({largest, *(2**power for power in range(largest.bit_length()))} - {0})
    return {k: found for k in sizes if (found := _pass_at(k, tasks))}


def _pass_at(k: int, tasks: list[list[Scores]]) -> Estimate | None:
    def with_unknown_as(unknown: float | None) -> Estimate | None:
        wins = [[filled(group, unknown) for group in task] for task in tasks]
        counts = [[(len(group), int(sum(group))) for group in task if len(group) >= k] for task in wins]
        chances = [[1 - math.comb(size - won, k) / math.comb(size, k) for size, won in task] for task in counts]
        return estimate(chances, share=True, draws=sum(size for task in counts for size, _ in task) / k)

    return _allowing_for_unknown(with_unknown_as, [group for task in tasks for group in task], SHARE)


def mean_gain(pairs: Sequence[tuple[Scores, Scores]], *, share: bool = False) -> Estimate | None:
    """Estimate how far the second scores of a task lie above the first. Each task counts once."""
    scores = [score for pair in pairs for side in pair for score in side]
    if not (known := filled(scores)):
        return None
    worst, best = bounds = bounds_of(known)

    def with_unknown_as(unknown: float | None) -> Estimate | None:
        # The gain is least where the second did its worst and the first its best.
        opposite = None if unknown is None else best if unknown == worst else worst
        sides = [(filled(first, opposite), filled(second, unknown)) for first, second in pairs]
        reach = best - worst if share or unknown is not None else max(known) - min(known)
        gains = [fmean(second) - fmean(first) for first, second in sides if first and second]
        found = estimate([[gain] for gain in gains], reach=reach)
        return _between_shares(found, gains) if found and bounds == SHARE else found

    return _allowing_for_unknown(with_unknown_as, [scores], bounds)


def _between_shares(found: Estimate, gains: list[float]) -> Estimate:
    """Fit an interval to gains from -1 to 1. Near those ends t covers too rarely, so Wilson's interval joins it."""
    halved = estimate([[(gain + 1) / 2] for gain in gains], share=True)
    if found.low is None or halved is None or halved.low is None or halved.high is None:
        return found
    wilson = Estimate(found.mean, 2 * halved.low - 1, 2 * halved.high - 1)
    return clipped(widened(found, [wilson]), -1.0, 1.0)


def _allowing_for_unknown(
    with_unknown_as: Callable[[float | None], Estimate | None], scores: list[Scores], bounds: Bounds
) -> Estimate | None:
    found, left_out = with_unknown_as(None), sum(some.count(None) for some in scores)
    return widened(found, [with_unknown_as(bound) for bound in bounds], left_out) if found and left_out else found
