"""Plays a run's episodes through the SDK. Which tasks a run plays depends on the seed and their numbers alone."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokengym import sdk
from tokengym.environments.core import background
from tokengym.environments.core.importing import import_named
from tokengym.environments.core.messages import Task
from tokengym.environments.tasks import TaskRow
from tokengym.environments.tasks.image_files import mentions_images
from tokengym.errors import UsageError
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import GroupScorer, RolloutOptions
from tokengym.sdk.policies.teacher import teaching
from tokengym.sdk.policy import completer_of
from tokengym.sdk.records.unscored import costs_of, rank_unscored_last
from tokengym.sdk.runs.curriculum import Curriculum
from tokengym.sdk.runs.sources import Assignment, Sources
from tokengym.sdk.runs.streams import Stream
from tokengym.sdk.runs.tasks import TaskList
from tokengym.sdk.types import derive_seed
from tokengym.training.grpo.config import Config, Part, TeacherSettings

_SHARED = ("agent", "env_options", "max_steps", "max_tokens", "max_context", "temperature", "top_p", "top_k")


@dataclass
class _Supply:
    """One part's tasks: a file's in shuffled passes, or else those that its environment makes."""

    part: Part
    key: str
    """The prefix of its environment's options, which is empty for the run's own."""
    rows: list[Assignment]
    seed: int

    def row(self, number: int) -> Assignment:
        epoch, place = divmod(number, len(self.rows))
        return self.rows[_shuffled(len(self.rows), derive_seed(self.seed, "epoch", epoch))[place]]

    def endless(self) -> sdk.Tasks:
        rows = (self.row(number).task for number in itertools.count())
        return sdk.Tasks(rows if self.rows else None, env=self.part.env)


class Games:
    def __init__(self, config: Config) -> None:
        """Refuses a wrong environment, agent, option or task file now, before a model is loaded."""
        self._config = config
        self._options: dict[str, Any] = config.rollout | {name: getattr(config, name) for name in _SHARED}
        # Making a policy checks its options, and neither loads nor connects.
        make_policy(config, "model", None, config.router.workers[0] if config.router else config.url)
        self.teacher = _make_teacher(config.teacher) if config.teacher else None
        if config.agent and not (":" in config.agent and callable(import_named(config.agent))):
            raise UsageError(f"`agent` must name a function, as module:name or file.py:name, not {config.agent!r}.")
        if score_group := self._options.get("score_group"):
            self._options["score_group"] = _keeping_own_rewards(score_group)
        background.run(self._read_tasks())

    def play(self, policy: sdk.Policy, purpose: str, tasks: int, first: int = 0, **options: Any) -> sdk.Batch:
        """Play `tasks` training tasks, starting at the run's task number `first`. `purpose` goes into the seed."""
        chosen: list[tuple[sdk.Tasks, int]] = []
        keys: set[str] = set()
        for supply, numbers in self._shares(first, tasks):
            rows = [supply.row(number) for number in numbers] if supply.rows else []
            keys |= {supply.key, *(row.env for row in rows)}
            source: list[Task] | int = [row.task for row in rows] or len(numbers)
            chosen.append((sdk.Tasks(source, env=supply.part.env), len(numbers)))
        seed = derive_seed(self._config.seed, purpose, first)
        return sdk.rollout(self._config.env, policy, _together(chosen), seed=seed, **self._options_for(keys) | options)

    def play_groups(
        self, policy: sdk.Policy, count: int, first: int, curriculum: Curriculum | None = None
    ) -> tuple[sdk.Batch, int]:
        """Play `count` groups to train on. Return them, and how many tasks the run has then drawn."""
        options: dict[str, Any] = {"group_size": self._config.group_size, "teacher": self.teacher}
        if curriculum is None:
            return self.play(policy, "train", count, first, **options), first + count
        chosen, drawn = background.run(self._choose(count, first, curriculum))
        counted = [(sdk.Tasks([row.task for row in rows], env=supply.part.env), len(rows)) for supply, rows in chosen]
        keys = {supply.key for supply, _ in chosen} | {row.env for _, rows in chosen for row in rows}
        options |= self._options_for(keys) | {"seed": derive_seed(self._config.seed, "train", first)}
        return sdk.rollout(self._config.env, policy, _together(counted), **options), drawn

    def stream(
        self,
        policy: sdk.Policy,
        state: dict[str, Any] | None,
        keep: Callable[[sdk.Batch], bool],
        curriculum: Curriculum | None,
    ) -> Stream:
        """Return an endless stream of training groups, which plays while the trainer learns."""
        config, supplies = self._config, [supply for supply in self._supplies if supply.part.weight]
        keys = {supply.key for supply in supplies} | {row.env for supply in supplies for row in supply.rows}
        return sdk.stream(
            config.env,
            policy,
            sdk.Tasks.mix({supply.endless(): supply.part.weight for supply in supplies}),
            seed=derive_seed(config.seed, "stream"),
            group_size=config.group_size,
            max_staleness=config.max_staleness,
            groups_per_update=config.tasks_per_step,
            look_ahead=(config.max_staleness + 1) * config.tasks_per_step,
            state=state,
            keep=keep,
            curriculum=curriculum,
            teacher=self.teacher,
            **self._options_for(keys),
        )

    def validate(self, policy: sdk.Policy) -> sdk.Batch:
        """Play each validation task. By default that is once, or as a whole group if `score_group` compares them."""
        validation = self._config.validation
        if isinstance(validation.tasks, str):
            tasks, keys = sdk.Tasks(validation.tasks), self._validation_keys
        else:
            shares = self._shares(0, validation.tasks)
            tasks = _together([(sdk.Tasks(len(own), env=supply.part.env), len(own)) for supply, own in shares])
            keys = {supply.key for supply, _ in shares}
        temperature: dict[str, Any] = {} if validation.temperature is None else {"temperature": validation.temperature}
        seed, options = derive_seed(self._config.seed, "validation"), self._options_for(keys) | temperature
        usual_size = self._config.group_size if options.get("score_group") else 1
        options |= {"group_size": validation.group_size or usual_size, "teacher": self.teacher}
        batch = sdk.rollout(self._config.env, policy, tasks, split=validation.split, seed=seed, **options)
        # A cut-off episode's 0 would raise a mean of negative rewards. It may have no group, so rank it within its env.
        for env in {episode.env for episode in batch if costs_of(episode)}:
            rank_unscored_last([episode for episode in batch if episode.env == env])
        return batch

    def check_teacher(self, tokenizer: Any) -> None:
        """Refuse a teacher that cannot score the tokens of this tokenizer."""

        async def check(policy: sdk.Policy) -> None:
            async with teaching(completer_of(policy), top_k=0) as teacher:
                teacher.check_vocabulary(tokenizer)

        if self.teacher:
            background.run(check(self.teacher))

    async def _read_tasks(self) -> None:
        config, validation = self._config, self._config.validation
        self._sources = sources = Sources(config.env, read_options(RolloutOptions, self._options))

        async def read(tasks: int | str, env: str | None, split: str) -> list[Assignment]:
            """Return a task file's tasks. With a count, only check that the environment can make tasks."""
            found = await TaskList(sources, split, 0).read(sdk.Tasks(tasks, env=env), lazily=False)
            return [assignment async for assignment in found] if isinstance(tasks, str) else []

        parts = config.parts()
        keys = {name: await sources.key_for(part.env) for name, part in parts.items()}
        self._supplies = []
        for name, part in parts.items():
            rows = await read(part.task_file or 1, part.env, "train")
            seed = derive_seed(config.seed, name) if name else config.seed
            self._supplies.append(_Supply(part, keys[name], rows, seed))
            if isinstance(validation.tasks, int) and part.weight:
                await read(1, part.env, validation.split)
        rows = await read(validation.tasks, None, validation.split) if isinstance(validation.tasks, str) else []
        self._validation_keys = {row.env for row in rows}
        trained = (row.env for supply in self._supplies for row in supply.rows)
        self._other_keys = {*keys.values(), *trained, *self._validation_keys} - {""}

    async def _choose(
        self, count: int, first: int, curriculum: Curriculum
    ) -> tuple[list[tuple[_Supply, list[Assignment]]], int]:
        """Draw tasks until the curriculum has let `count` through. Return them by part, and the next task's number."""
        chosen: list[tuple[_Supply, list[Assignment]]] = [(supply, []) for supply in self._supplies]
        while missing := count - sum(len(rows) for _, rows in chosen):
            for supply, numbers in self._shares(first, missing):
                drawn = list(map(supply.row, numbers)) if supply.rows else await self._made(supply, first, len(numbers))
                own = next(rows for owner, rows in chosen if owner is supply)
                own += [row for row in drawn if curriculum.should_play(row.task)]
            first += missing
        return [(supply, rows) for supply, rows in chosen if rows], first

    async def _made(self, supply: _Supply, first: int, count: int) -> list[Assignment]:
        """Have an environment make tasks, in the form that their records will hold."""
        source = await self._sources.get(supply.key)
        made = list(await source.make_tasks("train", derive_seed(supply.seed, "made", first), count))
        # The chosen tasks are played as a list, whose image paths would be opened here even if a server had sent them.
        if any(map(mentions_images, made)):
            raise UsageError(
                f"The tasks that {source.name} makes hold images, so `curriculum` needs them in a `task_file`."
            )
        return await self._sources.assign([TaskRow(f"A task of {source.name}", task) for task in made], supply.key)

    def _shares(self, first: int, count: int) -> list[tuple[_Supply, range]]:
        """Divide `count` of the run's tasks, from number `first` on, among the parts.

        Return each part with the numbers of its own tasks. A part that gets none is left out.
        """
        weights = [supply.part.weight for supply in self._supplies]
        ranges = map(range, _apportion(first, weights), _apportion(first + count, weights))
        return [(supply, numbers) for supply, numbers in zip(self._supplies, ranges, strict=True) if numbers]

    def _options_for(self, keys: set[str]) -> dict[str, Any]:
        """Return the rollout's options without those of environments outside `keys`, which it would refuse."""
        absent, given = self._other_keys - keys, self._config.env_options.items()
        return self._options | {"env_options": {name: v for name, v in given if name.rpartition(".")[0] not in absent}}


