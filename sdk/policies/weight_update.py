"""Changes the weights of every worker behind a policy, while its episodes wait.

Each step ends on all workers before the next begins, so no token is sampled from a mixed fleet. A failure before any
weight can have changed resumes the fleet. A later one leaves it paused, says so, and fails the policy's turns until
an update succeeds. An adapter needs no pause, and one that fails to load changes nothing.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from tokengym.environments.core import background
from tokengym.errors import EngineError, TokengymError, UsageError
from tokengym.sdk.engines.base import ADAPTER_PREFIX, NoAdapters, ServedModel, Worker
from tokengym.sdk.policies.sampler import Adapter, Sampler
from tokengym.sdk.policies.weights.checkpoint import check_adapter, read_folder
from tokengym.sdk.types import Request

_REPAIR = "Call update_weights with a good folder, or run `with policy.paused(): pass` to resume them as they are."
_NO_WORKERS = (
    "This engine lists no workers that could load a folder. Policy.local samples from a live module as it is now. "
    "To change any engine's weights yourself during a rollout, do it inside `with policy.paused(...)`."
)
_STUCK_COPY = (
    "A worker process of a rollout or a gateway is not ready after {seconds:g} s (`timeout`). "
    "An agent or a tool may be blocking it, or one of its turns is still in flight. "
)
_SLOW_TURN = "A turn is still in flight after {seconds:g} s (`timeout`). "
_SLOW_PROBE = "The engine did not sample from the adapter in {seconds:g} s (`timeout`)."
_SLOW_ENGINE = "The engine was not ready after {seconds:g} s (`timeout`). "
_SLOW_CHECK = "The served model could not be read in {seconds:g} s (`timeout`). No weights were changed."
_log = logging.getLogger("tokengym")


class _Late(EngineError):
    """Something other than an engine's worker kept an update waiting for longer than its `timeout`."""


