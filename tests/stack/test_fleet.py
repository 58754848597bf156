"""The real routers, and weight updates, over two real vLLM servers of a tiny model."""

import asyncio
import contextlib
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web
from transformers import AutoModelForCausalLM

from tests.support.chat_env import Chat
from tests.support.models import forward_logprobs, save_tiny_model
from tests.support.processes import TOKENGYM, answers
from tests.support.programs import vllm_server
from tests.support.routers import router_config, router_python
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving, wordle_script
from tests.support.served import served
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments.core import background
from tokengym.sdk import http
from tokengym.sdk.engines.routers.config import BACKENDS
from tokengym.sdk.engines.routers.launch import RouterProcess
from tokengym.sdk.engines.vllm import VllmEngine
from tokengym.server.gateway import Gateway, GatewaySettings

KEY = "sk-one-key-for-all"
PLAY = {"seed": 0, "on_length": "continue", "max_tokens": 4}
both_routers = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    shape = {"hidden_size": 64, "head_dim": 32}
    return [save_tiny_model(tmp_path_factory.mktemp("m"), hazard_tokenizer(), seed=seed, **shape) for seed in (0, 1)]


@pytest.fixture(scope="module")
def servers(weights):
    flags = ("--served-model-name", "tiny", "--api-key", KEY, "--kv-cache-memory-bytes", "100000000")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(lambda _: stack.enter_context(vllm_server(*flags, model=weights[0])), range(2)))


@pytest.fixture
def workers(servers, weights):
    policy_at(servers[0], workers=servers).update_weights(weights[0], version="old")
    return servers


def policy_at(url, **options):
    return sdk.Policy.vllm(url, api_key=KEY, thinking=False, **options)


def spans(batch):
    return [span for episode in batch for turn in episode.turns for span in turn.spans]


@contextlib.contextmanager
def tapped(url, header):
    """A relay before a worker, which counts its generations by routing key."""
    turns = Counter()

    async def relay(request):
        turns[request.headers.get(header)] += request.method == "POST"
        key = {name: value for name, value in request.headers.items() if name.lower() == "authorization"}
        status, body = await http.request(request.method, url + request.path_qs, await request.read() or None, key)
        return web.Response(status=status, body=body, content_type="application/json")

    async def close(_):
        await asyncio.get_running_loop().shutdown_asyncgens()  # which closes the relay's connections

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    app.on_cleanup.append(close)
    with serving(app) as tap:
        yield tap, turns


@both_routers
def test_episodes_stick_spread_and_are_exact_and_the_router_exits_cleanly(backend, workers, weights):
    header = BACKENDS[backend].affinity_header
    with (
        tapped(workers[0], header) as (first, first_turns),
        tapped(workers[1], header) as (second, second_turns),
        RouterProcess(router_config(backend, [first, second]), KEY) as router,
    ):
        policy = policy_at(router.url)
        sdk.rollout(Chat, policy, **PLAY)
        first_turns.clear(), second_turns.clear()
        batch = sdk.rollout(Chat, policy, tasks=100, concurrency=32, **PLAY)
    shares = [list((+turns).values()) for turns in (first_turns, second_turns)]
    print(backend, [len(share) for share in shares], checked := sdk.verify(batch, weights[0]))
    assert shares[0] + shares[1] == [3] * 100
    assert min(map(len, shares)) >= 25
    assert checked.ok and checked.episodes == 100
    assert (batch[0].run.max_context, {span.weight_version for span in spans(batch)}) == (2048, {"old"})
    assert router.exit_code == 0


def test_after_an_update_the_logprobs_are_the_new_weights_with_no_stale_cache(workers, weights):
    policy = policy_at(workers[0])
    tasks = [{"number": 10**40}]
    sdk.rollout(Chat, policy, tasks=tasks, **PLAY)
    before = sdk.rollout(Chat, policy, tasks=tasks, **PLAY)
    policy.update_weights(weights[1], version="new")
    after = sdk.rollout(Chat, policy, tasks=tasks, **PLAY)
    print(sdk.verify(after, weights[1]), sdk.verify(after, weights[0]), sep="\n")
    assert before[0].turns[0].cached_tokens > 0 and after[0].turns[0].cached_tokens == 0
    assert sdk.verify(before, weights[0]).ok and sdk.verify(after, weights[1]).ok
    assert not sdk.verify(after, weights[0]).ok
    assert {span.weight_version for span in spans(after)} == {"new"}

    # The same check sees the stale cache that a bare reload leaves.
    reload = {"method": "reload_weights", "kwargs": {"weights_path": weights[0]}}
    httpx.post(f"{workers[0]}/collective_rpc", json=reload, timeout=600).raise_for_status()
    assert not sdk.verify(sdk.rollout(Chat, policy, tasks=tasks, **PLAY), weights[0]).ok


