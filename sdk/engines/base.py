"""The engine contract. Anything with an async `generate` is an engine; subclass `Engine` for all the rest.

Our engines have no way in that this file does not give to yours.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from numpy.typing import NDArray

from tokengym.errors import EngineError, EngineUnavailable, UsageError

LogprobMode = Literal["raw", "processed", "unknown"]
"""Whether logprobs are the model's own, or come after temperature, top-p and top-k."""

Experts: TypeAlias = NDArray[Any]
"""The integer IDs of routed experts, [token, layer, k]."""

NOT_FINITE = -9999.0
"""What vLLM sends for a logprob of minus infinity. Dynamo sends less still."""

ADAPTER_PREFIX = "tokengym-lora-"
"""Begins the name of each adapter that a policy loads."""


class Sampling(Struct, frozen=True, kw_only=True):
    """The defaults sample from the model's own distribution, which is what a policy gradient assumes."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise UsageError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise UsageError(f"top_k must be 0 (off) or more, not {self.top_k}.")


def changes_logprobs(sampling: Sampling) -> bool:
    """Whether raw and processed logprobs differ. Greedy sampling reports the model's own in either mode."""
    return sampling.temperature != 0 and (sampling.temperature != 1 or sampling.top_p < 1 or sampling.top_k > 0)


class Request(Struct, kw_only=True):
    prompt_ids: list[int]
    """Lent to the engine until `generate` returns: never change it, and copy it to keep it."""
    max_tokens: int
    sampling: Sampling = Sampling()
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    session: str = ""
    """The same for every turn of an episode, for routing and cache reuse."""
    adapter: str | None = None
    """The name under which the workers loaded the LoRA adapter that is to sample."""
    routed_experts_from: int | None = None
    """Asks for the routed experts of this position in the prompt, and of all later ones."""


class WeightSpan(Struct, frozen=True):
    """`token_ids[start:end]` of a generation came from these weights."""

    version: str | None
    """None where the engine keeps versions, and cannot tell this one."""
    start: int
    end: int
    step: int | None = None
    """The policy fills this in."""


class Generation(Struct):
    token_ids: list[int]
    """All that was sampled, the stop token included."""
    logprobs: list[float]
    finish_reason: Literal["stop", "length", "abort"] = "stop"
    """After an `abort` during a weight update, the turn goes on from these tokens. After any other it starts again."""
    cached_tokens: int | None = None
    weight_versions: list[WeightSpan] = []
    routed_experts: Experts | None = None
    """From `routed_experts_from` on. The last sampled token has none, since the model has not read it."""


class Aborted(EngineUnavailable):
    def __init__(self, message: str, generation: Generation | None = None) -> None:
        super().__init__(message)
        self.generation = generation


class EngineInfo(Struct, frozen=True, kw_only=True):
    model: str | None = None
    tokenizer: str | None = None
    """Where the model's tokenizer can be loaded from, if that is not `model`."""
    max_context: int | None = None
    logprob_mode: LogprobMode = "unknown"
    stop_token_ids: tuple[int, ...] = ()
    """Tokens at which the model stops, beyond those that the files at `tokenizer` name."""


class ServedModel(Struct, frozen=True, kw_only=True):
    """The checkpoint that a worker started from. New weights are compared with it."""

    source: str | None = None
    """Its folder, or its name on the Hub."""
    revision: str | None = None
    is_quantized: bool | None = None
    """What the worker says, if it does. This counts only where `source` cannot be read."""


class NoAdapters(EngineError):
    """A worker was not set up to serve adapters, as against one that failed to load this one."""


class Worker:
    """One process that holds a copy of the weights. An update takes these steps in order, each on all workers.

    A step returns only once it is done, and raises EngineError if it is not. Errors name a worker by its `str`.
    """

    async def served_model(self) -> ServedModel | None:
        """Return the checkpoint that it started from. None stands for the model that `Engine.check_health` names."""
        return None

    async def pause(self) -> None:
        """Hold every request, whoever sent it, and refuse none."""

    async def load(self, folder: str) -> None:
        raise EngineError(f"{self} cannot load a folder. Change its weights inside `with policy.paused(...)`.")

    async def clear_cache(self) -> None:
        """Forget all that the old weights computed."""

    async def set_version(self, version: str) -> None:
        """For an engine that puts `weight_versions` in its generations. Those of any other are labelled for it."""

    async def resume(self) -> None:
        """Go on with the requests that were held."""

    async def load_adapter(self, name: str, folder: str) -> None:
        """Serve a LoRA adapter beside the base model. This comes with no pause."""
        raise NoAdapters(f"{self} cannot serve adapters.")

    async def unload_adapter(self, name: str) -> None:
        """Free it. This policy's turns on it have ended."""


class Engine:
    name = "custom"
    """What records call this kind of engine."""
    reports_versions = False
    """Whether generations say at which token the weights changed, so that an update need not wait for them."""
    probe_logprob_mode = False
    """Whether to find an unknown `logprob_mode` with a request for one token."""
    truncates_logprobs = True
    """False where logprobs may come after the temperature, and yet never after top-p and top-k."""
    weight_changes = 0
    """How often it has seen its weights change under it, as those of a live module can."""

    async def generate(self, request: Request) -> Generation:
        """Sample once. Raise EngineUnavailable where another try may help, and ContextOverflow for a long prompt."""
        raise NotImplementedError

    async def check_health(self) -> EngineInfo:
        """What it serves now, found cheaply. Raise EngineUnavailable if it cannot serve."""
        return EngineInfo()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        """Spans one rollout call; calls may overlap. Entering fails quickly if the engine cannot serve."""
        yield await self.check_health()

    def release(self, session: str) -> None:
        """The episode is over, so what was kept for it can go."""

    async def list_workers(self) -> Sequence[Worker]:
        """All that a weight update must reach, as of now."""
        return ()

    async def is_paused(self) -> bool:
        """Whether anyone, in any process, has a worker paused. A request that fails then is not counted as a try."""
        return False


def one_span(before: str | None, after: str | None, length: int) -> list[WeightSpan]:
    """From the versions seen around a generation. One that an update may have crossed is `old..new`, never either."""
    return [WeightSpan(after if after in (before, None) else f"{before or 'default'}..{after}", 0, length)]
