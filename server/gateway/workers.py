"""Runs shards in worker processes. A worker that dies is started again, and its sessions are lost as in any restart."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from tokengym.sdk.chat_api.errors import ApiError, as_api_error, log
from tokengym.sdk.episodes.state import Player, Players
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.runs.host import WorkerHost, WorkerLost
from tokengym.sdk.runs.processes import LocalWorker
from tokengym.server.common.running import show_logs
from tokengym.server.gateway.settings import GatewaySettings
from tokengym.server.gateway.shard import Shard, open_shard
from tokengym.serving.open_files import raise_open_file_limit


@contextlib.asynccontextmanager
async def open_shards(
    completer: TokenCompleter, run: RunSettings, settings: GatewaySettings
) -> AsyncIterator[list[Shard]]:
    """Start `settings.workers` processes, each with its share of the memory, and give a stand-in for each."""
    share = replace(settings, max_memory=max(settings.max_memory // settings.workers, 1))
    open_service = partial(_in_worker, share, logging.getLevelName(log.getEffectiveLevel()))
    workers = [LocalWorker() for _ in range(settings.workers)]
    host = WorkerHost(workers, {None: Player(completer, run)}, open_service)
    async with contextlib.AsyncExitStack() as stack:
        for worker in workers:
            worker.process.start()
            stack.push_async_callback(asyncio.to_thread, worker.process.stop)
        await stack.enter_async_context(host.running())
        yield cast(list[Shard], [_StandIn(host, worker) for worker in workers])


class _StandIn:
    """Forwards any method call to one worker. If the caller is cancelled, so is the call."""

    def __init__(self, host: WorkerHost, worker: LocalWorker) -> None:
        self._host, self._worker, self._numbers = host, worker, itertools.count()

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        if not self._worker.process.is_running:
            log.error("A worker has died, and its sessions with it. Another takes its place.")
            await self._worker.recover()
        number = next(self._numbers)
        try:
            result = await self._host.call(self._worker, "run", number, method, arguments)
        except asyncio.CancelledError:
            self._host.send(self._worker, "cancel", number)
            raise
        except WorkerLost as lost:
            raise ApiError(503, "worker_lost", str(lost)) from None
        if isinstance(result, ApiError):
            raise result
        return result


@contextlib.asynccontextmanager
async def _in_worker(settings: GatewaySettings, log_level: str, players: Players) -> AsyncIterator["_Receiver"]:
    """Set a worker's process up to hold sessions."""
    show_logs(log_level)
    raise_open_file_limit()
    completer, run = players[None]
    assert isinstance(completer, TokenCompleter)
    async with open_shard(completer, run, settings) as target:
        yield _Receiver(target)


class _Receiver:
    """Runs a stand-in's calls in the worker. A failure goes back as the ApiError that the client should get."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._running: dict[int, asyncio.Future[Any]] = {}

    async def run(self, number: int, method: str, arguments: tuple[Any, ...]) -> Any:
        self._running[number] = work = asyncio.ensure_future(getattr(self._target, method)(*arguments))
        try:
            return await work
        except Exception as failure:
            return as_api_error(failure)
        finally:
            del self._running[number]

    async def cancel(self, number: int) -> None:
        if number in self._running:
            self._running[number].cancel()
