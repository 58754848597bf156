"""The settings of a training run, which are checked before any model is loaded."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokengym.sdk.engines.routers import RouterConfig
from tokengym.training.grpo.objectives import find_objective

Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
EngineName = Literal["local", "vllm", "sglang", "dynamo"]

SET_BY_THE_LOOP = ("tasks", "split", "out", "resume", "overwrite", "device", "dtype")
_USUAL_IMPORTANCE_CAP = 2.0


class Lora(Struct, kw_only=True):
    """The `lora` block, which trains a LoRA adapter in place of all the weights."""

    rank: Count = 16
    """The rank of the adapter's matrices."""
    alpha: Positive = 32
    """The adapter's output is scaled by `alpha / rank`."""
    modules: Literal["all-linear"] | list[str] = "all-linear"
    """PEFT's names of the modules to adapt. `all-linear` is the decoder's linear layers that servers can adapt."""


class WarmStart(Struct, kw_only=True):
    """The `warm_start` block, which runs supervised fine-tuning (SFT) before any RL."""

    data: str | None = None
    """A file or folder of conversations or saved episodes. With None, the environment's solver plays the examples."""
    validation_data: str | None = None
    """Held-out data of the same kind, on which each check logs `validation_loss`."""
    min_reward: float | None = None
    """Only episodes with at least this reward are imitated. None sets no minimum."""
    steps: Count = 100
    """How many SFT steps to take."""
    epochs: Positive | None = None
    """How many times to go through the data. If set, it replaces `steps`."""
    episodes: Count = 1000
    """How many examples the solver plays, if there is no `data`."""
    batch_size: Count = 32
    """How many examples are in one step."""
    learning_rate: Amount = 1e-4
    """The peak learning rate of SFT."""
    warmup_steps: CountOrZero = 0
    """Over how many first steps the learning rate rises to its peak."""
    decay_share: Share = 0.0
    """The last share of the steps, from 0 to 1, over which the learning rate falls towards 0."""
    until: dict[str, float] = {}
    """Goals such as `{won: 0.25}`. SFT ends early at a check where the mean of each has reached its goal."""
    check_every: Count = 50
    """How many steps lie between checks. A check logs the loss, and tests `until`."""
    check_tasks: Count = 128
    """How many training tasks a check plays to confirm that `until` is reached."""


class Validation(Struct, kw_only=True):
    """The `validation` block, which measures the model on the same tasks throughout the run."""

    every: Count = 10
    """How many steps lie between validations. There is also one at the start, and one after the last step."""
    tasks: Count | str = 128
    """How many tasks the environment should make, or a task file."""
    group_size: Count | None = None
    """How many episodes to play of each task. None means 1, or the run's `group_size` if it has a `score_group`."""
    split: Literal["train", "validation"] = "validation"
    """The split from which the environment makes the tasks."""
    temperature: Amount | None = None
    """The sampling temperature, where 0 is greedy. None uses the run's."""


class TeacherSettings(Struct, kw_only=True):
    """The `teacher` block, for distillation. The student learns to prefer the tokens that this model prefers."""

    model: str | None = None
    """The teacher's name on the Hub, or its folder. With a `url`, None takes the model that the server has."""
    engine: EngineName = "local"
    """Where the teacher runs. `local` is the main training process, and the others need `url`."""
    url: str | None = None
    """The address of the teacher's server."""
    policy: dict[str, Any] = {}
    """Further options of the teacher's `sdk.Policy`, such as `api_key`, `device` and `dtype`."""
    weight: Positive = 1.0
    """A token's advantage is this times the teacher's logprob minus the student's, less a baseline."""
    reward_weight: Amount = 0.0
    """This multiple of the reward's advantage is added to the teacher's. With 0, the reward is not trained on."""

    def __post_init__(self) -> None:
        if (self.engine == "local") == bool(self.url) or not (self.url or self.model):
            raise ValueError("A teacher needs a `model`, or else a `url` with `engine: vllm`, `sglang` or `dynamo`")


