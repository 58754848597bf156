"""Who plays: a model behind a token engine, a hosted chat model, or the environment's solver.

Making a policy checks its options and does no other work; the first rollout connects and loads.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self, Unpack

from msgspec import Meta

from tokengym.errors import UsageError, require_extra
from tokengym.sdk.engines.base import Engine, Generation, Request, Sampling
from tokengym.sdk.engines.vllm import VllmEngine
from tokengym.sdk.options import Count, SamplingKeywords, SamplingOptions, Seconds, read_options
from tokengym.sdk.parsers import get_format
from tokengym.sdk.players import Actor, SolverActor
from tokengym.sdk.sampler import Sampler
from tokengym.sdk.token_actor import TokenActor
from tokengym.sdk.tokenizer_loading import load_template
from tokengym.sdk.trajectory import History, RunSettings

if TYPE_CHECKING:
    import torch


class TokenKeywords(SamplingKeywords, total=False):
    tokenizer: Any
    chat_template: str | os.PathLike[str] | None
    tool_format: str | None
    history: History
    thinking: bool | None
    thinking_budget: int | None
    timeout: float | None
    retries: int


class TokenOptions(SamplingOptions, kw_only=True):
    tokenizer: Any = None
    """A name, a folder or a tokenizer; by default the model's."""
    chat_template: str | None = None
    """A file, or the template's text; by default the tokenizer's."""
    tool_format: str | None = None
    """By default, detected from the template."""
    history: History = "append"
    thinking: bool | None = None
    """None leaves it to the template."""
    thinking_budget: Count | None = None
    """After this many tokens of a turn, open reasoning is closed with untrained tokens."""
    timeout: Seconds | None = 600.0
    """The longest wait for one generation."""
    retries: Annotated[int, Meta(ge=0)] = 4
    """Further tries after a timeout, an abort, an overload or a lost connection."""


class Policy:
    _actor: Actor
    _defaults: SamplingOptions

    def __init__(self, engine: Any, *, model: str | None = None, **keywords: Unpack[TokenKeywords]) -> None:
        """Play through anyone's engine: an object with `async def generate(request) -> Generation`."""
        options = read_options(TokenOptions, keywords)
        if options.tool_format is not None:
            get_format(options.tool_format)
        actor = TokenActor(
            Sampler(_as_engine(engine), timeout=options.timeout, retries=options.retries),
            model,
            options.tokenizer,
            load_template(options.chat_template),
            options.tool_format,
            options.history,
            options.thinking,
            options.thinking_budget,
        )
        self._use(actor, options)

    @classmethod
    def vllm(
        cls,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """A stock vLLM server."""
        return cls(VllmEngine(url, model=model, api_key=api_key, headers=headers), **keywords)

    @classmethod
    def local(
        cls,
        model: "str | os.PathLike[str] | torch.nn.Module",
        *,
        device: str | None = None,
        dtype: "str | torch.dtype | None" = None,
        **keywords: Unpack[TokenKeywords],
    ) -> Self:
        """A transformers model in this process: a name, a folder, or the live module that you are training."""
        require_extra("local", "torch")
        from tokengym.sdk.engines.local import LocalEngine

        keywords.setdefault("timeout", None)  # a queue on a CPU is slow, not down
        return cls(LocalEngine(model, device=device, dtype=dtype), **keywords)

    @classmethod
    def solver(cls) -> Self:
        """The environment's reference player. Its records hold messages, and no tokens."""
        return cls.__new__(cls)._use(SolverActor(), SamplingOptions())

    def _use(self, actor: Actor, defaults: SamplingOptions) -> Self:
        self._actor, self._defaults = actor, defaults
        self._settings(SamplingOptions())
        return self

    def _settings(self, call: SamplingOptions) -> RunSettings:
        """The policy's sampling values, under those of one call."""
        values = {
            name: value
            for options in (self._defaults, call)
            for name in SamplingOptions.__struct_fields__
            if (value := getattr(options, name)) is not None
        }
        limits = {name: values.pop(name, None) for name in ("max_tokens", "max_context")}
        return RunSettings(sampling=Sampling(**values), **limits)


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
            "For a server or a model, use Policy.vllm(url), Policy.dynamo(url) or Policy.local(model)."
        )
    return _DuckEngine(engine)
