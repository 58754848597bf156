"""Reads a file, a list or a data set as rows. A file's format is told from its content, as names are often wrong."""

import itertools
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from tokengym.environments.core.images import is_frame, is_picture, read_image
from tokengym.environments.core.task_images import image_names
from tokengym.environments.core.task_rows import TaskRow, rules_of
from tokengym.environments.core.values import simpler
from tokengym.environments.tasks.image_files import mentions_images, with_images_read
from tokengym.environments.tasks.json_rows import JsonLines, is_json, json_rows
from tokengym.environments.tasks.parquet import ParquetRows
from tokengym.environments.tasks.tables import table_rows
from tokengym.environments.tasks.text_files import read_text
from tokengym.environments.tasks.workbooks import workbook_rows
from tokengym.errors import UsageError

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
_Placed: TypeAlias = Iterable[tuple[str, Any]]

MAX_ROWS = 1_000_000
LAZY_BYTES = 64 * 2**20
"""A JSON Lines file larger than this is read a line at a time."""

SHUFFLE_BUFFER = 10_000
_FIRST_WINDOW, _LARGEST_WINDOW = 1024, 16_384

Take: TypeAlias = Callable[[Sequence[int]], Iterable[TaskRow]]


@dataclass(frozen=True)
class TaskSet:
    """The rows of one source, which may be read only as they are asked for."""

    label: str
    scan: Callable[[], Iterator[TaskRow]]
    """Yields every row, in order."""
    count: int | None = None
    """The number of rows. For a stream it is only an upper limit, or None."""
    take: Take | None = None
    """Yields the rows at the given indices. A stream cannot do that, and has None."""
    kind: Literal["held", "lazy", "once"] = "lazy"
    """Whether the rows are in memory, can be read again, or come from an iterator."""

    @classmethod
    def of(cls, label: str, rows: list[TaskRow]) -> "TaskSet":
        return cls(label, lambda: iter(rows), len(rows), lambda indices: (rows[index] for index in indices), "held")

    def limited(self, most: int) -> "TaskSet":
        count = most if self.count is None else min(self.count, most)
        return replace(self, scan=lambda: itertools.islice(self.scan(), most), count=count)

    def shuffled(self, seed: int) -> "TaskSet":
        """Return the rows in random order. One seed gives the same order for all sources of the same length."""
        if (take := self.take) is None or self.count is None:
            return replace(self, scan=lambda: _through_buffer(self.scan(), random.Random(seed)))
        # RandomState, because NumPy promises that its draws never change.
        order = np.random.RandomState(random.Random(seed).getrandbits(32)).permutation(self.count)

        def take_shuffled(indices: Sequence[int]) -> Iterable[TaskRow]:
            return take(order[np.asarray(indices, int)].tolist())

        return replace(self, scan=lambda: in_windows(take_shuffled, len(order)), take=take_shuffled)


def in_windows(take: Take, count: int) -> Iterator[TaskRow]:
    """Yield all rows in growing batches. A small first one lets play start soon, and large ones save reading."""
    start, size = 0, _FIRST_WINDOW
    while start < count:
        yield from take(range(start, min(start + size, count)))
        start, size = start + size, min(2 * size, _LARGEST_WINDOW)


def _through_buffer(rows: Iterator[TaskRow], rng: random.Random) -> Iterator[TaskRow]:
    buffer = list(itertools.islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        index = rng.randrange(len(buffer))
        yield buffer[index]
        buffer[index] = row
    rng.shuffle(buffer)
    yield from buffer


def read_tasks(source: Source, fields: Sequence[str] = ()) -> list[TaskRow]:
    """Return all the rows of a source, which must have at least one. `fields` help to find a table's header."""
    found = open_tasks(source, fields)
    return all_rows(found.label, found.scan())


def open_tasks(source: Source, fields: Sequence[str] = ()) -> TaskSet:
    """Open a source. A list, a text file or a workbook is read now, and a source that may be large is read lazily."""
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source), fields)
    kind = type(source).__name__
    if isinstance(source, Mapping):
        if kind.endswith("DatasetDict"):
            raise UsageError(f"`tasks` holds the splits {', '.join(map(str, source))}. Pass one, as in data['train'].")
        raise UsageError("`tasks` is one dict. Put it in a list.")
    if isinstance(source, bytes | bytearray):
        raise UsageError("`tasks` is bytes. Pass a file's name, or a list of tasks.")
    if pick := _picker(source):
        table: Any = source

        def take(indices: Sequence[int]) -> _Placed:
            return zip((f"The {kind}, row {index + 1}" for index in indices), pick(list(indices)), strict=True)

        return _columns(f"The {kind}", fields, len(table), take)
    if isinstance(source, Sized):
        return TaskSet.of("The list", all_rows("The list", iter_tasks(source)))
    if hasattr(source, "column_names"):  # a streaming data set
        return _columns(
            f"The {kind}", fields, scan=lambda: ((f"The {kind}, row {n}", r) for n, r in enumerate(source, 1))
        )
    rows = iter_tasks(source)
    return TaskSet("The list", lambda: rows, kind="once")


