"""A GRPO loop over `sdk.rollout()`, and adapters for other trainers. Importing this package loads nothing heavy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokengym.errors import require_extra

if TYPE_CHECKING:
    import torch

__all__ = ["logprobs"]


def logprobs(model: "torch.nn.Module", data: Mapping[str, "torch.Tensor"]) -> "torch.Tensor":
    """Return the model's logprobs of the trained tokens, with gradients, to compare with `data["logprobs"]`.

    Each token's logits are divided by its temperature, and renormalised over its kept set. They are made in chunks, in
    the backward pass too, so memory never holds all the tokens times the vocabulary. The result is in float32 on the
    model's device, and is 0 outside `loss_mask`.

    Args:
        model: A transformers model as you train it. It may be wrapped by PEFT, DDP or FSDP.
        data: What `Batch.to_torch()` gave, or some of its rows, or one micro-batch of `Batch.to_packed()`.
    """
    require_extra("local", "torch")
    from tokengym.sdk.records.forward import predict

    return predict(model, data)["logprobs"]
