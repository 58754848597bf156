"""Images through each of the resource server's protocols."""

import json

import httpx
import mcp
import pytest

from tests.support.pictures import base64_of, colour_of, file_of, picture, shown, url_of
from tests.support.served import app_of, client_of, gym_call, gym_response, gym_text, served
from tokengym import sdk
from tokengym.environments import Reply, ToolCall, make_environment, read_image
from tokengym.environments.registry import load


def look():
    """Look around."""
    return ["A wall:", picture("blue")]


def sees_both(transcript):
    return "[red]" in shown(transcript[0]) and "[blue]" in shown(transcript[2])


class Room(make_environment(tools=[look], reward=sees_both, name="room")):
    def solve(self, rng):
        self.turn = getattr(self, "turn", 0) + 1
        return Reply(calls=[ToolCall("look")]) if self.turn == 1 else Reply("Done.")


TASK = {"prompt": "Hm?", "image": url_of("red")}


@pytest.fixture(scope="module")
def url():
    with served(app_of(Room), ws="auto") as url:
        yield url


def test_a_served_episode_equals_one_in_process_and_its_files_are_read_by_the_client(url, tmp_path):
    (tmp_path / "a.png").write_bytes(file_of("red"))
    (path := tmp_path / "a.jsonl").write_text(json.dumps(TASK | {"image": "a.png"}))
    here, there = (sdk.rollout(env, sdk.Policy.solver(), path)[0] for env in (Room, url))
    assert (there.task, there.messages, there.reward) == (TASK, here.messages, 1)


async def test_the_server_opens_no_path_that_a_client_names(tmp_path):
    (path := tmp_path / "a.png").write_bytes(file_of("red"))
    client, message = client_of(app_of(Room)), {"role": "user", "content": [{"type": "image", "path": str(path)}]}
    session = (await client.post("/v1/start", json={"task": TASK})).json()["session"]
    for task in TASK | {"image": str(path)}, {"prompt": [message]}:
        for route, body in {
            "/v1/start": {"task": task},
            "/v1/check_tasks": {"rows": [["Row 1", task]]},
            "/v1/finish": {"session": session, "transcript": [message]},
            "/seed_session": task,
            "/reset": task,
        }.items():
            refused = await client.post(route, json=body)
            assert refused.status_code == 400 and "path" in refused.text and "base64,i" not in refused.text


async def test_mcp_gives_an_image_as_image_content(url):
    session = httpx.post(f"{url}/v1/start", json={"task": TASK}).json()["session"]
    async with mcp.Client(f"{url}/mcp/{session}") as client:
        words, image = (await client.call_tool("look", {})).content
    assert (words.text, image.mime_type, colour_of(read_image(image.data).to_pil())) == ("A wall:", "image/png", "blue")


async def test_openenv_carries_images_both_ways(url):
    spec = load(f"openenv:{url}")
    async with spec.running():
        opening = await (session := spec.open({"task": TASK})).start()
        step = await session.step(Reply(calls=[ToolCall("act", {"calls": [{"name": "look"}]})]))
        await session.close()
    assert "[red]" in shown(opening.messages[0]) and "[blue]" in shown(step.messages[0])
    assert "base64" not in shown(opening.messages[0]) + shown(step.messages[0])


async def test_nemo_gyms_dialects_play_a_rows_image_and_never_score_one_that_the_model_did_not_see():
    def row(*parts):
        return {"responses_create_params": {"input": [{"role": "user", "content": list(parts)}]}}

    env = make_environment(tools=[look], reward=lambda transcript: shown(transcript[0]) == "[red]")
    client, done = client_of(app_of(env)), {"response": gym_response(gym_text("Red."))}
    seen = row({"type": "input_image", "image_url": url_of("red")})
    unseen = row({"type": "input_text", "text": "Hm?"}) | {"image": base64_of("red")}

    async def verdict(task, tool=None):
        client.cookies.clear()
        await client.post("/seed_session", json=task)
        assert not tool or "base64" not in (await client.post(tool, json={})).text
        return (await client.post("/verify", json=task | done)).json()

    assert (await verdict(seen))["reward"] == 1
    assert "does not see it" in (masked := await verdict(unseen))["failure_reason"] and masked["mask_sample"]
    assert "carry only text" in (masked := await verdict(seen, "/look"))["failure_reason"] and masked["mask_sample"]
    assert "does not see it" in (await client.post("/reset", json=unseen)).text
    assert "carry only text" in (await client.post("/reset", json=TASK)).text
    assert (await client.post("/reset", json=seen)).status_code == 200
    assert "carry only text" in (await client.post("/step", json={"response": gym_response(gym_call("look", {}))})).text
