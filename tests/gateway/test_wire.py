"""The gateway as the `openai` client, NeMo Gym, routers and Policy.dynamo see it."""

import asyncio
import contextlib
import json

import httpx
import openai
import pytest

from tests.support.gateway import (
    CALL,
    THOUGHT,
    TOKEN_FIELDS,
    TOOLS,
    as_record,
    gateway,
    listening,
    openai_client,
    opening,
    play_wordle,
)
from tests.support.processes import TOKENGYM, free_port, running, tokengym
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving, wordle_script
from tests.support.served import app_of, served
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.types import Generation, WeightSpan


@pytest.fixture(scope="module")
def wordle_url():
    with served(app_of("wordle")) as url:
        yield url


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_agent_plays_wordle_exactly(wordle_url, stream):
    with listening(wordle_script(reasoning=THOUGHT), on_edit="error") as (url, engine):
        client = openai_client(f"{url}/sessions/game")
        reward = play_wordle(client, wordle_url, "foggy", stream=stream)
        record = as_record(httpx.post(f"{url}/sessions/game/finish", json={"reward": reward}))
    assert (record.reward, len(record.turns), len(record.segments), record.stop_reason) == (1, 4, 1, "done")
    assert [message["role"] for message in record.messages][-3:] == ["assistant", "tool", "assistant"]
    assert_exact([record], engine.log)


def test_a_stream_adds_up_to_the_whole_reply():
    with listening(on_repeat="replay") as (url, engine):
        client = openai_client(url, default_headers={"X-Session-ID": "s"})
        request = {"model": "any", "messages": opening(), "tools": TOOLS, "logprobs": True}
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            streamed = events.get_final_completion()
        assert [model.id for model in client.models.list()] == [client.models.retrieve("scripted").id]
    ((sent, got),) = engine.log
    for completion in whole, streamed:
        (choice,) = completion.choices
        message, (call,) = choice.message, choice.message.tool_calls
        assert [getattr(message, name) for name in TOKEN_FIELDS] == [sent.prompt_ids, got.token_ids, got.logprobs]
        assert (message.content, message.reasoning_content) == ("Looking.", "I will try another word.")
        assert (choice.finish_reason, json.loads(call.function.arguments)) == (
            "tool_calls",
            {"word": "café", "depth": 2},
        )
        assert [entry.logprob for entry in choice.logprobs.content] == got.logprobs
        assert completion.usage.total_tokens == len(sent.prompt_ids + got.token_ids)


def test_the_clients_own_retries_after_timeouts_sample_once():
    with listening(engine=ScriptedEngine(hazard_tokenizer(), [CALL], delay=0.5)) as (url, engine):
        client = openai_client(f"{url}/sessions/s", timeout=0.3, max_retries=8)
        client.chat.completions.create(model="any", messages=opening())
        assert_exact([as_record(httpx.post(f"{url}/sessions/s/finish", json={"reward": 1}))], engine.log)
    assert len(engine.log) == 1


async def test_a_client_that_leaves_cancels_its_stateless_turn():
    started, cancelled = asyncio.Event(), asyncio.Event()

    class Endless(ScriptedEngine):
        async def generate(self, request):
            started.set()
            try:
                await asyncio.sleep(600)
            finally:
                cancelled.set()

    async def events():
        yield {"type": "http.request", "body": json.dumps({"messages": opening()}).encode()}
        await started.wait()
        yield {"type": "http.disconnect"}

    async with gateway(engine=Endless(hazard_tokenizer(), [])) as agent:
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        await agent.app(scope, events().__anext__, asyncio.Queue().put)
        await asyncio.wait_for(cancelled.wait(), 60)


async def test_what_nemo_gym_asks_for():
    asks = {"logprobs": True, "top_logprobs": 0, "return_tokens_as_token_ids": True, "return_token_ids": True}
    async with gateway() as agent:
        reply = (await agent.post(opening(), **asks, parallel_tool_calls=False, metadata={"a": "b"})).json()
        (choice,), ((sent, got),) = reply["choices"], agent.engine.log
        assert (reply["prompt_token_ids"], choice["token_ids"]) == (sent.prompt_ids, got.token_ids)
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == [f"token_id:{n}" for n in got.token_ids]
        said = {name: value for name, value in choice["message"].items() if name not in TOKEN_FIELDS}
        prefix = sent.prompt_ids + got.token_ids
        messages = [*opening(), said, {"role": "user", "content": "More."}]
        assert (await agent.chat(messages, required_prefix_token_ids=prefix))["prompt_token_ids"][
            : len(prefix)
        ] == prefix
        refused = await agent.post(messages, required_prefix_token_ids=prefix[1:])
        assert refused.json()["error"]["param"] == "required_prefix_token_ids"


