"""Requests to one resource server. A lost reply is asked for again and a full server waited for, but not for ever."""

from collections.abc import Awaitable, Mapping
from time import monotonic
from typing import Any, TypeVar

import msgspec

from tokengym.errors import EnvError, EnvUnavailable, UsageError
from tokengym.sdk import http
from tokengym.sdk.http.retrying import Backoff

T = TypeVar("T")

OUTAGE_SECONDS = 15.0
"""How long a request is repeated while the server cannot be reached, which is enough for a restart."""

FULL_SECONDS = 300.0
"""How long to wait for room while no other episode of this run gets anywhere either."""

_MIN_RETRIES = 5  # so that a slow server that drops a reply or two is not taken for a dead one
_FULL = 429
OUTAGES = (502, 503, 504)


class Link:
    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("The resource server's token must be printable ASCII, to travel in a header.")
        self.url = url
        self.timeout: float | None = None
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._answered_at = monotonic()
        self._given_up = False

    def once(
        self, method: str, route: str, body: bytes | None, timeout: float | None, cookies: dict[str, str] | None = None
    ) -> Awaitable[http.Response]:
        """Send a request, with no retry. `cookies` are sent, and updated from the reply."""
        return http.request(method, f"{self.url}/{route}", body, self._headers, timeout, cookies)

    async def post(
        self, route: str, request: object, *, cookies: dict[str, str] | None = None, repeatable: bool = True
    ) -> tuple[int, bytes]:
        """Post a request, with retries. One that is not `repeatable` is sent again only if it surely had no effect."""
        body = encoded(request)
        backoff = failing_since = full_since = None
        while True:
            try:
                status, reply = response = await self.once("POST", route, body, self.timeout, cookies)
            except http.TransportError as error:
                status, asked, cause = 0, None, f"{type(error).__name__}: {error}".removesuffix(": ")
                maybe_played = not isinstance(error, http.ConnectError)
            else:
                if status != _FULL and status not in OUTAGES:
                    self._answered_at, self._given_up = monotonic(), False
                    if status >= 300 and response.redirect:
                        raise EnvError(f"{self.url}/{route} answered {status}. {response.redirect}")
                    return response
                cause, maybe_played, asked = f"{status}: {complaint(reply)}", status != _FULL, response.retry_after
            if maybe_played and not repeatable:
                raise EnvUnavailable(f"{self.url}/{route} gave no answer ({cause}), and is not safe to repeat.")
            now, backoff = monotonic(), backoff or Backoff(0.01, 1.0)
            if status == _FULL:
                failing_since, full_since = None, full_since or now
                if now - max(full_since, self._answered_at) > FULL_SECONDS:
                    raise EnvUnavailable(f"{self.url} has been full for {FULL_SECONDS:g} s ({cause})")
            else:
                failing_since = failing_since or now
                if self._given_up or (backoff.failures >= _MIN_RETRIES and now - failing_since > OUTAGE_SECONDS):
                    # Where nothing at all gets through, the episodes that follow need not wait as long again.
                    self._given_up = self._answered_at < failing_since
                    break
            if not await backoff.wait(asked):
                cause += f"; it asks for a wait of {asked:.0f} s"
                break
        raise EnvUnavailable(f"The resource server at {http.shown(self.url)} is down ({cause}). Check it and its log.")

    def read(self, reply: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(reply)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise EnvError(f"{self.url} gave a reply that cannot be read: {error}") from None


def encoded(request: object) -> bytes:
    try:
        return msgspec.json.encode(request)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise EnvError(f"This cannot be sent to a resource server as JSON: {error}") from None


def complaint(reply: bytes) -> str:
    """Return what an error reply says, in our form, FastAPI's or any other."""
    try:
        fields = msgspec.json.decode(reply, type=Mapping[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        fields = {}
    return str(fields.get("error") or fields.get("detail") or reply[:300].decode(errors="replace"))[:2000]
