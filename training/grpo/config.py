"""The settings of a training run: a YAML file with `key=value` overrides, checked before anything is loaded."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from tokengym.environments.tasks.text_files import read_text
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.engines.routers import RouterConfig
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.policy import TokenOptions
from tokengym.training.grpo.objectives import find_objective

Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
EngineName = Literal["local", "vllm", "sglang", "dynamo"]

_SET_BY_THE_LOOP = ("tasks", "split", "out", "resume", "overwrite", "device", "dtype")
_USUAL_IMPORTANCE_CAP = 2.0


class Lora(Struct, kw_only=True):
    rank: Count = 16
    alpha: Positive = 32
    modules: Literal["all-linear"] | list[str] = "all-linear"


class WarmStart(Struct, kw_only=True):
    """Supervised training on `data`, or else on the episodes of the environment's solver."""

    data: str | None = None
    """A file of conversations or of saved episodes, or a folder of Parquet files or of a run's episodes."""
    validation_data: str | None = None
    """More of the same, on which each check measures the loss."""
    min_reward: float | None = None
    """Only episodes with at least this reward are imitated."""
    steps: Count = 100
    epochs: Positive | None = None
    """In place of `steps`: how many times to go through the data."""
    episodes: Count = 1000
    """How many demonstrations the solver plays."""
    batch_size: Count = 32
    learning_rate: Amount = 1e-4
    warmup_steps: CountOrZero = 0
    decay_share: Share = 0.0
    until: dict[str, float] = {}
    """Stop early once these means, such as `won` or `reward`, are reached on training tasks."""
    check_every: Count = 50
    check_tasks: Count = 128


class Validation(Struct, kw_only=True):
    every: Count = 10
    tasks: Count | str = 128
    """A count, or a task file. Every validation plays the same tasks."""
    group_size: Count | None = None
    """Episodes for each task. By default it is 1, or the run's own if a `score_group` compares episodes."""
    split: Literal["train", "validation"] = "validation"
    temperature: Amount | None = None


class TeacherSettings(Struct, kw_only=True):
    """A model that scores each sampled token. The student's tokens are pulled towards those that it prefers."""

    model: str | None = None
    engine: EngineName = "local"
    url: str | None = None
    policy: dict[str, Any] = {}
    weight: Positive = 1.0
    reward_weight: Amount = 0.0
    """How much of the reward's advantage is added to the teacher's."""

    def __post_init__(self) -> None:
        if (self.engine == "local") == bool(self.url) or not (self.url or self.model):
            raise ValueError("A teacher needs a `model`, or else a `url` with `engine: vllm`, `sglang` or `dynamo`")


class Part(Struct, kw_only=True):
    """Some of a mix's tasks."""

    weight: Amount = 1
    env: str | None = None
    """By default, the part's name."""
    task_file: str | None = None


class Wandb(Struct, kw_only=True):
    project: str = "tokengym"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = []
    mode: Literal["online", "offline"] | None = None


