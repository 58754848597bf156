"""What every store must do. A test class inherits these, and gives a `store` fixture with the store's URL."""

import asyncio
import json
import secrets

import pytest

from tests.support.served import Holder, Scribe, Till, app_of, client_of
from tokengym.errors import UsageError


def session_id():
    return secrets.token_urlsafe(16)


async def start(client, session=None, **task):
    return await client.post("/v1/start", json={"task": task, "session": session or session_id()})


async def step(client, session, turn, name="add", **arguments):
    reply = {"calls": [{"name": name, "arguments": arguments}]}
    return await client.post("/v1/step", json={"session": session, "turn": turn, "reply": reply})


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


class StoreContract:
    @pytest.fixture
    async def worker(self, store):
        """Makes a client of a new worker on the store."""
        running = []

        async def make(**settings):
            app = app_of(Till, Scribe, store=store, **settings)
            running.append(app.router.lifespan_context(app))
            await running[-1].__aenter__()
            return client_of(app)

        Till.closed.clear()
        yield make
        for lifespan in running:
            await lifespan.__aexit__(None, None, None)

    async def test_abandoned_sessions_expire_are_closed_and_make_room(self, worker):
        client = await worker(max_sessions=2, session_ttl=1.0)
        first = session_id()
        await asyncio.gather(start(client, first, goal=1), start(client, goal=2))
        refused = await start(client, goal=3)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "limit of 2" in refused.json()["error"]
        await eventually(lambda: {1, 2} <= set(Till.closed))
        assert (await start(client)).status_code == 200
        assert (await step(client, first, 0, amount=1)).json()["code"] == "no_session"

    async def test_a_repeated_start_is_one_session_and_a_repeated_close_succeeds(self, worker):
        client, session = await worker(max_sessions=1), session_id()
        first, second = await asyncio.gather(start(client, session), start(client, session))
        assert (first.status_code, first.content) == (200, second.content)
        assert (await start(client, session, goal=8)).status_code == 409
        for _ in range(2):
            assert (await client.post("/v1/close", json={"session": session})).status_code == 200
        assert Till.closed == [3]
        assert (await start(client)).status_code == 200

    async def test_a_start_that_arrives_after_its_close_begins_nothing(self, worker):
        client, session = await worker(), session_id()
        await client.post("/v1/close", json={"session": session})
        assert (await start(client, session)).status_code == 409

    async def test_a_repeated_step_spends_nothing(self, worker):
        client, session = await worker(), session_id()
        await start(client, session)
        first = await step(client, session, 0, amount=2)
        assert (await step(client, session, 0, amount=2)).content == first.content
        assert (await step(client, session, 0, amount=5)).status_code == 409
        assert (await step(client, session, 2, amount=5)).status_code == 409
        content = (await step(client, session, 1, amount=2)).json()["messages"][0]["content"]
        assert content == '{"total": 4, "times": 2, "lowest": "inf"}'

    async def test_a_repeated_finish_gives_the_same_outcome_and_closes_once(self, worker):
        client, session = await worker(), session_id()
        await start(client, session)
        await step(client, session, 0, amount=3)
        request = {"session": session, "transcript": [{"role": "assistant", "content": "Thanks."}]}
        for _ in range(2):
            assert (await client.post("/v1/finish", json=request)).json() == {"reward": 2.125, "metrics": {"total": 3}}
        assert Till.closed == [3]

    @pytest.mark.parametrize("turns", [0, 1])
    async def test_the_ending_notes_and_a_reward_from_the_prompt_reach_the_outcome(self, worker, turns):
        client, session = await worker(), {"session": session_id()}
        await client.post("/envs/scribe/v1/start", json=session | {"task": {}})
        for turn in range(turns):
            taken = await client.post("/envs/scribe/v1/step", json=session | {"turn": turn, "reply": {"content": "Hi"}})
            assert taken.json()["reward"] == 0.5
        ending = {"stop_reason": "context", "turns": turns, "sampled_tokens": 7, "context_tokens": 90}
        for _ in range(2):
            outcome = (await client.post("/envs/scribe/v1/finish", json=session | {"ending": ending})).json()
            assert (outcome["reward"], outcome["metrics"]) == (1.5, {"turns": turns})
            assert (outcome["notes"]["opened"], json.loads(outcome["notes"]["ending"])) == (
                "yes",
                ending | {"decoded": []},
            )
            assert "not nan" in outcome["notes"]["metrics.ratio"]

    async def test_two_steps_never_spend_the_same_turn(self, worker, store):
        one, session = await worker(), session_id()
        other = one if store == "memory" else await worker()
        await start(one, session)
        racing = [step(client, session, 0, amount=n, wait=0.02) for n, client in enumerate([one, other] * 3, start=1)]
        statuses = [reply.status_code for reply in await asyncio.gather(*racing)]
        assert sorted(statuses) == [200, 409, 409, 409, 409, 409]
        after = await step(other, session, 1, amount=100)
        assert f'"total": {101 + statuses.index(200)}' in after.json()["messages"][0]["content"]

    async def test_concurrent_tool_calls_each_take_a_turn(self, worker, store):
        one = await worker()
        other = one if store == "memory" else await worker()
        other.cookies = (await one.post("/seed_session", json={})).cookies
        racing = [client.post("/add", json={"amount": 1, "wait": 0.01}) for client in [one, other] * 4]
        assert sorted(reply.json()["total"] for reply in await asyncio.gather(*racing)) == list(range(1, 9))

    async def test_a_tool_that_raises_fails_its_episode_alone(self, worker):
        client, failing, other = await worker(), session_id(), session_id()
        await start(client, failing, goal=1)
        await start(client, other, goal=2)
        for _ in range(2):
            reply = await step(client, failing, 0, "crash")
            assert (reply.status_code, reply.json()["error"]) == (424, "Till.crash raised KeyError: 'the-secret'")
        assert Till.closed == [1]
        assert (await step(client, other, 0, amount=1)).status_code == 200


class SharedStoreContract(StoreContract):
    async def test_any_worker_goes_on_with_a_session(self, worker):
        one, other, session = await worker(), await worker(), session_id()
        await start(one, session)
        first = await step(other, session, 0, amount=2)
        assert (await step(one, session, 0, amount=2)).content == first.content
        assert '"total": 3' in (await step(one, session, 1, amount=1)).json()["messages"][0]["content"]
        assert "tokengym_sessions 1.0" in (await other.get("/metrics")).text

    def test_an_environment_with_no_state_is_refused(self, store):
        with pytest.raises(UsageError, match="holder declares no `state`"):
            app_of(Holder, store=store)
