import asyncio
import contextlib
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import free_port
from tests.support.scripted_engine import ScriptedEngine, assert_exact, serving, wordle_script
from tests.support.scripted_fleet import DynamoBackend, DynamoWire, PausableVllm, router_app, weights_folder
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

CHUMP = [{"custom_target": "chump"}]
STEPS = ["pause", "load", "flush", "version", "resume"]


class HeldEngine(ScriptedEngine):
    """Keeps each episode's third turn in flight until `go` is set."""

    def __init__(self, hold=False):
        super().__init__(hazard_tokenizer(), wordle_script())
        self.holding, self.go = threading.Event(), threading.Event()
        if not hold:
            self.go.set()

    async def generate(self, request):
        while self._turns.get(request.session) == 2 and not self.go.is_set():
            self.holding.set()
            await asyncio.sleep(0.005)
        return await super().generate(request)


@contextlib.contextmanager
def fleet(kind, count=1, *, hold=False, **options):
    """A policy, its workers' controls and their engine."""
    engine = HeldEngine(hold)
    options |= {"tokenizer": hazard_tokenizer(), "thinking": False, "retries": 0}
    with contextlib.ExitStack() as stack:
        if kind == "dynamo":
            workers = [DynamoBackend(engine) for _ in range(count)]
            wire = DynamoWire(*workers)
            url = stack.enter_context(wire.serving())
            policy = sdk.Policy.dynamo(url, discovery_url=wire.discovery_url, **options)
        else:
            workers = [PausableVllm(engine, old=kind == "old vllm") for _ in range(count)]
            urls = [stack.enter_context(serving(worker.app)) for worker in workers]
            policy = sdk.Policy.vllm(urls[0], workers=urls if count > 1 else None, **options)
        yield policy, [worker.controls for worker in workers], engine


@pytest.fixture
def folder(tmp_path):
    return weights_folder(tmp_path / "step-9")


@pytest.fixture
def start():
    """Plays Wordle on another thread."""
    with ThreadPoolExecutor() as pool:
        yield lambda policy, **options: pool.submit(sdk.rollout, "wordle", policy, tasks=CHUMP, **options)


def versions(episode):
    return [[span.weight_version for span in turn.spans] for turn in episode.turns]


def in_another_process(policy):
    return pickle.loads(pickle.dumps(policy))


