"""Estimates the memory and disk that a run needs, from a model that has shapes and no weights."""

from typing import Any, NamedTuple

import torch

from tokengym.training.grpo.config import Config
from tokengym.training.grpo.sharding import layers_of

_FLOAT = 4
_TRAINED = 4 * _FLOAT
"""A trained weight, its gradient, and AdamW's two moments."""


class Needs(NamedTuple):
    """In bytes."""

    weights: float
    """On each process, with gradients, the optimizer's state and the KL reference."""
    activations: float
    """On each process, for one micro-batch. This is rough."""
    disk: float


def estimate(model: Any, config: Config, dtype: torch.dtype, shards: int) -> Needs:
    size, total = dtype.itemsize, _count(model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = total - trained if config.lora else total * bool(config.kl_coefficient)
    weights = (trained * _TRAINED + frozen * size) / shards
    if config.engine == "local" and config.max_staleness:
        weights += trained * _FLOAT  # the copy that samples
    layers = layers_of(model) or [model]
    if shards > 1:  # the embeddings and two layers are whole at a time, with their gradients in both types
        whole = total - sum(map(_count, layers)) + 2 * max(map(_count, layers))
        weights += whole * (size + (size + _FLOAT) * trained / total)
    elif size < _FLOAT:
        weights += trained * size  # autocast's copies

    # For each token a layer keeps a few tensors as wide as its projections. Logits are held only a chunk at a time.
    text = model.config.get_text_config()
    kept = [3 * _FLOAT * sum(getattr(part, "out_features", 0) for part in _leaves(layer)) for layer in layers]
    of_layers = max(kept) + len(layers) * text.hidden_size * _FLOAT if config.gradient_checkpointing else sum(kept)
    activations = max(config.micro_batch_tokens, config.max_context or 0) * of_layers

    # Beside the newest checkpoints, there are the best validation's and the one that is being written.
    checkpoints = (config.keep_checkpoints + 2) * trained * 3 * _FLOAT
    served = 0 if config.engine == "local" else 2 * trained * (_FLOAT if config.lora else size)
    return Needs(weights, activations, checkpoints + served + total * _FLOAT)


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _leaves(layer: Any) -> list[Any]:
    return [part for name, part in layer.named_modules() if "lora_" not in name and not hasattr(part, "base_layer")]
