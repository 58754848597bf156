"""Serves NeMo Gym's `/aggregate_metrics`, which gives statistics of the numbers in rollouts that are not masked."""

import asyncio
import collections
import math
import statistics
from typing import Any

import msgspec

from tokengym.server.resources.request import Route, RouteRequest

Row = dict[str, Any]
_TASK, _REPEAT = "_ng_task_index", "_ng_rollout_index"
_LARGEST = 1e100  # so that no square overflows


class GymRollouts(msgspec.Struct):
    verify_responses: list[Row]


class GymAggregate(msgspec.Struct):
    agent_metrics: Row = {}
    key_metrics: Row = {}
    group_level_metrics: list[Row] = []
    repeat_level_metrics: list[Row] = []
    perf_summary: Row | None = None


async def aggregate_metrics(request: RouteRequest) -> bytes:
    """Summarise rollouts: over all, for each task, and for each repeat."""
    return await asyncio.to_thread(lambda: msgspec.json.encode(aggregate(request.read(GymRollouts).verify_responses)))


def aggregate(rollouts: list[Row]) -> GymAggregate:
    if not rollouts:
        return GymAggregate()
    scored = [row for row in rollouts if not row.get("mask_sample")]
    tasks, repeats = _grouped(scored, _TASK), _grouped(scored, _REPEAT)
    coverage = {
        "coverage/measured_rollouts": len(scored),
        "coverage/masked_rollouts": len(rollouts) - len(scored),
        "coverage/measured_tasks": len(tasks),
        "coverage/fully_masked_tasks": len(_grouped(rollouts, _TASK)) - len(tasks),
    }
    coverage = coverage if len(scored) < len(rollouts) else {}
    overall = _describe(scored)
    return GymAggregate(
        agent_metrics=overall | coverage | {"num_repeats": len(_grouped(rollouts, _REPEAT))},
        key_metrics={name: value for name, value in overall.items() if name.startswith("mean/")} | coverage,
        group_level_metrics=[{_TASK: index, **_describe(rows)} for index, rows in tasks.items()],
        repeat_level_metrics=[{_REPEAT: index, **_describe(rows)} for index, rows in repeats.items()],
    )


def _grouped(rows: list[Row], key: str) -> dict[int, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[index if isinstance(index := row.get(key), int) else 0].append(row)
    return dict(sorted(groups.items()))


def _describe(rows: list[Row]) -> Row:
    columns = collections.defaultdict(list)
    for row in rows:
        for name, value in _numbers(row).items():
            columns[name].append(float(value))
    return {f"{stat}/{name}": value for name, column in columns.items() for stat, value in _statistics(column).items()}


def _numbers(row: Row) -> Row:
    """Collect a row's numbers. NeMo Gym's agents leave some under `info`, and the token counts under `usage`."""
    usage = response.get("usage") if isinstance(response := row.get("response"), dict) else None
    return {
        name: value
        for part in (usage, row.get("info"), row)
        if isinstance(part, dict)
        for name, value in part.items()
        if isinstance(value, int | float) and abs(value) < _LARGEST and not name.startswith(("_", "mask_sample"))
    }


def _statistics(values: list[float]) -> Row:
    from tokengym.sdk.report.scores import t_quantile  # here, so that the server starts without the SDK

    count, mean = len(values), statistics.fmean(values)
    spread = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(count - 1, 1))
    found = {"mean": mean, "max": max(values), "min": min(values), "median": statistics.median(values), "std": spread}
    if count > 1:
        error = spread / math.sqrt(count)
        margin = t_quantile(count - 1) * error
        found |= {"sem": error, "ci_low_95": mean - margin, "ci_high_95": mean + margin}
    return found


ROUTES = (Route("POST", "aggregate_metrics", aggregate_metrics, GymRollouts, GymAggregate),)