@pytest.mark.parametrize("kind", ["vllm", "dynamo"])
def test_every_worker_takes_every_step_and_later_turns_have_the_version(kind, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with fleet(kind, 2) as (policy, workers, _):
        policy.update_weights("step-9", version=7)
        assert [(w.calls, w.folder, w.version, w.paused) for w in workers] == [(STEPS, str(folder), "7", False)] * 2
        assert versions(sdk.rollout("wordle", policy, tasks=CHUMP)[0]) == [["7"]] * 6
        policy.update_weights(folder)
        assert versions(sdk.rollout("wordle", in_another_process(policy), tasks=CHUMP)[0]) == [["step-9"]] * 6


def test_a_turn_that_crosses_an_update_has_a_span_for_each_version(folder, start):
    with fleet("vllm", hold=True) as (policy, _, engine):
        playing = start(policy)
        assert engine.holding.wait(60)
        policy.update_weights(folder, version="new")
        engine.go.set()
        (episode,) = playing.result(60)
    assert versions(episode) == [["default"]] * 2 + [["default", "new"]] + [["new"]] * 3
    first, second = episode.turns[2].spans
    assert episode.segments[0].token_ids[first.start : second.end] == engine.log[2].generation.token_ids


@pytest.mark.parametrize("kind", ["dynamo", "old vllm"])
def test_where_replies_carry_no_version_the_update_waits_for_turns_in_flight(kind, folder, start):
    with fleet(kind, hold=True) as (policy, (worker,), engine):
        policy.update_weights(folder, version="old")
        playing = start(policy)
        assert engine.holding.wait(60)
        worker.calls.clear()
        seen = []
        threading.Timer(0.2, lambda: (seen.append(list(worker.calls)), engine.go.set())).start()
        policy.update_weights(folder, version="new")
        batch = playing.result(60)
    assert seen == [[]]
    assert versions(batch[0]) == [["old"]] * 3 + [["new"]] * 3
    assert_exact(batch, engine.log)


def test_another_process_marks_the_dynamo_turn_that_an_update_crossed(folder, start):
    with fleet("dynamo", hold=True) as (policy, _, engine):
        policy.update_weights(folder, version="old")
        playing = start(in_another_process(policy))
        assert engine.holding.wait(60)
        policy.update_weights(folder, version="new")
        engine.go.set()
        assert versions(playing.result(60)[0]) == [["old"]] * 2 + [["old..new"]] + [["new"]] * 3


def test_another_process_claims_no_version_that_it_cannot_check(folder):
    with fleet("old vllm") as (policy, _, _):
        policy.update_weights(folder, version="old")
        assert versions(sdk.rollout("wordle", in_another_process(policy), tasks=CHUMP)[0]) == [[None]] * 6


@pytest.mark.parametrize("copy", [lambda policy: policy, in_another_process])
def test_a_pause_longer_than_the_timeout_spends_no_retry(copy, start):
    with fleet("vllm", hold=True, timeout=2) as (policy, _, engine):
        playing = start(copy(policy))
        assert engine.holding.wait(60)
        with policy.paused(version="new"):
            time.sleep(3)
            assert not playing.done()
            engine.go.set()
        (episode,) = playing.result(60)
    assert (episode.stop_reason, versions(episode)[-1]) == ("done", ["new"])


def test_many_updates_under_a_busy_rollout_lose_nothing(folder, start):
    with fleet("dynamo", 2) as (policy, _, engine):
        policy.update_weights(folder, version=0)
        playing, step = start(policy, group_size=24, concurrency=4), 0
        while not playing.done():
            policy.update_weights(folder, version=(step := step + 1))
    assert_exact(playing.result(), engine.log)
    steps = [[int(version) for (version,) in versions(episode)] for episode in playing.result()]
    assert all(len(turns) == 6 and turns == sorted(turns) for turns in steps)
    assert any(turns[0] != turns[-1] for turns in steps)


async def test_an_update_on_the_rollouts_own_loop_does_not_deadlock(folder):
    with fleet("dynamo", hold=True) as (policy, _, engine):
        await policy.aupdate_weights(folder, version="a")
        playing = asyncio.ensure_future(sdk.arollout("wordle", policy, tasks=CHUMP))
        assert await asyncio.to_thread(engine.holding.wait, 60)
        policy.update_weights(folder, version="b")
        engine.go.set()
        assert versions((await playing)[0])[1:4] == [["a"], ["a..b"], ["b"]]


async def test_a_pause_holds_back_anyones_engine_and_survives_a_cancelled_waiter():
    engine = HeldEngine()
    policy = sdk.Policy(engine, tokenizer=hazard_tokenizer(), thinking=False)
    await sdk.arollout("wordle", policy, tasks=CHUMP)
    async with policy.apaused(version=1):
        dropped, kept = (asyncio.ensure_future(sdk.arollout("wordle", policy, tasks=CHUMP)) for _ in range(2))
        await asyncio.sleep(0.2)
        dropped.cancel()
        await asyncio.wait([dropped])
        assert len(engine.log) == 6
    assert versions((await kept)[0]) == [["1"]] * 6


@pytest.mark.parametrize(
    ("kind", "step", "fault"),
    [
        ("dynamo", "load", {"status": "error", "message": "out of memory"}),
        ("dynamo", "flush", {"status": "error", "message": "out of memory"}),
        ("vllm", "load", 500),
        ("vllm", "load", {"results": [None, {"error": "out of memory"}]}),
        ("vllm", "flush", {"success": False}),
        ("vllm", "version", 400),
    ],
)
def test_a_failure_part_way_leaves_all_paused_says_so_and_can_be_repaired(kind, step, fault, folder):
    with fleet(kind, 2) as (policy, workers, _):
        workers[1].faults[step] = fault
        with pytest.raises(sdk.EngineError, match=r"(?s)1 of 2 workers failed.*127\.0\.0\.1.*stay paused"):
            policy.update_weights(folder, version="new")
        assert [worker.paused for worker in workers] == [True, True]
        with pytest.raises(sdk.EngineError, match="last weight update failed"):
            sdk.rollout("wordle", policy)
        workers[1].faults.clear()
        policy.update_weights(folder, version="newer")
        assert versions(sdk.rollout("wordle", policy, tasks=CHUMP)[0]) == [["newer"]] * 6


def test_a_failed_pause_resumes_the_others(folder):
    with fleet("vllm", 2) as (policy, workers, _):
        workers[1].faults["pause"] = 404
        with pytest.raises(sdk.EngineError, match=r"(?s)VLLM_SERVER_DEV_MODE=1.*no worker is left paused"):
            policy.update_weights(folder)
        assert (workers[0].calls, workers[0].paused) == (["pause", "resume"], False)
        assert sdk.rollout("wordle", policy)[0].stop_reason == "done"


def test_a_failed_pause_does_not_resume_what_an_earlier_failure_left_paused(folder):
    with fleet("vllm", 2) as (policy, workers, _):
        for step in "load", "pause":
            workers[1].faults[step] = 400
            with pytest.raises(sdk.EngineError, match="stay paused"):
                policy.update_weights(folder)
        assert [worker.paused for worker in workers] == [True, True]


def test_a_worker_that_does_not_resume_is_named(folder):
    with fleet("dynamo", 2) as (policy, workers, _):
        workers[0].faults["resume"] = {"status": "error", "message": "stuck"}
        with pytest.raises(sdk.EngineError, match=r"(?s)failed to resume.*stuck.*still paused"):
            policy.update_weights(folder)


def test_a_busy_cache_is_asked_again(folder):
    async def busy_once():
        return {"success": False} if worker.calls.count("flush") == 1 else None

    with fleet("vllm") as (policy, (worker,), _):
        worker.faults["flush"] = busy_once
        policy.update_weights(folder)
    assert worker.calls == ["pause", "load", "flush", "flush", "version", "resume"]


def test_a_load_that_hangs_times_out(folder):
    with fleet("vllm") as (policy, (worker,), _):
        worker.faults["load"] = lambda: asyncio.sleep(600)
        with pytest.raises(sdk.EngineError, match=r"(?s)did not finish in 2 s.*stay paused"):
            policy.update_weights(folder, timeout=2)


async def test_an_interrupted_update_says_what_it_left(folder, caplog):
    with fleet("vllm") as (policy, (worker,), _):
        worker.faults["load"] = lambda: asyncio.sleep(600)
        updating = asyncio.ensure_future(policy.aupdate_weights(folder))
        while "load" not in worker.calls:
            await asyncio.sleep(0.005)
        updating.cancel()
        await asyncio.wait([updating])
    assert worker.paused and "stay paused" in caplog.text


def test_a_transfer_that_raises_stays_paused_and_fails_the_turns_that_it_held(start):
    with fleet("vllm", hold=True) as (policy, (worker,), engine):
        playing = start(policy)
        assert engine.holding.wait(60)
        with pytest.raises(RuntimeError, match="stay paused"), policy.paused(version="new"):
            raise RuntimeError("NCCL")
        (episode,) = playing.result(60)
        assert (episode.reward, worker.paused, worker.version) == (None, True, "default")
        assert "half updated" in episode.error
        with policy.paused():
            engine.go.set()
        assert sdk.rollout("wordle", policy)[0].stop_reason == "done"


def test_an_update_inside_an_update_is_refused(folder):
    with fleet("vllm") as (policy, (worker,), _), policy.paused(version=1):
        with pytest.raises(sdk.UsageError, match="already"):
            policy.update_weights(folder)
        assert worker.paused
    assert (worker.version, worker.paused) == ("1", False)


def test_a_routers_workers_are_found_and_each_is_updated_once(folder):
    workers = [PausableVllm(HeldEngine()) for _ in range(2)]
    with (
        serving(workers[0].app) as first,
        serving(workers[1].app) as second,
        serving(router_app([f"{first}@0", f"{first}@1", second], api_key="sk-router")) as url,
    ):
        with pytest.raises(sdk.UsageError, match="does not list its workers"):
            sdk.Policy.vllm(url).update_weights(folder)
        sdk.Policy.vllm(url, api_key="sk-router").update_weights(folder)
    assert [worker.controls.calls for worker in workers] == [STEPS] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda listed: listed.clear(), "--enable-rl"),
        (lambda listed: listed[1].pop("system_url"), "DYN_SYSTEM_PORT"),
        (lambda listed: listed[1].update(system_url=f"http://127.0.0.1:{free_port()}"), "No weights were changed"),
    ],
)
def test_a_dynamo_worker_that_cannot_be_controlled_stops_the_update(change, cause, folder):
    wire = DynamoWire(DynamoBackend(HeldEngine()), DynamoBackend(HeldEngine()))
    with wire.serving() as url:
        change(wire.listed)
        with pytest.raises(sdk.EngineError, match=cause):
            sdk.Policy.dynamo(url, discovery_url=wire.discovery_url).update_weights(folder)
    assert not any(backend.controls.paused or backend.controls.folder for backend in wire.backends)


