"""The resource server under faults and load, with real Valkey and real worker processes. Linux only."""

import asyncio
import contextlib
import itertools
import os
import random
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from tests.support.processes import TOKENGYM, free_port, running
from tests.support.programs import conda_env, python_env
from tests.support.records import essence
from tests.support.served import Till, app_of, client_of, dropping_replies
from tests.support.store_contract import SharedStoreContract, session_id, start, step
from tokengym import sdk
from tokengym.environments import Reply, ToolCall, registry
from tokengym.sdk import http
from tokengym.sdk.http.resources import connect

ENVS = ("wordle", "helpdesk", "function_calling")


@contextlib.contextmanager
def valkey(folder, port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    program = conda_env("valkey", "valkey-server") / "valkey-server"
    with running(
        [program, "--port", port, "--bind", "127.0.0.1", "--dir", folder, "--appendonly", "yes"], listening
    ) as db:
        db.url = f"redis://127.0.0.1:{port}"
        yield db


@contextlib.contextmanager
def serve(*arguments):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running([*TOKENGYM, "serve", *arguments, "--port", port], f"{url}/health", timeout=300) as server:
        yield url, server


class TestValkey(SharedStoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        with valkey(tmp_path, free_port()) as db:
            yield db.url


@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_store_that_is_down_gives_503_and_then_recovers(tmp_path, outage):
    port, session = free_port(), session_id()
    app = app_of(Till, store=f"redis://127.0.0.1:{port}")
    async with app.router.lifespan_context(app):
        client = client_of(app)
        assert (await start(client, session)).status_code == 503
        with valkey(tmp_path, port) as db:
            await start(client, session)
            await step(client, session, 0, amount=2)
            db.send_signal(outage)
            replies = await asyncio.gather(step(client, session, 1, amount=1), *map(client.get, ["/readyz", "/livez"]))
            assert [reply.status_code for reply in replies] == [503, 503, 200]
            assert "tokengym_store_up 0.0" in (await client.get("/metrics")).text
            db.kill()
        with valkey(tmp_path, port):
            while (await client.get("/readyz")).status_code != 200:  # it is reading its file
                await asyncio.sleep(0.05)
            assert '"total": 3' in (await step(client, session, 1, amount=1)).json()["messages"][0]["content"]


def workers_of(server):
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    ready = re.findall(r"\[(\d+)\] Serving", server.log())
    return [int(pid) for pid in ready if pid in children]


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
async def test_1000_episodes_survive_killed_workers_and_dropped_replies(kind, tmp_path):
    makers = {env: registry.load(env).make_tasks("train", 1) for env in ENVS}
    rows = [next(makers[env]) | {"env": env} for env in itertools.islice(itertools.cycle(("wordle", *ENVS)), 1000)]
    options = {"tasks": rows, "group_size": 1, "seed": 3, "concurrency": 16, "env_options": {"solver": "random"}}
    undisturbed = await sdk.arollout("wordle", sdk.Policy.solver(), **options)
    rng, fates, killed = random.Random(0), [], []

    def drop():
        """Decide a reply's fate, and kill a worker at every 1,500th."""
        fates.append(rng.random() < 0.05)
        if (
            len(fates) % 1500 == 1400
        ):  # The run waits here for the last victim's successor, and is busy again by the kill.
            deadline = time.monotonic() + 120
            while len(workers_of(server)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
        if len(fates) % 1500 == 0 and len(workers := workers_of(server)) == 2:
            killed.append(rng.choice(workers))
            os.kill(killed[-1], signal.SIGKILL)
        return fates[-1]

    with contextlib.ExitStack() as stack:
        store = (
            f"sqlite:///{tmp_path}/s.db" if kind == "sqlite" else stack.enter_context(valkey(tmp_path, free_port())).url
        )
        url, server = stack.enter_context(serve(*ENVS, "--workers", 2, "--store", store))
        async with dropping_replies(url, drop) as lossy:
            disturbed = await sdk.arollout(lossy, sdk.Policy.solver(), **options)
        assert "tokengym_sessions 0.0" in httpx.get(f"{url}/metrics", timeout=60).text
    print(f"{kind}: {len(killed)} workers killed, {sum(fates)} of {len(fates)} replies dropped")
    assert [episode.error for episode in disturbed if episode.error] == []
    assert essence(disturbed) == essence(undisturbed)
    assert len(disturbed) == 1000 and len(killed) == len(fates) // 1500 >= 3


def megabytes(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) / 1024


async def each(action, items):
    remaining = iter(items)

    async def work():
        for item in remaining:
            await action(item)

    await asyncio.gather(*(work() for _ in range(32)))


def guess(word):
    return Reply(calls=[ToolCall("submit_guess", {"guess": word})])


async def test_10000_live_sessions_each_keep_their_own_game():
    with serve() as (url, server):
        env = await connect(url)
        games = [(env.open(task), task["custom_target"]) for task in await env.make_tasks("train", 0, 10_000)]
        before = megabytes(server)
        await each(lambda game: game[0].start(), games)
        assert "tokengym_sessions 10000.0" in httpx.get(f"{url}/metrics", timeout=60).text
        print(f"10,000 sessions: {before:.0f} MB, then {megabytes(server):.0f} MB")

        async def win(game):
            assert (await game[0].step(guess(game[1]))).done

        await each(win, games)


async def test_memory_is_flat_over_100000_episodes():
    with serve("--session-ttl", 5) as (url, server):
        env, sizes = await connect(url), []

        async def play(number):
            if number % 10 == 0:  # abandoned in one of Gym's dialects
                route = "reset" if number % 20 else "seed_session"
                assert (await http.request("POST", f"{url}/{route}", b'{"custom_target": "chump"}'))[0] == 200
                return
            session = env.open({"custom_target": "chump"})
            await session.start()
            await session.step(guess("chump" if number % 10 > 1 else "crane"))
            if number % 10 > 1:
                assert (await session.finish([])).metrics["won"]

        # Each round begins with the sessions that it abandons and waits for them to expire, so that the most that are
        # open at once does not follow the machine's speed.
        for _ in range(10):
            await each(play, sorted(range(10_000), key=lambda number: number % 10 > 1))
            sizes.append(round(megabytes(server), 1))
            async with asyncio.timeout(60):
                while "tokengym_sessions 0.0" not in (metrics := httpx.get(f"{url}/metrics", timeout=60).text):
                    await asyncio.sleep(0.2)
    print("MB after each 10,000 episodes:", sizes)
    assert re.search(r'ending="expired".* 20000\.0', metrics)
    assert max(sizes[2:]) - sizes[1] < 4  # 50 bytes an episode would be more


def test_schemathesis_gets_no_server_error(tmp_path):
    program = python_env("schemathesis", "schemathesis>=4,<5").with_name("schemathesis")
    with serve(*ENVS) as (url, server):
        # With cookies, so that its bodies reach live games as well as the checks before them.
        with httpx.Client(base_url=url, timeout=60) as client:
            client.post("/reset", json={"custom_target": "chump", "max_turns": 100}).raise_for_status()
            client.post("/envs/helpdesk/seed_session", json=client.post("/envs/helpdesk/v1/tasks", json={}).json()[0])
        cookies = "; ".join(map("=".join, client.cookies.items()))
        command = [program, "run", f"{url}/openapi.json", "--checks", "not_a_server_error", "--seed", "1", "-n", "25"]
        done = subprocess.run([*command, "-H", f"Cookie: {cookies}"], capture_output=True, text=True, cwd=tmp_path)
        print(done.stdout[-2500:])
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
        assert "Traceback" not in server.log()
