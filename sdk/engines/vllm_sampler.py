"""What vLLM and Dynamo share, since both sample with vLLM: finding kept sets, and reading a teacher's scores.

A server with `--return-sampling-mask` reports kept sets itself, and fails any request that has no `top_k` or is
greedy. On any other server the sets are worked out from the top logprobs, where `top_k` is small enough for that.
"""

import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, Unsupported
from tokengym.sdk import http
from tokengym.sdk.engines import kept_sets
from tokengym.sdk.engines.base import Aborted, EngineInfo, ScoreRequest, joined, rest_of
from tokengym.sdk.engines.http_engine import NULL, HttpEngine
from tokengym.sdk.engines.kept_sets import TopLogprobs
from tokengym.sdk.engines.shared_question import SharedQuestion
from tokengym.sdk.types import NOT_FINITE, Generation, LogprobMode, Request, Sampling, Scores

_WHOLE_VOCABULARY = 2**30
"""A `top_k` that leaves nothing out, since vLLM lowers it to the vocabulary's size."""
_PIECE_TOKENS = 128
_LOWEST_TEMPERATURE = 0.01
"""vLLM raises any lower one to this, but for 0."""
_PROBE_LOGPROBS = 5
_MAX_LOGPROBS = re.compile(r"greater than max allowed: (\d+)")
_NO_REASON = re.compile(rb'^\s*$|"message":\s*""|"backend_status"')
_log = logging.getLogger("tokengym")


class Candidate(Struct, gc=False):
    """One of the likeliest tokens. The chat route names it as "token_id:7", and the generate route by its number."""

    logprob: float | None = None
    token_id: int | None = None
    token: str = ""


class ServerAnswer(NamedTuple):
    """A generation as the server reports it, and what else its reply says about the distribution."""

    generation: Generation
    masks: Raw = NULL
    top_logprobs: list[TopLogprobs] | None = None


class _Traits(NamedTuple):
    gives_masks: bool = False
    top_logprobs: LogprobMode = "unknown"


class _PromptLogprob(Struct, gc=False):
    logprob: float
    rank: int | None = None


class _BareFailure(EngineUnavailable):
    """The server answered 500 and gave no reason."""


