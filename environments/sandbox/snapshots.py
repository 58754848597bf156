"""Keeps what a set-up script left in a workspace, so that the task's other sandboxes can copy it.

A snapshot is one tar file, which all of a user's processes can read. It lasts while the process that made it does, and
each process keeps only its latest few. Opening a file is atomic, so a snapshot can be deleted while it is being read.
"""

import asyncio
import atexit
import os
import subprocess
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from tokengym.environments.sandbox import locks, watchdog
from tokengym.errors import EnvError

_MOST_KEPT = 64
_kept: deque[tuple[int, Path]] = deque()


async def set_up_once(key: str, folder: Path, names: Sequence[str], set_up: Callable[[], Awaitable[None]]) -> None:
    """Call `set_up` to fill the subfolders `names` of `folder`, or else copy what an earlier call for `key` left."""
    path = locks.shared_folder() / f"set-up-{key}.tar"
    async with locks.making(f"set-up-{key}"):
        try:
            snapshot = path.open("rb")
        except FileNotFoundError:
            await set_up()
            await asyncio.to_thread(_save, folder, names, path)
            return
    await asyncio.to_thread(_restore, folder, names, snapshot)


def _save(folder: Path, names: Sequence[str], path: Path) -> None:
    unfinished = folder / "own" / "snapshot.tar"
    _tar(["--format=posix", "-cf", str(unfinished), "-C", str(folder), *names])
    watchdog.watch(str(path))
    unfinished.rename(path)
    _kept.append((os.getpid(), path))
    _delete_all_but(_MOST_KEPT)


def _restore(folder: Path, names: Sequence[str], snapshot: BinaryIO) -> None:
    with snapshot:
        for name in names:
            watchdog.delete(str(folder / name))
        _tar(["--numeric-owner", "-xpf", "-", "-C", str(folder)], snapshot)


def _tar(words: list[str], stdin: BinaryIO | None = None) -> None:
    done = subprocess.run(["tar", *words], stdin=stdin, env={"PATH": watchdog.SYSTEM_PATH}, capture_output=True)
    if done.returncode:
        raise EnvError(
            f"The result of the sandbox's set-up cannot be copied: {done.stderr.decode(errors='replace'):.500}"
        )


@atexit.register
def _delete_all_but(count: int = 0) -> None:
    while len(_kept) > count:
        owner, path = _kept.popleft()
        if owner == os.getpid():
            path.unlink(missing_ok=True)
            watchdog.forget(str(path))
