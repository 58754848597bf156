"""Workers that can be paused and updated, behind vLLM's and Dynamo's routes, over any engine."""

import asyncio
import contextlib
import functools
import json

import numpy as np
from aiohttp import web
from safetensors.numpy import save_file

from tests.support.scripted_engine import VllmWire, serving
from tests.support.vllm_rules import Refusal, VllmFlags, sample_as_vllm
from tokengym.sdk.types import Request, Sampling


class Controls:
    """What a worker does on pause, load, flush and resume. `calls` logs them; `faults[name]` is sent instead.

    `load(folder)` changes the engine's weights, if it has any.
    """

    def __init__(self, load=None):
        self.calls, self.faults = [], {}
        self.version = self.folder = None
        self.paused = False
        self.adapters, self.asked_for = {}, []
        self._load = load

    async def run(self, name, argument=None):
        """The fault to send, if there is one: a status, a JSON body, or an async function that gives either."""
        self.calls.append(name)
        if (fault := self.faults.get(name)) is not None:
            fault = await fault() if callable(fault) else fault
        if fault is not None:
            return web.Response(status=fault) if isinstance(fault, int) else web.json_response(fault)
        if name in ("pause", "resume"):
            self.paused = name == "pause"
        elif name == "version":
            self.version = argument
        elif name == "load adapter":
            self.adapters.update([argument])
        elif name == "unload adapter":
            self.adapters.pop(argument, None)
        elif name == "load":
            assert self.paused
            self.folder = argument
            if self._load:
                await asyncio.to_thread(self._load, argument)
        return None

    def serves(self, model):
        self.asked_for.append(model)
        return model == "scripted" or model in self.adapters

    async def until_resumed(self):
        while self.paused:
            await asyncio.sleep(0.005)


class DynamoBackend:
    """What `dynamo.vllm` does, over any engine. `tamper(chunk)` may change what goes to the frontend."""

    def __init__(self, engine, *, load=None, tamper=None, **flags):
        self.engine, self.tamper, self.controls = engine, tamper, Controls(load)
        self.requests, self.flags = [], VllmFlags(**flags)
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_post("/generate", self._generate)
        self.app.router.add_post("/engine/{route}", self._control)
        self.app.cleanup_ctx.append(self._running)

    async def _running(self, _):
        async with self.engine.running():
            yield

    async def generate(self, request):
        """The one chunk that a worker yields for the frontend's request."""
        self.requests.append(request)
        prompt, stops, options = request["token_ids"], request["stop_conditions"], request["sampling_options"]
        await self.controls.until_resumed()
        sampled = await sample_as_vllm(
            self.engine,
            Request(
                prompt_ids=prompt,
                max_tokens=stops["max_tokens"],
                sampling=Sampling(
                    temperature=options["temperature"], top_p=options["top_p"], top_k=max(options["top_k"], 0)
                ),
                seed=options["seed"] or 0,
                stop_token_ids=(*(stops.get("stop_token_ids") or ()), *(stops.get("stop_token_ids_hidden") or ())),
                session=(request.get("agent_context") or {}).get("session_id", ""),
                schema=(options.get("guided_decoding") or {}).get("json"),
            ),
            request["output_options"],
            self.flags,
        )
        await self.controls.until_resumed()
        generation = sampled.generation
        ids = generation.token_ids
        data = {"prompt_token_ids": prompt, "completion_token_ids": list(ids), "finished": True}
        chunk = {"index": 0, "token_ids": ids, "finish_reason": generation.finish_reason, "engine_data": data}
        if request["output_options"].get("logprobs") is not None:
            chunk["log_probs"], data["completion_logprobs"] = generation.logprobs, list(generation.logprobs)
        if sampled.top_logprobs:
            chunk["top_logprobs"] = [token["top_logprobs"] for token in sampled.content()]
        extras = {"sampling_mask": sampled.masks, "prompt_logprobs": sampled.prompt_logprobs}
        data.update({name: value for name, value in extras.items() if value})
        if self.tamper:
            self.tamper(chunk)
        return chunk

    async def _generate(self, http_request):
        return web.json_response(await self.generate(await http_request.json()))

    async def _control(self, http_request):
        route, body = http_request.match_info["route"], await http_request.json()
        if route == "get_weight_version":
            return web.json_response({"status": "ok", "version": self.controls.version})
        name, argument = {
            "pause_generation": ("pause", None),
            "update_weights_from_disk": ("load", body.get("model_path")),
            "flush_cache": ("flush", None),
            "set_weight_version": ("version", body.get("weight_version")),
            "resume_generation": ("resume", None),
            "load_lora": ("load adapter", (body.get("lora_name"), body.get("source", {}).get("uri", "")[7:])),
            "unload_lora": ("unload adapter", body.get("lora_name")),
        }[route]
        fault = await self.controls.run(name, argument)
        return web.json_response({"status": "ok"}) if fault is None else fault


