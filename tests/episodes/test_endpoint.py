"""An episode, served to an agent that knows only a chat API and MCP."""

import asyncio
import importlib
import json
import threading

import httpx
import mcp
import openai
import pytest

from tests.support.records import essence
from tokengym import sdk
from tokengym.environments import ToolCall, ToolEnvironment, tool
from tokengym.sdk.chat_api.errors import warn_once
from tokengym.testing import ScriptedEngine, assert_exact

GAME = [*(ToolCall("submit_guess", {"guess": word}) for word in ("crane", "chump")), "I won."]
CHUMP = [{"custom_target": "chump"}]
HELLO = [{"role": "user", "content": "Hello."}]


def client_of(api):
    return openai.AsyncOpenAI(base_url=api.openai_url, api_key=api.key, max_retries=0)


async def harness(episode):
    messages = list((await episode.env.start()).messages)
    async with episode.endpoint() as api, client_of(api) as client, mcp.Client(api.mcp_url) as tools:
        offered = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.input_schema}}
            for tool in (await tools.list_tools()).tools
        ]
        while True:
            completion = await client.chat.completions.create(model="m", messages=messages, tools=offered)
            messages.append(reply := completion.choices[0].message)
            assert "prompt_token_ids" not in reply.model_extra
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                result = await tools.call_tool(call.function.name, json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result.content[0].text})
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "A title?"}])


def test_a_harness_plays_the_environment_over_mcp_exactly_and_repeatably():
    engine = ScriptedEngine(GAME)
    batch = sdk.rollout("wordle", engine.policy(), CHUMP, agent=harness, group_size=2, seed=1)
    assert_exact(batch, engine.log)
    assert len({sent.seed for sent, _ in engine.log}) == 8
    for episode in batch:
        assert (episode.stop_reason, episode.metrics["won"], len(episode.segments)) == ("done", 1, 2)
        assert episode.messages[-1]["content"] == "I won."
    assert essence(sdk.rollout("wordle", engine.policy(), CHUMP, agent=harness, group_size=2, seed=1)) == essence(batch)


@pytest.mark.parametrize(
    ("script", "options", "ending"),
    [
        (GAME, {"max_steps": 1}, "max_steps"),
        (GAME, {"max_context": 100}, "context"),
        ([sdk.EngineError("broken")], {}, "error"),
    ],
)
def test_what_made_the_client_raise_is_why_the_episode_stopped(script, options, ending):
    (episode,) = sdk.rollout("wordle", ScriptedEngine(script).policy(), CHUMP, agent=harness, **options)
    assert (episode.stop_reason, episode.error) == (ending, "broken" if ending == "error" else None)


def test_a_key_opens_only_its_own_episode_and_only_while_it_lasts():
    apis, both = [], asyncio.Barrier(2)

    async def agent(episode):
        async with httpx.AsyncClient() as http:

            async def status(url, key):
                return (
                    await http.post(url, json={"messages": HELLO}, headers={"authorization": f"Bearer {key}"})
                ).status_code

            async with episode.endpoint() as api:
                apis.append(api)
                await both.wait()
                (other,) = set(apis) - {api}
                assert await status(f"{other.openai_url}/chat/completions", api.key) == 401
                assert await status(other.mcp_url, api.key) == 401
                assert (await http.post(other.mcp_url.replace(other.key, api.key), json={})).status_code == 401
                assert await status(f"{api.openai_url}/chat/completions", api.key) == 200
                await both.wait()
            assert await status(f"{api.openai_url}/chat/completions", api.key) == 404
        return 1

    batch = sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=agent, group_size=2)
    assert [(e.error, len(e.turns)) for e in batch] == [(None, 1)] * 2
    assert len({httpx.URL(api.openai_url).port for api in apis}) == 1


def ask_mcp(http, api, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return asyncio.create_task(http.post(api.mcp_url, json=body, headers={"accept": "application/json"}))


def test_a_tool_call_that_the_agent_left_running_ends_before_the_episode_is_scored():
    running = asyncio.Event()

    class Slow(ToolEnvironment):
        def prompt(self):
            return "Wait."

        @tool
        async def wait(self) -> str:
            """Take a long time."""
            running.set()
            try:
                return await asyncio.sleep(600, "Done.")
            finally:
                running.clear()

        async def reward(self, transcript):
            return float(not running.is_set())

    async def agent(episode):
        async with httpx.AsyncClient() as http:
            async with episode.endpoint() as api:
                call = ask_mcp(http, api, "tools/call", name="wait")
                await running.wait()
            assert (await call).json()["result"]["isError"]

    (episode,) = sdk.rollout(Slow, ScriptedEngine(["Yes."]).policy(), [{}], agent=agent)
    assert (episode.reward, episode.error) == (1, None)


def test_the_chat_apis_answer_while_mcp_is_being_imported(monkeypatch):
    importing, answered, real = threading.Event(), threading.Event(), importlib.import_module

    def slowly(name, *rest):
        if name == "mcp":
            importing.set()
            answered.wait(20)
        return real(name, *rest)

    async def agent(episode):
        async with episode.endpoint() as api, httpx.AsyncClient() as http, client_of(api) as client:
            listing = ask_mcp(http, api, "tools/list")
            assert await asyncio.to_thread(importing.wait, 20)
            await client.chat.completions.create(model="m", messages=HELLO, timeout=10)
            answered.set()
            return len((await listing).json()["result"]["tools"])

    monkeypatch.setattr(importlib, "import_module", slowly)
    (episode,) = sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=agent)
    assert (episode.reward, episode.error) == (0, None)


def test_the_runs_token_limit_stands_and_fixed_values_replace_the_requests():
    async def agent(episode):
        async with episode.endpoint(temperature=0.9) as api, client_of(api) as client:
            await client.chat.completions.create(model="m", messages=HELLO, temperature=0, max_tokens=32000)
        return 1

    engine = ScriptedEngine(["Yes."])
    sdk.rollout(None, engine.policy(), agent=agent, max_tokens=50)
    assert [(sent.sampling.temperature, sent.max_tokens) for sent, _ in engine.log] == [(0.9, 50)]


@pytest.mark.parametrize(("group_size", "temperature"), [(1, 0), (2, 0.8)])
def test_a_request_for_greedy_sampling_does_not_make_a_groups_episodes_alike(group_size, temperature):
    async def agent(episode):
        async with episode.endpoint() as api, client_of(api) as client:
            await client.chat.completions.create(model="m", messages=HELLO, temperature=0)
        return 1

    engine = ScriptedEngine(["Yes."])
    sdk.rollout(None, engine.policy(), agent=agent, group_size=group_size, temperature=0.8)
    assert [sent.sampling.temperature for sent, _ in engine.log] == [temperature] * group_size


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_client_that_blocks_the_episodes_loop_is_told_so(monkeypatch):
    monkeypatch.setattr("tokengym.sdk.chat_api.endpoint.BLOCKED_SECONDS", 0.2)

    async def agent(episode):
        async with episode.endpoint() as api:
            openai.OpenAI(base_url=api.openai_url, api_key=api.key).chat.completions.create(model="m", messages=HELLO)

    (episode,) = sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=agent)
    assert "asyncio.to_thread" in episode.error


def test_an_endpoint_that_got_no_request_names_a_clients_cache(caplog):
    async def agent(episode):
        async with episode.endpoint():
            return 1

    warn_once.cache_clear()
    sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=agent)
    assert "has a cache" in caplog.text
