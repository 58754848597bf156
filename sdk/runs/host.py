"""The caller's side of worker processes, which rollouts and the gateway share.

A host ships some policies to each worker, with a function that opens a service there. It passes calls to that service,
tells the workers of every weight update, and sets a worker up again after it has restarted.
"""

import asyncio
import contextlib
import functools
import pickle
import secrets
import weakref
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.parsers import FORMATS
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.copies import state_of
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.runs import module_state
from tokengym.sdk.runs.shipping import dumps
from tokengym.sdk.runs.worker import OpenService, PackedJob, UnknownJob

_END_SECONDS = 35
_completer_keys: weakref.WeakKeyDictionary[Completer, str] = weakref.WeakKeyDictionary()


class WorkerLost(TokengymError):
    """A worker's process died before it answered."""


class Remote(Protocol):
    """A `JobRunner` in another process."""

    replays: int
    """How often, at least, an episode is played again when its worker dies."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method, from any thread. The future raises WorkerLost if the process dies."""

    async def recover(self) -> None:
        """Return once a process takes calls again."""

    def kill(self) -> None:
        """End the process now, whatever it is doing."""


class WorkerHost:
    """Runs one job on some workers. In each, `open_service(players)` gives the object that `call` reaches."""

    def __init__(self, remotes: Sequence[Remote], players: Players, open_service: OpenService) -> None:
        self._remotes, self._job_id, self._job = remotes, secrets.token_hex(8), _packed(players, open_service)
        self._samplers = {
            _completer_keys[completer]: completer.sampler
            for completer, _ in players.values()
            if isinstance(completer, TokenCompleter)
        }
        self._beginning: dict[Remote, asyncio.Future[Any]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Begin the job on every worker, and end it there when the block ends."""
        with contextlib.ExitStack() as stack:
            for key, sampler in self._samplers.items():
                for remote in self._remotes:
                    sampler.weights.copies.append(send := functools.partial(self._send_weight_state, remote, key))
                    stack.callback(sampler.weights.copies.remove, send)
            try:
                await asyncio.gather(*map(self._begin, self._remotes))
                yield
            finally:
                await self._end()

    async def call(self, remote: Remote, method: str, *arguments: Any) -> Any:
        """Call a method of one worker's service. After WorkerLost, await `remote.recover()` before the next call."""
        while True:
            try:
                return await asyncio.wrap_future(self.send(remote, method, *arguments))
            except UnknownJob:
                await self._begin(remote)

    def send(self, remote: Remote, method: str, *arguments: Any) -> Future[Any]:
        """Send a call at once, without waiting. It fails if the worker has restarted since the last `call`."""
        return remote.call("call", self._job_id, method, arguments)

    async def _begin(self, remote: Remote) -> None:
        if remote not in self._beginning or self._beginning[remote].done():
            for key in self._samplers:
                self._send_weight_state(remote, key)
            self._beginning[remote] = asyncio.wrap_future(remote.call("begin", self._job_id, self._job))
        await asyncio.shield(self._beginning[remote])

    async def _end(self) -> None:
        endings = [asyncio.wrap_future(remote.call("end", self._job_id)) for remote in self._remotes]
        await asyncio.wait([asyncio.gather(*endings, return_exceptions=True)], timeout=_END_SECONDS)
        for remote, ending in zip(self._remotes, endings, strict=True):
            if not ending.done():  # it is stuck, and would hold up the next run too
                remote.kill()

    def _send_weight_state(self, remote: Remote, key: str) -> Future[Any]:
        return remote.call("follow", key, state_of(self._samplers[key]))


def _packed(players: Players, open_service: OpenService) -> PackedJob:
    if any(settings.engine == "local" for _, settings in players.values()):
        raise UsageError("The local engine lives in this process, so workers cannot use it. Serve the model with vLLM.")
    formats = {name: FORMATS[name] for _, settings in players.values() if (name := settings.tool_format) in FORMATS}
    try:
        pickled_players = {
            seat: (_completer_keys.setdefault(completer, secrets.token_hex(8)), dumps(completer), settings)
            for seat, (completer, settings) in players.items()
        }
        return PackedJob(dumps((open_service, formats)), pickled_players, module_state.capture())
    except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"Workers need a policy, and any environment or agent, that can be pickled: {error}. Make clients and "
            "locks where they are used, or keep them in a module that the workers can import."
        ) from None
