"""Finds, pulls or builds a container's image, once, however many episodes and processes ask for it.

An image that is made here is named after everything that went into it, so a later run finds it, and a change makes a
new one.
"""

import asyncio
import hashlib
import os
import re
import stat
from collections.abc import Awaitable, Callable
from functools import lru_cache
from pathlib import Path

import msgspec
from cachetools import TTLCache
from msgspec import Struct

from tokengym.environments.sandbox import locks
from tokengym.environments.sandbox.engine import ContainerEngine
from tokengym.errors import EnvError, UsageError

_PULL_SECONDS = 1800.0
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:\s+AS\s+(\S+))?", re.I | re.M)
_SYNTAX = re.compile(r"^[ \t]*(?:#|//)\s*syntax\s*=.*|\A\s*\{.*", re.I | re.M)
"""Names a program that Docker downloads, to carry out the build. A file that is JSON can name one too."""
_INSTRUCTION = re.compile(r"\s*(?:ONBUILD\s+)?(ADD|RUN)((?:\s+--\S*)*)(\s.*)", re.I)


class Dockerfile(Struct, frozen=True):
    """An image to build from a folder. It is built again only when the folder's files or its base image change."""

    folder: str | os.PathLike[str]
    """The build context: the folder that holds the Dockerfile and the files that it copies."""
    file: str = "Dockerfile"
    """The Dockerfile's path in that folder."""
    network: bool = False
    """Whether the build may use the network. A base image that is missing is pulled either way."""
    seconds: float = 600.0
    """The build's time limit."""


class ImageConfig(Struct, rename="pascal"):
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | None = None
    volumes: dict[str, object] | None = None


class ContainerImage(Struct, rename="pascal"):
    """What the engine reports about an image."""

    id: str
    config: ImageConfig = msgspec.field(default_factory=ImageConfig)


_known: TTLCache[tuple[tuple[str, ...], str], ContainerImage] = TTLCache(maxsize=4096, ttl=60)


async def image_of(engine: ContainerEngine, source: str | Dockerfile) -> ContainerImage:
    """Return the image that has this name or that this Dockerfile builds."""
    if isinstance(source, str):
        if not re.fullmatch(r"\w[\w.:/@-]*", source):
            raise UsageError(f"{source[:200]!r} is not the name of an image. To build one, pass Dockerfile(folder).")
        return await _found_or_made(engine, source, lambda: engine.call("pull", source, seconds=_PULL_SECONDS))
    folder = Path(source.folder).absolute()
    try:
        text = (folder / source.file).read_text(encoding="utf-8-sig", errors="replace")
        content = await asyncio.to_thread(_content_of, folder)
        if not source.network and (line := line_that_downloads(folder / source.file)):
            raise UsageError(f"{folder / source.file} needs `network=True`, since {line!r} may download something.")
    except OSError as error:
        raise UsageError(f"An image cannot be built from {folder}: {error}") from None
    stages = _FROM.findall(text)
    own_names = {"scratch", *(name.lower() for _, name in stages)}
    bases = [
        (await image_of(engine, base)).id for base, _ in stages if base.lower() not in own_names and "$" not in base
    ]

    async def build(name: str) -> None:
        flags = ["--force-rm", *([] if source.network else ["--network=none", *engine.without_proxies("--build-arg")])]
        if engine.is_podman:
            flags.append("--format=docker")  # the other format has no SHELL instruction
        words = *flags, f"--tag={name}", f"--file={folder / source.file}", str(folder)
        try:
            await engine.build(*words, seconds=source.seconds)
        except EnvError as error:
            offline = "" if source.network else ", with no network,"
            raise EnvError(f"The image in {folder}{offline} cannot be built. {error}") from None

    return await made_once(engine, locks.digest(content, text, bases, source.network), build)


def line_that_downloads(dockerfile: Path) -> str:
    """Return a line that could reach the network in spite of `--network=none`, which binds only a plain RUN."""
    text, instruction = dockerfile.read_bytes().decode("utf-8-sig", errors="replace"), ""
    if directive := _SYNTAX.search(text):
        return directive[0].strip()[:200]
    # Engines differ on where an instruction begins, so each line is taken for a beginning, with those that continue it.
    for line in map(str.rstrip, reversed(text.split("\n"))):
        if line and not line.lstrip().startswith("#"):
            instruction = line[:-1] + instruction if line[-1] in "\\`" else line
            if found := _INSTRUCTION.match(instruction):
                name, flags, words = found.groups()
                if name.upper() == "ADD":  # an address has a colon, and a variable or an escape could hide one
                    downloads = re.search(r"[:$\\]", " ".join(words.replace(",", " ").split()[:-1]))
                else:
                    downloads = re.search("--network=(?!none|default)", re.sub(r"[\"'\\]", "", flags and flags + words))
                if downloads:
                    return instruction.strip()[:200]
    return ""


async def made_once(engine: ContainerEngine, key: str, make: Callable[[str], Awaitable[object]]) -> ContainerImage:
    """Return the image for `key`. If there is none, `make` is called with the name to give it."""
    name = f"localhost/tokengym:{key}"
    return await _found_or_made(engine, name, lambda: make(name))


def forget_images() -> None:
    """Ask the engine afresh from now on, since an image may have been removed."""
    _known.clear()


async def _found_or_made(engine: ContainerEngine, name: str, make: Callable[[], Awaitable[object]]) -> ContainerImage:
    key = engine.words, name
    if image := _known.get(key):
        return image
    async with locks.making(f"image-{locks.digest(engine.is_podman, name)}"):
        if not (image := _known.get(key)):
            try:
                report = await engine.ask(["image", "inspect", name], ".")
            except EnvError as error:
                if not re.search("no such image|image not known", str(error), re.I):
                    raise
                await make()
                report = await engine.ask(["image", "inspect", name], ".")
            image = _known[key] = msgspec.convert(report, ContainerImage)
    return image


def _content_of(folder: Path) -> list[tuple[str, int, str]]:
    """Return the name, the mode and a hash of everything in a folder."""
    content = []
    for path in sorted(folder.rglob("*")):
        found, summary = path.lstat(), ""
        if stat.S_ISREG(found.st_mode):
            summary = _hash_of(path, found.st_size, found.st_ctime_ns)
        elif stat.S_ISLNK(found.st_mode):
            summary = os.readlink(path)
        content.append((str(path.relative_to(folder)), found.st_mode, summary))
    return content


@lru_cache(maxsize=65536)
def _hash_of(path: Path, size: int, changed: int) -> str:
    """The size and the time of the last change are there for the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
