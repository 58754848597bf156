"""Imports what a user names as `module:name` or `file.py:name`."""

import importlib
import importlib.machinery
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from tokengym.errors import UsageError, unknown_name


def import_named(target: str) -> Any:
    """Return what `module:name` or `file.py:name` stands for."""
    module_name, _, wanted = target.rpartition(":")
    try:
        module = _import_file(Path(module_name)) if module_name.endswith(".py") else _import_module(module_name)
    except Exception as error:
        raise UsageError(f"Cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    if not hasattr(module, wanted):
        names = [name for name, value in vars(module).items() if callable(value)]
        raise unknown_name(f"name in {module.__file__}:", wanted, names)
    return getattr(module, wanted)


def _import_module(name: str) -> ModuleType:
    # Console scripts do not have the working directory on their path, as `python` does.
    if not name.startswith("tokengym.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import a file under its own name where that leads to it, and otherwise under one that no other module has."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"no such file as {path}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    name = f"_tokengym_env_{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)  # before it runs, as dataclasses demand
        module.__file__ = str(path)
        try:
            importlib.machinery.SourceFileLoader(name, str(path)).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
