"""Lists one trajectory file's episodes, even while it is being written. An episode is decoded only when it is opened.

An episode has a number, which is valid until the file is rewritten, and an `Address`, which always is.
"""

import math
import secrets
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import cachetools
from msgspec import Struct

from tokengym.errors import UsageError
from tokengym.sdk.records.files import decode
from tokengym.sdk.records.search import decode_messages
from tokengym.sdk.records.stored_images import StoredImages
from tokengym.sdk.records.trajectory import Trajectory, main_run_id
from tokengym.sdk.report.behaviour import sample_to_read
from tokengym.sdk.report.digest import Digest, digests
from tokengym.sdk.report.summary import Report, summarize
from tokengym.server.viewer.growing import GrowingFile
from tokengym.server.viewer.query import Selection, label, won
from tokengym.server.viewer.search import Matches

PAGE = 100
_CHEAP_SECONDS = 0.1
_ROW = ("group", "group_label", "sample", "seat", "reward", "stop_reason", "turns", "tokens", "sampled_tokens")


class Address(Struct, frozen=True):
    """Identifies an episode in a link."""

    run: str
    """The main seat's run ID."""
    group: int
    sample: int
    seat: str = ""
    copy: int = 0
    """Tells apart lines that agree in all the rest, as when a client gave one sample's number twice."""


