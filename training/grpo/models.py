"""Precision, LoRA and saving. What is saved here loads with `from_pretrained`, and saving never changes the weights.

All processes call a function that saves, since the model may be sharded. All but one give None as the folder.
"""

import copy
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch.nn import Linear, Parameter
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tokengym.errors import UsageError
from tokengym.sdk.templates.tokenizer.loading import load_config
from tokengym.training.grpo.config import Lora
from tokengym.training.grpo.sharding import layers_of, whole

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def choose_dtype(precision: Literal["auto", "float32", "bfloat16"], device: torch.device) -> torch.dtype:
    """Return the type to compute in. `auto` avoids emulated bfloat16, which is many times slower than float32."""
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
        precision = "bfloat16" if native else "float32"
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def add_lora(model: Any, lora: Lora, adapter: Path | None = None) -> Any:
    if adapter:
        if _is_for_the_text_part(adapter, model):
            model = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=model.dtype).to(model.device)
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    modules = _default_modules(model) if lora.modules == "all-linear" else lora.modules
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=modules)
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"Cannot put LoRA on lora.modules={lora.modules}: {error}") from error


def _is_for_the_text_part(adapter: Path, model: Any) -> bool:
    """Tell whether an adapter was trained on a vision-language model that was loaded without its vision encoder.

    The layers then have other names, and peft would skip all the adapter's weights with only a warning.
    """
    if not (hasattr(model.config, "vision_config") and type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        return False
    return not any("language_model" in name for name in peft.load_peft_weights(str(adapter), device="cpu"))


def _default_modules(model: Any) -> list[str]:
    """Return the names of the decoder's linear layers, without those on which some engine cannot serve an adapter.

    peft's own "all-linear" would add a mixture's routers and experts, in a layout that the servers do not read.
    """
    modules = dict(model.named_modules())
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    mixtures = tuple(f"{name}." for name, module in modules.items() if hasattr(module, "experts"))
    recurrent = tuple(f"{name}." for name, module in modules.items() if hasattr(module, "A_log"))

    def is_served(name: str) -> bool:
        if name.startswith(recurrent):
            # Mamba hands its other weights to a fused kernel, which would skip an adapter.
            return name.endswith((".in_proj", ".in_proj_qkvz"))
        # peft and SGLang take these names for the experts' own, even where they belong to a dense layer.
        is_named_like_an_expert = bool(mixtures) and name.endswith((".gate_proj", ".up_proj", ".down_proj"))
        return not (name.startswith(mixtures) or is_named_like_an_expert)

    linear = (name for name, module in modules.items() if module in decoder and isinstance(module, Linear | Conv1D))
    return list(filter(is_served, linear))


def check_servable(model: Any, engine: str) -> None:
    """Refuse an adapter that a server could not sample from as the trainer computes it."""
    if engine == "local":
        return
    layers = _adapted_layers(model.get_base_model())
    if stacked := [name for name, layer in layers.items() if isinstance(layer, ParamWrapper)]:
        cause = f"{stacked[0]}, and {engine} cannot load an adapter on experts or routers as peft saves it"
    elif tied := _adapted_tied_layers(model.get_base_model()):
        cause = f"{tied[0]}, whose weight the embedding and the head share, so {engine} cannot take it merged"
    else:
        return
    raise UsageError(f"LoRA is on {cause}. Leave it out of `lora.modules`, or use `engine: local` or `lora: null`.")


def recompute_activations(model: Any) -> None:
    """Turn on gradient checkpointing. transformers' own switch works only in training mode, with dropout on."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    if not (layers := layers_of(model)):
        raise UsageError(f"{type(model).__name__} does not support gradient_checkpointing.")
    for layer in layers:
        layer.forward = partial(run, layer.forward)


@torch.no_grad()
def save_trained(model: Any, folder: Path | None) -> None:
    """Save the model, or under LoRA its adapter alone."""
    is_adapted = isinstance(model, peft.PeftModel)
    weights = {
        name: value for name, value in model.state_dict(keep_vars=True).items() if "lora_" in name or not is_adapted
    }
    gathered = _gather(weights, keep=folder is not None)
    if folder:
        model.save_pretrained(folder, state_dict=gathered)


@torch.no_grad()
def save_merged(
    model: Any, tokenizer: Any, folder: Path | None, dtype: torch.dtype = torch.float32, with_adapter: bool = True
) -> None:
    """Save a whole model, with any adapter added in. A narrower type than float32 would round a small update away."""
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    kept = base._keep_in_fp32_modules_strict or ()  # noqa: SLF001

    def cast(name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(dtype) if weight.is_floating_point() and not any(part in name for part in kept) else weight

    weights = _gather(_base_weights(base), folder is not None, cast)
    for name, layer in _adapted_layers(base).items() if with_adapter else ():
        weights |= _gather(_base_weights(_merged_copy(layer), f"{name}."), folder is not None, cast)
    if folder:
        base.save_pretrained(folder, state_dict=weights)
        save_tokenizer(tokenizer, base, folder)
        # That wrote the config of the live model, whose type and ties may differ from those of the saved weights.
        config = copy.deepcopy(base.config)
        for part in config, config.get_text_config():
            part.dtype = dtype
            if with_adapter and _adapted_tied_layers(base):
                part.tie_word_embeddings = False
        config.save_pretrained(folder)


def save_tokenizer(tokenizer: Any, model: Any, folder: Path) -> None:
    """Save the tokenizer, and for a model that can see, the settings of the processor that it was loaded beside."""
    tokenizer.save_pretrained(folder)
    if hasattr(model.config, "vision_config"):
        for name, settings in _processor_files(tokenizer.name_or_path).items():
            (folder / name).write_text(json.dumps(settings, indent=2))


@cache  # so that no later save depends on the Hub
def _processor_files(source: str) -> dict[str, dict[str, Any]]:
    """Read a processor's files. Loading the processor would need Pillow, even for a run that shows no image."""
    return {name: settings for name in _PROCESSOR_FILES if (settings := load_config(source, name))}


def _adapted_layers(model: Any) -> dict[str, Any]:
    """Return the layers that peft has wrapped. Where it has wrapped one twice, this gives the outer wrapper."""
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, LoraLayer) and not name.endswith(".base_layer")}


