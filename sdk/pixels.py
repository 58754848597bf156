"""Turns images into the tensors that a model's forward pass takes, for the local engine and for trainers alike."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokengym.environments.core.images import Image
from tokengym.errors import UsageError, require_extra
from tokengym.sdk.types import Vision


def pixel_inputs(vision: Vision, rows: Sequence[Sequence[Image]]) -> dict[str, NDArray[Any]]:
    """Return the image processor's arrays, such as `pixel_values`, for rows that show these images in this order."""
    processor = _image_processor(msgspec.json.encode(vision.image_processor))
    arrays = processor([[image.to_pil() for image in row] for row in rows], return_tensors="np")
    return {name: np.asarray(arrays[name]) for name in processor.model_input_names if name in arrays}


@functools.lru_cache(maxsize=4)
def _image_processor(settings: bytes) -> Any:
    require_extra("images", "PIL")
    import transformers

    values = msgspec.json.decode(settings)
    kind = getattr(transformers, name := str(values.get("image_processor_type")), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)):
        raise UsageError(f"These images were read by {name!r:.60}, which is no image processor in this transformers.")
    return kind.from_dict(values)