class VllmSampler(HttpEngine):
    max_logprobs: int | None = None
    """The most top logprobs that the server gives, once that is known."""

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._traits: _Traits | None = None
        self._probe = SharedQuestion(self._find_traits)
        self.needs_top_k: bool | None = None
        """Whether the server fails a request that has no `top_k`. None until a reply has shown that."""
        self._check_top_k = SharedQuestion(self._find_whether_top_k_is_needed)
        self._has_warned = False

    async def ask(self, request: Request, top_logprobs: int | None = None) -> ServerAnswer:
        """Send one request as it is. With `top_logprobs`, even 0, take the route that says most about the sampler."""
        raise NotImplementedError

    async def ask_prompt_logprobs(self, request: Request, start: int, top_k: int) -> Raw:
        """Send one request, and return vLLM's `prompt_logprobs`. Those before `start` may be null."""
        raise NotImplementedError

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        self._traits = None  # the server may have been started again with other flags
        self.needs_top_k = self.needs_top_k or None
        async with super().running() as info:
            yield info

    async def generate(self, request: Request) -> Generation:
        sampling, was_known = request.sampling, self.needs_top_k
        try:
            if was_known or sampling.truncates or request.schema is not None:
                return await self._generate_beyond_plain(request)
            generation = (await self.ask(request)).generation
        except _BareFailure:
            if was_known or _is_bounded(sampling) or not await self._check_top_k():
                raise
            self.needs_top_k = True  # in a shallow copy of this engine too
            return await self._generate_beyond_plain(request)
        if not _is_bounded(sampling):
            self.needs_top_k = False
        return generation

    async def score(self, request: ScoreRequest) -> Scores:
        # vLLM must sample a token too, and every server accepts top_k=1.
        asked = Request(prompt_ids=request.token_ids, max_tokens=1, sampling=Sampling(top_k=1), session=request.session)
        asked = replace(asked, adapter=request.adapter, images=request.images, vision=request.vision)
        try:
            encoded = await self.ask_prompt_logprobs(asked, request.start, request.top_k)
        except EngineError as error:
            if limit := _MAX_LOGPROBS.search(str(error)):
                raise Unsupported(
                    f"{self} gives at most {limit[1]} top logprobs. Start it with --max-logprobs {request.top_k}."
                ) from None
            raise
        ids, entries = request.token_ids[request.start :], self.decode_field(encoded, list[Raw]) or []
        rows = [self.decode_field(entry, dict[int, _PromptLogprob]) or {} for entry in entries[request.start :]]
        if len(rows) != len(ids) or any(id_ not in row for id_, row in zip(ids, rows, strict=True)):
            raise EngineError(f"{self} did not score every token. Any proxy before it must pass `prompt_logprobs` on.")
        logprobs = [row[id_].logprob for id_, row in zip(ids, rows, strict=True)]
        tops = [sorted(row.items(), key=lambda item: (-item[1].logprob, item[1].rank or 0)) for row in rows]
        return self.checked_scores(request, logprobs, [[(id_, it.logprob) for id_, it in top] for top in tops])

    async def traits(self) -> _Traits:
        """Return what the server can say about its sampler, which one request for one token finds out."""
        return self._traits or await self._probe()

    def failure(self, response: http.Response) -> EngineError:
        error = super().failure(response)
        if response[0] == 500 and response.retry_after is None and _NO_REASON.search(response[1]):
            return _BareFailure(str(error))
        return error

    async def _generate_beyond_plain(self, request: Request) -> Generation:
        """Generate where kept sets are wanted, or where the server fails without a `top_k`."""
        sampling = request.sampling
        wants_kept = request.needs_kept and (sampling.truncates or request.schema is not None)
        if wants_kept:
            await self.traits()  # which tells whether it needs a `top_k`
        if self.needs_top_k and sampling.temperature == 0:
            # This draws the same tokens. Their logprobs are then 0, which only their kept sets can explain.
            request, wants_kept = replace(request, sampling=Sampling(top_k=1)), True
        elif self.needs_top_k and sampling.top_k == 0:
            request = replace(request, sampling=replace(sampling, top_k=_WHOLE_VOCABULARY))
        try:
            if wants_kept and request.sampling.temperature >= _LOWEST_TEMPERATURE:
                return await self._with_kept(request)
            if self.needs_top_k and not sampling.truncates and request.schema is None:
                return await self._in_pieces(request)
        except Aborted as error:
            raise Aborted(str(error)) from None  # the tokens so far lack their sets, or the earlier pieces
        return (await self.ask(request)).generation

    async def _with_kept(self, request: Request) -> Generation:
        traits = await self.traits()
        if traits.gives_masks:
            generation, masks, _ = await self.ask(request, 0)
            sets = self.decode_field(masks, list[list[int]])
            return generation if sets is None else kept_sets.with_masks(generation, sets)
        top_k = request.sampling.top_k
        if traits.top_logprobs == "unknown" or not 0 < top_k < _WHOLE_VOCABULARY:
            return (await self.ask(request)).generation
        generation, _, rows = await self._ask_for_top(request, top_k)
        if not rows or len(rows) != len(generation.token_ids):
            return generation
        if traits.top_logprobs == "processed":
            return kept_sets.from_processed_logprobs(generation, rows)
        return kept_sets.from_raw_logprobs(generation, rows, request.sampling)

    async def _ask_for_top(self, request: Request, count: int) -> ServerAnswer:
        """Ask for `count` top logprobs if the server allows it, and if it can, for one more, which shows any tie."""
        limit = self.max_logprobs
        if limit is not None and limit < count:
            return await self.ask(request, 0)
        try:
            return await self.ask(request, count if limit == count else count + 1)
        except EngineError as error:
            if not (stated := _MAX_LOGPROBS.search(str(error))) or int(stated[1]) == limit:
                raise
            self.max_logprobs = int(stated[1])
        return await self._ask_for_top(request, count)

    async def _in_pieces(self, request: Request) -> Generation:
        """Sample a few tokens at a time. The server holds the whole vocabulary for each one until its request ends."""
        if request.max_tokens > _PIECE_TOKENS and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Sampling without `top_k` or `top_p` is very slow on %s, which lists every token that it could have "
                "drawn. Set one of them, or start it without --return-sampling-mask.",
                self,
            )
        first = (await self.ask(replace(request, max_tokens=min(request.max_tokens, _PIECE_TOKENS)))).generation
        count = len(first.token_ids)
        if first.finish_reason != "length" or not _PIECE_TOKENS == count < request.max_tokens:
            return first
        try:
            return joined(first, await self._in_pieces(rest_of(request, first)))
        except ContextOverflow:
            return first

    async def _find_traits(self) -> _Traits:
        if self._traits is None:
            try:
                _, masks, rows = await self._ask_for_top(_probe(Sampling(top_k=1)), _PROBE_LOGPROBS - 1)
            except EngineUnavailable:
                raise
            except EngineError:  # a proxy may refuse top logprobs, and any other fault shows in the next request
                masks, rows = NULL, None
            mode: LogprobMode = "unknown"
            if rows and len(rows[0]) >= _PROBE_LOGPROBS - 1:
                mode = "processed" if min(rows[0].values()) <= NOT_FINITE else "raw"
            self._traits = _Traits(masks != NULL, mode)
            if masks != NULL:
                self.needs_top_k = True
        return self._traits

    async def _find_whether_top_k_is_needed(self) -> bool:
        """Tell a server that fails only without `top_k` from one that is down, or that failed once."""
        if self.needs_top_k is None:
            try:
                await self.ask(_probe(Sampling(top_k=1)))
            except EngineError:
                return False
            try:
                await self.ask(_probe(Sampling()))
                self.needs_top_k = False
            except _BareFailure:
                self.needs_top_k = True
        return bool(self.needs_top_k)


def top_logprobs_of(row: list[Candidate] | Mapping[str, float]) -> TopLogprobs:
    """Read one position's likeliest tokens in any route's form. Those that are given only as text are left out."""
    found = {}
    for candidate in row if isinstance(row, list) else [Candidate(row[token], None, token) for token in row]:
        id_, number = candidate.token_id, candidate.token.removeprefix("token_id:")
        if id_ is None and number != candidate.token and number.isdecimal():
            id_ = int(number)
        if id_ is not None:
            found[id_] = NOT_FINITE if candidate.logprob is None else candidate.logprob
    return found


def _is_bounded(sampling: Sampling) -> bool:
    """Tell whether a server that returns sampling masks accepts these values."""
    return sampling.top_k > 0 and sampling.temperature > 0


def _probe(sampling: Sampling) -> Request:
    return Request(prompt_ids=[1, 2, 3], max_tokens=1, sampling=sampling)
