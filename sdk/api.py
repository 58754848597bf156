"""Defines the ways to play episodes: all of them as one batch, or group by group as they finish.

The same seed gives the same tasks and the same sampling seeds, in any of them and at any concurrency.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypedDict, Unpack

from tokengym.environments.core import background
from tokengym.errors import TokengymError, unknown_name
from tokengym.sdk.agents.episode import Agent
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import (
    GroupScorer,
    RolloutOptions,
    SamplingKeywords,
    StreamOptions,
)
from tokengym.sdk.policies.weights.status import WeightStatus
from tokengym.sdk.policy import Policy, completer_of, sampler_of
from tokengym.sdk.records.batch import Batch, in_order, load
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs.curriculum import Curriculum
from tokengym.sdk.runs.rescore import rescore_all
from tokengym.sdk.runs.run import Run
from tokengym.sdk.runs.sources import EnvLike
from tokengym.sdk.runs.streams import AsyncStream, Stream
from tokengym.sdk.runs.tasks import TasksLike


# Type checkers can read keyword arguments only from a TypedDict. Defaults, checks and meanings are in sdk/options.py.
class RolloutKeywords(SamplingKeywords, total=False):
    agent: Agent | str | None
    seats: Mapping[str, Policy] | None
    score_group: GroupScorer | str | None
    teacher: Policy | None
    teacher_top_k: int
    group_size: int
    seed: int | None
    split: str
    env_options: Mapping[str, Any] | None
    env_api_key: str | None
    env_dialect: str | None
    env_timeout: float | None
    concurrency: int
    max_steps: int
    on_length: Literal["stop", "continue"]
    out: str | os.PathLike[str] | None
    resume: bool
    overwrite: bool
    workers: int | None
    ray: str | None
    ray_workers: int | None


class RescoreKeywords(TypedDict, total=False):
    env_options: Mapping[str, Any] | None
    env_api_key: str | None
    env_dialect: str | None
    env_timeout: float | None
    score_group: GroupScorer | str | None
    concurrency: int


class StreamKeywords(RolloutKeywords, total=False):
    look_ahead: int | None
    max_staleness: int | None
    groups_per_update: int | None
    keep: Callable[[Batch], bool | Awaitable[bool]] | None
    curriculum: Curriculum | None
    state: Mapping[str, Any] | None


def rollout(env: EnvLike | None, policy: Policy, tasks: TasksLike = 1, **keywords: Unpack[RolloutKeywords]) -> Batch:
    """Play `group_size` episodes of each task, and return them ordered by group and sample.

    Args:
        env: A name, a class, `module:Class`, or a URL such as `http://host:8080/envs/wordle`. None leaves the
            tasks and the reward to the `agent`.
        policy: The model that plays, such as `Policy.vllm(url)`.
        tasks: How many tasks the environment should make, a list of tasks, a task file, or a `Tasks`.
        **keywords: `agent`, `seats`, `score_group`, `teacher`, `group_size`, `seed`, `split`, `env_options`,
            `concurrency`, `max_steps`, `out`, sampling values for this call alone, and the rest of
            `sdk.options.RolloutOptions`. `tokengym rollout --help` describes each.

    While a run plays, the garbage collector's first threshold is raised to 100,000 objects.

    An episode that fails is returned with `stop_reason` "error". An outage that stops the run raises, as Ctrl-C
    does, and the exception's `finished` is the Batch of the episodes that had ended.
    """
    with _keeping_finished() as episodes:
        return background.run(_play_batch(env, policy, tasks, keywords, episodes))


async def arollout(
    env: EnvLike | None, policy: Policy, tasks: TasksLike = 1, **keywords: Unpack[RolloutKeywords]
) -> Batch:
    """Do what `rollout` does, on the caller's event loop."""
    with _keeping_finished() as episodes:
        return await _play_batch(env, policy, tasks, keywords, episodes)


def stream(env: EnvLike | None, policy: Policy, tasks: TasksLike = 1, **keywords: Unpack[StreamKeywords]) -> Stream:
    """Play episodes in the background, and yield each group as a `Batch` when its last episode ends.

    `tasks` may be any iterator, even an endless one. It takes all the arguments of `rollout`, and those of
    `StreamOptions`, such as `max_staleness` and `state`. Closing the stream cancels the episodes in play.
    """
    return Stream(astream(env, policy, tasks, **keywords))


def astream(
    env: EnvLike | None, policy: Policy, tasks: TasksLike = 1, **keywords: Unpack[StreamKeywords]
) -> AsyncStream:
    """Do what `stream` does, on the caller's event loop."""
    options = read_options(StreamOptions, keywords)
    run = Run(env, policy, tasks, options)
    if completer_of(policy).exact or options.max_staleness is not None:
        return AsyncStream(run, options, sampler_of(policy).weights, sampler_of(policy).engine)
    return AsyncStream(run, options, WeightStatus(), None)


def rescore(
    batch_or_path: Iterable[Trajectory] | str | os.PathLike[str],
    env: EnvLike | None,
    **keywords: Unpack[RescoreKeywords],
) -> Batch:
    """Score saved episodes again, and return a new Batch with the same tokens in the same order. Nothing is sampled.

    The environment is sent each episode's saved replies, so its tools run again. If it answers otherwise than it did,
    that episode is an error. What an agent gave of a reward is kept.

    Args:
        batch_or_path: Episodes, or a trajectory file.
        env: The environment, as for `rollout`. It gets the `env_options` that the run had.
        **keywords: `env_options`, which replace those of the same name, and `score_group`, `concurrency`,
            `env_timeout`, `env_api_key` and `env_dialect`, as for `rollout`.
    """
    for name in keywords.keys() - RescoreKeywords.__optional_keys__:
        raise unknown_name("option", name, RescoreKeywords.__optional_keys__)
    records = load(batch_or_path) if isinstance(batch_or_path, str | os.PathLike) else list(batch_or_path)
    return Batch(background.run(rescore_all(records, env, read_options(RolloutOptions, keywords))))


async def _play_batch(
    env: EnvLike | None, policy: Policy, tasks: TasksLike, keywords: RolloutKeywords, episodes: list[Trajectory]
) -> Batch:
    options = read_options(RolloutOptions, keywords)
    await Run(env, policy, tasks, options).play(episodes.append)
    return in_order(list(load(options.out)) if options.resume and options.out else episodes)


@contextlib.contextmanager
def _keeping_finished() -> Iterator[list[Trajectory]]:
    """Give a list for the episodes that end. If the run stops early, attach them to its exception as `finished`."""
    episodes: list[Trajectory] = []
    try:
        yield episodes
    except (TokengymError, KeyboardInterrupt) as error:
        vars(error)["finished"] = in_order(episodes)
        if episodes:
            error.add_note(f"The {len(episodes)} episodes that had ended are in this exception's `finished`.")
        raise
