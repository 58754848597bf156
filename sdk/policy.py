"""Who plays: a model behind a token engine, a hosted chat model, or the environment's solver.

Making a policy checks its options and does no other work; the first rollout connects and loads.
"""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

from msgspec import Meta
from msgspec.structs import replace

from tokengym.environments.core import background
from tokengym.environments.core.messages import Message, Reply
from tokengym.errors import LimitReached, UsageError, require_extra
from tokengym.sdk import spawned
from tokengym.sdk.engines.base import Engine
from tokengym.sdk.engines.dynamo import DynamoEngine
from tokengym.sdk.engines.sglang import SglangEngine
from tokengym.sdk.engines.vllm import VllmEngine
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import Count, SamplingKeywords, SamplingOptions, Seconds
from tokengym.sdk.policies.base import Completer, SolverCompleter
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.policies.teacher import score_saved
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policies.weight_update import Update
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.trajectory import History, RunSettings, Trajectory
from tokengym.sdk.templates.inspection.tool_syntax import named_format
from tokengym.sdk.templates.tokenizer.loading import load_template
from tokengym.sdk.types import Generation, Query, Request

if TYPE_CHECKING:
    import torch


class HostedKeywords(SamplingKeywords, total=False):
    timeout: float | None
    retries: int


class TokenKeywords(HostedKeywords, total=False):
    tokenizer: Any
    chat_template: str | os.PathLike[str] | None
    tool_format: str | None
    history: History
    thinking: bool | None
    thinking_budget: int | None
    routed_experts: bool
    processor_options: Mapping[str, Any] | None


class HostedOptions(SamplingOptions, kw_only=True):
    """The keyword arguments of `Policy.openai`. Every other policy with a model takes them too."""

    timeout: Seconds | None = 600.0
    """The most seconds to wait for one generation."""
    retries: Annotated[int, Meta(ge=0)] = 4
    """How many times to try again after a timeout, an abort, an overload or a lost connection."""


class TokenOptions(HostedOptions, kw_only=True):
    """The keyword arguments of the policies that record tokens, such as `Policy.vllm` and `Policy.local`."""

    tokenizer: Any = None
    """The tokenizer's name or folder, or a loaded tokenizer or processor. By default it is the model's."""
    chat_template: str | None = None
    """The chat template, as a file or as its text. By default it is the tokenizer's."""
    tool_format: str | None = None
    """How tool calls are written: a format's name, or `teach:NAME`. By default it is found from the template."""
    history: History = "append"
    """How earlier turns enter a prompt. `append` keeps their exact tokens, and `template` renders them again. `strict`
    appends, but raises if the template would have given other text."""
    thinking: bool | None = None
    """Switches reasoning on or off. By default the template decides."""
    thinking_budget: Count | None = None
    """After this many tokens of a turn, open reasoning is closed with untrained tokens. By default there is no
    limit."""
    routed_experts: bool = False
    """Record which experts a mixture-of-experts model ran for each token."""
    processor_options: dict[str, Any] | None = None
    """Settings of the model's image processor, such as `{"do_image_splitting": false}`. A server needs the same."""


