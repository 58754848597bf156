"""Long work waits for a later pass of the event loop. The clock here moves only when a test moves it."""

import asyncio
import collections

import pytest

from tests.support.scripted_engine import ScriptedEngine
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk import pacing


class Clock:
    """Also counts the passes of the running loop, and the seconds of work in each."""

    def __init__(self):
        self.now, self.passes, self.work = 0.0, 0, collections.Counter()

    def count_passes(self):
        self.passes += 1
        asyncio.get_running_loop().call_soon(self.count_passes)

    def spend(self, seconds):
        self.now += seconds
        self.work[self.passes] += seconds

    async def piece(self, seconds):
        await pacing.before_long_work()
        self.spend(seconds)


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(pacing, "monotonic", lambda: made.now)
    return made


async def test_no_pass_holds_many_long_pieces(clock):
    clock.count_passes()
    await asyncio.gather(*(clock.piece(0.004) for _ in range(100)))
    assert clock.now == pytest.approx(0.4) and max(clock.work.values()) < 0.009


async def test_a_pass_with_no_work_follows_each_long_piece(clock):
    clock.count_passes()
    await asyncio.gather(*(clock.piece(1) for _ in range(10)))
    assert len(clock.work) == 10 and not any(number + 1 in clock.work for number in clock.work)


async def test_pieces_that_fit_in_a_pass_do_not_wait(clock):
    clock.count_passes()
    await asyncio.gather(*(clock.piece(0.0001) for _ in range(40)))
    assert len(clock.work) == 1


async def test_a_piece_that_is_cancelled_holds_up_no_other(clock):
    tasks = [asyncio.create_task(clock.piece(1)) for _ in range(5)]
    await asyncio.sleep(0)
    tasks[1].cancel()
    tasks[3].cancel()
    await asyncio.wait(tasks, timeout=60)
    assert clock.now == 3


def test_a_thread_may_run_one_loop_after_another(clock):
    async def pieces():
        await asyncio.gather(*(clock.piece(1) for _ in range(4)))

    asyncio.run(pieces())
    asyncio.run(pieces())
    assert clock.now == 8


async def test_a_group_does_not_encode_all_its_long_results_in_one_pass(clock):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            clock.spend(1)  # it follows the encoding with no pause
            return await super().generate(request)

    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "word " * pacing.LONG}]))
        return 0.0

    policy = sdk.Policy(Slow(tokenizer := hazard_tokenizer(), ["Yes."]), tokenizer=tokenizer)
    clock.count_passes()
    await sdk.arollout(None, policy, [{}], agent=agent, group_size=8)
    assert clock.now == 8 and max(clock.work.values()) == 1
