import asyncio
import itertools
import random

import httpx
import pytest
from fastapi import FastAPI

from tests.support.processes import free_port
from tests.support.served import PARITY_GUESSES, Holder, Till, app_of, dropping_replies, play_with_solver, served
from tokengym.environments import Reply, ToolCall, registry
from tokengym.environments.tasks import TaskRow
from tokengym.errors import EnvError, EnvUnavailable, UsageError
from tokengym.sdk.http.resources import connect, link
from tokengym.server.resources import hosted


@pytest.fixture(scope="module")
def url():
    with served(app_of("wordle", Till, Holder, "helpdesk", "function_calling", max_body=2**16)) as url:
        yield url


def guess(word):
    return Reply(calls=[ToolCall("submit_guess", {"guess": word})])


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("wordle", {"reward": "shaped", "max_turns": 3}),
        (Till, {"bonus": 4}),
        ("helpdesk", {}),
        ("function_calling", {}),
    ],
)
async def test_episodes_equal_those_in_process(url, env, options):
    spec = registry.load(env, options)
    remote = await connect(f"{url}/envs/{spec.name}/", options)
    tasks = await remote.make_tasks("validation", 5, 8)
    assert (remote.name, tasks) == (spec.name, list(itertools.islice(spec.make_tasks("validation", 5), 8)))
    for task in tasks:
        assert await play_with_solver(remote.open(task)) == await play_with_solver(spec.open(task))


async def test_lost_replies_change_nothing(url):
    rng, spec = random.Random(0), registry.load(Till)
    async with dropping_replies(url, lambda: rng.random() < 0.25) as lossy:
        remote = await connect(f"{lossy}/envs/till")
        tasks = await remote.make_tasks("train", 0, 8)
        Till.closed.clear()
        played = await asyncio.gather(*(play_with_solver(remote.open(task)) for task in tasks))
    assert len(Till.closed) == 8
    assert played == [await play_with_solver(spec.open(task)) for task in tasks]


async def test_a_slow_server_that_drops_a_few_replies_is_not_taken_for_dead(url, monkeypatch):
    monkeypatch.setattr(link, "OUTAGE_SECONDS", 0.0)
    drops = []
    async with dropping_replies(url, lambda: drops and drops.pop()) as lossy:
        remote = await connect(lossy)
        drops += [True] * 4
        assert await remote.make_tasks("train", 0, 1)


async def test_tasks_that_take_long_to_make_come_in_parts(url, monkeypatch):
    monkeypatch.setattr(hosted, "MAKING_SECONDS", -1.0)
    rng, expected = random.Random(1), list(itertools.islice(registry.load("wordle").make_tasks("train", 2), 8))
    async with dropping_replies(url, lambda: rng.random() < 0.15) as lossy:
        assert await (await connect(lossy)).make_tasks("train", 2, 8) == expected
    assert httpx.post(f"{url}/v1/tasks", json={"seed": 2, "count": 10**12}, timeout=60).json() == expected[:1]


async def test_rows_are_cleaned_in_batches_or_refused_with_their_place(url):
    remote = await connect(url)
    rows = [TaskRow(f"tasks.txt, line {line}", " CHUMP") for line in range(3000)]
    assert await remote.check_tasks(rows) == [{"custom_target": "chump"}] * 3000
    with pytest.raises(UsageError, match=r"tasks\.txt, line 3: .*not an allowed guess"):
        await remote.check_tasks([TaskRow("tasks.txt, line 3", "zzzzz")])
    with pytest.raises(UsageError, match=r"line 4: .*larger than"):
        await remote.check_tasks([TaskRow("line 4", "z" * 2**16)])


async def test_failures_have_the_types_and_words_of_those_in_process(url):
    async def failure(env, action):
        session = env.open({})
        await session.start()
        with pytest.raises((EnvError, UsageError)) as raised:
            await action(session)
        await session.close()
        return type(raised.value), str(raised.value)

    for cls, action in [(Till, lambda s: s.step(Reply(calls=[ToolCall("crash")]))), (Holder, lambda s: s.solve(0))]:
        spec = registry.load(cls)
        assert await failure(await connect(f"{url}/envs/{spec.name}"), action) == await failure(spec, action)


