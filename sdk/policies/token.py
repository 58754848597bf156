"""The policy that plays through a token engine. It renders a query, has the engine sample, and parses the result."""

import asyncio
import math
import warnings
from array import array
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokengym.environments.core.messages import DecodedReply, Message, text_of
from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, UsageError
from tokengym.sdk.engines.base import EngineInfo
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS, Completer
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.records.trajectory import History, RunSettings
from tokengym.sdk.seeds import derive_seed
from tokengym.sdk.templates import ChatFormat, Renderer, RenderState
from tokengym.sdk.templates.stops import cut_reply, stop_at
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer
from tokengym.sdk.templates.unparsed import decode_turn
from tokengym.sdk.types import Completion, Generation, LogprobMode, Prompt, Query, Request, Routing, Sampling, Span

_CHUNK = 32_768
_LISTS_KEPT = 3
"""For how many of an episode's conversations, such as those of two seats, a list of IDs is kept."""


class _Part(NamedTuple):
    """What one request to the engine added to a turn. A turn has two if a thinking budget closed its reasoning."""

    state: RenderState
    generation: Generation
    start: int
    """Where its tokens begin in the state's prompt."""
    stop_text: str
    """The text from a stop string on, if one ended it."""
    has_stopped: bool
    is_cut_off: bool

    @property
    def kept(self) -> int:
        return self.state.prompt.length - self.start


