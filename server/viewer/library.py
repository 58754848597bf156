"""Lists the runs at a path as they come and go. A page can open a file only by its name in this list, never by a path.

A run that cannot be read is listed with the reason. Only JSON Lines of another kind, such as tasks, are left out.
"""

import os
import threading
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import main_run_id
from tokengym.sdk.report.digest import digests
from tokengym.sdk.report.steps import Phase, StepFile, step_file
from tokengym.server.viewer.growing import GrowingFile, Rewritten, Version
from tokengym.server.viewer.index import Index

_EPISODES_KEPT = 200_000
_STEPS_KEPT = 16
"""Each open training step holds an unzipped copy of its file."""
_TRAINING_FORMAT = 1


class ListedRun(Struct, frozen=True, omit_defaults=True):
    """A trajectory file, or the folder of a training run, whose name ends with a slash."""

    name: str
    problem: str | None = None
    run_id: str | None = None
    """The run ID of the file's first episode. With it, a link still finds a file that was renamed."""
    training: str | None = None
    """If a training run saved this file, that run's name. `step` and `phase` are then set too."""
    step: int | None = None
    phase: Phase | None = None

    @property
    def is_training(self) -> bool:
        return self.name.endswith("/")


class Library:
    def __init__(self, path: Path) -> None:
        self._root = path.expanduser()
        self._found: dict[str, tuple[Path, Version, ListedRun]] = {}
        self._others: dict[Path, Version] = {}
        self._open: dict[str, Index] = {}
        self._lock = threading.Lock()
        self._is_folder = self._root.is_dir()
        if not self._is_folder:
            name = _printable(self._root.name)
            if not (run := _by_first_line(self._root, str(path))) or run.problem:
                raise UsageError(
                    run.problem if run else f"{path} is not a trajectory file: its first line is no episode."
                )
            self._found[name] = self._root, Version(0, 0, 0), replace(run, name=name)

    def runs(self) -> list[ListedRun]:
        """Look for runs again, and return them with the newest first."""
        if self._is_folder:
            found = sorted(self._look(), key=lambda each: each[1].modified, reverse=True)
            self._found = {run.name: (path, version, run) for path, version, run in found}
        return [self._with_later_damage(run, version) for _, version, run in self._found.values()]

    def names(self) -> list[str]:
        return [run.name for run in self.runs() if not run.is_training]

    def path(self, name: str) -> Path:
        if name not in self._found:
            self.runs()
        if (found := self._found.get(name)) is None:
            raise UsageError(f"There is no run named {name!r} here.")
        return found[0]

    def steps(self, training: str) -> dict[str, StepFile]:
        """Return the files that a training run has saved, by name, in the order of their steps."""
        saved = [
            (StepFile(run.step, run.phase, path), run.name)
            for path, _, run in self._found.values()
            if run.training == training and run.step is not None and run.phase and not run.problem
        ]
        return {name: file for file, name in sorted(saved)}

    def open(self, name: str) -> Index:
        """Return the index of a file, brought up to date. An empty `name` means the newest file."""
        path = self.path(name := name or next(iter(self.names()), ""))
        with self._lock:
            index = self._open.pop(name) if name in self._open else self._new_index(path, name)
            self._open[name] = index  # last, as the latest used
            try:
                index.follow()
            except Rewritten:
                index = self._open[name] = Index(path, name)
                index.follow()
        return index

    def _new_index(self, path: Path, name: str) -> Index:
        """Make an index, after dropping the least recently used ones if too much is open."""
        while sum(len(index.episodes) for index in self._open.values()) > _EPISODES_KEPT:
            self._open.pop(next(iter(self._open))).abandoned = True
        steps = [each for each in self._open if each not in self._found or self._found[each][2].phase == "train"]
        for old in steps[:-_STEPS_KEPT]:
            self._open.pop(old).abandoned = True
        return Index(path, name)

    def _with_later_damage(self, run: ListedRun, version: Version) -> ListedRun:
        """Add to a run any problem that was found past its first line, which is known only once it has been opened."""
        index = self._open.get(run.name)
        return replace(run, problem=index.problem) if index and index.problem and index.file.version == version else run

    def _look(self) -> Iterator[tuple[Path, Version, ListedRun]]:
        """Yield each training folder and each trajectory file under the root."""
        trainings: dict[Path, str] = {}
        for folder, names in _walk(self._root):
            if "run.json" in names and (run := _training(folder, self._name(folder) + "/")):
                trainings[folder] = run.name
                yield folder, _version(folder / "metrics.jsonl") or _version(folder) or Version(0, 0, 0), run
                names = [name for name in names if name != "metrics.jsonl"]
            for path in (folder / name for name in names if name.endswith((".jsonl", ".jsonl.gz"))):
                if not (path.is_file() and (version := _version(path))):
                    continue
                saved = step_file(path) if folder.parent in trainings else None
                # A run may have thousands of training steps, so those are not read until one is opened.
                run = ListedRun(self._name(path)) if saved and saved.phase == "train" else self._file(path, version)
                if run and saved:
                    run = replace(run, training=trainings[folder.parent], step=saved.step, phase=saved.phase)
                if run:
                    yield path, version, run

    def _file(self, path: Path, version: Version) -> ListedRun | None:
        """Describe a file, or return None if it holds no episodes.

        Its first line is read only if that may have changed.
        """
        name = self._name(path)
        if known := self._found.get(name):
            _, old, run = known
            if old == version or (run.run_id and old.inode == version.inode and old.size < version.size):
                return run
        if self._others.get(path) != version and (first := _by_first_line(path, name)):
            return first
        self._others[path] = version
        return None

    def _name(self, path: Path) -> str:
        return _printable(path.relative_to(self._root).as_posix())


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with the names of its files. Links are followed, unless they would lead in a circle."""
    for place, inner, names in os.walk(root, followlinks=True):
        folder = Path(place)
        inner[:] = [name for name in inner if not name.startswith(".")]  # a training run keeps its drafts in one
        inner[:] = [name for name in inner if not _leads_back(folder / name)]
        yield folder, names


def _leads_back(path: Path) -> bool:
    return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)


def _by_first_line(path: Path, name: str) -> ListedRun | None:
    """Describe a file from its first line. Return None for JSON Lines that are not episodes."""
    line = b""
    try:
        lines = GrowingFile(path, name).added()
        assert lines is not None
        with closing(lines):
            line = next((line for line in lines if line.strip()), b"")
        episode = next(digests(name, [line]), None)
        return ListedRun(name, run_id=main_run_id(episode.run_id, episode.seat) if episode else None)
    except UsageError as error:
        with suppress(ValueError, RecursionError):
            fields = msgspec.json.decode(line.removeprefix(BOM_UTF8))
            if not isinstance(fields, dict) or not (isinstance(fields.get("format"), int) or "segments" in fields):
                return None
        return ListedRun(name, str(error))


def _training(folder: Path, name: str) -> ListedRun | None:
    """Describe a training folder, or return None if its `run.json` is another program's."""
    try:
        manifest = msgspec.json.decode((folder / "run.json").read_bytes(), type=dict[str, Any])
    except (OSError, ValueError, RecursionError) as error:
        return ListedRun(name, f"Cannot read {name}run.json: {error}.") if (folder / "metrics.jsonl").exists() else None
    if not isinstance(version := manifest.get("format"), int):
        return None
    newer = f"{name} is in format {version}. It was written by a newer tokengym: upgrade to read it."
    return ListedRun(name, newer if version > _TRAINING_FORMAT else None)


def _version(path: Path) -> Version | None:
    try:
        return Version.of(path.stat())
    except OSError:
        return None


def _printable(path: Path | str) -> str:
    return str(path).encode(errors="backslashreplace").decode()
