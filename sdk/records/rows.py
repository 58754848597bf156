"""The training rows of episodes, one for each segment. `layouts.py` makes tensors of them."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.branches import branch_to
from tokengym.sdk.records.credit import Advantage, Credit, by_episode, by_turn, checked_advantages, checked_by_token
from tokengym.sdk.records.kept import KeptRanges, Pairs
from tokengym.sdk.records.logprob_modes import check_mode, temperature_of
from tokengym.sdk.records.routing import along
from tokengym.sdk.records.trajectory import Trajectory, Turn, held_segments
from tokengym.sdk.types import NOT_FINITE, PromptImage, Vision

Arrays = dict[str, NDArray[Any]]

PADDING = {"temperature": 1, "weight_step": -1, "routed_experts": -1}
"""What a column holds where it has nothing to say. The others hold 0."""

_TYPES = {
    "input_ids": np.int64,
    "loss_mask": np.int64,
    "logprobs": np.float32,
    "advantages": np.float32,
    "temperature": np.float32,
    "weight_step": np.int64,
    "routed_experts": np.int16,
    "kept_slices": np.int32,
    "teacher_logprobs": np.float32,
    "teacher_top_ids": np.int64,
    "teacher_top_logprobs": np.float32,
}
_Scored = list[tuple[int, Trajectory]]
"""The episodes that are trained, each with its index in the batch."""


class Row(NamedTuple):
    episode: int
    weight: float
    columns: Arrays
    """Each has an entry for each token."""
    kept_ranges: Pairs = np.zeros((0, 2), np.int32)
    images: Sequence[PromptImage] = ()

    @property
    def length(self) -> int:
        return len(self.columns["input_ids"])


class Rows(list[Row]):
    """The rows of some episodes. `Batch.to_torch` describes the options."""

    def __init__(
        self,
        episodes: Sequence[Trajectory],
        *,
        normalize: bool = False,
        credit: Credit = "episode",
        advantages: Any = None,
        weight_steps: bool = False,
        routed_experts: bool = False,
        off_policy: bool = False,
        logprob_mode: Literal["raw", "processed"] | None = None,
    ) -> None:
        scored = _trainable(episodes)
        for index, episode in scored:
            _check_tokens(index, episode, off_policy)
        check_mode((episode for _, episode in scored), logprob_mode)
        self.vision = _vision(scored)
        experts = {index: experts_of(episode, index) for index, episode in scored if routed_experts}
        self._shapes = _entry_shapes(scored, weight_steps, experts if routed_experts else None)
        for index, episode in scored:
            rows = self._rows(index, episode)
            for row, routed in zip(rows, experts.get(index, ()), strict=False):
                row.columns["routed_experts"] = routed
            self += rows
        self._fill_advantages(episodes, normalize, credit, advantages)

    def blank(self, length: int) -> Arrays:
        """Return the columns of a row that is all padding."""
        return {
            name: np.full((length, *shape), PADDING.get(name, 0), _TYPES[name]) for name, shape in self._shapes.items()
        }

    def _rows(self, index: int, episode: Trajectory) -> list[Row]:
        segments = []
        for segment in held_segments(episode):
            ids, logprobs = segment.token_ids, np.array(segment.logprobs, np.float64)
            if not logprobs.min(initial=0) > NOT_FINITE:
                raise UsageError(
                    f"Episode {index} has a logprob that is not finite, so its gradient would not be either."
                )
            segments.append(columns := self.blank(len(ids)))
            columns["input_ids"][:], columns["loss_mask"][:], columns["logprobs"][:] = ids, segment.loss_mask, logprobs
        kept = [KeptRanges() for _ in segments]
        for turn in (turn for turn in episode.turns if turn.spans):
            values: dict[str, Any] = {"temperature": temperature_of(episode, turn)}
            if turn.kept:
                values["kept_slices"] = kept[turn.spans[0].segment].add(turn.kept)
            if turn.teacher:
                values["teacher_logprobs"] = turn.teacher.logprobs
            if turn.teacher and turn.teacher.top_ids:
                values |= {"teacher_top_ids": turn.teacher.top_ids, "teacher_top_logprobs": turn.teacher.top_logprobs}
            for name, value in values.items():
                _fill_turn(index, turn, segments, name, value)
            for span in turn.spans if "weight_step" in self._shapes else ():
                if span.weight_step is not None:
                    segments[span.segment]["weight_step"][span.start : span.end] = span.weight_step
        images = episode.images or [[]] * len(segments)
        if len(images) != len(segments):
            raise UsageError(f"Episode {index} lists images for {len(images)} segments, and has {len(segments)}.")
        for columns, shown in zip(segments, images, strict=True) if self.vision else ():
            _check_images(index, columns["input_ids"], shown, self.vision)
        return [
            Row(index, 1 / len(segments), columns, sets.ranges(), shown)
            for columns, sets, shown in zip(segments, kept, images, strict=True)
        ]

    def _fill_advantages(self, episodes: Sequence[Trajectory], normalize: bool, credit: Credit, own: Any) -> None:
        if credit not in ("episode", "turn"):
            raise unknown_name("credit", credit, ("episode", "turn"))
        if own is not None and (normalize or credit == "turn"):
            raise UsageError(
                "Your own `advantages` are used as they are, so they go with neither `normalize` nor `credit`."
            )
        if tuple(getattr(own, "shape", ())) == (len(self), max((row.length for row in self), default=0)):
            for row, values in zip(self, own, strict=True):
                trained = row.columns["loss_mask"] != 0
                row.columns["advantages"][trained] = checked_by_token(row.episode, values, trained)
            return
        given: Sequence[Advantage]
        if own is None:
            given = by_turn(episodes, normalize) if credit == "turn" else by_episode(episodes, normalize)
        else:
            given = checked_advantages(episodes, own)
        segments: dict[int, list[Arrays]] = {}
        for row in self:
            segments.setdefault(row.episode, []).append(row.columns)
        for index, columns in segments.items():
            _fill_episode_advantages(index, episodes[index], columns, given[index])


def experts_of(episode: Trajectory, index: int) -> list[NDArray[np.int16]]:
    """The routed experts of each segment, from the line of turns that ends it."""
    last = {span.segment: number for number, turn in enumerate(episode.turns) for span in turn.spans}
    found = []
    for number, segment in enumerate(held_segments(episode)):
        line = [episode.turns[turn].routed_experts for turn in branch_to(episode, last.get(number))]
        if not episode.on_policy or (rows := along(line, len(segment.token_ids))) is None:
            raise UsageError(
                f"Episode {index} holds no routed experts. Play with a policy that has routed_experts=True."
            )
        found.append(rows)
    return found


def _entry_shapes(
    scored: _Scored, weight_steps: bool, experts: dict[int, list[NDArray[np.int16]]] | None
) -> dict[str, tuple[int, ...]]:
    """Return the columns that these episodes need, each with the shape of one token's entry."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("input_ids", "loss_mask", "logprobs", "advantages", "temperature"), ()
    )
    if weight_steps:
        shapes["weight_step"] = ()
    if experts is not None:
        if len(found := {each.shape[1:] for segments in experts.values() for each in segments}) > 1:
            raise UsageError(f"These routed experts are of several models, with (layers, k) of {sorted(found)}.")
        shapes["routed_experts"] = next(iter(found), (0, 0))
    if any(turn.kept for _, episode in scored for turn in episode.turns):
        shapes["kept_slices"] = (2,)
    if (top_k := _teacher_top_k(scored)) is not None:
        shapes["teacher_logprobs"] = ()
    if top_k:
        shapes |= {"teacher_top_ids": (top_k,), "teacher_top_logprobs": (top_k,)}
    return shapes


