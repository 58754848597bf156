"""A resource server's CPU for one step, with 64 sessions stepping at once, and its time to start."""

import contextlib
import json
import random
import secrets
import time
from collections.abc import Callable, Iterator

from benchmarks import stage
from benchmarks.figures import Row, cpu_seconds, interleaved, times_less, within
from benchmarks.workload import tasks, word_pools
from tests.support.programs import python_env
from tests.support.served import gym_call, gym_response
from tokengym.sdk import http

STEPS = 6
_rng = random.Random(0)


def guess() -> str:
    return _rng.choice(word_pools()[1])


async def post(url: str, body: object, cookies: dict | None = None) -> dict:
    status, reply = await http.request("POST", url, json.dumps(body).encode(), cookies=cookies)
    assert status == 200, reply
    return json.loads(reply)


def microseconds_a_step(server: stage.Server, games: list, begin: Callable, step: Callable, end: Callable) -> float:
    """Sessions begin before the clock starts, and end after it stops."""
    sessions = []

    async def open_one(game: dict) -> None:
        sessions.append(await begin(game))

    async def play_one(session: object) -> None:
        for turn in range(STEPS):
            await step(session, turn)

    stage.drive(open_one, games)
    before = cpu_seconds([server.pid])
    stage.drive(play_one, sessions)
    spent = cpu_seconds([server.pid]) - before
    stage.drive(end, sessions)
    return spent / len(games) / STEPS * 1e6


async def nothing(_: object) -> None:
    pass


def in_gyms_dialect(server: stage.Server, count: int) -> float:
    async def begin(row):
        await post(f"{server.url}/reset", row, cookies := {})
        return row, cookies

    async def step(session, turn):
        row, cookies = session
        response = gym_response(gym_call("submit_guess", {"guess": guess()}))
        reply = await post(f"{server.url}/step", row | {"response": response}, cookies)
        assert (reply["terminated"] or reply["truncated"]) == (turn == STEPS - 1), reply

    return microseconds_a_step(server, stage.gym_rows(tasks(count)), begin, step, nothing)


def step_request(session: str, turn: int) -> dict:
    call = {"name": "submit_guess", "arguments": {"guess": guess()}, "id": "c00000000"}
    return {"session": session, "turn": turn, "reply": {"calls": [call]}}


def in_our_protocol(server: stage.Server, count: int) -> float:
    async def begin(task):
        return (await post(f"{server.url}/v1/start", {"task": task}))["session"]

    async def step(session, turn):
        reply = await post(f"{server.url}/v1/step", step_request(session, turn))
        assert reply.get("done", False) == (turn == STEPS - 1), reply

    async def end(session):
        await post(f"{server.url}/v1/finish", {"session": session})

    return microseconds_a_step(server, tasks(count), begin, step, end)


def as_a_bare_call(server: stage.Server, count: int) -> float:
    async def step(_, turn):
        await http.request(
            "POST", f"{server.url}/256", json.dumps(step_request(secrets.token_urlsafe(16), turn)).encode()
        )

    return microseconds_a_step(server, tasks(count), nothing, step, nothing)


def over_openenvs_socket(server: stage.Server, count: int) -> float:
    async def say(socket, kind, data):
        await socket.send_json({"type": kind, "data": data})
        assert (reply := await socket.receive_json())["type"] == "observation", reply

    async def begin(_):
        await say(socket := await client.ws_connect(f"{server.url}/ws"), "reset", {})
        return socket

    async def step(socket, _):
        await say(socket, "step", {"guess": guess()})

    with stage.aiohttp_session() as client:
        return microseconds_a_step(server, tasks(count), begin, step, lambda socket: socket.close())


def seconds_to_start(starting: Callable[[], contextlib.AbstractContextManager]) -> float:
    started = time.perf_counter()
    with starting():
        return time.perf_counter() - started


def measure() -> Iterator[Row]:
    with (
        stage.our_server() as ours,
        stage.bare_server() as bare,
        stage.gym_server(stage.gym_config(), "wordle") as gym,
        stage.server(python_env("openenv", "openenv==0.10.0"), stage.PEERS / "openenv_game.py") as openenv,
    ):
        cpu = interleaved(
            "µs",
            dialect=lambda: in_gyms_dialect(ours, 1024),
            gym=lambda: in_gyms_dialect(gym, 192),
            own=lambda: in_our_protocol(ours, 2048),
            bare=lambda: as_a_bare_call(bare, 2048),
            openenv=lambda: over_openenvs_socket(openenv, 384),
        )
    yield times_less("Server CPU per `/step`, Gym's dialect", cpu["dialect"], "Gym's Wordle", cpu["gym"], 8)
    yield within("Server CPU per step, our protocol", cpu["own"], "bare ASGI", cpu["bare"], None)
    yield within("Server CPU per step, our protocol", cpu["own"], "OpenEnv, empty game", cpu["openenv"], None)


def measure_start() -> Iterator[Row]:
    wall = interleaved(
        "s",
        ours=lambda: seconds_to_start(stage.our_server),
        gym=lambda: seconds_to_start(lambda: stage.gym_server(stage.gym_config(), "wordle")),
    )
    yield times_less("Start to first healthy reply", wall["ours"], "Gym's Wordle", wall["gym"], 4)
