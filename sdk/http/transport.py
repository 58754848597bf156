"""What a transport does: it sends one request once, follows no redirect and keeps no cookie."""

import time
from collections.abc import Sequence
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple, Protocol

from yarl import URL


class ConnectError(ConnectionError):
    """No connection was made, so the request surely had no effect."""


class Destination(NamedTuple):
    method: str
    url: URL
    origin: tuple[str, int, bool]
    """The host, the port, and whether it speaks TLS."""
    request_line: str
    headers: dict[str, str]
    """The header lines that a caller's own replace, by lower-case name."""


class Response(tuple[int, bytes]):
    """The status and the body."""

    headers: Sequence[tuple[bytes, bytes]] = ()
    """With lower-case names."""

    def values(self, name: bytes) -> list[str]:
        return [value.decode("latin-1").strip() for key, value in self.headers if key == name]

    @property
    def retry_after(self) -> float | None:
        """The seconds that the server asks us to wait, which it may give as a date."""
        for value in self.values(b"retry-after"):
            if value.replace(".", "", 1).isdecimal():
                return float(value)
            if date := parsedate_tz(value):
                return max(0.0, mktime_tz(date) - time.time())
        return None

    @property
    def redirect(self) -> str | None:
        """Where a redirect leads, as a sentence. A login or a query may hold a key, so both are left out."""
        if not 300 <= self[0] < 400 or not (places := self.values(b"location")):
            return None
        try:
            place = URL(places[0]).with_query(None).with_fragment(None)
        except ValueError:
            return None
        return (
            f"It redirects to {place.with_user(None) if place.absolute else place}, so give the URL that leads there."
        )


class Transport(Protocol):
    async def exchange(self, route: Destination, header_lines: Sequence[str], body: bytes) -> Response:
        """Raises an OSError when no reply comes."""

    async def aclose(self) -> None: ...