def all_rows(label: str, found: Iterable[TaskRow]) -> list[TaskRow]:
    rows = list(itertools.islice(found, MAX_ROWS + 1))
    if not rows:
        raise UsageError(f"{label} holds no tasks.")
    if len(rows) > MAX_ROWS:
        raise UsageError(f"{label} holds more than the limit of {MAX_ROWS:,} tasks. Split it, or save it as Parquet.")
    return rows


def iter_tasks(tasks: Iterable[Any]) -> Iterator[TaskRow]:
    """Yield a row with a copy of each task, which may be a dict, a dataclass, a struct or a plain value."""
    return (_row(f"Task {number}", task) for number, task in enumerate(tasks, 1))


def _row(place: str, task: Any, header_place: str = "", file: Path | None = None) -> TaskRow:
    try:
        value = msgspec.json.decode(msgspec.json.encode(_with_text(task, place), enc_hook=simpler))
    except UsageError as error:
        raise error if str(error).startswith(place) else UsageError(f"{place}: {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place} cannot be written as JSON: {error}") from None
    if not isinstance(value, dict | str | int | float):
        raise UsageError(f"{place} must be a dict or one value, not {type(task).__name__}.")
    return _with_images(TaskRow(place, value, header_place), file)


def _with_images(row: TaskRow, file: Path | None) -> TaskRow:
    return row._replace(value=with_images_read(row.value, row.place, file)) if mentions_images(row.value) else row


def _picker(table: Any) -> Callable[[list[int]], Iterable[Any]] | None:
    """Return a function that fetches rows by index, if this is a pandas, polars, Arrow or Hugging Face table."""
    if hasattr(table, "iloc") and table.ndim == 2:  # pandas
        if not table.columns.is_unique:
            raise UsageError("Two columns of the DataFrame have the same name. Rename or remove one.")
        return lambda indices: simpler(table.iloc[indices])
    if hasattr(table, "to_dicts"):  # polars
        return lambda indices: table[indices].to_dicts()
    if not (hasattr(table, "column_names") and hasattr(table, "__len__")):
        return None
    if hasattr(table, "to_pylist"):  # Arrow
        return lambda indices: table.take(indices).to_pylist()
    images = [name for name, kind in (getattr(table, "features", None) or {}).items() if "Image(" in repr(kind)]
    if images and table.format["type"] is None:
        return lambda indices: _with_stored_images(table, images, indices)
    return lambda indices: (table[index] for index in indices)


def _with_stored_images(data: Any, images: list[str], indices: list[int]) -> Iterator[Any]:
    """Yield a `Dataset`'s rows with each image's own file. Decoded and saved again, a JPEG is ten times the size."""
    stored, others = data.select_columns(images).with_format("arrow"), data.remove_columns(images)
    for index in indices:
        (files,) = stored[index].to_pylist()
        if any(_lacks_bytes(cell) for cell in files.values()):  # `datasets` knows where such a path leads
            yield data[index]
        else:
            row = (others[index] if others.column_names else {}) | files
            yield {name: row[name] for name in data.column_names}


def _lacks_bytes(cell: Any) -> bool:
    return any(map(_lacks_bytes, cell)) if isinstance(cell, list) else isinstance(cell, dict) and not cell.get("bytes")


