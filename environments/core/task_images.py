"""Puts a task's images into its prompt. Once a task has been read, each of its images is a data URL."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tokengym.environments.core.images import is_image_part, is_image_place, is_image_text, read_image
from tokengym.environments.core.messages import Message, Task
from tokengym.environments.core.task_rows import fold

_IMAGE_FILE = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)\s*\Z", re.IGNORECASE)
_PLACE = re.compile(r"(<image>|<image[ _]?\d{1,3}>|data:image/\w+;base64,[\w+/]+=*)")


def names_image_file(value: object) -> bool:
    """Tell whether a value is a picture's path or address. A column called `image` may also name a container's."""
    return isinstance(value, str) and (
        value.startswith(("http://", "https://")) or bool(_IMAGE_FILE.search(value[-20:]))
    )


def image_columns(row: Task) -> list[str]:
    """Return the names of the filled columns that hold a prompt's images: `image`, `images`, or `image_1` and so on."""
    names = [name for name in image_names(tuple(row)) if row[name] not in (None, "", [])]
    # MathVista keeps the picture in `decoded_image`, and in `image` the name of a file that it does not come with.
    return ["decoded_image"] if "decoded_image" in names else names


@lru_cache(maxsize=256)
def image_names(names: tuple[str, ...]) -> list[str]:
    """Return those of some columns' names that are for images, in the order of their numbers."""
    found = [name for name in names if re.fullmatch(r"(decoded)?images?\d*", fold(str(name)))]
    return sorted(found, key=lambda name: int(re.sub(r"\D", "", name) or 0))


def images_anywhere(row: Task) -> dict[str, list[str]]:
    """Return the images of each column that holds any, whatever its name."""
    firsts = {name: value[0] if type(value) is list and value else value for name, value in row.items()}
    return {name: _cells(row[name]) for name, first in firsts.items() if is_image_text(first)}


def with_task_images(messages: list[Message], row: Task, *, must_show: bool = True) -> list[Message]:
    """Return the messages with the images of a row in their places.

    A place is a part `{"type": "image"}`, or `<image>` or `<image 2>` in a user's text. So is an image of the row that
    was formatted into the text. With `must_show`, images that have no place come before the first user's text.

    Raises:
        ValueError: The places do not fit the images, or an image cannot be read.
    """
    given = [cell for name in image_columns(row) for cell in _cells(row[name])]
    sources = [cell for cell in given if is_image_text(cell) or (must_show and names_image_file(cell))]
    known = {cell for cells in images_anywhere(row).values() for cell in cells if isinstance(cell, str)}
    if not (sources or known):
        return messages
    contents = [list(_split(message, sources, known)) for message in messages]
    parts = [part for content in contents for part in content]
    places = [part for part in parts if is_image_place(part)]
    if places and len(places) != len(sources):
        raise ValueError(f"its prompt has {len(places)} places for an image, and it has {len(sources)} images.")
    for place, source in zip(places, sources, strict=False):
        place.update(read_image(source).part())
    numbers = {part["number"] for part in parts if is_image_part(part) and "number" in part}
    if must_show and not places and (numbers or not any(map(is_image_part, parts))):
        first = next((n for n, message in enumerate(messages) if message.get("role") == "user"), None)
        if first is None:
            raise ValueError("its prompt has no user's message to hold its images.")
        contents[first][:0] = [read_image(each).part() for n, each in enumerate(sources, 1) if n not in numbers]
    return [
        message | {"content": [_bare(part) for part in content]} if any(map(is_image_part, content)) else message
        for message, content in zip(messages, contents, strict=True)
    ]


def _cells(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split(message: Message, sources: list[str], known: set[str]) -> Iterator[Any]:
    """Yield a message's parts, with its text divided at the places for images."""
    for part in _cells(message.get("content")):
        text = part.get("text") if isinstance(part, dict) and not is_image_part(part) else part
        if not isinstance(text, str):
            yield {"type": "image"} if is_image_place(part) else part
            continue
        pending = ""
        for index, piece in enumerate(_PLACE.split(text)):
            image = _stands_for(piece, message.get("role") == "user", sources, known) if index % 2 else None
            if image is None:
                pending += piece
                continue
            yield from [{"type": "text", "text": pending}, image] if pending else [image]
            pending = ""
        if pending:
            yield {"type": "text", "text": pending}


def _stands_for(piece: str, is_users: bool, sources: list[str], known: set[str]) -> dict[str, Any] | None:
    """Return the part that a match of `_PLACE` stands for, or None if it is only text."""
    if piece.startswith("data:"):
        return read_image(piece).part() if piece in known else None
    if not (is_users and sources):
        return None
    if piece == "<image>":
        return {"type": "image"}
    if not 0 < (number := int(re.sub(r"\D", "", piece))) <= len(sources):
        raise ValueError(f"its prompt has a place for {piece}, and its images count from 1 to {len(sources)}.")
    return read_image(sources[number - 1]).part() | {"number": number}


def _bare(part: Any) -> Any:
    return {key: value for key, value in part.items() if key != "number"} if is_image_part(part) else part