def _teacher_top_k(scored: _Scored) -> int | None:
    """Return how many likeliest tokens a teacher gave for each position, or None if no teacher scored the episodes."""
    first_with: dict[int | None, tuple[int, Trajectory]] = {}
    for index, episode in scored:
        for turn in episode.turns:
            if turn.spans:
                top_k = len(next(iter(turn.teacher.top_ids), ())) if turn.teacher else None
                first_with.setdefault(top_k, (index, episode))
        if not episode.on_policy:
            first_with.setdefault(None, (index, episode))
    if None in first_with and (len(first_with) > 1 or "teacher_error" in first_with[None][1].notes):
        index, episode = first_with[None]
        raise UsageError(
            f"Episode {index} lacks its teacher's scores. Score the whole batch with "
            f"teacher.score(batch). {episode.notes.get('teacher_error', '')}".strip()
        )
    if len(first_with) > 1:
        raise UsageError(
            f"These episodes were scored with a top_k of {' and '.join(map(str, first_with))}. Score them all alike "
            "with teacher.score(batch, top_k=...)."
        )
    return next(iter(first_with), None)


def _vision(scored: _Scored) -> Vision | None:
    visions = [(index, episode.vision) for index, episode in scored if any(episode.images)]
    for index, vision in visions:
        if vision is None:
            raise UsageError(f"Episode {index} has images, and no `vision` to say how they were read.")
        if vision != visions[0][1]:
            raise UsageError(
                f"The images of episodes {visions[0][0]} and {index} were read by different processors, or with "
                "different `processor_options`. Make tensors of each kind apart."
            )
    return visions[0][1] if visions else None


