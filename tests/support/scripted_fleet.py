"""Workers that can be paused and updated, behind vLLM's and Dynamo's routes, over any engine."""

import asyncio

from aiohttp import web

from tokengym.sdk.engines.base import Request, Sampling


class Controls:
    """What a worker does on pause, load, flush and resume. `calls` logs them; `faults[name]` is sent instead.

    `load(folder)` changes the engine's weights, if it has any.
    """

    def __init__(self, load=None):
        self.calls, self.faults = [], {}
        self.version = self.folder = None
        self.paused = False
        self._load = load

    async def run(self, name, argument=None):
        """The fault to send, if there is one: a response, a JSON body, or an async function that gives either."""
        self.calls.append(name)
        if (fault := self.faults.get(name)) is not None:
            fault = await fault() if callable(fault) else fault
        if fault is not None:
            return web.Response(status=fault) if isinstance(fault, int) else web.json_response(fault)
        if name in ("pause", "resume"):
            self.paused = name == "pause"
        elif name == "version":
            self.version = argument
        elif name == "load":
            assert self.paused
            self.folder = argument
            if self._load:
                await asyncio.to_thread(self._load, argument)
        return None

    async def until_resumed(self):
        while self.paused:
            await asyncio.sleep(0.005)


class DynamoBackend:
    """What `dynamo.vllm` does, over any engine. `tamper(chunk)` may change what goes to the frontend."""

    def __init__(self, engine, *, load=None, tamper=None):
        self.engine, self.tamper, self.controls = engine, tamper, Controls(load)
        self.requests = []
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_post("/generate", self._generate)
        self.app.router.add_post("/engine/{route}", self._control)

    async def generate(self, request):
        """The one chunk that a worker yields for the frontend's request."""
        self.requests.append(request)
        prompt, stops, options = request["token_ids"], request["stop_conditions"], request["sampling_options"]
        await self.controls.until_resumed()
        generation = await self.engine.generate(
            Request(
                prompt_ids=prompt,
                max_tokens=stops["max_tokens"],
                sampling=Sampling(
                    temperature=options["temperature"], top_p=options["top_p"], top_k=max(options["top_k"], 0)
                ),
                seed=options["seed"] or 0,
                stop_token_ids=(*(stops.get("stop_token_ids") or ()), *(stops.get("stop_token_ids_hidden") or ())),
                session=(request.get("agent_context") or {}).get("session_id", ""),
            )
        )
        await self.controls.until_resumed()
        ids = generation.token_ids
        data = {"prompt_token_ids": prompt, "completion_token_ids": list(ids), "finished": True}
        chunk = {"index": 0, "token_ids": ids, "finish_reason": generation.finish_reason, "engine_data": data}
        if request["output_options"].get("logprobs") is not None:
            chunk["log_probs"], data["completion_logprobs"] = generation.logprobs, list(generation.logprobs)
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
        }[route]
        fault = await self.controls.run(name, argument)
        return web.json_response({"status": "ok"}) if fault is None else fault
