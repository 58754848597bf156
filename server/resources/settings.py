"""Declares the resource server's settings."""

import os
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from tokengym.errors import UsageError, unknown_name

_LOG_LEVELS = ("debug", "info", "warning", "error")


class Settings(msgspec.Struct, kw_only=True, frozen=True):
    """The settings of a resource server.

    Each is also the variable `TOKENGYM_<NAME>`, and a flag of `tokengym serve`.
    """

    envs: list[Any] = msgspec.field(default_factory=lambda: ["wordle"])
    """The environments to serve, as names, `module:Class` or classes. Each is at `/envs/NAME`, and the first is also at
    the root."""

    env_options: dict[str, Any] = {}
    """The environments' options. `KEY` is for the first environment, and `NAME.KEY` for the one of that name."""

    store: str = "memory"
    """Where sessions are kept: `memory`, `sqlite:///FILE` or `redis://HOST:PORT`."""

    token: str | None = None
    """A bearer token that every client must send. Given as TOKENGYM_TOKEN, it does not show in `ps`."""

    no_token: bool = False
    """Whether a server that has no token answers beyond loopback too."""

    max_sessions: int = 50_000
    """The most sessions that may be live at once."""

    session_ttl: float = 3600.0
    """How many seconds a session may be idle before it expires."""

    tool_timeout: float = 120.0
    """How many seconds an environment may take over one request."""

    max_body: int = 64 * 2**20
    """The most bytes in a request. The one that finishes an episode holds all its images."""

    gym_max_steps: int | None = None
    """The `max_steps` of NeMo Gym's `gymnasium_agent`, so that an episode which reaches it gets its final reward."""

    log_level: str = "info"
    """`debug`, `info`, `warning` or `error`. At `debug`, each request is logged."""

    def __post_init__(self) -> None:
        for name in ("max_sessions", "session_ttl", "tool_timeout", "max_body"):
            if not 0 < getattr(self, name) < 1e12:
                raise UsageError(f"{name} must be above 0 and finite, not {getattr(self, name)}.")
        if self.gym_max_steps is not None and self.gym_max_steps < 1:
            raise UsageError(f"gym_max_steps must be at least 1, not {self.gym_max_steps}.")
        if not self.envs or isinstance(self.envs, str):
            raise UsageError("`envs` must be a list of at least one environment.")
        if self.log_level not in _LOG_LEVELS:
            raise unknown_name("log_level", self.log_level, _LOG_LEVELS)
        if self.token and not (self.token.isascii() and self.token.isprintable() and " " not in self.token):
            raise UsageError("The token must be printable ASCII with no spaces, to travel in a header.")

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Read the settings from `TOKENGYM_*` variables. Those that are not set keep their defaults."""
        values: dict[str, Any] = {}
        for field in msgspec.structs.fields(cls):
            if not (text := environ.get(variable(field.name), "").strip()):
                continue
            try:
                if field.name == "envs":
                    values["envs"] = [name.strip() for name in text.split(",") if name.strip()]
                elif field.name == "env_options":
                    values["env_options"] = msgspec.json.decode(text, type=field.type)
                else:
                    values[field.name] = msgspec.convert(text, field.type, strict=False)
            except msgspec.DecodeError as error:
                raise UsageError(f"{variable(field.name)} is not valid: {error}") from None
        return cls(**values)

    def to_environ(self) -> dict[str, str]:
        """Return these settings as `TOKENGYM_*` variables, to give them to a server in another process."""
        values = msgspec.structs.asdict(self)
        values |= {"envs": ",".join(self.envs), "env_options": msgspec.json.encode(self.env_options).decode()}
        return {variable(name): str(value or "") for name, value in values.items()}


def variable(name: str) -> str:
    return f"TOKENGYM_{name.upper()}"
