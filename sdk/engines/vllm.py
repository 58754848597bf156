"""A stock vLLM server, or a router before several, through `/v1/completions` with token IDs as the prompt.

SMG refuses such prompts, so through it the IDs go to the chat route, in the field that vLLM has for a prefill stage's
IDs. Images need `/inference/v1/generate`. Kept sets, schemas and scoring take that route too, where it is on.

A reply counts only if it echoes the prompt unchanged and accounts for every token; an abort is never an ending.
"""

import io
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, Unsupported
from tokengym.sdk import http
from tokengym.sdk.engines.base import EngineInfo, Feature
from tokengym.sdk.engines.http_engine import NULL, ModelCard, Usage, with_echo_marked, with_placeholders
from tokengym.sdk.engines.vllm_sampler import Candidate, ServerAnswer, VllmSampler, top_logprobs_of
from tokengym.sdk.engines.workers import FleetEngine, VllmWorker
from tokengym.sdk.types import Experts, Generation, Request, WeightSpan

# As worded by the releases from 0.10 to 0.35.
_OVERFLOW = re.compile(rb"maximum (context|model) length|max_(completion_)?tokens.{0,40}(too large|at least 1)")
_TEXT_PROMPTS_ONLY = b"StringOrArray"
"""In SMG's refusal of a list of IDs."""
_REWRITTEN = "Check for a proxy that rewrites prompts."
_OLD_VLLM = (
    "SMG refuses IDs as a prompt, and its workers did not read them from `kv_transfer_params`, as vLLM 0.35 does. "
    "Upgrade them, use vLLM Router, or put `tokengym gateway` before each worker and use Policy.dynamo."
)
_GENERATE = "/inference/v1/generate"
_NO_IMAGES = re.compile(rb"not a multimodal model|At most 0 image")
_CHAT_TOP_LOGPROBS = 20
"""The most that SMG lets through."""
_SESSIONS_REMEMBERED = 50_000


class _TokenLogprob(Struct, gc=False):
    logprob: float
    top_logprobs: Raw = NULL


class _Logprobs(Struct):
    token_logprobs: list[float] | None = None
    top_logprobs: Raw = NULL
    content: list[_TokenLogprob] | None = None
    """The form that the chat route and the generate route use."""


