"""Checks records against a model: one plain forward pass over each segment must give every recorded logprob.

The pass is a trainer's, with each token's temperature, kept set and images. It uses no cache and no batch, so it checks
the local engine as much as any other. A source with no token to check is an error, never a pass.
"""

import math
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from tokengym.errors import UsageError, require_extra
from tokengym.sdk.engines.local.engine import check_model
from tokengym.sdk.records.batch import load
from tokengym.sdk.records.layouts import tensors
from tokengym.sdk.records.logprob_modes import mode_of, sampling_of
from tokengym.sdk.records.rows import Rows
from tokengym.sdk.records.trajectory import RunSettings, Segment, Trajectory, Turn, held_segments
from tokengym.sdk.types import LogprobMode, Sampling

if TYPE_CHECKING:
    import torch

    from tokengym.sdk.engines.local.model import CausalLM


class Mismatch(Struct, frozen=True, kw_only=True):
    """A token whose recorded logprob is not the model's.

    It is `source[episode].segments[segment].token_ids[position]`.
    """

    episode: int
    group: int
    sample: int
    segment: int
    position: int
    turn: int | None
    token_id: int
    text: str | None
    """The token as text, where the record's tokenizer is at hand."""
    recorded: float
    recomputed: float

    def __str__(self) -> str:
        turn = "" if self.turn is None else f", turn {self.turn}"
        text = "" if self.text is None else f" {self.text!r}"
        return (
            f"episode {self.episode} (group {self.group}, sample {self.sample}){turn}, segment {self.segment}, "
            f"position {self.position}: token {self.token_id}{text} was recorded at {self.recorded:.6f}, "
            f"and the model gives {self.recomputed:.6f}"
        )


class Verification(Struct, kw_only=True):
    """What `verify` found. It is true if every sampled token agrees, and it prints as a summary."""

    tolerance: float
    """The largest gap between two logprobs that counts as agreement."""
    episodes: int = 0
    """How many episodes were checked."""
    skipped: int = 0
    """How many were not, because they have no exact sampled token, like a solver's or a hosted model's."""
    tokens: int = 0
    """How many sampled tokens were checked."""
    mismatches: int = 0
    """How many of them disagree by more than `tolerance`."""
    max_gap: float = 0.0
    """The largest gap between a recorded logprob and the model's."""
    mean_gap: float = 0.0
    """The mean of those gaps."""
    mismatch: Mismatch | None = None
    """The first token that disagrees, with its place, its `recorded` logprob and its `recomputed` one."""

    @property
    def ok(self) -> bool:
        """Whether every sampled token agrees."""
        return self.mismatch is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = f"All {self.tokens:,} sampled tokens agree"
        if self.mismatch:
            verdict = f"{self.mismatches:,} of {self.tokens:,} sampled tokens do not agree"
        lines = [
            f"{verdict} within {self.tolerance:g}. "
            f"Episodes: {self.episodes:,}. Largest gap: {self.max_gap:.2g}. Mean gap: {self.mean_gap:.2g}."
        ]
        if self.mismatch:
            lines.append(f"The first is in {self.mismatch}.")
        if self.skipped:
            lines.append(f"Episodes not checked, because they hold no exact sampled token: {self.skipped:,}.")
        return "\n".join(lines)


def verify(
    source: str | os.PathLike[str] | Trajectory | Iterable[Trajectory],
    model: "str | os.PathLike[str] | torch.nn.Module | None" = None,
    *,
    tolerance: float = 1e-3,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
) -> Verification:
    """Recompute the logprobs of recorded episodes with a model, and compare them with the recorded ones.

    Args:
        source: A trajectory file, a batch or one record.
        model: A name, a folder or a loaded model. By default, it is the model that each record names.
        tolerance: The largest gap between two logprobs that counts as agreement.
        device: Where to load the model. By default that is CUDA, if there is one.
        dtype: The precision to load it in. By default that is float32 on a CPU, and otherwise the checkpoint's.
    """
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"tolerance must be 0 or more, not {tolerance}.")
    require_extra("local", "torch")
    if model is not None:
        check_model(model, device, dtype)
    result = Verification(tolerance=tolerance)
    scorer, loaded = None, None
    for index, episode in enumerate(_episodes(source)):
        if not (episode.on_policy and any(any(segment.loss_mask) for segment in held_segments(episode))):
            result.skipped += 1
            continue
        if (wanted := episode.run.model if model is None else model) is None:
            raise UsageError(f"Episode {index} does not say which model played it. Name one with `model` (--model).")
        if scorer is None or wanted != loaded:
            scorer = None  # Frees the last model before the next one loads.
            scorer, loaded = _open(wanted, device, dtype), wanted
        result.episodes += 1
        for number, recomputed in enumerate(_recompute(scorer, episode, index)):
            recorded = held_segments(episode)[number].logprobs
            for position, logprob in recomputed.items():
                gap = _gap(logprob, recorded[position])
                result.tokens += 1
                result.mean_gap += gap
                result.max_gap = max(result.max_gap, gap)
                if gap > tolerance:
                    result.mismatches += 1
                    result.mismatch = result.mismatch or _mismatch(index, episode, number, position, logprob, scorer)
    if not result.tokens:
        raise UsageError(
            f"There is nothing to verify: none of the {result.skipped} episodes holds exact sampled tokens. "
            "Records of a solver or a hosted model, and flattened ones, have no logprobs."
        )
    result.mean_gap /= result.tokens
    return result


