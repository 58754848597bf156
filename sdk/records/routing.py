"""Puts together which experts a model ran for a whole segment, so that a trainer can replay that choice."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokengym.sdk.types import Experts, Routing


def along(line: Sequence[Routing | None], length: int) -> NDArray[np.int16] | None:
    """Join these turns' experts into one [token, layer, k] array, with -1 for the last token.

    None if any is missing.
    """
    parts: list[Experts] = []
    end = length - 1
    for routing in reversed(line):
        if routing is None or routing.end != end or (parts and routing.shape[1:] != parts[0].shape[1:]):
            return None
        parts.append(routing.rows())
        if not (end := routing.start):
            return np.concatenate([*parts[::-1], np.full((1, *routing.shape[1:]), -1)], dtype=np.int16)
    return None