class _Choice(Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL
    logprobs: _Logprobs | None = None
    weight_versions: list[WeightSpan] | None = None
    routed_experts: Raw = NULL
    sampling_mask: Raw = NULL
    prompt_logprobs: Raw = NULL


class _ImageSpan(Struct):
    offset: int
    length: int


class _Completion(Struct):
    choices: tuple[_Choice]
    usage: Usage | None = None
    prompt_token_ids: Raw = NULL
    prompt_logprobs: Raw = NULL
    """The chat route and the generate route put these two here, and not in the choice."""
    mm_placeholders: dict[str, list[_ImageSpan]] | None = None


class VllmEngine(VllmSampler, FleetEngine):
    name = "vllm"
    reports_versions = True
    worker_kind = VllmWorker
    _through_chat = False
    _is_stock = True
    _lacks_generate_route = False

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._images_sent: LRUCache[str, set[str]] = LRUCache(_SESSIONS_REMEMBERED)
        """For each session, the digests of the images that its worker has read."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        self._lacks_generate_route = False  # the server may have been started again with other flags
        async with super().running() as info:
            yield info

    async def require(self, feature: Feature) -> None:
        if feature == "images" and not await self.has_generate_route():
            raise self._no_route_for_images()

    async def has_generate_route(self) -> bool:
        """Tell whether `/inference/v1/generate` is on, and can be reached through any router."""
        await self.traits()
        return not self._lacks_generate_route

    def release(self, session: str) -> None:
        self._images_sent.pop(session, None)

    async def ask(self, request: Request, top_logprobs: int | None = None) -> ServerAnswer:
        reply = None
        if request.images or request.schema is not None or top_logprobs is not None:
            reply = await self._post_generate(request, {"logprobs": top_logprobs or 0})
        reply = reply or await self._post_completion(request, top_logprobs)
        generation, (choice,) = self._read(reply, request), reply.choices
        if not top_logprobs or choice.logprobs is None:
            return ServerAnswer(generation, choice.sampling_mask)
        rows: list[Any]
        if content := choice.logprobs.content:
            rows = [self.decode_field(token.top_logprobs, list[Candidate]) for token in content]
        else:
            rows = self.decode_field(choice.logprobs.top_logprobs, list[dict[str, float] | None]) or []
        return ServerAnswer(generation, choice.sampling_mask, [top_logprobs_of(row or []) for row in rows])

    async def ask_prompt_logprobs(self, request: Request, start: int, top_k: int) -> Raw:
        # Only the generate route can start in the middle, and so read what comes before from the prefix cache.
        cached = {"prompt_logprob_start": start - 1, "skip_reading_prefix_cache": False, "detokenize": False}
        reply = await self._post_generate(request, {"logprobs": 0, "prompt_logprobs": top_k} | cached)
        reply = reply or await self._post_completion(request, None, prompt_logprobs=top_k)
        if self._read(reply, request).finish_reason == "abort":
            raise EngineUnavailable(f"{self} did not finish scoring: 'abort'.")
        return reply.choices[0].prompt_logprobs if reply.prompt_logprobs == NULL else reply.prompt_logprobs

    async def list_models(self) -> list[ModelCard]:
        cards = await super().list_models()
        self._is_stock = all(card.owned_by == "vllm" for card in cards)
        if not any(card.owned_by == "self_hosted" for card in cards):
            return cards
        # SMG writes a list of its own, and keeps what the workers said under its workers' labels.
        labels = {worker.model_id: worker.labels for worker in await self.list_routed()}
        return [_labelled(card, labels.get(card.id, {})) for card in cards]

    async def check_route(self) -> None:
        if not self._is_stock:  # whatever relays vLLM's own model list relays its requests too
            await super().check_route()

    async def _post_completion(self, request: Request, top_logprobs: int | None, **more: object) -> _Completion:
        prompt, through_chat = request.prompt_json(), self._through_chat
        if through_chat:
            top_logprobs = top_logprobs and min(top_logprobs, _CHAT_TOP_LOGPROBS)
            path, fields = "/v1/chat/completions", self.chat_fields(request, top_logprobs)
            fields["kv_transfer_params"] = {"prompt_token_ids": Raw(prompt)}
        else:
            path, fields = "/v1/completions", self.sampling_fields(request)
            fields.update(prompt=Raw(prompt), skip_special_tokens=False, logprobs=top_logprobs or 0)
            if top_logprobs:
                fields["return_tokens_as_token_ids"] = True
            if request.schema is not None:
                fields["structured_outputs"] = {"json": request.schema}
        fields.update(more, return_token_ids=True, return_weight_versions=True)
        if request.routed_experts_from is not None:
            fields["routed_experts_prompt_start"] = request.routed_experts_from
        status, body = response = await self.send("POST", path, msgspec.json.encode(fields), session=request.session)
        if status == 200:
            return self.decode(with_echo_marked(body, prompt), _Completion)
        if status == 400 and _TEXT_PROMPTS_ONLY in body and not through_chat:
            self._through_chat = True
            return await self._post_completion(request, top_logprobs, **more)
        raise self._refusal(response)

    async def _post_generate(self, request: Request, more: dict[str, Any]) -> _Completion | None:
        """Use the generate route, with `more` sampling values. If it is off, return None or refuse any images."""
        if not self._lacks_generate_route:
            known = self._images_sent.get(request.session, set())
            prompt = request.prompt_json()
            body = msgspec.json.encode(self._generate_fields(request, prompt, known, more))
            status, body = response = await self.send("POST", _GENERATE, body, session=request.session)
            reply = self.decode(with_echo_marked(body, prompt), _Completion) if status == 200 else None
            if reply and reply.prompt_token_ids != NULL:  # before 0.35 the route gives no echo
                if request.images and request.session:
                    digests = {image.image.digest for image in request.images}
                    self._images_sent[request.session] = known | digests
                return reply
            if known and request.images and status in (400, 500) and not _OVERFLOW.search(body):
                self._images_sent.pop(request.session, None)  # the server may have dropped one from its cache
                return await self._post_generate(request, more)
            if status not in (200, 403, 404, 405) or b"NotFoundError" in body:
                raise self._refusal(response)
            self._lacks_generate_route = True
        if request.images:
            raise self._no_route_for_images()
        return None

    def _generate_fields(
        self, request: Request, prompt: bytes, known: set[str], more: dict[str, Any]
    ) -> dict[str, object]:
        """Return the generate route's request. An image whose digest is `known` is only named, and not sent again."""
        values = self.sampling_fields(request) | more
        fields = {"model": values.pop("model"), "token_ids": Raw(prompt), "return_token_ids": True}
        if request.routed_experts_from is not None:
            values["routed_experts_prompt_start"] = request.routed_experts_from
        if request.schema is not None:
            values["structured_outputs"] = {"json": request.schema}
            fields["reasoning_ended"] = True  # or a server with a reasoning parser would wait for the reasoning's end
        if request.images:
            fields["token_ids"] = with_placeholders(request)
            fields["content_parts"] = [
                {"type": "image_url", "uuid": image.digest} | ({} if image.digest in known else {"url": image.url})
                for image in (placed.image for placed in request.images)
            ]
        return fields | {"sampling_params": values}

    def _refusal(self, response: http.Response) -> Exception:
        (status, body), error = response, self.failure(response)
        if status == 400 and _OVERFLOW.search(body):
            return ContextOverflow(str(error))
        if status == 400 and b"Unsupported parameter(s)" in body:
            return EngineError(f"{error} If this is Dynamo, use Policy.dynamo (--engine dynamo).")
        if _NO_IMAGES.search(body):
            return Unsupported(f"{error} Serve a model that can see, with a --limit-mm-per-prompt that allows images.")
        return error

    def _no_route_for_images(self) -> Unsupported:
        return Unsupported(
            f"{self} cannot take images, since they need {_GENERATE} of vLLM 0.35 or later. Start vLLM with "
            "--enable-scale-out. SMG does not pass that route on, so use vLLM Router in its place."
        )

    def _check_images(self, completion: _Completion, request: Request) -> None:
        """Raise unless the server put each image in its place. It answers 200 when it has ignored them, too."""
        spans = (completion.mm_placeholders or {}).get("image", [])
        pairs = zip(spans, request.images, strict=False)
        count = sum(span.offset < image.end and image.start < span.offset + span.length for span, image in pairs)
        if not count == len(spans) == len(request.images):
            raise EngineError(
                f"{self} read {len(spans)} images for the prompt's {len(request.images)}, and {count} in their places. "
                "Check that the model can see, and that any proxy passes `content_parts` on."
            )

    def _read(self, completion: _Completion, request: Request) -> Generation:
        (choice,), usage = completion.choices, completion.usage or Usage()
        aborted = choice.finish_reason == "abort" and choice.token_ids and choice.logprobs
        if choice.finish_reason not in ("stop", "length") and not aborted:
            raise EngineUnavailable(f"{self} did not finish the generation: {choice.finish_reason!r}.")
        echo = completion.prompt_token_ids if choice.prompt_token_ids == NULL else choice.prompt_token_ids
        if choice.token_ids is None or echo == NULL:
            raise EngineError(
                f"{self} returned no token IDs. It must be vLLM 0.10.2 or later, "
                "and any proxy before it must pass `return_token_ids` on."
            )
        given = choice.logprobs or _Logprobs()
        logprobs = [token.logprob for token in given.content] if given.content else given.token_logprobs
        if logprobs is None:
            raise EngineError(f"{self} returned no logprobs.")
        self.check_echo(echo, request, _OLD_VLLM if self._through_chat else _REWRITTEN)
        if request.images:
            self._check_images(completion, request)
        if usage.completion_tokens not in (None, len(choice.token_ids)):
            raise EngineError(
                f"{self} counted {usage.completion_tokens} tokens but returned {len(choice.token_ids)} IDs."
            )
        return Generation(
            choice.token_ids,
            logprobs,
            "abort" if aborted else "stop" if choice.finish_reason == "stop" else "length",
            usage.cached_tokens,
            choice.weight_versions or [],
            None if request.routed_experts_from is None else self._experts(choice.routed_experts),
        )

    def _experts(self, encoded: Raw) -> Experts | None:
        """Read the routed experts, which come as a .npy file in base64."""
        if encoded == NULL:
            return None
        try:
            return np.lib.format.read_array(io.BytesIO(self.decode(bytes(encoded), bytes)), allow_pickle=False)
        except ValueError as error:
            raise EngineError(f"{self} returned routed experts that cannot be read: {error}") from None


def _labelled(card: ModelCard, labels: dict[str, str]) -> ModelCard:
    length = labels.get("max_model_len", "")
    return replace(card, root=labels.get("model_path"), max_model_len=int(length) if length.isdecimal() else None)