def test_dynamo_needs_its_discovery_port_and_leaves_other_models_alone(folder):
    wire = DynamoWire(DynamoBackend(HeldEngine()), DynamoBackend(HeldEngine()))
    with wire.serving() as url:
        for wrong in None, url:
            with pytest.raises(sdk.UsageError, match="DYN_RL_PORT"):
                sdk.Policy.dynamo(url, discovery_url=wrong).update_weights(folder)
        wire.listed[1]["model"] = "judge"
        sdk.Policy.dynamo(url, discovery_url=wire.discovery_url).update_weights(folder)
    assert [backend.controls.calls for backend in wire.backends] == [STEPS, []]


def test_behind_a_router_every_dynamo_frontend_needs_its_discovery(folder):
    wires = [DynamoWire(DynamoBackend(HeldEngine())) for _ in range(2)]
    with wires[0].serving() as first, wires[1].serving() as second, serving(router_app([first, second])) as url:
        with pytest.raises(sdk.UsageError, match="one address for each"):
            sdk.Policy.dynamo(url, discovery_url=wires[0].discovery_url).update_weights(folder)
        sdk.Policy.dynamo(url, discovery_url=[wire.discovery_url for wire in wires]).update_weights(folder)
    assert [wire.backends[0].controls.calls for wire in wires] == [STEPS] * 2