class Part(Struct, kw_only=True):
    """One entry of `mix`: a source of training tasks, with its weight."""

    weight: Amount = 1
    """Its share of the tasks is this weight divided by the sum of all the parts' weights."""
    env: str | None = None
    """The environment that plays its tasks. None uses the part's name, or no environment if the part has a `task_file`
    and the run has no `env`."""
    task_file: str | None = None
    """A file of its tasks. With None, the environment makes them."""


class Wandb(Struct, kw_only=True):
    """The `wandb` block, which logs the run's settings and metrics to Weights & Biases."""

    project: str = "tokengym"
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team. None uses your default one."""
    name: str | None = None
    """The run's name in W&B. None uses the name of the run's folder."""
    group: str | None = None
    """The W&B group, which joins the launches of a resumed run. None uses the name of the run's folder."""
    tags: list[str] = []
    """Tags for the run in W&B."""
    mode: Literal["online", "offline"] | None = None
    """`offline` logs only to the run's folder, and needs no account. None leaves it to W&B's own settings."""


class Config(Struct, kw_only=True):
    """The keys at the top of the file. Most runs need only `env` and `model`."""

    env: str | None = None
    """The environment, as a name, `module:Class` or a URL. None is for an `agent` that needs none, or SFT alone."""
    env_options: dict[str, Any] = {}
    """The environment's options. In a mix, `NAME.KEY` sets an option of the environment of that name."""
    task_file: str | None = None
    """A file of training tasks, which is shuffled for each pass. With None, the environment makes the tasks."""
    mix: dict[str, Amount | Part | None] | None = None
    """Several sources of tasks, in place of `task_file`. Each name has a weight or a `Part`, and None removes it."""
    agent: str | None = None
    """A function that plays each episode, as `file.py:name`. With None, the model and the environment take turns."""

    model: str | None = None
    """The model to train, as a name on the Hub or a folder. Set either this or `untrained`."""
    untrained: dict[str, Any] | None = None
    """A new model with random weights, given as a transformers `model_type` and the values of its config."""
    tokenizer: str | None = None
    """A name or a folder. None uses the model's. An `untrained` model then gets its teacher's, or a new one."""
    lora: Lora | None = None
    """The LoRA adapter to train. None trains all the weights."""
    warm_start: WarmStart | None = None
    """Supervised fine-tuning to do before RL. None does none."""
    teacher: TeacherSettings | None = None
    """A model to distil from. With None, the model learns from rewards alone."""

    engine: EngineName = "local"
    """What samples the episodes. `local` is the training process, and the others need `url` or `router`."""
    url: str | None = None
    """The address of the engine's server."""
    router: RouterConfig | None = None
    """A router to start in front of several servers, in place of `url`."""
    policy: dict[str, Any] = {}
    """Further options of `sdk.Policy`, such as `tool_format` and `history`."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Decides the tasks, the sampling and any new weights."""
    steps: CountOrZero = 100
    """How many RL steps to take. A step plays episodes, and then updates the model."""
    tasks_per_step: Count = 16
    """How many tasks one step plays. Each gives one group of episodes."""
    group_size: Count = 8
    """How many episodes to play of each task. Their rewards are compared with each other."""
    curriculum: bool = False
    """Whether to skip a task for a while after all the episodes of its group got the same reward."""
    max_steps: Count = 30
    """The most model turns in one episode. This is not the number of training steps."""
    max_tokens: Count | None = None
    """The most tokens in one turn. None means 1,024."""
    max_context: Count | None = None
    """The most tokens in one episode. None allows as many as the engine holds."""
    temperature: Positive = 1.0
    """The sampling temperature."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Draws only from the likeliest tokens that have this much probability together. 1 is off."""
    top_k: CountOrZero = 0
    """Draws only from this many of the likeliest tokens. 0 is off."""
    rollout: dict[str, Any] = {}
    """Further options of `sdk.rollout`, such as `concurrency` and `env_api_key`."""
    max_staleness: CountOrZero = 0
    """How many steps old a trained token may be. Above 0, episodes are played while the model learns."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` trains the matrices of the model's layers with Muon, and its other weights with AdamW. It needs torch
    2.9."""
    learning_rate: Amount = 1e-6
    """The peak learning rate of RL."""
    warmup_steps: CountOrZero = 0
    """Over how many first steps the learning rate rises to its peak."""
    decay_share: Share = 0.0
    """The last share of the steps, from 0 to 1, over which the learning rate falls towards 0."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """AdamW's two betas."""
    weight_decay: Amount = 0.0
    """The optimizer's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm."""
    updates_per_step: Count = 1
    """How many optimizer updates a step takes, each on all of its episodes."""
    kl_coefficient: Amount = 0.0
    """The weight in the loss of the KL divergence from the model that RL started with. 0 leaves that term out."""

    objective: str = "default"
    """The loss: `default`, `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, or your own function as `file.py:name`. It fills
    in the keys from `clip` to `importance_cap` that are None."""
    clip: Positive | None = None
    """The ratio of a token's new probability to its old one is clipped below at `1 - clip`."""
    clip_high: Positive | None = None
    """That ratio is clipped above at `1 + clip_high`. If the objective sets none either, it equals `clip`."""
    baseline: Literal["leave_one_out", "mean"] | None = None
    """What a reward is compared with: the `mean` of its group, or with `leave_one_out` the mean of the others."""
    normalize: bool | None = None
    """Whether advantages are divided by the standard deviation of their group's rewards."""
    credit: Literal["episode", "turn"] = "episode"
    """With `episode`, each turn gets its episode's advantage. With `turn`, only rewards from that turn on count."""
    average: Literal["tokens", "episodes", "constant"] | None = None
    """How the tokens' losses are averaged. `tokens` weighs all tokens equally, and `episodes` all episodes. `constant`
    divides their sum by the number of episodes times `max_tokens`."""
    drop_flat_groups: bool | None = None
    """Whether a flat group, whose rewards are all equal, is left out of the average and of the KL term."""
    refill: Amount | None = None
    """The most extra groups that a step may play to replace flat ones, as a multiple of `tasks_per_step`."""
    overlong_share: Share | None = None
    """A turn that reaches into this last share of `max_tokens` costs its episode up to 1 of reward. 0 is off."""
    importance_cap: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    """The largest importance weight of a token. If the objective sets none either, it is 2 when `max_staleness` is
    above 0, and otherwise no weights are used."""
    logprob_gap_limit: Positive | None = None
    """The run stops if the engine's logprobs differ from the trainer's by more than this, on average. None means 0.01
    if both compute in float32, and otherwise 0.1, or 0.2 for a mixture of experts."""

    micro_batch_tokens: Count = 4096
    """The most tokens in one forward pass, unless a single row is longer. Lower it to save memory."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in. `auto` is bfloat16 where the hardware has it. Trained weights stay in float32."""
    gradient_checkpointing: bool = False
    """Whether to save memory by computing each layer again in the backward pass."""
    threads: Count | None = None
    """How many CPU threads torch uses. None leaves that to torch."""

    validation: Validation = msgspec.field(default_factory=Validation)
    """When and how the model is validated."""
    checkpoint_every: Count = 50
    """How many steps lie between checkpoints. The last step and the best validation's are saved too."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep, besides the one with the best validation."""
    episodes_gb: Amount = 10.0
    """How many gigabytes the saved training episodes may take before the oldest are deleted. 0 saves none."""
    wandb: Wandb | None = None
    """Where to log in Weights & Biases. None logs nothing there."""

    def parts(self) -> dict[str, Part]:
        """Return the sources of training tasks, sorted by name. A run with no mix has one, whose name is empty."""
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
                if key in SET_BY_THE_LOOP:
                    raise ValueError(f"`{block}.{key}` cannot be set for training")


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key, such as `validation.every`."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
