"""Writes a trajectory file. Only one writer may hold it, each episode is written at once, and a failed write is undone.

What is on disk changes only by appending, by cutting off the end, or by an atomic swap.
"""

import contextlib
import itertools
import logging
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.records.files import GZIP_START, FilePath, decode, encode_all, may_show_images, scan
from tokengym.sdk.records.stored_images import StoredImages
from tokengym.sdk.records.trajectory import RunSettings, StopReason, Trajectory

_log = logging.getLogger("tokengym")
_held: weakref.WeakSet[BinaryIO] = weakref.WeakSet()

if sys.platform != "win32":
    import fcntl

    # A child shares its parent's locks, and would keep them after the run.
    os.register_at_fork(after_in_child=lambda: [file.close() for file in _held])


class CannotWrite(TokengymError):
    """A record could not be written, such as on a full disk."""


class EpisodeHeader(msgspec.Struct):
    """The few fields of a line that say which episode it holds and how that ended."""

    format: int
    run_id: str
    task_id: str
    group: int
    sample: int
    stop_reason: StopReason
    reward: float | None = None
    run: RunSettings = RunSettings()
    seat: str | None = None


class Output:
    """A trajectory file to write. Making one refuses a path that cannot be written, but does not touch the file."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self._torn: CannotWrite | None = None
        self._images = StoredImages(path)
        self._stored: set[str] = set()
        """The names of the images that the file has, which further lines therefore do not repeat."""
        if self.path.is_dir():
            raise UsageError(f"{self.path} is a folder. Name a file, such as {self.path / 'episodes.jsonl'}.")
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))
        if not os.access(nearest, os.W_OK) or not (nearest == self.path or nearest.is_dir()):
            raise UsageError(f"Cannot write {self.path}: {nearest} is read-only, or is no folder.")
        if self.path.suffix.lower() == ".gz":
            raise UsageError(f"{self.path} would not be gzip: write a .jsonl file, and compress it afterwards.")

    @property
    def has_content(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def episodes(self) -> Generator[tuple[range, EpisodeHeader], None, None]:
        """Yield the range of bytes and the header of each whole episode in the file."""
        if self.has_content:
            with open(self.path, "rb") as file:
                if file.read(2) == GZIP_START:
                    raise UsageError(f"Cannot resume {self.path}: it is gzipped. Unpack it first.")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*torn last line")
                self._images = StoredImages(self.path)
                yield from ((place, line) for _, place, line in scan(self.path, EpisodeHeader, images=self._images))

    def read(self, place: range) -> Trajectory:
        """Return the record at a place that `episodes` gave."""
        with open(self.path, "rb") as file:
            return decode(_read(file, place), self._images)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Open and lock the file for the length of a block. `keep_only` and `write` need that."""
        try:
            self._file = self._open_locked(self.path)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            with self._file:
                self.sync()

    def sync(self) -> None:
        """Wait until what has been written to the held file is on the disk."""
        with contextlib.suppress(OSError, ValueError):  # a pipe cannot be synced, nor can a file that was just closed
            os.fsync(self._file.fileno())

    def keep_only(self, places: list[range], more: Sequence[Trajectory] = ()) -> None:
        """Leave only the lines at `places` in the file, with `more` after them."""
        if not self.has_content:
            return
        end = places[-1].stop if places else 0
        with open(self.path, "rb") as old:
            if more or sum(map(len, places)) != end:
                self._stored = set()
                kept = (piece for place in places for piece in self._moved(_read(old, place)))
                self._swap_in(itertools.chain(kept, encode_all(more, self._stored)))
                return
            self._stored = set(self._images.names_before(end))
            self._file.truncate(end)  # needs no room, so it works on a disk that is still full
            old.seek(max(end - 1, 0))
            if end and old.read(1) != b"\n":
                self._file.write(b"\n")

    def replace_with(self, records: Iterable[Trajectory]) -> None:
        """Make these records the file's whole content, outside `held`. A new file appears only once it is complete."""
        try:
            if not self.path.exists():
                # No lock keeps two savers apart yet, so each has a draft of its own.
                with self._drafting(encode_all(records), secrets.token_hex(4)) as (draft, target):
                    draft.replace(target)
                return
            with self.held():
                if self.path.is_file():
                    self._swap_in(encode_all(records))
                else:  # a pipe or a device, which must not be swapped out
                    self.write(*records)
        except OSError as error:
            raise CannotWrite(f"Cannot write {self.path}: {error.strerror}.") from None

    def write(self, *records: Trajectory) -> None:
        """Write all of these records, or none."""
        self._append(lambda: encode_all(records, self._stored))

    def write_encoded(self, record: Trajectory, line: bytes) -> None:
        """Write a record for which `encode` has given `line`. Only one with images must be encoded again."""
        if may_show_images(record):
            self.write(record)
        else:
            self._append(lambda: [line])

    def _append(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        if self._torn:
            raise self._torn  # a further line would bury the torn one in the middle of the file
        written = 0
        try:
            if not os.fstat(self._file.fileno()).st_nlink:
                _log.warning("%s was deleted. The episodes from here on go to a new file of that name.", self.path)
                deleted, self._file, self._stored = self._file, self._open_locked(self.path), set()
                deleted.close()
            for piece in pieces():
                start = written
                while written < start + len(piece):
                    written += self._file.write(piece[written - start :])
        except BaseException as error:
            self._stored = set()  # some of these images are not in the file, and a second copy of another does no harm
            failure = CannotWrite(f"Cannot write {self.path}: {getattr(error, 'strerror', None) or error}.")
            try:
                if written:
                    self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
            except OSError:
                self._torn = failure
            if isinstance(error, OSError):
                raise failure from None
            raise

    def _moved(self, line: bytes) -> Iterable[bytes]:
        """Return a line for a rewritten file, where it may be the first to show an image that a dropped line held."""
        if b'"image_data"' in line:
            return encode_all([decode(line, self._images)], self._stored)
        return [line.removesuffix(b"\n") + b"\n"]

    def _open_locked(self, path: Path) -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        _held.add(file := open(path, "ab", buffering=0))  # noqa: SIM115 - `held` closes it
        try:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(f"Another run is writing {self.path}.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        return file

    def _swap_in(self, lines: Iterable[bytes]) -> None:
        """Replace the held file atomically with one that has these lines, and hold that one."""
        with self._drafting(lines) as (draft, target):
            draft.chmod(target.stat().st_mode)
            with self._file:
                self._file = self._open_locked(draft)
                draft.replace(target)

    @contextlib.contextmanager
    def _drafting(self, lines: Iterable[bytes], name: str = "resuming") -> Iterator[tuple[Path, Path]]:
        """Write the lines to a hidden file beside this one. Give its path, and the real path to rename it to."""
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.{name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as new:
                new.writelines(lines)
                new.flush()
                os.fsync(new.fileno())
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)


def _read(file: BinaryIO, place: range) -> bytes:
    file.seek(place.start)
    return file.read(len(place))
