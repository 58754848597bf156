"""One server's address and headers, and the errors for what goes wrong in talking to it.

No message raised here holds a key or a header's value, since messages end up in records.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from yarl import URL

from tokengym.errors import EngineError, EngineUnavailable, UsageError
from tokengym.sdk import http
from tokengym.sdk.http.retrying import Backoff

T = TypeVar("T")

PROBE_SECONDS = 10
_WORTH_RETRYING = {408, 429, 500, 502, 503, 504}


class HttpServer:
    name = "HTTP"
    key_advice = "Check `api_key`."
    session_headers: tuple[str, ...] = ("X-Session-ID", "X-SMG-Routing-Key")
    """Each carries the episode's key, so that any router keeps the episode on one worker."""

    def __init__(self, url: str, *, api_key: str | None = None, headers: Mapping[str, str] | None = None) -> None:
        self.url = base_url(url)
        self.headers = dict(headers or {})
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key.strip()}"
        for name, value in self.headers.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise UsageError(f"Header {name!r} must have text as its name and value.")
            if not (name.isprintable() and value.isprintable()):
                raise UsageError(f"Header {name!r} holds a line break or another control character.")

    async def send(
        self, method: str, path: str, body: bytes | None = None, *, session: str = "", timeout: float | None = None
    ) -> http.Response:
        headers = self.headers | dict.fromkeys(self.session_headers, session) if session else self.headers
        try:
            return await http.request(method, self.url + path, body, headers, timeout)
        except http.TransportError as error:
            raise EngineUnavailable(
                f"No reply from {self} ({self._redact(str(error)) or type(error).__name__}). "
                "Check that it is running and has finished loading, that the URL is right, and its log."
            ) from None

    async def get(self, path: str, kind: type[T]) -> T:
        """Fails at once, unless the server names a time to come back."""
        backoff = Backoff(0.25, retries=4)
        while (response := await self.send("GET", path, timeout=PROBE_SECONDS))[0] != 200:
            asked = response.retry_after if response[0] in _WORTH_RETRYING else None
            if asked is None or not await backoff.wait(asked):
                raise self.failure(response)
        return self.decode(response[1], kind)

    async def look_for(self, path: str, kind: type[T]) -> T | None:
        """Get a route that only some servers have, or return None. A server that is down or overloaded still raises."""
        try:
            return await self.get(path, kind)
        except EngineUnavailable:
            raise
        except EngineError:
            return None

    def decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise EngineError(f"{self} gave a reply that cannot be used: {error}.") from None

    def failure(self, response: http.Response) -> EngineError:
        """Make the error for a reply that reports one."""
        status, said = response[0], response.redirect or response[1].decode(errors="replace")
        message = f"{self} answered {status}: {self._redact(said)[:500]}"
        if status not in _WORTH_RETRYING:
            return EngineError(f"{message} {self.key_advice}" if status in (401, 403) else message)
        asked = response.retry_after
        error = EngineUnavailable(f"{message} It asks for a wait of {asked:.0f} s." if asked else message)
        error.retry_after = asked
        return error

    def _redact(self, text: str) -> str:
        for secret in (*(value.removeprefix("Bearer ") for value in self.headers.values()), URL(self.url).password):
            if secret and len(secret) > 3:
                text = text.replace(secret, "***")
        return text

    def __str__(self) -> str:
        return f"the {self.name} server at {http.shown(self.url)}"


def base_url(url: str) -> str:
    """Return a server's address without the `/v1` that OpenAI clients want."""
    try:
        parsed = URL(url.strip())
        valid = parsed.scheme in ("http", "https") and parsed.host and parsed.port
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise UsageError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
    return re.sub(r"(/v1)?/*$", "", url.strip())
