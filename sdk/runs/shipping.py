"""Gets the caller's code to other processes, and says when the code that they hold is no longer the caller's.

A script's and a notebook's code travels whole, as does a file that was loaded by its path. Other modules are imported,
and `module_state` then gives them the caller's values.
"""

import contextlib
import io
import os
import sys
import threading
from types import ModuleType
from typing import Any

import cloudpickle

_lock = threading.Lock()
_loaded: dict[str, tuple[object, float | None]] = {}
_version = 0


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # msgspec leaves this on each dataclass or enum that it has read. It cannot be pickled, and is made again.
        if isinstance(value, type) and "__msgspec_cache__" in vars(value):
            delattr(value, "__msgspec_cache__")
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    with _lock, contextlib.ExitStack() as stack, io.BytesIO() as file:
        for module in [module for name, module in sys.modules.copy().items() if name.startswith("_tokengym_env_")]:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file).dump(value)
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