class Config(Struct, kw_only=True):
    env: str | None = None
    env_options: dict[str, Any] = {}
    task_file: str | None = None
    mix: dict[str, Amount | Part | None] | None = None
    """In place of `task_file`: environments by name, each with its weight or a whole `Part`."""
    agent: str | None = None

    model: str | None = None
    untrained: dict[str, Any] | None = None
    """In place of `model`: a transformers `model_type` and its sizes."""
    tokenizer: str | None = None
    lora: Lora | None = None
    warm_start: WarmStart | None = None
    teacher: TeacherSettings | None = None

    engine: EngineName = "local"
    url: str | None = None
    router: RouterConfig | None = None
    """In place of `url`: a router to start before these workers."""
    policy: dict[str, Any] = {}
    """Further options of `sdk.Policy`, such as `tool_format` and `history`."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    steps: CountOrZero = 100
    tasks_per_step: Count = 16
    group_size: Count = 8
    curriculum: bool = False
    """Whether to skip for a while the tasks that are always or never solved."""
    max_steps: Count = 30
    max_tokens: Count | None = None
    max_context: Count | None = None
    temperature: Positive = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: CountOrZero = 0
    rollout: dict[str, Any] = {}
    """Further options of `sdk.rollout`, such as `concurrency` and `env_api_key`."""
    max_staleness: CountOrZero = 0
    """How many steps old a trained token may be. Above 0, episodes are played while the model learns."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` trains the matrices of the model's layers with Muon, and its other weights with AdamW."""
    learning_rate: Amount = 1e-6
    warmup_steps: CountOrZero = 0
    decay_share: Share = 0.0
    """The last share of the steps, over which the learning rate falls to zero."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: Amount = 0.0
    max_grad_norm: Positive = 1.0
    updates_per_step: Count = 1
    kl_coefficient: Amount = 0.0

    objective: str = "default"
    """A name in `OBJECTIVES`, or a function as `file.py:name`. It fills in the settings below that are None."""
    clip: Positive | None = None
    clip_high: Positive | None = None
    """The upper clip, where it is not `clip`."""
    baseline: Literal["leave_one_out", "mean"] | None = None
    normalize: bool | None = None
    """Whether advantages are divided by the standard deviation of their group's rewards."""
    credit: Literal["episode", "turn"] = "episode"
    average: Literal["tokens", "episodes", "constant"] | None = None
    drop_flat_groups: bool | None = None
    """Whether a group of equal rewards is left out of the average, and of the KL term."""
    refill: Amount | None = None
    """How many further groups a step may play in place of flat ones, as a multiple of `tasks_per_step`."""
    overlong_share: Share | None = None
    """The last share of `max_tokens`, over which a turn's length costs its episode from 0 to 1."""
    importance_cap: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    """Where importance weights are truncated. By default they are used only under `max_staleness`."""
    logprob_gap_limit: Positive | None = None
    """The run stops when fresh logprobs are further than this from the trainer's. The default allows for rounding."""

    micro_batch_tokens: Count = 4096
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_checkpointing: bool = False
    threads: Count | None = None

    validation: Validation = msgspec.field(default_factory=Validation)
    checkpoint_every: Count = 50
    keep_checkpoints: Count = 2
    episodes_gb: Amount = 10.0
    """How much disk the training episodes may take. The oldest steps make room for new ones."""
    wandb: Wandb | None = None

    def parts(self) -> dict[str, Part]:
        """Where the training tasks come from, in the order of the names. Without a mix, that is one nameless part."""
        if not self.mix:
            return {"": Part(task_file=self.task_file)}
        parts = {}
        for name, given in sorted((name, given) for name, given in self.mix.items() if given is not None):
            part = given if isinstance(given, Part) else Part(weight=given)
            is_for_the_agent = self.env is None and part.task_file
            parts[name] = msgspec.structs.replace(part, env=part.env or (None if is_for_the_agent else name))
        return parts

    @property
    def weight_cap(self) -> float | None:
        return self.importance_cap or (_USUAL_IMPORTANCE_CAP if self.max_staleness else None)

    @property
    def plays(self) -> bool:
        """Whether the run has episodes to play. If not, supervised training is its whole job."""
        return bool(self.env or self.agent)

    @property
    def tokenizer_source(self) -> str | None:
        """Where the tokenizer is loaded from, or None if it is to be made. A new student takes its teacher's."""
        return self.tokenizer or self.model or (self.teacher.model if self.teacher else None)

    def __post_init__(self) -> None:
        for name, value in find_objective(self.objective)[1].items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        warm_start = self.warm_start
        if not self.plays and not (warm_start and warm_start.data and self.steps == 0 and not warm_start.until):
            raise ValueError(
                "Set `env`, which in a mix may be any of its environments, or an `agent` that needs none. For "
                "supervised training alone, set `warm_start.data` and `steps: 0`, with no `warm_start.until`"
            )
        if not self.env and ((warm_start and not warm_start.data) or not self.tokenizer_source):
            raise ValueError(
                "`warm_start` without `data`, and `untrained` without a `tokenizer`, need an `env` with a solver"
            )
        if self.teacher and self.curriculum:
            raise ValueError("`curriculum` skips the tasks that are never solved, on which a `teacher` teaches most")
        if self.group_size == 1 and (not self.teacher or self.teacher.reward_weight):
            raise ValueError("Rewards are compared within a group, so `group_size` must be at least 2")
        if self.mix and self.task_file:
            raise ValueError("Under `mix`, a part has its own `task_file`; `task_file=null` removes this one")
        parts = [part for part in self.parts().values() if part.weight]
        if not parts:
            raise ValueError("`mix` needs a part whose weight is above 0")
        if not self.env and isinstance(self.validation.tasks, int) and any(p.task_file and not p.env for p in parts):
            raise ValueError("With no `env` to make them, `validation.tasks` must be a task file")
        if (self.model is None) == (self.untrained is None):
            raise ValueError("Set either `model` or `untrained`; an override such as `untrained=null` removes one")
        if self.engine == "local" and (self.url or self.router):
            raise ValueError("`url` or `router` needs `engine: vllm`, `sglang` or `dynamo`; `url=null` removes it")
        if self.engine != "local" and bool(self.url) == bool(self.router):
            raise ValueError(f"`engine: {self.engine}` needs `url` or `router`, and not both")
        if self.router and not self.router.workers:
            raise ValueError("`router` needs `worker_urls`")
        for block, options in (("policy", self.policy), ("rollout", self.rollout)):
            for key in options:
                if key in self.__struct_fields__ and (block, key) != ("policy", "model"):
                    raise ValueError(f"Set `{key}` at the top level, not under `{block}`")
                if key in _SET_BY_THE_LOOP:
                    raise ValueError(f"`{block}.{key}` cannot be set for training")


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """In the file, a value that begins with `./` or `../` is a path from the file's own folder."""
    settings = _parse(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold `key: value` lines, such as `env: wordle`.")
    try:
        settings = _anchor_paths(settings, path.parent)
    except RecursionError:
        raise UsageError(f"{path} has a block that refers to itself.") from None
    for override in overrides:
        _apply(settings, override)
    for field in msgspec.structs.fields(Config):
        if field.default_factory is not msgspec.NODEFAULT and settings.get(field.name) is None:
            settings.pop(field.name, None)  # `null` empties a block that must be there
    _check_keys(settings, msgspec.inspect.type_info(Config))
    try:
        return msgspec.convert(settings, Config, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid config: {str(error).replace('`$.', '`')}.") from None


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key, as an override names it."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from None


def _anchor_paths(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _anchor_paths(item, folder) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(("./", "../")):
        return os.path.abspath(folder / value)
    return value


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UsageError(f"An override is KEY=VALUE, such as seed=7 or validation.every=5, not {override!r}.")
    *parents, name = key.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        settings = settings[parent]
        if not isinstance(settings, dict):
            raise UsageError(f"Cannot set {key}: {parent} is a single value.")
    settings[name] = _parse(text, f"The value of {key}")


def _check_keys(settings: Any, declared: msgspec.inspect.Type, prefix: str = "") -> None:
    for kind in getattr(declared, "types", [declared]):
        if isinstance(kind, msgspec.inspect.LiteralType) and isinstance(settings, str) and settings not in kind.values:
            raise unknown_name(prefix.removesuffix("."), settings, map(str, kind.values))
        if isinstance(kind, msgspec.inspect.DictType) and isinstance(settings, dict):
            for key, value in settings.items():
                _check_keys(value, kind.value_type, f"{prefix}{key}.")
        if isinstance(kind, msgspec.inspect.StructType) and isinstance(settings, dict):
            fields = {field.name: field.type for field in kind.fields}
            for key, value in settings.items():
                if key not in fields and not prefix and key not in _SET_BY_THE_LOOP:
                    for block, options in ("rollout", RolloutOptions), ("policy", TokenOptions):
                        if key in options.__struct_fields__:
                            raise UsageError(f"Set `{key}` under `{block}`, as `{block}.{key}`.")
                if key not in fields:
                    raise unknown_name("config key", f"{prefix}{key}", (prefix + name for name in fields))
                _check_keys(value, fields[key], f"{prefix}{key}.")
