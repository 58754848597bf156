"""A turn while it is being sampled. Most take one request, but a thinking budget or a schema adds more."""

import math
from array import array
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tokengym.errors import ContextOverflow
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.templates import Renderer, RenderState
from tokengym.sdk.templates.renderer import cut_reply, stop_at
from tokengym.sdk.types import Completion, Generation, KeptSets, Prompt, Request, Routing, Sampling, Span, derive_seed

_LISTS_KEPT = 3
"""For how many of an episode's conversations, such as those of two seats, a list of IDs is kept."""


class IdLists(dict[str, list[tuple[Prompt, list[int]]]]):
    """Each session's latest prompts as lists, for an engine that reads `prompt_ids`. The next turn adds to one."""

    def take(self, prompt: Prompt, session: str) -> list[int]:
        """Return the prompt's IDs, in a list that no other request is using."""
        latest = self.get(session, [])
        for index, (earlier, ids) in enumerate(latest):
            if prompt.extends(earlier):
                del latest[index]
                ids += prompt.ids(earlier.length)
                return ids
        return prompt.ids()

    def give_back(self, prompt: Prompt, session: str, ids: list[int]) -> None:
        self[session] = [(prompt, ids), *self.get(session, ())][:_LISTS_KEPT]


class _Part(NamedTuple):
    """What one request added to a turn: the first `length` tokens of a generation, at position `start`."""

    generation: Generation
    start: int
    length: int
    is_constrained: bool
    experts_from: int | None


