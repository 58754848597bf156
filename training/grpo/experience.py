"""Turns a step's episodes into the rows that it trains, each token with its advantage and its share of the loss."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS
from tokengym.sdk.policies.teacher import ERROR_NOTE
from tokengym.sdk.records.credit import Advantage, by_episode, by_turn, group_indices
from tokengym.sdk.records.logprob_modes import modes_of
from tokengym.sdk.records.rows import Rows
from tokengym.training.grpo.config import Config

_RAW_WEIGHTS = (
    "With a temperature, `max_staleness` needs the logprobs that tokens were sampled with, or its importance weights "
    "are wrong. This engine's are from before the temperature. Have it give processed ones, as vLLM does with "
    "--logprobs-mode processed_logprobs, or set temperature to 1, or max_staleness to 0."
)


@dataclass
class Experience:
    """The rows that a step trains. Beside the usual columns, each has `loss_weight`: its tokens' shares of the loss."""

    rows: Rows
    has_raw_logprobs: bool
    """Whether the engine recorded logprobs from before the temperature that it sampled with."""
    no_gradient_groups: float
    """The share of groups in which no token has an advantage, because their rewards are equal or they failed."""

    @classmethod
    def from_batch(cls, batch: sdk.Batch, config: Config) -> "Experience":
        has_raw_logprobs = any(map(_has_raw_logprobs, batch))
        if has_raw_logprobs and config.max_staleness:
            raise UsageError(_RAW_WEIGHTS)
        advantages = advantages_of(batch, config)
        groups = list(group_indices(batch))  # each seat has a run ID, and so a baseline, of its own
        # As in DAPO, a group is flat by its rewards alone, or a step could fill with groups that differ only in length.
        drops = config.drop_flat_groups or config.refill
        telling = advantages_of(batch, config, penalizes=False) if drops and config.overlong_share else advantages
        flat = [members for members in groups if not any(np.any(telling[index]) for index in members)]
        if config.teacher:
            flat = []  # every token has an advantage of its own
        in_flat_group = {index for members in flat for index in members}

        left_out = {index for index, episode in enumerate(batch) if episode.reward is None or teacher_error(episode)}
        if drops:
            left_out |= in_flat_group
        counted = [index for index in range(len(batch)) if index not in left_out]
        rows = Rows([_as_sampled(batch[index]) for index in counted], advantages=[advantages[i] for i in counted])
        _add_loss_weights(rows, len(counted), config)
        if config.teacher:
            _add_teachers_baseline(rows, config.teacher.weight)

        # Under a built-in loss, a flat group counts in the average and adds nothing else, so it needs no forward pass.
        skipped = set() if config.kl_coefficient or ":" in config.objective else in_flat_group
        rows[:] = [row for row in rows if counted[row.episode] not in skipped and row.columns["loss_mask"].any()]
        return cls(rows, has_raw_logprobs, len(flat) / len(groups))

    @classmethod
    def of_all_tokens(cls, batch: sdk.Batch) -> "Experience":
        """Return every scored episode's rows with no advantages, to compare their logprobs with the trainer's."""
        scored = [
            _as_sampled(episode) for episode in batch if episode.reward is not None and not teacher_error(episode)
        ]
        return cls(Rows(scored), any(map(_has_raw_logprobs, batch)), 0.0)


def advantages_of(batch: sdk.Batch, config: Config, penalizes: bool = True) -> list[Advantage]:
    """Return the advantage of each episode, or under `credit: turn` a list with that of each of its turns."""
    episodes = [_with_overlong_penalty(episode, config.overlong_share if penalizes else None) for episode in batch]
    credit = by_turn if config.credit == "turn" else by_episode
    advantages: list[Advantage] = list(credit(episodes, bool(config.normalize)))
    for members in group_indices(episodes):
        scale = config.teacher.reward_weight if config.teacher else 1.0
        if config.baseline == "mean" and (scored := sum(episodes[index].reward is not None for index in members)):
            scale *= (scored - 1) / scored  # a mean that includes the episode itself is that much nearer to it
        for index in members:
            advantages[index] = np.multiply(advantages[index], scale).tolist()
    return advantages


def has_gradient(group: sdk.Batch, config: Config) -> bool:
    """Tell whether a task's episodes give the model anything to learn from."""
    return config.teacher is not None or any(map(np.any, advantages_of(group, config, penalizes=False)))


def teacher_error(episode: sdk.Trajectory) -> str | None:
    """Return why the teacher did not score an episode, or None if nothing went wrong."""
    return episode.notes.get(ERROR_NOTE)


def _with_overlong_penalty(episode: sdk.Trajectory, share: float | None) -> sdk.Trajectory:
    """Return a copy that pays DAPO's penalty, which grows from 0 to 1 over the last share of a turn's `max_tokens`."""
    if not share or episode.reward is None:
        return episode
    fullest = 0.0
    for turn in episode.turns:
        if turn.train and (limit := turn.max_tokens or episode.run.max_tokens):
            length = turn.untrained_tokens + sum(span.end - span.start for span in turn.spans)
            fullest = max(fullest, length / limit)
    penalty = min(max(fullest - (1 - share), 0) / share, 1)
    return replace(episode, reward=episode.reward - penalty)


def _has_raw_logprobs(episode: sdk.Trajectory) -> bool:
    return not modes_of([episode]) <= {"processed"}


def _as_sampled(episode: sdk.Trajectory) -> sdk.Trajectory:
    """Return a record whose rows get the temperature that sampled them, whichever kind of logprobs it holds.

    A gradient needs only that distribution. `Rows` still refuses a turn whose kept sets are not known.
    """
    is_raw = _has_raw_logprobs(episode)
    return replace(episode, run=replace(episode.run, logprob_mode="processed")) if is_raw else episode


def _add_teachers_baseline(rows: Rows, weight: float) -> None:
    """Add to each advantage the mean divergence from the teacher in the step's other episodes.

    The learner adds the teacher's logprob minus the student's, which is far below 0 while the two differ much. Without
    a baseline every sampled token would be pushed down, and that noise would hide which tokens are better.
    """
    sums: defaultdict[int, float] = defaultdict(float)
    for row in rows:
        sums[row.episode] += float((row.columns["logprobs"] - row.columns.get("teacher_logprobs", 0)).sum())
    tokens = _trained_tokens_by_episode(rows)
    whole_sum, all_tokens = sum(sums.values()), tokens.total()
    for row in rows:
        baseline = (whole_sum - sums[row.episode]) / max(all_tokens - tokens[row.episode], 1)
        row.columns["advantages"][row.columns["loss_mask"] != 0] += weight * baseline


def _trained_tokens_by_episode(rows: Rows) -> Counter[int]:
    tokens: Counter[int] = Counter()
    for row in rows:
        tokens[row.episode] += int(row.columns["loss_mask"].sum())
    return tokens


def _add_loss_weights(rows: Rows, episodes: int, config: Config) -> None:
    """Work the weights out over the whole step, so that the gradient does not depend on how its rows are split up."""
    tokens = _trained_tokens_by_episode(rows)
    all_tokens = tokens.total()
    for row in rows:
        if config.average == "tokens":
            divisor = all_tokens
        elif config.average == "episodes":
            divisor = episodes * tokens[row.episode]
        else:
            divisor = episodes * (config.max_tokens or DEFAULT_MAX_TOKENS)
        row.columns["loss_weight"] = (row.columns["loss_mask"] / max(divisor, 1)).astype(np.float32)
