"""Finds which tokens a server's sampler kept: from its sampling mask, or from the likeliest tokens' logprobs.

Each function returns a generation with `kept` and the logprobs that go with it, or unchanged if that cannot be known.
"""

import itertools
import math

import numpy as np
from msgspec.structs import replace

from tokengym.errors import EngineError
from tokengym.sdk.types import NOT_FINITE, Generation, Sampling, TokenIds

TopLogprobs = dict[int, float]
"""The logprobs of the likeliest IDs at one position, and of the sampled one."""

_ROUNDING = 1e-5
_HALF_PRECISION_STEP = 2**-12
"""Logits of any usual size differ by whole multiples of this in bfloat16 or float16."""


def with_masks(generation: Generation, masks: list[list[int]]) -> Generation:
    """Use the sets that the server itself reports. The logprobs must be renormalised over them already."""
    ids = generation.token_ids
    if len(masks) != len(ids) or any(id_ not in mask for id_, mask in zip(ids, masks, strict=True)):
        raise EngineError(f"The server's {len(masks)} sampling masks are not those of its {len(ids)} tokens.")
    return replace(generation, kept=[np.array(mask, np.int32) for mask in masks])


def from_processed_logprobs(generation: Generation, rows: list[TopLogprobs]) -> Generation:
    """Read the sets from processed logprobs. A row shows a whole set if its probabilities add up to 1."""
    if any(abs(sum(map(math.exp, row.values())) - 1) > _ROUNDING for row in rows):
        return generation
    return with_masks(generation, [[id_ for id_, logprob in row.items() if logprob > NOT_FINITE] for row in rows])


def from_raw_logprobs(generation: Generation, rows: list[TopLogprobs], sampling: Sampling) -> Generation:
    """Apply the temperature, top-k and then top-p to raw logprobs, as vLLM's sampler does."""
    kept: list[TokenIds | None] = []
    logprobs = []
    for sampled, row in zip(generation.token_ids, rows, strict=True):
        distribution = _processed(row, sampling)
        if distribution is None or sampled not in distribution:
            return generation
        kept.append(np.array(list(distribution), np.int32))
        logprobs.append(distribution[sampled])
    return replace(generation, logprobs=logprobs, kept=kept)


def _processed(row: TopLogprobs, sampling: Sampling) -> TopLogprobs | None:
    """Return the distribution that sampled, or None if a cut may split a tie, which kernels do differently."""
    ranked = sorted((id_ for id_ in row if row[id_] > NOT_FINITE), key=row.__getitem__, reverse=True)
    values = [row[id_] for id_ in ranked]
    is_whole = len(ranked) < len(row)  # a schema has ruled out all the others
    if not is_whole and (len(ranked) < sampling.top_k or (len(ranked) == sampling.top_k and _may_hide_a_tie(values))):
        return None
    logits = [(value - values[0]) / sampling.temperature for value in values[: sampling.top_k]]
    sums = list(itertools.accumulate(map(math.exp, logits)))
    count = len(logits)
    if sampling.top_p < 1:
        count = 1 + sum(likelier < sampling.top_p * sums[-1] for likelier in sums[:-1])
    if not logits or any(cut < len(values) and values[cut - 1] == values[cut] for cut in (len(logits), count)):
        return None
    return {id_: logit - math.log(sums[count - 1]) for id_, logit in zip(ranked[:count], logits, strict=False)}


def _may_hide_a_tie(values: list[float]) -> bool:
    """Tell whether the next token, which the server did not list, may tie with the last one that it did.

    Logits in half precision tie all the time. In float32 a tie is rare enough to weigh less than rounding does.
    """
    if 1 - sum(map(math.exp, values)) + _ROUNDING < math.exp(values[-1]):
        return False
    gaps = [math.remainder(a - b, _HALF_PRECISION_STEP) for a, b in itertools.pairwise(values)]
    return 2 * sum(abs(gap) < _ROUNDING for gap in gaps) >= len(gaps)
