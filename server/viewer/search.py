"""Runs the viewer's searches a little with each request, so results show at once and none needs cancelling."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import cachetools

from tokengym.errors import UsageError
from tokengym.sdk.records.search import FileSearch, Match, Search, Within, decode_messages
from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.steps import StepFile, unsaved_steps
from tokengym.server.viewer.growing import GrowingFile, Version
from tokengym.server.viewer.query import label, task_text

Scope = Within | Literal["task"]
"""Where to search. `all` is the messages and what the list shows. A task's fields, with its answer, are only in
`task`."""

_SECONDS_A_REQUEST = 0.25
_BYTES_A_READ = 1 << 20


class Matches:
    """Finds where each episode of one file holds some text. The file may grow meanwhile."""

    def __init__(self, text: str, file: GrowingFile, episodes: Sequence[Digest]) -> None:
        self._text, self._search, self._file, self._episodes = text, Search(text), file, episodes
        self.searched = 0
        self.scopes: dict[int, frozenset[str]] = {}
        """The scopes that hold the text, by the number of each episode that has any."""
        self.counts = Counter[str]()
        self._of_tasks: dict[int, tuple[bool, bool]] = {}
        self._excerpts: dict[tuple[int, str], Match | None] = {}
        self._lock = threading.Lock()

    def advance(self) -> None:
        """Search on from where the last call stopped, for a short while."""
        deadline = time.monotonic() + _SECONDS_A_REQUEST
        with self._lock:
            while (first := self.searched) < len(self._episodes) and time.monotonic() < deadline:
                start, last = self._episodes[first].place.start, first
                while last + 1 < len(self._episodes) and self._episodes[last].place.stop - start < _BYTES_A_READ:
                    last += 1
                block = self._file.read(range(start, self._episodes[last].place.stop))
                for number in range(first, last + 1):
                    place = self._episodes[number].place
                    if scopes := self._scopes(self._episodes[number], block[place.start - start : place.stop - start]):
                        self.scopes[number] = _one_copy(frozenset(scopes))
                        self.counts.update(scopes)
                self.searched = last + 1

    def excerpt(self, number: int, scope: Scope) -> Match | None:
        """Return an episode's first match. One in the prompt is returned only if there is no other."""
        if (number, scope) not in self._excerpts:
            within = [] if scope == "task" else self._matches(self._file.read(self._episodes[number].place), scope)
            self._excerpts[number, scope] = min(within, key=lambda match: match.place == "prompt", default=None)
        return self._excerpts[number, scope]

    def _scopes(self, episode: Digest, line: bytes) -> set[str]:
        text, task = self._text.casefold(), id(episode.task)  # which a group shares
        if task not in self._of_tasks:
            self._of_tasks[task] = text in task_text(episode).casefold(), text in label(episode.task).casefold()
        in_task, in_label = self._of_tasks[task]
        candidate = self._search.candidate(line)
        scopes: set[str] = {match.place for match in self._matches(candidate)} if candidate else set()
        if candidate and "called" in scopes and self._matches(candidate, "arguments"):
            scopes.add("arguments")
        if scopes or in_label or _is_named(episode, text):
            scopes.add("all")
        return scopes | {"task"} if in_task else scopes

    def _matches(self, line: bytes, within: Within = "all") -> list[Match]:
        return [match for record in decode_messages([line]) for match in Search(self._text, within).matches(record)]


class Shares:
    """Counts, for each step of a training run, the episodes that a search finds."""

    def __init__(self) -> None:
        self._counts: cachetools.LRUCache[tuple[Path, Version, str, Within], tuple[int, int] | str]
        self._counts = cachetools.LRUCache(100_000)
        self._lock = threading.Lock()

    def describe(self, files: dict[str, StepFile], text: str, within: Within) -> dict[str, Any]:
        """Search some more files, and return the counts so far.

        It takes the last step first, and then halves the gaps, so that the curve's shape shows early.
        """
        search, deadline = Search(text, within), time.monotonic() + _SECONDS_A_REQUEST
        latest_first = list(files.items())[::-1]
        steps, problem, waiting = [], None, 0
        for _, (name, file) in sorted(enumerate(latest_first), key=lambda each: f"{each[0]:032b}"[::-1]):
            with self._lock, suppress(FileNotFoundError):  # A run deletes old steps.
                key = file.path, Version.of(file.path.stat()), text, within
                if key not in self._counts and time.monotonic() < deadline:
                    self._counts[key] = _count(file.path, search)
                if (counts := self._counts.get(key)) is None:
                    waiting += 1
                elif isinstance(counts, str):
                    problem = counts
                else:
                    steps.append((file.step, file.phase, name, *counts))
        rows = [dict(zip(("step", "phase", "file", "found", "searched"), step, strict=True)) for step in sorted(steps)]
        return {"steps": rows, "waiting": waiting, "problem": problem, "unsaved": unsaved_steps(files.values())}


def _count(path: Path, search: Search) -> tuple[int, int] | str:
    try:
        found = FileSearch(path, search)
        return sum(1 for _ in found), found.searched
    except UsageError as error:
        return str(error)


def _is_named(episode: Digest, text: str) -> bool:
    """Tell whether the text is in an episode's IDs, environment, error, group label or seat."""
    return (
        episode.task_id.casefold().startswith(text)
        or text in (episode.run_id.casefold(), episode.env.casefold())
        or text in f"{episode.error or ''}\n{episode.group_label or ''}\n{episode.seat or ''}".casefold()
    )


@lru_cache
def _one_copy(scopes: frozenset[str]) -> frozenset[str]:
    """Return one shared object for all equal sets, which saves memory in a large file."""
    return scopes
