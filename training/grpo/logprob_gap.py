"""Checks that an engine samples from the trainer's weights, by the mean distance between their logprobs."""

import statistics
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from tokengym.errors import TokengymError
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.types import Sampling
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.logprobs import predict
from tokengym.training.grpo.packing import pack

# Mean logprob gaps. Other trainers report 0.01 to 0.04 from bfloat16 alone, and more for a mixture of experts, where
# rounding can send a token to another expert.
_FLOAT32_ROUNDING, _FLOAT32_LIMIT = 1e-4, 0.01
_DENSE_LIMIT, _EXPERTS_LIMIT = 0.1, 0.2


class GapLimit:
    """Tells an engine that has other weights than the trainer from one that only rounds in another way."""

    def __init__(self, config: Config, *, is_float32: bool, has_experts: bool) -> None:
        self._limit, self._is_float32 = config.logprob_gap_limit, is_float32
        self._rounding_limit = _EXPERTS_LIMIT if has_experts else _DENSE_LIMIT

    def check(self, step: int, gap: float | None) -> None:
        if gap is None:
            return
        if self._limit is None:
            # A server does not say which type it computes in, but the first gap shows it.
            both_are_float32 = self._is_float32 and gap < _FLOAT32_ROUNDING
            self._limit = _FLOAT32_LIMIT if both_are_float32 else self._rounding_limit
        if not gap <= self._limit:
            raise TokengymError(
                f"At step {step} the engine's logprobs are {gap:.2g} a token away from the trainer's, and the limit is "
                f"{self._limit:g}, so the engine seems to have other weights. Check that it serves this model, that "
                "no worker has restarted or joined, and that no other run updates it. If it differs on purpose, as a "
                "quantized engine does, raise `logprob_gap_limit`."
            )


@torch.no_grad()
def measure_gap(learner: Learner, episodes: Sequence[Trajectory]) -> float | None:
    """Return the mean gap over the tokens that one rollout's policy sampled, or None if there are none to compare.

    All processes call this with the same episodes, since the model may be sharded.
    """
    # A turn with sampling values of its own may have logprobs of another kind than the run's.
    own = [e for e in episodes if e.seat not in e.run.seats and not any(turn.sampling for turn in e.turns)]
    if not (segments := [segment for episode in own for segment in episode.segments if any(segment.loss_mask)]):
        return None
    sampling = own[0].run.sampling or Sampling()
    if own[0].run.logprob_mode != "processed" or not sampling.temperature:
        sampling = Sampling()  # greedy sampling gives raw logprobs in either mode
    ids, masks = [segment.token_ids for segment in segments], [segment.loss_mask for segment in segments]
    batches, _ = pack(ids, masks, learner.config.micro_batch_tokens, share_prefixes=False, rank=0, ranks=1)
    recorded = pad_sequence([torch.tensor(segment.logprobs) for segment in segments], batch_first=True)
    gaps: list[float] = []
    for batch in batches:
        with torch.autocast(learner.accelerator.device.type, torch.bfloat16, enabled=learner.dtype == torch.bfloat16):
            predictions = predict(learner.model, batch)
        ours = predictions.logprobs(sampling.temperature, sampling.top_p).cpu()
        gaps += (recorded[batch.origin] - ours).abs().tolist()
    return statistics.fmean(gaps)
