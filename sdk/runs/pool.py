"""Plays episodes in other processes, ours or Ray's. A group goes to one worker, and an episode comes back whole.

Seeds belong to episodes, not to workers, so the results are those of one process. The episodes of a worker that dies
are played again, half as many at a time, until the one that kills it fails alone. Each worker's copy of a policy hears
of every weight update.
"""

import asyncio
import contextlib
import functools
import math
import pickle
import secrets
import weakref
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policies.weights.copies import state_of
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs import module_state
from tokengym.sdk.runs.executor import Executor, Job
from tokengym.sdk.runs.shipping import dumps
from tokengym.sdk.runs.worker import PackedJob

_END_SECONDS = 35
_DEATHS_BEFORE_GIVING_UP = 8
_completer_keys: weakref.WeakKeyDictionary[Completer, str] = weakref.WeakKeyDictionary()


class WorkerLost(TokengymError):
    pass


class Remote(Protocol):
    """An `EpisodeWorker` in another process."""

    replays: int
    """How often, at least, an episode is played again when its worker dies."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """From any thread. The future raises WorkerLost if the process dies."""

    async def recover(self) -> None:
        """Returns once a process takes calls again."""

    def kill(self) -> None:
        """End its process now, whatever that is doing."""


@contextlib.asynccontextmanager
async def on_workers(job: Job, remotes: Sequence[Remote]) -> AsyncIterator[Executor]:
    pool = _Pool(job, remotes)
    with contextlib.ExitStack() as stack:
        for key, sampler in pool.samplers.items():
            for remote in remotes:
                sampler.gate.copies.append(tell := functools.partial(_tell, remote, key, sampler))
                stack.callback(sampler.gate.copies.remove, tell)
        try:
            await asyncio.gather(*map(pool.begin, remotes))
            yield pool
        finally:
            endings = [asyncio.wrap_future(remote.call("end", pool.job_id)) for remote in remotes]
            await asyncio.wait([asyncio.gather(*endings, return_exceptions=True)], timeout=_END_SECONDS)
            for remote, ending in zip(remotes, endings, strict=True):
                if not ending.done():  # it is stuck, and would hold up the next run too
                    remote.kill()


def _tell(remote: Remote, key: str, sampler: Sampler) -> Future[Any]:
    return remote.call("follow", key, state_of(sampler))


class _Admission:
    """Lets episodes into one worker in the order that they come. Each says how many may play there while it does."""

    def __init__(self) -> None:
        self._playing: Counter[float] = Counter()
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self.peak = 0
        """The most that played at once since the worker was last idle."""

    @contextlib.asynccontextmanager
    async def admitted(self, limit: float) -> AsyncIterator[None]:
        self._waiting.append((limit, turn := asyncio.get_running_loop().create_future()))
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._playing -= Counter([limit])
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            (limit, turn), count = self._waiting[0], self._playing.total()
            if not turn.cancelled():
                if count >= min([limit, *self._playing]):
                    return
                self._playing[limit] += 1
                self.peak = max(self.peak, count + 1) if count else 1
                turn.set_result(None)
            self._waiting.popleft()


class _Pool:
    def __init__(self, job: Job, remotes: Sequence[Remote]) -> None:
        self.job_id, self._job, self._remotes = secrets.token_hex(8), _packed(job), remotes
        self.samplers = {
            _completer_keys[a]: a.sampler for a, _ in job.players.values() if isinstance(a, TokenCompleter)
        }
        self._beginning: dict[Remote, asyncio.Future[Any]] = {}
        self._load: Counter[Remote] = Counter()
        self._admissions = {remote: _Admission() for remote in remotes}
        self._deaths_left = float(max(_DEATHS_BEFORE_GIVING_UP, 2 * job.options.group_size))
        """Finding each deadly episode takes a restart, so a run stops if many are found before any ends well."""
        self._latest = -1, remotes[0]
        """The last group to start, and its worker."""

    async def begin(self, remote: Remote) -> None:
        if remote not in self._beginning or self._beginning[remote].done():
            for key, sampler in self.samplers.items():
                _tell(remote, key, sampler)
            self._beginning[remote] = asyncio.wrap_future(remote.call("begin", self.job_id, self._job))
        await asyncio.shield(self._beginning[remote])

    async def play(self, blank: Trajectory, env: str) -> Played:
        if self._latest[0] != blank.group:
            self._latest = blank.group, min(self._remotes, key=self._load.__getitem__)
        self._load[remote := self._latest[1]] += 1
        try:
            return await self._play_until_alone(remote, blank, env)
        finally:
            self._load[remote] -= 1

    async def _play_until_alone(self, remote: Remote, blank: Trajectory, env: str) -> Played:
        admission, limit, losses = self._admissions[remote], math.inf, 0
        while True:
            async with admission.admitted(limit):
                try:
                    played = await self._play_on(remote, blank, env)
                    self._deaths_left = math.inf
                    return played
                except WorkerLost as error:
                    lost, company, losses = error, min(limit, admission.peak), losses + 1
                await remote.recover()
            if company == 1 and losses > remote.replays:
                break
            limit = max(company // 2, 1)
        blank.error = f"This episode's worker died each time that it was played, the last time alone. {lost}"
        self._deaths_left -= 1
        if self._deaths_left < 0:
            raise TokengymError(f"Stopping: every episode so far has killed its worker. {lost}")
        return Played([blank], TokengymError(blank.error), blank.error)

    async def _play_on(self, remote: Remote, blank: Trajectory, env: str) -> Played:
        while True:
            played: Played | None = await asyncio.wrap_future(remote.call("play", self.job_id, blank, env))
            if played is not None:
                return played
            await self.begin(remote)


def _packed(job: Job) -> PackedJob:
    if any(settings.engine == "local" for _, settings in job.players.values()):
        raise UsageError("The local engine lives in this process, so workers cannot use it. Serve the model with vLLM.")
    stay_here = "agent", "seats", "score_group"
    options = RolloutOptions(
        **{n: getattr(job.options, n) for n in RolloutOptions.__struct_fields__ if n not in stay_here}
    )
    formats = {name: FORMATS[name] for _, run in job.players.values() if (name := run.tool_format) in FORMATS}
    try:
        players = {
            seat: (_completer_keys.setdefault(completer, secrets.token_hex(8)), dumps(completer), settings)
            for seat, (completer, settings) in job.players.items()
        }
        pickled = dumps((job._replace(players={}, options=options), formats))
        return PackedJob(pickled, players, module_state.capture(), options.env_timeout)
    except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"Workers need a policy, an environment and an agent that can be pickled: {error}. Make clients and locks "
            "where they are used, or keep them in a module that the workers can import."
        ) from None