def _episodes(source: Any) -> Iterator[Trajectory]:
    if isinstance(source, str | os.PathLike):
        source = load(source, stream=True)
    for episode in source if isinstance(source, Iterable) and not isinstance(source, dict) else [source]:
        if not isinstance(episode, Trajectory):
            raise UsageError(f"verify takes a trajectory file, a batch or a Trajectory, not {type(episode).__name__}.")
        yield episode


def _open(model: Any, device: Any, dtype: Any) -> "CausalLM":
    from tokengym.sdk.engines.local import model as local_model

    module = local_model.load(model, device, dtype) if isinstance(model, str | os.PathLike) else model
    return local_model.CausalLM(module)


def _recompute(model: "CausalLM", episode: Trajectory, index: int) -> Iterator[dict[int, float]]:
    """Yield, for each segment, the model's logprob at each sampled position.

    Where the record does not say whether its logprobs are raw or processed, take the kind that fits better.
    """
    is_unknown = any(mode_of(episode, turn) == "unknown" for turn in episode.turns)
    modes: list[LogprobMode | None] = ["raw", "processed"] if is_unknown else [episode.run.logprob_mode]
    place = f"Episode {index}"
    try:
        for number, segment in enumerate(held_segments(episode)):
            place = f"Episode {index}, segment {number}"
            recorded = _check_segment(model, segment)
            candidates = [_forward(model, _segment_alone(episode, number, mode)) for mode in modes if recorded]
            yield min(candidates, key=lambda found: sum(_gap(found[at], recorded[at]) for at in found), default={})
    except UsageError as error:
        raise UsageError(f"{place}: {str(error).replace('Episode 0', 'it')}") from None


def _check_segment(model: "CausalLM", segment: Any) -> dict[int, float]:
    """Refuse a segment that cannot be this model's. Return the recorded logprob of each sampled position."""
    ids, mask, logprobs = segment.token_ids, segment.loss_mask, segment.logprobs
    if not len(ids) == len(mask) == len(logprobs):
        raise UsageError("token_ids, loss_mask and logprobs differ in length.")
    recorded = {position: logprobs[position] for position, trained in enumerate(mask) if trained}
    if recorded and (outside := [token for token in ids if not 0 <= token < model.vocab_size]):
        raise UsageError(f"token {outside[0]} is outside this model's vocabulary of {model.vocab_size}.")
    if model.max_context and max(recorded, default=0) > model.max_context:
        raise UsageError(f"its {len(ids)} tokens exceed this model's context of {model.max_context}.")
    return recorded


def _segment_alone(episode: Trajectory, number: int, mode: LogprobMode | None) -> Trajectory:
    """Return a record with only one of an episode's segments, whose logprobs are declared to be of the kind `mode`."""
    segment = held_segments(episode)[number]
    turns = [
        Turn(
            [replace(span, segment=0) for span in turn.spans],
            kept=turn.kept,
            sampling=sampling_of(episode, turn) if turn.kept or mode == "processed" else Sampling(),
        )
        for turn in episode.turns
        if turn.spans and turn.spans[0].segment == number
    ]
    return replace(
        episode,
        reward=0.0,
        run=RunSettings(logprob_mode="processed"),
        turns=turns,
        segments=[Segment(segment.token_ids, segment.loss_mask, [0.0] * len(segment.logprobs))],
        images=episode.images[number : number + 1],
    )


def _forward(model: "CausalLM", alone: Trajectory) -> dict[int, float]:
    """Run the model over a record of one segment, and return its logprob at each trained position."""
    from tokengym.sdk.engines.local.sampling import warp
    from tokengym.sdk.records.forward import predict

    # Where an engine did not say which tokens top-p and top-k kept, the model's own logits decide that.
    without_sets = [
        (turn, own) for turn in alone.turns if (own := sampling_of(alone, turn)).truncates and not turn.kept
    ]

    def truncated(logits: "torch.Tensor", positions: "torch.Tensor") -> "torch.Tensor":
        for turn, sampling in without_sets:
            rows = (turn.spans[0].start <= positions) & (positions < turn.spans[-1].end)
            logits[rows] = logits[rows].masked_fill(warp(logits[rows], sampling).isinf(), -math.inf)
        return logits

    data = tensors(Rows([alone], logprob_mode="processed"), [0], "padded")
    positions = data["loss_mask"][0].nonzero()[:, 0]
    data["attention_mask"][0, positions[-1] :] = 0  # the model need not read these, and may have no room for them
    data.pop("position_ids", None)  # so that the model works out its own, and checks the engine's
    with model.evaluating():
        found = predict(model.module, data, warp=truncated)["logprobs"].cpu()
    return dict(zip(positions.tolist(), found[0, positions].tolist(), strict=True))


def _gap(one: float, other: float) -> float:
    return math.inf if math.isnan(one - other) else abs(one - other)


def _mismatch(index: int, episode: Trajectory, number: int, position: int, found: float, model: "CausalLM") -> Mismatch:
    segment = held_segments(episode)[number]
    turns = (
        turn_index
        for turn_index, turn in enumerate(episode.turns)
        if any(span.segment == number and span.start <= position < span.end for span in turn.spans)
    )
    return Mismatch(
        episode=index,
        group=episode.group,
        sample=episode.sample,
        segment=number,
        position=position,
        turn=next(turns, None),
        token_id=segment.token_ids[position],
        text=_token_text(segment.token_ids[position], episode.run.tokenizer or model.name),
        recorded=segment.logprobs[position],
        recomputed=found,
    )


def _token_text(token_id: int, source: str) -> str | None:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False)
        return str(tokenizer.decode([token_id])) or None
    except Exception:  # The text is a courtesy; the ID names the token.
        return None
