"""Keeps the copies of a policy in worker processes in step with its weight updates."""

import itertools
import threading
from typing import NamedTuple

from tokengym.sdk.policies.sampler import Adapter, Sampler

_serials = itertools.count()
_taking = threading.Lock()


class WeightState(NamedTuple):
    serial: int
    """A later state has a higher one, in whatever order they arrive."""
    closed: bool
    fault: str | None
    version: str | None
    step: int
    versions: dict[int, str | None]
    adapter: Adapter | None


def state_of(sampler: Sampler) -> WeightState:
    gate = sampler.gate
    with _taking:
        now = gate.reopened is not None, gate.fault, gate.version, gate.step, dict(gate.versions)
        return WeightState(next(_serials), *now, sampler.adapter)


async def follow(sampler: Sampler, state: WeightState) -> None:
    """Returns once the update may go on: when no turn is in flight that it would have waited for in its own process."""
    gate = sampler.gate
    must_drain = sampler.adapter != state.adapter or (state.closed and not sampler.reports_versions)
    gate.version, gate.step = state.version, state.step
    gate.versions = {step: version or gate.versions.get(step) for step, version in state.versions.items()}
    sampler.adapter = state.adapter
    if not state.closed:
        gate.open(state.fault)
    elif gate.reopened is None:
        gate.close()
    if must_drain:
        await gate.drain(None)
