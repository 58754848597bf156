"""The objectives that a config can name. Each is a loss for one token, and the settings that its paper uses.

This file does not import torch, so that a config is checked without waiting for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokengym.errors import unknown_name
from tokengym.sdk.options import named_function

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TrainedTokens:
    """The trained tokens of one micro-batch. Each tensor has one value for each of them."""

    logprobs: "Tensor"
    """The trainer's logprobs, under the distribution that sampled the tokens. Only these have a gradient."""
    old_logprobs: "Tensor"
    advantages: "Tensor"
    rows: "Tensor"
    """The number of each token's sequence, from 0 up. A sequence is never split between micro-batches."""
    clip: float
    clip_high: float


Loss = Callable[[TrainedTokens], "Tensor"]


def clipped(tokens: TrainedTokens) -> "Tensor":
    """Return PPO's loss, in which a token has no gradient once its probability ratio has moved past a clip."""
    return _pessimistic((tokens.logprobs - tokens.old_logprobs).exp(), tokens)


def clipped_by_sequence(tokens: TrainedTokens) -> "Tensor":
    """Return GSPO's loss, in which all the tokens of a sequence share the geometric mean of their ratios."""
    fixed, lengths = tokens.logprobs.detach(), tokens.rows.bincount()
    sums = fixed.new_zeros(len(lengths)).index_add(0, tokens.rows, fixed - tokens.old_logprobs)
    # The value is the sequence's, and the gradient is the token's own, so that advantages may differ within it.
    return _pessimistic(((sums / lengths)[tokens.rows] + (tokens.logprobs - fixed)).exp(), tokens)


def clipped_weight(tokens: TrainedTokens) -> "Tensor":
    """Return CISPO's loss, which caps a token's importance weight and never drops its gradient."""
    weight = (tokens.logprobs.detach() - tokens.old_logprobs).exp().clamp(1 - tokens.clip, 1 + tokens.clip_high)
    return -weight * tokens.advantages * tokens.logprobs


def k3_divergence(logprobs: "Tensor", reference: "Tensor") -> "Tensor":
    """Return an unbiased estimate of KL(policy, reference) from the policy's samples, which is never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference


def _pessimistic(ratio: "Tensor", tokens: TrainedTokens) -> "Tensor":
    bounded = ratio.clamp(1 - tokens.clip, 1 + tokens.clip_high)
    return -(ratio * tokens.advantages).minimum(bounded * tokens.advantages)


_DEFAULT: dict[str, Any] = {
    "clip": 0.2,
    "baseline": "leave_one_out",
    "normalize": True,
    "average": "tokens",
    "drop_flat_groups": True,
    "refill": 0.0,
    "overlong_share": 0.0,
}
_GRPO = _DEFAULT | {"baseline": "mean", "average": "episodes", "drop_flat_groups": False}

OBJECTIVES: dict[str, tuple[Loss, dict[str, Any]]] = {
    "default": (clipped, _DEFAULT),
    "grpo": (clipped, _GRPO),
    "dapo": (clipped, _DEFAULT | {"baseline": "mean", "clip_high": 0.28, "refill": 3.0, "overlong_share": 0.2}),
    "dr_grpo": (clipped, _GRPO | {"normalize": False, "average": "constant"}),
    # An engine's rounding alone would cross these clips. With importance weights, the ratio is to the trainer's own.
    "gspo": (clipped_by_sequence, _GRPO | {"clip": 3e-4, "clip_high": 4e-4, "importance_cap": 2.0}),
    "cispo": (clipped_weight, _GRPO | {"clip": 1.0, "clip_high": 4.0, "average": "tokens"}),
}


def find_objective(name: str) -> tuple[Loss, dict[str, Any]]:
    """Return the loss and the settings of a built-in objective, or of a user's function given as `file.py:name`."""
    if ":" in name:
        return named_function(name, "objective"), _DEFAULT
    if name not in OBJECTIVES:
        raise unknown_name("objective", name, OBJECTIVES)
    return OBJECTIVES[name]
