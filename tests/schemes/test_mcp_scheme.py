"""`mcp:`, against servers on the official package."""

import json
import re
import sys

import mcp
import pytest

from tests.support import mcp_server
from tests.support.pictures import base64_of, shown
from tests.support.processes import free_port
from tests.support.served import served
from tokengym import sdk
from tokengym.environments import McpServer, Reply, ToolCall, make_environment
from tokengym.environments.integrations.mcp_shapes import shown_result
from tokengym.environments.registry import load
from tokengym.errors import EnvError, EnvUnavailable, UsageError
from tokengym.testing import ScriptedEngine, assert_exact

SUM = {"prompt": "What is 2 + 3?", "answer": "5"}
ADD = ToolCall("add", {"a": 2, "b": 3})
REWARD = {"reward": "tests.support.mcp_server:correct"}
COMMAND = f"mcp:{sys.executable} {mcp_server.__file__}"


@pytest.fixture(scope="module")
def url():
    app = mcp_server.server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope.get("query_string") == b"locked" and (b"authorization", b"Bearer sesame") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            return await send({"type": "http.response.body"})
        return await app(scope, receive, send)

    with served(guarded) as address:
        yield f"{address}/mcp"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


async def test_tools_and_results_are_those_that_the_official_client_gets(url):
    calls = [ADD, ToolCall("add", {"a": "two"})]
    async with mcp.Client(url) as client:
        tools = (await client.list_tools()).tools
        good, bad = [(await client.call_tool(call.name, call.arguments)).content[0].text for call in calls]
    engine = ScriptedEngine([*calls, "It is 5."])
    batch = await sdk.arollout(f"mcp:{url}", engine.policy(), [SUM], group_size=4, env_options=REWARD)
    for episode in batch:
        assert [tuple(tool["function"].values()) for tool in episode.tools] == [
            (tool.name, tool.description, tool.input_schema) for tool in tools
        ]
        assert results(episode) == [good, json.dumps({"error": bad})]
        assert episode.reward == 1
    assert_exact(batch, engine.log)


async def test_a_tools_image_is_shown_and_a_link_is_not_followed(url):
    spec = load(make_environment(tools=[f"mcp:{url}"], reward=lambda completion: 1))
    async with spec.running():
        await (session := spec.open(SUM)).start()
        assert list(map(shown, (await session.step(Reply(calls=[ToolCall("draw")]))).messages)) == ["A cat:[red]"]
        await session.close()
    blob = {"type": "resource", "resource": {"uri": "a:b", "mime_type": "image/png", "blob": base64_of("blue")}}
    others = [{"type": "resource_link", "uri": "file:///a.png"}, {"type": "audio", "data": "AAAA"}]
    content = shown_result({"content": [blob, *others], "is_error": True})
    assert shown({"content": content}) == "Error: [blue]file:///a.png\n[This audio cannot be shown.]"
    with pytest.raises(EnvError, match="damaged"):
        shown_result({"content": [{"type": "image", "data": "Y2F0", "mime_type": "image/png"}]})


def test_a_servers_tools_stand_beside_functions_under_the_same_limits(url):
    def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    env = make_environment(tools=[double, f"mcp:{url}"], reward=mcp_server.correct, tool_timeout=1, max_tool_output=9)
    script = [ToolCall("wait", {"seconds": 3}), ToolCall("wait", {"seconds": 0}), ToolCall("double", {"n": 4}), "5"]
    (episode,) = sdk.rollout(env, ScriptedEngine(script).policy(), [SUM])
    late, long, doubled = results(episode)
    assert "time limit of 1 s" in late and "first 9 of 1000" in long and (doubled, episode.reward) == ("8", 1)


def test_a_command_is_started_again_if_it_dies_and_only_then():
    engine = ScriptedEngine(
        lambda prompt: (
            "5" if '{"name": "pid", "arguments": {}}' in prompt else ToolCall(re.findall(r"Do: (\w+)", prompt)[0])
        )
    )
    tasks = [SUM | {"prompt": f"Do: {tool}"} for tool in ("pid", "lie", "pid", "crash", "pid")]
    first, lied, second, crashed, last = sdk.rollout(COMMAND, engine.policy(), tasks, env_options=REWARD, concurrency=1)
    assert [e.reward for e in (first, lied, second, crashed, last)] == [1, None, 1, None, 1]
    assert results(first) == results(second) != results(last)
    assert "failed in 'lie'" in lied.error and "does not answer" in crashed.error


def test_a_token_comes_from_a_variable_and_is_in_no_record(url, monkeypatch, tmp_path):
    policy, options = ScriptedEngine([ADD, "5"]).policy(), REWARD | {"token_variable": "SUMS_TOKEN"}
    with pytest.raises(UsageError, match="'SUMS_TOKEN', which is not set"):
        sdk.rollout(f"mcp:{url}?locked", policy, [SUM], env_options=options)
    with pytest.raises(EnvUnavailable):
        sdk.rollout(f"mcp:{url}?locked", policy, [SUM], env_options=REWARD)
    monkeypatch.setenv("SUMS_TOKEN", "sesame")
    assert sdk.rollout(f"mcp:{url}?locked", policy, [SUM], env_options=options, out=tmp_path / "run")[0].reward == 1
    assert not any(word in (tmp_path / "run").read_text() for word in ("sesame", "?locked"))


def test_what_cannot_be_played_is_refused_before_any_episode(url, tmp_path):
    engine = ScriptedEngine("5")
    with pytest.raises(UsageError, match="Name a reward"):
        sdk.rollout("wordle", engine.policy(), [{"env": f"mcp:touch {tmp_path / 'ran'}", "prompt": "Hello."}])
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UsageError, match=r"neither an http.* nor a command"):
        make_environment(tools=["mcp:no-such-program"], reward=mcp_server.correct)
    with pytest.raises(UsageError, match="'add', and another has that name"):
        sdk.rollout(make_environment(tools=[f"mcp:{url}"] * 2, reward=mcp_server.correct), engine.policy(), [SUM])
    for gone in f"mcp:http://127.0.0.1:{free_port()}/mcp", "mcp:false":
        with pytest.raises(EnvUnavailable, match="does not answer"):
            sdk.rollout(gone, engine.policy(), [SUM], env_options=REWARD)
    assert engine.log == []


def test_a_command_gets_only_the_usual_variables_and_those_that_are_named(monkeypatch):
    monkeypatch.setenv("UNNAMED_KEY", "hidden")
    monkeypatch.setenv("NAMED_KEY", "shown")
    server = McpServer(COMMAND.removeprefix("mcp:"), variables=["NAMED_KEY"])
    env = make_environment(tools=[server], reward=mcp_server.correct)
    (seen,) = results(sdk.rollout(env, ScriptedEngine([ToolCall("variables"), "5"]).policy(), [SUM])[0])
    assert "NAMED_KEY=shown" in seen and "PATH=" in seen and "hidden" not in seen
