"""GRPO's loss for each token. The trainer sums it and divides by the number of trained tokens in the whole batch."""

import torch


def clipped_loss(logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float) -> torch.Tensor:
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def k3_divergence(logprobs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """An unbiased estimate of KL(policy, reference) from the policy's samples, which is never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference
