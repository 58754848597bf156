"""Plays through a token engine: prompt IDs from the parent's tape, and the sampled IDs back onto it, unchanged."""

import asyncio
import math
import warnings
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from tokengym.environments.contract.messages import Message, text_of
from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, UsageError
from tokengym.sdk.engines.base import EngineInfo, Generation, LogprobMode, Request, Sampling
from tokengym.sdk.episodes.tree import Context, SampledTurn, Tokens
from tokengym.sdk.models.base import DEFAULT_MAX_TOKENS, Actor
from tokengym.sdk.models.sampler import Sampler
from tokengym.sdk.models.tokenizer_loading import load_light_tokenizer
from tokengym.sdk.records.routing import routing_of
from tokengym.sdk.records.trajectory import History, RunSettings, Span, Turn
from tokengym.sdk.seeds import derive_seed
from tokengym.sdk.tokens import ChatFormat, Tape
from tokengym.sdk.tokens.stops import cut_reply, stop_at

_CHUNK = 32_768


@dataclass(eq=False)
class TokenActor(Actor):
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
        self._chat_format: ChatFormat | None = None
        self._info = EngineInfo()

    def __getstate__(self) -> dict[str, Any]:
        """A copy on another machine gets the tokenizer itself, which it may be unable to load, and no caches."""
        tokenizer = self._chat_format.tokenizer if self._chat_format else self.tokenizer
        return vars(self) | {"tokenizer": tokenizer, "_chat_format": None}

    @property
    def chat_format(self) -> ChatFormat:
        assert self._chat_format is not None, "running() loads it"
        return self._chat_format

    @asynccontextmanager
    async def running(self, settings: RunSettings) -> AsyncIterator[RunSettings]:
        async with self.sampler.running() as info:
            if self._chat_format is None:
                await self._check_routing()
                self._chat_format = await asyncio.to_thread(self._load_chat_format, info)
            self._info = info
            sampling = settings.sampling or Sampling()
            if sampling.top_p < 1 or sampling.top_k:
                warnings.warn(
                    "With top_p or top_k, tokens do not come from the model's own distribution, so a policy gradient "
                    "on them is biased, and processed logprobs are renormalised. Leave both off for training.",
                    stacklevel=1,
                )
            yield replace(
                settings,
                engine=self.sampler.engine.name,
                model=self.model or info.model,
                tokenizer=getattr(self.chat_format.tokenizer, "name_or_path", None) or None,
                template_hash=self.chat_format.template_hash,
                tool_format=self.chat_format.tool_format,
                history=self.history,
                thinking=self.thinking,
                thinking_budget=self.thinking_budget,
                routed_experts=self.routed_experts,
                sampling=sampling,
                logprob_mode=await self.logprob_mode(settings),
                max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
                max_context=min(filter(None, (settings.max_context, info.max_context)), default=None),
            )

    async def sample(self, context: Context, settings: RunSettings, seed: int) -> SampledTurn:
        self.check_fits(context._added, settings)
        tape, base = self.prompt(context)
        key, record, logprobs = context._tree.key, Turn([]), array("d")
        if self.routed_experts:
            earlier = context._parent._record.routed_experts if base and context._parent else None
            record.routed_experts = routing_of(earlier.end if earlier else 0, np.zeros((0, 0, 0)))
        budget, allowed = self.thinking_budget, settings.max_tokens or DEFAULT_MAX_TOKENS
        stop = await self._generate(tape, record, logprobs, settings, min(allowed, budget or allowed), seed, key)
        if budget and record.finish_reason == "length" and len(logprobs) == budget < allowed and _room(tape, settings):
            tape.close_reasoning()
            with suppress(ContextOverflow):  # the reasoning is on the tape, so it stands as a turn that was cut off
                seed = derive_seed(seed, "answer")
                stop = await self._generate(tape, record, logprobs, settings, allowed - budget, seed, key)
        reply = cut_reply(tape.end_turn(), stop) if stop else tape.end_turn()
        # An engine that does not state its context shows it by stopping short.
        full = not _room(tape, settings) if settings.max_context else len(logprobs) < allowed
        ids, tape.prompt_ids = tape.prompt_ids, []
        del ids[record.spans[-1].end :]
        parent = context._parent._tokens if context._parent else None
        tokens = Tokens.of(ids, logprobs, parent, extends=base is not None)
        context._tree.keep_ids(tokens, ids)
        if stop:
            record.stop = next(string for string in settings.stop if stop.startswith(string))
        return SampledTurn(context, reply, record, tokens=tokens, state=tape, context_full=full)

    async def logprob_mode(self, settings: RunSettings) -> LogprobMode:
        return await self.sampler.logprob_mode(
            self._info, settings.sampling or Sampling(), self.chat_format.codec.encode
        )

    def release(self, key: str) -> None:
        self.sampler.engine.release(key)

    def prompt(self, context: Context) -> tuple[Tape, Tokens | None]:
        """A tape that is this call's own, and the parent's tokens if the prompt begins with them."""
        parent, base = context._parent, None
        if context._tape is not None:
            tape = context._tape.fork()
        elif parent is None or parent._tokens is None:
            tape = self.chat_format.open(context._added, context.tools)
        else:
            tape = parent._state.fork()
            tape.prompt_ids = earlier = context._tree.take_ids(parent._tokens)
            tape.add_messages(context._added)
            if tape.prompt_ids is earlier or tape.prompt_ids[: len(earlier)] == earlier:
                base = parent._tokens
        if context._prefill:
            tape.prefill(context._prefill)
        if context._forced_call is not None:
            tape.begin_call(context._forced_call)
        return tape, base

    def check_fits(self, messages: list[Message], settings: RunSettings) -> None:
        """Refuses a flood of text for the price of what would fit, so that it does not hold up the other episodes."""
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

    async def _generate(
        self, tape: Tape, turn: Turn, logprobs: "array[float]", settings: RunSettings, allowed: int, seed: int, key: str
    ) -> str:
        """Sample onto the tape, in what room is left. Gives the text from a stop string on, if one ended the turn."""
        if not (room := _room(tape, settings)):
            raise ContextOverflow(
                f"The prompt has {len(tape.prompt_ids)} tokens, and the context holds {settings.max_context}."
            )
        request = Request(
            prompt_ids=tape.prompt_ids,
            max_tokens=int(min(allowed, room)),
            sampling=settings.sampling or Sampling(),
            seed=seed,
            stop_token_ids=self.chat_format.stop_token_ids,
            session=key,
            routed_experts_from=routing.end if (routing := turn.routed_experts) else None,
        )
        generation = await self.sampler.generate(request)
        ids, start = generation.token_ids, len(tape.prompt_ids)
        # Whether to stop depends only on the tokens so far, so those that are kept are still the model's own sample.
        kept, stop = stop_at(self.chat_format, ids, settings.stop) if settings.stop else (len(ids), "")
        # The tokens decide, since servers have been seen to call a cut-off turn finished.
        stopped = bool(stop) or ids[-1] in request.stop_token_ids
        cut_off = not stopped and (generation.finish_reason == "length" or len(ids) == request.max_tokens)
        if not turn.spans:
            turn.cached_tokens = generation.cached_tokens
        tape.add_sampled(ids[:kept])
        logprobs.fromlist(generation.logprobs[:kept])
        turn.spans += spans_of(generation, start, kept)
        if routing and generation.routed_experts is not None:
            rows = generation.routed_experts[: start + kept - 1 - routing.end]
            rows = np.concatenate([routing.rows(), rows]) if routing.data else rows
            turn.routed_experts = routing_of(routing.start, rows)
        turn.finish_reason = "length" if cut_off else "stop"
        turn.missing_stop_token = not stopped and not cut_off
        return stop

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
            tokenizer := self._load_tokenizer(info),
            model_stops=self.sampler.model_stops(info, tokenizer),
            chat_template=self.chat_template,
            tool_format=self.tool_format,
            history=self.history,
            thinking=self.thinking,
        )
        if self.thinking_budget:
            chat_format.check_thinking_budget()
        return chat_format

    def _load_tokenizer(self, info: EngineInfo) -> Any:
        if self.tokenizer is not None:
            return load_light_tokenizer(self.tokenizer)
        hint = "Name the model's tokenizer with `tokenizer` (--tokenizer)."
        if not (source := info.tokenizer or self.model or info.model):
            raise UsageError(f"The engine does not say which model it runs. {hint}")
        try:
            return load_light_tokenizer(source)
        except UsageError as error:
            raise UsageError(f"{error} {hint}") from None


def _room(tape: Tape, settings: RunSettings) -> float:
    return max((settings.max_context or math.inf) - len(tape.prompt_ids), 0)


def spans_of(generation: Generation, start: int, kept: int) -> list[Span]:
    """One for each version of the weights, for the first `kept` tokens of a generation that begins at `start`."""
    return [
        Span(0, start + part.start, start + min(part.end, kept), part.version, part.step)
        for part in generation.weight_versions
        if part.start < kept
    ]
