"""Reads a file that a run may still be writing. Each whole line is given once, and the file is not kept open."""

import gzip
import io
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from tokengym.errors import UsageError
from tokengym.sdk.records.files import GZIP_START, is_torn

_MARK_LENGTH = 512


class Rewritten(Exception):
    """The lines that were read have changed, as after a resume that dropped some episodes."""


class Version(NamedTuple):
    """Tells whether a file has changed, without reading it."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class GrowingFile:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self.version: Version | None = None
        self.lines = self.offset = 0
        """How many lines and bytes have been taken."""
        self._first_bytes = self._last_bytes = b""
        self._unzipped: IO[bytes] | None = None
        """Gzip cannot seek, so lines are read again from a plain copy."""
        self._lock = threading.Lock()

    def added(self) -> Generator[bytes, None, None] | None:
        """Return the lines not yet taken, or None if the file is unchanged.

        A line is taken once the next is asked for.
        """
        with self._opened() as file:
            old, new = self.version, Version.of(os.fstat(file.fileno()))
            if new == old:
                return None
            if old and self.offset and not self._goes_on(file, old, new):
                raise Rewritten
        self.version = new
        return self._lines()

    def read(self, place: range) -> bytes:
        if self._unzipped:
            with self._lock:
                return _read(self._unzipped, place.start, len(place))
        with self._opened() as file:
            return _read(file, place.start, len(place))

    def _goes_on(self, file: IO[bytes], old: Version, new: Version) -> bool:
        """Tell whether the file has only been appended to.

        A resume may replace the file, or cut off its end and then write past the old length, so the size cannot tell.
        """
        first, last = self._first_bytes, self._last_bytes
        return (
            not self._unzipped
            and new.inode == old.inode
            and new.size != old.size
            and _read(file, 0, len(first)) == first
            and _read(file, self.offset - len(last), len(last)) == last
        )

    def _lines(self) -> Generator[bytes, None, None]:
        with self._opened() as file:
            is_zipped = _read(file, 0, 2) == GZIP_START
            file.seek(self.offset)
            with io.BufferedReader(file, 1 << 16) as buffered:
                for line in self._copied(gzip.GzipFile(fileobj=buffered)) if is_zipped else buffered:
                    if is_torn(line):
                        return
                    yield line
                    self.lines += line.endswith(b"\n")
                    self.offset += len(line)
                    self._first_bytes, self._last_bytes = self._first_bytes or line[:_MARK_LENGTH], line[-_MARK_LENGTH:]

    def _copied(self, lines: gzip.GzipFile) -> Iterator[bytes]:
        self._unzipped = copy = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
        weakref.finalize(self, copy.close)
        for line in lines:
            with self._lock:
                copy.seek(self.offset)
                copy.write(line)
            yield line

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        try:
            with io.FileIO(self._path) as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"Cannot read {self._name}: {getattr(error, 'strerror', None) or error}.") from None


def _read(file: IO[bytes], start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)
