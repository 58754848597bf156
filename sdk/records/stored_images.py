"""Stores each image once in a trajectory file.

Wherever a record holds an image's data URL, its line holds a name, `image:` and a hash. The first line of the file that
shows an image also has its data URL, under that name in `image_data`.
"""

import hashlib
import math
import os
import re
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import cachetools
import msgspec

from tokengym.errors import UsageError
from tokengym.sdk.types import KeptSets, Routing, Scores, Span

FIELDS = ("task", "messages", "turns", "replay", "images")
"""The fields of a record that can hold an image."""
GZIP_START = b"\x1f\x8b"

_DATA_URLS = ("data:image/png;base64,", "data:image/jpeg;base64,")
_NAME = re.compile(r"image:[0-9a-f]{64}")
_CACHED_BYTES = 64 * 2**20


def with_names(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a record's fields with a name in place of each image, and the data URL of each name."""
    names: dict[str, str] = {}

    def named(text: str, key: object) -> str:
        is_image = key != "content" and text.startswith(_DATA_URLS) and text.isascii()
        # Text that spells a name is stored as an image is, so that it too comes back as it was.
        if not (is_image or _NAME.fullmatch(text)):
            return text
        if text not in names:
            names[text] = f"image:{hashlib.sha256(text.encode()).hexdigest()}"
        return names[text]

    changed = {name: _mapped(fields[name], named) for name in FIELDS if name in fields}
    if not any(text.startswith(_DATA_URLS) for text in names):
        return fields, {}
    return fields | changed, {name: text for text, name in names.items()}


def with_urls(fields: dict[str, Any], url_of: Callable[[str], str]) -> dict[str, Any]:
    """Return a line's fields with each image's data URL in place of its name."""
    urls: dict[str, str] = {}

    def restored(text: str, key: object) -> str:
        if _NAME.fullmatch(text) and text not in urls:
            urls[text] = url_of(text)
        return urls.get(text, text)

    return fields | {name: _mapped(fields[name], restored) for name in FIELDS if name in fields}


def _mapped(value: Any, change: Callable[[str, object], str], key: object = None) -> Any:
    """Return a copy in which each string is what `change` gives for that string and its key."""
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, dict):
        return {name: _mapped(each, change, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    if isinstance(value, msgspec.Struct) and not isinstance(value, KeptSets | Routing | Scores | Span):
        return msgspec.structs.replace(value, **_mapped(msgspec.structs.asdict(value), change))
    return value


class _Location(NamedTuple):
    start: int
    length: int
    checksum: int


class _ImageData(msgspec.Struct):
    image_data: dict[str, msgspec.Raw] = {}


class StoredImages:
    """The images of the lines that have been read from one file.

    It remembers where each one is, and holds only those that were used last, so a large file is read in flat memory.
    With `hold_all` it holds every one, so that all the records which are loaded together share one copy of each.
    """

    def __init__(self, path: str | os.PathLike[str], *, hold_all: bool = False) -> None:
        self._path, self._hold_all = path, hold_all
        self._places: dict[str, _Location] = {}
        self._held = cachetools.LRUCache[str, str](math.inf if hold_all else _CACHED_BYTES, getsizeof=len)
        self._copy: IO[bytes] | None = None
        """The images of a gzipped file or a pipe, in which we cannot seek."""
        self._lock = threading.Lock()

    def note(self, line: bytes | bytearray, offset: int) -> None:
        """Take note of the images that a line brings. The line starts at `offset` in the file."""
        start = 0
        for name, raw in msgspec.json.decode(line, type=_ImageData).image_data.items():
            if name in self._places or name in self._held:
                continue
            url, quoted = msgspec.json.decode(raw, type=str), bytes(raw)
            if self._hold_all:
                self._held[name] = url
                continue
            with self._lock:
                if not self._places and not self._can_seek():
                    self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
                    weakref.finalize(self, self._copy.close)
                if self._copy:
                    place = self._copy.seek(0, os.SEEK_END)
                    self._copy.write(quoted)
                else:
                    place = offset + (start := line.index(quoted, start))
                self._places[name] = _Location(place, len(quoted), zlib.crc32(quoted))
                self._hold(name, url)

    def names_before(self, offset: int) -> Iterable[str]:
        """Return the names of the images that a plain file has before `offset`."""
        return [name for name, place in self._places.items() if place.start < offset]

    def __getitem__(self, name: str) -> str:
        """Return an image's data URL."""
        with self._lock:
            if url := self._held.get(name):
                return url
            if name not in self._places:
                raise UsageError(
                    f"{self._path} lacks an image that one of its episodes shows. Only the first line that shows an "
                    "image holds it, so take part of a file with sdk.load() and Batch.save(), not by copying lines."
                )
            quoted = self._read(place := self._places[name])
            if zlib.crc32(quoted) != place.checksum:
                raise UsageError(f"{self._path} was changed while it was being read.")
            self._hold(name, url := msgspec.json.decode(quoted, type=str))
            return url

    def _hold(self, name: str, url: str) -> None:
        if len(url) <= _CACHED_BYTES:
            self._held[name] = url

    def _can_seek(self) -> bool:
        return os.path.isfile(self._path) and self._read(_Location(0, len(GZIP_START), 0)) != GZIP_START

    def _read(self, place: _Location) -> bytes:
        if self._copy:
            self._copy.seek(place.start)
            return self._copy.read(place.length)
        try:
            with open(self._path, "rb") as file:
                file.seek(place.start)
                return file.read(place.length)
        except OSError as error:
            raise UsageError(f"Cannot read {self._path}: {error.strerror}.") from None
