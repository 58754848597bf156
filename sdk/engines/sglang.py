"""A stock SGLang server, or a router before several, through its native `/generate` with token IDs as the prompt.

A reply counts only if it echoes the prompt unchanged and has a logprob for each ID; an abort is never an ending.
"""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, Unsupported, UsageError
from tokengym.sdk import http
from tokengym.sdk.engines.base import EngineInfo, Feature, ScoreRequest
from tokengym.sdk.engines.http_engine import NULL, with_echo_marked, with_placeholders
from tokengym.sdk.engines.kept_sets import with_masks
from tokengym.sdk.engines.workers import FleetEngine, SglangWorker
from tokengym.sdk.types import NOT_FINITE, Experts, Generation, Request, Scores, WeightSpan

_OVERFLOW = re.compile(rb"maximum (context|allowed) length|exceeds the KV memory budget")
_ROOM = re.compile(rb"context length is (\d+) tokens.*?: (\d+) tokens from the input")
_NO_MASK = re.compile(rb"sampling.mask")
_NO_GRAMMAR = "cannot obey a schema. Start it without `--grammar-backend none`."

_Logprob = tuple[float | None, int, Any]
"""A logprob, its token's ID and its text. JSON has no minus infinity, so that comes as null."""


class _ModelInfo(Struct):
    tokenizer_path: str | None = None
    has_image_understanding: bool | None = None


class _ServerInfo(Struct):
    grammar_backend: str | None = None


class _Ending(Struct):
    type: str


class _Meta(Struct):
    finish_reason: _Ending | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    output_token_logprobs: list[_Logprob] | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    output_token_sampling_logprobs: list[float] | None = None
    input_token_logprobs: list[_Logprob] | None = None
    input_top_logprobs: list[list[_Logprob] | None] | None = None
    weight_versions: list[WeightSpan] | None = None
    routed_experts: bytes | None = None


class _Reply(Struct):
    meta_info: _Meta
    output_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL


