"""Finds out by trial whether a model keeps the rows of a packed micro-batch apart.

That depends on its layers, on the kernels that are installed and on its device, so no list of model types could say.
"""

import random
from typing import Any

import torch

from tokengym.errors import UsageError
from tokengym.sdk.records.attention import core_of

_ROWS, _LENGTH = 16, 4
"""Rows are short, because a row's first tokens are the ones that the row before disturbs most."""
_LOW_IDS = 256
_TOLERANCE = 0.02
"""The share of a neighbour's full effect that passes for rounding."""


def check_packing(model: Any) -> None:
    """Raise a UsageError unless the model gives a packed row the same logprobs whatever rows lie beside it."""
    core = core_of(model)
    rng, vocabulary = random.Random(0), min(core.config.get_text_config().vocab_size, _LOW_IDS)
    rows = torch.tensor([rng.choices(range(vocabulary), k=_LENGTH) for _ in range(_ROWS)], device=core.device)
    index = torch.arange(rows.numel(), device=core.device)[None]

    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False  # dropout would look like a leak
        packed = _effect_of_neighbours(model, rows, position_ids=index % _LENGTH, seq_idx=(index // _LENGTH).int())
        joined = _effect_of_neighbours(model, rows)
    except (TypeError, ValueError) as error:  # transformers raises if Mamba's kernels are missing
        raise UsageError(f"{type(core).__name__} cannot take packed rows, so use to_torch(). {error}") from error
    finally:
        for module in training:
            module.training = True
    if not packed <= _TOLERANCE * joined:
        raise UsageError(
            f"{type(core).__name__} lets a packed row run on into the next: other neighbours moved its logprobs by "
            f"{packed:.2g} on average. Use the padded rows of to_torch()."
        )


@torch.no_grad()
def _effect_of_neighbours(model: Any, rows: torch.Tensor, **boundaries: torch.Tensor) -> float:
    """Return how far the logprobs of every second row move, on average, when the rows between them are replaced."""

    def logprobs(laid: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=laid.reshape(1, -1), use_cache=False, **boundaries).logits
        return logits.reshape(*laid.shape, -1)[1::2].float().log_softmax(-1)

    # The shapes and places stay the same, so that rounding hardly differs between the two passes.
    changed = rows.clone()
    changed[::2] = rows[1::2]
    # A model may rule some tokens out with a logit of minus infinity, and the difference of two is not a number.
    return (logprobs(rows) - logprobs(changed)).abs().nanmean().item()
