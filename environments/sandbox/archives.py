"""Packs folders into tar archives and unpacks them, on the host's side of a copy.

Inside the sandbox, its own `tar` does the work, so a link that the model has made leads to nothing of the host's. An
archive that comes out is the model's work, and is not trusted.
"""

import io
import os
import shutil
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from tokengym.errors import UsageError

_MOST_ENTRIES = 1_000_000


def checked_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if not _is_inside(name) or not path.parts:
        raise UsageError(f"{name[:200]!r} is not the relative path of a file inside the workspace.")
    return path


def as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def pack_folder(folder: Path) -> bytes:
    """Pack what a folder holds. A link stays a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
    return packed.getvalue()


def pack_files(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def unpack(packed: bytes, folder: Path, most_bytes: int) -> None:
    """Unpack into an empty folder. Devices, pipes, set-user-ID bits and links that lead outside are left out.

    Links are made last, so that nothing is ever written through one. Raises OSError for an archive that is broken.
    """
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
            entries = [entry for entry in archive if PurePosixPath(entry.name).parts]
            if len(entries) > _MOST_ENTRIES or not all(_is_inside(entry.name) for entry in entries):
                raise OSError("the archive has too many entries, or one that lies outside the folder")
            for entry in entries:
                path = folder / entry.name
                (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if (entry.isfile() or entry.islnk()) and (source := archive.extractfile(entry)):
                    if (most_bytes := most_bytes - source.seek(0, os.SEEK_END)) < 0:
                        raise OSError("the files are larger than `max_mb`")
                    source.seek(0)
                    with path.open("wb") as sink:
                        shutil.copyfileobj(source, sink)
                    path.chmod(entry.mode & 0o777)
            _make_links([entry for entry in entries if entry.issym()], folder)
            for entry in reversed(entries):
                if entry.isdir():
                    (folder / entry.name).chmod(entry.mode & 0o777 | 0o700)
    except (tarfile.TarError, KeyError, ValueError, RecursionError) as error:
        raise OSError(f"the archive is broken ({error!s:.100})") from None


def _make_links(entries: list[tarfile.TarInfo], folder: Path) -> None:
    made = []
    try:
        for entry in entries:
            if not os.path.isabs(entry.linkname):
                (folder / entry.name).symlink_to(entry.linkname)
                made.append(folder / entry.name)
    finally:
        # One link may lead through another, so only the whole set shows where each of them ends.
        for link in [link for link in made if not _ends_inside(link, folder)]:
            link.unlink()


def _ends_inside(link: Path, folder: Path) -> bool:
    try:
        return link.resolve(strict=True).is_relative_to(folder.resolve())
    except (OSError, RuntimeError):
        return False


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or "\0" in name)