async def test_a_malformed_call_is_text_with_its_reason():
    async with gateway([THOUGHT + '<TOOLCALL>[{"name": "look", "arguments": {"word": "cra</TOOLCALL>']) as agent:
        (choice,) = (await agent.post(opening(), "s")).json()["choices"]
        assert choice["finish_reason"] == "stop" and choice["tool_call_errors"]
        assert choice["message"]["content"].startswith("<TOOLCALL>") and "tool_calls" not in choice["message"]
        assert (await agent.record("s")).turns[0].malformed_calls == 1


async def test_tool_choice_none_shows_no_tools_and_gives_no_calls():
    async with gateway() as agent:
        reply = await agent.chat(opening(), tool_choice="none")
        assert "tool_calls" not in reply and "Look a word up" not in hazard_tokenizer().decode(
            reply["prompt_token_ids"]
        )


REFUSED = [
    {"n": 129},
    {"top_logprobs": 3},
    {"logit_bias": {"5": 1}},
    {"presence_penalty": 0.5},
    {"frequency_penalty": 0.5},
    {"response_format": {"type": "grammar"}},
    {"tool_choice": "always"},
    {"tool_choice": {"type": "function", "function": {"name": "leap"}}},
    {"tool_choice": {"type": "allowed_tools"}},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"continue_final_message": True},
    {"stop_token_ids": [5]},
    {"made_up": 1},
    {"temperature": -1},
    {"top_p": 0},
    {"max_tokens": 0},
    {"stop": [""]},
    {"stream": "yes"},
    {"tools": [{"type": "web_search"}]},
    {"nvext": {"token_data": []}},
    {"nvext": {"token_data": [-1]}},
    {"nvext": {"made_up": 1}},
    {"messages": []},
    {"messages": None},
    {"messages": [{"role": "robot", "content": "x"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
]


async def test_what_cannot_be_honoured_is_refused_by_name():
    async with gateway() as agent:
        for fields in REFUSED:
            refused = await agent.post(**{"messages": opening(), "session": "s"} | fields)
            error, (name,) = refused.json()["error"], fields
            assert (refused.status_code, error["type"], error["param"]) == (400, "invalid_request_error", name)
            assert name in error["message"]
        assert not agent.engine.log and (await agent.finish("s", reward=1)).status_code == 404


async def test_other_failures_have_openais_shape():
    async with gateway(max_body=10_000) as agent:
        for status, method, path, body in [
            (400, "POST", "/v1/chat/completions", b"{"),
            (400, "POST", "/v1/chat/completions", b"[]"),
            (400, "POST", "/v1/chat/completions", b'{"messages": [{"role": "user", "content": "\xff"}]}'),
            (400, "POST", "/v1/chat/completions", b'{"metadata":' + b"[" * 4000 + b"]" * 4000 + b"}"),
            (413, "POST", "/v1/chat/completions", b" " * 10_001),
            (405, "GET", "/v1/chat/completions", b""),
            (404, "POST", "/tokenize", b"{}"),
            (404, "POST", "/finish", b"{}"),
            (404, "GET", "/v1/models/other", b""),
            (400, "POST", f"/sessions/{'x' * 300}/finish", b"{}"),
        ]:
            response = await agent.http.request(method, path, content=body)
            assert (response.status_code, [*response.json()["error"]]) == (status, ["message", "type", "param", "code"])


async def test_token_data_is_sampled_as_it_is_with_the_fields_that_routers_add():
    added = dict.fromkeys(["stream", "ignore_eos", "continue_final_message", "no_stop_trim"], False)
    added |= dict.fromkeys(["skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"], True)
    added |= {"return_hidden_states": False, "max_completion_tokens": 9, "top_k": -1, "stop_token_ids": [8], "seed": 3}
    generation = Generation([7, 8], [-0.1, -0.2], "stop", 2, [WeightSpan("v1", 0, 1), WeightSpan("v2", 1, 2)])
    async with gateway([generation]) as agent:
        nvext = {"token_data": [5, 6, 5], "extra_fields": ["engine_data", "timing"]}
        reply = (await agent.post([{"role": "unread"}], "key", nvext=nvext, **added)).json()
        assert (await agent.finish("key", reward=1)).status_code == 404
    assert reply["nvext"] == {
        "engine_data": {
            "prompt_token_ids": [5, 6, 5],
            "completion_token_ids": [7, 8],
            "finished": True,
            "completion_logprobs": [-0.1, -0.2],
            "weight_versions": [{"version": "v1", "start": 0, "end": 1}, {"version": "v2", "start": 1, "end": 2}],
        }
    }
    ((sent, _),) = agent.engine.log
    assert (sent.prompt_ids, sent.max_tokens, sent.stop_token_ids, sent.seed, sent.session) == (
        [5, 6, 5],
        9,
        (8,),
        3,
        "key",
    )


def test_policy_dynamo_plays_through_it():
    with listening(wordle_script(reasoning=THOUGHT)) as (url, engine):
        policy = sdk.Policy.dynamo(url, tokenizer=hazard_tokenizer())
        batch = sdk.rollout("wordle", policy, tasks=[{"custom_target": "chump"}], group_size=2, seed=1)
    assert [len(episode.turns) for episode in batch] == [6, 6]
    assert_exact(batch, engine.log)


def test_the_command_keeps_the_agents_key_and_the_engines_apart(tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path / "tokenizer")
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), [CALL], max_context=4096), root=str(tmp_path / "tokenizer"))
    port, out = free_port(), tmp_path / "new" / "out.jsonl"
    url = f"http://127.0.0.1:{port}"
    with (engine := contextlib.ExitStack()):
        flags = ["--url", engine.enter_context(serving(wire.app)), "--api-key", "engine-key", "--out", out]
        env = {"TOKENGYM_GATEWAY_TOKEN": "agent-key"}
        with running([*TOKENGYM, "gateway", "--port", port, *flags], f"{url}/health", env=env, timeout=600) as process:
            with pytest.raises(openai.AuthenticationError):
                openai_client(url).models.list()
            assert httpx.post(f"{url}/sessions/s/finish", json={"reward": 1}).status_code == 401
            client = openai_client(url, api_key="agent-key", default_headers={"X-Session-ID": "s"})
            (card,) = client.models.list()
            assert (card.id, card.owned_by, card.root, card.max_model_len) == ("scripted", "vllm", wire.root, 4096)
            client.chat.completions.create(model="any", messages=opening(), tools=TOOLS)
            client.post("/sessions/s/finish", body={"reward": 1}, cast_to=object)
            engine.close()
            assert httpx.get(f"{url}/health", timeout=60).status_code == 503
            assert "-key" not in process.log() + out.read_text()
    assert [headers["Authorization"] for headers, _ in wire.requests] == ["Bearer engine-key"]
    assert_exact(sdk.load(out), wire.engine.log)


@pytest.mark.parametrize(
    "flags, status, named",
    [(["--engine", "solver"], 2, "token IDs"), (["--on-edit", "fail"], 2, "segment"), ([], 1, "No reply")],
)
def test_the_command_names_a_mistake(flags, status, named):
    engine = [] if "--engine" in flags else ["--url", f"http://127.0.0.1:{free_port()}"]
    done = tokengym("gateway", "--port", 0, *engine, *flags, timeout=600)
    assert done.returncode == status and named in done.stderr and "Traceback" not in done.stderr


async def test_the_relay_passes_a_schema_on_and_asks_for_the_servers_own_logprobs():
    format_ = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    async with gateway(["7"]) as agent:
        nvext = {"token_data": [5, 6, 7], "extra_fields": ["engine_data"]}
        reply = (await agent.post([], nvext=nvext, response_format=format_)).json()
    ((sent, sampled),) = agent.engine.log
    assert (sent.schema, sent.needs_kept, reply["usage"]["prompt_tokens"]) == ({"type": "integer"}, False, 3)
    assert reply["nvext"]["engine_data"]["completion_logprobs"] == sampled.logprobs
