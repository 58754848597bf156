"""Shards in worker processes. A worker that dies is started again, and its sessions are lost as in any restart."""

import asyncio
import contextlib
import itertools
import logging
import pickle
from collections.abc import AsyncIterator
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from tokengym.errors import UsageError
from tokengym.sdk.chat_api.errors import ApiError, as_api_error, log
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policies.weights import copies
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.runs.pool import WorkerLost
from tokengym.sdk.runs.processes import Process
from tokengym.sdk.runs.shipping import dumps
from tokengym.server.common.running import show_logs
from tokengym.server.gateway.settings import GatewaySettings
from tokengym.server.gateway.shard import Shard, open_shard
from tokengym.serving.open_files import raise_open_file_limit


@contextlib.asynccontextmanager
async def open_shards(
    completer: TokenCompleter, run: RunSettings, settings: GatewaySettings
) -> AsyncIterator[list[Shard]]:
    share = replace(settings, max_memory=max(settings.max_memory // settings.workers, 1))
    formats = {name: FORMATS[name] for name in [run.tool_format] if name in FORMATS}
    try:
        sent = dumps((completer, run, share, formats, logging.getLevelName(log.getEffectiveLevel())))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"Workers need a policy that can be pickled: {error}.") from None
    remotes = [_RemoteShard(completer, sent) for _ in range(settings.workers)]
    async with contextlib.AsyncExitStack() as stack:
        for remote in remotes:
            stack.push_async_callback(remote.stop)
            completer.sampler.gate.copies.append(remote.tell)
            stack.callback(completer.sampler.gate.copies.remove, remote.tell)
        await asyncio.gather(*(remote.started() for remote in remotes))
        yield cast(list[Shard], remotes)


class _RemoteShard:
    """Has each of a shard's methods."""

    def __init__(self, completer: TokenCompleter, sent: bytes) -> None:
        self._completer, self._sent, self._process = completer, sent, Process(f"{__name__}:ShardWorker")
        self._numbers = itertools.count()
        self._opening: asyncio.Future[None] | None = None

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def tell(self) -> Future[Any]:
        return self._process.call("follow", copies.state_of(self._completer.sampler))

    async def started(self) -> None:
        opening = self._opening
        if not (opening and self._process.is_running) or (opening.done() and opening.exception()):
            if opening and not self._process.is_running:
                log.error("A worker has died, and its sessions with it. Another takes its place.")
            self._process.start()
            self._opening = opening = asyncio.wrap_future(self._process.call("open", self._sent))
            self.tell()
        await asyncio.shield(opening)

    async def stop(self) -> None:
        await asyncio.to_thread(self._process.stop)

    async def _call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        try:
            await self.started()
            result = await asyncio.wrap_future(self._process.call("run", number, method, arguments))
        except asyncio.CancelledError:
            self._process.call("cancel", number)
            raise
        except WorkerLost as lost:
            raise ApiError(503, "worker_lost", str(lost)) from None
        if isinstance(result, ApiError):
            raise result
        return result


class ShardWorker:
    def __init__(self) -> None:
        self._held = contextlib.AsyncExitStack()
        self._running: dict[int, asyncio.Future[Any]] = {}
        self._completer: TokenCompleter | None = None
        self._serial = -1

    async def open(self, sent: bytes) -> None:
        completer, run, settings, formats, log_level = pickle.loads(sent)
        self._completer = completer
        FORMATS.update(formats | FORMATS)
        show_logs(log_level)
        raise_open_file_limit()
        await self._held.enter_async_context(completer.running(run))
        self._shard = await self._held.enter_async_context(open_shard(completer, run, settings))

    async def follow(self, state: copies.WeightState) -> None:
        if self._completer and state.serial > self._serial:  # an update's thread and a restart both send one
            self._serial = state.serial
            await copies.follow(self._completer.sampler, state)

    async def run(self, number: int, method: str, arguments: tuple[Any, ...]) -> Any:
        self._running[number] = work = asyncio.ensure_future(getattr(self._shard, method)(*arguments))
        try:
            return await work
        except Exception as failure:
            return as_api_error(failure)
        finally:
            del self._running[number]

    async def cancel(self, number: int) -> None:
        if number in self._running:
            self._running[number].cancel()

    async def end(self) -> None:
        await self._held.aclose()
