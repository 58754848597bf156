"""Makes a worker run the same code as its caller, with the same values.

The code of a script, of a notebook, or of a file that was loaded by its path is pickled whole. A worker imports all
other modules afresh, and would so miss a change such as `scoring.WEIGHT = 5`. So the values in the user's own modules
are copied over too. Installed packages are left alone. A value that cannot be copied, such as a lock or a model, stays
the worker's own.
"""

import contextlib
import enum
import functools
import importlib.abc
import importlib.machinery
import io
import os
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from tokengym.errors import SetupError

_lock = threading.Lock()
_loaded: dict[str, tuple[object, float | None]] = {}
_version = 0
_MOST_BYTES = 32 * 2**20
_DEEPEST = 3
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_NEVER_COPIED = (
    *("random.", "numpy.random.", "itertools."),  # every worker would repeat the same numbers
    *("torch.", "transformers.", "tokenizers.", "datasets.", "ray.", "tokengym.sdk.", "tokengym.testing."),
)
_CACHED_FUNCTION: Any = type(functools.cache(len))
_ADVICE = "Set it when its module is imported, make it in a function with functools.cache, or play without workers."

Path = tuple[str, ...]
"""The names that lead from a module to a value. Each is an attribute, or the key of a dict."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # msgspec leaves this on each dataclass or enum that it has read. It cannot be pickled, and is made again.
        if isinstance(value, type) and "__msgspec_cache__" in vars(value):
            delattr(value, "__msgspec_cache__")
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    """Pickle a value for a worker, together with any code of it that the worker could not import."""
    with _lock, contextlib.ExitStack() as stack, io.BytesIO() as file:
        for module in [module for name, module in sys.modules.copy().items() if name.startswith("_tokengym_env_")]:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file).dump(value)
        return file.getvalue()


def code_version() -> int:
    """Return a number that grows when a module is reloaded. An edit alone does not count, so a run keeps its code."""
    global _version
    follows_edits = "IPython.extensions.autoreload" in sys.modules  # which patches functions in place
    with _lock:
        for name, module in sys.modules.copy().items():
            if type(module) is ModuleType:  # a lazy one would load if it were read
                spec, edited = vars(module).get("__spec__"), _edited(module) if follows_edits else None
                then, _loaded[name] = _loaded.get(name, (spec, edited)), (spec, edited)
                _version += then[0] is not spec or then[1] not in (None, edited)
        return _version


def _edited(module: ModuleType) -> float | None:
    try:
        return os.path.getmtime(vars(module).get("__file__") or "")
    except OSError:
        return None


class Value(NamedTuple):
    """One value of a module, as it is sent to a worker."""

    pickled: bytes | None
    """None if it cannot be copied."""
    kind: str


class ModuleState(NamedTuple):
    file: str
    values: dict[Path, Value]


def capture_modules() -> dict[str, ModuleState]:
    """Return the values in the user's own modules, by module name."""
    modules = {name: module for name, module in sys.modules.copy().items() if _is_users(name, module)}
    return {name: ModuleState(module.__file__ or "", _values(module)) for name, module in modules.items()}


