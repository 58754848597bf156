"""Samples one token for each row of logits. A row's token depends only on its logits, settings, seed and step.

It uses the Gumbel-max trick, where rounding in the logits changes the token only at a near tie; inverting the
cumulative distribution would let it shift the whole tail. Picking a block of the vocabulary first, then a token in
that block, takes 2·√V random numbers in place of V.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokengym.sdk.types import Sampling

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def log_softmax(logits: Tensor) -> Tensor:
    """On a CPU, torch's own rounds a large vocabulary's tail away, and can be off by 7e-4. `sum` keeps it."""
    shifted = logits - logits.amax(-1, keepdim=True)
    return shifted.sub_(shifted.exp().sum(-1, keepdim=True).log())


def warp(logits: Tensor, sampling: Sampling) -> Tensor:
    """Temperature, then top-k, then top-p, in vLLM's order. Temperature 0 leaves the logits as they are."""
    if sampling.temperature == 0:
        return logits
    if sampling.temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
    return logits


def sample(
    logits: Tensor, settings: Sequence[Sampling], seeds: Sequence[int], steps: Sequence[int], processed: bool = False
) -> tuple[list[int], list[float]]:
    """The tokens, with logprobs from before the settings or, if `processed`, after. Seeds are unsigned, of 64 bits."""
    logprobs = log_softmax(logits.float())
    keys = _mix(_mix(np.array(seeds, np.uint64)) + np.array(steps, np.uint64) * _GOLDEN)
    if settings.count(settings[0]) == len(settings):
        tokens = _draw(logprobs, settings[0], keys)
    else:
        tokens = logprobs.new_empty(len(settings), dtype=torch.long)
        for sampling in set(settings):
            rows = [row for row, other in enumerate(settings) if other == sampling]
            tokens[rows] = _draw(logprobs[rows], sampling, keys[rows])
    for sampling in set(settings) if processed else ():
        rows = [row for row, other in enumerate(settings) if other == sampling]
        logprobs[rows] = log_softmax(warp(logprobs[rows], sampling))
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def _draw(logprobs: Tensor, sampling: Sampling, keys: np.ndarray) -> Tensor:
    if sampling.temperature == 0:
        return logprobs.argmax(-1)
    rows, vocab = logprobs.shape
    side = math.isqrt(vocab - 1) + 1
    blocks = pad(warp(logprobs, sampling), (0, side * side - vocab), value=-math.inf).exp_().view(rows, side, side)
    bits = _mix(keys[:, None] + np.arange(1, 2 * side + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(12)
    # The largest p / Exp(1) is the largest log p + Gumbel.
    waits = torch.from_numpy(-np.log((bits + 0.5) * 2.0**-52)).to(blocks)
    block = (blocks.sum(-1) / waits[:, :side]).argmax(-1)
    within = (blocks[torch.arange(rows), block] / waits[:, side:]).argmax(-1)
    return (block * side + within).clamp(max=vocab - 1)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: random bits from a counter, with no state to share."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = values ^ (values >> np.uint64(31))
    return mixed
