"""Keeps the copies of a policy in worker processes in step with its weight updates."""

import itertools
import threading
from typing import NamedTuple

from tokengym.sdk.policies.sampler import Adapter, Sampler

_serials = itertools.count()
_taking = threading.Lock()


class WeightState(NamedTuple):
    """A snapshot of a policy's `WeightStatus`, which is sent to its copies."""

    serial: int
    """A later state has a higher one, in whatever order they arrive."""
    is_paused: bool
    fault: str | None
    version: str | None
    step: int
    versions: dict[int, str | None]
    adapter: Adapter | None


def state_of(sampler: Sampler) -> WeightState:
    weights = sampler.weights
    with _taking:
        now = weights.resumed is not None, weights.fault, weights.version, weights.step, dict(weights.versions)
        return WeightState(next(_serials), *now, sampler.adapter)


async def follow(sampler: Sampler, state: WeightState) -> None:
    """Apply a snapshot to a copy, and wait for the turns that the update would wait for in its own process."""
    weights = sampler.weights
    must_drain = sampler.adapter != state.adapter or (state.is_paused and not sampler.reports_versions)
    weights.version, weights.step = state.version, state.step
    weights.versions = {step: version or weights.versions.get(step) for step, version in state.versions.items()}
    sampler.adapter = state.adapter
    if not state.is_paused:
        weights.resume(state.fault)
    elif weights.resumed is None:
        weights.pause()
    if must_drain:
        await weights.drain(None)
