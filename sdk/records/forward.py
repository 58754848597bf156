"""Runs a model on the tensors of `to_torch` or `to_packed`, and gives its logprobs of the trained tokens.

The model is called once, as a trainer would call it, so that wrappers such as DDP and FSDP see an ordinary pass. For
that call its output layer is replaced by a function that makes the logits of one chunk of tokens at a time, and reduces
them at once. The backward pass makes each chunk again. Where the layer is a plain product, and no token needs all its
logits side by side, the faster `tiled_logprobs` does that work.
"""

import contextlib
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.attention import TreeMask, can_share_prefixes, check_sharing, core_of
from tokengym.sdk.records.packing_check import check_packing
from tokengym.sdk.records.tiled_logprobs import tiled_logprobs

Data = Mapping[str, Tensor]
Extra = Literal["entropy", "raw_logprobs", "aux_loss"]
Warp = Callable[[Tensor, Tensor], Tensor]
"""Takes logits, [token, vocabulary], with the column of each one's token, and returns other logits."""

_CHUNK_LOGITS = 1 << 24
"""Even in 16 bits a chunk then takes 32 MB. glibc keeps smaller blocks on its heap, where the freed chunks go unused
and add up to the whole logits."""
_MOST_TOKENS_FOR_WIDTH = 1024
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "seq_idx", "mm_token_type_ids")
_LINEAR, _SATURATED = 2.0**-20, 2.0**60
"""Logits at which a cap does nothing, and at which it does all."""


class _ScaleAndCap(NamedTuple):
    """What a model does to the logits of its output layer: it multiplies them, and may then cap them with a tanh."""

    scale: float
    cap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


_scales_and_caps: weakref.WeakKeyDictionary[torch.nn.Module, _ScaleAndCap | None] = weakref.WeakKeyDictionary()
_keep_rows_apart: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def predict(model: Any, data: Data, *extras: Extra, warp: Warp | None = None) -> dict[str, Tensor]:
    """Return the model's `logprobs`, and any `extras`, each shaped like `data["input_ids"]` and 0 outside the mask.

    `entropy` is that of the distribution that sampled, and has no gradient. `raw_logprobs` are at temperature 1 over
    the whole vocabulary. `aux_loss` is one number: the load-balancing loss of a mixture of experts.
    """
    for unknown in set(extras) - set(get_args(Extra)):
        raise unknown_name("value", unknown, get_args(Extra))
    core = core_of(model)
    _check_data(core, data)
    device = core.get_input_embeddings().weight.device
    adjust = _scale_and_cap_of(model, core, device)
    trained = data["loss_mask"].to(device).nonzero(as_tuple=True)
    inputs, sources = _inputs(model, core, data, trained, device)
    if "aux_loss" in extras:
        inputs["output_router_logits"] = True
        if "attention_mask" in data:  # so that the padding counts for no expert
            inputs["attention_mask"] = data["attention_mask"][:, : inputs["input_ids"].shape[1]].to(device)
    tokens, width = _Tokens(data, trained, extras, warp), inputs["input_ids"].shape[1]

    def predicting(states: Tensor) -> Tensor:
        # Prompt tuning puts tokens of its own in front, so positions count from the end.
        return states[:, -width:].flatten(0, 1).index_select(0, sources.to(states.device))

    # Under autocast, older torch reuses the weights that it cast in a pass without gradients, such as the checks above.
    # They would get no gradient.
    torch.clear_autocast_cache()
    if adjust is None:
        output = model(**inputs, use_cache=False)
        logits = predicting(output.logits)
        values = tokens.in_chunks(logits, lambda chunk: chunk, math.ceil(_CHUNK_LOGITS / logits.shape[1]))
    else:
        output, values = _through_output_layer(model, inputs, tokens, predicting, adjust)
    found = {"aux_loss": output.aux_loss} if "aux_loss" in extras else {}
    for name, part in zip(tokens.names, values.to(device).unbind(1), strict=True):
        whole = part.new_zeros(data["loss_mask"].shape).index_put(trained, part)
        found[name] = whole.detach() if name == "entropy" else whole
    return found


