"""Lays training rows out as tensors, and decides which rows go into each micro-batch.

`padded` gives each row a line of its own. `packed` puts the rows end to end on one line. `shared` is `packed` with the
rows sorted, and with a note of which tokens repeat an earlier row's beginning, so that a model computes those once.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from tokengym.errors import UsageError
from tokengym.sdk.pixels import mrope_positions, pixel_inputs
from tokengym.sdk.records.rows import PADDING, Arrays, Row, Rows
from tokengym.sdk.records.spreading import spread
from tokengym.sdk.types import Vision

if TYPE_CHECKING:
    import torch

Layout = Literal["padded", "packed", "shared"]
_Integers = NDArray[np.int64]

_MIN_SHARED = 0.2
"""A row that shares less of itself than this with its neighbour may as well go into another micro-batch."""


def plan(rows: Rows, max_tokens: int, ranks: int, layout: Layout) -> list[list[list[int]]]:
    """Return each rank's micro-batches, each as the numbers of its rows. `spread` gives the rules."""
    if layout != "shared":
        return spread([row.length for row in rows], max_tokens, ranks, padded=layout == "padded")
    ordered = _sorted_with_overlaps(rows)
    one_rank = math.ceil(sum(rows[number].length - overlap for number, overlap in ordered) / ranks)
    trees: list[list[int]] = []
    sizes: list[int] = []
    for number, overlap in ordered:
        length = rows[number].length
        if trees and overlap >= _MIN_SHARED * length and sizes[-1] + length - overlap <= min(max_tokens, one_rank):
            trees[-1].append(number)
            sizes[-1] += length - overlap
        else:
            trees.append([number])
            sizes.append(length)
    shares = spread(sizes, max_tokens, ranks)
    return [[[number for tree in chosen for number in trees[tree]] for chosen in share] for share in shares]


def tensors(rows: Rows, numbers: Sequence[int], layout: Layout, pad_token_id: int = 0) -> dict[str, "torch.Tensor"]:
    """Return the tensors of some of the rows.

    With no numbers they hold two tokens that train nothing, so that a rank still has a pass to run.
    """
    import torch

    chosen = [rows[number] for number in numbers]
    if not chosen and rows:
        chosen = [Row(-1, 0.0, {name: _padding(name, (2,), like) for name, like in rows[0].columns.items()})]
    if layout == "padded":
        arrays = _padded(chosen, rows, pad_token_id)
    elif layout == "packed":
        arrays = _packed(chosen, rows.vision, [0] * len(chosen))
    else:
        order, overlaps = zip(*_sorted_with_overlaps(chosen), strict=True)
        chosen = [chosen[number] for number in order]
        arrays = _packed(chosen, rows.vision, overlaps) | {"same_as": _same_as(chosen, overlaps)[None]}
    arrays["episode"] = np.array([row.episode for row in chosen], np.int64)
    arrays["weight"] = np.array([row.weight for row in chosen], np.float32)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _padded(chosen: list[Row], rows: Rows, pad_token_id: int) -> Arrays:
    lengths = np.array([row.length for row in chosen], np.int64)
    filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
    columns = chosen[0].columns if chosen else rows.blank(0)
    arrays = {name: _padding(name, filled.shape, like) for name, like in columns.items()}
    arrays["input_ids"][:] = pad_token_id
    if "kept_slices" in columns:
        arrays["kept_ranges"] = np.zeros((len(chosen), max(len(row.kept_ranges) for row in chosen), 2), np.int32)
    for line, row in enumerate(chosen):
        for name, values in row.columns.items():
            arrays[name][line, : row.length] = values
        if len(row.kept_ranges):
            arrays["kept_ranges"][line, : len(row.kept_ranges)] = row.kept_ranges
    if (vision := rows.vision) and any(row.images for row in chosen):
        is_pixel = (arrays["input_ids"] == vision.pixel_id) & filled
        arrays |= _image_inputs(vision, is_pixel, pixel_inputs(vision, [[i.image for i in r.images] for r in chosen]))
        if arrays["pixel_values"].ndim < 5:  # It lists images or patches, so a slice of the rows must be noticed.
            arrays["row_number"] = np.arange(len(chosen))
        grids = iter(arrays.get("image_grid_thw", ()))
        if positions := _mrope(vision, chosen, [next(grids, None) for row in chosen for _ in row.images]):
            arrays["position_ids"] = np.zeros((4, *filled.shape), np.int64)
            arrays["position_ids"][:, filled] = np.concatenate(positions, axis=1)
    return {"input_ids": arrays["input_ids"], "attention_mask": filled.astype(np.int64)} | arrays


