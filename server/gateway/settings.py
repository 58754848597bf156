"""Declares the gateway's settings."""

import os
from typing import Literal

from msgspec import Struct

from tokengym.errors import UsageError, unknown_name


class GatewaySettings(Struct, kw_only=True, frozen=True):
    """The settings of a `Gateway`. Each is also a flag of `tokengym gateway`."""

    out: str | os.PathLike[str] | None = None
    """A trajectory file, to which each finished episode is appended."""

    token: str | None = None
    """The API key that agents must send. It never goes on to the engine."""
    no_token: bool = False
    """Whether a gateway that has no token answers beyond loopback too."""

    on_edit: Literal["segment", "error"] = "segment"
    """What to do if an agent edits its history: `segment` starts a new segment, and `error` answers 400."""
    on_repeat: Literal["replay", "resample"] = "resample"
    """What to do with a repeated request that is not a retry: `resample` gives a new reply, and `replay` the first
    one."""

    token_fields: bool = True
    """Whether a session's chat completions carry their token IDs. If an agent sends them back, its requests grow
    quadratically."""

    session_ttl: float = 3600.0
    """How many seconds a session may be idle. It then expires with no record."""

    max_memory: int = 2**31
    """The most bytes that all sessions may take. Above 60% of it, new sessions get 429. Above 80%, the open ones go on
    one at a time."""

    max_body: int = 2**26
    """The most bytes in a request."""

    workers: int = 1
    """How many processes hold the sessions. They share `max_memory` equally."""

    def __post_init__(self) -> None:
        for name, valid in ("on_edit", ("segment", "error")), ("on_repeat", ("replay", "resample")):
            if getattr(self, name) not in valid:
                raise unknown_name(f"{name} value", getattr(self, name), valid)
        for name in "session_ttl", "max_memory", "max_body", "workers":
            if not 0 < getattr(self, name) < 1e15:
                raise UsageError(f"{name} must be above 0 and finite, not {getattr(self, name)}.")
        if self.token is not None and not (self.token and all("!" <= letter <= "~" for letter in self.token)):
            raise UsageError("The token must be printable ASCII with no spaces, and not empty, to travel in a header.")
