"""Measures the time and the memory that a command uses, in ways that the machine's other work does not change.

A process is given as its folder in a /proc.
"""

import contextlib
import os
import re
import time
from pathlib import Path

WATCH_SECONDS = 0.2
"""How often a command is measured."""


class Clock:
    """Counts a command's CPU time, and the time in which all of it sleeps. Waiting for a free core does not count."""

    def __init__(self) -> None:
        self._began = self._last_look = time.monotonic()
        self._computed = self._slept = 0.0
        self._queued: dict[Path, float] = {}
        """For each thread that was ever seen, the seconds that it has waited for a core."""

    @property
    def on_the_wall(self) -> float:
        return time.monotonic() - self._began

    def read(self, processes: list[Path]) -> float:
        """Return the seconds used so far. Where there is no /proc, the command seems asleep, so all time counts."""
        before = self._computed, sum(self._queued.values())
        ticks, is_asleep = 0, bool(processes)
        for process in processes:
            with contextlib.suppress(OSError):
                ticks += sum(map(int, _status(process)[11:15]))  # its own, and those of its children that have ended
                for thread in (process / "task").iterdir():
                    is_asleep &= _status(thread)[0] not in (b"R", b"D")
                    with contextlib.suppress(OSError):
                        self._queued[thread] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
        self._computed = max(self._computed, ticks / os.sysconf("SC_CLK_TCK"))
        queued, now = sum(self._queued.values()), time.monotonic()
        if is_asleep:
            # After a look that came late, a command that has run meanwhile may have fallen asleep only just now.
            has_run = before != (self._computed, queued)
            self._slept += min(now - self._last_look, 2 * WATCH_SECONDS) if has_run else now - self._last_look
        self._last_look = now
        # Sleep is only sampled, so the kernel's exact count of the time spent queueing puts a ceiling on it.
        return max(self._computed, min(self._computed + self._slept, self.on_the_wall - queued))


def holds_more_than(limit_bytes: int, processes: list[Path]) -> bool:
    """Say whether the processes together hold more memory than the limit. A page that they share counts once."""
    if sum(map(_resident_bytes, processes)) <= limit_bytes:  # this bound is far cheaper to read
        return False
    # The shares change as processes end, which can make one sum too high.
    return all(sum(map(_share_in_bytes, processes)) > limit_bytes for _ in range(2))


def family_of(pid: int) -> list[Path]:
    """Return a process of this machine and its descendants."""
    family = [Path(f"/proc/{pid}")]
    for process in family:
        with contextlib.suppress(OSError):
            for thread in (process / "task").iterdir():
                family += [Path("/proc", child) for child in (thread / "children").read_text().split()]
    return family


def _status(process: Path) -> list[bytes]:
    """Return the fields of `stat` that follow the program's name, which may hold anything."""
    fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
    if not fields:
        raise ProcessLookupError
    return fields


def _resident_bytes(process: Path) -> int:
    try:
        return int((process / "statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _share_in_bytes(process: Path) -> int:
    """Return a process's share of the pages that it uses. Pages of files are left out, since others share those too."""
    with contextlib.suppress(OSError):
        if sizes := re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", (process / "smaps_rollup").read_text(), re.M):
            return 1024 * sum(map(int, sizes))
    return _resident_bytes(process)
