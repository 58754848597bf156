"""What the engines behind an OpenAI-style server share: the model list, and the way to their workers."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from tokengym.errors import EngineError, EngineUnavailable, UsageError, unknown_name
from tokengym.sdk.engines.base import ADAPTER_PREFIX, Engine, EngineInfo
from tokengym.sdk.engines.image_prompts import other_expansion
from tokengym.sdk.engines.prompt_json import AS_SENT
from tokengym.sdk.engines.workers import StockWorker
from tokengym.sdk.http.remote_server import PROBE_SECONDS, HttpServer
from tokengym.sdk.types import Request, ScoreRequest, Scores

T = TypeVar("T")

NULL = msgspec.Raw(b"null")
_ROUTE_CHECK_SECONDS = 600
_ROUNDING = 1e-3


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
        """Both routers have this route, and ask no key for it; vLLM and Dynamo do not have it."""
        status, body = await self.send("GET", "/readiness", timeout=PROBE_SECONDS)
        return status in (200, 503) and (b"healthy_workers" in body or b"not ready" in body)

    async def list_routed(self) -> list[Routed]:
        listing = await self.look_for("/workers", _RoutedList)
        return listing.workers if listing else []

    async def routed_urls(self) -> list[str]:
        """The servers of this model behind a router, which lists one once for each data-parallel rank."""
        ours = [w for w in await self.list_routed() if self.model is None or w.model_id in ("unknown", self.model)]
        if not ours:
            raise UsageError(f"{self} is a router that does not list its workers. Check `api_key`, or pass `workers`.")
        return list(dict.fromkeys(re.sub(r"@\d+$", "", worker.url) for worker in ours))

    async def check_route(self) -> None:
        """Routers rewrite requests, so send one token through before any episode depends on it."""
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
        if request.images:
            raise EngineError(f"{self} {other_expansion(read, request, self.processor_flag)}")
        raise EngineError(f"{self} echoed another prompt than was sent. {advice}")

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
        """Every sampling value is sent, so that the model's `generation_config.json` fills in none."""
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


class FleetEngine(HttpEngine):
    """Its workers are whole servers: itself, those behind it if it is a router, or those that the user names."""

    worker_kind: type[StockWorker]

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        workers: Sequence[str] | None = None,
        workers_key: str | None = None,
    ) -> None:
        super().__init__(url, model=model, api_key=api_key, headers=headers)
        if isinstance(workers, str):
            raise UsageError("`workers` is a list of URLs, even of one.")
        self._workers_key = workers_key
        self._named_workers = self._connect(workers or ())

    async def list_workers(self) -> Sequence[StockWorker]:
        if self._named_workers:
            return self._named_workers
        # vLLM Router would hand a control request to any one worker, and leave the rest as they were.
        return self._connect(await self.routed_urls() if await self.is_router() else [self.url])

    async def is_paused(self) -> bool:
        try:
            return any(await asyncio.gather(*(worker.is_paused() for worker in await self.list_workers())))
        except (EngineError, UsageError):
            return False

    def _connect(self, urls: Sequence[str]) -> list[StockWorker]:
        workers = [self.worker_kind(url, api_key=self._workers_key, headers=self.headers) for url in urls]
        return list({worker.url: worker for worker in workers}.values())
