"""The steps that every grader of a sandbox's files shares: those of `code` and of Harbor's tasks.

The model may have replaced any program in its own sandbox. So what comes out of that is checked here, and a failure
there is the model's. In a clean sandbox, a failure is an EnvError.
"""

import asyncio
import contextlib
import hashlib
import hmac
import io
import json
import re
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from tokengym.environments.sandbox import Limits, Ran, Sandbox
from tokengym.environments.sandbox.base import MEGABYTE
from tokengym.errors import EnvError

Run: TypeAlias = Callable[..., Awaitable[Ran]]
"""A sandbox's `run`, which may have a user and a folder filled in."""

COPYING = Limits(seconds=120, output_bytes=64 * MEGABYTE)
SAME_EVERYWHERE = {
    "PYTHONHASHSEED": "0",  # or the order of a set of strings would change from run to run
    # Or numpy would start a thread for each core, and each would count against the limits.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Score(NamedTuple):
    share: float
    """The share of the tests that pass."""
    failure: str | None
    """Why the first test that fails does so."""


class Forfeit(Exception):
    """The model's work earns nothing, for the reason given."""


@contextlib.asynccontextmanager
async def closing(sandbox: Sandbox) -> AsyncIterator[Sandbox]:
    try:
        yield sandbox
    finally:
        await sandbox.close()


async def for_each(run: Run, command: str, paths: Iterable[str], limits: Limits = COPYING) -> Ran:
    """Run a command with these paths as its last arguments, however many there are. Its errors are not shown."""
    listed = b"".join(path.encode(errors="surrogateescape") + b"\0" for path in paths)
    return await run(f"xargs -0 -r {command} 2>/dev/null", stdin=listed, limits=limits)


async def pack(run: Run, paths: Sequence[str], *, max_mb: int, flags: str = "") -> bytes:
    """Return an archive of the model's work at these relative paths. What is missing or unreadable is left out."""
    limits = replace(COPYING, output_bytes=max_mb * MEGABYTE)
    ran = await for_each(run, f"tar -cf - {flags} --", paths, limits)
    if ran.stopped in ("output", "disk") or len(ran.output) > limits.output_bytes:
        raise Forfeit(f"The work to be tested is larger than {max_mb} MB.")
    try:
        if not ran.stopped:
            return await asyncio.to_thread(_only, set(map(PurePosixPath, paths)), ran.output, "--no-recursion" in flags)
    except (tarfile.TarError, ValueError, OverflowError):
        pass
    raise Forfeit(f"The work could not be copied: tar ended with status {ran.status}.")


def _only(paths: set[PurePosixPath], archive: bytes, is_exact: bool) -> bytes:
    """Return the archive without any member that could write to other paths than these, or those below them."""
    kept = io.BytesIO()
    links: set[PurePosixPath] = set()
    with (
        tarfile.open(fileobj=io.BytesIO(archive or bytes(1024)), mode="r:", ignore_zeros=True) as source,
        tarfile.open(fileobj=kept, mode="w", format=tarfile.GNU_FORMAT) as target,
    ):
        for member in source:
            path = PurePosixPath(member.name)
            is_asked_for = path in paths or (not is_exact and not paths.isdisjoint(path.parents))
            is_ordinary = member.type in (tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE)
            if is_asked_for and is_ordinary and ".." not in path.parts and links.isdisjoint(path.parents):
                if member.issym() or member.islnk():
                    links.add(path)
                target.addfile(member, source.extractfile(member) if member.isreg() else None)
    return kept.getvalue()


async def unpack(run: Run, archive: bytes) -> None:
    """Unpack the model's work in a clean sandbox. A file that the model has made impossible to copy is left out."""
    ran = await run(["tar", "-xf", "-"], stdin=archive, limits=COPYING)
    is_out_of_space = re.search(
        r"(No space left on device|quota exceeded|Wrote only \d+ of \d+ bytes)$", ran.text, re.M
    )
    if is_out_of_space or ran.status == 127 or ran.stopped in ("time", "memory"):
        raise EnvError(f"The repository could not be copied: {ran.text.strip()[-300:] or ran.stopped}")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


async def digests(run: Run, paths: Iterable[str]) -> dict[str, str]:
    """Return the `digest` of each of these files that exists."""
    ran = await for_each(run, "sha256sum --", paths)
    return {path: found for found, path in re.findall(r"^([0-9a-f]{64})  (.+)$", ran.text, re.M)}


async def require_unchanged(run: Run, before: dict[str, str]) -> None:
    """Raise Forfeit if any of the tests' files, given with its `digest`, has been edited."""
    for path, found in (await digests(run, before)).items():
        if found != before.get(path, found):
            raise Forfeit(f"{path} was edited while the tests ran.")


def signed_reports(ran: Ran, key: str) -> list[Any]:
    """Return a test runner's reports. Each is signed with its place in line, so that printing one does nothing."""
    reports: list[Any] = []
    for line in ran.text.splitlines():
        signature, _, report = line.partition(" ")
        if signature == hmac.new(key.encode(), f"{len(reports)} {report}".encode(), "sha256").hexdigest():
            reports.append(json.loads(report))
    return reports
