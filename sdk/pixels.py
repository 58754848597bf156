"""Turns images into the tensors that a model's forward pass takes, for the local engine and for trainers alike."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokengym.environments.core.images import Image
from tokengym.errors import UsageError, require_extra
from tokengym.sdk.types import PromptImage, Vision


def pixel_inputs(vision: Vision, rows: Sequence[Sequence[Image]]) -> dict[str, NDArray[Any]]:
    """Return the image processor's arrays, such as `pixel_values`, for rows that show these images in this order."""
    processor = image_processor_of(vision)
    arrays = processor([[image.to_pil() for image in row] for row in rows], return_tensors="np")
    return {name: np.asarray(arrays[name]) for name in processor.model_input_names if name in arrays}


def mrope_positions(
    vision: Vision, ids: NDArray[np.int64], images: Sequence[PromptImage], grids: Sequence[Any]
) -> NDArray[np.int64] | None:
    """Return a row's positions as [4, token]: in the text, and then in time, height and width, as Qwen's models count.

    `grids` has each image's `image_grid_thw`. The result is None for the processors of other models.
    """
    if not (vision.token_types and vision.image_processor.get("image_processor_type", "").startswith("Qwen2VL")):
        return None
    merge = image_processor_of(vision).merge_size
    positions = np.tile(np.arange(len(ids), dtype=np.int64), (4, 1))
    for image, (frames, height, width) in zip(images, grids, strict=True):
        places = image.start + np.flatnonzero(ids[image.start : image.end] == vision.pixel_id)
        cells = np.indices((frames, height // merge, width // merge)).reshape(3, -1)
        if cells.shape[1] != len(places):
            raise UsageError(f"An image has {len(places)} tokens in its row, and its processor gives {cells.shape[1]}.")
        positions[1:, places] = positions[1, places[0]] + cells
        positions[1:, places[-1] + 1 :] -= len(places) - max(height, width) // merge
    return positions


def image_processor_of(vision: Vision) -> Any:
    """Return transformers' image processor, with the settings that read a record's images."""
    return _image_processor(msgspec.json.encode(vision.image_processor))


@functools.lru_cache(maxsize=4)
def _image_processor(settings: bytes) -> Any:
    require_extra("images", "PIL")
    import transformers

    values = msgspec.json.decode(settings)
    kind = getattr(transformers, name := str(values.get("image_processor_type")), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)):
        raise UsageError(f"These images were read by {name!r:.60}, which is no image processor in this transformers.")
    return kind.from_dict(values)  # type: ignore[attr-defined]
