"""Converts values that JSON cannot hold, such as arrays, dates and data frames, to values that it can.

An environment that plays in process then also plays when it is served.
"""

import datetime
import fractions
import os
from collections.abc import Iterable
from typing import Any

import msgspec

from tokengym.environments.core.images import is_picture, read_image

_BYTES = (bytes, bytearray, memoryview)
_SCALARS = (int, float, bool, type(None))


def plain(value: Any) -> Any:
    """Return a value as dicts, lists, numbers and valid text, or raise TypeError if it has no such form.

    A picture becomes a data URL, and other bytes are read as UTF-8.
    """
    kind = type(value)
    if kind is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        return {_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if is_picture(value):
        return read_image(value).url
    if isinstance(value, _BYTES):
        return bytes(value).decode(errors="replace")
    return plain(msgspec.to_builtins(value, builtin_types=_BYTES, enc_hook=simpler))


def simpler(value: Any) -> Any:
    """Convert a value that msgspec does not know to a simpler type. Its library is recognised without importing it."""
    kind, library = type(value).__name__, type(value).__module__.partition(".")[0]
    if kind in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if kind in ("datetime64", "timedelta64") or isinstance(value, datetime.timedelta | fractions.Fraction | complex):
        return None if str(value) == "NaT" else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "getbands"):  # a PIL image
        return read_image(value).url
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if library == "pandas" and kind in ("DataFrame", "Series"):
        return _from_pandas(value)
    if hasattr(value, "to_dicts"):  # a polars frame
        return value.to_dicts()
    if kind == "ndarray" and value.ndim and value.dtype.kind in "mM":
        return list(value)  # `tolist` would give nanoseconds
    if hasattr(value, "tolist"):
        return value.tolist()
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # a mapping, or a database's row
        return dict(value)
    if isinstance(value, Iterable) and library in ("builtins", "collections"):
        return list(value)
    if library in ("pandas", "pydantic", "pydantic_core", "ipaddress", "sympy"):  # a period, a URL, an expression
        return str(value)
    raise TypeError(f"it holds a {kind}")


def _from_pandas(table: Any) -> Any:
    """Convert a Series or a DataFrame. Its index is kept if it holds more than row numbers, as after a `groupby`."""
    numbered = table.index.names == [None] and table.index.dtype.kind == "i"
    if table.ndim == 1:
        return table.tolist() if numbered else table.to_dict()
    table = table if numbered else table.reset_index(allow_duplicates=True)
    return table.to_dict("records") if table.columns.is_unique else table.to_dict("split", index=False)


def _key(key: Any) -> Any:
    if type(key) is str and key.isascii():
        return key
    key = plain(key)
    return key if type(key) in (str, int) else msgspec.json.encode(key).decode()