class DynamoWire:
    """The frontend's routes over some backends, as the real one answers them: `with wire.serving() as url`.

    `requests` logs (headers, body). `tamper(reply)` may change a reply in place, or return a response to send instead.
    """

    def __init__(self, *backends, context_length=8192, states_context=True, tamper=None):
        self.backends, self.tamper = list(backends), tamper
        self.context_length, self.states_context = context_length, states_context
        self.requests, self.listed = [], []

    @contextlib.contextmanager
    def serving(self):
        app, discovery = web.Application(client_max_size=2**26), web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        discovery.router.add_get("/v1/rl/workers", self._workers)
        with contextlib.ExitStack() as stack:
            for number, backend in enumerate(self.backends):
                url = stack.enter_context(serving(backend.app))
                self.listed.append({"instance_id": 2**63 + number, "system_url": url, "model": "scripted"})
            self.discovery_url = stack.enter_context(serving(discovery))
            yield stack.enter_context(serving(app))

    async def _workers(self, _):
        return web.json_response({"protocol_version": 1, "namespace": "dynamo", "workers": self.listed})

    async def _models(self, _):
        card = {"id": "scripted", "owned_by": "nvidia"}
        card |= {"context_window": self.context_length} if self.states_context else {}
        names = {name for backend in self.backends for name in ("scripted", *backend.controls.adapters)}
        return web.json_response({"object": "list", "data": [card | {"id": name} for name in names]})

    async def _chat(self, http_request):
        body, session = await http_request.json(), http_request.headers.get("X-Dynamo-Session-ID", "")
        self.requests.append((http_request.headers, body))
        prompt = body["nvext"]["token_data"]
        if (total := len(prompt) + body["max_tokens"]) > self.context_length:
            details = {"type": "context_length", "limit": self.context_length, "actual": total}
            return web.json_response({"message": "Invalid request", "code": 400, "details": details}, status=400)
        if not (backend := self.backends[hash(session) % len(self.backends)]).controls.serves(body["model"]):
            return web.json_response({"message": "Model not found", "type": "Not Found", "code": 404}, status=404)
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        request = {
            "token_ids": prompt,
            "stop_conditions": body,
            "sampling_options": body | {"guided_decoding": {"json": schema}},
            "output_options": {"logprobs": body["top_logprobs"], "prompt_logprobs": body.get("prompt_logprobs")},
            "agent_context": {"session_id": session},
        }
        try:
            chunk = await backend.generate(request)
        except Refusal:
            error = {"message": "Internal server error", "code": 500, "details": {"backend_status": 500}}
            return web.json_response(error, status=500)
        content = [{"logprob": round(value, 3), "top_logprobs": []} for value in chunk["log_probs"]]
        for token, row in zip(content, chunk.get("top_logprobs", ()), strict=False):
            token["top_logprobs"] = [{"token": f"token_id:{it['token_id']}", "logprob": it["logprob"]} for it in row]
        choice = {"finish_reason": "length" if chunk["finish_reason"] == "length" else "stop"}
        choice["logprobs"] = {"content": content}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(chunk["token_ids"])}
        reply = {"choices": [choice], "usage": usage, "nvext": {"engine_data": chunk["engine_data"]}}
        instead = self.tamper(reply) if self.tamper else None
        return instead if isinstance(instead, web.Response) else web.json_response(reply)