class Policy:
    """The model that plays, with its sampling settings. Most are made by a method such as `vllm` or `local`."""

    _completer: Completer
    _defaults: RunSettings

    def __init__(self, engine: Any, *, model: str | None = None, **keywords: Unpack[TokenKeywords]) -> None:
        """Make a policy from your own engine, which is any object with `async def generate(request) -> Generation`."""
        options = read_options(TokenOptions, keywords)
        named_format(options.tool_format)
        completer = TokenCompleter(
            Sampler(_as_engine(engine), timeout=options.timeout, retries=options.retries),
            model,
            options.tokenizer,
            load_template(options.chat_template),
            options.tool_format,
            options.history,
            options.thinking,
            options.thinking_budget,
            options.routed_experts,
            options.processor_options,
        )
        self._set_up(completer, options)

    @classmethod
    def vllm(
        cls,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        workers: Sequence[str] | None = None,
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """Make a policy that samples from a vLLM server, or from a router in front of several.

        `model` defaults to the server's only one. `api_key` and `headers` go with each request. Weight updates go to
        the URLs in `workers`, which by default are the server itself, or those that the router lists.
        """
        return cls(VllmEngine(url, model=model, api_key=api_key, headers=headers, workers=workers), **keywords)

    @classmethod
    def sglang(
        cls,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        workers: Sequence[str] | None = None,
        admin_api_key: str | None = None,
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """Make a policy that samples from an SGLang server, or from a router in front of several.

        The arguments are those of `vllm`. Weight updates also need the servers' `admin_api_key`, which defaults to
        SGLANG_ADMIN_API_KEY.
        """
        engine = SglangEngine(
            url,
            model=model,
            api_key=api_key,
            headers=headers,
            workers=workers,
            admin_api_key=admin_api_key,
            model_files=keywords.get("tokenizer"),
        )
        return cls(engine, **keywords)

    @classmethod
    def dynamo(
        cls,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        discovery_url: str | Sequence[str] | None = None,
        allow_missing_stop_token: bool = False,
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """Make a policy that samples from a Dynamo frontend.

        Weight updates and versions need `discovery_url`, the frontend's address at DYN_RL_PORT.
        `allow_missing_stop_token` trusts a reply that says `stop` but has no stop token, which may have been cancelled.
        """
        engine = DynamoEngine(
            url,
            model=model,
            api_key=api_key,
            headers=headers,
            discovery_url=discovery_url,
            allow_missing_stop_token=allow_missing_stop_token,
        )
        return cls(engine, **keywords)

    @classmethod
    def openai(
        cls,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        **keywords: Unpack[HostedKeywords],
    ) -> Self:
        """Make a policy that asks an OpenAI-compatible chat API.

        Its records have no tokens, so it is for evaluation.
        """
        options = read_options(HostedOptions, keywords)
        from tokengym.sdk.policies.hosted import HostedCompleter

        completer = HostedCompleter(
            url, model=model, api_key=api_key, headers=headers, timeout=options.timeout, retries=options.retries
        )
        return cls._of(completer, options)

    @classmethod
    def local(
        cls,
        model: "str | os.PathLike[str] | torch.nn.Module",
        *,
        device: str | None = None,
        dtype: "str | torch.dtype | None" = None,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        logprob_mode: Literal["raw", "processed"] = "processed",
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """Make a policy that runs a transformers model in this process.

        `model` is a name, a folder, or the live module that you are training. `device` and `dtype` say how to load a
        name or a folder. At most `max_batch` requests run at once. The KV cache holds `cache_tokens` tokens, which by
        default is what fits in 4 GiB on a CPU, or in half of a GPU's free memory. `logprob_mode` says whether logprobs
        are taken before (`raw`) or after (`processed`) temperature, top-p and top-k.
        """
        require_extra("local", "torch")
        from tokengym.sdk.engines.local import LocalEngine

        keywords.setdefault("timeout", None)  # a queue on a CPU is slow, not down
        engine = LocalEngine(
            model, device=device, dtype=dtype, max_batch=max_batch, cache_tokens=cache_tokens, logprob_mode=logprob_mode
        )
        return cls(engine, **keywords)

    @classmethod
    def solver(cls) -> Self:
        """Make a policy that plays the environment's own `solve` method. Its records have messages, and no tokens."""
        return cls._of(SolverCompleter(), SamplingOptions())

    @property
    def weight_step(self) -> int:
        """How many weight updates this policy has made. Each span of a record has the step that sampled it."""
        return sampler_of(self).weights.step

    async def chat(
        self, messages: Sequence[Message], *, schema: dict[str, Any] | None = None, **sampling: Unpack[SamplingKeywords]
    ) -> Reply:
        """Return one reply outside any episode, such as a judge's verdict. Its content obeys the JSON `schema`."""
        completer, session = self._completer, secrets.token_hex(16)
        query = replace(Query.of(None, messages, []), schema=schema, needs_kept=False)
        with spawned.UNOWNED:
            async with completer.running_once(settings_of(self, read_options(SamplingOptions, sampling))) as settings:
                try:
                    completion = await completer.complete(query, settings, secrets.randbits(63), session)
                except LimitReached as limit:
                    limit.episode_key = session  # so that an agent which asked is not taken to have run into its own
                    raise
                finally:
                    completer.release(session)
        return replace(completion.reply, cut_off=bool(completion.cut_off))

    def score(self, episodes: Iterable[Trajectory], *, top_k: int = 0, tokenizer: Any = None) -> Batch:
        """Score another model's sampled tokens as a teacher, and return the episodes with those scores.

        `top_k` also asks for that many of this model's likeliest tokens in each place. `tokenizer` is that of the
        model which played, where the one that its records name cannot be loaded here.
        """
        return background.run(self.ascore(episodes, top_k=top_k, tokenizer=tokenizer))

    async def ascore(self, episodes: Iterable[Trajectory], *, top_k: int = 0, tokenizer: Any = None) -> Batch:
        """The async twin of `score`."""
        return Batch(await score_saved(self._completer, list(episodes), top_k, tokenizer))

    def update_weights(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check: bool = True,
        timeout: float | None = 600.0,
    ) -> None:
        """Pause every worker, load the folder, clear the prefix cache, set the version and resume. Episodes wait.

        `version` defaults to the folder's name. `check=False` is for a folder that only the workers can see.
        `timeout` bounds each step on each worker, and each wait for a rollout's worker process or a turn in flight.
        """
        update = Update(sampler_of(self), version, timeout)
        update.run(update.from_folder(path, check))

    async def aupdate_weights(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check: bool = True,
        timeout: float | None = 600.0,
    ) -> None:
        """The async twin of `update_weights`."""
        await Update(sampler_of(self), version, timeout).from_folder(path, check)

    def load_adapter(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check: bool = True,
        timeout: float | None = 600.0,
    ) -> None:
        """Load a LoRA adapter on every worker, and sample all later turns from it. Episodes do not wait.

        It returns once the turns on the last adapter have ended, and that one is unloaded. Keep the folder as it is
        until the next call returns, since a worker may read it again. The arguments are those of `update_weights`.
        """
        update = Update(sampler_of(self), version, timeout)
        update.run(update.from_adapter(path, check))

    async def aload_adapter(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check: bool = True,
        timeout: float | None = 600.0,
    ) -> None:
        """The async twin of `load_adapter`."""
        await Update(sampler_of(self), version, timeout).from_adapter(path, check)

    def paused(
        self, *, version: str | int | None = None, timeout: float | None = 600.0
    ) -> AbstractContextManager[None]:
        """Pause the workers for a `with` block, in which you change their weights yourself.

        The caches are then cleared, `version` is set and the workers resume. If the block raises, they stay paused.
        """
        return Update(sampler_of(self), version, timeout).paused()

    def apaused(
        self, *, version: str | int | None = None, timeout: float | None = 600.0
    ) -> AbstractAsyncContextManager[None]:
        """The async twin of `paused`."""
        return Update(sampler_of(self), version, timeout).apaused()

    @classmethod
    def _of(cls, completer: Completer, defaults: SamplingOptions) -> Self:
        """Make a policy that has no engine, which the constructor demands."""
        policy = cls.__new__(cls)
        policy._set_up(completer, defaults)  # noqa: SLF001
        return policy

    def _set_up(self, completer: Completer, defaults: SamplingOptions) -> None:
        self._completer, self._defaults = completer, defaults.over(RunSettings())


def completer_of(policy: Policy) -> Completer:
    """Return what answers a policy's queries."""
    return policy._completer  # noqa: SLF001


def sampler_of(policy: Policy) -> Sampler:
    """Return what talks to a policy's engine, or refuse a policy that has none."""
    if not isinstance(completer := completer_of(policy), TokenCompleter):
        raise UsageError("A solver or a hosted model has no weights to update.")
    return completer.sampler


def settings_of(policy: Policy, call: SamplingOptions) -> RunSettings:
    """Return the policy's sampling values, with those of one call over them."""
    settings = policy._defaults  # noqa: SLF001
    return call.over(replace(settings, max_context=call.max_context or settings.max_context))


class _DuckEngine(Engine):
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await self._engine.generate(request)
        return generation


def _as_engine(engine: Any) -> Engine:
    if isinstance(engine, Engine):
        return engine
    if not callable(getattr(engine, "generate", None)):
        raise UsageError(
            f"{type(engine).__name__} is no engine: it needs `async def generate(request) -> Generation`. "
            "For a server or a model, use Policy.vllm(url), .sglang(url), .dynamo(url) or .local(model)."
        )
    return _DuckEngine(engine)
