"""Runs a job in worker processes, for rollouts and for the gateway.

`WorkerHost` is the caller's side. It sends each worker some policies, and a function that opens a service there. It
passes calls to that service, tells the workers of every weight update, and sets a worker up again after a restart.

`JobRunner` is the worker's side. It keeps only state that can be rebuilt, so a worker can restart safely.
"""

import asyncio
import contextlib
import functools
import pickle
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.episodes.state import Player, Players
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies import copies
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.runs.user_code import ModuleFollower, ModuleState, capture_modules, dumps

_END_SECONDS = 35
_completer_keys: weakref.WeakKeyDictionary[Completer, str] = weakref.WeakKeyDictionary()
_IDLE_POLICIES_KEPT = 3

OpenService = Callable[[Players], contextlib.AbstractAsyncContextManager[Any]]
"""Given the running policies, it opens the object whose async methods the caller will call."""


class WorkerLost(TokengymError):
    """A worker's process died before it answered."""


class UnknownJob(TokengymError):
    """The worker has not begun this job, as happens after a restart."""


class PackedJob(NamedTuple):
    """All that a worker needs to begin a job."""

    service: bytes
    """The `OpenService`, and the tool formats that the policies use."""
    players: dict[str | None, tuple[str, bytes, RunSettings]]
    """For each seat: a key by which a worker knows a policy that it has already, the pickled policy, and its
    settings."""
    modules: dict[str, ModuleState]


class Remote(Protocol):
    """A `JobRunner` in another process."""

    replays: int
    """How often, at least, an episode is played again when its worker dies."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method, from any thread. The future raises WorkerLost if the process dies."""

    async def recover(self) -> None:
        """Return once a process takes calls again."""

    def kill(self) -> None:
        """End the process now, whatever it is doing."""


class WorkerHost:
    """Runs one job on some workers. Each worker calls `open_service(players)`, and `call` reaches the result."""

    def __init__(self, remotes: Sequence[Remote], players: Players, open_service: OpenService) -> None:
        self._remotes, self._job_id, self._job = remotes, secrets.token_hex(8), _packed(players, open_service)
        self._samplers = {
            _completer_keys[completer]: completer.sampler
            for completer, _ in players.values()
            if isinstance(completer, TokenCompleter)
        }
        self._beginning: dict[Remote, asyncio.Future[Any]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Begin the job on every worker, and end it there when the block ends."""
        with contextlib.ExitStack() as stack:
            for key, sampler in self._samplers.items():
                for remote in self._remotes:
                    sampler.weights.copies.append(send := functools.partial(self._send_weight_state, remote, key))
                    stack.callback(sampler.weights.copies.remove, send)
            try:
                await asyncio.gather(*map(self._begin, self._remotes))
                yield
            finally:
                await self._end()

    async def call(self, remote: Remote, method: str, *arguments: Any) -> Any:
        """Call a method of one worker's service. After WorkerLost, await `remote.recover()` before the next call."""
        while True:
            try:
                return await asyncio.wrap_future(self.send(remote, method, *arguments))
            except UnknownJob:
                await self._begin(remote)

    def send(self, remote: Remote, method: str, *arguments: Any) -> Future[Any]:
        """Send a call at once, without waiting. It fails if the worker has restarted since the last `call`."""
        return remote.call("call", self._job_id, method, arguments)

    async def _begin(self, remote: Remote) -> None:
        if remote not in self._beginning or self._beginning[remote].done():
            for key in self._samplers:
                self._send_weight_state(remote, key)
            self._beginning[remote] = asyncio.wrap_future(remote.call("begin", self._job_id, self._job))
        await asyncio.shield(self._beginning[remote])

    async def _end(self) -> None:
        endings = [asyncio.wrap_future(remote.call("end", self._job_id)) for remote in self._remotes]
        await asyncio.wait([asyncio.gather(*endings, return_exceptions=True)], timeout=_END_SECONDS)
        for remote, ending in zip(self._remotes, endings, strict=True):
            if not ending.done():  # it is stuck, and would hold up the next run too
                remote.kill()

    def _send_weight_state(self, remote: Remote, key: str) -> Future[Any]:
        return remote.call("follow", key, copies.state_of(self._samplers[key]))


def _packed(players: Players, open_service: OpenService) -> PackedJob:
    if any(settings.engine == "local" for _, settings in players.values()):
        raise UsageError("The local engine lives in this process, so workers cannot use it. Serve the model with vLLM.")
    formats = {name: FORMATS[name] for _, settings in players.values() if (name := settings.tool_format) in FORMATS}
    try:
        pickled_players = {
            seat: (_completer_keys.setdefault(completer, secrets.token_hex(8)), dumps(completer), settings)
            for seat, (completer, settings) in players.items()
        }
        return PackedJob(dumps((open_service, formats)), pickled_players, capture_modules())
    except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"Workers need a policy, and any environment or agent, that can be pickled: {error}. Make clients and "
            "locks where they are used, or keep them in a module that the workers can import."
        ) from None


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
        """Load a job's policies and open its service, unless that has been done."""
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
        """Apply a policy's weight state, unless a newer one has arrived first."""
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
