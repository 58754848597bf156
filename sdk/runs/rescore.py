"""Scores saved groups again, for `sdk.rescore` and for a run that is resumed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from tokengym.environments.core.credentials import HIDDEN, Credentials
from tokengym.environments.tasks import TaskRow
from tokengym.errors import UsageError
from tokengym.sdk.episodes.rescoring import pay_turns
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.options import GroupScorer, RolloutOptions, function_name, named_function
from tokengym.sdk.records.credit import grouped
from tokengym.sdk.records.replay import fail_scoring, replay_of
from tokengym.sdk.records.trajectory import Replay, Trajectory, main_run_id
from tokengym.sdk.runs.group_scores import finish_group
from tokengym.sdk.runs.scheduler import Executor, Job, LocalExecutor, first_failure
from tokengym.sdk.runs.sources import NO_ENVIRONMENT, EnvLike, Sources, WithOwnAgent

_AGENTS_PART_UNKNOWN = (
    "An agent played this episode under an earlier release, so the record does not say what the environment was sent, "
    "nor which part of the reward was the agent's."
)


class Rescorer:
    """Scores saved episodes again on an executor, with at most `concurrency` at once."""

    def __init__(self, executor: Executor, score_group: GroupScorer | None, concurrency: int) -> None:
        self._executor, self._score_group = executor, score_group
        self._room = asyncio.Semaphore(concurrency)

    async def group(self, records: Sequence[Trajectory], env: str) -> list[Played]:
        """Return new records for each episode of a whole group. `env` is its environment's key in `Sources`."""
        async with first_failure() as scoring:
            tasks = [scoring.create_task(self.episode(episode, env)) for episode in by_episode(records)]
        return await finish_group([task.result() for task in tasks], self._score_group)

    async def episode(self, records: Sequence[Trajectory], env: str) -> Played:
        """Score one episode again, and return new records for its seats, with the main seat's last.

        An episode that failed while it was being played stays an error.
        """
        *others, main = copies = [replace(record) for record in records]
        if main.seat is not None or not (replay := replay_of(main)):
            return Played(copies, UsageError(main.error or "The main seat's record is missing."))
        needs_replay = main.env != NO_ENVIRONMENT or (main.run.score_group and main.agent_reward is None)
        if main.run.agent and needs_replay and not main.replay:
            fail_scoring(copies, _AGENTS_PART_UNKNOWN)
            main.replay = None
            return Played(copies, UsageError(_AGENTS_PART_UNKNOWN))
        if main.env == NO_ENVIRONMENT and not main.replay:
            replay = Replay(replay.ending, agent_metrics=main.metrics, agent_notes=main.notes)
            if main.reward and main.agent_reward is None and not (main.run.score_group or main.unscored_by):
                main.agent_reward = main.reward  # an earlier release saved only the total, which is all the agent's
        if (
            main.run.score_group
            and main.run.agent
            and main.agent_reward is None
            and replay.ending.stop_reason != "done"
        ):
            main.unscored_by = ("agent",)  # `score_group` had scored it since
        async with self._room:
            played = await self._executor.play(replace(main, replay=replay), env)
        main = played.records[-1]
        if played.failure:
            fail_scoring(others, str(played.failure))
        else:
            for other in others:
                _restore(other, replay_of(main) or replay)
        return played._replace(records=[*others, main])


def by_episode(records: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """Split one group's records by episode. Each episode has its main seat last."""
    in_order = sorted(records, key=lambda record: (record.sample, record.seat is None))
    return list(grouped(in_order, lambda record: record.sample).values())


def _restore(other: Trajectory, replay: Replay) -> None:
    """Update the record of a seat other than the main one: it keeps the agent's reward, and gets new turn rewards."""
    if other.replay:
        other.stop_reason, other.error, other.replay = other.replay.ending.stop_reason, None, None
    if other.agent_reward is not None or other.reward is None or other.unscored_by:
        other.reward = other.agent_reward or 0.0
    pay_turns(other, replay)


async def rescore_all(records: Sequence[Trajectory], env: EnvLike | None, options: RolloutOptions) -> list[Trajectory]:
    """Score records of any number of runs again, and return new records in the same order."""
    runs = grouped(range(len(records)), lambda index: main_run_id(records[index].run_id, records[index].seat))
    score_group = named_function(options.score_group, "score_group")
    results = list(records)

    async def score(rescorer: Rescorer, key: str, indices: list[int], settings: dict[str, Any]) -> None:
        saved = [replace(records[index], run=replace(records[index].run, **settings)) for index in indices]
        scored = {
            (each.sample, each.seat): each for played in await rescorer.group(saved, key) for each in played.records
        }
        for index in indices:
            results[index] = scored[records[index].sample, records[index].seat]

    for run in runs.values():  # each run may have had options of its own
        groups = list(grouped(run, lambda index: records[index].group).values())
        first = records[run[0]]
        if first.run.score_group and not score_group:
            raise UsageError(f"The score_group {first.run.score_group!r} gave these rewards. Give `score_group` too.")
        async with _sources_for(first, env, options) as (sources, run_options):
            keys = [await _key_of(records[indices[0]], sources) for indices in groups]
            rescorer = Rescorer(
                LocalExecutor(Job(env, {}, None, run_options), sources), score_group, options.concurrency
            )
            name = function_name(score_group)
            settings = {"env_options": Credentials(run_options.env_options).options, "score_group": name}
            async with first_failure() as scoring:
                for key, indices in zip(keys, groups, strict=True):
                    scoring.create_task(score(rescorer, key, indices, settings))
    return results


@contextlib.asynccontextmanager
async def _sources_for(
    record: Trajectory, env: EnvLike | None, options: RolloutOptions
) -> AsyncIterator[tuple[Sources, RolloutOptions]]:
    """Set up the environment with the options that the run had. Those that are given now replace them."""
    if (env is None) != (record.env == NO_ENVIRONMENT):
        had = "no environment, so give None" if env else f"the environment {record.env!r}, so name one"
        raise UsageError(f"These episodes were played with {had}.")
    env_options = record.run.env_options | (options.env_options or {})
    for name, value in env_options.items():
        if name not in (options.env_options or {}) and HIDDEN in repr(value):
            raise UsageError(f"The option {name!r} holds a credential, which records leave out. Give it again.")
    options = replace(options, env_options={name: value for name, value in env_options.items() if value is not None})
    async with (sources := Sources(env, options)).running():
        yield sources, options


async def _key_of(record: Trajectory, sources: Sources) -> str:
    (assignment,) = await sources.assign([TaskRow(f"The task of group {record.group}", dict(record.task))])
    if isinstance(source := await sources.get(assignment.env), WithOwnAgent):
        raise UsageError(f"{source.name} has several players or a loop of its own, so it cannot be replayed.")
    return assignment.env