class ModuleFollower(importlib.abc.MetaPathFinder):
    """Gives a worker's modules the caller's values: at once if they are imported, and otherwise when they are."""

    def __init__(self) -> None:
        self._wanted: dict[str, ModuleState] = {}
        self._held: dict[str, dict[Path, Value]] = {}
        """The values that each module was last given. Only what differs is set again, so a worker's own caches
        survive."""
        self._has_changed = False
        self._replaced: dict[tuple[str, Path, Value], object] = {}
        """The functions and classes that were replaced. They are pickled by name, so no pickle can bring one back."""

    def follow(self, wanted: dict[str, ModuleState]) -> None:
        self._wanted = wanted
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in wanted.keys() & sys.modules.keys():
            self._update(sys.modules[name])
        for name in wanted.keys() & sys.modules.keys() if self._has_changed else ():
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, _CACHED_FUNCTION):  # it may hold results that came from the old values
                    value.cache_clear()
        self._has_changed = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._wanted:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            run_source = spec.loader.exec_module

            def run_and_update(module: ModuleType) -> None:
                run_source(module)
                self._held.pop(name, None)
                self._update(module)

            vars(spec.loader)["exec_module"] = run_and_update
        return spec

    def _update(self, module: ModuleType) -> None:
        name, wanted = module.__name__, self._wanted.get(module.__name__)
        if wanted is None:
            return
        if name not in self._held:
            self._held[name] = _values(module)
        held = self._held[name]
        for path, value in wanted.values.items():
            own = held.get(path)
            if value != own and not (own and _names_own_place(own, module, wanted.file)):
                self._set(module, path, value, own)
                held[path] = value
                self._has_changed = True

    def _set(self, module: ModuleType, path: Path, value: Value, own: Value | None) -> None:
        name = ".".join((module.__name__, *path))
        if value.pickled is None:
            if own is None or own.kind != value.kind:
                there = own.kind if own else "nothing"
                raise SetupError(
                    f"{name} holds {value.kind} here and {there} in a worker, and cannot be copied. {_ADVICE}"
                )
            return
        try:
            owner: Any = module
            for step in path[:-1]:
                owner = owner[step] if isinstance(owner, dict) else getattr(owner, step)
            if own and isinstance(old := _members(owner).get(path[-1]), type | FunctionType):
                self._replaced[module.__name__, path, own] = old
            new = self._replaced.get((module.__name__, path, value)) or pickle.loads(value.pickled)
            if isinstance(owner, dict):
                owner[path[-1]] = new
            else:
                setattr(owner, path[-1], new)
        except Exception as error:
            raise SetupError(f"{name} has changed, and cannot be set in a worker: {error!r}. {_ADVICE}") from error


def _names_own_place(own: Value, module: ModuleType, callers_file: str) -> bool:
    """Tell whether a worker's value holds its own folder, as one made from `__file__` does. Such a value must stay."""
    if module.__file__ == callers_file or own.pickled is None:
        return False
    own_folders = set((module.__file__ or "").split(os.sep)) - set(callers_file.split(os.sep))
    return any(os.fsencode(folder) in own.pickled for folder in own_folders)


def _is_users(name: str, module: object) -> bool:
    """Tell whether a module is the user's own, and not part of Python, of tokengym or of an installed package."""
    if type(module) is not ModuleType or name.startswith(("__", "_tokengym_env_", "tokengym.")) or name == "tokengym":
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and not file.startswith(_INSTALLED)


def _values(module: ModuleType) -> dict[Path, Value]:
    return dict(_walk((), module, module.__name__))


def _walk(path: Path, owner: object, module: str) -> Iterator[tuple[Path, Value]]:
    """Yield the values in `owner`.

    Go inside a class or function of this module, and an object that cannot be copied.
    """
    for name, value in _members(owner).items():
        pickled = _pickled(value)
        size = f" of {len(value)}" if isinstance(value, list | tuple | set | frozenset | dict) else ""
        yield (*path, name), Value(pickled, f"a {type(value).__name__}{size}")
        is_defined_here = isinstance(value, type | FunctionType) and value.__module__ == module
        is_users_object = _is_users(type(value).__module__, sys.modules.get(type(value).__module__))
        is_settings = isinstance(value, dict) and len(value) <= 100
        if len(path) < _DEEPEST and (is_defined_here or (pickled is None and (is_users_object or is_settings))):
            yield from _walk((*path, name), value, module)


def _members(owner: object) -> dict[str, object]:
    if isinstance(owner, FunctionType):
        return {name: getattr(owner, name) for name in ("__defaults__", "__kwdefaults__") if getattr(owner, name)}
    if isinstance(owner, enum.EnumType):
        return {}
    members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    return {
        name: value
        for name, value in dict(members).items()
        if isinstance(name, str) and not name.startswith(("__", "_abc_")) and not isinstance(value, ModuleType)
        if isinstance(value, FunctionType) or not (isinstance(owner, type) and hasattr(type(value), "__get__"))
    }


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError("It is too large.")
        return super().write(data)


class _ValuePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) and f"{type(value).__module__}.".startswith(_NEVER_COPIED):
            raise pickle.PicklingError("Each process keeps its own.")
        return super().reducer_override(value)


def _pickled(value: object) -> bytes | None:
    try:
        _ValuePickler(file := _SmallFile()).dump(value)
    except Exception:  # an object's own code decides what pickling it raises
        return None
    return file.getvalue()
