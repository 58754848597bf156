"""The trajectory files at a path. A file is opened by a name from this list, and never by a path that a page sends."""

import threading
from pathlib import Path

from tokengym.errors import UsageError
from tokengym.sdk.report.digest import digests
from tokengym.server.viewer.index import Index

_KEPT_OPEN = 3


class Library:
    def __init__(self, path: Path) -> None:
        self._root = path.expanduser()
        self._paths: dict[str, Path] = {}
        self._open: dict[str, Index] = {}
        self._lock = threading.Lock()
        if not self.names():
            raise UsageError(f"{path} holds no trajectory file (*.jsonl or *.jsonl.gz).")
        first = self.open("")
        if not first.episodes:
            raise UsageError(first.problem or f"{path} holds no episodes.")

    def names(self) -> list[str]:
        """Newest first."""
        if self._root.is_dir():
            known = set(self._paths.values())
            found = [path for pattern in ("*.jsonl", "*.jsonl.gz") for path in self._root.rglob(pattern)]
            paths = [path for path in found if path in known or _holds_episodes(path)]
            paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
            self._paths = {_printable(path.relative_to(self._root)): path for path in paths}
        else:
            self._paths = {_printable(self._root.name): self._root}
        return list(self._paths)

    def open(self, name: str, *, refresh: bool = False) -> Index:
        """The first file if `name` is empty. With `refresh`, a file that has changed is read again."""
        name = name or next(iter(self._paths), "")
        if (path := self._paths.get(name)) is None:
            raise UsageError(f"There is no trajectory file named {name!r} here.")
        with self._lock:
            index = self._open.pop(name, None)
            if index is None or (refresh and index.is_stale()):
                try:
                    index = Index(path)
                except OSError as error:
                    raise UsageError(f"Cannot read {_printable(path)}: {error.strerror}.") from None
            self._open = dict([*self._open.items(), (name, index)][-_KEPT_OPEN:])
        return index


def _holds_episodes(path: Path) -> bool:
    """Task files and training logs are JSON Lines too."""
    try:
        return next(digests(path), None) is not None
    except UsageError:
        return False


def _printable(path: Path | str) -> str:
    return str(path).encode(errors="backslashreplace").decode()
