"""`workers=N`: the same episodes as in one process, whatever happens to a worker."""

import contextlib
import gc
import importlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from tests.support.processes import tokengym
from tests.support.records import essence
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments.wordle import Wordle

RUN = {"tasks": 6, "group_size": 2, "seed": 3}


@pytest.fixture
def vllm():
    """It reports no versions, so only the policy's own count can label a turn."""
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script(reasoning="Hm.</think>"))
    wire = VllmWire(engine, tamper=lambda reply: reply["choices"][0].pop("weight_versions") and None)

    async def done(_):
        return web.json_response({})

    for route in "pause", "resume", "reset_prefix_cache", "update_weight_version":
        wire.app.router.add_post(f"/{route}", done)
    with serving(wire.app) as url:
        yield sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()), engine


def watched(folder, kill_at=None, kills=1):
    class Watched(Wordle):
        name = "wordle"

        def prompt(self):
            Path(folder, f"pid {os.getpid()}").touch()
            if self.task.custom_target == kill_at and len(list(folder.glob("killed *"))) < kills:
                Path(folder, f"killed {os.getpid()}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().prompt()

    return Watched


def test_any_number_of_workers_gives_the_same_episodes(vllm, tmp_path):
    policy, engine = vllm
    batch = sdk.rollout(watched(tmp_path), policy, workers=2, **RUN)
    assert_exact(batch, engine.log)
    assert essence(batch) == essence(sdk.rollout("wordle", policy, **RUN))
    assert essence(batch) == essence(sdk.rollout(watched(tmp_path), policy, workers=1, **RUN))
    pids = {int(path.name.split()[1]) for path in tmp_path.iterdir()}
    assert len(pids) == 2 and os.getpid() not in pids


def test_a_killed_workers_episodes_are_played_again_once(tmp_path):
    policy = sdk.Policy.solver()
    undisturbed = sdk.rollout("wordle", policy, **RUN)
    word = undisturbed[6].task["custom_target"]
    sdk.rollout(watched(tmp_path, word), policy, workers=2, out=tmp_path / "out.jsonl", **RUN)
    assert essence(sdk.load(tmp_path / "out.jsonl")) == essence(undisturbed)
    batch = sdk.rollout(watched(tmp_path, word, kills=100), policy, workers=1, concurrency=1, **RUN | {"group_size": 1})
    assert ["died each time" in (episode.error or "") for episode in batch] == [n == 3 for n in range(6)]
    assert len(list(tmp_path.glob("killed *"))) == 3


def test_weight_updates_and_the_bound_on_staleness_hold_across_workers(vllm):
    policy, engine = vllm
    weights = [0]
    engine.delay, engine.script = 0.003, lambda turn, _: f"{weights[0]}</think>{wordle_script()[turn]}"
    tasks = [{"custom_target": "build"}] * 24
    groups = sdk.stream("wordle", policy, tasks, group_size=2, workers=2, max_staleness=1, groups_per_update=4)
    for step in range(6):
        for turn in (turn for group in itertools.islice(groups, 4) for episode in group for turn in episode.turns):
            (span,), sampled_by = turn.spans, int(turn.messages[-1]["reasoning_content"])
            assert step - 1 <= span.weight_step == sampled_by
            assert span.weight_version == (str(sampled_by) if sampled_by else None)
        with policy.paused(version=step + 1):
            count = len(engine.log)
            time.sleep(0.02)
            assert len(engine.log) == count
            weights[0] += 1
        sdk.rollout("wordle", sdk.Policy.solver(), workers=2)  # other policies come and go
    assert groups.dropped["stale"] == 0 and list(groups) == []


SCRIPT = """
import dataclasses, enum, os, typing
from tokengym import sdk
from tokengym.environments import Reply, ToolEnvironment, tool

BONUS = 3
print("running")

class Size(enum.Enum):
    BIG = "big"

class Place(typing.NamedTuple):
    x: int

class Box(typing.TypedDict):
    size: Size
    place: Place

@dataclasses.dataclass
class Order:
    box: Box

class Mine(ToolEnvironment):
    task: Order

    @tool
    def pack(self, size: Size, lid: typing.Literal["on", "off"]): return "Packed."
    def prompt(self): return "Go."
    def solve(self, rng): return Reply("Done.")
    def reward(self, transcript): return BONUS

async def agent(episode):
    await episode.sample(episode.open((await episode.env.start()).messages))
    episode.score(1, metrics={"pid": os.getpid()})

tasks = [{"box": {"size": "big", "place": [1]}}] * 4
for workers in None, 2, 2:
    batch = sdk.rollout(Mine, sdk.Policy.solver(), tasks, agent=agent, workers=workers)
print(*[episode.reward for episode in batch], *{int(episode.metrics["pid"]) for episode in batch})
"""


def test_a_script_needs_no_main_guard_and_its_workers_end_with_it():
    done = subprocess.run([sys.executable, "-"], input=SCRIPT, capture_output=True, text=True, timeout=300)
    assert done.stdout.split()[:5] == ["running", "4.0", "4.0", "4.0", "4.0"], done.stderr
    pids = list(map(int, done.stdout.split()[5:]))
    assert len(pids) == 2
    wait_for_the_end_of(pids)


def wait_for_the_end_of(pids):
    for pid in filter(psutil.pid_exists, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 30
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)


@pytest.mark.parametrize("autoreload", [False, True])
def test_workers_play_the_code_that_the_caller_has_loaded(tmp_path, monkeypatch, autoreload):
    def write(reward):
        file.write_text(
            f"import os\nasync def agent(episode):\n    episode.score({reward}, metrics={{'pid': os.getpid()}})"
        )

    def played(episodes):
        return {(episode.reward, int(episode.metrics["pid"])) for episode in episodes}

    def play():
        ((reward, pid),) = played(sdk.rollout(None, sdk.Policy.solver(), agent=module.agent, workers=1))
        return reward, pid

    file = tmp_path / f"edited_{autoreload}.py"
    write(1)
    monkeypatch.syspath_prepend(tmp_path)
    if autoreload:
        monkeypatch.setitem(sys.modules, "IPython.extensions.autoreload", object())
    module = importlib.import_module(file.stem)
    first = play()
    assert play() == first
    stream = sdk.stream(None, sdk.Policy.solver(), 20, agent=module.agent, workers=1, look_ahead=1, concurrency=1)
    assert played(next(stream)) == {first}
    write(200)
    if not autoreload:
        assert play() == first
        importlib.reload(module)
    assert play()[0] == 200
    assert played(itertools.chain.from_iterable(stream)) == {first}
    del stream
    gc.collect()
    wait_for_the_end_of([first[1]])


def test_the_command_line_sends_an_agent_from_a_file(tmp_path):
    (tmp_path / "my agent.py").write_text("async def agent(episode):\n    return 2\n")
    flags = ["--agent", "my agent.py:agent", "--engine", "solver", "--workers", 1, "--out", "out.jsonl"]
    done = tokengym("rollout", *flags, cwd=tmp_path)
    assert [episode.reward for episode in sdk.load(tmp_path / "out.jsonl")] == [2] * 8, done.stderr


def test_what_cannot_travel_is_refused_with_the_cause():
    lock = threading.Lock()

    async def agent(episode):
        return float(lock.locked())

    with pytest.raises(sdk.UsageError, match=r"pickled.*lock"):
        sdk.rollout(None, sdk.Policy.solver(), agent=agent, workers=1)
