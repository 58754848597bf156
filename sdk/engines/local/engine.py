"""The engine that runs a transformers model in this process.

Its logprobs are those that one forward pass over the finished sequence would give. A live module is never copied or
moved, and is left as it was found. Nothing that one rollout call computed is used in the next.
"""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokengym.errors import UsageError, require_extra, unknown_name
from tokengym.sdk.engines.base import Engine, EngineInfo, Feature, ScoreRequest
from tokengym.sdk.types import Generation, LogprobMode, Request, Scores

if TYPE_CHECKING:
    import torch

    from tokengym.sdk.engines.local.model import CausalLM
    from tokengym.sdk.engines.local.probe import RunnerChoice
    from tokengym.sdk.engines.local.scheduler import BatchScheduler


class LocalEngine(Engine):
    """`model` is a Hugging Face name, a folder, or a live module, which may be wrapped by PEFT, DDP or accelerate.

    `device` and `dtype` say how to load a name or a folder. At most `max_batch` requests run at once. The KV cache
    holds at most `cache_tokens` tokens: by default, what fits in 4 GiB on a CPU or in half of a GPU's free memory.
    """

    name = "local"

    def __init__(
        self,
        model: "str | PathLike[str] | torch.nn.Module",
        *,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        logprob_mode: LogprobMode = "processed",
    ) -> None:
        require_extra("local", "torch")
        check_model(model, device, dtype)
        if max_batch < 1:
            raise UsageError(f"max_batch must be 1 or more, not {max_batch}.")
        if cache_tokens is not None and cache_tokens < 2:
            raise UsageError(f"cache_tokens must be 2 or more, not {cache_tokens}.")
        if logprob_mode not in ("raw", "processed"):
            raise unknown_name("logprob_mode", logprob_mode, ("raw", "processed"))
        self._logprob_mode = logprob_mode
        self.source, self._device, self._dtype = model, device, dtype
        self._max_batch, self._cache_tokens = max_batch, cache_tokens
        self._module: Any = None if isinstance(model, str | PathLike) else model
        self._choice: RunnerChoice | None = None
        self._scheduler: BatchScheduler | None = None
        self._users = 0
        self._loading, self._counting = threading.Lock(), threading.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        model, choice = await asyncio.to_thread(self._prepare)
        from tokengym.sdk.engines.local.scheduler import BatchScheduler

        with self._counting:
            if self._scheduler:
                self._scheduler.forget()
            on_change = self._count_change if self._module is self.source else None
            scheduler = self._scheduler = self._scheduler or BatchScheduler(
                model, choice, self._max_batch, on_change=on_change, processed=self._logprob_mode == "processed"
            )
            self._users += 1
        try:
            yield self._describe(model, scheduler.max_context)
        finally:
            self._leave(scheduler)

    async def require(self, feature: Feature) -> None:
        if feature == "schemas":
            require_extra("local", "llguidance")
        elif feature == "images":
            require_extra("images", "PIL")
            model, _ = await asyncio.to_thread(self._prepare)
            from tokengym.sdk.engines.local.images import check_sees

            check_sees(model)

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await self._submit(request)
        return generation

    async def score(self, request: ScoreRequest) -> Scores:
        scores: Scores = await self._submit(request)
        return scores

    async def _submit(self, request: Request | ScoreRequest) -> Any:
        with self._counting:
            if scheduler := self._scheduler:
                self._users += 1
        if scheduler is None:
            async with self.running():
                return await self._submit(request)
        try:
            return await scheduler.submit(request)
        finally:
            self._leave(scheduler)

    def release(self, session: str) -> None:
        if scheduler := self._scheduler:
            scheduler.release(session)

    def _count_change(self) -> None:
        self.weight_changes += 1

    def _leave(self, scheduler: "BatchScheduler") -> None:
        """Count one user less, and stop the scheduler, with its cache, if that was the last call or request."""
        with self._counting:
            self._users -= 1
            if last := not self._users:
                self._scheduler = None
        if last:
            # Blocking, for at most one step: even a cancelled call must hand the module back before it returns.
            scheduler.stop()

    def _prepare(self) -> "tuple[CausalLM, RunnerChoice]":
        from tokengym.sdk.engines.local.model import CausalLM, load
        from tokengym.sdk.engines.local.probe import choose_runner

        with self._loading:
            if self._module is None and isinstance(self.source, str | PathLike):
                self._module = load(self.source, self._device, self._dtype)
            model = CausalLM(self._module)
            self._choice = self._choice or choose_runner(model, self._cache_tokens, self._max_batch)
            return model, self._choice

    def _describe(self, model: "CausalLM", max_context: int) -> EngineInfo:
        name = str(self.source) if isinstance(self.source, str | PathLike) else model.name
        # A folder of adapters often has no tokenizer; its base model does.
        has_tokenizer = (Path(name) / "tokenizer_config.json").exists()
        tokenizer = name if name and has_tokenizer else model.name
        stops = getattr(model.core.generation_config, "eos_token_id", None) if model.core.can_generate() else None
        return EngineInfo(
            model=name or None,
            tokenizer=tokenizer or None,
            max_context=max_context,
            logprob_mode=self._logprob_mode,
            stop_token_ids=(stops,) if isinstance(stops, int) else tuple(stops or ()),
            placeholder_ids=model.placeholder_ids,
        )


def check_model(model: object, device: object, dtype: object) -> None:
    """Refuses what can be refused without importing torch."""
    if isinstance(model, str | PathLike):
        return
    if not hasattr(model, "named_modules"):
        raise UsageError(f"The model must be a name, a folder or a torch module, not {type(model).__name__}.")
    if device is not None or dtype is not None:
        raise UsageError("A live module is never moved or cast: leave out device and dtype, or call model.to() first.")
