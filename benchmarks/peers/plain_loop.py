"""What the peers' runners share: our Wordle's rules and text, a plain chat loop, and rounds asked for on stdin."""

import asyncio
import json
import os
import sys

import msgspec

from benchmarks.workload import AT_ONCE, tasks
from tokengym.environments.wordle.environment import Wordle, WordleTask
from tokengym.environments.wordle.rules import Board
from tokengym.environments.wordle.settings import WordleOptions
from tokengym.sdk import http

_OPTIONS = WordleOptions()


def new_game(target: str) -> Wordle:
    return Wordle.for_episode(WordleTask(target), _OPTIONS, Board())


TOOLS = new_game("crane").tools()


def bare_chat(base_url: str, key: str = "none", tools: list[dict] = TOOLS):
    """On our own HTTP client, which is the cheapest that we know."""

    async def chat(messages: list[dict]) -> dict:
        body = msgspec.json.encode({"model": "instant", "messages": messages, "tools": tools})
        status, reply = await http.request(
            "POST", f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {key}"}
        )
        assert status == 200, reply
        return msgspec.json.decode(reply)["choices"][0]["message"]

    return chat


async def play(messages: list[dict], chat, submit_guess) -> dict:
    """The game's last result, after six valid guesses."""
    for _ in range(6):
        messages.append(message := await chat(messages))
        (call,) = message["tool_calls"]
        result = await submit_guess(**json.loads(call["function"]["arguments"]))
        assert result["valid"], result
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    assert result["game_over"] and result["turn"] == 6, result
    return result


async def serve_rounds(**forms) -> None:
    """For each line `FORM COUNT`, plays that many episodes, and prints the CPU seconds, with any children's.

    A form is called with a lane's number and a target.
    """

    async def lane(number, episode, waiting):
        for task in waiting:
            await episode(number, task["custom_target"])

    while line := await asyncio.to_thread(sys.stdin.readline):
        form, count = line.split()
        waiting, before = iter(tasks(int(count))), sum(os.times()[:4])
        await asyncio.gather(*(lane(number, forms[form], waiting) for number in range(AT_ONCE)))
        print(sum(os.times()[:4]) - before, flush=True)