def _packed(chosen: list[Row], vision: Vision | None, overlaps: Sequence[int]) -> Arrays:
    """Put rows end to end. An image within a row's overlap with the row before has no pixels of its own."""
    lengths = [row.length for row in chosen]
    arrays = {name: np.concatenate([row.columns[name] for row in chosen])[None] for name in chosen[0].columns}
    arrays["position_ids"] = np.concatenate([np.arange(length, dtype=np.int64) for length in lengths])[None]
    arrays["seq_idx"] = np.repeat(np.arange(len(chosen), dtype=np.int32), lengths)[None]
    arrays["cu_seqlens"] = np.cumsum([0, *lengths], dtype=np.int32)
    if "kept_slices" in arrays:
        arrays["kept_ranges"] = np.concatenate([row.kept_ranges for row in chosen])[None]
        offsets = np.cumsum([0, *(len(row.kept_ranges) for row in chosen)], dtype=np.int32)
        slices = arrays["kept_slices"][0]
        has_set = slices[:, 1] > 0
        slices[has_set] += offsets[arrays["seq_idx"][0, has_set], None]
    images = [i.image for row, overlap in zip(chosen, overlaps, strict=True) for i in row.images if i.start >= overlap]
    if vision and images:
        arrays |= _image_inputs(vision, arrays["input_ids"] == vision.pixel_id, pixel_inputs(vision, [images]))
        grids = dict(zip((image.url for image in images), arrays.get("image_grid_thw", ()), strict=False))
        if positions := _mrope(vision, chosen, [grids.get(i.image.url) for row in chosen for i in row.images]):
            arrays["position_ids"] = np.concatenate(positions, axis=1)[:, None]
        elif vision.token_types and grids:
            kind = vision.image_processor.get("image_processor_type")
            raise UsageError(f"The positions of images that {kind} read are not known here, so use to_torch().")
    return arrays


def _padding(name: str, shape: tuple[int, ...], like: NDArray[np.generic]) -> NDArray[np.generic]:
    return np.full(shape + like.shape[1:], PADDING.get(name, 0), like.dtype)


def _image_inputs(vision: Vision, is_pixel: NDArray[np.bool_], pixels: Arrays) -> Arrays:
    return pixels | ({"mm_token_type_ids": is_pixel.astype(np.int64)} if vision.token_types else {})


def _mrope(vision: Vision, chosen: list[Row], grids: Sequence[_Integers | None]) -> list[_Integers]:
    """Return each row's M-RoPE positions, or none if the model has no such. `grids` has one for each image."""
    left, found = iter(grids), []
    for row in chosen:
        own = list(itertools.islice(left, len(row.images)))
        if (positions := mrope_positions(vision, row.columns["input_ids"], row.images, own)) is None:
            return []
        found.append(positions)
    return found


def _sorted_with_overlaps(rows: Sequence[Row]) -> list[tuple[int, int]]:
    """Sort rows by their tokens. Return each one's number, and how many tokens it begins with as the one before does.

    No earlier row has more in common with it than that one.
    """
    keys = [row.columns["input_ids"].copy() for row in rows]
    numbers: dict[str, int] = {}
    for key, row in zip(keys, rows, strict=True):
        for shown in row.images:  # different images have the same tokens
            key[shown.start : shown.end] = -1 - numbers.setdefault(shown.image.url, len(numbers))
    order = sorted(range(len(rows)), key=lambda number: keys[number].tobytes())
    overlaps = [0]
    for earlier, later in itertools.pairwise(keys[number] for number in order):
        length = min(len(earlier), len(later))
        differences = np.flatnonzero(earlier[:length] != later[:length])
        overlaps.append(int(differences[0]) if len(differences) else length)
    return list(zip(order, overlaps, strict=False))


def _same_as(chosen: list[Row], overlaps: Sequence[int]) -> _Integers:
    """Return, for each token of the packed line, the first token that has the same tokens up to it in its own row."""
    same_as = np.arange(sum(row.length for row in chosen), dtype=np.int64)
    start = 0
    for earlier, overlap in zip(chosen, overlaps[1:], strict=False):
        before, start = start, start + earlier.length
        same_as[start : start + overlap] = same_as[before : before + overlap]
    return same_as
