"""Measures the time and the memory that a command uses, in ways that the machine's other work does not change.

A process is given as its folder in a /proc.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from tokengym.errors import EnvError

WATCH_SECONDS = 0.2
"""How often a command is measured."""
_LONGEST_WAIT_SECONDS = 300.0


class Clock:
    """Counts a command's CPU time, and the time in which all of it sleeps. Waiting for a free core does not count.

    A command that was given several `cores` is counted once for the work that it does on them at the same time.
    """

    def __init__(self, cores: float = 1) -> None:
        self._cores = cores
        self._began = self._last_look = time.monotonic()
        self._computed = self._slept = 0.0
        self._queued: dict[Path, float] = {}
        """For each thread that was ever seen, the seconds that it has waited for a core."""

    @property
    def on_the_wall(self) -> float:
        return time.monotonic() - self._began

    def is_past(self, seconds: float, processes: list[Path]) -> bool:
        """Say whether the command has used up its time. Raise EnvError if it has waited far too long for a core."""
        if self._read(processes) > seconds:
            return True
        if self.on_the_wall > _LONGEST_WAIT_SECONDS + 10 * seconds:
            raise EnvError(
                f"This machine is too busy: in {self.on_the_wall:.0f} s, a command did not get the {seconds:g} s that "
                "it may use. Lower `concurrency`."
            )
        return False

    def _read(self, processes: list[Path]) -> float:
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
        return max(self._computed / self._cores, min(self._computed + self._slept, self.on_the_wall - queued))


def holds_more_than(limit_bytes: int, processes: list[Path]) -> bool:
    """Say whether the processes together hold more memory than the limit. A page that they share counts once."""
    if sum(map(_resident_bytes, processes)) <= limit_bytes:  # this bound is far cheaper to read
        return False
    # The shares change as processes end, which can make one sum too high.
    return all(sum(map(_share_in_bytes, processes)) > limit_bytes for _ in range(2))


def find_process(token: str, own_number: int) -> Path | None:
    """Find the process that has `token` among its arguments, and is known as `own_number` inside its sandbox."""
    for process in _all_processes():
        with contextlib.suppress(OSError):
            if token.encode() in (process / "cmdline").read_bytes() and number_inside(process) == own_number:
                return process
    return None


def number_inside(process: Path) -> int:
    """Return the number that a process has inside its sandbox, or 0 if it has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^NSpid:.*\t(\d+)$", (process / "status").read_bytes(), re.M):
            return int(found[1])
    return 0


def neighbours_of(first: Path) -> list[Path]:
    """Return the other live processes in the container whose first process is given."""
    found, groups = [], (first / "cgroup").read_bytes()
    for process in _all_processes():
        with contextlib.suppress(OSError):
            if process != first and (process / "cgroup").read_bytes() == groups and is_alive(process):
                found.append(process)
    return found


def is_alive(process: Path) -> bool:
    with contextlib.suppress(OSError):
        # A process whose first thread has ended looks dead, while its other threads run on.
        return _status(process)[0] != b"Z" or len(os.listdir(process / "task")) > 1
    return False


def _all_processes() -> list[Path]:
    return [Path("/proc", name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []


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
