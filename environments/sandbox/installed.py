"""Finds what a program of this machine needs in order to run in a sandbox, and nothing that merely lies near it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path


def with_installation(argv: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The words with whole paths, and the mounts for the program and for a script that is its first argument."""
    words, mounts = list(argv), []
    if found := shutil.which(words[0]):
        program = Path(found).absolute()
        # Python finds its virtual environment by the link, and some of the system's programs go by their name.
        if not (_is_virtual(program.parent.parent) or (_is_system(program) and _is_system(program.resolve()))):
            program = program.resolve()
        words[0], mounts = str(program), list(_installation(program))
    if words[1:] and os.path.isfile(words[1]):
        words[1] = os.path.abspath(words[1])
        mounts.append(Path(words[1]))
    return words, [path for path in dict.fromkeys(mounts) if not _is_system(path)]


def with_installation_in_image(argv: Sequence[str]) -> tuple[list[str], list[Path]]:
    """Do the same for a container. It has its own system programs, but may lack Node and the packages for it."""
    words, mounts = with_installation(argv)
    if (program := Path(words[0])).is_absolute() and "node_modules" in program.parts:
        words[0], mounts = str(place_in_image(program)), list(dict.fromkeys([*mounts, *_node_installation(program)]))
    elif _is_system(program):
        words[0] = argv[0]
    return words, mounts


def place_in_image(path: Path) -> Path:
    """Return where a container sees a path of the host's. One of the system's must not hide the image's own."""
    return Path(f"/run/host{path}") if _is_system(path) else path


def _node_installation(program: Path) -> Iterator[Path]:
    yield Path(*program.parts[: program.parts.index("node_modules") + 1])
    if node := shutil.which("node"):
        yield Path(node).resolve()


def _installation(program: Path) -> Iterator[Path]:
    prefix = program.parent.parent
    if _is_system(program):
        return
    if _is_virtual(prefix):
        yield prefix
        python = prefix / "bin" / "python"
        while python.is_symlink() and python.exists():
            if not (python := Path(os.path.normpath(python.parent / python.readlink()))).is_relative_to(prefix):
                yield from _installation(python)
    elif "node_modules" in program.parts:
        yield from _node_installation(program)
    else:
        yield prefix if any(prefix.glob("lib/python3*/os.py")) else program


def _is_virtual(prefix: Path) -> bool:
    return (prefix / "pyvenv.cfg").is_file()


def _is_system(path: Path) -> bool:
    return path.is_relative_to("/usr") or path.is_relative_to("/bin")
