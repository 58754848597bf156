"""An engine behind SGLang's routes, for faults that a real server does not give on demand."""

import base64
import json

from aiohttp import web

from tests.support.vllm_rules import Refusal, expand_images
from tokengym.environments.core.images import read_image
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.types import Generation, Request, Sampling


class SglangWire:
    """`tamper(reply)` may change a reply in place, or return a response to send instead.

    `images` is an `ImageExpander` where the model can see. Masks come from the engine's own kept sets.
    """

    def __init__(self, engine, *, tamper=None, images=None, grammar_backend="xgrammar"):
        self.engine, self.tamper, self.bodies = engine, tamper, []
        self.images, self.grammar_backend = images, grammar_backend
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_get("/{_:model|server}_info", self._info)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/generate", self._generate)

    async def _models(self, _):
        return web.json_response({"data": [{"id": "scripted", "owned_by": "sglang", "root": "scripted"}]})

    async def _info(self, _):
        return web.json_response(
            {"has_image_understanding": bool(self.images), "grammar_backend": self.grammar_backend}
        )

    async def _score(self, request, start, top_k):
        """Its first row has no logprob, and it writes 0 for an image's tokens."""
        asked = {name: getattr(request, name) for name in ("session", "images", "vision")}
        scores = await self.engine.score(
            ScoreRequest(token_ids=request.prompt_ids, start=start + 1, top_k=top_k, **asked)
        )
        ids = [0 if request.vision and id_ == request.vision.pixel_id else id_ for id_ in request.prompt_ids[start:]]
        tops = zip(scores.top_logprobs, scores.top_ids, strict=True)
        return {
            "input_token_logprobs": [[*pair, None] for pair in zip([None, *scores.logprobs], ids, strict=True)],
            "input_top_logprobs": [None, *([[*pair, None] for pair in zip(*top, strict=True)] for top in tops)],
        }

    async def _generate(self, http_request):
        self.bodies.append(body := await http_request.json())
        given = body["sampling_params"]
        request = Request(
            prompt_ids=body["input_ids"],
            max_tokens=given["max_new_tokens"],
            sampling=Sampling(temperature=given["temperature"], top_p=given["top_p"], top_k=max(given["top_k"], 0)),
            seed=given["sampling_seed"],
            stop_token_ids=tuple(given["stop_token_ids"]),
            session=http_request.headers.get("X-Session-ID", ""),
            routed_experts_from=body.get("routed_experts_start_len"),
            schema=json.loads(given.get("json_schema", "null")),
            needs_kept=body.get("return_sampling_mask", False),
        )
        if request.needs_kept and not 0 < request.sampling.top_k <= 4096:
            return Refusal(400, "return_sampling_mask requires finite 1 < top_k <= 4096.").response()
        if self.images and body.get("image_data"):
            expand_images(request, [read_image(url) for url in body["image_data"]], self.images)
        generation = await self.engine.generate(request) if request.max_tokens else Generation([], [], "length")
        ids, experts = generation.token_ids, generation.routed_experts
        meta = {
            "finish_reason": {"type": generation.finish_reason},
            "completion_tokens": len(ids),
            "cached_tokens": 0,
            "output_token_logprobs": [[*pair, None] for pair in zip(generation.logprobs, ids, strict=True)],
            "weight_versions": [{"version": "default", "start": 0, "end": len(ids)}],
        }
        if "logprob_start_len" in body:
            meta |= await self._score(request, body["logprob_start_len"], body["top_logprobs_num"])
        if request.needs_kept and generation.kept:
            meta["output_token_sampling_mask"] = [kept.tolist() for kept in generation.kept]
            meta["output_token_sampling_logprobs"] = generation.logprobs
            for row in meta["output_token_logprobs"]:
                row[0] -= 0.25  # these come before top-p and top-k
        if experts is not None:
            meta["routed_experts"] = base64.b64encode(experts.astype("<i4").tobytes()).decode()
        reply = {"text": "", "output_ids": list(ids), "prompt_token_ids": request.prompt_ids, "meta_info": meta}
        instead = self.tamper(reply) if self.tamper else None
        return instead if isinstance(instead, web.Response) else web.json_response(reply)
