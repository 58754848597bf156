"""The loop that OpenEnv's users write, on its own client: `ENGINE_URL SERVER_URL`. Each lane keeps its socket."""

import contextlib
import functools
import sys

import uvloop
from openai import AsyncOpenAI
from openenv.core.generic_client import GenericEnvClient

from benchmarks.peers.plain_loop import TOOLS, bare_chat, play, serve_rounds
from benchmarks.workload import AT_ONCE


async def main(engine: str, server: str) -> None:
    async def usual_chat(messages):
        reply = await model.chat.completions.create(model="instant", messages=messages, tools=TOOLS)
        return reply.choices[0].message.model_dump(exclude_none=True)

    async def episode(chat, lane, target):
        async def submit_guess(guess):
            return (await clients[lane].step({"guess": guess})).observation["result"]

        await play((await clients[lane].reset(target=target)).observation["messages"], chat, submit_guess)

    async with contextlib.AsyncExitStack() as stack:
        model = await stack.enter_async_context(AsyncOpenAI(base_url=f"{engine}/v1", api_key="none"))
        clients = [await stack.enter_async_context(GenericEnvClient(server)) for _ in range(AT_ONCE)]
        await serve_rounds(
            usual=functools.partial(episode, usual_chat), bare=functools.partial(episode, bare_chat(f"{engine}/v1"))
        )


uvloop.run(main(*sys.argv[1:]))
