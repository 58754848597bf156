"""Computes logprobs from the input and the weight of a linear output layer, one tile of logits at a time.

A tile is some tokens by some of the vocabulary. On a CPU it stays in the cache from its product to its sum. The
backward pass computes each tile again, and adds its part of the gradient in place.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_CPU_TILE_SIDE, _GPU_TILE_SIDE = 512, 4096


def tiled_logprobs(states: Tensor, weight: Tensor, ids: Tensor, temperature: Tensor | None) -> Tensor:
    """Return the logprob of each token's ID under the logits `states @ weight.T`, divided by its temperature."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    logprobs: Tensor = _TiledLogprobs.apply(states.to(dtype), weight, ids, temperature)  # type: ignore[no-untyped-call]
    return logprobs


class _TiledLogprobs(torch.autograd.Function):
    """Products are in the type of `states`, and all that follows them is in float32."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, ids: Tensor, temperature: Tensor | None) -> Tensor:
        side = _tile_side(states)
        chosen = states.new_zeros(len(states), dtype=torch.float32)
        # For each token and each tile: the largest logit, and the sum of the exponentials after subtracting it.
        peaks, sums = chosen.new_empty(2, len(states), math.ceil(len(weight) / side))
        for tokens, entries, _, logits in _tiles(states, weight):
            places, is_here = _places(ids[tokens], entries)
            chosen[tokens] = logits.gather(1, places)[:, 0].where(is_here, chosen[tokens])
            peaks[tokens, entries.start // side] = peak = logits.amax(1)
            sums[tokens, entries.start // side] = _shifted(logits, peak, temperature, tokens).exp_().sum(1)
        every, peak = slice(None), peaks.amax(1)
        total = _shifted(peaks, peak, temperature, every).exp_().mul_(sums).sum(1)
        context.save_for_backward(states, weight, ids, temperature, peak, total)
        return _shifted(chosen[:, None], peak, temperature, every)[:, 0] - total.log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, ids, temperature, peak, total = context.saved_tensors
        if temperature is not None:
            gradient = gradient / temperature
        of_states = torch.zeros_like(states, dtype=torch.float32)
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        for tokens, entries, part, logits in _tiles(states, weight):
            # A logprob's slope is 1 at its own ID, less the probability of each entry.
            slopes = _shifted(logits, peak[tokens], temperature, tokens).exp_()
            slopes *= (-gradient[tokens] / total[tokens])[:, None]
            places, is_here = _places(ids[tokens], entries)
            slopes = slopes.scatter_add_(1, places, (gradient[tokens] * is_here)[:, None]).to(states.dtype)
            _add_product(of_states[tokens], slopes, part)
            if of_weight is not None:
                _add_product(of_weight[entries], slopes.T, states[tokens])
        return of_states.to(states.dtype), of_weight, None, None


def _tile_side(states: Tensor) -> int:
    return _CPU_TILE_SIDE if states.is_cpu else _GPU_TILE_SIDE


def _tiles(states: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield each tile's tokens, its entries of the vocabulary, their rows of the weight, and its logits."""
    side = _tile_side(states)
    for first in range(0, len(weight), side):
        entries = slice(first, min(first + side, len(weight)))
        part = weight[entries].to(states.dtype)
        for start in range(0, len(states), side):
            tokens = slice(start, start + side)
            # With `out`, autocast does not apply, so both passes get the same logits wherever they are called.
            logits = states.new_empty(len(states[tokens]), len(part))
            yield tokens, entries, part, torch.mm(states[tokens], part.T, out=logits).float()


def _places(ids: Tensor, entries: slice) -> tuple[Tensor, Tensor]:
    """Return a column of the tile for each ID, as [token, 1], and whether the ID is really in the tile."""
    nearest = ids.clamp(entries.start, entries.stop - 1)
    return (nearest - entries.start)[:, None], nearest == ids


def _shifted(logits: Tensor, peak: Tensor, temperature: Tensor | None, tokens: slice) -> Tensor:
    """Subtract each token's peak from its logits and divide them by its temperature, in place."""
    logits -= peak[:, None]
    return logits if temperature is None else logits.div_(temperature[tokens, None])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