def _adapted_tied_layers(model: Any) -> list[str]:
    """Return the names of the embedding and the head, if they share one weight and have an adapter."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding.weight is not head.weight:
        return []
    return [name for name, layer in _adapted_layers(model).items() if layer in (embedding, head)]


def _merged_copy(layer: Any) -> Any:
    """Have peft merge a float32 copy of one layer. Merging in place and back would leave rounding in the live one."""
    copies = {id(weight): Parameter(whole(weight).to(torch.float32, copy=True)) for weight in layer.parameters()}
    merged = copy.deepcopy(layer, copies)
    for part in merged.modules():
        if isinstance(part, LoraLayer):
            part.merge()
    return merged


def _base_weights(module: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """Return the weights that are not an adapter's, under the names that they have in a model without one."""
    weights = module.state_dict(prefix=prefix, keep_vars=True)
    return {name.replace(".base_layer", ""): weight for name, weight in weights.items() if "lora_" not in name}


def _gather(
    weights: dict[str, torch.Tensor],
    keep: bool,
    cast: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, weight: weight,
) -> dict[str, torch.Tensor]:
    """Bring weights to the CPU one at a time, so that no device holds a second model. Tied weights stay one tensor.

    A process that does not `keep` them only lends its shards, and gets nothing.
    """
    done: dict[int, torch.Tensor] = {}
    for name, weight in {id(weight): (name, weight) for name, weight in weights.items()}.values():
        gathered = whole(weight.detach())
        if keep:
            done[id(weight)] = cast(name, gathered).cpu()
    return {name: done[id(weight)] for name, weight in weights.items()} if keep else {}
