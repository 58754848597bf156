"""Holds a sandbox's folder to its size limit, and tells a full folder from a full disk.

A full folder is the model's mistake, and a full disk is an outage. An ordinary user cannot set a quota, so the folder
is measured: after each command, and during one whenever the disk has lost enough space for the limit to be passed.
"""

import asyncio
import errno
import os
import subprocess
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


class DiskWatch:
    """Watches the folder during one command. `size` is the folder's, in bytes, as it was last measured."""

    def __init__(self, folder: Path, size: int, limit: int) -> None:
        self.size, self._folder, self._limit = size, folder, limit
        self.began_full = size > limit
        self._most = max(limit, size + _SLACK_BYTES) if self.began_full else limit
        self._free = self._least_free = _free_bytes(folder)
        self._room, self._lost = limit - size, 0
        self._require(_FULL_BYTES)

    async def is_past_limit(self) -> bool:
        """Say whether the running command has taken the folder past its limit. Raise DiskFull if the disk is full."""
        self._look_at_disk()
        if self.size + self._lost > self._most:
            self.size, self._lost = await asyncio.to_thread(_size_of, self._folder), 0
        if self.size <= self._most:
            self._require(_FULL_BYTES)
        return self.size > self._most

    async def checked(self, ran: Ran) -> Ran:
        """Return the ended command's result, marked if it met the limit. Raise DiskFull if it cannot be trusted."""
        self._look_at_disk()
        self.size = await asyncio.to_thread(_size_of, self._folder, may_unlock=True)
        if self.size > self._most or (self.size > self._limit and ran.status):
            return replace(ran, stopped=ran.stopped or "disk")
        if os.strerror(errno.ENOSPC).encode() in ran.output:
            self._require(self._room)
        self._require(min(_NEARLY_FULL_BYTES, self._room) if ran.status else 0)
        self._require(_FULL_BYTES)
        return ran

    def _look_at_disk(self) -> None:
        free = _free_bytes(self._folder)
        self._lost += max(self._free - free, 0)
        self._free, self._least_free = free, min(self._least_free, free)

    def _require(self, free_bytes: int) -> None:
        if self._least_free < free_bytes:
            raise DiskFull(
                f"The disk that holds {self._folder.parent} is nearly full: {self._least_free / MEGABYTE:.1f} MB could "
                "still be written. Free some space, or set TMPDIR to a folder on another disk."
            )


def _free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder.parent)
    is_out_of_files = disk.f_files > 0 and disk.f_favail < _FEWEST_FREE_FILES
    return 0 if is_out_of_files else disk.f_bavail * disk.f_frsize


def _size_of(folder: Path, may_unlock: bool = False) -> int:
    """Return the bytes that the folder takes on disk. With `may_unlock`, folders that cannot be read are opened up."""
    measured = subprocess.run(["du", "-sk", folder], env={"PATH": SYSTEM_PATH}, capture_output=True)
    if measured.returncode and may_unlock:
        subprocess.run(["chmod", "-R", "u+rX", folder], env={"PATH": SYSTEM_PATH}, capture_output=True)
        return _size_of(folder)
    return 1024 * int(measured.stdout.partition(b"\t")[0] or 0)
