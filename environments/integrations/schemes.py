"""Loads another library's environment by a name of the form `SCHEME:TARGET`, and checks its options.

Each scheme has a module whose `adapt(target, options)` makes an `Environment` class, or refuses what cannot be played.
"""

import contextlib
import difflib
import importlib
import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import gymnasium
import msgspec

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment
from tokengym.errors import TokengymError, UsageError, require_extra, unknown_name

_LISTED = 12


class Scheme(NamedTuple):
    module: str
    """Its name below `tokengym.environments`."""
    needs: tuple[str, ...]
    """What it imports from the extra that has the scheme's name."""
    example: str


SCHEMES = {
    "gymnasium": Scheme("integrations.from_gymnasium", (), "FrozenLake-v1"),
    "textarena": Scheme("integrations.from_textarena", ("textarena",), "TicTacToe-v0"),
    "reasoning-gym": Scheme("integrations.from_reasoning_gym", ("reasoning_gym",), "leg_counting"),
    "verifiers": Scheme("integrations.from_verifiers", ("verifiers",), "my-taskset"),
    "openenv": Scheme("integrations.from_openenv", ("websockets",), "http://127.0.0.1:8000"),
    "mcp": Scheme("integrations.from_mcp", ("mcp",), "http://127.0.0.1:8000/mcp"),
    "harbor": Scheme("harbor", (), "./tasks"),
}


def split_scheme(env: object) -> tuple[str, Any] | None:
    """Return a name's scheme and target, or None. A user's own module with a scheme's name stays `module:Class`."""
    if isinstance(env, gymnasium.Env):
        return "gymnasium", env
    scheme, colon, target = env.partition(":") if isinstance(env, str) else ("", "", "")
    if not colon or scheme not in SCHEMES or (target.isidentifier() and os.path.isfile(f"{scheme}.py")):
        return None
    return scheme, target.strip()


def scheme_name(scheme: str, target: Any) -> str:
    """Return the name for records and routes. It holds no slash, no credential, and no login or query of a URL."""
    if not isinstance(target, str):
        target = target.spec.id if target.spec else type(target.unwrapped).__name__
    target = Credentials({"target": target}).options["target"]
    target = re.sub(r"\w+://(?:[^/\s]*@)?([^?#\s]*)\S*", r"\1", target)
    return f"{scheme}:" + re.sub(r"[^\w.:-]+", "-", target).strip("-")


def adapt(scheme: str, target: Any, options: Mapping[str, Any]) -> type[Environment]:
    """Return the environment class for a scheme's target, with the options built in."""
    module, needs, example = SCHEMES[scheme]
    if target == "":
        raise UsageError(f"Name the environment after the colon, as in {scheme}:{example}.")
    require_extra(scheme, *needs)
    name = scheme_name(scheme, target)
    try:
        cls = importlib.import_module(f"tokengym.environments.{module}").adapt(target, dict(options))
    except TokengymError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {name}: {type(error).__name__}: {error}") from error
    return type(name, (cls,), {"name": name, "_has_fixed_options": True, "__doc__": cls.__doc__})


def read_options(given: Mapping[str, Any], own: Mapping[str, Any], takes: Callable[..., Any] | None = None) -> Any:
    """Check the `given` options, and return them on top of the defaults in `own`.

    Any keyword of the function `takes` is allowed too. Text from the command line is converted to its default's type.
    """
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
    """Return the error for an unknown name. If there are too many names to list, it shows only the nearest."""
    if len(known) <= _LISTED:
        return unknown_name(kind, name, known)
    folded = {each.lower(): each for each in known}
    near = ", ".join(repr(folded[each]) for each in difflib.get_close_matches(name.lower(), folded, n=5))
    return UsageError(f"Unknown {kind} {name!r}. " + (f"Did you mean {near}?" if near else f"There are {len(known)}."))
