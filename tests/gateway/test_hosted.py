"""Policy.openai, against a chat server that says what a test tells it to."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from tests.support.gateway import THOUGHT, listening
from tests.support.processes import free_port
from tests.support.scripted_engine import serving, wordle_script
from tokengym import sdk
from tokengym.errors import EngineUnavailable, Unsupported, UsageError

TASKS = [{"custom_target": "chump"}]


@pytest.fixture(autouse=True)
def key_from_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-environment")


def guess(arguments='{"guess": "chump"}', **more):
    call = {"id": "call_1", "type": "function", "function": {"name": "submit_guess", "arguments": arguments}} | more
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def failure(status, message):
    return lambda: web.json_response({"error": {"message": message}}, status=status, headers={"retry-after-ms": "1"})


@contextlib.contextmanager
def host(*script, models=("big",), base="/v1"):
    """Its URL and its log. Each of `script` is a message, or makes a response; the last repeats."""
    log = []

    async def complete(request):
        log.append((request, await request.json()))
        said = script[min(len(log), len(script)) - 1]
        if callable(said):
            return said()
        reason = said.pop("finish_reason", "stop")
        return web.json_response({"choices": [{"index": 0, "message": said, "finish_reason": reason}]})

    async def list_models(_):
        return web.json_response({"data": [{"id": name} for name in models]}, status=200 if models else 404)

    app = web.Application()
    app.add_routes([web.post(f"{base}/chat/completions", complete), web.get(f"{base}/models", list_models)])
    with serving(app) as url:
        yield url, log


def play(url, **options):
    (episode,) = sdk.rollout("wordle", sdk.Policy.openai(url, **options), tasks=TASKS, seed=1)
    return episode


def test_a_redirect_is_not_followed_with_the_headers():
    with host(guess()) as (elsewhere, received):
        moved = {"Location": f"{elsewhere}/v1/chat/completions"}
        with host(lambda: web.Response(status=307, headers=moved)) as (url, _):
            episode = play(url, headers={"api-key": "s3cret"})
    assert received == []
    assert f"307: It redirects to {elsewhere}" in episode.error


def test_it_plays_and_its_records_cannot_be_trained_on(tmp_path):
    with listening(wordle_script(["chump"], THOUGHT)) as (url, _):
        policy = sdk.Policy.openai(f"{url}/v1/")
        batch = sdk.rollout("wordle", policy, tasks=TASKS, group_size=2, out=tmp_path / "out.jsonl")
        assert asyncio.run(sdk.arollout("wordle", policy, tasks=TASKS))[0].stop_reason == "done"
    for episode in batch:
        assert (episode.metrics["won"], episode.on_policy, episode.segments) == (1, False, [])
        assert (episode.run.engine, episode.run.model) == ("openai", "scripted")
        assert episode.messages[-2]["reasoning_content"] == "I will try another word."
    assert "token_ids" not in (tmp_path / "out.jsonl").read_text()
    with pytest.raises(UsageError, match="holds no tokens"):
        batch.to_torch()


@pytest.mark.parametrize("arguments", ['{"guess": "cra', "[1]", "7"])
def test_bad_arguments_are_feedback_and_never_go_back_as_a_call(arguments):
    with host(guess(arguments), guess()) as (url, log):
        episode = play(url)
    assert (episode.metrics["won"], episode.turns[0].malformed_calls) == (1, 1)
    said, told = log[1][1]["messages"][-2:]
    assert said == {"role": "assistant", "content": f"submit_guess({arguments})"} and "JSON" in told["content"]


def test_a_hosts_reasoning_goes_back_as_it_came_and_a_call_gets_an_id():
    first = guess('{"guess": "crane"}', id=None, extra_content={"signature": "x"}) | {"reasoning": "Hm."}
    with host(first, guess()) as (url, log):
        play(url)
    said, answer = log[1][1]["messages"][-2:]
    assert (said["reasoning"], said["tool_calls"][0]["extra_content"]) == ("Hm.", {"signature": "x"})
    assert said["tool_calls"][0]["id"] == answer["tool_call_id"] != ""


def test_a_passing_outage_is_retried():
    with host(failure(429, "Slow down."), failure(503, "Busy."), guess()) as (url, _):
        assert play(url).metrics["won"] == 1


@pytest.mark.parametrize(
    "said",
    [
        failure(500, "Bad key sk-from-environment, for team-secret."),
        failure(401, "Incorrect API key provided: sk-from***ment."),
        failure(400, "No such tool type."),
        lambda: web.Response(text="<html>Sign in</html>"),
        lambda: web.json_response({"choices": []}),
        {"role": "assistant", "content": "Let me", "finish_reason": "abort"},
    ],
)
def test_an_outage_is_an_error_that_holds_no_key(said):
    with host(guess('{"guess": "crane"}'), said) as (url, _):
        episode = play(url, retries=1, headers={"X-Team": "team-secret"})
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("error", None, 1)
    assert "sk-from" not in repr(episode) and "team-secret" not in repr(episode)


@pytest.mark.parametrize(
    "said, stop_reason",
    [
        (failure(400, "This model's maximum context length is 8192 tokens."), "context"),
        ({"role": "assistant", "content": "Let me", "finish_reason": "length"}, "length"),
    ],
)
def test_a_limit_is_no_error(said, stop_reason):
    with host(said) as (url, _):
        episode = play(url)
    assert (episode.stop_reason, episode.reward) == (stop_reason, 0)


def test_it_adapts_to_a_reasoning_model_but_never_drops_a_value_that_was_chosen():
    refusals = [failure(400, "Use 'max_completion_tokens', not 'max_tokens'."), failure(400, "Unsupported: 'top_p'.")]
    with host(*refusals, guess()) as (url, log):
        assert play(url, max_tokens=50).metrics["won"] == 1
    assert log[-1][1]["max_completion_tokens"] == 50 and not {"max_tokens", "top_p"} & log[-1][1].keys()
    with host(refusals[1], guess()) as (url, _):
        assert "top_p" in play(url, top_p=0.5).error


@pytest.mark.parametrize("api_key, sent", [(None, "sk-from-environment"), ("sk-given", "sk-given")])
def test_the_key_the_path_and_the_query_reach_the_host(api_key, sent):
    with host(guess(), models=(), base="/v1beta/openai") as (url, log):
        episode = play(f"{url}/v1beta/openai/?api-version=7", model="big", api_key=api_key, temperature=0.5)
    ((request, body),) = log
    assert (request.headers.getall("Authorization"), request.query_string) == ([f"Bearer {sent}"], "api-version=7")
    assert (body["model"], body["temperature"], json.dumps(body["tools"])) == ("big", 0.5, json.dumps(episode.tools))


def test_what_cannot_work_fails_before_the_first_episode():
    with host(guess(), models=("big", "small")) as (url, log):
        with pytest.raises(UsageError, match="big, small"):
            play(url)
        with pytest.raises(UsageError, match="max_context"):
            play(url, model="big", max_context=100)
    assert not log
    with pytest.raises(EngineUnavailable, match="No reply"):
        play(f"http://127.0.0.1:{free_port()}", model="big")


async def test_a_schema_is_passed_on_and_a_host_that_refuses_or_ignores_it_is_found_out():
    open_schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    closed, hello = open_schema | {"additionalProperties": False}, [{"role": "user", "content": "Hello."}]
    obeys, ignores = {"content": '{"n": 1}'}, {"content": '{"n": "one"}'}
    with host(obeys, obeys, ignores, failure(400, "This format is not known.")) as (url, log):
        policy = sdk.Policy.openai(url)
        for schema in closed, open_schema:
            assert (await policy.chat(hello, schema=schema)).content == '{"n": 1}'
            wanted = {"name": "reply", "schema": schema, "strict": schema is closed}
            assert log[-1][1]["response_format"] == {"type": "json_schema", "json_schema": wanted}
        for kind, words in (sdk.EngineError, "did not hold its reply"), (Unsupported, "This format is not known"):
            with pytest.raises(kind, match=words):
                await policy.chat(hello, schema=closed)
