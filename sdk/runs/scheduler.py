"""Plays the episodes of a run, so many at once. The `Scheduler` says when, and an `Executor` says where.

One episode's failure is its own. The others stop only for a server that is gone, or a long unbroken row of failures.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from tokengym.errors import (
    EngineUnavailable,
    EnvUnavailable,
    SetupError,
    TemplateError,
    TokengymError,
    Unsupported,
    UsageError,
)
from tokengym.sdk import pacing
from tokengym.sdk.agents.episode import Agent, play
from tokengym.sdk.episodes.rescoring import score_again
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.options import GroupScorer, RolloutOptions
from tokengym.sdk.policies.teacher import Teacher
from tokengym.sdk.records.trajectory import Trajectory, task_id
from tokengym.sdk.runs.group_scores import finish_group
from tokengym.sdk.runs.process_limits import affordable_concurrency
from tokengym.sdk.runs.sources import Assignment, EnvLike, Sources, WithOwnAgent
from tokengym.sdk.types import derive_seed

_FAILURES_BEFORE_GIVING_UP = 32
_log = logging.getLogger("tokengym")


class Job(NamedTuple):
    """All that an executor needs to know of a run."""

    env: EnvLike | None
    players: Players
    agent: Agent | None
    options: RolloutOptions


class Executor(Protocol):
    """Plays episodes, here or in worker processes. An episode is the same wherever it plays."""

    async def play(self, blank: Trajectory, env: str) -> Played:
        """Play the episode that `blank` names, or score it again if it has a `replay`.

        `env` is its environment's key in `Sources`.
        """


class LocalExecutor:
    """Plays episodes on this event loop."""

    def __init__(self, job: Job, sources: Sources) -> None:
        self._job, self._sources = job, sources

    async def play(self, blank: Trajectory, env: str) -> Played:
        job, source = self._job, await self._sources.get(env)
        if blank.replay:
            return await score_again(blank, source.open, job.options.env_timeout)
        agent = source.agent if isinstance(source, WithOwnAgent) else job.agent
        return await play(blank, job.players, agent, source.open, job.options.env_timeout)


class TeacherExecutor:
    """Has a teacher score each episode that another executor has played."""

    def __init__(self, executor: Executor, teacher: Teacher) -> None:
        self._executor, self._teacher = executor, teacher

    async def play(self, blank: Trajectory, env: str) -> Played:
        played = await self._executor.play(blank, env)
        for record in played.records:
            # Another policy's seat may have another vocabulary. An error is scored only if it may yet get a reward.
            if record.seat not in record.run.seats and (record.reward is not None or played.records[-1].replay):
                await self._teacher.score_or_note(record)
        return played


class Group(NamedTuple):
    """The episodes of one task, whose rewards are compared with each other."""

    number: int
    assignment: Assignment
    samples: list[int]
    """Those still to play: all, unless the run is resumed."""
    earlier: Sequence[Trajectory] = ()
    """The records of its other samples."""


@asynccontextmanager
async def first_failure() -> AsyncIterator[asyncio.TaskGroup]:
    """Open a task group that raises the failure which stopped it, and not a group of all that followed."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


class Scheduler:
    def __init__(
        self,
        job: Job,
        sources: Sources,
        run_id: str,
        score_group: GroupScorer | None,
        deliver: Callable[[list[Trajectory]], None],
    ) -> None:
        """`deliver` gets the records that belong together: an episode's, or with `score_group` a whole group's."""
        self._job, self._sources, self._run_id = job, sources, run_id
        self._score_group, self._deliver = score_group, deliver
        concurrency = affordable_concurrency(job.options.concurrency)
        self._room = asyncio.Semaphore(concurrency)
        self._probing = self._failure_shown = False
        self._failures_in_a_row = 0
        self._most_failures = max(_FAILURES_BEFORE_GIVING_UP, concurrency, 2 * job.options.group_size)

    async def play(self, executor: Executor, groups: AsyncIterable[Group]) -> None:
        async def play_one(group: Group, blank: Trajectory, ended: dict[int, Played]) -> None:
            await self._settle(group, await executor.play(blank, group.assignment.env), ended)
            self._room.release()

        async with first_failure() as playing:
            async for group in groups:
                env = (await self._sources.get(group.assignment.env)).name
                identity, ended = task_id(env, group.assignment.task), dict[int, Played]()
                for sample in group.samples:
                    await self._room.acquire()
                    playing.create_task(play_one(group, self._blank(env, identity, group, sample), ended))

    def _blank(self, env: str, identity: str, group: Group, sample: int) -> Trajectory:
        completer, settings = self._job.players[None]
        return Trajectory(
            run_id=self._run_id,
            env=env,
            task=group.assignment.task,
            task_id=identity,
            group=group.number,
            sample=sample,
            reward=None,
            stop_reason="error",
            on_policy=completer.exact,
            run=settings,
            episode_id=f"{derive_seed(settings.seed, identity, group.number, sample):016x}",
        )

    async def _settle(self, group: Group, played: Played, ended: dict[int, Played]) -> None:
        """Take an episode that has ended, and deliver it unless its reward must wait for the rest of its group."""
        failure, record = played.failure, played.records[-1]
        if isinstance(failure, SetupError) or (isinstance(failure, Unsupported) and not record.turns):
            raise failure
        wrong_call = TemplateError if self._job.options.agent else UsageError  # an agent's own slips are its episode's
        if isinstance(failure, wrong_call) and group.number == 0 and not record.turns:
            raise failure  # the very first task cannot even begin: it is the call that is wrong
        if record.turns and record.turns[-1].spans and record.turns[-1].spans[-1].end > pacing.LONG:
            await pacing.before_long_work()  # of writing it
        ended[record.sample] = played
        ready = [] if self._waits_for_group(played) else [played]
        if len(ended) == len(group.samples):
            waiting = [sample for sample in group.samples if self._waits_for_group(ended[sample])]
            if waiting:
                whole = await finish_group([ended[s] for s in group.samples], self._score_group, group.earlier)
                ready += [each for each in whole if each.records[-1].sample in waiting]
        if ready:
            self._deliver([record for played in ready for record in played.records])
        for played in ready:
            self._count(played)
        if isinstance(failure, EngineUnavailable | EnvUnavailable) and not self._probing:
            await self._stop_if_down(failure, group.assignment.env)

    def _waits_for_group(self, played: Played) -> bool:
        """Tell whether an episode's reward depends on the others of its group."""
        return bool(self._score_group) or any(record.unscored_by for record in played.records)

    def _count(self, played: Played) -> None:
        if not (failure := played.failure):
            self._failures_in_a_row = 0
            return
        if not self._failure_shown:
            self._failure_shown = True
            _log.warning("An episode failed. Later failures are only recorded.\n%s", played.traceback.rstrip())
        self._failures_in_a_row += 1
        if self._failures_in_a_row > self._most_failures:
            raise type(failure)(f"Stopping: {self._failures_in_a_row} episodes in a row failed. {failure}")

    async def _stop_if_down(self, failure: TokengymError, env: str) -> None:
        self._probing = True
        try:
            if isinstance(failure, EnvUnavailable):
                await self._sources.connect(env)
            else:
                for completer, settings in self._job.players.values():
                    async with completer.running(settings):
                        pass
        finally:
            self._probing = False
