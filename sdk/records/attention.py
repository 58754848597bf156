"""Attention over rows that lie on one line and may share their beginnings, with no mask of all tokens by all tokens.

The distinct tokens of sorted rows are the nodes of trees, in depth-first order. Each token attends to its ancestors and
itself, which gives the same result as its row alone would. The work is done for one block of queries at a time, on
only the keys that those can see.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tokengym.errors import UsageError

_CPU_BLOCK, _GPU_BLOCK = 256, 2048
_KEPT_BLOCKS = 4
"""A block with more keys than this many blocks is computed again in the backward pass, and its mask is not kept."""


def core_of(model: Any) -> Any:
    """Return the transformers model inside any wrappers, such as those of PEFT, DDP and FSDP."""
    from transformers import PreTrainedModel

    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"`model` must be the torch module that you train, not a {type(model).__name__}.")
    core = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if core is None:
        raise UsageError(f"`model` must be a transformers language model, and {type(model).__name__} holds none.")
    return core


def can_share_prefixes(model: Any) -> bool:
    """Tell whether tokens meet only through attention that obeys `TreeMask`: no recurrence, convolution or window."""
    core = core_of(model)
    config = core.config.get_text_config()
    adapters = getattr(core, "peft_config", None) or getattr(getattr(model, "module", model), "peft_config", {})
    return bool(
        getattr(core, "_supports_attention_backend", False)
        and not getattr(core, "_is_stateful", False)
        and config._attn_implementation == "sdpa"  # noqa: SLF001
        and not getattr(config, "sliding_window", None)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and not any(adapter.is_prompt_learning for adapter in adapters.values())
    )


def check_sharing(model: Any) -> None:
    if not can_share_prefixes(model):
        raise UsageError(
            f"{type(core_of(model)).__name__} cannot share prefixes. That takes full attention in every layer, with "
            'attn_implementation="sdpa". Leave `share_prefixes` out.'
        )


class TreeMask(Tensor):
    """An attention mask of shape [1, 1, 1, token]. Token j is seen by the tokens from j up to its value at j.

    transformers hands a mask of four dimensions to torch's attention as it is, and torch then lets this class do the
    work. So the model is not changed, and a layer that is computed again in the backward pass gets the same mask.
    """

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    @functools.cached_property
    def blocks(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each block: the places of its queries, those of the keys that they see, and where each key's use ends."""
        ends = self.as_subclass(Tensor).flatten()
        places = torch.arange(len(ends), device=ends.device)
        found = []
        for queries in places.split(_CPU_BLOCK if ends.is_cpu else _GPU_BLOCK):
            keys = places[(places <= queries[-1]) & (ends > queries[0])]
            found.append((queries, keys, ends[keys]))
        return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Tensor:
    length = query.shape[2]
    if not (
        isinstance(attn_mask, TreeMask) and attn_mask.dtype == torch.int64 and attn_mask.shape == (1, 1, 1, length)
    ):
        raise UsageError("This model changes its attention mask, so it cannot take packed rows. Use to_torch().")

    def attend(part: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, ends: Tensor) -> Tensor:
        sees = (keys <= queries[:, None]) & (queries[:, None] < ends)
        return scaled_dot_product_attention(
            part, key.index_select(2, keys), value.index_select(2, keys), sees, **options
        )

    size, outputs = len(attn_mask.blocks[0][0]), []
    for part, (queries, keys, ends) in zip(query.split(size, dim=2), attn_mask.blocks, strict=True):
        is_long = len(keys) > _KEPT_BLOCKS * size
        run = functools.partial(checkpoint, attend, use_reentrant=False) if is_long else attend
        outputs.append(run(part, key, value, queries, keys, ends))
    return torch.cat(outputs, dim=2)
