"""Samples one token for each row of logits. A row's token depends only on its logits, settings, seed and step.

It uses the Gumbel-max trick, where rounding in the logits changes the token only at a near tie; inverting the
cumulative distribution would let it shift the whole tail. Picking a block of the vocabulary first, then a token in
that block, takes 2·√V random numbers in place of V.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokengym.sdk.types import Sampling

Mask: TypeAlias = NDArray[np.bool_]
"""One flag for each token of the vocabulary."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def log_softmax(logits: Tensor) -> Tensor:
    """Return logprobs. On a CPU, torch's own function rounds a large vocabulary's tail away, by as much as 7e-4."""
    shifted = logits - logits.amax(-1, keepdim=True)
    return shifted.sub_(shifted.exp().sum(-1, keepdim=True).log())


def warp(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply temperature, then top-k, then top-p, as vLLM does. Temperature 0 leaves the logits as they are."""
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
    logits: Tensor,
    settings: Sequence[Sampling],
    seeds: Sequence[int],
    steps: Sequence[int],
    processed: bool = False,
    allowed: Mapping[int, Mask] | None = None,
) -> tuple[list[int], list[float], dict[int, Mask]]:
    """Return a token for each row, its logprob, and the tokens that were kept in each row that may leave some out.

    Seeds are unsigned, of 64 bits. `allowed` limits some rows to what a schema allows, before the settings apply.
    Unless `processed`, the logprobs are the model's own, and no kept tokens are given.
    """
    allowed, logits = allowed or {}, logits.float()
    keys = _mix(_mix(np.array(seeds, np.uint64)) + np.array(steps, np.uint64) * _GOLDEN)
    alike: dict[tuple[Sampling, bool], list[int]] = {}
    for row, sampling in enumerate(settings):
        alike.setdefault((sampling, row in allowed), []).append(row)
    tokens, logprobs = logits.new_empty(len(logits), dtype=torch.long), logits.new_empty(len(logits))
    kept: dict[int, Mask] = {}
    for (sampling, has_schema), rows in alike.items():
        index = slice(None) if len(alike) == 1 else rows
        own = warped = logits[index]
        if has_schema:
            mask = torch.as_tensor(np.stack([allowed[row] for row in rows]), device=own.device)
            warped = own.masked_fill(~mask, -math.inf)
        warped = warp(warped, sampling)
        drawn, reported = _draw(warped, keys[index] if sampling.temperature else None)
        if not processed and warped is not own:
            reported = log_softmax(own).gather(1, drawn[:, None])[:, 0]
        if processed and (has_schema or sampling.truncates):
            kept.update(zip(rows, (warped > -math.inf).cpu().numpy(), strict=True))
        tokens[index], logprobs[index] = drawn, reported
    return tokens.tolist(), logprobs.tolist(), kept


def _draw(logits: Tensor, keys: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and its logprob. With no random `keys`, it is the likeliest token."""
    rows, vocab = logits.shape
    side, peak = math.isqrt(vocab - 1) + 1, logits.amax(-1, keepdim=True)
    # This is the only copy of the logits, since each further one would cost as much as the arithmetic.
    weights = logits.new_empty(rows, side * side)
    torch.sub(logits, peak, out=weights[:, :vocab])
    weights[:, vocab:] = -math.inf
    blocks = weights.exp_().view(rows, side, side)
    sums = blocks.sum(-1)
    if keys is None:
        drawn = logits.argmax(-1)
    else:
        bits = _mix(keys[:, None] + np.arange(1, 2 * side + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(12)
        # The largest p / Exp(1) is the largest log p + Gumbel.
        waits = torch.from_numpy(-np.log((bits + 0.5) * 2.0**-52)).to(blocks)
        block = (sums / waits[:, :side]).argmax(-1)
        within = (blocks[torch.arange(rows), block] / waits[:, side:]).argmax(-1)
        drawn = (block * side + within).clamp(max=vocab - 1)
    return drawn, (logits.gather(1, drawn[:, None]) - peak)[:, 0] - sums.sum(-1).log()


def _mix(values: np.ndarray) -> np.ndarray:
    """Turn counters into random bits with SplitMix64's output function, which needs no shared state."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = values ^ (values >> np.uint64(31))
    return mixed
