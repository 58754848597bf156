"""Dynamo's RL worker discovery, and the weight version, which its replies do not carry.

An update pauses every worker before it changes any and sets every version before it resumes any, so one worker can
answer for all. That they agree is checked at the start of each rollout.
"""

import asyncio
import logging

from msgspec import Struct

from tokengym.errors import EngineError, EngineUnavailable, TokengymError, UsageError
from tokengym.sdk.engines.http_server import HttpServer
from tokengym.sdk.engines.workers import DynamoWorker
from tokengym.sdk.shared_question import SharedQuestion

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
    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._model: str | None = None
        self._witness: DynamoWorker | None = None
        self.last_version: str | None = None
        self.version = SharedQuestion(self._ask_version)
        """The workers' version as of now; None if it is not set, or cannot be told."""

    async def workers(self, model: str | None) -> list[DynamoWorker]:
        listing = await self._server.look_for("/v1/rl/workers", _Listing)
        if listing is None:
            raise UsageError(
                f"{self._server} does not list Dynamo's workers. `discovery_url` must be the DYN_RL_PORT of a frontend "
                "that was started with DYN_ENABLE_RL=1."
            )
        if listing.protocol_version != 1:
            raise EngineError(f"{self._server} speaks version {listing.protocol_version} of discovery, not 1.")
        workers = {}
        for listed in listing.workers:
            if listed.model not in (None, model):
                continue
            if listed.error or not listed.system_url:
                cause = listed.error or "it has no DYN_SYSTEM_PORT"
                raise EngineError(f"Dynamo worker {listed.instance_id} cannot be controlled: {cause}.")
            workers[listed.system_url] = DynamoWorker(listed.system_url)
        if not workers:
            raise EngineUnavailable(f"{self._server} lists no worker for {model}. Start them with --enable-rl.")
        return list(workers.values())

    async def survey(self, model: str | None) -> None:
        """Sampling can go on without versions, so only a wrong `discovery_url` is an error."""
        self._model = model
        try:
            workers = await self.workers(model)
            versions = set(await asyncio.gather(*(worker.version() for worker in workers)))
            if len(versions) > 1:
                raise EngineError(
                    f"Dynamo's workers hold different versions ({', '.join(sorted(map(str, versions)))}). "
                    "One may have restarted: call update_weights again."
                )
        except EngineError as error:
            _log.warning("Weight versions are recorded as unknown. %s", error)
            self._witness = self.last_version = None
        else:
            self._witness, self.last_version = workers[0], versions.pop()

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
