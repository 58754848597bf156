"""Reads the images of a task as data URLs, so that the task is whole wherever it is then played or saved.

This is the only place that opens an image's path. It runs where the user's own tasks are read, and never on a server.
"""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any

import msgspec

from tokengym.environments.core.images import (
    MAX_IMAGE_BYTES,
    check_image_count,
    is_image_part,
    is_image_text,
    read_image,
    source_of,
)
from tokengym.environments.core.task_images import image_columns, names_image_file
from tokengym.errors import UsageError

_IMAGE_PART = re.compile(rb'"type":"(?:input_)?image')


def mentions_images(task: Any) -> bool:
    """Tell quickly whether a task may have images to read."""
    if not isinstance(task, dict):
        return False
    try:
        return bool(image_columns(task)) or _IMAGE_PART.search(msgspec.json.encode(task)) is not None
    except (UnicodeError, RecursionError):  # checking the task refuses it, and names the cause
        return False


def with_images_read(task: Any, place: str, file: Path | None) -> Any:
    """Return a task with the images of its image columns and of its messages read.

    `file` is the task file, and a path must stay inside its folder. It is None for a task that a program gave.
    """
    try:
        columns = image_columns(task)
        return {name: (_column if name in columns else _in_messages)(value, file) for name, value in task.items()}
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _column(value: Any, file: Path | None) -> Any:
    """Read an image, or a list of them. Any other value stays as it is."""
    if isinstance(value, str) and value.startswith("["):  # a list in a table's cell
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cells = ast.literal_eval(value)
            value = cells if all(names_image_file(cell) or is_image_text(cell) for cell in cells) else value
    if isinstance(value, list):
        check_image_count(len(value))
        return [_column(cell, file) for cell in value]
    source = source_of(value) if isinstance(value, dict) else value
    is_address = isinstance(source, str) and source.startswith(("http://", "https://"))
    if is_image_text(source) or names_image_file(source):
        return source if is_address else _read(source, file)  # an address is refused if a prompt is to show it
    return value


def _in_messages(value: Any, file: Path | None) -> Any:
    """Read the images of any messages in a value."""
    if isinstance(value, list):
        return [_in_messages(item, file) for item in value] if value and isinstance(value[0], dict | list) else value
    if not isinstance(value, dict):
        return value
    if "role" not in value and "call_id" not in value:
        return {name: _in_messages(item, file) for name, item in value.items()}
    key = "content" if value.get("content") else "output"
    if not isinstance(value.get(key), list):
        return value
    return value | {key: [_part(part, file) for part in value[key]]}


def _part(part: Any, file: Path | None) -> Any:
    if not is_image_part(part) or (source := source_of(part)) is None:
        return part
    url = _read(source, file)
    if part["type"] == "input_image":  # a NeMo Gym server gets its rows in their own shape
        return part | {"image_url": url}
    return read_image(url).part()


def _read(source: Any, file: Path | None) -> str:
    is_path = isinstance(source, str) and not source.startswith(("data:", "http://", "https://"))
    if not is_path or is_image_text(source):
        return read_image(source).url
    name = source.strip().removeprefix("file://")
    try:
        path = Path(name).expanduser() if file is None else _beside(file, name.replace("\\", "/"))
        if not path.is_file():  # a pipe or a device would never end
            raise UsageError(f"There is no such file as {path}.")
        if (size := path.stat().st_size) > MAX_IMAGE_BYTES:
            raise UsageError(f"It has {size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}.")
        return read_image(path.read_bytes()).url
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot read the image {name[:200]!r}. {error}") from None


def _beside(file: Path, name: str) -> Path:
    """Return the path that a task file names. A downloaded file must not be able to read the user's other pictures."""
    folder = (file if file.is_dir() else file.parent).resolve()
    path = (folder / name).resolve()
    # In Hugging Face's cache, the task file and its images are all links into one other folder.
    is_cached = path.parent.name == "blobs" and path.parent == file.resolve().parent
    if not (path.is_relative_to(folder) or is_cached):
        raise UsageError(f"It is outside the task file's folder, {folder}. Put the task file in a folder above it.")
    return path
