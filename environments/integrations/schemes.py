"""Other libraries' environments by name, as `SCHEME:TARGET`. Each scheme's module makes an `Environment` class.

A module's `adapt(target, options)` refuses what cannot be played, so that no episode begins.
"""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment
from tokengym.errors import TokengymError, UsageError, require_extra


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
    """The scheme and its target. A module of the user's with a scheme's name stays `module:Class`."""
    if isinstance(env, gymnasium.Env):
        return "gymnasium", env
    scheme, colon, target = env.partition(":") if isinstance(env, str) else ("", "", "")
    if not colon or scheme not in SCHEMES or (target.isidentifier() and os.path.isfile(f"{scheme}.py")):
        return None
    return scheme, target.strip()


def scheme_name(scheme: str, target: Any) -> str:
    """For records and routes, so it holds no slash, no credential, and no login or query of a URL."""
    if not isinstance(target, str):
        target = target.spec.id if target.spec else type(target.unwrapped).__name__
    target = Credentials({"target": target}).options["target"]
    target = re.sub(r"\w+://(?:[^/\s]*@)?([^?#\s]*)\S*", r"\1", target)
    return f"{scheme}:" + re.sub(r"[^\w.:-]+", "-", target).strip("-")


def adapt(scheme: str, target: Any, options: Mapping[str, Any]) -> type[Environment]:
    """The class has its options built in."""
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
