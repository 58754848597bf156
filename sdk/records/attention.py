"""Attention over rows that lie on one line and may share their beginnings, with no mask of all tokens by all tokens.

The distinct tokens of sorted rows are the nodes of trees, in depth-first order. Each token attends to its ancestors and
itself, which gives the same result as its row alone would. The work is done for one block of queries at a time, on
only the keys that those can see.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokengym.errors import UsageError

_CPU_BLOCK, _GPU_BLOCK = 256, 2048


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


class _Block(NamedTuple):
    """Some neighbouring queries, and the keys that any of them sees."""

    queries: slice
    keys: Tensor
    ends: Tensor
    """For each of those keys, the first query that no longer sees it."""

    def keys_of(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key.index_select(2, self.keys), value.index_select(2, self.keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Return the attention of this block's own queries, keys and values."""
        places = torch.arange(self.queries.start, self.queries.stop, device=query.device)[:, None]
        return scaled_dot_product_attention(query, key, value, (self.keys <= places) & (places < self.ends), **options)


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
    def blocks(self) -> list[_Block]:
        ends = self.as_subclass(Tensor).flatten()
        size, found = _CPU_BLOCK if ends.is_cpu else _GPU_BLOCK, []
        for start in range(0, len(ends), size):
            stop = min(start + size, len(ends))
            keys = (ends[:stop] > start).nonzero()[:, 0]
            found.append(_Block(slice(start, stop), keys, ends[keys]))
        return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Tensor:
    length = query.shape[2]
    if not (
        isinstance(attn_mask, TreeMask) and attn_mask.dtype == torch.int64 and attn_mask.shape == (1, 1, 1, length)
    ):
        raise UsageError("This model changes its attention mask, so it cannot take packed rows. Use to_torch().")
    blocks = attn_mask.blocks
    if options.get("dropout_p"):  # computing a block again would drop other weights
        parts = [block.attend(query[:, :, block.queries], *block.keys_of(key, value), options) for block in blocks]
        return torch.cat(parts, dim=2)
    if torch.is_autocast_enabled(kind := query.device.type):  # which the backward pass will not be under
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    output: Tensor = _Recomputed.apply(query, key, value, blocks, options)  # type: ignore[no-untyped-call]
    return output


class _Recomputed(torch.autograd.Function):
    """Attention that keeps only its inputs, and computes each block again in the backward pass.

    A checkpoint for each block would leave small objects between the large ones, and the heap would never be reused.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], options: dict[str, Any]
    ) -> Tensor:
        context.save_for_backward(query, key, value)
        context.blocks, context.options = blocks, options
        output = query.new_empty(*query.shape[:3], value.shape[3])
        for block in blocks:
            output[:, :, block.queries] = block.attend(query[:, :, block.queries], *block.keys_of(key, value), options)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = inputs = context.saved_tensors
        sums = [torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in inputs]
        for block in context.blocks:
            own = [each.detach().requires_grad_() for each in (query[:, :, block.queries], *block.keys_of(key, value))]
            with torch.enable_grad():
                output = block.attend(*own, context.options)
            of_query, of_key, of_value = torch.autograd.grad(output, own, gradient[:, :, block.queries])
            sums[0][:, :, block.queries] = of_query
            sums[1].index_add_(2, block.keys, of_key.to(sums[1].dtype))
            sums[2].index_add_(2, block.keys, of_value.to(sums[2].dtype))
        return *(total.to(each.dtype) for total, each in zip(sums, inputs, strict=True)), None, None
