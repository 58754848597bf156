"""A worker that dies or is stuck costs only the episode that did it, and never outlives its caller."""

import os
import re
import subprocess
import sys

import pytest

from tests.runs.test_workers import wait_for_the_end_of
from tokengym import sdk
from tokengym.testing import ScriptedEngine

HELLO = [{"role": "user", "content": "Hello."}]
STUCK = """
import os, re
from tokengym import sdk

async def agent(episode):
    print(os.getpid(), flush=True)
    re.match("(a+)+$", "a" * 60 + "b")

sdk.rollout(None, sdk.Policy.solver(), agent=agent, workers=1)
"""


def play(fault, count, **options):
    async def agent(episode):
        await episode.sample(episode.open(HELLO))
        if episode.task["number"] == 2:
            fault()
        await episode.sample(episode.open(HELLO))
        return 1.0

    tasks = [{"number": number} for number in range(count)]
    return sdk.rollout(None, ScriptedEngine("Hi.", delay=0.1).policy(), tasks, agent=agent, workers=1, **options)


def test_a_task_that_kills_its_worker_fails_alone():
    batch = play(lambda: os.kill(os.getpid(), 9), 6)
    assert [episode.reward for episode in batch] == [1, 1, None, 1, 1, 1]
    assert "the last time alone" in batch[2].error


def test_a_worker_that_is_stuck_in_c_past_the_timeout_ends_itself():
    async def agent(episode):
        import asyncio

        from tokengym.sdk.runs import pool

        pool._GRACE_SECONDS = 1.0
        await asyncio.sleep(1.2)  # until the timer is set again
        re.match("(a+)+$", "a" * 60 + "b")

    (episode,) = sdk.rollout(None, sdk.Policy.solver(), agent=agent, workers=1, env_timeout=1)
    assert "worker died" in episode.error


def test_a_run_in_which_every_episode_kills_its_worker_stops(monkeypatch):
    async def agent(episode):
        os._exit(3)

    monkeypatch.setattr("tokengym.sdk.runs.pool._DEATHS_BEFORE_GIVING_UP", 0)
    with pytest.raises(sdk.TokengymError, match=r"every episode so far has killed its worker.*status 3"):
        sdk.rollout(None, sdk.Policy.solver(), 100, agent=agent, workers=1, concurrency=1)


def test_a_worker_that_is_stuck_in_c_ends_with_its_killed_caller():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as caller:
        worker = int(caller.stdout.readline())
        caller.kill()
    try:
        wait_for_the_end_of([worker])
    except AssertionError:
        os.kill(worker, 9)
        raise
