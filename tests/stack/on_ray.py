"""Tests on a real Ray cluster of two nodes. test_ray.py runs them in a network that has only loopback."""

import asyncio
import importlib
import os
import signal
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.support.processes import ROOT, tokengym
from tests.support.records import essence
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments import make_environment
from tokengym.environments.wordle import Wordle

RUN = {"tasks": 24, "group_size": 4, "seed": 3, "concurrency": 16}


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    return tmp_path_factory.mktemp("modules")


@pytest.fixture(scope="module")
def cluster(modules):
    with pytest.MonkeyPatch.context() as patch:
        # Ray takes loopback as its address only when it believes that it cannot be part of a larger cluster.
        for name in "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED":
            patch.setenv(name, "0")
        patch.setenv("PYTHONPATH", f"{ROOT}:{modules}")
        patch.syspath_prepend(modules)
        node = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def vllm():
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script(reasoning="Hm.</think>"))
    with serving(VllmWire(engine).app) as url:
        yield sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()), engine


def watched(folder, kill_at=None):
    """Wordle, which notes where each episode starts, and once kills the worker that starts the given word."""

    class Watched(Wordle):
        name = "wordle"

        def prompt(self):
            import ray

            Path(folder, f"{ray.get_runtime_context().get_node_id()} {os.getpid()}").touch()
            if self.task.custom_target == kill_at and not Path(folder, "killed").exists():
                Path(folder, "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().prompt()

    return Watched


def test_workers_play_a_reloaded_module(cluster, modules):
    def reward():
        return sdk.rollout(None, sdk.Policy.solver(), agent=module.agent, ray="auto")[0].reward

    (modules / "edited.py").write_text("async def agent(episode): return 1")
    module = importlib.import_module("edited")
    assert reward() == 1
    (modules / "edited.py").write_text("async def agent(episode): return 200")
    importlib.reload(module)
    assert reward() == 200


def test_both_nodes_play_and_the_results_are_those_of_one_process(cluster, vllm, tmp_path):
    policy, engine = vllm
    batch = sdk.rollout(watched(tmp_path), policy, ray="auto", **RUN)
    assert_exact(batch, engine.log)
    assert essence(batch) == essence(sdk.rollout("wordle", policy, **RUN))
    places = {path.name for path in tmp_path.iterdir()}
    assert len({place.split()[0] for place in places}) == 2
    groups = list(sdk.stream(watched(tmp_path), policy, ray="auto", **RUN))
    assert [len(group) for group in groups] == [4] * 24
    assert {path.name for path in tmp_path.iterdir()} == places, "the workers are kept between calls"


def test_a_killed_workers_groups_are_played_again_once_each(cluster, vllm, tmp_path):
    policy, _ = vllm
    undisturbed, out = sdk.rollout("wordle", policy, **RUN), tmp_path / "run.jsonl"
    env = watched(tmp_path, kill_at=undisturbed[48].task["custom_target"])
    sdk.rollout(env, policy, ray="auto", out=out, **RUN)
    assert (tmp_path / "killed").exists()
    assert essence(sdk.load(out)) == essence(undisturbed)


def test_the_command_line_joins_by_address(cluster, tmp_path):
    out = tmp_path / "run.jsonl"
    flags = ["--engine", "solver", "--tasks", 6, "--seed", 1, "--ray", cluster.address, "--out", out]
    done = tokengym("rollout", "wordle", *flags, timeout=300)
    assert done.returncode == 0, done.stderr
    assert essence(sdk.load(out)) == essence(sdk.rollout("wordle", sdk.Policy.solver(), tasks=6, seed=1))


def test_a_lost_node_costs_no_episode(cluster, vllm):
    policy, engine = vllm
    undisturbed = sdk.rollout("wordle", policy, **RUN)
    engine.delay = 0.05
    groups = sdk.stream("wordle", policy, ray="auto", **RUN)
    first = next(groups)
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    assert essence([*first, *(episode for group in groups for episode in group)]) == essence(undisturbed)


def test_an_agent_with_seats_and_a_group_score_plays_as_in_one_process(cluster, vllm):
    async def agent(episode):
        for seat in episode, episode.seat("rival"):
            context = seat.open([{"role": "user", "content": "Move."}])
            await asyncio.gather(seat.sample(context), seat.sample(context))
            seat.score(episode.seed % 7)

    policy, engine = vllm
    run = RUN | {"agent": agent, "score_group": lambda episodes: [2 * e.reward for e in episodes]}
    batch = sdk.rollout(None, policy, ray="auto", **run)
    assert_exact(batch, engine.log)
    assert len(batch) == 192 and essence(batch) == essence(sdk.rollout(None, policy, **run))


def test_workers_set_up_their_own_and_play_a_mix_of_classes(cluster, vllm):
    class Shared(Wordle):
        @classmethod
        def set_up_run(cls, options):
            yield os.getpid()

        def metrics(self):
            return {"set_up_here": self.shared == os.getpid()}

    brief = make_environment(tasks=["Hello."], reward=lambda prompt: len(prompt), name="brief")
    mix = sdk.Tasks.mix({sdk.Tasks(): 1, sdk.Tasks(env=brief): 1}).limit(4)
    batch = sdk.rollout(Shared, vllm[0], mix, ray="auto", seed=0)
    assert [episode.metrics for episode in batch] == [{"set_up_here": 1}, {"score": 6}] * 2
