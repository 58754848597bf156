"""A Dynamo worker that relays its requests and control routes to a test. It runs in Dynamo's own environment.

Usage: python -I dynamo_worker.py TEST_URL TOKENIZER_FOLDER MODEL_NAME CONTEXT_LENGTH
"""

import asyncio
import inspect
import json
import sys

import aiohttp
from dynamo.common.rl.admin import RLRouteRegistry, register_rl_routes
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

ROUTES = (
    "pause_generation",
    "resume_generation",
    "flush_cache",
    "update_weights_from_disk",
    "get_weight_version",
    "set_weight_version",
)


async def main(test_url, folder, name, context_length):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    session = aiohttp.ClientSession(test_url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())

    def relay(path):
        async def call(body):
            async with session.post(path, json=body or {}, raise_for_status=True) as response:
                return await response.json()

        return call

    async def generate(request, context):
        yield await relay("/generate")(request)

    config = ModelRuntimeConfig()
    config.context_length = int(context_length)
    budget = {"combined_limit": int(context_length), "reject_prompt_overflow": True, "reject_total_overflow": True}
    config.set_engine_specific("token_budget", json.dumps(budget))
    takes_size = "world_size" in inspect.signature(RLRouteRegistry).parameters  # Dynamo 1.3's does not
    registry = RLRouteRegistry(runtime, **({"world_size": 1} if takes_size else {}))
    register_rl_routes(runtime, registry, {route: relay(f"/engine/{route}") for route in ROUTES}, enable_dispatch=True)
    endpoint = runtime.endpoint("dynamo.backend.generate")
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions,
        endpoint,
        folder,
        name,
        worker_type=WorkerType.Aggregated,
        runtime_config=config,
        ignore_weights=True,
    )
    await asyncio.gather(
        endpoint.serve_endpoint(generate),
        runtime.endpoint("dynamo.backend.rl").serve_endpoint(registry.dispatch_stream),
    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
