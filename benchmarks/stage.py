"""Starts the servers that are measured, each in its own process, and drives them."""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from benchmarks.workload import AT_ONCE, WORDS
from tests.support.nemo_gym import IN_GYM, block, environ_for, url_of
from tests.support.processes import ROOT, TOKENGYM, free_port, running
from tests.support.programs import nemo_gym_python
from tokengym.environments.core import background
from tokengym.environments.core.responses_api import response_params
from tokengym.environments.registry import load

PEERS = Path(__file__).with_name("peers")
GYM_COMMANDS = {
    "wordle": ["plain_wordle", WORDS / "guesses-5.txt"],
    "policy_model": ["serve", "responses_api_models.vllm_model.app", "VLLMModel"],
    "agent": ["serve", "responses_api_agents.gymnasium_agent.app", "GymnasiumAgent"],
}


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def server(*command: object, health: str = "/health") -> Iterator[Server]:
    """`command` gets the port as its last argument."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running([*command, port], url + health, cwd=ROOT, timeout=600) as process:
        yield Server(url, process.pid)


def our_server() -> contextlib.AbstractContextManager[Server]:
    return server(*TOKENGYM, "serve", "wordle", "--port")


def bare_server() -> contextlib.AbstractContextManager[Server]:
    return server(sys.executable, "-m", "benchmarks.bare_server")


def gym_config(engine_url: str = "http://127.0.0.1", env: str = "wordle") -> dict[str, Any]:
    links = {
        "resources_server": {"type": "resources_servers", "name": env},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
    }
    model = {"base_url": f"{engine_url}/v1", "api_key": "none", "model": "instant"}
    model |= {"return_token_id_information": True, "uses_reasoning_parser": False}
    return {
        env: block("resources_servers", env, domain="games"),
        "policy_model": block("responses_api_models", "vllm_model", **model),
        "agent": block("responses_api_agents", "gymnasium_agent", max_steps=30, **links),
    }


@contextlib.contextmanager
def gym_server(config: dict[str, Any], name: str, *script: object) -> Iterator[Server]:
    """One of Gym's own servers, or a `script` of ours with its arguments."""
    url, command = url_of(config, name), [nemo_gym_python(), *(script or (IN_GYM, *GYM_COMMANDS[name]))]
    with running(command, url, env=environ_for(config, name), timeout=600) as process:
        yield Server(url, process.pid)


def gym_rows(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With our prompt and tools, so that both sides move the same text."""
    opening = background.run(load("wordle").open(tasks[0]).start())
    params = response_params(opening.messages, opening.tools)
    return [{"responses_create_params": params, "word_length": 5, "max_turns": 6} | task for task in tasks]


@contextlib.contextmanager
def aiohttp_session() -> Iterator[aiohttp.ClientSession]:
    """For use within `drive`."""

    async def make() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())

    session = background.run(make())
    try:
        yield session
    finally:
        background.run(session.close())


def drive(play: Callable[[Any], Awaitable[object]], items: Iterable[Any], at_once: int = AT_ONCE) -> None:
    """Play every item, so many at once."""
    waiting = iter(items)

    async def lane() -> None:
        for item in waiting:
            await play(item)

    async def lanes() -> None:
        await asyncio.gather(*(lane() for _ in range(at_once)))

    background.run(lanes())


def ask(python: object, script: str, *arguments: object, env: dict[str, str] | None = None) -> Any:
    """The JSON that a script of `peers/` prints last."""
    done = subprocess.run(list(map(str, (python, PEERS / script, *arguments))), capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(f"{script} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])
