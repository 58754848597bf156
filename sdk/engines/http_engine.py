"""What all engines behind an HTTP server share: sending a request, reading the model list, and checking the echo.

No message raised here holds a key or a header's value, since messages end up in records.
"""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from yarl import URL

from tokengym.errors import EngineError, EngineUnavailable, UsageError, unknown_name
from tokengym.sdk import http
from tokengym.sdk.engines.base import ADAPTER_PREFIX, Engine, EngineInfo, ScoreRequest
from tokengym.sdk.http.client import base_url
from tokengym.sdk.http.retrying import Backoff
from tokengym.sdk.types import Request, Scores

T = TypeVar("T")

PROBE_SECONDS = 10
_WORTH_RETRYING = {408, 429, 500, 502, 503, 504}


NULL = msgspec.Raw(b"null")
_ROUTE_CHECK_SECONDS = 600
_ROUNDING = 1e-3

AS_SENT = msgspec.Raw(msgspec.json.encode(secrets.token_hex(8)))
"""Stands for an echo that is right. It is random, so that no server sends it."""

_ECHO = b'"prompt_token_ids":['


class HttpServer:
    """One server's address and headers. It turns whatever goes wrong in talking to it into an EngineError."""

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
        """Get a route and decode its JSON. A failure raises at once, unless the server names a time to come back."""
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


