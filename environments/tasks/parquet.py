"""Reads a Parquet file, or a folder of them, a batch at a time, so that memory does not grow with the file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokengym.errors import UsageError, require_extra

_BATCH = 1024
_BYTES_AT_ONCE = 2**27
"""Roughly the most bytes of rows that are held at once. It matters for large rows, such as those with images."""


class _Group(NamedTuple):
    path: Path
    number: int
    first: int
    """The place of its first row in the whole set."""
    first_in_file: int
    size: int
    row_bytes: int


class ParquetRows:
    def __init__(self, paths: Sequence[Path]) -> None:
        require_extra("data", "pyarrow")
        self._groups: list[_Group] = []
        self.count = 0
        for path in paths:
            with _opened(path) as file:
                start = self.count
                for number in range(file.num_row_groups):
                    size, total = (stored := file.metadata.row_group(number)).num_rows, stored.total_byte_size
                    row_bytes = total // max(size, 1) + 1
                    self._groups.append(_Group(path, number, self.count, self.count - start, size, row_bytes))
                    self.count += size

    def scan(self) -> Iterator[tuple[str, Any]]:
        """Yield the place and value of every row."""
        for group in self._groups:
            for offset, batch in _batches(group):
                for index, value in enumerate(_values(batch, group, offset), offset):
                    yield _place(group, index), value

    def take(self, indices: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """Yield the place and value of each of these rows."""
        at_once = _BYTES_AT_ONCE // max((group.row_bytes for group in self._groups), default=1) + 1
        for start in range(0, len(indices), at_once):
            yield from self._take(indices[start : start + at_once])

    def _take(self, indices: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """Fetch some rows, reading each row group at most once."""
        wanted, found = np.sort(indices), {}
        for group in self._groups:
            inside = _between(wanted, group.first, group.size)
            for offset, batch in _batches(group) if len(inside) else ():
                if offset > inside[-1]:
                    break
                for index in _between(inside, offset, batch.num_rows).tolist():
                    (value,) = _values(batch.slice(index, 1), group, offset + index)
                    found[group.first + offset + index] = _place(group, offset + index), value
        return (found[index] for index in indices)


def _between(ordered: Any, first: int, size: int) -> Any:
    low, high = np.searchsorted(ordered, [first, first + size])
    return ordered[low:high] - first


def _place(group: _Group, index: int) -> str:
    return f"{group.path}, row {group.first_in_file + index + 1}"


def _values(batch: Any, group: _Group, offset: int) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            raise UsageError(f"{_place(group, offset)}: a cell is not valid UTF-8. Save its text as UTF-8.") from None
    # Reading the rows one at a time finds the one at fault.
    return [_values(batch.slice(index, 1), group, offset + index)[0] for index in range(batch.num_rows)]


def _batches(group: _Group) -> Iterator[tuple[int, Any]]:
    with _opened(group.path) as file:
        # pandas keeps row numbers that it cannot describe as a range in a column of this name.
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        offset, rows = 0, min(_BATCH, _BYTES_AT_ONCE // group.row_bytes + 1)
        for batch in file.iter_batches(rows, [group.number], use_threads=False):
            yield offset, batch.select(columns)
            offset += batch.num_rows


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if len(set(file.schema_arrow.names)) < len(file.schema_arrow.names):
                raise UsageError(f"{path}: two columns have the same name. Rename or remove one.")
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None
