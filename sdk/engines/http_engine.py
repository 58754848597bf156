"""What the engines behind an OpenAI-style server share: the address, the headers, the model list and failures.

No message raised here holds a key or a header's value, since messages end up in records.
"""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from yarl import URL

from tokengym.errors import EngineError, EngineUnavailable, UsageError, unknown_name
from tokengym.sdk import http
from tokengym.sdk.engines.base import Engine, EngineInfo

T = TypeVar("T")

_PROBE_SECONDS = 10
_WORTH_RETRYING = {408, 429, 500, 502, 503, 504}


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    context_window: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class HttpEngine(Engine):
    session_headers: tuple[str, ...] = ("X-Session-ID", "X-SMG-Routing-Key")
    """Each carries the episode's key, so that any router keeps the episode on one worker."""

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.url = base_url(url)
        self.model = model
        self.headers = dict(headers or {})
        self._secrets = [secret for secret in (api_key, *self.headers.values()) if secret and len(secret) > 3]
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key.strip()}"
        for name, value in self.headers.items():
            if not (name.isprintable() and value.isprintable()):
                raise UsageError(f"Header {name!r} holds a line break or another control character.")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        cards = {card.id: card for card in await self.list_models()}
        if not cards:
            raise EngineUnavailable(f"{self} serves no model yet. Check that its workers are up.")
        if self.model is None:
            bases = [name for name, card in cards.items() if card.parent is None]
            if len(bases) != 1:
                raise UsageError(f"{self} serves several models. Choose one with `model`: {', '.join(cards)}.")
            self.model = bases[0]
        if self.model not in cards:
            raise unknown_name("model", self.model, cards)
        card = cards.get(cards[self.model].parent or "", cards[self.model])  # an adapter has its base's tokenizer
        yield EngineInfo(model=self.model, tokenizer=card.root, max_context=card.max_model_len or card.context_window)

    async def list_models(self) -> list[ModelCard]:
        status, body = await self.send("GET", "/v1/models", timeout=_PROBE_SECONDS)
        if status != 200:
            raise self.failure(status, body)
        return self.decode(body, _ModelList).data

    async def send(
        self, method: str, path: str, body: bytes | None = None, *, session: str = "", timeout: float | None = None
    ) -> tuple[int, bytes]:
        headers = self.headers | dict.fromkeys(self.session_headers, session) if session else self.headers
        try:
            return await http.request(method, self.url + path, body, headers, timeout)
        except http.TransportError as error:
            raise EngineUnavailable(
                f"No reply from {self} ({self._redact(str(error)) or type(error).__name__}). "
                "Check that it is running and has finished loading, that the URL is right, and its log."
            ) from None

    def decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise EngineError(f"{self} gave a reply that cannot be used: {error}.") from None

    def failure(self, status: int, body: bytes) -> EngineError:
        """The error for a reply that is not 200."""
        message = f"{self} answered {status}: {self._redact(body.decode(errors='replace'))[:500]}"
        if status in (401, 403):
            return EngineError(f"{message} Check `api_key`.")
        return EngineUnavailable(message) if status in _WORTH_RETRYING else EngineError(message)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def __str__(self) -> str:
        return f"the {self.name} server at {URL(self.url).with_user(None)}"


def base_url(url: str) -> str:
    """A server's address without the `/v1` that OpenAI clients want."""
    try:
        parsed = URL(url.strip())
        valid = parsed.scheme in ("http", "https") and parsed.host and parsed.port
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
    return re.sub(r"(/v1)?/*$", "", url.strip())
