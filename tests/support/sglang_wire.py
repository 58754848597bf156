"""An engine behind SGLang's routes, for faults that a real server does not give on demand."""

import base64

from aiohttp import web

from tokengym.sdk.types import Request, Sampling


class SglangWire:
    """`tamper(reply)` may change a reply in place, or return a response to send instead."""

    def __init__(self, engine, *, tamper=None):
        self.engine, self.tamper, self.bodies = engine, tamper, []
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/generate", self._generate)

    async def _models(self, _):
        return web.json_response({"data": [{"id": "scripted", "owned_by": "sglang", "root": "scripted"}]})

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
        )
        generation = await self.engine.generate(request)
        ids, experts = generation.token_ids, generation.routed_experts
        meta = {
            "finish_reason": {"type": generation.finish_reason},
            "completion_tokens": len(ids),
            "cached_tokens": 0,
            "output_token_logprobs": [[*pair, None] for pair in zip(generation.logprobs, ids, strict=True)],
            "weight_versions": [{"version": "default", "start": 0, "end": len(ids)}],
        }
        if experts is not None:
            meta["routed_experts"] = base64.b64encode(experts.astype("<i4").tobytes()).decode()
        reply = {"text": "", "output_ids": list(ids), "prompt_token_ids": body["input_ids"], "meta_info": meta}
        instead = self.tamper(reply) if self.tamper else None
        return instead if isinstance(instead, web.Response) else web.json_response(reply)