class SglangEngine(FleetEngine):
    name = "sglang"
    reports_versions = True
    truncates_logprobs = False
    worker_kind = SglangWorker
    processor_flag = "--mm-process-config"

    def __init__(self, url: str, *, admin_api_key: str | None = None, model_files: Any = None, **options: Any) -> None:
        """`model_files` is the policy's tokenizer, beside which the model's config.json may be."""
        admin_key = admin_api_key or os.environ.get("SGLANG_ADMIN_API_KEY")
        super().__init__(url, workers_key=admin_key, **options)
        is_place = isinstance(model_files, str | os.PathLike)
        self._model_files = os.fspath(model_files) if is_place else getattr(model_files, "name_or_path", None)
        self._info: EngineInfo | None = None
        self._own_adapter: str | None = None
        self._expert_shape: tuple[int, int] | None = None

    async def check_health(self) -> EngineInfo:
        """Describe the server. An update renames its model, so the first name is kept, or that of its tokenizer."""
        cards = await self.list_models()
        if self._info is None:
            tokenizer = (await self.look_for("/model_info", _ModelInfo) or _ModelInfo()).tokenizer_path
            asked, is_renamed = self.model, self.model == tokenizer
            self.model = None if is_renamed else asked
            info = await super().check_health()
            self._own_adapter = next((card.id for card in cards if card.id == asked and card.parent), None)
            self._info = replace(info, model=asked or info.model, tokenizer=tokenizer or info.tokenizer)
        return self._info

    async def require(self, feature: Feature) -> None:
        # A router may not pass these routes on. Then the first reply shows whether the feature is there.
        if feature == "images":
            model = await self.look_for("/model_info", _ModelInfo)
            if model and model.has_image_understanding is False:
                raise Unsupported(f"{self} cannot take images. Serve a model that can see, with --enable-multimodal.")
        elif feature == "schemas":
            server = await self.look_for("/server_info", _ServerInfo)
            if server and server.grammar_backend == "none":
                raise Unsupported(f"{self} {_NO_GRAMMAR}")

    async def generate(self, request: Request) -> Generation:
        sampling, more = request.sampling, {}
        if wants_mask := request.needs_kept and sampling.truncates and sampling.top_k > 0:  # SGLang needs a top_k
            more["return_sampling_mask"] = True
        status, body = response = await self._post(request, more)
        if status == 200:
            return await self._read(self.decode(body, _Reply), request)
        if status == 400 and wants_mask and _NO_MASK.search(body):
            return await self.generate(replace(request, needs_kept=False))  # the set is past the server's limit
        # SGLang also refuses a prompt that fits when `max_tokens` more would not.
        if status == 400 and (sizes := _ROOM.search(body)) and 0 < int(sizes[1]) - int(sizes[2]) < request.max_tokens:
            return await self.generate(replace(request, max_tokens=int(sizes[1]) - int(sizes[2])))
        raise self._refusal(response)

    async def score(self, request: ScoreRequest) -> Scores:
        asked = Request(prompt_ids=request.token_ids, max_tokens=0, session=request.session, adapter=request.adapter)
        asked = replace(asked, images=request.images, vision=request.vision)
        # The first row has no logprob, and what comes before it is read from the prefix cache.
        response = await self._post(asked, {"logprob_start_len": request.start - 1, "top_logprobs_num": request.top_k})
        if response[0] != 200:
            raise self._refusal(response)
        reply = self.decode(response[1], _Reply)
        meta, ids = reply.meta_info, request.token_ids[request.start :]
        if meta.finish_reason is None or meta.finish_reason.type == "abort":
            raise EngineUnavailable(f"{self} did not finish scoring.")
        self._check_prompt(reply, asked)
        rows, tops = (meta.input_token_logprobs or [])[1:], (meta.input_top_logprobs or [])[1:]
        # It writes 0 for an image's tokens, and for the vocabulary's last.
        if len(rows) != len(ids) or any(row[1] not in (id_, 0) for row, id_ in zip(rows, ids, strict=True)):
            raise EngineError(f"{self} returned {len(rows)} scores that are not those of the {len(ids)} tokens.")
        likeliest = [[(row[1], _value(row)) for row in top or ()] for top in tops]
        return self.checked_scores(request, [_value(row) for row in rows], likeliest)

    async def _post(self, request: Request, more: Mapping[str, object]) -> http.Response:
        """Send a request with `more` fields. In the reply, an echo that is right has been marked as such."""
        prompt, sampling = request.prompt_json(), request.sampling
        # All are sent, so that the server's --preferred-sampling-params fill in none.
        values = {
            "max_new_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "sampling_seed": request.seed,
            "stop_token_ids": request.stop_token_ids,
            "no_stop_trim": True,
            "skip_special_tokens": False,
        }
        if request.schema is not None:
            values["json_schema"] = json.dumps(request.schema)
        fields: dict[str, object] = {"input_ids": Raw(prompt), "sampling_params": values}
        fields.update(more, return_logprob=True, return_prompt_token_ids=True)
        if request.images:  # SGLang has no way to name an image that it has read before
            fields.update(input_ids=with_placeholders(request), image_data=[each.image.url for each in request.images])
        if adapter := request.adapter or self._own_adapter:
            fields["lora_path"] = adapter
        if request.routed_experts_from is not None:
            fields.update(return_routed_experts=True, routed_experts_start_len=request.routed_experts_from)
        response = await self.send("POST", "/generate", msgspec.json.encode(fields), session=request.session)
        return http.Response((200, with_echo_marked(response[1], prompt))) if response[0] == 200 else response

    def _refusal(self, response: http.Response) -> Exception:
        (status, body), error = response, self.failure(response)
        if status == 400 and _OVERFLOW.search(body):
            return ContextOverflow(str(error))
        if status == 400 and b"--grammar-backend none" in body:
            return Unsupported(f"{self} {_NO_GRAMMAR}")
        if status == 404:
            return EngineError(f"{error} If this is vLLM, use Policy.vllm (--engine vllm).")
        return error

    def _check_prompt(self, reply: _Reply, request: Request) -> None:
        if reply.prompt_token_ids == NULL:
            raise EngineError(
                f"{self} did not return the prompt's IDs, as SGLang 1.0 does. "
                "Any proxy before it must pass `return_prompt_token_ids` on."
            )
        advice = "Start it without --allow-auto-truncate, and check for a proxy that rewrites prompts."
        self.check_echo(reply.prompt_token_ids, request, advice)

    async def _read(self, reply: _Reply, request: Request) -> Generation:
        meta, ids = reply.meta_info, reply.output_ids
        ending, pairs = meta.finish_reason and meta.finish_reason.type, meta.output_token_logprobs or []
        are_paired = [pair[1] for pair in pairs] == ids
        if ending not in ("stop", "length") and not (ending == "abort" and ids and are_paired):
            raise EngineUnavailable(f"{self} did not finish the generation: {ending!r}.")
        self._check_prompt(reply, request)
        if ids is None:
            raise EngineError(f"{self} did not return the output's IDs, as SGLang 1.0 does.")
        if not are_paired:
            raise EngineError(f"{self} returned {len(ids)} token IDs, and {len(pairs)} logprobs that are not theirs.")
        if meta.completion_tokens not in (None, len(ids)):
            raise EngineError(f"{self} counted {meta.completion_tokens} tokens but returned {len(ids)} IDs.")
        experts = None
        if request.routed_experts_from is not None and meta.routed_experts:
            experts = await self._shaped(meta.routed_experts)
        masks, renormalised = meta.output_token_sampling_mask, meta.output_token_sampling_logprobs
        generation = Generation(
            ids,
            renormalised if masks and renormalised else [NOT_FINITE if pair[0] is None else pair[0] for pair in pairs],
            "abort" if ending == "abort" else "stop" if ending == "stop" else "length",
            meta.cached_tokens,
            meta.weight_versions or [],
            experts,
        )
        return with_masks(generation, masks) if masks and renormalised else generation

    async def _shaped(self, data: bytes) -> Experts:
        """Give routed experts their shape from the model's config, since SGLang sends bare numbers."""
        if self._expert_shape is None:
            places = [self._model_files, (await self.check_health()).tokenizer]
            self._expert_shape = await asyncio.to_thread(_expert_shape, list(filter(None, places)))
        try:
            return np.frombuffer(data, "<i4").reshape(-1, *self._expert_shape)
        except ValueError:
            raise EngineError(
                f"{self} returned routed experts that do not fit (layers, k) = {self._expert_shape}."
            ) from None


def _value(row: _Logprob) -> float:
    return NOT_FINITE if row[0] is None else row[0]


def _expert_shape(places: list[str]) -> tuple[int, int]:
    from huggingface_hub import hf_hub_download

    for place in places:
        try:
            file = Path(place, "config.json") if os.path.isdir(place) else Path(hf_hub_download(place, "config.json"))
            config = json.loads(file.read_bytes())
            config = config.get("text_config") or config
            layers = config.get("num_hidden_layers") or len(config["layers_block_type"])
            return int(layers), int(config.get("num_experts_per_tok") or config["num_experts_per_token"])
        except Exception:  # the Hub's client has many kinds
            continue
    raise UsageError(
        "SGLang's routed experts come without their shape, and there is no config.json with `num_hidden_layers` and "
        f"`num_experts_per_tok` at {' or '.join(places)}. Set `tokenizer` to the model's name, or to a folder with one."
    )