def _check_images(index: int, ids: NDArray[np.int64], images: Sequence[PromptImage], vision: Vision | None) -> None:
    """A model fills the pixel tokens in order, so one too many would shift every later image in the batch."""
    assert vision
    is_pixel = ids == vision.pixel_id
    counts = [is_pixel[image.start : image.end].sum() for image in images]
    if not all(counts) or sum(counts) != is_pixel.sum():
        raise UsageError(f"Episode {index} has image tokens (ID {vision.pixel_id}) that are not where its images are.")


def _fill_turn(index: int, turn: Turn, segments: list[Arrays], name: str, value: Any) -> None:
    """Write one number, or a list with an entry for each sampled token, into a column at the turn's tokens."""
    count = sum(span.end - span.start for span in turn.spans)
    is_list = isinstance(value, Sequence | np.ndarray)
    if is_list and len(value) != count:
        raise UsageError(f"Episode {index} has {len(value)} {name} for a turn of {count} trained tokens.")
    used = 0
    for span in turn.spans:
        length = span.end - span.start
        segments[span.segment][name][span.start : span.end] = value[used : used + length] if is_list else value
        used += length


def _fill_episode_advantages(index: int, episode: Trajectory, segments: list[Arrays], advantage: Advantage) -> None:
    if not isinstance(advantage, Sequence):
        for columns in segments:
            columns["advantages"][columns["loss_mask"] != 0] = advantage
        return
    in_spans = sum(span.end - span.start for turn in episode.turns for span in turn.spans)
    if in_spans != sum(columns["loss_mask"].sum() for columns in segments):
        raise UsageError(f"Episode {index} does not say which turn each token is of, so it takes no credit by turn.")
    for turn, value in zip(episode.turns, advantage, strict=True):
        _fill_turn(index, turn, segments, "advantages", value)


def _trainable(episodes: Sequence[Trajectory]) -> _Scored:
    """Beside the main policy's records, those of a seat that another policy played are left out."""
    scored = [(index, episode) for index, episode in enumerate(episodes) if episode.reward is not None]
    if episodes and not scored:
        warnings.warn(f"There is nothing to train on: every episode failed. {episodes[0].error}", stacklevel=4)
    if all(episode.seat in episode.run.seats for episode in episodes):
        return scored
    return [(index, episode) for index, episode in scored if episode.seat not in episode.run.seats]


def _check_tokens(index: int, episode: Trajectory, off_policy: bool) -> None:
    if episode.on_policy:
        return
    if not held_segments(episode):
        raise UsageError(
            f"Episode {index} holds no tokens: a hosted model or a solver played it. "
            "Train on episodes from a token engine, or make off-policy data with sdk.flatten()."
        )
    if not off_policy:
        raise UsageError(f"Episode {index} is flattened, so it has no logprobs. Pass off_policy=True to take it.")