class Index:
    """The episodes of one file, which a background thread reads."""

    def __init__(self, path: Path, name: str) -> None:
        self.name, self.file = name, GrowingFile(path, name)
        self.episodes: list[Digest] = []
        self.further_seats = 0
        self.loading = self.is_caught_up = False
        self.problem: str | None = None
        """Why reading stopped early. The episodes before that place are still listed."""
        self.abandoned = False
        self._id = secrets.token_hex(4)
        self._runs: dict[str, int] = {}
        self._order: list[tuple[int, int, int, str, int]] = []
        """Each episode's run, group, sample, seat and number, sorted. The file itself has them in the order they
        ended."""
        self._images = StoredImages(path)
        self._searches: cachetools.LRUCache[str, Matches] = cachetools.LRUCache(4)
        self._last_opened: tuple[int, Trajectory] | None = None
        """The episode that was decoded last. It is kept because the page asks for each of its images separately."""
        self._last_match: tuple[tuple[Selection, int], list[int]] | None = None
        self._report: Report | None = None
        self._reported, self._report_due = 0, 0.0
        self._lock = threading.Lock()
        self._has_page = threading.Event()

    @property
    def version(self) -> str:
        return f"{self._id}-{len(self.episodes)}"

    def follow(self) -> None:
        """Read what has been added to the file. This returns after one page, and the rest is read in the background.

        It raises `Rewritten` if the earlier lines have changed.
        """
        with self._lock:
            if not self.loading and (lines := self.file.added()):
                self.loading, self._has_page = True, threading.Event()
                threading.Thread(target=self._read, args=(lines, self._has_page), daemon=True).start()
            has_page = self._has_page
        has_page.wait()

    def report(self) -> Report | None:
        """Return the file's report. That of a large file may lag, so that at most a tenth of the time goes into it."""
        count, started = len(self.episodes), time.monotonic()
        if count != self._reported and self.is_caught_up and started >= self._report_due:
            self._report_due = math.inf
            try:
                self._report, self._reported = summarize(self.episodes[:count]), count
            finally:
                cost = time.monotonic() - started
                self._report_due = started + 10 * cost if cost > _CHEAP_SECONDS else 0.0
        return self._report

    def matching(self, query: Selection) -> list[int]:
        """Return the numbers of the episodes that `query` keeps, in its order."""
        key = query, len(self._order)
        if not (last := self._last_match) or last[0] != key:
            last = self._last_match = key, query.of(self.episodes, self._numbers())
        return last[1]

    def search(self, text: str) -> Matches:
        """Go on with the search for `text`, or begin it."""
        with self._lock:
            matches = self._searches.setdefault(text, Matches(text, self.file, self.episodes))
        matches.advance()
        return matches

    def find(self, address: Address) -> int | None:
        copies = self._numbers(self._runs.get(address.run, -1), address.group, address.sample, address.seat)
        return copies[address.copy] if 0 <= address.copy < len(copies) else None

    def row(self, number: int) -> dict[str, Any]:
        episode = self.episodes[number]
        copy = self._numbers(*self._place(number)).index(number)
        # As text, since a page would round a large number.
        address = (
            main_run_id(episode.run_id, episode.seat),
            str(episode.group),
            str(episode.sample),
            episode.seat or "",
            str(copy or ""),
        )
        return {name: getattr(episode, name) for name in (*_ROW, "malformed_calls", "on_policy")} | {
            "number": number,
            "address": dict(zip(Address.__struct_fields__, address, strict=True)),
            "task": label(episode.task) or episode.task_id,
            "won": won(episode),
        }

    def seats_of(self, number: int) -> list[int]:
        """Return the numbers of all the seats' records of an episode, or none if it has only the main seat."""
        lines = self._numbers(*self._place(number)[:3])
        return lines if any(self.episodes[line].seat for line in lines) else []

    def group_of(self, number: int) -> list[int]:
        """Return the numbers of the records that share a baseline with this one: the same seat in the same group."""
        seat = self.episodes[number].seat
        return [other for other in self._numbers(*self._place(number)[:2]) if self.episodes[other].seat == seat]

    def advantage(self, number: int) -> float | None:
        reward = self.episodes[number].reward
        others = [self.episodes[other].reward for other in self.group_of(number) if other != number]
        scored = [other for other in others if other is not None]
        return None if reward is None or not scored else sum(reward - other for other in scored) / len(scored)

    def trajectory(self, number: int) -> Trajectory:
        if (last := self._last_opened) and last[0] == number:
            return last[1]
        digest = self.episodes[number]
        try:
            episode = decode(self.file.read(digest.place), self._images)
        except UsageError as error:
            raise UsageError(f"Group {digest.group}, sample {digest.sample} cannot be read. {error}") from None
        if (episode.run_id, episode.group, episode.sample) != (digest.run_id, digest.group, digest.sample):
            raise UsageError(f"{self.name} was rewritten while it was being read.")
        self._last_opened = number, episode
        return episode

    def sample_of_messages(self, episodes: list[Digest]) -> Iterator[Trajectory]:
        """Yield those of `episodes` whose behaviour is compared."""
        return decode_messages(self.file.read(episodes[number].place) for number in sample_to_read(episodes))

    def _read(self, lines: Generator[bytes, None, None], has_page: threading.Event) -> None:
        problem = None
        try:
            with closing(lines):
                found = digests(self.name, lines, self.file.lines + 1, self.file.offset, self._images)
                for count, episode in enumerate(found):
                    if self.abandoned:
                        return
                    self._add(episode)
                    if count == PAGE:
                        has_page.set()
        except UsageError as error:
            problem = str(error)
        finally:
            self.problem, self.is_caught_up, self.loading = problem, True, False
            has_page.set()

    def _add(self, episode: Digest) -> None:
        with self._lock:
            number = len(self.episodes)
            self._runs.setdefault(main_run_id(episode.run_id, episode.seat), len(self._runs))
            self.episodes.append(episode)
            self.further_seats += bool(episode.seat)
            insort(self._order, (*self._place(number), number))

    def _place(self, number: int) -> tuple[int, int, int, str]:
        episode = self.episodes[number]
        return self._runs[main_run_id(episode.run_id, episode.seat)], episode.group, episode.sample, episode.seat or ""

    def _numbers(self, *prefix: int | str) -> list[int]:
        """Return the numbers of the episodes whose run, group, sample and seat begin with `prefix`, in order."""
        with self._lock:
            start = bisect_left(self._order, prefix)
            end = bisect_left(self._order, True, start, key=lambda place: place[: len(prefix)] != prefix)
            places = self._order[start:end]
        return [place[-1] for place in places]
