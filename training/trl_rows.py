"""Packs each episode into the one row that TRL has for it, and unpacks it for the forward pass and the loss.

A row holds all the episode's trained segments, end to end. The model sees each segment as a sequence of its own, and
the loss sees each seat as one completion, with an advantage from that seat's own baseline.

TRL knows one temperature, and takes neither kept sets nor images from a rollout. So for a batch that needs any of
those, `sdk/records/forward.py` computes the logprobs.

A batch of plain episodes, each one sequence, goes through TRL untouched. In any other batch, each row begins with a
negative token ID. That is the key to the row's layout, and it stays with the row when TRL shuffles. No model accepts
such an ID, so a version of TRL that bypassed these methods would fail, and not train on wrong rows.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from msgspec.structs import replace
from torch.nn.utils.rnn import pad_sequence

from tokengym.environments.core.messages import images_in
from tokengym.errors import UsageError
from tokengym.sdk.records.forward import Extra, predict
from tokengym.sdk.records.layouts import tensors
from tokengym.sdk.records.logprob_modes import sampling_of
from tokengym.sdk.records.rows import Rows
from tokengym.sdk.records.segment import Segment
from tokengym.sdk.records.trajectory import Trajectory, held_segments
from tokengym.training.adapting import trained_segments

_STD_FLOOR = 1e-4
"""What TRL adds to a standard deviation before it divides by it."""
_keys = itertools.count(-1, -1)


class _Piece(NamedTuple):
    """A segment's place in its row, counted from the key."""

    seat: int
    """0 for the main seat."""
    start: int
    first_trained: int
    end: int
    number: int
    """The segment's index in the layout's `rows`."""


class _Layout(NamedTuple):
    pieces: list[_Piece]
    advantages: list[float]
    """The advantage of each seat but the main one. It is padded to the same length on all processes, since TRL gathers
    a value for each completion."""
    rows: Rows | None
    """The training rows of the whole batch, where TRL's own logprobs would be wrong for it."""


