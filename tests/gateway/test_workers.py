"""A gateway whose sessions are in worker processes behaves as one process does."""

import asyncio
import contextlib

import httpx
import psutil
import pytest

from tests.support.gateway import CALL, Client, as_record, bare, extends, opening
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.policies import copies
from tokengym.server.gateway import Gateway, GatewaySettings

NAMES = [f"episode {number}" for number in range(24)]
EARLIER = set()


def workers():
    """The gateway's, and not those that an earlier test's rollout has kept."""
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if "runs.processes" in " ".join(child.cmdline()) and child not in EARLIER]


@contextlib.asynccontextmanager
async def gateway(out):
    EARLIER.update(workers())
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), [CALL], max_context=4096))
    with serving(wire.app) as url:
        policy = sdk.Policy.vllm(url, tokenizer=hazard_tokenizer())
        app = Gateway(policy, GatewaySettings(out=out, workers=2))
        async with app.running(), httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
            assert len(workers()) == 2
            yield Client(http, wire.engine, app)
    assert not workers()


async def test_sessions_stay_exact_and_are_numbered_listed_counted_and_saved_together(tmp_path):
    async with gateway(out := tmp_path / "out.jsonl") as client:
        await asyncio.gather(*(client.play(3, name, sent=bare) for name in NAMES))
        listing = (await client.http.get("/sessions")).json()
        assert listing["total"] == 24 and {(row["id"], row["turns"]) for row in listing["data"]} == {
            (name, 3) for name in NAMES
        }
        answers = await asyncio.gather(*(client.finish(name, reward=1, group="g") for name in NAMES * 2))
        assert [as_record(answer) for answer in answers[:24]] == [as_record(answer) for answer in answers[24:]]
        assert (await client.finish(NAMES[0], reward=0)).json()["error"]["code"] == "session_finished"
        metrics = (await client.http.get("/metrics")).text
        assert 'tokengym_gateway_replies_total{prefix="continued"} 48.0' in metrics
        assert 'tokengym_gateway_requests_total{route="finish",status="200"} 48.0' in metrics
        batch = sdk.load(out)
        assert sorted(episode.sample for episode in batch) == list(range(24)) and len(batch.groups) == 1
        assert {len(episode.segments) for episode in batch} == {1}
        assert_exact(batch, client.engine.log)

        _, replies = await client.play(4)
        assert all(map(extends, replies[1:], replies))
        refused = await client.post(opening(), "bad", temperature=-1)
        assert refused.status_code == 400 and "temperature" in refused.text


async def test_a_dead_workers_sessions_end_as_errors_and_the_others_go_on(tmp_path):
    async with gateway(tmp_path / "out.jsonl") as client:
        histories = [messages for messages, _ in await asyncio.gather(*(client.play(1, n, sent=bare) for n in NAMES))]
        workers()[0].kill()
        while (listing := await client.http.get("/sessions")).status_code == 503:
            assert listing.headers["x-should-retry"] == "true"
        kept = {row["id"] for row in listing.json()["data"]}
        await asyncio.gather(*map(client.chat, histories, NAMES))
        records = {name: await client.record(name) for name in NAMES}
    assert 0 < len(kept) < len(NAMES)
    assert {name for name, record in records.items() if record.stop_reason == "done"} == kept
    assert all("restarted" in records[name].error for name in NAMES if name not in kept)


async def test_a_worker_that_hears_of_a_pause_after_its_end_does_not_stay_paused(tmp_path):
    async with gateway(tmp_path / "out.jsonl") as client:
        weights, shards = client.app._completer.sampler.weights, client.app._shards
        weights.pause()
        overtaken = copies.state_of(client.app._completer.sampler)
        weights.resume(None)
        for shard in shards:
            (key,) = shard._host._samplers
            await asyncio.wrap_future(shard._worker.call("follow", key, overtaken))
        async with asyncio.timeout(20):
            assert (await client.post(opening(), "late")).status_code == 200


def test_the_local_engine_takes_no_workers():
    with pytest.raises(sdk.UsageError, match="lives in one process"):
        Gateway(sdk.Policy.local("any/model"), GatewaySettings(workers=2))
