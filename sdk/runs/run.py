"""Carries out one rollout call, from its checks to its last episode.

The cheap checks come first: options, output file, environment and tasks, and only then the engine and its model.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec

from tokengym.environments.core.credentials import Credentials
from tokengym.errors import UsageError
from tokengym.sdk.episodes.state import Player
from tokengym.sdk.options import RolloutOptions, StreamOptions, function_name, named_function
from tokengym.sdk.policies.teacher import teaching
from tokengym.sdk.policy import Policy, completer_of, settings_of
from tokengym.sdk.records.output import CannotWrite, Output
from tokengym.sdk.records.trajectory import RunSettings, Trajectory, main_run_id, task_id
from tokengym.sdk.runs import cluster, processes
from tokengym.sdk.runs.host import Remote
from tokengym.sdk.runs.pool import on_workers
from tokengym.sdk.runs.process_limits import fewer_collections
from tokengym.sdk.runs.rescore import Rescorer
from tokengym.sdk.runs.resume import SavedTask, continue_stream, resume
from tokengym.sdk.runs.scheduler import Executor, Group, Job, LocalExecutor, Scheduler, TeacherExecutor
from tokengym.sdk.runs.sources import Assignment, EnvLike, Sources, WithOwnAgent
from tokengym.sdk.runs.tasks import TaskList, TasksLike
from tokengym.sdk.runs.watches import RunWatch

_Pace = Callable[[AsyncIterator[Group]], AsyncIterator[Group]]


class Run:
    """One call of `rollout` or `stream`. Making it checks the arguments, and `play` does the rest."""

    def __init__(self, env: EnvLike | None, policy: Policy, tasks: TasksLike, options: RolloutOptions) -> None:
        self._policies = _policies(policy, options.seats or {})
        self._agent = named_function(options.agent, "agent")
        self._score_group = named_function(options.score_group, "score_group")
        if env is None and self._agent is None:
            raise UsageError("With no environment, an `agent` must play the tasks and give the reward.")
        if not isinstance(options.teacher, Policy | None):
            raise UsageError(f"`teacher` must be a Policy, such as Policy.vllm(url), not {options.teacher!r:.60}.")
        self._env, self._tasks, self._options = env, tasks, options
        self._sources = Sources(env, options)
        self._asked = {seat: settings_of(policy, options) for seat, policy in self._policies.items()}
        self._output: Output | None = None
        self.seed = secrets.randbits(32) if options.seed is None else options.seed
        self.run_id = secrets.token_hex(6)
        self.played: set[tuple[int, int]] = set()
        """The (group, sample) pairs that a resumed file has already."""
        self._unfinished: dict[int, list[Trajectory]] = {}
        self.handed_out: set[int] | None = None
        """The groups that a stream had handed out, if this run goes on from its state."""
        self.episode_count: int | None = None
        """Known once the run has passed its checks, unless its tasks come from an iterator."""

    async def play(
        self, on_record: Callable[[Trajectory], None], pace: _Pace | None = None, writes: bool = True
    ) -> None:
        """Play all the episodes.

        Args:
            on_record: It is called with each record as that is made.
            pace: A stream's filter, which decides when each group starts.
            writes: Whether each record goes to `out` at once. If not, the caller uses `write`.
        """
        options = self._options
        output = self._checked(Output(options.out)) if options.out else None
        resumes = options.resume and self.handed_out is None
        earlier = next((line for _, line in output.episodes()), None) if output and resumes else None
        seeds = options.seed, earlier and earlier.run.seed, self.seed
        seed = next(seed for seed in seeds if isinstance(seed, int))
        run_id = main_run_id(earlier.run_id, earlier.seat) if earlier else self.run_id
        tasks = await TaskList(self._sources, options.split, seed).read(self._tasks, lazily=pace is not None)

        async with contextlib.AsyncExitStack() as stack:
            if not (options.ray or options.workers):  # there, each worker sets up its own
                await stack.enter_async_context(self._sources.running())
            teacher = None
            if options.teacher:
                teacher = await stack.enter_async_context(
                    teaching(completer_of(options.teacher), options.teacher_top_k)
                )
                self._asked[None] = msgspec.structs.replace(self._asked[None], teacher=teacher.name)
            players: dict[str | None, Player] = {}
            for seat, policy in self._policies.items():
                running = completer_of(policy).running(self._describe(self._asked[seat], seed, tasks.count))
                players[seat] = Player(completer_of(policy), await stack.enter_async_context(running))
            if teacher:
                teacher.check_student(players[None].completer)
            players |= {seat: players[None] for seat in options.seats or () if seat not in players}
            if output:
                stack.enter_context(output.held())
                self._output = output
                stack.callback(setattr, self, "_output", None)
                if not self._continues_file:
                    self._checked(output).keep_only([])  # again, since a model may have taken minutes to load
                elif self.handed_out is not None:
                    continue_stream(output, run_id, self.handed_out)
            self.episode_count = tasks.count and tasks.count * options.group_size
            watch = stack.enter_context(contextlib.closing(RunWatch()))

            def deliver(records: list[Trajectory]) -> None:
                if writes:
                    self.write(records)
                for record in records:
                    watch.see(record)
                    on_record(record)

            stack.enter_context(fewer_collections())
            job = Job(self._env, players, self._agent, options)
            executor: Executor = LocalExecutor(job, self._sources)
            if options.ray or options.workers:
                executor = await stack.enter_async_context(on_workers(job, await _workers(options, tasks.count)))
            if teacher:
                executor = TeacherExecutor(executor, teacher)
            if output and resumes:
                saved = [await self._saved_task(assignment) async for assignment in tasks]
                rescorer = Rescorer(executor, self._score_group, options.concurrency)
                self.played, self._unfinished = await resume(output, run_id, players, saved, rescorer)
                for record in itertools.chain(*self._unfinished.values()):
                    if record.reward is None:  # it could not be scored this time either
                        on_record(record)
            scheduler = Scheduler(job, self._sources, run_id, self._score_group, deliver)
            await scheduler.play(executor, pace(self._groups(tasks)) if pace else self._groups(tasks))
            if output:  # A large file takes a while, and other runs may share this event loop.
                await asyncio.to_thread(output.sync)

    def write(self, records: list[Trajectory]) -> None:
        try:
            if self._output:
                self._output.write(*records)
        except CannotWrite as error:
            way = "the stream's `state`" if isinstance(self._options, StreamOptions) else "--resume"
            raise CannotWrite(f"{error} Its episodes so far are kept: continue with {way}.") from None

    @property
    def _continues_file(self) -> bool:
        return self._options.resume or (self.handed_out is not None and not self._options.overwrite)

    def _checked(self, output: Output) -> Output:
        """Refuse a file that has content, unless the run is to continue it or to replace it."""
        if output.has_content and not (self._continues_file or self._options.overwrite):
            if isinstance(self._options, StreamOptions):
                raise UsageError(f"{output.path} exists. Continue it with `state`, or replace it with `overwrite`.")
            raise UsageError(f"{output.path} exists. Continue it with --resume, or replace it with --overwrite.")
        return output

    def _describe(self, settings: RunSettings, seed: int, task_count: int | None) -> RunSettings:
        """Add this run's options to a policy's settings, as its records will hold them."""
        options = self._options
        return msgspec.structs.replace(
            settings,
            seed=seed,
            split=options.split,
            task_count=task_count,
            group_size=options.group_size,
            env_options=Credentials(options.env_options).options,
            max_steps=options.max_steps,
            on_length=options.on_length,
            agent=function_name(self._agent),
            score_group=function_name(self._score_group),
            seats=tuple(sorted(filter(None, self._policies))),
        )

    async def _saved_task(self, assignment: Assignment) -> SavedTask:
        source = await self._sources.get(assignment.env)
        return SavedTask(
            task_id(source.name, assignment.task), None if isinstance(source, WithOwnAgent) else assignment.env
        )

    async def _groups(self, tasks: TaskList) -> AsyncIterator[Group]:
        """Yield a group for each task, without the samples that a resumed file already has."""
        number = -1
        async for assignment in tasks:
            number += 1
            if samples := [s for s in range(self._options.group_size) if (number, s) not in self.played]:
                yield Group(number, assignment, samples, self._unfinished.pop(number, ()))


async def _workers(options: RolloutOptions, task_count: int | None) -> Sequence[Remote]:
    if options.ray:
        return await asyncio.to_thread(cluster.ray_workers, options, task_count)
    return processes.local_workers(options.workers or 1)


def _policies(main: Policy, seats: dict[str, Any]) -> dict[str | None, Policy]:
    policies = {None: main} | {seat: policy for seat, policy in seats.items() if policy is not main}
    for seat, policy in policies.items():
        if not isinstance(policy, Policy):
            name = "`policy`" if seat is None else f"The player of seat {seat!r}"
            raise UsageError(f"{name} must be a Policy, such as Policy.vllm(url), not {type(policy).__name__}.")
    return policies
