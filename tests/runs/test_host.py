"""The host that rollouts and the gateway share."""

import contextlib
import os
from functools import partial

import pytest

from tokengym import sdk
from tokengym.sdk.runs.host import WorkerHost, WorkerLost
from tokengym.sdk.runs.processes import LocalWorker


async def test_a_restarted_worker_is_set_up_again_even_after_a_failed_try(tmp_path):
    class Service:
        async def pid(self):
            return os.getpid()

        async def die(self):
            os._exit(3)

    @contextlib.asynccontextmanager
    async def open_service(folder, players):
        if (folder / "down").exists():
            raise sdk.EngineUnavailable("The engine is down.")
        yield Service()
        (folder / "closed").touch()

    await (worker := LocalWorker()).recover()
    host = WorkerHost([worker], {}, partial(open_service, tmp_path))
    async with host.running():
        first = await host.call(worker, "pid")
        with pytest.raises(WorkerLost, match="status 3"):
            await host.call(worker, "die")
        await worker.recover()
        (tmp_path / "down").touch()
        with pytest.raises(sdk.EngineUnavailable):
            await host.call(worker, "pid")
        (tmp_path / "down").unlink()
        assert await host.call(worker, "pid") not in (first, os.getpid())
    assert (tmp_path / "closed").exists()
    worker.process.stop()
