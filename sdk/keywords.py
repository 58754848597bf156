"""Reads keyword arguments into a struct of options, so that a wrong name or value is a UsageError that names it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokengym.errors import UsageError, unknown_name

S = TypeVar("S", bound=msgspec.Struct)


def read_options(kind: type[S], keywords: Mapping[str, Any]) -> S:
    """Check the keywords against the fields of `kind`, and return them as one."""
    for name in keywords:
        if name not in kind.__struct_fields__:
            raise unknown_name("option", name, kind.__struct_fields__)
    try:
        return msgspec.convert({name: _plain(value) for name, value in keywords.items()}, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid option: {error}") from None


def _plain(value: Any) -> Any:
    """Turn paths, and the NumPy scalars that a training loop has at hand, into built-in values."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
