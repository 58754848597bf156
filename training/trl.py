"""Trains with TRL's `GRPOTrainer` on tokengym's episodes.

TRL gets each episode's exact tokens, with all but the sampled ones masked. An episode counts once in its group's
baseline, however many segments it has. One that ended in an error enters no baseline and trains nothing.
"""

import functools
import itertools
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokengym.errors import TokengymError, UsageError, require_extra
from tokengym.sdk.api import rollout
from tokengym.sdk.engines.local import LocalEngine
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.policy import Policy, completer_of, sampler_of
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.logprob_modes import modes_of
from tokengym.sdk.records.trajectory import Trajectory, Turn
from tokengym.sdk.records.unscored import rank_unscored_last
from tokengym.sdk.runs.sources import EnvLike
from tokengym.sdk.runs.tasks import TasksLike
from tokengym.sdk.types import derive_seed
from tokengym.training.adapting import POLICY_OPTIONS, check_names, task_of, tasks_as_text, thinking_of
from tokengym.training.failures import FailureWatch, error_of

if TYPE_CHECKING:
    from datasets import Dataset

    from tokengym.training.trl_rows import TrainerRows
    from tokengym.training.trl_weights import WeightSync

__all__ = ["TRLAdapter"]

_log = logging.getLogger("tokengym")

_POLICY_OPTIONS = POLICY_OPTIONS | {"logprob_mode"}
_SET_ELSEWHERE = {
    **{name: f"GRPOConfig's `{name}`" for name in ("temperature", "top_p", "top_k", "seed")},
    "group_size": "GRPOConfig's `num_generations`",
    "split": "dataset(split=...)",
    **dict.fromkeys(("out", "resume", "overwrite"), "a reward function that saves its `trajectory` argument"),
}
_FAILED_BATCHES_BEFORE_GIVING_UP = 3
_WITHOUT_SYNC = "If the trainer's weights reach the engine in another way, give TRLAdapter sync_weights=False."


