"""Plays episodes for another process. It holds nothing that a call cannot make again, so a restarted one carries on."""

import asyncio
import contextlib
import faulthandler
import pickle
from typing import NamedTuple

from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.episodes.state import Player
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policies.weights import copies
from tokengym.sdk.records.trajectory import RunSettings, Trajectory
from tokengym.sdk.runs.executor import OnThisLoop
from tokengym.sdk.runs.module_state import ModuleFollower, ModuleState
from tokengym.sdk.runs.process_limits import affordable_concurrency, fewer_collections
from tokengym.sdk.runs.sources import Sources

_IDLE_POLICIES_KEPT = 3
_GRACE_SECONDS = 30.0
"""How much longer than `env_timeout` a worker may be stuck before it ends itself."""


class PackedJob(NamedTuple):
    job: bytes
    """Without its players."""
    players: dict[str | None, tuple[str, bytes, RunSettings]]
    """Each completer has a key, by which a worker knows that it has loaded it before."""
    modules: dict[str, ModuleState]
    env_timeout: float | None


class _HeldJob(NamedTuple):
    executor: asyncio.Future[OnThisLoop]
    holder: asyncio.Task[None]
    """It holds what the run has set up."""
    episodes: set[asyncio.Task[Played]]


class EpisodeWorker:
    def __init__(self) -> None:
        self._completers: dict[str, Completer] = {}
        self._in_use: list[str] = []
        self._weights: dict[str, copies.WeightState] = {}
        self._jobs: dict[str, _HeldJob] = {}
        self._modules = ModuleFollower()

    async def begin(self, job_id: str, job: PackedJob) -> None:
        if job_id not in self._jobs:
            ready = asyncio.get_running_loop().create_future()
            self._jobs[job_id] = _HeldJob(ready, asyncio.create_task(self._hold(job, ready)), set())
        await asyncio.shield(self._jobs[job_id].executor)

    async def play(self, job_id: str, blank: Trajectory, env: str) -> Played | None:
        """None if the job is unknown here, as it is after a restart."""
        if (job := self._jobs.get(job_id)) is None:
            return None
        executor = await asyncio.shield(job.executor)
        job.episodes.add(task := asyncio.create_task(executor.play(blank, env)))
        try:
            return await task
        finally:
            job.episodes.discard(task)

    async def follow(self, key: str, state: copies.WeightState) -> None:
        if state.serial >= self._weights.setdefault(key, state).serial:
            self._weights[key] = state
            if isinstance(completer := self._completers.get(key), TokenCompleter):
                await copies.follow(completer.sampler, state)

    async def end(self, *job_ids: str) -> None:
        """With no ID, all jobs end."""
        for job_id in job_ids or list(self._jobs):
            if job := self._jobs.pop(job_id, None):
                await asyncio.gather(*(task for task in job.episodes if task.cancel()), return_exceptions=True)
                job.holder.cancel()
                await asyncio.gather(job.holder, return_exceptions=True)

    async def _hold(self, sent: PackedJob, ready: asyncio.Future[OnThisLoop]) -> None:
        """One task both enters and leaves all that a run holds, as some libraries' resources demand."""
        async with contextlib.AsyncExitStack() as running:
            try:
                ready.set_result(await self._prepare(sent, running))
            except Exception as error:
                ready.set_exception(error)
            else:
                await _end_process_if_stuck(sent.env_timeout)
            finally:
                ready.cancel()

    async def _prepare(self, sent: PackedJob, running: contextlib.AsyncExitStack) -> OnThisLoop:
        self._modules.follow(sent.modules)
        job, formats = pickle.loads(sent.job)
        FORMATS.update(formats | FORMATS)
        affordable_concurrency(job.options.concurrency)
        for seat, (key, pickled, settings) in sent.players.items():
            completer = self._completers.pop(key, None) or pickle.loads(pickled)
            self._completers[key] = completer
            self._in_use.append(key)
            running.callback(self._in_use.remove, key)
            for idle in [key for key in self._completers if key not in self._in_use][:-_IDLE_POLICIES_KEPT]:
                del self._completers[idle]
            if key in self._weights:
                await self.follow(key, self._weights[key])
            await running.enter_async_context(completer.running(settings))
            job.players[seat] = Player(completer, settings)
        running.enter_context(fewer_collections())
        await running.enter_async_context((sources := Sources(job.env, job.options)).running())
        return OnThisLoop(job, sources)


async def _end_process_if_stuck(env_timeout: float | None) -> None:
    """Wait until cancelled. Code that is stuck in C, as a regex can be, stops every timer but faulthandler's."""
    try:
        while True:
            if env_timeout:
                faulthandler.dump_traceback_later(env_timeout + _GRACE_SECONDS, exit=True, file=2)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
