"""An update gives up after its `timeout`, and every token keeps the label of the weights that sampled it."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.test_weight_updates import CHUMP, fleet, versions
from tests.support.scripted_fleet import adapter_folder, weights_folder
from tokengym import sdk


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert file.exists()


def blocking_agent(folder):
    """An agent that takes a turn, blocks its process between the files `block` and `go`, and takes another."""

    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "First"}]))
        (folder / "waiting").touch()
        while not (folder / "block").exists():
            await asyncio.sleep(0.01)
        (folder / "blocked").touch()
        wait_for(folder / "go")
        await episode.sample(episode.open([{"role": "user", "content": "Second"}]))
        return 1.0

    return agent


@contextlib.contextmanager
def playing_in_a_worker(policy, folder):
    """Gives a function that blocks the worker process, and the future of its batch. The worker is freed at the end."""

    def block():
        (folder / "block").touch()
        wait_for(folder / "blocked")

    with ThreadPoolExecutor() as pool:
        playing = pool.submit(sdk.rollout, None, policy, ["task"], agent=blocking_agent(folder), workers=1)
        try:
            wait_for(folder / "waiting")
            yield block, playing
        finally:
            (folder / "go").touch()


def labels(episode):
    return [(span.weight_version, span.weight_step) for turn in episode.turns for span in turn.spans]


def test_a_worker_process_that_is_stuck_before_the_pause_keeps_the_old_weights(tmp_path):
    with fleet("vllm") as (policy, (worker,), _):
        with playing_in_a_worker(policy, tmp_path) as (block, playing):
            block()
            with pytest.raises(sdk.EngineError, match=r"not ready after 0\.3 s.*No weights were changed"):
                policy.update_weights(weights_folder(tmp_path / "new"), timeout=0.3)
        assert worker.calls == []
        assert labels(playing.result()[0]) == [("default", 0)] * 2


def test_the_fleet_is_not_resumed_while_a_worker_process_has_not_heard_of_the_new_weights(tmp_path):
    with fleet("vllm") as (policy, (worker,), _):
        with playing_in_a_worker(policy, tmp_path) as (block, playing):
            with pytest.raises(sdk.EngineError, match=r"not ready after 2 s.*stay paused"):  # noqa: SIM117
                with policy.paused(version="new", timeout=2):
                    block()
            assert worker.paused
        (episode,) = playing.result()
        assert labels(episode) == [("default", 0)] and "last weight update failed" in episode.error
        with policy.paused():
            pass
        assert versions(sdk.rollout("wordle", policy, tasks=CHUMP)[0]) == [["new"]] * 6


def test_the_adapter_that_a_stuck_worker_process_may_use_is_unloaded_by_the_next_call(tmp_path):
    adapter = adapter_folder(tmp_path / "adapter")
    with fleet("vllm") as (policy, (worker,), _):
        policy.load_adapter(adapter, version="a")
        (first,) = worker.adapters
        with playing_in_a_worker(policy, tmp_path) as (block, playing):
            block()
            with pytest.raises(sdk.EngineError, match=r"not ready after 2 s.*new adapter is in use"):
                policy.load_adapter(adapter, version="b", timeout=2)
            assert len(worker.adapters) == 2
        second_turn = ("a", 1) if worker.asked_for[-1] == first else ("b", 2)
        assert labels(playing.result()[0]) == [("a", 1), second_turn]
        policy.load_adapter(adapter, version="c")
        assert len(worker.adapters) == 1


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_turn_in_flight_is_waited_for_no_longer_than_the_timeout(change, tmp_path):
    with fleet("dynamo", hold=True) as (policy, (worker,), engine), ThreadPoolExecutor() as pool:
        if change == "weights":
            send, folder, later = policy.update_weights, weights_folder(tmp_path / "weights"), "old"
        else:
            send, folder, later = policy.load_adapter, adapter_folder(tmp_path / "adapter"), "new"
        send(folder, version="old")
        playing = pool.submit(sdk.rollout, "wordle", policy, tasks=CHUMP)
        assert engine.holding.wait(60)
        try:
            with pytest.raises(sdk.EngineError, match="still in flight after 1 s"):
                send(folder, version="new", timeout=1)
        finally:
            engine.go.set()
        assert versions(playing.result(60)[0]) == [["old"]] * 3 + [[later]] * 3
        assert not worker.paused