def _columns(
    label: str,
    fields: Sequence[str],
    count: int | None = None,
    take: Callable[[Sequence[int]], _Placed] | None = None,
    scan: Callable[[], _Placed] | None = None,
    file: Path | None = None,
) -> TaskSet:
    rules = rules_of(fields)

    def rows(placed: _Placed) -> Iterator[TaskRow]:
        for place, value in placed:
            yield from rules.completed([_row(place, value, label, file)], None)

    if take is None:
        return TaskSet(label, lambda: rows(scan() if scan else ()))

    def take_rows(indices: Sequence[int]) -> Iterator[TaskRow]:
        return rows(take(indices))

    return TaskSet(label, lambda: rows(scan()) if scan else in_windows(take_rows, count or 0), count, take_rows)


def _with_text(value: Any, place: str, is_image: bool = False) -> Any:
    """Turn the bytes in a row into text, which JSON would hold as base64. A picture's become a data URL.

    `is_image` says that the value is in one of the columns for images.
    """
    if isinstance(value, dict) and isinstance(data := value.get("bytes"), bytes) and (is_image or "path" in value):
        # This is how `datasets` stores an image, and also audio.
        return read_image(data).url if is_image or is_picture(data) else value
    if (isinstance(value, bytes) and is_picture(value)) or (is_image and is_frame(value)):
        return read_image(value).url
    if isinstance(value, bytes):
        try:
            return read_image(value).url if is_image and not value.isascii() else value.decode()
        except UnicodeDecodeError:
            raise UsageError(
                f"{place}: these bytes are not valid UTF-8. Decode the column to text, or leave it out."
            ) from None
    if isinstance(value, dict):
        images = image_names(tuple(value))
        return {name: _with_text(item, f"{place}, {name!r}", name in images) for name, item in value.items()}
    if isinstance(value, list | tuple) or (type(value).__name__ == "ndarray" and value.dtype.kind in "OS"):
        return [_with_text(item, place, is_image) for item in value]
    return value


def _open_file(given: Path, fields: Sequence[str]) -> TaskSet:
    path, sheet, label = given.expanduser(), "", str(given)
    if not os.path.exists(path) and (named := re.fullmatch(r"(.+\.xls[xm])#(.+)", str(path), re.IGNORECASE)):
        path, sheet = Path(named[1]), named[2]
    start, size = _start_of(path)
    shards = sorted(path.glob("[!._]*.parquet")) if os.path.isdir(path) else [path] if start == b"PAR1" else []
    if shards:
        _refuse_splits(given, shards)
        parquet = ParquetRows(shards)
        return _columns(label, fields, parquet.count, parquet.take, parquet.scan, path)
    if size > LAZY_BYTES and (lines := JsonLines.of(path)):
        return _reading_images(label, lines.count, lines.take, path)
    found = workbook_rows(path, sheet, fields) if start == b"PK\3\4" else _text_rows(given, fields)
    held = TaskSet.of(label, rows := rules_of(fields).completed(all_rows(label, found), given))
    if held.take and any(mentions_images(row.value) for row in rows):
        return _reading_images(label, len(rows), held.take, path)
    return held


def _reading_images(label: str, count: int, take: Take, file: Path) -> TaskSet:
    """Return a file's tasks. Each one's images are read only when it is asked for, since all may not fit in memory."""

    def take_rows(indices: Sequence[int]) -> Iterator[TaskRow]:
        return (_with_images(row, file) for row in take(indices))

    return TaskSet(label, lambda: in_windows(take_rows, count), count, take_rows)


def _start_of(path: Path) -> tuple[bytes, int]:
    """Return a file's first bytes and its size. A pipe is left unread, and an unreadable file is reported later."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b"", 0
    with path.open("rb") as file:
        return file.read(4), path.stat().st_size


def _refuse_splits(folder: Path, shards: list[Path]) -> None:
    """Refuse a folder that mixes splits, since a data set's test rows would otherwise be trained on."""
    splits = {found[0] for shard in shards if (found := re.match("train|test|val|dev", shard.name.lower()))}
    if len(splits) > 1:
        raise UsageError(f"{folder} holds files of several splits. Name one file, or give each split a folder.")


def _text_rows(path: Path, fields: Sequence[str]) -> Iterator[TaskRow]:
    text = read_text(path)
    if fence := re.match(r"(\s*)```\w*\n", text):  # pasted from a chat
        text = fence[1] + "\n" + text[fence.end() :].rstrip().removesuffix("```")
    return json_rows(text, path, fields) if is_json(text) else table_rows(text, path, fields)