class TrainerRows:
    """Makes the rows for one `GRPOTrainer`, and wraps its forward pass and its loss so that they unpack them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._layouts: dict[bool, dict[int, _Layout]] = {True: {}, False: {}}
        """For training, and for an evaluation, which may come between two uses of a training batch."""
        self._plain_logprobs, self._plain_loss = trainer._get_per_token_logps_and_entropies, trainer._compute_loss  # noqa: SLF001
        trainer._get_per_token_logps_and_entropies, trainer._compute_loss = self._logprobs, self._loss  # noqa: SLF001

    def columns(self, episodes: Sequence[Sequence[Trajectory]], group_size: int) -> dict[str, Any]:
        """Return the columns that TRL expects of a rollout.

        Each episode is a list of the records to train, with the main seat's first. All processes call this together.
        """
        advantages = _other_seats_advantages(episodes, group_size, self._trainer)
        segments, rows = (
            _trained_segments(episodes),
            _rows_if_needed([each for records in episodes for each in records]),
        )
        is_plain = rows is None and not advantages[0] and all(len(each) <= 1 for each in segments)
        layouts = self._layouts[self._trainer.model.training] = {}
        columns: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
        for trained, others in zip(segments, advantages, strict=True):
            ids, mask, logprobs, pieces = _joined(trained)
            if not pieces:  # TRL takes no empty row.
                ids, mask, logprobs = [self._trainer.eos_token_ids[0]] * 2, [0, 0], [0.0, 0.0]
            start = pieces[0].first_trained if pieces else 1
            prompt = ids[:start]
            if not is_plain:
                prompt.insert(0, next(_keys))
                layouts[prompt[0]] = _Layout(pieces, others, rows)
            row = prompt, ids[start:], logprobs[start:], mask[start:]
            for column, values in zip(columns.values(), row, strict=True):
                column.append(values)
        return columns

    def _find(self, ids: torch.Tensor) -> list[tuple[int, _Layout]]:
        """Return each row's layout, with the column that follows its key. A plain batch gives an empty list."""
        keys, places = (found.tolist() for found in ids.min(1))
        layouts = self._layouts[self._trainer.model.training]
        return [(place + 1, layouts[key]) for key, place in zip(keys, places, strict=True) if key < 0]

    def _loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        found = self._find(inputs["prompt_ids"])
        if not found or (seats := 1 + len(found[0][1].advantages)) == 1:
            return self._plain_loss(model, inputs)
        apart = {
            name: value.repeat_interleave(seats, 0) if torch.is_tensor(value) and value.dim() else value
            for name, value in inputs.items()
        }
        own, prompt_width = torch.zeros_like(apart["completion_mask"]), inputs["prompt_ids"].shape[1]
        for row, (origin, layout) in enumerate(found):
            for piece in layout.pieces:
                shift = origin - prompt_width
                own[row * seats + piece.seat, max(shift + piece.start, 0) : shift + piece.end] = 1
        apart["completion_mask"] *= own
        others = apart["advantages"].new_tensor([layout.advantages for _, layout in found])
        apart["advantages"].view(-1, seats)[:, 1:] = others
        return self._plain_loss(model, apart)

    def _logprobs(
        self, model: Any, ids: torch.Tensor, mask: torch.Tensor, kept: int, batch_size: int | None = None, **more: Any
    ) -> Any:
        if not (found := self._find(ids)):
            return self._plain_logprobs(model, ids, mask, kept, batch_size=batch_size, **more)
        # One forward pass for each that TRL would make, which keeps sharded processes in step.
        size = batch_size or len(ids)
        chunks = [slice(first, first + size) for first in range(0, len(ids), size)]
        logprobs, entropies, aux_losses = zip(
            *(self._forward(model, ids[rows], mask[rows], kept, found[rows], more) for rows in chunks), strict=True
        )
        return (
            torch.cat(logprobs),
            None if entropies[0] is None else torch.cat(entropies),
            None if aux_losses[0] is None else torch.stack(aux_losses).mean(),
        )

    def _forward(
        self,
        model: Any,
        ids: torch.Tensor,
        mask: torch.Tensor,
        kept: int,
        found: list[tuple[int, _Layout]],
        more: dict[str, Any],
    ) -> tuple[Any, Any, Any]:
        """Run each unmasked segment as a sequence of its own, and return TRL's results for the last `kept` columns."""
        lengths = (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).tolist()
        starts = (mask[:, -kept:].argmax(1) + mask.shape[1] - kept).tolist()
        live = [
            (row, origin, piece)
            for row, (origin, layout) in enumerate(found)
            for piece in layout.pieces
            if starts[row] < origin + piece.end <= lengths[row]
        ]
        if (rows := found[0][1].rows) is not None:
            skipped = 0
            logprobs, entropies, aux_loss = self._our_logprobs(model, rows, [piece.number for *_, piece in live], more)
        else:
            sequences = [ids[row, origin + piece.start : origin + piece.end] for row, origin, piece in live]
            padded = pad_sequence(sequences or [ids.new_zeros(2)], batch_first=True)
            attended = pad_sequence([*map(torch.ones_like, sequences)] or [ids.new_ones(2)], batch_first=True)
            skipped = min((piece.first_trained - piece.start for *_, piece in live), default=1)
            width = padded.shape[1] - skipped
            logprobs, entropies, aux_loss = self._plain_logprobs(model, padded, attended, width, **more)

        scored = torch.zeros_like(logprobs, dtype=torch.bool)
        wanted = torch.zeros_like(ids, dtype=torch.bool)
        for number, (row, origin, piece) in enumerate(live):
            shift = piece.start + skipped
            scored[number, piece.first_trained - shift : piece.end - shift] = True
            wanted[row, origin + piece.first_trained : origin + piece.end] = True

        def in_rows(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(len(ids), kept).masked_scatter(wanted[:, -kept:], values[scored])

        return in_rows(logprobs), None if entropies is None else in_rows(entropies), aux_loss

    def _our_logprobs(self, model: Any, rows: Rows, numbers: list[int], more: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Return the logprobs, entropies and router's loss of some rows, where TRL's options `more` ask for them."""
        nothing = dict.fromkeys(("input_ids", "loss_mask"), torch.zeros(1, 2, dtype=torch.int64))
        extras: list[Extra] = ["entropy", "aux_loss"]
        with self._trainer.accelerator.autocast():
            data = tensors(rows, numbers, "padded") if numbers else nothing
            found = predict(model, data, *(name for name in extras if more.get(f"compute_{name}")))
        return found["logprobs"], found.get("entropy"), found.get("aux_loss")


class _Trained(NamedTuple):
    seat: int
    segment: Segment
    number: int


def _trained_segments(episodes: Sequence[Sequence[Trajectory]]) -> list[list[_Trained]]:
    """Return each episode's segments, numbered as `Rows` numbers them.

    A seat's segments stay together. The main seat's final turn comes last, since TRL looks there for a cut-off.
    """
    found, first = [], 0
    for records in episodes:
        own: list[_Trained] = []
        for seat, record in enumerate(records):
            own[:0] = [_Trained(seat, segment, first + n) for n, segment in trained_segments(record).items()]
            first += 0 if record.reward is None else len(held_segments(record))
        found.append(own)
    return found


def _rows_if_needed(records: list[Trajectory]) -> Rows | None:
    """Return the records' training rows, unless TRL's own logprobs are right for those of every process."""
    refusal, rows, turns = None, None, [(record, turn) for record in records for turn in record.turns if turn.spans]
    is_needed = any(
        turn.kept or turn.sampling or any(record.images) or sampling_of(record, turn).truncates
        for record, turn in turns
    )
    if any(any(r.images) and t.parent is not None and images_in(t.messages) for r in records for t in r.turns):
        refusal = (
            "An episode was shown an image after its first turn, and TRL has no way to take one. Put the images in "
            "the opening messages, or train with `tokengym train` or verl."
        )
    if not any(gather_object([is_needed or bool(refusal)])):
        return None
    try:
        rows = Rows(list(map(_as_trl_reads_it, records)))
    except UsageError as error:
        refusal = refusal or str(error).partition(" If your trainer")[0]
    if refusal := next(filter(None, gather_object([refusal])), None):  # so that all processes stop together
        raise UsageError(refusal)
    return rows


def _as_trl_reads_it(record: Trajectory) -> Trajectory:
    """TRL needs no teacher, and takes its gradient at the sampler's temperature, whatever the engine reported."""
    turns = [replace(turn, teacher=None) for turn in record.turns]
    return replace(record, turns=turns, notes={}, run=replace(record.run, logprob_mode="processed"))


def _joined(segments: list[_Trained]) -> tuple[list[int], list[int], list[float], list[_Piece]]:
    ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    pieces = []
    for seat, segment, number in segments:
        start = len(ids)
        pieces.append(_Piece(seat, start, start + segment.loss_mask.index(1), start + len(segment.token_ids), number))
        ids += segment.token_ids
        mask += segment.loss_mask
        logprobs += segment.logprobs
    return ids, mask, logprobs, pieces


def _other_seats_advantages(
    episodes: Sequence[Sequence[Trajectory]], group_size: int, trainer: Any
) -> list[list[float]]:
    """Return the other seats' advantages, computed as TRL does for the main seat. A group may span processes."""
    own = [{record.seat: record.reward for record in records[1:] if record.reward is not None} for records in episodes]
    everyones, first = gather_object(own), trainer.accelerator.process_index * len(own)
    width, advantages = max(map(len, everyones)), []
    for index, rewards in enumerate(own, first):
        group = everyones[index - index % group_size :][:group_size]
        row = []
        for seat, reward in rewards.items():
            peers = [other[seat] for other in group if seat in other]
            pool = [other[seat] for other in everyones if seat in other] if trainer.scale_rewards == "batch" else peers
            is_scaled = trainer.scale_rewards != "none" and len(pool) > 1
            row.append((reward - statistics.mean(peers)) / (statistics.stdev(pool) + _STD_FLOOR if is_scaled else 1))
        advantages.append(row + [0.0] * (width - len(row)))
    return advantages
