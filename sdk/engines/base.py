"""The engine contract. Anything with an async `generate` is an engine; subclass `Engine` for the other hooks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from msgspec import Struct

from tokengym.errors import UsageError

LogprobMode = Literal["raw", "processed", "unknown"]
"""Whether logprobs are the model's own, or come after temperature, top-p and top-k."""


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


class Request(Struct, kw_only=True):
    prompt_ids: list[int]
    """Lent to the engine until `generate` returns: never change it, and copy it to keep it."""
    max_tokens: int
    sampling: Sampling = Sampling()
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    session: str = ""
    """The same for every turn of an episode, for routing and cache reuse."""


class WeightSpan(Struct, frozen=True):
    """`token_ids[start:end]` of a generation came from these weights."""

    version: str
    start: int
    end: int


class Generation(Struct):
    token_ids: list[int]
    """All that was sampled, the stop token included."""
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] = "stop"
    cached_tokens: int | None = None
    weight_versions: list[WeightSpan] = []


class EngineInfo(Struct, frozen=True, kw_only=True):
    model: str | None = None
    tokenizer: str | None = None
    """Where the model's tokenizer can be loaded from, if that is not `model`."""
    max_context: int | None = None
    logprob_mode: LogprobMode = "unknown"


class Engine:
    name = "custom"
    """What records call this kind of engine."""

    async def generate(self, request: Request) -> Generation:
        """Sample once. Raise EngineUnavailable where another try may help, and ContextOverflow for a long prompt."""
        raise NotImplementedError

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        """Spans one rollout call; calls may overlap. Entering fails quickly if the engine cannot serve."""
        yield EngineInfo()

    def release(self, session: str) -> None:
        """The episode is over, so what was kept for it can go."""
