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
    """The model's name or folder. None if the engine does not say."""
    tokenizer: str | None = None
    """Where the model's tokenizer can be loaded from, if that is not `model`."""
    max_context: int | None = None
    """The most tokens that a prompt and its reply may have together. None if the engine does not say."""
    logprob_mode: LogprobMode = "unknown"
    """Whether its logprobs are taken before (`raw`) or after (`processed`) temperature, top-p and top-k."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens at which the model stops, beyond those that the files at `tokenizer` name."""
    placeholder_ids: tuple[int, ...] = ()
    """Tokens that stand for an image, a video or a sound, beyond those that the files at `tokenizer` name."""


class ServedModel(Struct, frozen=True, kw_only=True):
    """The checkpoint that a worker started from. New weights are compared with it."""

    source: str | None = None
    """Its folder, or its name on the Hub."""
    revision: str | None = None
    """Its branch, tag or commit on the Hub. None means the default one."""
    is_quantized: bool | None = None
    """Whether the worker says that its weights are quantized, or None. It is used only if `source` cannot be read."""


class ScoreRequest(Struct, kw_only=True):
    """Tokens that another model sampled, which an engine is asked to score as a teacher."""

    token_ids: list[int]
    """The whole sequence: the prompt, and the tokens to score."""
    start: int
    """The first position to score, which is at least 1. What comes before it may be read from the engine's cache."""
    top_k: int = 0
    """How many of the likeliest tokens to give for each position."""
    session: str = ""
    """An ID that the requests of one episode share, for routing and cache reuse."""
    adapter: str | None = None
    """The name of the LoRA adapter to score with. None means the base model."""
    images: tuple[PromptImage, ...] = ()
    """All the images in `token_ids`."""
    vision: Vision | None = None
    """How to read the images, if there are any."""


class NoAdapters(EngineError):
    """A worker was not set up to serve adapters, as against one that failed to load this one."""


class Worker:
    """One process that holds a copy of an engine's weights.

    A weight update calls `pause`, `load`, `clear_cache`, `set_version` and `resume` in that order, each on all workers.
    A method returns only once its work is done, and raises EngineError if it fails. Errors name a worker by its `str`.
    """

    async def served_model(self) -> ServedModel | None:
        """Return the checkpoint that it started from. None stands for the model that `Engine.check_health` names."""
        return None

    async def pause(self) -> None:
        """Stop generating. Requests from every client must wait until `resume`, and none may be refused."""

    async def load(self, folder: str) -> None:
        """Load the weights of the checkpoint in `folder`."""
        raise EngineError(f"{self} cannot load a folder. Change its weights inside `with policy.paused(...)`.")

    async def clear_cache(self) -> None:
        """Drop everything that the old weights computed, such as the prefix cache."""

    async def set_version(self, version: str) -> None:
        """Set the version to report in `Generation.weight_versions`. An engine that reports none can ignore this."""

    async def resume(self) -> None:
        """Go on with the requests that were held."""

    async def load_adapter(self, name: str, folder: str) -> None:
        """Load the LoRA adapter in `folder`, and serve it as `name` beside the base model.

        There is no pause for this.
        """
        raise NoAdapters(f"{self} cannot serve adapters.")

    async def unload_adapter(self, name: str) -> None:
        """Unload an adapter. The policy calls this once its turns on that adapter have ended."""


class Engine:
    """Samples token IDs for a policy. A subclass must write `generate`, and all the rest is optional."""

    name = "custom"
    """What records call this kind of engine."""
    reports_versions = False
    """Whether generations say at which token the weights changed, so that an update need not wait for them."""
    probe_logprob_mode = False
    """Whether to find an unknown `logprob_mode` with a request for one token."""
    truncates_logprobs = True
    """Whether its processed logprobs come after top-p and top-k too. If False, they come after the temperature only."""
    needs_running = True
    """Whether `Policy.chat` must enter `running` for every call. Set it to False if `running` only checks health."""
    sends_json = False
    """Whether it takes prompts from `Request.prompt_json`, so that no list of IDs need be made for it.

    Such an engine must not pass the whole request to msgspec, which would see a `Prompt` in `prompt_ids`.
    """
    weight_changes = 0
    """How many times it has noticed that other code changed its weights, as a trainer does to a live model."""

    async def generate(self, request: Request) -> Generation:
        """Sample from 1 to `request.max_tokens` tokens, and end after any of `request.stop_token_ids`.

        Return them with that stop token, and a logprob for each. Raise EngineUnavailable where another try may help,
        and ContextOverflow for a prompt that is too long.
        """
        raise NotImplementedError

    async def require(self, feature: Feature) -> None:
        """Return if the engine has this feature, and raise Unsupported if not.

        A policy asks before it first uses one.
        """
        raise Unsupported(f"The {self.name} engine does not support {feature}. The local one, vLLM and SGLang do.")

    async def score(self, request: ScoreRequest) -> Scores:
        """Return the model's logprob of each token from `request.start` on. It raises as `generate` does."""
        raise NotImplementedError

    async def check_health(self) -> EngineInfo:
        """Return what the engine serves now, or raise EngineUnavailable if it cannot serve. This should be cheap.

        A policy that was given no `tokenizer` loads the one that this names.
        """
        return EngineInfo()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        """Keep the engine ready for the length of one rollout call, as an async context manager.

        Calls may overlap. Entering should fail quickly if the engine cannot serve.
        """
        yield await self.check_health()

    def release(self, session: str) -> None:
        """Free whatever was kept for the episode with this `Request.session`, which has ended."""

    async def list_workers(self) -> Sequence[Worker]:
        """Return all the workers that a weight update must reach right now."""
        return ()

    async def is_paused(self) -> bool:
        """Tell whether any client has paused a worker. A request that fails meanwhile does not use up a retry."""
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
