"""Finds an environment by its built-in name, an entry point, `module:Class`, `file.py:Class` or `SCHEME:TARGET`."""

import difflib
import importlib.metadata
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment
from tokengym.environments.core.importing import import_named
from tokengym.environments.core.names import BUILT_IN
from tokengym.environments.core.spec import EnvSpec, file_rules, own_name
from tokengym.environments.core.task_rows import TaskFields
from tokengym.environments.integrations.schemes import SCHEMES, adapt, scheme_name, split_scheme
from tokengym.errors import UsageError, unknown_name

ENTRY_POINT_GROUP = "tokengym.environments"

EnvLike: TypeAlias = str | type[Environment] | gymnasium.Env[Any, Any]
"""A name, a class, `module:Class`, `SCHEME:TARGET` or a gymnasium `Env`. The SDK also takes a resource server's URL."""


def load(env: EnvLike, options: Mapping[str, Any] | None = None, *, has_agents: bool = False) -> EnvSpec:
    """Find an environment and check its options. One that brings an agent loads only if the caller `has_agents`."""
    found, name = _find(env)
    if not isinstance(found, tuple):
        return EnvSpec(found, options, name)
    credentials = Credentials({"target": found[1], **(options or {})})
    with credentials.hidden_in_errors():
        spec = EnvSpec(adapt(*found, options or {}), credentials=credentials)
    if getattr(spec.cls, "_scheme_agent", None) and not has_agents:
        raise UsageError(
            f"{name} has several players or a loop of its own, so it cannot be served or stepped. "
            "Play it with sdk.rollout() or `tokengym rollout`."
        )
    return spec


def name_of(env: EnvLike) -> str:
    """Return the name that `load` would give, without checking any options."""
    return _find(env)[1]


def served_fields(name: str, fields: Iterable[str]) -> TaskFields:
    """Return a served environment's fields. The client reads its task files, so a built-in one's file rules apply."""
    return TaskFields(fields, file_rules(_import_class(BUILT_IN[name])) if name in BUILT_IN else None)


def _find(env: EnvLike) -> tuple[type[Environment] | tuple[str, Any], str]:
    """Return the environment's class, or else its scheme and target, together with its name."""
    if scheme := split_scheme(env):
        return scheme, scheme_name(*scheme)
    if isinstance(env, str) and env.startswith(("http://", "https://")):
        raise UsageError(
            f"{env} is a URL, and this runs an environment in process. Give its name, its class or module:Class. "
            "A served one is played by sdk.rollout() and `tokengym rollout`."
        )
    if not isinstance(env, str) or ":" in env:
        found = _import_or_suggest(env) if isinstance(env, str) else env
        if isinstance(found, gymnasium.Env):
            return _find(found)
        cls = _checked(found, env if isinstance(env, str) else repr(env))
        return cls, own_name(cls)
    targets = BUILT_IN if env in BUILT_IN else BUILT_IN | _installed()
    if env not in targets:
        raise UsageError(f"{unknown_name('environment', env, targets)} Name your own as module:Class.")
    return _import_class(targets[env]), env


def _installed() -> dict[str, str]:
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _import_or_suggest(target: str) -> Any:
    try:
        return import_named(target)
    except UsageError as error:
        given = target.partition(":")[0].lower()
        for near in ["gymnasium"] if given == "gym" else difflib.get_close_matches(given, SCHEMES, n=1, cutoff=0.75):
            advice = f"For another library's environment, the scheme is `{near}:`."
            raise UsageError(f"{str(error).rstrip('.')}. {advice}") from error
        raise


def _import_class(target: str) -> type[Environment]:
    return _checked(import_named(target), target)


def _checked(cls: object, label: str) -> type[Environment]:
    if isinstance(cls, gymnasium.vector.VectorEnv) or (isinstance(cls, type) and issubclass(cls, gymnasium.Env)):
        raise UsageError(f"{label} is no single gymnasium Env. Pass one instance, which is copied for each episode.")
    if not (isinstance(cls, type) and issubclass(cls, Environment)):
        raise UsageError(f"{label} is not a subclass of tokengym.environments.Environment.")
    return cls