class Update:
    """One update of a policy's weights. A caller that is not async passes any of the async methods to `run`."""

    def __init__(self, sampler: Sampler, version: str | int | None, timeout: float | None) -> None:
        if not isinstance(version, str | Integral | None) or not str(version).strip():
            raise UsageError(f"`version` must be a name or a step number, not {version!r}.")
        if timeout is not None and not timeout > 0:
            raise UsageError(f"`timeout` must be above 0, or None, not {timeout}.")
        self._sampler, self._weights, self._timeout = sampler, sampler.weights, timeout
        self._version = None if version is None else str(version)
        self._workers: Sequence[Worker] = ()
        self._blocked: asyncio.AbstractEventLoop | None = None

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        self._blocked = asyncio._get_running_loop()  # noqa: SLF001
        background.run(work)

    async def from_folder(self, path: str | os.PathLike[str], check: bool) -> None:
        if self._sampler.adapter:
            raise UsageError("This policy samples from an adapter, made for the old weights. Make a new policy.")
        folder = self._folder(path, check)
        if not check:
            await self._begin(to_load=True)
            await self._end(folder)
            return
        checkpoint, checker = await asyncio.to_thread(read_folder, Path(folder)), self._weights.checker
        served_models = await self._served_models()
        for served in served_models:
            await self._in_time(asyncio.to_thread(checker.check, checkpoint, served), _SLOW_CHECK)
        await self._begin(to_load=True)
        await self._end(folder)
        for served in served_models:
            checker.remember(checkpoint, served)

    async def _served_models(self) -> set[ServedModel]:
        """Ask every worker what it started from, since those behind one router need not agree."""
        engine = self._sampler.engine
        info = await engine.check_health()
        named = ServedModel(source=info.tokenizer or info.model)
        answers = asyncio.gather(*(worker.served_model() for worker in await engine.list_workers()))
        await self._in_time(answers, _SLOW_CHECK)
        return {served or named for served in answers.result()}

    async def from_adapter(self, path: str | os.PathLike[str], check: bool) -> None:
        sampler, folder = self._sampler, self._folder(path, check)
        if check:
            await asyncio.to_thread(check_adapter, Path(folder))
        await sampler.engine.check_health()
        if not (workers := await sampler.engine.list_workers()):
            raise UsageError(_NO_WORKERS)
        self._workers, new = workers, Adapter(f"{ADAPTER_PREFIX}{secrets.token_hex(8)}", str(self._version))
        try:
            await self._on_all(f"load {folder}", lambda worker: worker.load_adapter(new.name, folder))
            # A frontend learns of it a moment later, and a router may never.
            probe = Request(prompt_ids=[1, 2, 3], max_tokens=1, adapter=new.name)
            await self._in_time(sampler.generate(probe), _SLOW_PROBE)
        except BaseException as error:
            await self._unload(new.name)
            _say(error, " The policy goes on as it was.")
            raise
        await self._switch_to(new)

    async def _switch_to(self, adapter: Adapter) -> None:
        """Sample from a loaded adapter from now on, and unload the earlier ones once no turn can be using them."""
        sampler, weights = self._sampler, self._weights
        if sampler.adapter:
            weights.replaced_adapters.append(sampler.adapter.name)
        sampler.adapter, replaced = adapter, weights.replaced_adapters[:]
        weights.advance(adapter.version)
        try:
            await self._in_time(weights.tell_copies(), _STUCK_COPY)
            if replaced:
                await self._in_time(weights.drain(self._blocked), _SLOW_TURN)
        except BaseException as error:
            # A process that has not heard yet samples from the last adapter, and labels its turns with that one.
            _say(error, "The new adapter is in use. Keep the last one's folder: the next call unloads that adapter.")
            raise
        for name in replaced:
            await self._unload(name)
        weights.replaced_adapters = [name for name in weights.replaced_adapters if name not in replaced]

    async def _unload(self, name: str) -> None:
        with suppress(EngineError):  # a worker that has restarted, or failed to load it, does not have it
            await self._on_all("unload an adapter", lambda worker: worker.unload_adapter(name))

    def _folder(self, path: str | os.PathLike[str], check: bool) -> str:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"`path` must name a folder of weights, not {type(path).__name__} {str(path)[:60]!r}.")
        # The workers have another working directory.
        folder = os.path.abspath(os.path.expanduser(path)) if check else os.fspath(path)
        self._version = self._version or Path(folder).name
        return folder

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.run(self._begin())
        with self._guarding_transfer():
            yield
        background.run(self._end())

    @asynccontextmanager
    async def apaused(self) -> AsyncIterator[None]:
        await self._begin()
        with self._guarding_transfer():
            yield
        await self._end()

    async def _begin(self, to_load: bool = False) -> None:
        engine, weights = self._sampler.engine, self._weights
        weights.pause()
        try:
            workers = await engine.list_workers()
            if to_load and not workers:
                raise UsageError(_NO_WORKERS)
            await self._in_time(weights.tell_copies(), _STUCK_COPY)
            if not self._sampler.reports_versions:
                await self._in_time(weights.drain(self._blocked), _SLOW_TURN)
            self._workers = workers
            await self._on_all("pause", lambda worker: worker.pause())
        except BaseException as error:
            await self._back_out(error)
            raise

    async def _back_out(self, error: BaseException) -> None:
        outcome = "No weights were changed, and no worker is left paused."
        try:
            if self._weights.fault:
                outcome = self._weights.fault  # an earlier update's workers must stay as they are
            else:
                await self._on_all("resume", lambda worker: worker.resume())
        except EngineError as failure:
            outcome = f"No weights were changed, but those that did not resume may still be paused. {failure}"
        finally:
            self._weights.resume(self._weights.fault)
        if self._workers or isinstance(error, _Late):
            _say(error, outcome)

    @contextmanager
    def _guarding_transfer(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            outcome = f"The transfer did not finish, so the weights may be half updated and stay paused. {_REPAIR}"
            error.add_note(outcome)
            _log.error(outcome)
            self._weights.resume(outcome)
            raise

    async def _end(self, folder: str | None = None) -> None:
        version = self._version
        outcome = "All workers stay paused, and their weights may be half updated."
        try:
            if folder is not None:
                await self._on_all(f"load {folder}", lambda worker: worker.load(folder))
            outcome = "All workers have the new weights, and stay paused."
            await self._on_all("clear the prefix cache", lambda worker: worker.clear_cache())
            if not self._workers:
                await self._in_time(self._begin_a_call(), _SLOW_ENGINE)
            if version is not None:
                await self._on_all("set the version", lambda worker: worker.set_version(version))
                self._weights.version = version
            self._weights.advance(version)
            # A copy that has not heard of the new step would give the new weights' tokens the old one.
            await self._in_time(self._weights.tell_copies(), _STUCK_COPY)
            outcome = "All workers have the new weights, but those that did not resume are still paused."
            await self._on_all("resume", lambda worker: worker.resume())
        except BaseException as error:
            cause = f"{error} " if isinstance(error, TokengymError) else ""
            self._weights.resume(f"The last weight update failed. {cause}{outcome} {_REPAIR}")
            _say(error, f"{outcome} {_REPAIR}")
            raise
        self._weights.resume(None)

    async def _begin_a_call(self) -> None:
        """Clear the cache of an engine that has no workers: it keeps nothing that it computed before a call began."""
        async with self._sampler.engine.running():
            pass

    async def _in_time(self, work: Awaitable[object], problem: str) -> None:
        """Wait for `work`, and raise an error that states `problem` if it takes longer than `timeout`."""
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                await work
        except TimeoutError:
            if not deadline.expired():
                raise
            raise _Late(problem.format(seconds=self._timeout)) from None

    async def _on_all(self, step: str, act: Callable[[Worker], Awaitable[None]]) -> None:
        async def attempt(worker: Worker) -> TokengymError | None:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    await act(worker)
            except TokengymError as error:
                return error
            except Exception as error:  # a user's own worker may raise anything, and the others must still end
                late = f"did not finish in {self._timeout or 0:g} s (`timeout`)."
                return EngineError(f"{worker} {late if deadline.expired() else f'raised {error!r}'}")
            return None

        if failures := [failure for failure in await asyncio.gather(*map(attempt, self._workers)) if failure]:
            lines = "".join(f"\n- {failure}" for failure in failures)
            kind = NoAdapters if isinstance(failures[0], NoAdapters) else EngineError
            raise kind(f"{len(failures)} of {len(self._workers)} workers failed to {step}:{lines}\n")


def _say(error: BaseException, outcome: str) -> None:
    """Put the fleet's state where it will be seen. A cancellation is not what the caller sees, so that is logged."""
    if isinstance(error, TokengymError):
        error.args = (f"{error}{outcome}",)
    else:
        error.add_note(outcome)
        _log.error("A weight update was interrupted. %s", outcome)
