import asyncio

import pytest

from tokengym.environments.core.deadline import Deadline, Late


async def within(seconds, work):
    with Deadline(seconds):
        return await work


async def test_each_of_several_limits_counts_from_its_own_start():
    loop = asyncio.get_running_loop()

    async def stopped_after(delay):
        await asyncio.sleep(delay)
        began = loop.time()
        with pytest.raises(Late):
            await within(0.05, asyncio.Future())
        assert not asyncio.current_task().cancelling()
        return loop.time() - began

    assert min(await asyncio.gather(*map(stopped_after, [0, 0, 0.02, 0.04, 0.2]))) >= 0.045


async def test_a_block_that_ended_is_not_cancelled_later():
    assert await within(0.01, asyncio.sleep(0, "done")) == "done"
    assert await within(None, asyncio.sleep(0.05, "too")) == "too"


async def test_a_cancellation_from_outside_stays_one_even_at_the_deadline():
    async def both():
        with Deadline(60) as deadline:
            deadline.expire()
            asyncio.current_task().cancel()
            await asyncio.Future()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(both())


async def test_the_outer_of_two_limits_passes_through_the_inner():
    with pytest.raises(Late), Deadline(0.01) as outer, Deadline(60) as inner:
        await asyncio.Future()
    assert outer.expired and not inner.expired
