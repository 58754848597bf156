"""What runs inside a worker process. A worker keeps only state that can be rebuilt, so it can restart safely."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from tokengym.errors import TokengymError
from tokengym.sdk.episodes.state import Player, Players
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies import copies
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.runs.module_state import ModuleFollower, ModuleState

_IDLE_POLICIES_KEPT = 3

OpenService = Callable[[Players], contextlib.AbstractAsyncContextManager[Any]]
"""Given the running policies, it opens the object whose async methods the caller will call."""


class UnknownJob(TokengymError):
    """The worker has not begun this job, as happens after a restart."""


class PackedJob(NamedTuple):
    """All that a worker needs to begin a job."""

    service: bytes
    """The `OpenService`, and the tool formats that the policies use."""
    players: dict[str | None, tuple[str, bytes, RunSettings]]
    """Each completer has a key, by which a worker knows that it has loaded it before."""
    modules: dict[str, ModuleState]


class _OpenJob(NamedTuple):
    service: asyncio.Future[Any]
    holder: asyncio.Task[None]
    """The task that keeps the service open."""
    calls: set[asyncio.Task[Any]]


class JobRunner:
    """Answers a `WorkerHost`: it loads a job's policies, follows their weights, and passes calls to the service."""

    def __init__(self) -> None:
        self._completers: dict[str, Completer] = {}
        self._in_use: list[str] = []
        self._weights: dict[str, copies.WeightState] = {}
        self._jobs: dict[str, _OpenJob] = {}
        self._modules = ModuleFollower()

    async def begin(self, job_id: str, job: PackedJob) -> None:
        if job_id not in self._jobs:
            ready = asyncio.get_running_loop().create_future()
            self._jobs[job_id] = _OpenJob(ready, asyncio.create_task(self._hold(job_id, job, ready)), set())
        await asyncio.shield(self._jobs[job_id].service)

    async def call(self, job_id: str, method: str, arguments: tuple[Any, ...]) -> Any:
        if (job := self._jobs.get(job_id)) is None:
            raise UnknownJob(job_id)
        service = await asyncio.shield(job.service)
        job.calls.add(task := asyncio.create_task(getattr(service, method)(*arguments)))
        try:
            return await task
        finally:
            job.calls.discard(task)

    async def follow(self, key: str, state: copies.WeightState) -> None:
        """Apply a policy's weight state, unless a later one has overtaken it."""
        if state.serial >= self._weights.setdefault(key, state).serial:
            self._weights[key] = state
            if isinstance(completer := self._completers.get(key), TokenCompleter):
                await copies.follow(completer.sampler, state)

    async def end(self, *job_ids: str) -> None:
        """Cancel the calls of these jobs, and close their services. With no ID, all jobs end."""
        for job_id in job_ids or list(self._jobs):
            if job := self._jobs.pop(job_id, None):
                await asyncio.gather(*(task for task in job.calls if task.cancel()), return_exceptions=True)
                job.holder.cancel()
                await asyncio.gather(job.holder, return_exceptions=True)

    async def _hold(self, job_id: str, job: PackedJob, ready: asyncio.Future[Any]) -> None:
        """Keep a job's service open until cancelled. Some libraries demand that one task both opens and closes."""
        try:
            async with contextlib.AsyncExitStack() as running:
                ready.set_result(await self._open(job, running))
                with contextlib.suppress(asyncio.CancelledError):  # the usual end, so the service sees no error
                    await asyncio.Future()
        except Exception as error:
            if not ready.done():
                self._jobs.pop(job_id, None)  # so that a later call tries again
                ready.set_exception(error)
        finally:
            ready.cancel()

    async def _open(self, job: PackedJob, running: contextlib.AsyncExitStack) -> Any:
        self._modules.follow(job.modules)
        open_service, formats = pickle.loads(job.service)
        FORMATS.update(formats | FORMATS)
        players = {}
        for seat, (key, pickled, settings) in job.players.items():
            completer = self._completers.pop(key, None) or pickle.loads(pickled)
            self._completers[key] = completer
            self._in_use.append(key)
            running.callback(self._in_use.remove, key)
            for idle in [key for key in self._completers if key not in self._in_use][:-_IDLE_POLICIES_KEPT]:
                del self._completers[idle]
            if key in self._weights:
                await self.follow(key, self._weights[key])
            await running.enter_async_context(completer.running(settings))
            players[seat] = Player(completer, settings)
        return await running.enter_async_context(open_service(players))