@dataclass(eq=False)
class TokenCompleter(Completer):
    sampler: Sampler
    model: str | None
    tokenizer: Any
    chat_template: str | None
    tool_format: str | None
    history: History
    thinking: bool | None
    thinking_budget: int | None
    routed_experts: bool = False

    exact = True

    def __post_init__(self) -> None:
        self._renderer: Renderer | None = None
        self._info = EngineInfo()
        self._latest_ids: dict[str, list[tuple[Prompt, list[int]]]] = {}
        """Each session's latest prompts as lists. The next turn adds to one, and need not build a long list again."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy on another machine gets the tokenizer itself, which it may be unable to load, and no caches."""
        tokenizer = self.chat_format.tokenizer if self._renderer else self.tokenizer
        return vars(self) | {"tokenizer": tokenizer, "_renderer": None, "_latest_ids": {}}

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
                self._renderer = Renderer(await asyncio.to_thread(self._load_chat_format, info))
            self._info = info
            if settings.sampling and (settings.sampling.top_p < 1 or settings.sampling.top_k):
                warnings.warn(
                    "With top_p or top_k, tokens do not come from the model's own distribution, so a policy gradient "
                    "on them is biased, and processed logprobs are renormalised. Leave both off for training.",
                    stacklevel=1,
                )
            yield replace(self._filled(settings), logprob_mode=await self.logprob_mode(settings))

    def running_once(self, settings: RunSettings) -> AbstractAsyncContextManager[RunSettings]:
        """Skip a repeated health check, or a judge would make two requests for each verdict."""
        if self._renderer and not self.sampler.engine.needs_running:
            return nullcontext(self._filled(settings))
        return self.running(settings)

    async def complete(self, query: Query, settings: RunSettings, seed: int, session: str) -> Completion:
        self.check_fits(query.messages, settings)
        state = self.render(query)
        budget, allowed = self.thinking_budget, settings.max_tokens or DEFAULT_MAX_TOKENS
        experts_from = _first_new_position(query, state.prompt) if self.routed_experts else None
        parts = [await self._sample(state, settings, min(allowed, budget or allowed), seed, session, experts_from)]
        state = parts[0].state
        if budget and parts[0].is_cut_off and parts[0].kept == budget < allowed and _room(state, settings):
            closed, seed = self.renderer.close_reasoning(state), derive_seed(seed, "answer")
            after = None if experts_from is None else state.prompt.length - 1
            try:
                parts.append(await self._sample(closed, settings, allowed - budget, seed, session, after))
            except ContextOverflow:  # the reasoning stands, as a turn that was cut off
                return replace(self._completion(query, parts, settings, experts_from), cut_off="context")
        return self._completion(query, parts, settings, experts_from)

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
        self._latest_ids.pop(session, None)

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
            sampling=settings.sampling or Sampling(),
            max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
            max_context=min(filter(None, (settings.max_context, self._info.max_context)), default=None),
        )

    async def _sample(
        self, state: RenderState, settings: RunSettings, allowed: int, seed: int, session: str, experts_from: int | None
    ) -> _Part:
        """Have the engine sample after the state's prompt, in what room is left."""
        prompt = state.prompt
        if not (room := _room(state, settings)):
            raise ContextOverflow(
                f"The prompt has {prompt.length} tokens, and the context holds {settings.max_context}."
            )
        request = Request(
            prompt_ids=self._take_ids(prompt, session),
            max_tokens=int(min(allowed, room)),
            sampling=settings.sampling or Sampling(),
            seed=seed,
            stop_token_ids=self.chat_format.stop_token_ids,
            session=session,
            routed_experts_from=experts_from,
        )
        generation = await self.sampler.generate(request)
        self._latest_ids[session] = [(prompt, request.prompt_ids), *self._latest_ids.get(session, ())][:_LISTS_KEPT]
        ids = generation.token_ids
        # Whether to stop depends only on the tokens so far, so those that are kept are still the model's own sample.
        kept, stop_text = stop_at(self.chat_format, ids, settings.stop) if settings.stop else (len(ids), "")
        # The tokens decide, since servers have been seen to call a cut-off turn finished.
        has_stopped = bool(stop_text) or ids[-1] in request.stop_token_ids
        is_cut_off = not has_stopped and (generation.finish_reason == "length" or len(ids) == request.max_tokens)
        state = self.renderer.add_sampled(state, ids[:kept])
        return _Part(state, generation, prompt.length, stop_text, has_stopped, is_cut_off)

    def _take_ids(self, prompt: Prompt, session: str) -> list[int]:
        """Return the prompt's IDs, in a list that no other request is using."""
        latest = self._latest_ids.get(session, [])
        for index, (earlier, ids) in enumerate(latest):
            if prompt.extends(earlier):
                del latest[index]
                ids += prompt.ids(earlier.length)
                return ids
        return prompt.ids()

    def _completion(
        self, query: Query, parts: list[_Part], settings: RunSettings, experts_from: int | None
    ) -> Completion:
        last, logprobs = parts[-1], array("d")
        for part in parts:
            logprobs.fromlist(part.generation.logprobs[: part.kept])
        state, reply = self.renderer.parse(last.state)
        cut_reply(reply, last.stop_text)
        if query.single_call:
            del reply.calls[1:]
        # An engine that does not state its context shows it by stopping short.
        allowed = settings.max_tokens or DEFAULT_MAX_TOKENS
        is_full = len(logprobs) < allowed if not settings.max_context else not _room(state, settings)
        return Completion(
            reply,
            ("context" if is_full else "length") if last.is_cut_off else None,
            state,
            state.prompt,
            [span for part in parts for span in spans_of(part.generation, part.start, part.kept)],
            logprobs,
            parts[0].generation.cached_tokens,
            next(filter(last.stop_text.startswith, settings.stop)) if last.stop_text else None,
            not (last.has_stopped or last.is_cut_off),
            None if experts_from is None else _routing(parts, experts_from),
        )

    async def _check_routing(self) -> None:
        try:
            if self.routed_experts:
                await self.sampler.generate(Request(prompt_ids=[1, 2, 3], max_tokens=1, routed_experts_from=0))
        except EngineUnavailable:
            raise
        except EngineError as error:
            raise UsageError(str(error)) from None

    def _load_chat_format(self, info: EngineInfo) -> ChatFormat:
        chat_format = ChatFormat(
            tokenizer := self.load_tokenizer(info),
            model_stops=self.sampler.model_stops(info, tokenizer),
            chat_template=self.chat_template,
            tool_format=self.tool_format,
            history=self.history,
            thinking=self.thinking,
        )
        if self.thinking_budget:
            chat_format.check_thinking_budget()
        return chat_format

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


def _room(state: RenderState, settings: RunSettings) -> float:
    return max((settings.max_context or math.inf) - state.prompt.length, 0)


def _first_new_position(query: Query, prompt: Prompt) -> int:
    """Return the first position of a prompt whose routed experts no earlier turn has."""
    parent = query.parent
    if parent and parent.tokens and parent.routed_experts and prompt.extends(parent.tokens):
        return parent.routed_experts.end
    return 0


def _routing(parts: list[_Part], start: int) -> Routing:
    rows = [part.generation.routed_experts for part in parts if part.generation.routed_experts is not None]
    return Routing.of(start, np.concatenate(rows)[: parts[-1].state.prompt.length - 1 - start])


def spans_of(generation: Generation, start: int, kept: int) -> list[Span]:
    """Return the first `kept` tokens of a generation that begins at `start`, as a span for each weight version."""
    return [
        Span(0, start + part.start, start + min(part.end, kept), part.version, part.step)
        for part in generation.weight_versions
        if part.start < kept
    ]
