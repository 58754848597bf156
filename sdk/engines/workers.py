"""The control routes of one worker. A call returns only if the worker did what was asked, whatever its status code.

Workers pause so that requests from any process wait in their queue, and none is aborted or refused.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from tokengym.errors import EngineError, EngineUnavailable, UsageError
from tokengym.sdk.engines.base import NoAdapters, ServedModel, Worker
from tokengym.sdk.engines.http_engine import PROBE_SECONDS, HttpEngine, HttpServer
from tokengym.sdk.http.retrying import Backoff

T = TypeVar("T")

_VLLM_REPLICA = re.compile(rb'^vllm:num_requests_running{.*?engine="(\d+)"', re.MULTILINE)
_ONE_API_SERVER = "With data parallelism, vLLM loads adapters at run time only with --api-server-count 1."
_ONE_REPLICA = "SGLang loads adapters at run time only with --dp-size 1. Put several such servers behind a router."


class _NoSuchRoute(EngineError):
    pass


class _HttpWorker(HttpServer, Worker):
    set_up: str
    """How to start a worker so that it has these routes."""
    set_up_for_adapters: str

    async def _command(self, path: str, *, timeout: float | None = None, in_prose: bool = False, **fields: Any) -> Any:
        status, body = response = await self.send("POST", path, msgspec.json.encode(fields), timeout=timeout)
        if status == 405 or (status == 404 and b'"error"' not in body):  # vLLM's 404 for a missing folder has one
            raise _NoSuchRoute(f"{self} has no route {path.partition('?')[0]}. {self.set_up}")
        reply = self.decode(body, object) if status == 200 and body.strip() and not in_prose else None
        if status != 200 or _reports_failure(reply):
            raise self.failure(response)
        return reply

    async def _adapter_command(self, path: str, **fields: Any) -> None:
        try:
            await self._command(path, **fields)
        except _NoSuchRoute:
            raise NoAdapters(f"{self} has no route {path}. {self.set_up_for_adapters}") from None

    async def _repeatable(self, path: str, *, again_on: type[EngineError] = EngineUnavailable, **fields: Any) -> None:
        """A command that does no harm if it is carried out twice."""
        backoff = Backoff(0.1, retries=3)
        while True:
            try:
                await self._command(path, **fields)
                return
            except again_on as error:
                if isinstance(error, _NoSuchRoute) or not await backoff.wait(getattr(error, "retry_after", None)):
                    raise


class _PauseState(msgspec.Struct):
    is_paused: bool


class _VllmModelConfig(msgspec.Struct):
    model: str
    revision: str | None = None
    quantization: str | None = None
    hf_overrides: Any = None


class _VllmConfig(msgspec.Struct):
    model_config: _VllmModelConfig


class _VllmInfo(msgspec.Struct):
    vllm_config: _VllmConfig


class _SglangInfo(msgspec.Struct):
    model_path: str
    revision: str | None = None
    quantization: str | None = None
    dp_size: int = 1


class StockWorker(_HttpWorker):
    """A server that samples too."""

    async def is_paused(self) -> bool:
        raise NotImplementedError

    async def data_parallel_problem(self) -> str | None:
        """Say why its data parallelism keeps it from loading adapters, if it does."""
        raise NotImplementedError

    async def _ask(self, path: str, kind: type[T], timeout: float | None = None) -> T | None:
        """Return the reply of a route that describes the server, or None if it gives none."""
        try:
            status, body = await self.send("GET", path, timeout=timeout)
            return self.decode(body, kind) if status == 200 else None
        except EngineError:
            return None


class VllmWorker(StockWorker):
    name = "vllm"
    set_up = (
        "It must be vLLM 0.19.1 or later, started with VLLM_SERVER_DEV_MODE=1. "
        "Behind a proxy, name the servers themselves in `workers`."
    )
    set_up_for_adapters = (
        f"Start vLLM with --enable-lora --max-loras 2 and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. {_ONE_API_SERVER}"
    )

    async def served_model(self) -> ServedModel | None:
        if (info := await self._ask("/server_info?config_format=json", _VllmInfo)) is None:
            return None
        model = info.vllm_config.model_config
        # With this override the worker expects quantized tensors, whatever the checkpoint that it names holds.
        is_overridden = isinstance(model.hf_overrides, dict) and "quantization_config" in model.hf_overrides
        source = None if is_overridden else model.model
        return ServedModel(source=source, revision=model.revision, is_quantized=bool(model.quantization))

    async def data_parallel_problem(self) -> str | None:
        # The metrics show each replica even outside dev mode, and the route is there only if adapters can be loaded.
        _, metrics = await self.send("GET", "/metrics", timeout=PROBE_SECONDS)
        if (replicas := len(set(_VLLM_REPLICA.findall(metrics)))) < 2:
            return None
        status, _ = await self.send("GET", "/v1/load_lora_adapter", timeout=PROBE_SECONDS)
        return (
            f"It has {replicas} replicas and loads no adapters. {self.set_up_for_adapters}" if status == 404 else None
        )

    async def pause(self) -> None:
        # This also drops the encoded images, which resetting the prefix cache would leave as the old weights made them.
        await self._repeatable("/pause?mode=keep&clear_cache=true")

    async def load(self, folder: str) -> None:
        await self._command("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})

    async def clear_cache(self) -> None:
        # vLLM answers `success: false` while any block is still held.
        await self._repeatable("/reset_prefix_cache?reset_running_requests=true", again_on=EngineError)

    async def set_version(self, version: str) -> None:
        try:
            await self._repeatable("/update_weight_version", new_version=version)
        except _NoSuchRoute:
            return  # an older vLLM reports no versions either, so the sampler labels its turns

    async def resume(self) -> None:
        await self._repeatable("/resume")

    async def load_adapter(self, name: str, folder: str) -> None:
        await self._adapter_command("/v1/load_lora_adapter", in_prose=True, lora_name=name, lora_path=folder)

    async def unload_adapter(self, name: str) -> None:
        await self._adapter_command("/v1/unload_lora_adapter", in_prose=True, lora_name=name)

    async def is_paused(self) -> bool:
        """With no time limit, because vLLM answers only once a load has ended."""
        state = await self._ask("/is_paused", _PauseState)
        return state is not None and state.is_paused


class SglangWorker(StockWorker):
    name = "sglang"
    key_advice = "Give the server's --admin-api-key as `admin_api_key`, or in SGLANG_ADMIN_API_KEY."
    set_up = "It must be SGLang 1.0 or later. Behind a proxy, name the servers themselves in `workers`."
    set_up_for_adapters = "Start SGLang with --enable-lora --max-lora-rank RANK --lora-target-modules all."

    async def served_model(self) -> ServedModel | None:
        if (info := await self._ask("/server_info", _SglangInfo)) is None:
            return None
        # SGLang shows the flag that it was given, and may have taken a method from the checkpoint without one.
        is_quantized = True if info.quantization else None
        return ServedModel(source=info.model_path, revision=info.revision, is_quantized=is_quantized)

    async def data_parallel_problem(self) -> str | None:
        info = await self._ask("/server_info", _SglangInfo, PROBE_SECONDS)
        return f"It has {info.dp_size} replicas. {_ONE_REPLICA}" if info and info.dp_size > 1 else None

    async def pause(self) -> None:
        # The default mode aborts, and `in_place` would keep what the old weights computed.
        await self._repeatable("/pause_generation", mode="retract")

    async def load(self, folder: str) -> None:
        await self._command("/update_weights_from_disk", model_path=folder, flush_cache=False)

    async def clear_cache(self) -> None:
        await self._repeatable("/flush_cache", again_on=EngineError, in_prose=True)

    async def set_version(self, version: str) -> None:
        await self._repeatable("/update_weight_version", new_version=version, abort_all_requests=False)

    async def resume(self) -> None:
        await self._repeatable("/continue_generation")

    async def load_adapter(self, name: str, folder: str) -> None:
        try:
            await self._adapter_command("/load_lora_adapter", lora_name=name, lora_path=folder)
        except EngineError as error:
            if "data-parallel replicas are not supported" in str(error):
                raise NoAdapters(f"{self} has data-parallel replicas. {_ONE_REPLICA}") from None
            if "LoRA is not enabled" not in str(error):
                raise
            raise NoAdapters(f"{self} serves no adapters. {self.set_up_for_adapters}") from None

    async def unload_adapter(self, name: str) -> None:
        await self._adapter_command("/unload_lora_adapter", lora_name=name)

    async def is_paused(self) -> bool:
        """SGLang does not tell that from starting up, or from having failed a health check."""
        try:
            return (await self.send("GET", "/ready"))[0] == 503
        except EngineError:
            return False


class DynamoWorker(_HttpWorker):
    name = "dynamo worker's"
    set_up = "It must be a `dynamo.vllm` worker, started with --enable-rl and DYN_SYSTEM_PORT."
    set_up_for_adapters = "Start it with --enable-lora --max-loras 2 and DYN_LORA_ENABLED=true."

    def __init__(self, url: str, on_version: Callable[[str], None]) -> None:
        super().__init__(url)
        self._on_version = on_version

    async def pause(self) -> None:
        await self._repeatable("/engine/pause_generation", mode="keep", clear_cache=True)

    async def load(self, folder: str) -> None:
        await self._command("/engine/update_weights_from_disk", model_path=folder)

    async def clear_cache(self) -> None:
        await self._repeatable("/engine/flush_cache")

    async def set_version(self, version: str) -> None:
        await self._repeatable("/engine/set_weight_version", weight_version=version)
        self._on_version(version)

    async def resume(self) -> None:
        await self._repeatable("/engine/resume_generation")

    async def load_adapter(self, name: str, folder: str) -> None:
        await self._adapter_command("/engine/load_lora", lora_name=name, source={"uri": f"file://{folder}"})

    async def unload_adapter(self, name: str) -> None:
        await self._adapter_command("/engine/unload_lora", lora_name=name)

    async def version(self) -> str | None:
        reply = await self._command("/engine/get_weight_version", timeout=PROBE_SECONDS)
        version = reply.get("version") if isinstance(reply, dict) else None
        return None if version is None else str(version)


def _reports_failure(reply: object) -> bool:
    if not isinstance(reply, dict):
        return False
    if reply.get("status") in ("error", "failed") or reply.get("success") is False or reply.get("error"):
        return True
    ranks = reply.get("results")
    return isinstance(ranks, list) and any(map(_reports_failure, ranks))


class FleetEngine(HttpEngine):
    """An engine whose workers are whole servers: itself, those behind it if it is a router, or those that are named."""

    worker_kind: type[StockWorker]

    def __init__(
        self, url: str, *, workers: Sequence[str] | None = None, workers_key: str | None = None, **options: Any
    ) -> None:
        super().__init__(url, **options)
        if isinstance(workers, str):
            raise UsageError("`workers` is a list of URLs, even of one.")
        self._workers_key = workers_key
        self._named_workers = self._connect(workers or ())

    async def list_workers(self) -> Sequence[StockWorker]:
        if self._named_workers:
            return self._named_workers
        # vLLM Router would hand a control request to any one worker, and leave the rest as they were.
        return self._connect(await self.routed_urls() if await self.is_router() else [self.url])

    async def is_paused(self) -> bool:
        try:
            return any(await asyncio.gather(*(worker.is_paused() for worker in await self.list_workers())))
        except (EngineError, UsageError):
            return False

    def _connect(self, urls: Sequence[str]) -> list[StockWorker]:
        workers = [self.worker_kind(url, api_key=self._workers_key, headers=self.headers) for url in urls]
        return list({worker.url: worker for worker in workers}.values())