def _through_output_layer(
    model: Any,
    inputs: dict[str, Tensor],
    tokens: "_Tokens",
    predicting: Callable[[Tensor], Tensor],
    adjust: _ScaleAndCap,
) -> tuple[Any, Tensor]:
    """Call the model, and return its output with what `tokens` makes of the logits."""
    core, results = core_of(model), []
    head = core.get_output_embeddings()
    is_product = type(head) is torch.nn.Linear and head.bias is None and "forward" not in vars(head)
    can_tile = is_product and adjust.cap is None and adjust.scale > 0 and not tokens.need_whole_vocabulary

    def reduce(layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        # Only now has FSDP gathered the weight. One of another type is quantized, or split between processes.
        if can_tile and type(head.weight) in (Tensor, torch.nn.Parameter):
            values = tokens.in_tiles(predicting(hidden), head.weight, adjust.scale)
        else:
            # Each chunk makes a gradient as large as the layer's weights, so much smaller chunks would only be slower.
            for_width = min(hidden.shape[-1], _MOST_TOKENS_FOR_WIDTH)
            size = max(math.ceil(_CHUNK_LOGITS / core.get_input_embeddings().num_embeddings), for_width)
            values = tokens.in_chunks(predicting(hidden), lambda chunk: adjust(layer(chunk).float()), size)
        # The model gets one zero for its logits, and we add that to the result. The backward pass thus goes through
        # the model's output before it reaches the chunks, and that is where FSDP gathers the weights again.
        results.append(torch.cat([values, values.new_zeros(1, values.shape[1])]))
        return results[0][None, -1:, :1].clone()

    with _replaced(head, reduce):
        output = model(**inputs, use_cache=False)
    return output, results[0][:-1] + output.logits.sum().to(results[0].device)


class _Tokens:
    """The trained tokens of a batch, with the distribution that sampled each."""

    def __init__(self, data: Data, trained: tuple[Tensor, ...], extras: tuple[Extra, ...], warp: Warp | None) -> None:
        rows, columns = trained
        wanted = "input_ids", "temperature", "kept_slices"
        self._each = {name: data[name].to(rows.device)[trained] for name in wanted if name in data}
        self._each["column"], self._warp = columns, warp
        if "temperature" in data and (self._each["temperature"] == 1).all():
            del self._each["temperature"]
        if "kept_slices" in data:
            ranges, slices = data["kept_ranges"].to(rows.device), self._each["kept_slices"]
            if (slices > ranges.shape[1]).any():
                raise UsageError('data["kept_ranges"] has been cut short. It has no token dimension to slice.')
            self._ranges, self._each["kept_slices"] = ranges.flatten(0, 1), slices + rows[:, None] * ranges.shape[1]
        self.names = ["logprobs", *(name for name in dict.fromkeys(extras) if name != "aux_loss")]
        self.need_whole_vocabulary = bool(warp) or "kept_slices" in data or len(self.names) > 1

    def in_tiles(self, states: Tensor, weight: Tensor, scale: float) -> Tensor:
        """Return the logprobs as [token, 1], where the logits are `scale * states @ weight.T`."""
        ids, temperature = self._each["input_ids"].to(states.device), self._each.get("temperature")
        if temperature is not None:
            temperature = temperature.to(states.device).clamp(min=1e-30) / scale
        elif scale != 1:
            temperature = torch.full(ids.shape, 1 / scale, device=states.device)
        return tiled_logprobs(states, weight, ids, temperature)[:, None]

    def in_chunks(self, states: Tensor, logits_of: Callable[[Tensor], Tensor], size: int) -> Tensor:
        """Return the values of `names` side by side, for each token. `states` has what each one's logits come from."""

        def one_chunk(chunk: Tensor, start: int) -> Tensor:
            logits = logits_of(chunk).float()
            each = {name: values[start : start + size].to(logits.device) for name, values in self._each.items()}
            return self._reduced(logits, each)

        if len(states) <= size:
            return one_chunk(states, 0)
        chunks = enumerate(torch.split(states, size))
        return torch.cat([checkpoint(one_chunk, chunk, n * size, use_reentrant=False) for n, chunk in chunks])

    def _reduced(self, logits: Tensor, each: dict[str, Tensor]) -> Tensor:
        targets, found = each["input_ids"][:, None], {}
        if "raw_logprobs" in self.names:
            found["raw_logprobs"], _ = _log_softmax_at(logits, targets)
        if self._warp:
            logits = self._warp(logits, each["column"])
        if "kept_slices" in each:
            logits = logits + self._log_of_kept(each["kept_slices"], logits.shape[1])
        found["logprobs"], weights = _log_softmax_at(logits, targets, each.get("temperature"))
        if "entropy" in self.names:
            total, logs = weights.sum(-1, keepdim=True), weights.clamp(min=torch.finfo(weights.dtype).tiny).log_()
            found["entropy"] = total.log() - logs.mul_(weights).sum(-1, keepdim=True) / total
        return torch.cat([found[name] for name in self.names], dim=1)

    def _log_of_kept(self, slices: Tensor, vocabulary: int) -> Tensor:
        """Return, as [token, vocabulary], 0 for the IDs in each token's kept set, and minus infinity for the others."""
        counts = slices[:, 1] - slices[:, 0]
        owners = torch.repeat_interleave(counts)
        places = torch.arange(len(owners), device=slices.device) + (slices[:, 1] - counts.cumsum(0))[owners]
        starts, stops = self._ranges.to(slices.device)[places].clamp(max=vocabulary).unbind(1)
        steps = torch.zeros(len(slices), vocabulary + 1, dtype=torch.float32, device=slices.device)
        steps[owners, starts], steps[owners, stops], steps[counts == 0, 0] = 1, -1, 1
        return steps.cumsum_(1).log_()[:, :-1]


def _log_softmax_at(logits: Tensor, ids: Tensor, temperature: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the logprobs of some IDs for each token, and weights in proportion to all its probabilities.

    torch's own log_softmax rounds a large vocabulary's tail away on a CPU, and would keep another copy of the logits.
    """
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    if temperature is not None:
        shifted /= temperature[:, None].clamp(min=1e-30)
    chosen = shifted[torch.arange(len(ids), device=ids.device)[:, None], ids]
    weights = shifted.exp_()
    return chosen - weights.sum(-1, keepdim=True).log(), weights.detach()


def _check_data(core: Any, data: Data) -> None:
    needed = ["input_ids", "loss_mask"]
    if not isinstance(data, Mapping):
        raise UsageError(f"`data` must be to_torch()'s dict, or one of to_packed()'s, not a {type(data).__name__}.")
    for together in ("kept_slices", "kept_ranges"), ("same_as", "seq_idx", "position_ids"):
        needed += together if together[0] in data else ()
    needed += ["seq_idx", "position_ids"] if "cu_seqlens" in data or "seq_idx" in data else []
    needed += ["kept_slices"] if "kept_ranges" in data else []
    for name in (name for name in needed if name not in data):
        raise UsageError(f"`data` has no {name!r}. Pass all the tensors that to_torch() or to_packed() gave.")
    ids, is_trained = data["input_ids"], data["loss_mask"] != 0
    if ids.ndim != 2 or not ids.numel():
        raise UsageError(f'data["input_ids"] must be [row, token] with at least one row, not {list(ids.shape)}.')
    if is_trained[:, 0].any() or ("cu_seqlens" in data and is_trained[0, data["cu_seqlens"][:-1]].any()):
        raise UsageError("A row's first token is marked as sampled, but no prompt comes before it.")
    if "pixel_values" in data and "pixel_values" not in inspect.signature(type(core).forward).parameters:
        raise UsageError(f"These episodes have images, and {type(core).__name__} takes none.")
    pixel_id = getattr(core.config, "image_token_id", None)
    if "pixel_values" not in data and pixel_id is not None and (ids[~is_trained] == pixel_id).any():
        raise UsageError("`data` has an image's tokens, and no 'pixel_values' for them.")
    is_sliced = "row_number" in data and data["row_number"].tolist() != list(range(len(ids)))
    if is_sliced or ("image_grid_thw" in data and data["image_grid_thw"].prod(-1).sum() != len(data["pixel_values"])):
        raise UsageError(
            "This model's image tensors have no row dimension, so they cannot be sliced by row. Slice the batch before "
            "to_torch() and give that the whole batch's `advantages=` for those episodes, or use to_packed()."
        )


def _inputs(
    model: Any, core: Any, data: Data, trained: tuple[Tensor, ...], device: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """Return the model's arguments, and the place among their tokens that predicts each trained token."""
    accepted = inspect.signature(type(core).forward).parameters.keys() - {"labels"}
    inputs = {name: data[name].to(device) for name in data if name in accepted or name in _PER_TOKEN}
    pixel_id = getattr(core.config, "image_token_id", None)
    if "pixel_values" in inputs and pixel_id is not None and not (inputs["input_ids"] == pixel_id).any():
        inputs = {name: inputs[name] for name in _PER_TOKEN if name in inputs}  # a slice of rows without images
    rows, columns = trained
    if "seq_idx" not in inputs:
        inputs = _without_padding(inputs)
        return inputs, rows * inputs["input_ids"].shape[1] + columns - 1
    if "same_as" in data:
        check_sharing(model)
    if not can_share_prefixes(model):
        if model not in _keep_rows_apart:
            check_packing(model)
            _keep_rows_apart.add(model)
        return inputs, columns - 1
    row_of = inputs.pop("seq_idx")[0].long()
    every = torch.arange(len(row_of), device=device)
    same_as = data["same_as"][0].to(device) if "same_as" in data else every
    is_distinct = same_as == every
    places = (is_distinct.cumsum(0) - 1)[same_as]
    inputs |= {name: inputs[name][..., is_distinct] for name in _PER_TOKEN if name in inputs}
    if row_of[-1] > 0:
        row_ends = places[row_of.bincount().cumsum(0) - 1] + 1
        ends = torch.zeros_like(inputs["input_ids"][0]).scatter_reduce(0, places, row_ends[row_of], "amax")
        inputs["attention_mask"] = ends[None, None, None].as_subclass(TreeMask)
    return inputs, places[columns - 1]


def _without_padding(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the columns that only hold padding, and the mask, if the padding is all on the right.

    No token attends to what comes after it, and transformers would make a mask of all tokens by all tokens.
    """
    mask = inputs.get("attention_mask")
    if mask is None or (mask[:, 1:] > mask[:, :-1]).any():
        return inputs
    del inputs["attention_mask"]
    width = int(mask.sum(1).max())
    return inputs | {name: inputs[name][..., :width] for name in _PER_TOKEN if name in inputs}


def _scale_and_cap_of(model: Any, core: Any, device: torch.device) -> _ScaleAndCap | None:
    """Find out what a model does after its output layer, by giving it known logits. None if it is something else."""
    if model in _scales_and_caps:
        return _scales_and_caps[model]
    layer, adjust = core.get_output_embeddings(), None
    if layer is None:
        raise UsageError(f"{type(core).__name__} has no output layer. Load it with AutoModelForCausalLM.")
    known = torch.linspace(-50, 50, core.get_input_embeddings().num_embeddings, device=device)
    known[0], known[1] = _LINEAR, _SATURATED
    with torch.no_grad(), _replaced(layer, lambda *_: known[None, None].clone()):
        found = model(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=device), use_cache=False).logits
    if found.shape == (1, 1, len(known)):
        found = found[0, 0].to(known)
        scale, largest = found[0].item() / _LINEAR, found[1].item()
        adjust = _ScaleAndCap(scale, largest if 0 < largest < scale * _SATURATED / 2 else None)
        adjust = adjust if torch.allclose(adjust(known), found, rtol=0.01) else None  # it may round to 16 bits
    _scales_and_caps[model] = adjust
    return adjust


@contextlib.contextmanager
def _replaced(layer: torch.nn.Module, function: Callable[[Callable[..., Tensor], Tensor], Tensor]) -> Iterator[None]:
    """Have a layer call `function` with its own forward method and its input. Other threads get the layer as it is."""
    original, is_own, thread = layer.forward, "forward" in vars(layer), threading.get_ident()

    def forward(hidden: Tensor) -> Tensor:
        return function(original, hidden) if threading.get_ident() == thread else original(hidden)

    layer.forward = torch.compiler.disable(forward)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if is_own:  # accelerate's hooks are set in this way
            layer.forward = original
        else:
            del layer.forward