class ModelCard(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    context_window: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class Routed(msgspec.Struct):
    url: str
    model_id: str = "unknown"
    labels: dict[str, str] = {}


class _RoutedList(msgspec.Struct):
    workers: list[Routed]


class _CacheUse(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _CacheUse | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class HttpEngine(HttpServer, Engine):
    """An engine behind an OpenAI-style server. A subclass adds `generate`, in its server's own format."""

    probe_logprob_mode = True
    needs_running = False
    sends_json = True
    processor_flag = "--mm-processor-kwargs"
    """The server's flag for the options of its image processor."""

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(url, api_key=api_key, headers=headers)
        self.model = model
        self._route_checked = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        info = await self.check_health()
        if not self._route_checked:
            await self.check_route()
            self._route_checked = True
        yield info

    async def check_health(self) -> EngineInfo:
        cards = {card.id: card for card in await self.list_models() if not card.id.startswith(ADAPTER_PREFIX)}
        if not cards:
            raise EngineUnavailable(f"{self} serves no model yet. Check that its workers are up.")
        if self.model is None:
            bases = [card for card in cards.values() if card.parent is None]
            # vLLM lists one model once for each name in --served-model-name, with the same root.
            if len({card.root or card.id for card in bases}) != 1:
                raise UsageError(f"{self} serves several models. Choose one with `model`: {', '.join(cards)}.")
            self.model = bases[0].id
        if self.model not in cards:
            raise unknown_name("model", self.model, cards)
        card = cards.get(cards[self.model].parent or "", cards[self.model])  # an adapter has its base's tokenizer
        return EngineInfo(model=self.model, tokenizer=card.root, max_context=card.max_model_len or card.context_window)

    async def list_models(self) -> list[ModelCard]:
        return (await self.get("/v1/models", _ModelList)).data

    async def is_router(self) -> bool:
        """Tell whether this is a router. Both routers have this route and ask no key for it, and no engine has it."""
        status, body = await self.send("GET", "/readiness", timeout=PROBE_SECONDS)
        return status in (200, 503) and (b"healthy_workers" in body or b"not ready" in body)

    async def list_routed(self) -> list[Routed]:
        listing = await self.look_for("/workers", _RoutedList)
        return listing.workers if listing else []

    async def routed_urls(self) -> list[str]:
        """Return the servers of this model behind a router, which lists one once for each data-parallel rank."""
        ours = [w for w in await self.list_routed() if self.model is None or w.model_id in ("unknown", self.model)]
        if not ours:
            raise UsageError(f"{self} is a router that does not list its workers. Check `api_key`, or pass `workers`.")
        return list(dict.fromkeys(re.sub(r"@\d+$", "", worker.url) for worker in ours))

    async def check_route(self) -> None:
        """Send one token through a router before any episode depends on it, since routers rewrite requests."""
        if not await self.is_router():
            return
        try:
            async with asyncio.timeout(_ROUTE_CHECK_SECONDS):
                await self.generate(Request(prompt_ids=[1, 2, 3], max_tokens=1, session=secrets.token_hex(16)))
        except (EngineUnavailable, TimeoutError):
            return  # that says nothing about the route, and every reply is checked anyway
        except EngineError as error:
            raise UsageError(f"Exact tokens cannot cross this router. {error}") from None

    def decode_field(self, field: msgspec.Raw, kind: type[T]) -> T | None:
        """Decode a part of a reply that was left unread, or return None if the reply lacks it."""
        return None if field == NULL else self.decode(bytes(field), kind)

    def check_echo(self, echo: msgspec.Raw, request: Request, advice: str) -> None:
        """Raise unless the server read exactly the request's prompt, with its images expanded as they are there."""
        # A proxy may space the same list differently.
        if echo == AS_SENT or (read := self.decode(bytes(echo), list[int])) == request.prompt_ids:
            return
        if not request.images:
            raise EngineError(f"{self} echoed another prompt than was sent. {advice}")
        if read == with_placeholders(request):
            raise EngineError(
                f"{self} ignored the prompt's images. Check that its model can see, and that any proxy passes them on."
            )
        raise EngineError(
            f"{self} expanded the prompt's images to other tokens than the model's processor did ({len(read)} in all, "
            f"and not {len(request.prompt_ids)}), so a trainer would see another prompt. Give the server's "
            f"{self.processor_flag} and the policy's `processor_options` the same values."
        )

    def checked_scores(
        self, request: ScoreRequest, logprobs: list[float], tops: list[list[tuple[int, float]]]
    ) -> Scores:
        """Make the scores from each token's logprob, and from each position's likeliest IDs in order."""
        if max(logprobs, default=0) > _ROUNDING:
            raise EngineError(f"{self} returned a logprob above 0. Check that it is not set to return logits.")
        if not request.top_k:
            return Scores(logprobs)
        tops = [top[: request.top_k] for top in tops]
        if [len(top) for top in tops] != [request.top_k] * len(logprobs):
            raise EngineError(f"{self} did not return the {request.top_k} likeliest tokens of each position.")
        return Scores(
            logprobs, [[id_ for id_, _ in top] for top in tops], [[value for _, value in top] for top in tops]
        )

    def sampling_fields(self, request: Request) -> dict[str, object]:
        """Return every sampling value, so that the model's `generation_config.json` fills in none."""
        return {
            "model": request.adapter or self.model,
            "max_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "top_k": request.sampling.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": request.seed,
            "stop_token_ids": request.stop_token_ids,
        }

    def chat_fields(self, request: Request, top_logprobs: int | None = None) -> dict[str, object]:
        """Return a chat request that still lacks its prompt's IDs. The message is required, and unused."""
        fields = self.sampling_fields(request) | {
            "messages": ({"role": "user", "content": "."},),
            "top_k": request.sampling.top_k or -1,  # SMG refuses 0
            "logprobs": True,
            "top_logprobs": top_logprobs or 0,
        }
        if top_logprobs:
            fields["return_tokens_as_token_ids"] = True
        if request.schema is not None:
            schema = {"name": "reply", "schema": request.schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields


def with_echo_marked(reply: bytes, prompt: bytes) -> bytes:
    """Return a reply with AS_SENT in place of its echo of the prompt, if that is the very bytes that were sent.

    Comparing bytes is many times cheaper than reading numbers.
    """
    start = reply.find(_ECHO) + len(_ECHO) - 1
    if start < len(_ECHO) or not reply.startswith(prompt, start):
        return reply
    return b"".join([reply[:start], AS_SENT, reply[start + len(prompt) :]])


def with_placeholders(request: Request) -> list[int]:
    """Return the prompt with one placeholder for each image. The server would expand an expanded image again."""
    if request.vision is None:
        raise EngineError("A request with `images` needs `vision`, which names their placeholder.")
    ids: list[int] = []
    position, placeholder = 0, request.vision.placeholder_id
    for image in request.images:
        ids += [*request.prompt_ids[position : image.start], placeholder]
        position = image.end
    ids += request.prompt_ids[position:]
    if (count := ids.count(placeholder)) != len(request.images):
        # A server accepts this, and may put an image in the wrong place.
        raise EngineError(f"The prompt has {count} image placeholders for {len(request.images)} images.")
    return ids