@dataclass(eq=False, slots=True)
class OpenTurn:
    """Collects what is sampled after a prompt, and then makes the turn's `Completion`."""

    sampler: Sampler
    renderer: Renderer
    id_lists: IdLists
    settings: RunSettings
    state: RenderState
    seed: int
    session: str
    experts_from: int | None
    """The first position whose routed experts no earlier turn has, if they are wanted."""
    needs_kept: bool

    ending: Literal["stop", "length", "context", "no_stop_token"] = "stop"
    """How the latest request ended."""
    stop_text: str = ""
    """The text from a stop string on, if one ended the latest request."""
    _parts: tuple[_Part, ...] = ()
    _first: Generation | None = None

    @property
    def is_cut_off(self) -> bool:
        return self.ending in ("length", "context")

    @property
    def sampled(self) -> int:
        """How many sampled tokens the turn has."""
        return sum([part.length for part in self._parts]) if self._parts else 0

    @property
    def has_mixed_parts(self) -> bool:
        """Whether some of its tokens have kept sets, and others have none."""
        return len(self._parts) > 1 and len({part.generation.kept is None for part in self._parts}) > 1

    async def sample_freely(self, thinking_budget: int | None, until: tuple[int, ...] = ()) -> None:
        """Sample with no schema. Reasoning that is still open at the budget is closed, and the answer follows."""
        await self.sample(thinking_budget and max(thinking_budget - self.sampled, 1), until=until)
        if thinking_budget and self.ending == "length" and self.sampled >= thinking_budget:
            self.state = self.renderer.close_reasoning(self.state)
            await self.sample(until=until)

    async def sample(
        self, most: int | None = None, schema: dict[str, Any] | None = None, until: tuple[int, ...] = ()
    ) -> None:
        """Have the engine add at most `most` tokens, under `schema`. It also stops at any of the tokens `until`."""
        settings, prompt, chat_format = self.settings, self.state.prompt, self.renderer.chat_format
        left = (settings.max_tokens or DEFAULT_MAX_TOKENS) - self.sampled
        room = (settings.max_context or math.inf) - prompt.length
        if self._first:
            if room <= 0 or left <= 0:
                return self._cut_short("context" if room <= 0 else "length")
            self.seed = derive_seed(self.seed, "answer")
        elif room <= 0:
            limit = settings.max_context
            raise ContextOverflow(f"The prompt has {prompt.length} tokens, and the context holds {limit}.")
        ids = None if self.sampler.engine.sends_json else self.id_lists.take(prompt, self.session)
        request = Request(
            prompt_ids=prompt if ids is None else ids,  # type: ignore[arg-type]
            max_tokens=int(min(left, room, most or left)),
            sampling=settings.sampling or Sampling(),
            seed=self.seed,
            stop_token_ids=chat_format.stop_token_ids + chat_format.placeholder_ids + until,
            session=self.session,
            routed_experts_from=self._next_experts_from(),
            images=prompt.images,
            vision=self.renderer.images.vision if prompt.images else None,
            schema=schema,
            needs_kept=self.needs_kept,
            tokenizer=None if schema is None else chat_format.tokenizer.backend_tokenizer,
        )
        try:
            generation = await self.sampler.generate(request)
        except ContextOverflow:
            if not self._first:
                raise
            return self._cut_short("context")
        self._first = self._first or generation
        if ids is not None and len(ids) == prompt.length:  # An engine may have added to the list that it was lent.
            self.id_lists.give_back(prompt, self.session, ids)
        return self._add(request, generation, room)

    def rewind(self, length: int) -> None:
        """Keep only the turn's first `length` tokens. Those that stay are still the model's own sample."""
        self.state = self.renderer.rewind(self.state, length)
        end = self.state.prompt.length
        self._parts = tuple(
            part._replace(length=min(part.length, end - part.start)) for part in self._parts if part.start < end
        )
        self.ending, self.stop_text = "stop", ""

    def completion(self, single_call: bool, plain_is_exact: bool = True) -> Completion:
        """End the turn, and parse it.

        `plain_is_exact` says that logprobs with no kept set are those of the distribution that sampled. If they are
        not, they cannot stand in one turn beside logprobs that are, so the tokens with kept sets go untrained.
        """
        state, reply = self.renderer.parse(self.state)
        cut_reply(reply, self.stop_text)
        if single_call:
            del reply.calls[1:]
        trained: list[_Part] = []
        spans: list[Span] = []
        untrained: list[Span] = []
        logprobs = array("d")
        for part in self._parts:
            if not part.is_constrained if part.generation.kept is None else plain_is_exact:
                trained.append(part)
                spans += spans_of(part.generation, part.start, part.length)
                logprobs.fromlist(part.generation.logprobs[: part.length])
            else:
                untrained += spans_of(part.generation, part.start, part.length)
        return Completion(
            reply,
            self.ending if self.ending in ("length", "context") else None,
            state,
            state.prompt,
            spans,
            logprobs,
            self._first.cached_tokens if self._first else None,
            next(filter(self.stop_text.startswith, self.settings.stop)) if self.stop_text else None,
            self.ending == "no_stop_token",
            None if self.experts_from is None else _routing(self._parts),
            _kept_sets(trained),
            untrained,
            self.renderer.images.vision if state.prompt.images else None,
            self._parts[0].start if self._parts else state.prompt.length,
        )

    def _add(self, request: Request, generation: Generation, room: float) -> None:
        chat_format, ids, stops = self.renderer.chat_format, generation.token_ids, self.settings.stop
        if placeholders := chat_format.placeholder_ids:
            # A trainer would look for an image in that place. So the turn ends before it, as at a stop token.
            ids = ids[: next((index for index, id_ in enumerate(ids) if id_ in placeholders), len(ids))]
        # Whether to stop depends only on the tokens so far, so those that are kept are still the model's own sample.
        applies = stops and request.schema is None
        length, self.stop_text = stop_at(chat_format, ids, stops) if applies else (len(ids), "")
        # The tokens decide, since servers have been seen to call a cut-off turn finished.
        if self.stop_text or (ids and ids[-1] in request.stop_token_ids):
            self.ending = "stop"
        elif length < len(generation.token_ids) or (
            generation.finish_reason != "length" and length < request.max_tokens
        ):
            self.ending = "no_stop_token"
        else:  # An engine that does not state its context shows it by stopping short.
            is_full = length >= room if self.settings.max_context else length < request.max_tokens
            self.ending = "context" if is_full else "length"
        start, is_constrained = self.state.prompt.length, request.schema is not None
        self._parts += (_Part(generation, start, length, is_constrained, request.routed_experts_from),)
        self.state = self.renderer.add_sampled(self.state, ids[:length])

    def _cut_short(self, ending: Literal["length", "context"]) -> None:
        """End the turn with its last sampled token, since there is no room to go on."""
        if self._parts:
            self.rewind(self._parts[-1].start + self._parts[-1].length - self.state.turn_start)
        self.ending = ending

    def _next_experts_from(self) -> int | None:
        if self.experts_from is None or not self._parts:
            return self.experts_from
        return self._parts[-1].start + self._parts[-1].length - 1


def spans_of(generation: Generation, start: int, kept: int) -> list[Span]:
    """Return the first `kept` tokens of a generation that begins at `start`, as a span for each weight version."""
    return [
        Span(0, start + part.start, start + min(part.end, kept), part.version, part.step)
        for part in generation.weight_versions
        if part.start < kept
    ]


def _kept_sets(parts: list[_Part]) -> KeptSets | None:
    if not any([part.generation.kept for part in parts]):  # noqa: C419 - a generator costs more, on every turn
        return None
    return KeptSets.of(ids for part in parts for ids in (part.generation.kept or [None] * part.length)[: part.length])


def _routing(parts: tuple[_Part, ...]) -> Routing | None:
    rows = [
        experts[: part.start + part.length - 1 - (part.experts_from or 0)]
        for part in parts
        if (experts := part.generation.routed_experts) is not None
    ]
    return Routing.of(parts[0].experts_from or 0, np.concatenate(rows)) if rows else None