@both_routers
def test_an_update_under_a_rollout_reaches_every_worker_and_each_span_names_its_weights(backend, workers, weights):
    def running():
        lines = httpx.get(f"{workers[0]}/metrics", timeout=60).text.splitlines()
        return any(line.startswith("vllm:num_requests_running") and not line.endswith(" 0.0") for line in lines)

    with sdk.run_router(router_config(backend, workers), api_key=KEY) as url, ThreadPoolExecutor() as pool:
        policy = policy_at(url, retries=0)
        playing = pool.submit(sdk.rollout, Chat, policy, tasks=16, **PLAY | {"max_tokens": 100})
        while not (running() or playing.done()):
            time.sleep(0.02)
        policy.update_weights(weights[1], version="new")
        batch = playing.result()
    assert [httpx.get(f"{url}/weight_info", timeout=60).json()["weight_version"] for url in workers] == ["new"] * 2
    assert [episode.stop_reason for episode in batch] == ["done"] * 16
    assert any(len(turn.spans) == 2 for episode in batch for turn in episode.turns)
    models = dict(zip(("old", "new"), map(AutoModelForCausalLM.from_pretrained, weights), strict=True))
    for episode in batch:
        (segment,) = episode.segments
        expected = {version: forward_logprobs(model, segment.token_ids) for version, model in models.items()}
        for span in spans([episode]):
            sampled = slice(span.start, span.end)
            assert segment.logprobs[sampled] == pytest.approx(expected[span.weight_version][sampled], abs=1e-3)


def test_smg_before_gateways_is_the_route_for_an_older_vllm(workers, weights):
    gateways = [Gateway(policy_at(url), GatewaySettings()) for url in workers]
    with (
        served(gateways[0]) as first,
        served(gateways[1]) as second,
        sdk.run_router(router_config("smg", [first, second])) as url,
    ):
        batch = sdk.rollout(Chat, sdk.Policy.dynamo(url, tokenizer=weights[0], thinking=False), tasks=8, **PLAY)
    assert [len(episode.turns) for episode in batch] == [3] * 8 and sdk.verify(batch, weights[0]).ok


@both_routers
def test_two_routers_agree_on_each_session_and_similar_names_spread(backend):
    engines = [ScriptedEngine(hazard_tokenizer(), [[5]]) for _ in range(2)]
    wires = [VllmWire(engine) for engine in engines]
    seen = [[], []]
    for wire, keys in zip(wires, seen, strict=True):

        async def note(request, keys=keys):
            keys.append(request.headers[BACKENDS[backend].affinity_header])
            return web.json_response({})

        wire.app.router.add_post("/v1/chat/completions", note)

    async def send_all(url):
        engine = VllmEngine(url)
        body = b'{"model": "scripted", "messages": [{"role": "user", "content": "."}]}'
        for number in range(1, 1000):
            await engine.send("POST", "/v1/chat/completions", body, session=f"run-{number}")

    with serving(wires[0].app) as first, serving(wires[1].app) as second:
        for order in [first, second], [second, first]:
            with sdk.run_router(router_config(backend, order)) as url:
                background.run(send_all(url))
    counts = [Counter(keys) for keys in seen]
    print(backend, [len(count) for count in counts])
    assert [*counts[0].values(), *counts[1].values()] == [2] * 999
    assert min(map(len, counts)) > 350


@both_routers
def test_the_command_exits_0_when_interrupted_and_its_router_is_gone(backend):
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), wordle_script()))
    with serving(wire.app) as worker:
        command = [*TOKENGYM, "router", worker, "--backend", backend, "--python", router_python()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().strip()
                assert answers(f"{url}/readiness")
            finally:
                process.send_signal(signal.SIGINT)
            assert process.wait() == 0 and "exited" not in process.stderr.read()
    assert not answers(f"{url}/readiness")
