"""The policy that plays through a token engine. It renders a query, has the engine sample, and parses the result."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tokengym.environments.core.images import Image, check_image_count
from tokengym.environments.core.messages import DecodedReply, Message, images_in, text_of
from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, UsageError
from tokengym.sdk import pacing
from tokengym.sdk.engines.base import EngineInfo
from tokengym.sdk.parsers.core import function_of
from tokengym.sdk.policies import constraints
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS, Completer
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.policies.turn import IdLists, OpenTurn
from tokengym.sdk.records.trajectory import History, RunSettings
from tokengym.sdk.templates import ChatFormat, Renderer, RenderState
from tokengym.sdk.templates.renderer import decode_turn
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer
from tokengym.sdk.templates.tokenizer.processor import ImageExpander
from tokengym.sdk.types import Completion, LogprobMode, Prompt, Query, Request, Sampling

_CHUNK = 32_768


@dataclass(eq=False)
class TokenCompleter(Completer):
    """Answers queries with exact tokens. Its fields are the options of `Policy`, and `complete` is one turn."""

    sampler: Sampler
    model: str | None
    tokenizer: Any
    chat_template: str | None
    tool_format: str | None
    history: History
    thinking: bool | None
    thinking_budget: int | None
    routed_experts: bool = False
    processor_options: dict[str, Any] | None = None

    exact = True

    def __post_init__(self) -> None:
        self._renderer: Renderer | None = None
        self._info = EngineInfo()
        self._id_lists = IdLists()

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy on another machine the tokenizer itself, which it may be unable to load, and no caches."""
        tokenizer = self.chat_format.tokenizer if self._renderer and not self._has_processor else self.tokenizer
        return vars(self) | {"tokenizer": tokenizer, "_renderer": None, "_id_lists": IdLists()}

    @property
    def renderer(self) -> Renderer:
        assert self._renderer is not None, "running() loads it"
        return self._renderer

    @property
    def chat_format(self) -> ChatFormat:
        return self.renderer.chat_format

    @asynccontextmanager
    async def running(self, settings: RunSettings) -> AsyncIterator[RunSettings]:
        async with self.sampler.running() as info:
            if self._renderer is None:
                await self._check_routing()
                self._renderer = await asyncio.to_thread(self._load_renderer, info)
            self._info = info
            yield replace(self._filled(settings), logprob_mode=await self.logprob_mode(settings))

    def running_once(self, settings: RunSettings) -> AbstractAsyncContextManager[RunSettings]:
        """Skip a repeated health check, or a judge would make two requests for each verdict."""
        if self._renderer and not self.sampler.engine.needs_running:
            return nullcontext(self._filled(settings))
        return self.running(settings)

    async def complete(self, query: Query, settings: RunSettings, seed: int, session: str) -> Completion:
        if sum([len(text_of(message.get("content"))) for message in query.messages]) > pacing.LONG:
            await pacing.before_long_work()
            self.check_fits(query.messages, settings)
        if images := images_in(query.messages):
            await self._prepare(images)
        state = self.render(query)
        experts_from = _first_new_position(query, state.prompt) if self.routed_experts else None
        turn = OpenTurn(
            self.sampler, self.renderer, self._id_lists, settings, state, seed, session, experts_from, query.needs_kept
        )
        if query.schema is not None or any(function_of(tool).get("strict") for tool in query.tools):
            await constraints.sample_reply(turn, query, self.thinking_budget)
        else:
            await turn.sample_freely(self.thinking_budget)
        plain_is_exact = not turn.has_mixed_parts or await self._gives_exact_logprobs(settings)
        return turn.completion(query.single_call, plain_is_exact)

    def render(self, query: Query) -> RenderState:
        """Return the state whose prompt the model must answer."""
        renderer = self.renderer
        if query.rendered is not None:
            state: RenderState = query.rendered
        elif query.parent is None:
            state = renderer.open(query.messages, query.tools)
        else:
            state = renderer.extend(query.parent.state, query.messages)
        if query.prefill:
            state = renderer.prefill(state, query.prefill)
        return state if query.forced_call is None else renderer.begin_call(state, query.forced_call)

    def unparsed_text(self, completion: Completion, parent: Completion | None) -> DecodedReply:
        return decode_turn(self.chat_format, completion, parent)

    async def logprob_mode(self, settings: RunSettings) -> LogprobMode:
        return await self.sampler.logprob_mode(
            self._info, settings.sampling or Sampling(), self.chat_format.codec.encode
        )

    def release(self, session: str) -> None:
        self.forget_ids(session)
        self.sampler.engine.release(session)

    def forget_ids(self, session: str) -> None:
        """Free the list of a session's IDs, which takes ten times the room of its prompt."""
        self._id_lists.pop(session, None)

    def check_fits(self, messages: list[Message], settings: RunSettings) -> None:
        """Refuse a flood of text for the price of what would fit, so that it does not hold up the other episodes."""
        if limit := settings.max_context:
            texts = [text_of(message.get("content")) for message in messages if message["role"] != "assistant"]
            if sum(map(len, texts)) > _CHUNK and self._surely_exceeds(texts, limit):
                raise ContextOverflow(f"The messages are far longer than the context of {limit} tokens.")

    def _surely_exceeds(self, texts: list[str], limit: int) -> bool:
        codec, count = self.chat_format.codec, 0
        for text in map(str.strip, texts):  # as some templates do
            for start in range(0, len(text), _CHUNK):
                count += len(codec.encode(codec.controls.shield(text[start : start + _CHUNK]), continues=True))
                if count > 2 * limit:
                    return True
        return False

    def _filled(self, settings: RunSettings) -> RunSettings:
        return replace(
            settings,
            engine=self.sampler.engine.name,
            model=self.model or self._info.model,
            tokenizer=getattr(self.chat_format.tokenizer, "name_or_path", None) or None,
            template_hash=self.chat_format.template_hash,
            tool_format=self.chat_format.tool_format,
            history=self.history,
            thinking=self.thinking,
            thinking_budget=self.thinking_budget,
            routed_experts=self.routed_experts,
            processor_options=self.processor_options or {},
            sampling=settings.sampling or Sampling(),
            max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
            max_context=min(filter(None, (settings.max_context, self._info.max_context)), default=None),
        )

    @property
    def _has_processor(self) -> bool:
        return hasattr(self.tokenizer, "image_processor")

    async def _prepare(self, images: list[Image]) -> None:
        """Refuse images that the model or its engine cannot take. Run the processor off the event loop."""
        check_image_count(len(images))
        expander = self.renderer.images
        if not expander.is_ready_for(images):
            await asyncio.to_thread(lambda: list(map(expander.tokens_of, images)))
        await self.sampler.require("images")

    async def _gives_exact_logprobs(self, settings: RunSettings) -> bool:
        """Tell whether a logprob that comes with no kept set is that of the distribution which sampled its token."""
        sampling = settings.sampling or Sampling()
        if sampling.truncates or not sampling.changes_logprobs:
            return not sampling.truncates
        return await self.logprob_mode(settings) == "processed"

    async def _check_routing(self) -> None:
        try:
            if self.routed_experts:
                await self.sampler.generate(Request(prompt_ids=[1, 2, 3], max_tokens=1, routed_experts_from=0))
        except EngineUnavailable:
            raise
        except EngineError as error:
            raise UsageError(str(error)) from None

    def _load_renderer(self, info: EngineInfo) -> Renderer:
        tokenizer = self.load_tokenizer(info)
        stops, placeholders = self.sampler.model_tokens(info, tokenizer)
        chat_format = ChatFormat(
            tokenizer,
            model_stops=stops,
            placeholder_ids=placeholders,
            chat_template=self.chat_template or (self.tokenizer.chat_template if self._has_processor else None),
            tool_format=self.tool_format,
            history=self.history,
            thinking=self.thinking,
        )
        if self.thinking_budget:
            chat_format.check_thinking_budget()
        return Renderer(chat_format, self.image_expander(tokenizer))

    def image_expander(self, tokenizer: Any) -> ImageExpander:
        """Return what writes the tokens of an image, for the model whose tokenizer was loaded."""
        source = self.tokenizer if self._has_processor else getattr(tokenizer, "name_or_path", "")
        return ImageExpander(source, self.processor_options)

    def load_tokenizer(self, info: EngineInfo) -> Any:
        """Load the tokenizer that was asked for, or else that of the model which the engine says it runs."""
        if self.tokenizer is not None:
            return load_light_tokenizer(self.tokenizer)
        hint = "Name the model's tokenizer with `tokenizer` (--tokenizer)."
        if not (source := info.tokenizer or self.model or info.model):
            raise UsageError(f"The engine does not say which model it runs. {hint}")
        try:
            return load_light_tokenizer(source)
        except UsageError as error:
            raise UsageError(f"{error} {hint}") from None


def _first_new_position(query: Query, prompt: Prompt) -> int:
    """Return the first position of a prompt whose routed experts no earlier turn has."""
    parent = query.parent
    if parent and parent.tokens and parent.routed_experts and prompt.extends(parent.tokens):
        return parent.routed_experts.end
    return 0
