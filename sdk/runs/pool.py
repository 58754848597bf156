"""Plays episodes in worker processes, on this machine or on Ray. All the episodes of a group go to one worker.

Seeds belong to episodes and not to workers, so the results are the same as in one process. If a worker dies, its
episodes are played again, half as many at a time, until the one that kills it fails alone.
"""

import asyncio
import contextlib
import faulthandler
import functools
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence

from tokengym.errors import TokengymError
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs.host import Remote, WorkerHost, WorkerLost
from tokengym.sdk.runs.process_limits import affordable_concurrency, fewer_collections
from tokengym.sdk.runs.scheduler import Executor, Job, LocalExecutor
from tokengym.sdk.runs.sources import Sources

_DEATHS_BEFORE_GIVING_UP = 8
_GRACE_SECONDS = 30.0
"""How much longer than `env_timeout` a worker may be stuck before it ends itself."""


@contextlib.asynccontextmanager
async def on_workers(job: Job, remotes: Sequence[Remote]) -> AsyncIterator[Executor]:
    """Give an executor that plays a run's episodes on these workers."""
    shipped = set(RolloutOptions.__struct_fields__) - {"agent", "seats", "score_group", "teacher", "teacher_top_k"}
    options = RolloutOptions(**{name: getattr(job.options, name) for name in shipped})
    host = WorkerHost(remotes, job.players, functools.partial(_in_worker, Job(job.env, {}, job.agent, options)))
    async with host.running():
        yield _Pool(host, remotes, options.group_size)


@contextlib.asynccontextmanager
async def _in_worker(job: Job, players: Players) -> AsyncIterator[Executor]:
    """Set a worker's process up to play the run's episodes."""
    affordable_concurrency(job.options.concurrency)
    with fewer_collections():
        async with (sources := Sources(job.env, job.options)).running():
            watching = asyncio.create_task(_end_process_if_stuck(job.options.env_timeout))
            try:
                yield LocalExecutor(job._replace(players=players), sources)
            finally:
                watching.cancel()


async def _end_process_if_stuck(env_timeout: float | None) -> None:
    """End the process if its event loop stops running for too long.

    This keeps putting off faulthandler's timer, which is the only kind that fires while code is stuck in C.
    """
    try:
        while env_timeout:
            faulthandler.dump_traceback_later(env_timeout + _GRACE_SECONDS, exit=True, file=2)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()


class _Admission:
    """Lets episodes into one worker in the order that they come. Each may limit how many play there at once."""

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
    """Spreads groups over the workers, and plays again the episodes of a worker that dies."""

    def __init__(self, host: WorkerHost, remotes: Sequence[Remote], group_size: int) -> None:
        self._host, self._remotes = host, remotes
        self._load: Counter[Remote] = Counter()
        self._admissions = {remote: _Admission() for remote in remotes}
        self._deaths_left = float(max(_DEATHS_BEFORE_GIVING_UP, 2 * group_size))
        """How many more episodes may kill their worker before the run stops. There is no limit once any has ended
        well."""
        self._latest = -1, remotes[0]
        """The last group to start, and its worker."""

    async def play(self, blank: Trajectory, env: str) -> Played:
        if self._latest[0] != blank.group:
            self._latest = blank.group, min(self._remotes, key=self._load.__getitem__)
        self._load[remote := self._latest[1]] += 1
        try:
            return await self._play_until_alone(remote, blank, env)
        finally:
            self._load[remote] -= 1

    async def _play_until_alone(self, remote: Remote, blank: Trajectory, env: str) -> Played:
        """Play an episode. Each time that its worker dies, play it again beside half as many others.

        It becomes an error only if the worker also dies when it plays alone.
        """
        admission, limit, losses = self._admissions[remote], math.inf, 0
        while True:
            async with admission.admitted(limit):
                try:
                    played: Played = await self._host.call(remote, "play", blank, env)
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