def make_policy(config: Config, model: Any, tokenizer: Any, url: str | None) -> sdk.Policy:
    """Return the policy that the run samples from. `url` is the address of the engine, or of its router."""
    options = config.policy | {"tokenizer": tokenizer}
    if config.engine == "local":
        return sdk.Policy.local(model, **options)
    if config.router and config.engine == "vllm":
        options["workers"] = config.router.workers
    policy: sdk.Policy = getattr(sdk.Policy, config.engine)(url, **options)
    return policy


def _make_teacher(teacher: TeacherSettings) -> sdk.Policy:
    if teacher.engine == "local" and teacher.model:
        return sdk.Policy.local(teacher.model, **teacher.policy)
    policy: sdk.Policy = getattr(sdk.Policy, teacher.engine)(teacher.url, **{"model": teacher.model} | teacher.policy)
    return policy


def _keeping_own_rewards(given: Any) -> GroupScorer:
    """Wrap `score_group` so that it keeps the rewards that it replaces, since a mean of ranks shows no progress."""
    score_group = import_named(given) if isinstance(given, str) and ":" in given else given
    if not callable(score_group):
        raise UsageError(f"`rollout.score_group` must name a function, as module:name or file.py:name, not {given!r}.")

    @functools.wraps(score_group)
    def score(episodes: Sequence[sdk.Trajectory]) -> Any:
        for episode in episodes:
            episode.metrics = episode.metrics | {"own_reward": episode.reward or 0.0}
        return score_group(episodes)

    return score


def _together(counted: Sequence[tuple[sdk.Tasks, int]]) -> sdk.Tasks:
    if len(counted) == 1:
        return counted[0][0]
    return sdk.Tasks.mix(dict(counted)).limit(sum(count for _, count in counted))


def _apportion(total: int, weights: Sequence[float]) -> Iterable[int]:
    """Split `total` into whole shares by weight, so that no share shrinks as `total` grows.

    This says how many of a step's tasks each part gives, and `Tasks.mix` then takes turns among them. With three parts
    or more it rounds otherwise than `Tasks.mix`, and a checkpoint's next tasks depend on that.
    """
    rest = sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        yield (share := math.floor(total * weight / rest + Fraction(1, 2)) if weight else 0)
        total, rest = total - share, rest - weight


@functools.lru_cache(maxsize=32)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