def test_dynamo_workers_that_disagree_give_no_version_and_a_warning(folder, caplog):
    with fleet("dynamo", 2) as (policy, workers, _):
        policy.update_weights(folder, version="new")
        workers[1].version = None  # it restarted
        assert versions(sdk.rollout("wordle", policy, tasks=CHUMP)[0]) == [[None]] * 6
    assert "different versions" in caplog.text


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])


def index(folder, **weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: f.rename(f.with_name("elsewhere")), "does not exist"),
        (lambda f: (f / "model.safetensors").unlink(), "holds no weights"),
        (lambda f: (f / "config.json").unlink(), "config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "merge_and_unload"),
        (cut_short, "still being written"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "cannot be read"),
        (lambda f: (f / "model.safetensors").rename(f / "model-00001-of-00002.safetensors"), "no index"),
        (lambda f: index(f, a="model.safetensors", b="second.safetensors"), "second.safetensors"),
        (lambda f: index(f, lm_head="model.safetensors"), "lacks lm_head"),
        (lambda f: weights_folder(f, name="_orig_mod.model.norm.weight"), "Unwrap"),
        (lambda f: weights_folder(f, width=8), "another model"),
    ],
)
def test_a_bad_folder_is_refused_before_anything_is_paused(spoil, cause, folder, tmp_path):
    worker = PausableVllm(HeldEngine(), root=str(weights_folder(tmp_path / "served")))
    spoil(folder)
    with serving(worker.app) as url, pytest.raises(sdk.UsageError, match=cause):
        sdk.Policy.vllm(url).update_weights(folder)
    assert worker.controls.calls == []


def test_a_folder_that_only_the_workers_see_is_sent_as_it_is():
    with fleet("vllm") as (policy, (worker,), _):
        policy.update_weights("/weights/step-3", check=False)
    assert (worker.folder, worker.version) == ("/weights/step-3", "step-3")


def test_a_wrong_call_is_refused(folder):
    with pytest.raises(sdk.UsageError, match="no weights"):
        sdk.Policy.solver().update_weights(folder)
    with pytest.raises(sdk.UsageError, match="paused"):
        sdk.Policy(HeldEngine()).update_weights(folder)
    with fleet("vllm") as (policy, (worker,), _):
        for path, options in (object(), {}), ("", {}), (folder, {"version": ""}), (folder, {"timeout": 0}):
            with pytest.raises(sdk.UsageError, match="must"):
                policy.update_weights(path, **options)
    assert worker.calls == []
