"""A Dynamo frontend, through its chat route with the prompt's IDs in `nvext.token_data`.

IDs and logprobs come from `nvext.engine_data` and from nowhere else. A reply counts only if it echoes the prompt and
accounts for every token, and a cancelled generation, which Dynamo calls `stop`, is never an ending.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, Unsupported, UsageError
from tokengym.sdk.engines.base import Aborted, EngineInfo, Feature, Worker, one_span
from tokengym.sdk.engines.dynamo_workers import Discovery
from tokengym.sdk.engines.http_engine import NULL, HttpEngine, HttpServer, Usage, with_echo_marked
from tokengym.sdk.engines.vllm_sampler import Candidate, ServerAnswer, VllmSampler, top_logprobs_of
from tokengym.sdk.types import Generation, Request, WeightSpan


class _CacheHit(Struct):
    reused_tokens: int | None = None


class _EngineData(Struct):
    prompt_token_ids: Raw = NULL
    completion_token_ids: list[int] | None = None
    completion_logprobs: list[float] | None = None
    finished: bool = True
    kv_cache_hit: _CacheHit | None = None
    sampling_mask: Raw = NULL
    prompt_logprobs: Raw = NULL
    weight_versions: list[WeightSpan] | None = None
    """Our gateway adds these; Dynamo does not."""


class _Extension(Struct):
    engine_data: _EngineData | None = None


class _TokenLogprobs(Struct):
    top_logprobs: list[Candidate] | None = None


class _Logprobs(Struct):
    content: list[_TokenLogprobs] | None = None


class _Choice(Struct):
    finish_reason: str | None = None
    logprobs: Raw = NULL
    """Read only for the likeliest tokens, which `engine_data` lacks."""


class _Completion(Struct):
    choices: tuple[_Choice]
    usage: Usage | None = None
    nvext: _Extension | None = None


class _Details(Struct):
    type: str | None = None
    limit: int | None = None


class _Refusal(Struct):
    details: _Details | None = None


class DynamoEngine(VllmSampler):
    name = "dynamo"
    max_logprobs = 20  # the frontend refuses more
    session_headers = (*HttpEngine.session_headers, "X-Dynamo-Session-ID")

    def __init__(
        self,
        url: str,
        *,
        discovery_url: str | Sequence[str] | None = None,
        allow_missing_stop_token: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(url, **options)
        urls = [discovery_url] if isinstance(discovery_url, str) else discovery_url
        self._discovery = Discovery([HttpServer(url, headers=self.headers) for url in urls]) if urls else None
        self._allow_missing_stop_token = allow_missing_stop_token

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        async with super().running() as info:
            if self._discovery:
                await self._discovery.survey(self.model)
            yield info

    async def generate(self, request: Request) -> Generation:
        if self._discovery is None or request.adapter:
            return await super().generate(request)
        before = self._discovery.last_version  # one worker is asked for its version after each reply
        generation = await super().generate(request)
        generation.weight_versions = one_span(before, await self._discovery.version(), len(generation.token_ids))
        return generation

    async def require(self, feature: Feature) -> None:
        if feature == "images":
            raise Unsupported(
                f"{self} cannot take images beside token IDs, so their tokens could not be checked. Serve this model "
                "with vLLM or SGLang, behind vLLM Router if there are several, and use Policy.vllm or Policy.sglang."
            )

    async def ask(self, request: Request, top_logprobs: int | None = None) -> ServerAnswer:
        generation, data, choice = await self._complete(request, top_logprobs)
        if not top_logprobs:
            return ServerAnswer(generation, data.sampling_mask)
        content = (self.decode_field(choice.logprobs, _Logprobs) or _Logprobs()).content or []
        return ServerAnswer(
            generation, data.sampling_mask, [top_logprobs_of(token.top_logprobs or []) for token in content]
        )

    async def ask_prompt_logprobs(self, request: Request, start: int, top_k: int) -> Raw:
        _, data, _ = await self._complete(request, None, prompt_logprobs=top_k)
        return data.prompt_logprobs

    async def list_workers(self) -> Sequence[Worker]:
        await self.check_health()
        discovery = self._discovery or Discovery([self])  # an ingress may put both on one port
        if await self.is_router() and len(frontends := await self.routed_urls()) > len(discovery.servers):
            raise UsageError(
                f"{self} is a router before {len(frontends)} servers, and an update must reach all their workers. "
                "Give `discovery_url` a list, with one address for each frontend."
            )
        return await discovery.workers(self.model)

    async def _complete(
        self, request: Request, top_logprobs: int | None, **more: object
    ) -> tuple[Generation, _EngineData, _Choice]:
        if request.images:
            await self.require("images")
        prompt = request.prompt_json()
        fields = self.chat_fields(request, top_logprobs) | more
        fields["nvext"] = {"token_data": Raw(prompt), "extra_fields": ("engine_data",)}
        body = msgspec.json.encode(fields)
        status, body = response = await self.send("POST", "/v1/chat/completions", body, session=request.session)
        if status == 200:
            return self._read(self.decode(with_echo_marked(body, prompt), _Completion), request)
        if status == 400 and b"context_length" in body:
            # Unlike vLLM, Dynamo also refuses a prompt that fits when `max_tokens` more would not.
            limit = (self.decode(body, _Refusal).details or _Details()).limit or 0
            if 0 < (room := limit - len(request.prompt_ids)) < request.max_tokens:
                return await self._complete(replace(request, max_tokens=room), top_logprobs, **more)
            raise ContextOverflow(str(self.failure(response)))
        error = self.failure(response)
        if status == 404:
            raise EngineUnavailable(f"{error} It has no worker for the model yet, or all have shut down.")
        if status == 400 and b"Unsupported parameter" in body:
            raise EngineError(
                f"{error} A router before it, such as vLLM Router, adds fields that Dynamo refuses. "
                "Start the frontend with DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS=1."
            )
        raise error

    def _read(self, completion: _Completion, request: Request) -> tuple[Generation, _EngineData, _Choice]:
        (choice,), usage = completion.choices, completion.usage or Usage()
        data = completion.nvext.engine_data if completion.nvext else None
        if choice.finish_reason not in ("stop", "length", "tool_calls") or (data and not data.finished):
            raise EngineUnavailable(f"{self} did not finish the generation. Check its workers' logs.")
        if data is None:
            raise EngineError(
                f"{self} returned no `nvext.engine_data`. Its workers must be `dynamo.vllm` (SGLang, TensorRT-LLM and "
                "the mocker send none), DYN_DISABLE_FRONTEND_NVEXT must be unset, and any proxy must pass `nvext` on."
            )
        ids, logprobs = data.completion_token_ids, data.completion_logprobs
        if ids is None or data.prompt_token_ids == NULL:
            raise EngineError(f"{self} put no token IDs in `engine_data`. Its workers must be `dynamo.vllm`.")
        advice = "Check for a proxy that drops `nvext.token_data`, and that DYN_DISABLE_FRONTEND_NVEXT is unset."
        self.check_echo(data.prompt_token_ids, request, advice)
        stopped = bool(ids) and ids[-1] in request.stop_token_ids
        cut_off = not stopped and (choice.finish_reason == "length" or len(ids) == request.max_tokens)
        unexplained = not (stopped or cut_off) and bool(request.stop_token_ids)
        if not ids or (unexplained and not self._allow_missing_stop_token):
            raise Aborted(
                f"{self} said `stop` after {len(ids)} tokens with no stop token, which is how a cancelled generation "
                f"arrives. If {ids[-1:]} is a stop token of the model, give a `tokenizer` whose generation_config.json "
                "says so. If its back end always leaves the stop token out, pass `allow_missing_stop_token=True`.",
                Generation(ids, logprobs, "abort") if ids and logprobs and len(logprobs) == len(ids) else None,
            )
        if logprobs is None or len(logprobs) != len(ids):
            raise EngineError(
                f"{self} put {len(ids)} token IDs but {len(logprobs or ())} logprobs in `engine_data`. A worker leaves "
                "them out if a proxy drops `logprobs`, or if its engine gave too few."
            )
        counted = usage.completion_tokens
        if counted is not None and counted not in (len(ids), len(ids) + unexplained):
            raise EngineError(
                f"{self} counted {counted} tokens but put {len(ids)} IDs in `engine_data`. "
                "Check for a worker that was replaced during the request, or that trims its output."
            )
        cached = data.kv_cache_hit.reused_tokens if data.kv_cache_hit else usage.cached_tokens
        generation = Generation(ids, logprobs, "length" if cut_off else "stop", cached, data.weight_versions or [])
        return generation, data, choice