class PausableVllm(VllmWire):
    """vLLM in dev mode. A request that a pause holds is sampled half before it and half after.

    With `old`, it has no weight versions, as before 0.35.
    """

    def __init__(self, engine, *, old=False, **options):
        super().__init__(engine, **options)
        self.controls, self.old = Controls(), old
        self.controls.version = "default"
        self.received = 0
        self.app.router.add_get("/is_paused", self._is_paused)
        routes = {"/pause": "pause", "/collective_rpc": "load", "/reset_prefix_cache": "flush", "/resume": "resume"}
        for path, name in (routes | ({} if old else {"/update_weight_version": "version"})).items():
            self.app.router.add_post(path, functools.partial(self._control, name))
        self.app.router.add_post("/v1/{action:load|unload}_lora_adapter", self._adapter)

    async def _adapter(self, http_request):
        body, action = await http_request.json(), http_request.match_info["action"]
        argument = (body["lora_name"], body["lora_path"]) if action == "load" else body["lora_name"]
        fault = await self.controls.run(f"{action} adapter", argument)
        return web.Response(text="Success") if fault is None else fault

    async def _models(self, http_request):
        listing = json.loads((await super()._models(http_request)).text)
        listing["data"] += [{"id": name, "owned_by": "vllm", "parent": self.model} for name in self.controls.adapters]
        return web.json_response(listing)

    async def _is_paused(self, _):
        return web.json_response({"is_paused": self.controls.paused})

    async def _control(self, name, http_request):
        body = await http_request.json()
        assert name != "pause" or dict(http_request.query) == {"mode": "keep", "clear_cache": "true"}
        fault = await self.controls.run(name, body.get("new_version") or body.get("kwargs", {}).get("weights_path"))
        return web.json_response({"success": True}) if fault is None else fault

    async def _complete(self, http_request):
        self.received += 1
        if not self.controls.serves((await http_request.json())["model"]):
            return web.json_response({"error": {"type": "NotFoundError", "param": "model", "code": 404}}, status=404)
        await self.controls.until_resumed()
        before = self.controls.version
        if (response := await super()._complete(http_request)).status != 200:
            return response
        reply = json.loads(response.text)
        await self.controls.until_resumed()
        choice, after = reply["choices"][0], self.controls.version
        end = len(choice["token_ids"])
        parts = [(after, 0, end)] if before == after else [(before, 0, end // 2), (after, end // 2, end)]
        spans = [dict(zip(("version", "start", "end"), part, strict=True)) for part in parts]
        choice["weight_versions"] = None if self.old else spans
        return web.json_response(reply)


def router_app(worker_urls, *, api_key=None):
    """The routes by which a policy knows a router, and finds its workers."""

    async def workers(request):
        if api_key and request.headers.get("Authorization") != f"Bearer {api_key}":
            return web.Response(status=401)
        return web.json_response({"workers": [{"url": url, "model_id": "unknown"} for url in worker_urls]})

    async def readiness(_):
        return web.json_response({"status": "ready", "healthy_workers": len(worker_urls)})

    async def models(_):
        return web.json_response({"data": [{"id": "scripted", "owned_by": "self_hosted"}]})

    app = web.Application(client_max_size=2**26)
    app.add_routes([web.get("/workers", workers), web.get("/readiness", readiness), web.get("/v1/models", models)])
    return app


def weights_folder(folder, width=4, name="model.embed_tokens.weight"):
    """The least that passes for a saved model."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({name: np.zeros((2, width), np.float32)}, folder / "model.safetensors")
    return folder


def adapter_folder(folder):
    """The least that passes for a saved adapter."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    save_file({"base_model.model.lora_A.weight": np.zeros((2, 4), np.float32)}, folder / "adapter_model.safetensors")
    return folder