class TRLAdapter:
    """Gives `GRPOTrainer` its `train_dataset`, `rollout_func` and `reward_funcs` for one environment.

    Without `policy`, episodes are sampled from the trainer's live model. `options` are those of `sdk.rollout()`,
    such as `env_options` and `max_steps`, and for the live model those of `Policy.local()`, such as `thinking`.

    Before each rollout, `policy`'s server gets the trainer's weights, unless TRL's own vLLM server mode sends them.
    They go through a folder that its workers must see: `sync_weights`, or else `_served` in the trainer's `output_dir`.
    `sync_weights=False` sends nothing, for weights that reach the engine in another way.
    """

    def __init__(
        self,
        env: EnvLike | None,
        policy: Policy | None = None,
        *,
        sync_weights: bool | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        require_extra("trl", "trl", "datasets")
        if not isinstance(sync_weights, bool | str | os.PathLike | None) or sync_weights == "":
            raise UsageError(f"`sync_weights` must be True, False or a folder, not {sync_weights!r:.60}.")
        if sync_weights and policy is None:
            raise UsageError("`sync_weights` needs a policy. Without one, the trainer's live model plays.")
        check_names(options, "TRL", _SET_ELSEWHERE, "logprob_mode")
        for name in options:
            if policy is not None and name in _POLICY_OPTIONS:
                raise UsageError(f"`{name}` is an option of the policy: give it where you make yours.")
        self._env, self._policy = env, policy
        self._policy_options = {name: options.pop(name) for name in _POLICY_OPTIONS & options.keys()}
        self._options = options
        self._checked_options = read_options(RolloutOptions, options)
        self._trainer: Any = None
        self._playing: Policy
        self._rows: TrainerRows
        self._sync_weights = sync_weights
        self._sync: WeightSync | None = None
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._failures_left = 1
        self._failures: defaultdict[bool, FailureWatch] = defaultdict(FailureWatch)
        """One watch is for training, and one for evaluation."""

    def dataset(self, tasks: TasksLike, *, split: str = "train", seed: int = 0) -> "Dataset":
        """Return a data set for `GRPOTrainer`, from a count of tasks to make, a list of tasks or a task file.

        Each row's `prompt` holds its task as JSON, because TRL passes no other column to a rollout.
        """
        from datasets import Dataset

        return Dataset.from_dict({"prompt": tasks_as_text(self._env, self._checked_options, tasks, split, seed)})

    def rollout_func(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        """Play one episode for each prompt, in order. TRL has already repeated each task `num_generations` times."""
        if trainer is not self._trainer:
            self._attach(trainer)
        self._update_engine()
        args, moment = trainer.args, (trainer.state.global_step, trainer.model.training)
        self._calls[moment] += 1
        whole_group = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        # A process may hold only part of a group.
        group_size = math.gcd(whole_group, *(len(list(repeats)) for _, repeats in itertools.groupby(prompts)))
        if self._checked_options.score_group and group_size != whole_group:
            raise UsageError(
                f"`score_group` needs whole groups, and a process has {len(prompts)} episodes for groups of "
                f"{whole_group}. Make each process's batch a multiple of `num_generations`."
            )
        batch = rollout(
            self._env,
            self._playing,
            [task_of(prompt, "TRLAdapter.dataset()") for prompt in prompts[::group_size]],
            group_size=group_size,
            seed=derive_seed(args.seed, trainer.accelerator.process_index, moment, self._calls[moment]),
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=max(args.top_k or 0, 0),
            **{"max_tokens": args.max_completion_length} | self._options,
        )
        main = batch.seat(None)
        episodes = {(record.group, record.sample): [record] for record in main}
        for record in batch:
            if record.seat is not None and record.seat not in record.run.seats:
                episodes[record.group, record.sample].append(record)
        everyones = _gather_scores(list(episodes.values()), whole_group, trainer.accelerator.process_index)
        self._report_errors([error_of(episode) for episode in everyones])
        columns = self._rows.columns(list(episodes.values()), whole_group)
        if not _logprobs_are_comparable(batch, trainer):
            columns["logprobs"] = None
        return columns | {"trajectory": list(main)}

    def reward_func(
        self, trajectory: list[Trajectory], log_metric: Callable[[str, float], None], **_: Any
    ) -> list[float | None]:
        """Return each episode's reward, or None if it failed, and log its metrics to TRL under `env/`."""
        for episode in trajectory:
            for name, value in {**episode.metrics, "error": episode.reward is None}.items():
                log_metric(f"env/{name}", float(value))
        return [episode.reward for episode in trajectory]

    def _attach(self, trainer: Any) -> None:
        from tokengym.training.trl_rows import TrainerRows
        from tokengym.training.trl_weights import WeightSync

        args = trainer.args
        if trainer.tools or trainer.environment_factories:
            raise UsageError("Give GRPOTrainer no `tools` or `environment_factory`: it would train on tool results.")
        if args.min_p or args.repetition_penalty != 1 or args.generation_kwargs:
            raise UsageError("tokengym samples without `min_p`, `repetition_penalty` and `generation_kwargs`.")
        thinking = thinking_of(args.chat_template_kwargs, "chat_template_kwargs")
        trainer.reward_funcs = [_blind_to_errors(function) for function in trainer.reward_funcs]
        defaults: dict[str, Any] = {"tokenizer": trainer.processing_class, "thinking": thinking}
        self._playing = policy = self._policy or Policy.local(trainer.model, **defaults | self._policy_options)
        # A trainer may have one adapter for training and another for evaluation. They must share its rows.
        trainer._tokengym_rows = self._rows = getattr(trainer, "_tokengym_rows", None) or TrainerRows(trainer)  # noqa: SLF001
        if self._needs_weights(trainer):
            given = self._sync_weights
            parent = Path(given) if isinstance(given, str | os.PathLike) else Path(args.output_dir, "_served")
            self._sync = WeightSync(trainer, policy, parent.expanduser())
        self._trainer = trainer

    def _needs_weights(self, trainer: Any) -> bool:
        """Tell whether we must send the trainer's weights to the policy. Refuse a policy that could never get them."""
        if self._policy is None or self._sync_weights is False or not completer_of(self._policy).exact:
            return False
        if isinstance(engine := sampler_of(self._policy).engine, LocalEngine):
            if not _is_same_model(engine.source, trainer.model):
                raise UsageError(
                    "This local policy has another model than the trainer's, so its episodes would never come from "
                    f"the trained weights. Give TRLAdapter no policy, and the trainer's model plays. {_WITHOUT_SYNC}"
                )
            return False
        return bool(self._sync_weights) or not (trainer.args.use_vllm and trainer.args.vllm_mode == "server")

    def _update_engine(self) -> None:
        try:
            if self._sync:
                self._sync.catch_up()
        except TokengymError as error:
            error.args = (f"Cannot send the trainer's weights to the policy. {error} {_WITHOUT_SYNC}",)
            raise

    def _report_errors(self, outcomes: list[str | None]) -> None:
        """Warn of failed episodes, or raise if too many failed.

        Each process gets all outcomes, so all stop together.
        """
        errors = [error for error in outcomes if error is not None]
        self._failures[self._trainer.model.training].check(outcomes)
        all_failed = len(errors) == len(outcomes)
        self._failures_left = self._failures_left - 1 if all_failed else _FAILED_BATCHES_BEFORE_GIVING_UP
        if self._failures_left <= 0:
            raise TokengymError(f"Every episode ends in an error, so there is nothing to train on: {errors[0]}")
        if errors and any(hasattr(function, "parameters") for function in self._trainer.reward_funcs):
            raise TokengymError(
                f"An episode failed ({errors[0]}), and a reward model would score it into its group's baseline. "
                "Call the reward model from a reward function, which is kept from doing that."
            )
        if errors and self._trainer.accelerator.is_main_process:
            _log.warning(
                "%d of %d episodes failed and are left out, such as: %r", len(errors), len(outcomes), errors[0]
            )


def _is_same_model(source: Any, model: Any) -> bool:
    """Tell whether a local engine's source is the trainer's module. Either may be wrapped, as by PEFT or DDP."""
    return hasattr(source, "modules") and (source in model.modules() or model in source.modules())


def _gather_scores(episodes: list[list[Trajectory]], group_size: int, process: int) -> list[Trajectory]:
    """Rank this process's unscored records within their whole groups, and return all processes' main records.

    Each episode is a list of its seats' records, the main one first. A rollout has ranked only the part of a group that
    it played. All processes call this together, and what they exchange holds no tokens or text.
    """
    from accelerate.utils import gather_object

    def scores_of(record: Trajectory) -> Trajectory:
        turns = [Turn(reward=turn.reward) for turn in record.turns]
        return replace(
            record, task={}, turns=turns, messages=[], tools=[], segments=[], notes={}, images=[], replay=None
        )

    everyones = gather_object([list(map(scores_of, records)) for records in episodes])
    for first in range(0, len(everyones), group_size):
        rank_unscored_last([record for records in everyones[first : first + group_size] for record in records])
    for records, ranked in zip(episodes, everyones[process * len(episodes) :], strict=False):
        for record, scores in zip(records, ranked, strict=True):
            record.reward = scores.reward
    return [records[0] for records in everyones]


def _logprobs_are_comparable(batch: Batch, trainer: Any) -> bool:
    """Tell whether the engine's logprobs are from the distribution that sampled, so that TRL can use them."""
    args, mode = trainer.args, batch[0].run.logprob_mode
    is_truncated = args.top_p < 1 or (args.top_k or 0) > 0  # then there are kept sets, or the batch was refused
    trained = (record for record in batch if record.seat not in record.run.seats)
    if (mode == "processed" or args.temperature == 1 or is_truncated) and modes_of(trained) <= {"processed"}:
        return True
    if args.use_vllm and args.vllm_importance_sampling_correction:
        raise UsageError(
            f"TRL's importance sampling needs logprobs taken after the temperature, and these are {mode}. Set "
            "temperature=1, or start vLLM with --logprobs-mode processed_logprobs."
        )
    return False


def _blind_to_errors(function: Any) -> Any:
    """Wrap a reward function so that it gives None for a failed episode.

    TRL leaves an episode out of the baseline only when every reward function does that.
    """
    from trl.trainer.utils import is_async_callable

    if hasattr(function, "parameters"):  # a reward model, which TRL calls in another way
        return function

    def masked(rewards: list[float | None], episodes: list[Trajectory]) -> list[float | None]:
        return [None if e.reward is None else reward for reward, e in zip(rewards, episodes, strict=True)]

    @functools.wraps(function)
    def plain(**columns: Any) -> list[float | None]:
        return masked(function(**columns), columns["trajectory"])

    @functools.wraps(function)
    async def awaited(**columns: Any) -> list[float | None]:
        return masked(await function(**columns), columns["trajectory"])

    return awaited if is_async_callable(function) else plain
