"""Checks `env_options` against what another library's code takes. The command line gives text, so defaults type it."""

import contextlib
import difflib
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from tokengym.errors import UsageError, unknown_name

_LISTED = 12


def read_options(given: Mapping[str, Any], own: Mapping[str, Any], takes: Callable[..., Any] | None = None) -> Any:
    """`own` with what is given on top, and the given keywords of `takes`."""
    parameters = inspect.signature(takes).parameters.values() if takes else ()
    defaults = {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD} | dict(own)
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for name in () if is_open else given.keys() - defaults.keys():
        raise unknown_name("option", name, defaults)
    return dict(own) | {name: _typed(name, value, defaults.get(name)) for name, value in given.items()}


def _typed(name: str, value: Any, default: Any) -> Any:
    if not isinstance(value, str) or isinstance(default, str):
        return value
    if type(default) in (bool, int, float):
        try:
            return msgspec.convert(value, bool if type(default) is bool else int | float, strict=False)
        except msgspec.ValidationError:
            raise UsageError(f"The option {name!r} takes a value such as {default}, not {value!r:.60}.") from None
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(value)
    return value


def read_variable(name: str, option: str) -> str:
    """Return the value of the environment variable that `option` names."""
    if not (isinstance(name, str) and name.isidentifier()):  # it may be the credential itself, so it is not shown
        raise UsageError(f"`{option}` takes the name of an environment variable, and not its value.")
    if not os.environ.get(name, "").strip():
        raise UsageError(f"`{option}` names the variable {name!r}, which is not set.")
    return os.environ[name]


def bearer_header(variable: str) -> dict[str, str]:
    """Return the header for the token in an environment variable, or no header if none is named."""
    return {"Authorization": f"Bearer {read_variable(variable, 'token_variable').strip()}"} if variable else {}


def unknown_id(kind: str, name: str, known: Collection[str]) -> UsageError:
    """As `unknown_name`, for a list too long to show."""
    if len(known) <= _LISTED:
        return unknown_name(kind, name, known)
    folded = {each.lower(): each for each in known}
    near = ", ".join(repr(folded[each]) for each in difflib.get_close_matches(name.lower(), folded, n=5))
    return UsageError(f"Unknown {kind} {name!r}. " + (f"Did you mean {near}?" if near else f"There are {len(known)}."))
