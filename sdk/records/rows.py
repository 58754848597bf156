"""The training rows of episodes, one for each segment. Padded and packed tensors are two layouts of the same rows."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.credit import Advantage, Credit, by_episode, by_turn, checked_advantages
from tokengym.sdk.records.lines import line_to
from tokengym.sdk.records.logprob_modes import check_mode, temperatures
from tokengym.sdk.records.routing import along
from tokengym.sdk.records.trajectory import Trajectory, held_segments
from tokengym.sdk.types import NOT_FINITE

Arrays = dict[str, NDArray[Any]]

# Each column's type, and its value on padding.
_COLUMNS = {
    "input_ids": (np.int64, 0),
    "loss_mask": (np.int64, 0),
    "logprobs": (np.float32, 0),
    "advantages": (np.float32, 0),
    "temperature": (np.float32, 1),
    "weight_step": (np.int64, -1),
}


class Row(NamedTuple):
    episode: int
    weight: float
    columns: Arrays

    @property
    def length(self) -> int:
        return len(self.columns["input_ids"])


class Rows(list[Row]):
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
        given = _advantages(episodes, normalize, credit, advantages)
        asked = {"temperature": logprob_mode, "weight_step": weight_steps}
        self._names = [name for name in _COLUMNS if asked.get(name, True)]
        self._expert_shape: tuple[int, ...] | None = None
        experts = {index: experts_of(episode, index) for index, episode in scored if routed_experts}
        if len(shapes := {each.shape[1:] for segments in experts.values() for each in segments}) > 1:
            raise UsageError(f"These routed experts are of several models, with (layers, k) of {sorted(shapes)}.")
        for index, episode in scored:
            segments = list(self._segments(index, episode))
            _fill_advantages(index, episode, segments, given[index])
            for span, temperature in temperatures(episode) if logprob_mode == "processed" else ():
                segments[span.segment]["temperature"][span.start : span.end] = temperature
            for span in (span for turn in episode.turns for span in turn.spans) if weight_steps else ():
                if span.weight_step is not None:
                    segments[span.segment]["weight_step"][span.start : span.end] = span.weight_step
            for columns, rows in zip(segments, experts.get(index, ()), strict=False):
                columns["routed_experts"] = rows
            self += [Row(index, 1 / len(segments), columns) for columns in segments]
        if routed_experts:
            self._expert_shape = next(iter(shapes), (0, 0))

    def padded(self, pad_token_id: int) -> Arrays:
        lengths = np.array([row.length for row in self], np.int64)
        filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
        arrays = self._blank(filled.shape)
        arrays["input_ids"][:] = pad_token_id
        for line, row in enumerate(self):
            for name, values in row.columns.items():
                arrays[name][line, : row.length] = values
        return {"input_ids": arrays["input_ids"], "attention_mask": filled.astype(np.int64)} | arrays | _owners(self)

    def packed(self, numbers: list[int]) -> Arrays:
        """These rows end to end. With none, two tokens that train nothing, so that a rank still has a pass to run."""
        rows = [self[number] for number in numbers] or [Row(-1, 0.0, self._blank((2,)))]
        lengths = [row.length for row in rows]
        arrays = {name: np.concatenate([row.columns[name] for row in rows])[None] for name in rows[0].columns}
        arrays["position_ids"] = np.concatenate([np.arange(length, dtype=np.int64) for length in lengths])[None]
        arrays["seq_idx"] = np.repeat(np.arange(len(rows), dtype=np.int32), lengths)[None]
        return arrays | {"cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32)} | _owners(rows)

    def _segments(self, index: int, episode: Trajectory) -> Iterator[Arrays]:
        for segment in held_segments(episode):
            ids, logprobs = np.array(segment.token_ids, np.int64), np.array(segment.logprobs, np.float64)
            if not logprobs.min(initial=0) > NOT_FINITE:
                raise UsageError(
                    f"Episode {index} has a logprob that is not finite, so its gradient would not be either."
                )
            yield self._blank(ids.shape) | {
                "input_ids": ids,
                "loss_mask": np.array(segment.loss_mask, np.int64),
                "logprobs": logprobs.astype(np.float32),
            }

    def _blank(self, shape: tuple[int, ...]) -> Arrays:
        blank = {name: np.full(shape, _COLUMNS[name][1], _COLUMNS[name][0]) for name in self._names}
        if self._expert_shape:
            blank["routed_experts"] = np.full(shape + self._expert_shape, -1, np.int16)
        return blank


def experts_of(episode: Trajectory, index: int) -> list[NDArray[np.int16]]:
    """The routed experts of each segment, from the line of turns that ends it."""
    last = {span.segment: number for number, turn in enumerate(episode.turns) for span in turn.spans}
    found = []
    for number, segment in enumerate(held_segments(episode)):
        line = [episode.turns[turn].routed_experts for turn in line_to(episode, last.get(number))]
        if not episode.on_policy or (rows := along(line, len(segment.token_ids))) is None:
            raise UsageError(
                f"Episode {index} holds no routed experts. Play with a policy that has routed_experts=True."
            )
        found.append(rows)
    return found


def _owners(rows: list[Row]) -> Arrays:
    return {
        "episode": np.array([row.episode for row in rows], np.int64),
        "weight": np.array([row.weight for row in rows], np.float32),
    }


def _advantages(episodes: Sequence[Trajectory], normalize: bool, credit: Credit, own: Any) -> Sequence[Advantage]:
    if credit not in ("episode", "turn"):
        raise unknown_name("credit", credit, ("episode", "turn"))
    if own is None:
        return by_turn(episodes, normalize) if credit == "turn" else by_episode(episodes, normalize)
    if normalize or credit == "turn":
        raise UsageError(
            "Your own `advantages` are used as they are, so they go with neither `normalize` nor `credit`."
        )
    return checked_advantages(episodes, own)


def _fill_advantages(index: int, episode: Trajectory, segments: list[Arrays], advantage: Advantage) -> None:
    if not isinstance(advantage, Sequence):
        for columns in segments:
            columns["advantages"][columns["loss_mask"] != 0] = advantage
        return
    spans = [(span, value) for turn, value in zip(episode.turns, advantage, strict=True) for span in turn.spans]
    if sum(span.end - span.start for span, _ in spans) != sum(columns["loss_mask"].sum() for columns in segments):
        raise UsageError(f"Episode {index} does not say which turn each token is of, so it takes no credit by turn.")
    for span, value in spans:
        segments[span.segment]["advantages"][span.start : span.end] = value


def _trainable(episodes: Sequence[Trajectory]) -> list[tuple[int, Trajectory]]:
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
