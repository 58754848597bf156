"""Whole episodes in containers: with harnesses, in a queue, and with kills."""

import contextlib
import os
import random
import secrets
import subprocess
import sys
import time

import psutil

from tests.support.containers import ENGINE, leftovers
from tests.support.in_containers import SERVE, Serving, play
from tests.support.processes import ROOT
from tokengym import sdk
from tokengym.testing import ScriptedEngine, assert_exact

# The image has no Python, so the harness is written in bash. It asks the model once, and then does the task.
HARNESS = r"""
body='{"messages": [{"role": "user", "content": "Hello."}]}'
url=$OPENAI_BASE_URL/chat/completions
wget -q -O /tmp/reply --header "authorization: Bearer $OPENAI_API_KEY" --post-data "$body" $url
grep -o '"content":"[0-9]*' /tmp/reply | tr -cd 0-9 > /tmp/page
"""


def test_a_harness_reaches_the_endpoint_from_an_image_with_no_python_and_its_server_lasts(small_image, tmp_path):
    (script := tmp_path / "harness.sh").write_text(HARNESS + SERVE)
    engine, agent = ScriptedEngine(["42"]), sdk.Command(["bash", script])
    batch = sdk.rollout(Serving, engine.policy(), [{}], agent=agent, env_options={"image": small_image}, group_size=2)
    assert [(episode.reward, episode.error) for episode in batch] == [(42, None)] * 2
    assert_exact(batch, engine.log)


def test_waiting_for_a_free_container_counts_against_no_time_limit(small_image):
    started = time.monotonic()
    batch = play(small_image, [{"number": 1, "seconds": 1.5}], at_once=1, group_size=6, env_timeout=6)
    assert [(episode.reward, episode.error) for episode in batch] == [(3, None)] * 6
    assert time.monotonic() - started > 6 * 1.5


def test_an_engine_that_is_down_makes_an_error_with_no_reward(small_image, tmp_path, monkeypatch):
    for name in "CONTAINER_HOST", "DOCKER_HOST":
        monkeypatch.setenv(name, f"unix://{tmp_path}/gone")
    (episode,) = play(small_image, [{"number": 1}])
    assert (episode.stop_reason, episode.reward) == ("error", None) and f"{ENGINE} " in episode.error


def test_kills_change_no_reward_and_leave_nothing(small_image, tmp_path):
    """200 episodes, 16 at once. Containers, the engine's clients, workers and the whole run are killed in turn."""
    (names := tmp_path / "names").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    rng, mark, kills = random.Random(0), secrets.token_hex(), dict.fromkeys(["container", "client", "worker", "run"], 0)

    def start(out, group_size=4):
        argv = [
            sys.executable,
            "-m",
            "tests.support.in_containers",
            small_image,
            names,
            tmp_path / out,
            str(group_size),
        ]
        return psutil.Popen(argv, cwd=ROOT, env=os.environ | {"TEST_RUN": mark, "TMPDIR": str(temporary)})

    def kill_one(run, kind):
        clients = [child for child in run.children(recursive=True) if child.name() == ENGINE]
        client = rng.choice([client for client in clients if client.cmdline()[1:3] == ["exec", "-i"]])
        if kind == "container":
            subprocess.run([ENGINE, "kill", client.cmdline()[4]], check=True, capture_output=True)
        else:
            {"client": client, "worker": client.parent(), "run": run}[kind].kill()
        kills[kind] += 1

    def rewards(out):
        return sorted((episode.task["number"], episode.reward) for episode in sdk.load(tmp_path / out))

    assert start("quiet.jsonl", group_size=1).wait() == 0
    assert rewards("quiet.jsonl") == [(number, 3 * number) for number in range(1, 51)]
    run, errors = start("killed.jsonl"), set()
    for kind in [*["container", "client"] * 3, "worker", "run"] * 2:
        before = kills[kind]
        while kills[kind] == before:
            time.sleep(rng.uniform(0.5, 1.5))
            assert run.poll() is None
            with contextlib.suppress(IndexError, psutil.Error, subprocess.CalledProcessError):
                kill_one(run, kind)
        if kind == "run":
            run.wait()
            errors |= {episode.error for episode in sdk.load(tmp_path / "killed.jsonl") if episode.error}
            run = start("killed.jsonl")
    assert run.wait() == 0
    assert rewards("killed.jsonl") == sorted(4 * rewards("quiet.jsonl")) and errors
    print(kills, len(os.listdir(names)), "containers;", errors)

    def left():
        processes = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_RUN") == mark]
        files = [name for *_, found in os.walk(temporary) for name in found if not name.endswith(".lock")]
        return [*processes, *files, *(leftovers() & set(os.listdir(names)))]

    deadline = time.monotonic() + 60
    while left() and time.monotonic() < deadline:
        time.sleep(1)
    assert not left()
