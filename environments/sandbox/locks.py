"""Locks that hold across all of a user's processes on this machine. The kernel frees those of a process that dies."""

import asyncio
import contextlib
import hashlib
import os
import sys
import tempfile
import time
import weakref
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from tokengym.errors import EnvError

if sys.platform != "win32":
    import fcntl

_RETRY_SECONDS = 0.05
_queues: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


def digest(*parts: object) -> str:
    """Return a name that depends on all the parts, and is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def shared_folder() -> Path:
    """Return the folder that this user's processes share."""
    folder = Path(tempfile.gettempdir(), f"tokengym-shared-{os.geteuid()}").absolute()
    folder.mkdir(0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.geteuid() or found.st_mode & 0o077:
        raise EnvError(f"{folder} is open to other users. Delete it, or set TMPDIR to another folder.")
    return folder


@contextlib.asynccontextmanager
async def one_of(count: int, name: str) -> AsyncIterator[BinaryIO]:
    """Wait until fewer than `count` hold a lock of this name, and hold one. This gives the lock's file."""
    # Only the first in this process's queue looks at the files, so a long queue costs nothing.
    async with _queues.setdefault((asyncio.get_running_loop(), name), asyncio.Lock()):
        while not (file := _take(count, name)):
            await asyncio.sleep(_RETRY_SECONDS)
    with file:
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough, if a forked child has the file too


@contextlib.asynccontextmanager
async def making(name: str) -> AsyncIterator[None]:
    """Be the only one who makes something. If that fails, those who were waiting get the error and do not try too."""
    began = time.time()
    async with one_of(1, name) as file:
        file.seek(0)
        failed_at, _, failure = file.read().decode().partition(" ")
        if failure and float(failed_at) >= began:
            raise EnvError(failure)
        file.truncate(0)
        try:
            yield
        except EnvError as error:
            file.write(f"{time.time()} {error}".encode(errors="replace"))
            raise
        Path(file.name).unlink(missing_ok=True)  # or there would be a file for each task that was ever played


def _take(count: int, name: str) -> BinaryIO | None:
    folder = shared_folder()
    for number in range(count):
        file = open(folder / f"{name}.{number}.lock", "a+b", buffering=0)  # noqa: SIM115
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:  # its last holder may have deleted it since it was opened
                return file
        file.close()
    return None
