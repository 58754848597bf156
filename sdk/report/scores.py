"""Estimates a mean score, pass@k and a paired difference, each with a 95% interval.

Values come in clusters, such as the episodes of one task, and only the clusters are taken to be independent. With fewer
than two clusters there is no interval.

Episodes do not fail at random: a judge may fail on just the worst replies. So a mean is taken over the known scores,
and its interval also covers the cases in which all the unknown scores were the worst, and the best.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import TypeAlias

from msgspec import Struct

_Z = 1.959964
_ROUNDING = 1e-12
_T_FOR_FEW = (12.7062, 4.3027, 3.1824, 2.7764)
Scores: TypeAlias = list[float | None]
"""The scores of some episodes, with None for one that is unknown."""
Bounds: TypeAlias = tuple[float, float]

SHARE: Bounds = (0.0, 1.0)


class Estimate(Struct):
    """A mean with its 95% interval. `low` and `high` are None if there is too little data for one."""

    mean: float
    low: float | None = None
    high: float | None = None
    left_out: int = 0
    """How many episodes have no score. The mean leaves them out, and the interval allows them any score."""


def estimate(
    clusters: Sequence[Sequence[float]], *, share: bool = False, reach: float | None = None, draws: float = math.inf
) -> Estimate | None:
    """Estimate the mean of all the values, with Student's t on the leave-one-cluster-out standard error.

    Near a bound, such an interval is too narrow. So shares, and values of which most lie at their least or their
    greatest, get Wilson's interval instead, for the number of independent values that would vary as much.

    Args:
        clusters: The values, in their independent clusters.
        share: Whether the values lie from 0 to 1.
        reach: For differences, the largest that one could be. They always use t, since the extremes seen are no bounds.
        draws: Where each value sums up several wins and losses, how many independent ones there are at most.
    """
    clusters = [cluster for cluster in clusters if cluster]
    values = [value for cluster in clusters for value in cluster]
    if not values:
        return None
    least, greatest = min(values), max(values)
    mean = least if least == greatest else math.fsum(values) / len(values)
    if len(clusters) < 2:
        return Estimate(mean)
    count = len(clusters)
    shifts = [(mean * len(cluster) - sum(cluster)) / (len(values) - len(cluster)) for cluster in clusters]
    centre = sum(shifts) / count
    error = math.sqrt((count - 1) / count) * math.hypot(*(shift - centre for shift in shifts))
    t = t_quantile(count - 1)

    if share:
        least, greatest = 0.0, 1.0
    elif error <= _ROUNDING * max(abs(least), abs(greatest), reach or 0.0):
        # The clusters all agree, but unseen ones may not. Allow for as large a share of those as Wilson's interval
        # allows wins after a run with none, and let them differ as far as is possible.
        low, high = (least, greatest) if reach is None else (-reach, reach)
        unseen = _wilson(0.0, count, _Z)[1]
        if high - low <= _ROUNDING * abs(mean):
            return Estimate(mean)
        return Estimate(mean, mean + unseen * (low - mean), mean + unseen * (high - mean))
    elif reach is not None or 2 * max(values.count(least), values.count(greatest)) <= len(values):
        return Estimate(mean, mean - t * error, mean + t * error)
    width = greatest - least
    rate = (mean - least) / width
    if rate * (1 - rate) <= 0:
        # Nothing shows how alike a cluster's values are, so assume the worst.
        low, high = _wilson(rate, count, _Z)
    else:
        size = rate * (1 - rate) / max((error / width) ** 2, 1e-300)
        two_valued = values.count(least) + values.count(greatest) == len(values)
        low, high = _wilson(rate, min(size, len(values) if two_valued else draws), t)
    return Estimate(mean, min(least + width * low, mean), max(least + width * high, mean))


def widened(found: Estimate, extremes: Sequence[Estimate | None], left_out: int = 0) -> Estimate:
    """Stretch an interval so that it holds those of `extremes` too."""
    cases = [found, *filter(None, extremes)]
    if all(case.low is None for case in cases):
        return Estimate(found.mean, left_out=left_out)
    ends = [end for case in cases for end in (case.mean, case.low, case.high) if end is not None]
    return Estimate(found.mean, min(ends), max(ends), left_out)


def clipped(found: Estimate, least: float, greatest: float) -> Estimate:
    """Cut an interval to the values that its mean can take."""
    if found.low is None or found.high is None:
        return found
    return Estimate(found.mean, max(found.low, least), min(found.high, greatest), found.left_out)


def _wilson(rate: float, size: float, quantile: float) -> tuple[float, float]:
    pull = quantile**2 / size
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(max(pull * rate * (1 - rate), 0.0) + pull**2 / 4) / (1 + pull)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def t_quantile(degrees: int) -> float:
    """Return the 97.5% point of Student's t, within 0.001, from its expansion around the normal one."""
    if degrees <= len(_T_FOR_FEW):
        return _T_FOR_FEW[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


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
    """Adjust an interval for gains from -1 to 1. Near those ends t is too narrow, so it is widened to hold Wilson's."""
    halved = estimate([[(gain + 1) / 2] for gain in gains], share=True)
    if found.low is None or halved is None or halved.low is None or halved.high is None:
        return found
    wilson = Estimate(found.mean, 2 * halved.low - 1, 2 * halved.high - 1)
    return clipped(widened(found, [wilson]), -1.0, 1.0)


def _allowing_for_unknown(
    with_unknown_as: Callable[[float | None], Estimate | None], scores: list[Scores], bounds: Bounds
) -> Estimate | None:
    """Estimate from the known scores, and widen the interval to cover the worst and the best for the unknown ones."""
    found, left_out = with_unknown_as(None), sum(some.count(None) for some in scores)
    return widened(found, [with_unknown_as(bound) for bound in bounds], left_out) if found and left_out else found
