"""Prepares the process for thousands of episodes at once: it may open more files, and collects garbage less often."""

import contextlib
import gc
import warnings
from collections.abc import Iterator

from tokengym.serving.open_files import raise_open_file_limit

_FILES_PER_EPISODE = 2  # one connection to the engine, one to the resource server
_SPARE_FILES = 64
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def affordable_concurrency(wanted: int) -> int:
    """Raise the open-file limit to fit `wanted` episodes at once, and return how many of them do fit."""
    needed = wanted * _FILES_PER_EPISODE + _SPARE_FILES
    limit = raise_open_file_limit(2 * needed)
    if limit >= needed:
        return wanted
    affordable = max(1, (limit - _SPARE_FILES) // _FILES_PER_EPISODE)
    warnings.warn(
        f"Playing {affordable} episodes at once, not {wanted}: the open-file limit is {limit}. Raise `ulimit -n`.",
        stacklevel=1,
    )
    return affordable


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Collect garbage less often inside the block.

    At Python's own pace, collections take a quarter of a large run's CPU.
    Whoever raised the threshold puts it back, so overlapping runs leave it as they found it.
    """
    young, *older = gc.get_threshold()
    if not 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
