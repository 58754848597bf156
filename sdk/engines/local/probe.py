"""Picks the fastest way to run a model that, on a short trial, agrees with the model's own plain forward pass."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from tokengym.errors import EngineError
from tokengym.sdk.engines.local.images import BadImage, ImageSpan, cannot_show, pixel_tensors
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.packed import PackedRunner
from tokengym.sdk.engines.local.runner import PlainRunner, Runner, Sequence

log = logging.getLogger(__name__)

_MAX_CAPACITY = 1 << 20
_CPU_CACHE_BYTES = 4 << 30
_TRIAL_CAPACITY = 64


@dataclass
class RunnerChoice:
    """The way of running a model that passed the trial."""

    new_runner: Callable[[CausalLM], Runner]
    """Makes such a runner, with an empty cache."""
    _reads_images: bool | None = field(default=None, init=False)

    def check_images(self, model: CausalLM, span: ImageSpan) -> None:
        """Refuse images unless the runner reads them as the model's own forward pass does. The first one is tried."""
        if self._reads_images is None:
            self._reads_images = _agrees_on_image(model, self.new_runner(model), span)
        if not self._reads_images:
            raise cannot_show(model, "reading one in parts does not give the logits of its own forward pass")


def choose_runner(model: CausalLM, cache_tokens: int | None, max_batch: int) -> RunnerChoice:
    packed = PackedRunner(model, _TRIAL_CAPACITY)
    if _attends_only(model) and _agrees(model, packed):
        capacity = cache_tokens or _capacity(model, packed.pool.bytes_per_slot)
        return RunnerChoice(lambda model: PackedRunner(model, capacity))
    use_cache = not model.has_virtual_tokens and _agrees(model, PlainRunner(model, _TRIAL_CAPACITY, 2, True))
    log.warning(
        "%s cannot share a KV cache, so the local engine runs its episodes one by one%s. That is exact, but slower.",
        type(model.core).__name__,
        "" if use_cache else ", over the whole history for each token",
    )
    # As if every layer had full attention, which is the most that a layer keeps.
    width = getattr(model.config, "hidden_size", 4096) * getattr(model.config, "num_hidden_layers", 32)
    capacity = cache_tokens or max(_capacity(model, 2 * width * model.core.dtype.itemsize), model.max_context or 0)
    return RunnerChoice(lambda model: PlainRunner(model, capacity, max_batch, use_cache))


def _attends_only(model: CausalLM) -> bool:
    """Tell whether tokens interact only through transformers' attention interface, masked by their positions."""
    layer_types = set(getattr(model.config, "layer_types", None) or ())
    return (
        model.core.is_backend_compatible()
        and "position_ids" in model.accepts
        and not model.has_virtual_tokens
        and layer_types <= {"full_attention", "sliding_attention"}
    )


def _capacity(model: CausalLM, bytes_per_token: int) -> int:
    on_cuda = model.device.type == "cuda"
    budget = torch.cuda.mem_get_info(model.device)[0] // 2 if on_cuda else _CPU_CACHE_BYTES
    return min(_MAX_CAPACITY, budget // max(bytes_per_token, 1))


def _agrees(model: CausalLM, runner: Runner) -> bool:
    """Tell whether a runner gives the model's own logits, over a prompt, a sampled token and a further turn."""
    ids = _text(model, 16)
    trials = [ids[:9], ids[:2] + ids[9:]]
    ends = [5, 6, 9]
    try:
        with model.evaluating():
            expected = torch.stack([model.logits(trial, [end - 1 for end in ends]) for trial in trials], 1)
    except Exception as error:
        raise EngineError(f"The model's forward pass failed: {type(error).__name__}: {error}") from error
    batch = [Sequence([]) for _ in trials]
    found = []
    try:
        with model.evaluating():
            for end in ends:
                for sequence, trial in zip(batch, trials, strict=True):
                    sequence.tokens = trial[:end]
                found.append(runner.step(batch)[1])
    except Exception:
        log.debug("%s cannot run this model.", type(runner).__name__, exc_info=True)
        return False
    return _are_close(model, torch.stack(found), expected)


def _agrees_on_image(model: CausalLM, runner: Runner, span: ImageSpan) -> bool:
    """Tell whether a runner gives the model's own logits when it reads an image in two halves, and then two tokens."""
    text = _text(model, 3)
    tokens, end = text[:1] + span.tokens + text[1:], 1 + len(span.tokens)
    sequence = Sequence(tokens[: 1 + len(span.tokens) // 2], images=[replace(span, start=1)])
    found = []
    try:
        with model.evaluating():
            for length in len(sequence.tokens), end, end + 1, end + 2:
                sequence.tokens = tokens[:length]
                while not len(logits := runner.step([sequence])[1]):
                    pass  # A long image takes several steps.
                found.append(logits)
    except BadImage:
        raise
    except Exception as error:
        raise cannot_show(model, f"reading one in parts raised {type(error).__name__}: {error}") from error
    inputs = pixel_tensors(model, span)
    if "mm_token_type_ids" in model.accepts:
        inputs["mm_token_type_ids"] = (model.tensor([tokens]) == span.vision.pixel_id).int()
    with model.evaluating():
        deltas = getattr(model.core.base_model, "rope_deltas", None)
        expected = model.logits(tokens, [end - 1, end, end + 1], **inputs)
        if model.rope_index:  # Such a model remembers this prompt's positions, for the next pass that has a cache.
            model.core.base_model.rope_deltas = deltas
    return _are_close(model, torch.cat(found[1:])[None], expected[None])


def _text(model: CausalLM, length: int) -> list[int]:
    """Return some random tokens, none of which is a placeholder."""
    ids = random.Random(0).choices(range(model.vocab_size), k=4 * length)
    return [token for token in ids if token not in model.placeholder_ids][:length]


def _are_close(model: CausalLM, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare logits of shape [steps, contexts, vocabulary], which must hold at least two contexts."""
    ours, own = found.float().log_softmax(-1), expected.float().log_softmax(-1)
    # Rounding moves a logprob far less than another context does.
    allowed = 5e-4 if model.computes_in_float32 else 0.1 * _mean_gap(own[:, 0], own[:, 1])
    return _mean_gap(ours, own) <= allowed


def _mean_gap(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).nan_to_num(0, 100, -100).abs().mean())
