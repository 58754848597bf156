"""The gateway's settings. Each is also a flag of `tokengym gateway`."""

import os
from typing import Literal

from msgspec import Struct

from tokengym.errors import UsageError, unknown_name


class GatewaySettings(Struct, kw_only=True, frozen=True):
    out: str | os.PathLike[str] | None = None
    """A trajectory file, to which each finished episode is appended."""

    token: str | None = None
    """The API key that agents must send. It never goes on to the engine."""
    no_token: bool = False
    """Whether a gateway that has no token answers beyond loopback too."""

    on_edit: Literal["segment", "error"] = "segment"
    """For an edited history: `segment` starts a new segment, and `error` answers 400 and changes nothing."""
    on_repeat: Literal["replay", "resample"] = "resample"
    """For a repeated request that is not a retry: `resample` gives a new reply, and `replay` the first one."""

    token_fields: bool = True
    """Whether a session's chat completions carry their token IDs. An agent that sends them back grows quadratically."""

    session_ttl: float = 3600.0
    """Seconds that a session may lie idle. It then expires with no record."""

    max_memory: int = 2**31
    """Bytes for all sessions. Above 60% of it new ones get 429, and above 80% the open ones go on one at a time."""

    max_body: int = 2**26
    """Bytes in a request."""

    workers: int = 1
    """With more than one, that many processes hold the sessions, and share `max_memory` equally."""

    def __post_init__(self) -> None:
        for name, valid in ("on_edit", ("segment", "error")), ("on_repeat", ("replay", "resample")):
            if getattr(self, name) not in valid:
                raise unknown_name(f"{name} value", getattr(self, name), valid)
        for name in "session_ttl", "max_memory", "max_body", "workers":
            if not 0 < getattr(self, name) < 1e15:
                raise UsageError(f"{name} must be above 0 and finite, not {getattr(self, name)}.")
        if self.token is not None and not (self.token and all("!" <= letter <= "~" for letter in self.token)):
            raise UsageError("The token must be printable ASCII with no spaces, and not empty, to travel in a header.")
