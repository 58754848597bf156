"""Holds a sandbox's folder to its size limit, and tells a full folder from a full disk.

A full folder is the model's mistake, and a full disk is an outage. An ordinary user cannot set a quota, so the folder
is measured whenever the disk has lost enough space for the limit to be passed.
"""

import errno
import os
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from tokengym.environments.sandbox.base import MEGABYTE, Ran
from tokengym.environments.sandbox.watchdog import SYSTEM_PATH
from tokengym.errors import EnvError

_FULL_BYTES = MEGABYTE
"""With less than this free, no command's result is trusted."""
_NEARLY_FULL_BYTES = 64 * MEGABYTE
"""With less than this free, a command's failure is not trusted. It may have deleted what it could not finish."""
_FEWEST_FREE_FILES = 64
_SLACK_BYTES = 64 * 1024
"""Deleting or renaming files can make a folder a little larger."""


class DiskFull(EnvError):
    """The machine's disk is too full for a command's result to be trusted."""


class Disk:
    """Keeps track of how many bytes a sandbox's files take.

    Args:
        place: A folder on the disk that holds them.
        measure: Returns their size.
        remedy: Tells the user how to move to another disk.
    """

    def __init__(self, place: Path, limit: int, measure: Callable[[], Awaitable[int]], remedy: str) -> None:
        self.place, self.limit, self.remedy, self._measure = place, limit, remedy, measure
        self.size = 0
        """As it was last measured."""
        self._free: int | None = None
        self._lost = 0

    def free_bytes(self) -> int:
        """Return the disk's free space, and note how much it has lost since the last look."""
        disk = os.statvfs(self.place)
        is_out_of_files = disk.f_files > 0 and disk.f_favail < _FEWEST_FREE_FILES
        free = 0 if is_out_of_files else disk.f_bavail * disk.f_frsize
        self._lost += max((self._free or 0) - free, 0)
        self._free = free
        return free

    async def measure_if_above(self, size: int) -> None:
        """Measure the files, unless the disk has lost too little space for them to have passed `size`."""
        if self.size + self._lost > size:
            await self.measure()

    async def measure(self) -> None:
        lost = self._lost
        self.size = await self._measure()
        self._lost = max(self._lost - lost, 0)


class DiskWatch:
    """Watches a sandbox's files during one command."""

    def __init__(self, disk: Disk) -> None:
        self._disk, self._room = disk, disk.limit - disk.size
        self.began_full = disk.size > disk.limit
        self._most = disk.size + _SLACK_BYTES if self.began_full else disk.limit
        self._least_free = disk.free_bytes()
        self._require(_FULL_BYTES)

    async def is_past_limit(self) -> bool:
        """Say whether the running command has taken the files past their limit. Raise DiskFull if the disk is full."""
        self._least_free = min(self._least_free, self._disk.free_bytes())
        await self._disk.measure_if_above(self._most)
        if self._disk.size <= self._most:
            self._require(_FULL_BYTES)
        return self._disk.size > self._most

    async def checked(self, ran: Ran) -> Ran:
        """Return the ended command's result, marked if it met the limit. Raise DiskFull if it cannot be trusted."""
        self._least_free = min(self._least_free, self._disk.free_bytes())
        await self._disk.measure_if_above(self._disk.limit)
        if self._disk.size > self._most or (self._disk.size > self._disk.limit and ran.status):
            return replace(ran, stopped=ran.stopped or "disk")
        if os.strerror(errno.ENOSPC).encode() in ran.output:
            self._require(self._room)
        self._require(min(_NEARLY_FULL_BYTES, self._room) if ran.status else 0)
        self._require(_FULL_BYTES)
        return ran

    def _require(self, free_bytes: int) -> None:
        if self._least_free < free_bytes:
            raise DiskFull(
                f"The disk that holds {self._disk.place} is nearly full: {self._least_free / MEGABYTE:.1f} MB could "
                f"still be written. Free some space, or {self._disk.remedy}."
            )


def size_of(folder: Path) -> int:
    """Return the bytes that the folder takes on disk. Folders that cannot be read are opened up."""
    measured = subprocess.run(["du", "-sk", folder], env={"PATH": SYSTEM_PATH}, capture_output=True)
    if b"Permission denied" in measured.stderr:
        subprocess.run(["chmod", "-R", "u+rX", folder], env={"PATH": SYSTEM_PATH}, capture_output=True)
        measured = subprocess.run(["du", "-sk", folder], env={"PATH": SYSTEM_PATH}, capture_output=True)
    return 1024 * int(measured.stdout.partition(b"\t")[0] or 0)
