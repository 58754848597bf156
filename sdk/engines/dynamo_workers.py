"""Dynamo's RL worker discovery, and the weight version, which its replies do not carry.

An update pauses every worker before it changes any and sets every version before it resumes any, so one worker can
answer for all. That they agree is checked at the start of each rollout.
"""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from tokengym.errors import EngineError, EngineUnavailable, TokengymError, UsageError
from tokengym.sdk.engines.http_engine import HttpServer
from tokengym.sdk.engines.shared_question import SharedQuestion
from tokengym.sdk.engines.workers import DynamoWorker
from tokengym.sdk.http.retrying import Backoff

_log = logging.getLogger("tokengym")


class _Listed(Struct):
    instance_id: int | str = ""
    system_url: str | None = None
    model: str | None = None
    error: str | None = None


class _Listing(Struct):
    workers: list[_Listed]
    protocol_version: int = 1


class Discovery:
    def __init__(self, servers: Sequence[HttpServer]) -> None:
        self.servers = servers
        self._model: str | None = None
        self._witness: DynamoWorker | None = None
        self.last_version: str | None = None
        self.version = SharedQuestion(self._ask_version)
        """The workers' version as of now; None if it is not set, or cannot be told."""

    async def workers(self, model: str | None) -> list[DynamoWorker]:
        urls = [url for server in self.servers for url in await _system_urls(server, model)]
        return [DynamoWorker(url, partial(setattr, self, "last_version")) for url in dict.fromkeys(urls)]

    async def survey(self, model: str | None) -> None:
        """Sampling can go on without versions, so only a wrong `discovery_url` is an error."""
        self._model = model
        try:
            workers = await self.workers(model)
            self._witness, self.last_version = workers[0], await _common_version(workers)
        except EngineError as error:
            _log.warning("Weight versions are recorded as unknown. %s", error)
            self._witness = self.last_version = None

    async def _ask_version(self) -> str | None:
        if self._witness is not None:
            try:
                self.last_version = await self._witness.version()
            except EngineError:
                try:
                    await self.survey(self._model)
                except TokengymError:
                    self._witness = self.last_version = None
        return self.last_version


async def _system_urls(server: HttpServer, model: str | None) -> list[str]:
    listing = await server.look_for("/v1/rl/workers", _Listing)
    if listing is None:
        raise UsageError(
            f"{server} does not list Dynamo's workers. Start the frontend with DYN_ENABLE_RL=1 and DYN_RL_PORT=PORT, "
            "and pass discovery_url='http://HOST:PORT' to Policy.dynamo."
        )
    if listing.protocol_version != 1:
        raise EngineError(f"{server} speaks version {listing.protocol_version} of discovery, not 1.")
    urls = []
    for listed in listing.workers:
        if listed.model not in (None, model):
            continue
        if listed.error or not listed.system_url:
            cause = listed.error or "it has no DYN_SYSTEM_PORT"
            raise EngineError(f"Dynamo worker {listed.instance_id} cannot be controlled: {cause}.")
        urls.append(listed.system_url)
    if not urls:
        raise EngineUnavailable(f"{server} lists no worker for {model}. Start them with --enable-rl.")
    return urls


async def _common_version(workers: list[DynamoWorker]) -> str | None:
    backoff = Backoff(0.3, retries=2)  # another process may be half way through setting the versions
    while len(versions := set(await asyncio.gather(*(worker.version() for worker in workers)))) > 1:
        if not await backoff.wait():
            raise EngineError(
                f"Dynamo's workers hold different versions ({', '.join(sorted(map(str, versions)))}). "
                "One may have restarted: call update_weights again."
            )
    return versions.pop()
