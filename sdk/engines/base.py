"""The engine contract. Anything with an async `generate` is an engine; subclass `Engine` for all the rest.

Our engines have no way in that this file does not give to yours.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokengym.errors import EngineError, EngineUnavailable, Unsupported
from tokengym.sdk.types import Generation, LogprobMode, PromptImage, Request, Scores, Vision, WeightSpan

ADAPTER_PREFIX = "tokengym-lora-"
"""Begins the name of each adapter that a policy loads."""

Feature = Literal["images", "schemas", "scoring"]
"""What only some engines can do: read `Request.images`, obey `Request.schema`, and `score` another model's tokens."""


class Aborted(EngineUnavailable):
    """A generation was cut short by the engine. `generation` has its tokens so far, if those can be trusted."""

    def __init__(self, message: str, generation: Generation | None = None) -> None:
        super().__init__(message)
        self.generation = generation


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What an engine says of the model that it serves."""

    model: str | None = None
    tokenizer: str | None = None
    """Where the model's tokenizer can be loaded from, if that is not `model`."""
    max_context: int | None = None
    logprob_mode: LogprobMode = "unknown"
    stop_token_ids: tuple[int, ...] = ()
    """Tokens at which the model stops, beyond those that the files at `tokenizer` name."""
    placeholder_ids: tuple[int, ...] = ()
    """Tokens that stand for an image, a video or a sound, beyond those that the files at `tokenizer` name."""


class ServedModel(Struct, frozen=True, kw_only=True):
    """The checkpoint that a worker started from. New weights are compared with it."""

    source: str | None = None
    """Its folder, or its name on the Hub."""
    revision: str | None = None
    is_quantized: bool | None = None
    """What the worker says, if it does. This counts only where `source` cannot be read."""


class ScoreRequest(Struct, kw_only=True):
    """Tokens that another model sampled, which an engine is asked to score as a teacher."""

    token_ids: list[int]
    start: int
    """The first position to score, which is at least 1. What comes before it may be read from the engine's cache."""
    top_k: int = 0
    """How many of the likeliest tokens to give for each position."""
    session: str = ""
    adapter: str | None = None
    images: tuple[PromptImage, ...] = ()
    vision: Vision | None = None
    """This, `images`, `adapter` and `session` are as in `Request`."""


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
    """Samples token IDs for a policy. A subclass must write `generate`, and all the rest is optional."""

    name = "custom"
    """What records call this kind of engine."""
    reports_versions = False
    """Whether generations say at which token the weights changed, so that an update need not wait for them."""
    probe_logprob_mode = False
    """Whether to find an unknown `logprob_mode` with a request for one token."""
    truncates_logprobs = True
    """False where logprobs may come after the temperature, and yet never after top-p and top-k."""
    needs_running = True
    """False where `running` only checks health, so that `Policy.chat` need enter it just once."""
    sends_json = False
    """Whether it takes prompts from `Request.prompt_json`, so that no list of IDs need be made for it.

    Such an engine must not pass the whole request to msgspec, which would see a `Prompt` in `prompt_ids`.
    """
    weight_changes = 0
    """How often it has seen its weights change under it, as those of a live module can."""

    async def generate(self, request: Request) -> Generation:
        """Sample from 1 to `request.max_tokens` tokens, and end after any of `request.stop_token_ids`.

        Return them with that stop token, and a logprob for each. Raise EngineUnavailable where another try may help,
        and ContextOverflow for a prompt that is too long.
        """
        raise NotImplementedError

    async def require(self, feature: Feature) -> None:
        """Raise Unsupported, with the remedy, unless it has this feature. A policy asks before it first uses one."""
        raise Unsupported(f"The {self.name} engine does not support {feature}. The local one, vLLM and SGLang do.")

    async def score(self, request: ScoreRequest) -> Scores:
        """Return the model's logprob of each token from `request.start` on. It raises as `generate` does."""
        raise NotImplementedError

    async def check_health(self) -> EngineInfo:
        """Say cheaply what it serves now, or raise EngineUnavailable if it cannot serve.

        A policy that was given no `tokenizer` loads the one that this names.
        """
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
    """Label a generation from the versions seen before and after it. If an update may have crossed it: `old..new`."""
    return [WeightSpan(after if after in (before, None) else f"{before or 'default'}..{after}", 0, length)]


def rest_of(request: Request, begun: Generation) -> Request:
    """Return the request for the tokens that follow an unfinished generation."""
    ids = begun.token_ids
    longer = replace(request, prompt_ids=request.prompt_ids + ids, max_tokens=request.max_tokens - len(ids))
    if request.routed_experts_from is not None:
        longer.routed_experts_from = len(longer.prompt_ids) - 1
    return longer


def joined(begun: Generation, rest: Generation) -> Generation:
    """Return an unfinished generation and the one that went on from it, as one."""
    count = len(begun.token_ids)
    later = [replace(span, start=count + span.start, end=count + span.end) for span in rest.weight_versions]
    experts = [part.routed_experts for part in (begun, rest) if part.routed_experts is not None]
    return Generation(
        begun.token_ids + rest.token_ids,
        begun.logprobs + rest.logprobs,
        rest.finish_reason,
        begun.cached_tokens,
        begun.weight_versions + later,
        np.concatenate(experts) if experts else None,
        begun.kept + rest.kept if begun.kept and rest.kept else None,
    )
