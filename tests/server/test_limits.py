import asyncio
import json

import pytest
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.support.served import Till, app_of, client_of
from tests.support.store_contract import eventually, session_id, start, step
from tokengym.errors import UsageError
from tokengym.server import Settings
from tokengym.serving.guards import MAX_NESTING, Refusal, decode


@pytest.mark.parametrize("given_header", [None, "Bearer wrong", "Basic s3cret", "Bearer ", "s3cret", b"Bearer \xff"])
async def test_only_health_and_the_docs_answer_without_the_token(given_header):
    client = client_of(app_of(Till, token="s3cret"))
    client.headers.update({"Authorization": given_header} if given_header else {})
    for route in ("/v1/start", "/seed_session", "/envs/till/reset", "/add", "/ng-rollout/1/verify", "/other"):
        assert (await client.post(route, json={})).status_code == 401
    statuses = [(await client.get(route)).status_code for route in ("/metrics", "/v1/info", "/health", "/openapi.json")]
    assert statuses == [401, 401, 200, 200]
    client.headers["Authorization"] = "bearer s3cret"
    assert (await start(client)).status_code == 200


async def test_a_body_past_the_limit_is_refused_without_being_read():
    client, read = client_of(app_of(Till, max_body=1000)), []

    async def endless():
        while True:
            read.append(1)
            yield b" " * 100

    announced = await client.post("/v1/start", content=endless(), headers={"Content-Length": "1001"})
    assert (announced.status_code, read) == (413, [])
    streamed = await client.post("/v1/start", content=endless())
    assert (streamed.status_code, len(read)) == (413, 11)
    assert "1,000 bytes" in streamed.json()["error"]
    assert (await client.post("/v1/start", content=b'{"task": {}}'.ljust(1000))).status_code == 200


@given(st.text('[]{}"\\a', max_size=12), st.integers(MAX_NESTING - 2, MAX_NESTING + 2))
def test_nesting_is_counted_outside_strings_only(text, depth):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    body = json.dumps(value).encode()
    if depth <= MAX_NESTING:
        assert decode(body, object) == value
    else:
        with pytest.raises(Refusal, match="nested deeper"):
            decode(body, object)


async def test_a_blocking_tool_stalls_no_other_session_and_is_cut_off():
    Till.closed.clear()
    client, slow, quick = client_of(app_of(Till, tool_timeout=1.0)), session_id(), session_id()
    await start(client, slow, goal=7)
    await start(client, quick)
    blocked = asyncio.create_task(step(client, slow, 0, "block", seconds=2.2))
    await asyncio.sleep(0.02)
    assert (await step(client, quick, 0, "reset")).status_code == 200
    assert not blocked.done()
    assert ((await blocked).status_code, "limit of 1 s" in (await blocked).text) == (424, True)
    await eventually(lambda: Till.closed == [7])


async def test_sessions_are_random_and_belong_to_one_environment():
    client = client_of(app_of(Till, "wordle"))
    assert (await start(client, "1")).status_code == 400
    drawn = {(await client.post("/v1/start", json={"task": {}})).json()["session"] for _ in range(3)}
    assert [len(session) for session in drawn] == [22] * 3
    assert (await client.post("/envs/wordle/v1/solve", json={"session": drawn.pop()})).status_code == 404
    assert "Did you mean 'wordle'" in (await client.get("/envs/wordl/v1/info")).json()["error"]


async def test_a_client_cannot_name_a_file_of_the_server(tmp_path):
    (tmp_path / "words.txt").write_text("crane\n")
    reply = await client_of(app_of()).post("/v1/tasks", json={"options": {"guesses": str(tmp_path / "words.txt")}})
    assert (reply.status_code, "crane" in reply.text) == (400, False)


async def test_metrics_count_requests_and_hold_no_client_text():
    client = client_of(app := app_of(Till))
    await client.post("/seed_session", json={})
    await client.post("/made_up_name", json={})
    await client.post("/crash", json={})
    await start(client_of(app))
    text = (await client.get("/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    requests = {(s.labels["route"], s.labels["status"]): s.value for s in samples if s.name.endswith("requests_total")}
    assert requests == {("seed_session", "200"): 1, ("tool", "200"): 1, ("tool", "424"): 1, ("v1/start", "200"): 1}
    assert [(s.labels["ending"], s.value) for s in samples if s.name == "tokengym_episodes_total"] == [("failed", 1)]
    assert "tokengym_sessions 1.0" in text


async def test_it_is_a_fastapi_app_that_documents_each_tool():
    app = app_of("wordle", Till)
    assert isinstance(app, FastAPI)
    app.post("/mine")(lambda: "mine")
    client = client_of(app)
    assert (await client.post("/mine")).json() == "mine"
    assert (await client.get("/docs")).status_code == 200
    paths = (await client.get("/openapi.json")).json()["paths"]
    schema = paths["/envs/wordle/submit_guess"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["required"] == ["guess"]
    assert {"/mine", "/submit_guess", "/envs/till/add", "/envs/till/v1/step", "/verify", "/metrics"} <= set(paths)
    example = paths["/seed_session"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert (await client.post("/seed_session", json=example)).status_code == 200


async def test_it_can_be_mounted():
    outer = FastAPI()
    outer.mount("/gym", app_of())
    assert (await client_of(outer).get("/gym/envs/wordle/v1/info")).json()["name"] == "wordle"


def test_settings_travel_through_variables():
    settings = Settings(envs=["wordle", "a:B"], env_options={"hard_mode": True}, session_ttl=0.5, token="t")
    assert Settings.from_environ(settings.to_environ()) == settings


@pytest.mark.parametrize(
    ("name", "value"),
    [("MAX_SESSIONS", "many"), ("MAX_SESSIONS", "0"), ("SESSION_TTL", "nan"), ("ENV_OPTIONS", "a=1"), ("TOKEN", "é")],
)
def test_a_wrong_variable_is_named(name, value):
    with pytest.raises(UsageError, match=f"(?i){name}"):
        Settings.from_environ({f"TOKENGYM_{name}": value})


def test_wrong_environments_are_refused():
    with pytest.raises(UsageError, match="Two environments"):
        app_of("wordle", "wordle")
    with pytest.raises(UsageError, match="Did you mean 'till'"):
        app_of(Till, env_options={"til.bonus": 2})