async def test_a_full_server_is_waited_for_but_not_for_ever(monkeypatch):
    with served(app_of(Till, max_sessions=2)) as url:
        remote = await connect(url)
        played = await asyncio.gather(*(play_with_solver(remote.open({"goal": 1})) for _ in range(8)))
        assert [outcome.metrics for _, _, outcome in played] == [{"total": 1}] * 8
        monkeypatch.setattr(link, "FULL_SECONDS", 0.1)
        await asyncio.gather(remote.open({}).start(), remote.open({}).start())
        with pytest.raises(EnvUnavailable, match="has been full"):
            await remote.open({}).start()


async def test_a_restart_is_waited_out_and_a_server_that_is_gone_is_named(tmp_path, monkeypatch):
    port, store = free_port(), f"sqlite:///{tmp_path}/sessions.db"
    with served(app_of(store=store), port) as url:
        session = (await connect(url)).open({"custom_target": "chump"})
        await session.start()
    waiting = asyncio.create_task(session.step(guess("crane")))
    await asyncio.sleep(0.05)
    with served(app_of(store=store), port):
        assert '"turn": 1' in (await waiting).messages[0]["content"]
    monkeypatch.setattr(link, "OUTAGE_SECONDS", 0.1)
    with pytest.raises(EnvUnavailable, match=f"{url} is down"):
        await session.step(guess("moist"))
    await session.close()


async def test_the_token_is_sent_and_never_shown(monkeypatch):
    with served(app_of(token="s3cret")) as url:
        with pytest.raises(UsageError, match="token") as raised:
            await connect(url, api_key="wrong-one")
        assert "wrong-one" not in str(raised.value)
        assert await (await connect(url, api_key="s3cret")).make_tasks("train", 0, 1)
        monkeypatch.setenv("TOKENGYM_TOKEN", "s3cret")
        assert (await connect(url)).name == "wordle"


async def test_connecting_says_what_is_wrong(url):
    with pytest.raises(EnvUnavailable, match="tokengym serve"):
        await connect(f"http://127.0.0.1:{free_port()}")
    with served(FastAPI()) as other, pytest.raises(UsageError, match="no resource server"):
        await connect(other)
    with pytest.raises(UsageError, match="Did you mean 'wordle'"):
        await connect(f"{url}/envs/wordel")
    with pytest.raises(UsageError, match="Did you mean 'max_turns'"):
        await connect(url, {"max_turn": 3})
    with pytest.raises(UsageError, match="Did you mean 'simple_agent'"):
        await connect(url, dialect="simple")


@pytest.mark.parametrize("dialect", ["simple_agent", "gymnasium_agent"])
async def test_gym_dialects_are_played_from_rows(url, dialect):
    remote = await connect(url, dialect=dialect)
    row = {"custom_target": "chump", "input": "Play.", "tools": [{"name": "submit_guess"}]}
    session = remote.open(*await remote.check_tasks([TaskRow("line 1", row)]))
    transcript = list((await session.start()).messages)
    mistakes = [Reply(errors=["Bad JSON."]), Reply(calls=[ToolCall("seed_session", {"custom_target": "crane"})])]
    for reply in [*mistakes, *map(guess, PARITY_GUESSES)]:
        step = await session.step(reply)
        assert len(step.messages) == 1
        transcript += [reply.to_message(), *step.messages]
    outcome = await session.finish(transcript)
    await session.close()
    assert (outcome.reward, outcome.metrics["won"]) == (pytest.approx(0.63), 1)
    with pytest.raises(UsageError, match="makes no tasks"):
        await remote.make_tasks("train", 0, 1)


async def test_a_gym_call_whose_reply_is_lost_is_not_played_twice(url):
    drops = []
    async with dropping_replies(url, lambda: drops and drops.pop()) as lossy:
        row = {"custom_target": "chump", "input": "Play.", "tools": [{"name": "submit_guess"}]}
        with_ids, without = [(await connect(lossy, dialect=d)).open(row) for d in ("gymnasium_agent", "simple_agent")]
        await asyncio.gather(with_ids.start(), without.start())
        drops.append(True)
        assert '"turn": 1' in (await with_ids.step(guess("crane"))).messages[0]["content"]
        drops.append(True)
        with pytest.raises(EnvError, match="not safe to repeat"):
            await without.step(guess("crane"))
