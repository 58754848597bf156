"""The file that a run writes: each episode goes out whole as it ends, and a resumed run ends with each exactly once.

Nothing on disk changes until the run has passed all its checks, and then only by appending or by an atomic swap.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.files import encode, scan
from tokengym.sdk.trajectory import RunSettings, StopReason, Trajectory

if sys.platform != "win32":
    import fcntl


class Played(msgspec.Struct):
    """What resuming needs of an earlier episode."""

    format: int
    run_id: str
    task_id: str
    group: int
    sample: int
    stop_reason: StopReason
    run: RunSettings = RunSettings()


class Output:
    def __init__(self, path: str, *, resume: bool, overwrite: bool) -> None:
        self.path = Path(path)
        self.first: Played | None = None
        """The earlier run's first episode, which has its ID and settings."""
        self._resume, self._overwrite = resume, overwrite
        self._failed = False
        self._check_path()
        if resume and self.path.exists():
            with contextlib.closing(self._earlier()) as earlier:
                self.first = next((played for _, played in earlier), None)

    @contextlib.contextmanager
    def writing(self, settings: RunSettings, task_ids: Iterable[str]) -> Iterator[set[tuple[int, int]]]:
        """Hold the file for `write`, and give the (group, sample) pairs that it has already."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._open_locked(self.path)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None
        try:
            self._check_path()
            if self._overwrite and self.path.is_file():
                self._file.truncate(0)
            yield self._keep_scored(settings, task_ids) if self._resume else set()
        finally:
            with self._file, contextlib.suppress(OSError):  # a pipe cannot be synced
                os.fsync(self._file.fileno())

    def write(self, episode: Trajectory) -> None:
        if self._file.closed or self._failed:
            return
        line = memoryview(encode(episode))
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            self._failed = True  # a later line would bury the torn one in the middle of the file
            raise TokengymError(
                f"Cannot write {self.path}: {error.strerror}. Its episodes so far are kept: continue with --resume."
            ) from None

    def _check_path(self) -> None:
        if self.path.is_dir():
            raise UsageError(f"{self.path} is a folder. Name a file, such as {self.path / 'episodes.jsonl'}.")
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))
        if not os.access(nearest, os.W_OK) or not (nearest == self.path or nearest.is_dir()):
            raise UsageError(f"Cannot write {self.path}: {nearest} is read-only, or is no folder.")
        if self.path.suffix == ".gz":
            raise UsageError(f"{self.path} would not be gzip: write a .jsonl file, and compress it afterwards.")
        if self.path.is_file() and self.path.stat().st_size and not (self._resume or self._overwrite):
            raise UsageError(f"{self.path} exists. Continue it with --resume, or replace it with --overwrite.")

    def _open_locked(self, path: Path) -> BinaryIO:
        file = open(path, "ab", buffering=0)  # noqa: SIM115 - `writing` closes it
        try:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(f"Another run is writing {self.path}.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        return file

    def _earlier(self) -> Generator[tuple[range, Played], None, None]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torn last line")
            for _, place, played in scan(self.path, Played):
                yield place, played

    def _keep_scored(self, settings: RunSettings, task_ids: Iterable[str]) -> set[tuple[int, int]]:
        """Check that this run continues the file's, then drop its errors and any torn line."""
        settings = msgspec.json.decode(msgspec.json.encode(settings), type=RunSettings)
        kept: dict[tuple[int, int], range] = {}
        earlier_ids = {}
        for place, played in self._earlier():
            self._check_same_run(played, settings)
            earlier_ids[played.group] = played.task_id
            if played.stop_reason != "error":
                kept.setdefault((played.group, played.sample), place)
        for group, task_id in enumerate(task_ids):
            if earlier_ids.get(group, task_id) != task_id:
                raise UsageError(f"Cannot resume {self.path}: task {group + 1} or its environment has changed.")
        self._rewrite(list(kept.values()))
        return set(kept)

    def _check_same_run(self, played: Played, settings: RunSettings) -> None:
        if self.first is None or played.run_id != self.first.run_id:
            raise UsageError(f"Cannot resume {self.path}: it holds more than one run.")
        if played.run != settings:
            changes = [
                f"{name} was {getattr(played.run, name)!r} and is now {getattr(settings, name)!r}"
                for name in settings.__struct_fields__
                if getattr(played.run, name) != getattr(settings, name)
            ]
            raise UsageError(f"Cannot resume {self.path} with changed settings: {'; '.join(changes)}.")

    def _rewrite(self, places: list[range]) -> None:
        """Leave just these lines in the file."""
        end = places[-1].stop if places else 0
        with open(self.path, "rb") as old:
            if sum(map(len, places)) == end:
                self._file.truncate(end)  # needs no room, so it works on a disk that is still full
            else:
                self._swap_in(old, places)
            old.seek(max(end - 1, 0))
            if end and old.read(1) != b"\n":
                self._file.write(b"\n")

    def _swap_in(self, old: BinaryIO, places: list[range]) -> None:
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.resuming")
        try:
            with open(draft, "wb") as new:
                for place in places:
                    old.seek(place.start)
                    new.write(old.read(len(place)))
                new.flush()
                os.fsync(new.fileno())
            draft.chmod(target.stat().st_mode)
            with self._file:
                self._file = self._open_locked(draft)
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
