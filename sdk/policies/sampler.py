"""Asks an engine for one generation, with a timeout and bounded retries, and passes on only what can be trusted.

Time and tries lost to a weight update are not counted, and a turn that one aborts goes on from its sampled tokens.
"""

import asyncio
import logging
import math
import os
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokengym.environments.core.deadline import Deadline
from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, TokengymError
from tokengym.sdk.engines.base import Aborted, Engine, EngineInfo, Feature, ScoreRequest, joined, one_span, rest_of
from tokengym.sdk.engines.shared_question import SharedQuestion
from tokengym.sdk.http.retrying import Backoff
from tokengym.sdk.policies.weights.status import WeightStatus
from tokengym.sdk.templates.tokenizer.loading import load_placeholder_tokens, load_stop_tokens
from tokengym.sdk.types import NOT_FINITE, Generation, LogprobMode, Request, Sampling, Scores, WeightSpan, derive_seed

_OUTSIDE_PAUSE_POLL_SECONDS = 0.5
_LONGEST_OUTSIDE_PAUSE_SECONDS = 1800.0
_PATIENCE_SECONDS = 60.0
_ROUNDING = 1e-3
_log = logging.getLogger("tokengym")


class Adapter(NamedTuple):
    """A LoRA adapter that the engine's workers have loaded."""

    name: str
    """New at each load, so that no prefix that another adapter cached can serve this one."""
    version: str


class Sampler:
    """Stands between a policy and its engine. It retries, checks each answer, and labels it with its weights."""

    def __init__(self, engine: Engine, *, timeout: float | None, retries: int) -> None:
        self.engine = engine
        self.timeout = timeout
        self.retries = retries
        self.weights = WeightStatus()
        self.adapter: Adapter | None = None
        self.reports_versions = engine.reports_versions
        """What the engine claims, until a generation shows otherwise."""
        self._is_paused = SharedQuestion(engine.is_paused)
        self._probed_mode: LogprobMode = "unknown"
        self._waiting = 0
        self._model_tokens: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._features: set[Feature] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        try:
            await asyncio.wait_for(self.weights.wait(), _PATIENCE_SECONDS)
        except TimeoutError:
            _log.warning("This rollout is waiting for a weight update. Inside `policy.paused()`, it would never start.")
            await self.weights.wait()
        async with self.engine.running() as info:
            if info.tokenizer and self.engine.name != "local":
                self.weights.checker.note_folder(info.tokenizer)
            yield info

    async def generate(self, request: Request) -> Generation:
        """Return one checked generation, after any weight update that is going on."""
        weights, backoff = self.weights, None
        while True:
            if weights.resumed is not None or weights.fault:
                await weights.wait()
            updates, adapter = weights.updates, self.adapter
            try:
                return await self._attempt(request)
            except EngineError as error:
                if self.adapter != adapter:
                    continue  # it may have been unloaded on the way
                if not isinstance(error, EngineUnavailable):
                    raise
                if weights.updates != updates or weights.resumed or weights.fault or await self._sit_out_pause():
                    # A grammar cannot begin in the middle of its text, so such a request starts again.
                    if isinstance(error, Aborted) and error.generation and request.schema is None:
                        return await self._go_on(request, error.generation)
                    continue
                backoff = backoff or Backoff(0.25, retries=self.retries)
                if not await backoff.wait(error.retry_after):
                    raise

    async def _go_on(self, request: Request, begun: Generation) -> Generation:
        """Sample the rest of a generation that a weight update aborted."""
        ids, count = begun.token_ids, len(begun.token_ids)
        if ids[-1] in request.stop_token_ids or count == request.max_tokens:
            return replace(begun, finish_reason="stop" if ids[-1] in request.stop_token_ids else "length")
        try:
            rest = await self.generate(replace(rest_of(request, begun), seed=derive_seed(request.seed, count)))
        except ContextOverflow:
            return replace(begun, finish_reason="length")
        if (begun.kept is None) != (rest.kept is None):  # their logprobs are of two kinds, so the turn starts again
            return await self.generate(request)
        return joined(begun, rest)

    async def require(self, feature: Feature) -> None:
        """Raise Unsupported unless the engine has this feature. It is asked until it has said yes."""
        if feature not in self._features:
            await self.engine.require(feature)
            self._features.add(feature)

    async def score(self, request: ScoreRequest) -> Scores:
        """Have the engine score another model's tokens, with the timeout and retries of a generation."""
        backoff = Backoff(0.25, retries=self.retries)
        while True:
            await self.weights.wait()
            try:
                with (deadline := Deadline(self.timeout)):
                    scores = await self.engine.score(replace(request, adapter=self.adapter and self.adapter.name))
            except Exception as error:
                failure = self._failure(error, deadline)
                if not (isinstance(failure, EngineUnavailable) and await backoff.wait(failure.retry_after)):
                    raise failure from failure.__cause__
            else:
                return _checked_scores(scores, request)

    async def logprob_mode(
        self, info: EngineInfo, sampling: Sampling, encode: Callable[[str], list[int]]
    ) -> LogprobMode:
        """Find which kind of logprobs the engine gives under `sampling`. `encode` turns text into its IDs."""
        if not sampling.changes_logprobs:
            return "raw"  # nothing is processed, so the two modes agree
        if info.logprob_mode != "unknown":
            return info.logprob_mode
        if self._probed_mode == "unknown" and self.engine.probe_logprob_mode:
            with suppress(EngineError):
                self._probed_mode = "processed" if await self._processes(encode("a, 7 or the")) else "raw"
        is_half_processed = not self.engine.truncates_logprobs and (sampling.top_p < 1 or sampling.top_k > 0)
        return "unknown" if self._probed_mode == "processed" and is_half_processed else self._probed_mode

    async def _processes(self, prompt_ids: list[int]) -> bool:
        """Tell whether logprobs are processed: then the one token that top_k=1 or a low temperature leaves is sure."""
        probe = Request(prompt_ids=prompt_ids, max_tokens=1, sampling=Sampling(top_k=1), needs_kept=False)
        (likeliest,) = (await self.generate(probe)).logprobs
        if self.engine.truncates_logprobs:
            return likeliest > -1e-6
        (cold,) = (await self.generate(replace(probe, sampling=Sampling(temperature=0.01)))).logprobs
        return cold > 0.9 * likeliest  # not quite 0, since tokens may tie

    def model_tokens(self, info: EngineInfo, tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the tokens at which a server would stop this model unasked, and those that stand for an image.

        They are kept, since a copy of the policy on another machine may not see the model's files.
        """
        if self._model_tokens is None:
            places = {getattr(tokenizer, "name_or_path", ""), *filter(os.path.isdir, [info.tokenizer or ""])} - {""}
            stops = (id_ for place in places for id_ in load_stop_tokens(place))
            placeholders = (id_ for place in places for id_ in load_placeholder_tokens(place))
            self._model_tokens = (*info.stop_token_ids, *stops), (*info.placeholder_ids, *placeholders)
        return self._model_tokens

    def _failure(self, error: Exception, deadline: Deadline) -> TokengymError:
        """Return what an engine raised as one of our errors, which says whether another try may help."""
        if isinstance(error, TokengymError):
            return error
        if deadline.expired:
            return EngineUnavailable(
                f"The engine gave no reply in {self.timeout or 0:g} s. Check its load, or raise `timeout`."
            )
        kind = EngineUnavailable if isinstance(error, ConnectionError | TimeoutError) else EngineError
        failure = kind(f"The engine raised {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure

    async def _attempt(self, request: Request) -> Generation:
        """Ask the engine once, within the timeout."""
        weights, deadline = self.weights, Deadline(self.timeout)
        weights.in_flight[deadline] = deadline.loop
        try:
            if weights.resumed is not None:
                raise EngineUnavailable("A weight update began.")
            before, step, adapter, aborted = weights.version, weights.step, self.adapter, ""
            if adapter and not request.adapter:
                request = replace(request, adapter=adapter.name)
            with deadline:
                try:
                    generation = await self.engine.generate(request)
                except Aborted as error:
                    if error.generation is None:
                        raise
                    generation, aborted = error.generation, str(error)
            after = weights.version
        except Exception as error:
            failure = self._failure(error, deadline)
            raise failure from failure.__cause__
        finally:
            del weights.in_flight[deadline]
        _check(generation, request)
        spans, count = generation.weight_versions, len(generation.token_ids)
        if request.adapter:
            version = adapter.version if adapter else None
            spans = [WeightSpan(version, 0, count, step)]
        elif spans:
            spans = [replace(span, step=self._step_of(span.version, step)) for span in spans]
        else:
            self.reports_versions = False
            spans = [replace(span, step=step) for span in one_span(before, before if aborted else after, count)]
        generation = replace(generation, weight_versions=spans)
        if generation.finish_reason == "abort":
            raise Aborted(aborted or "The engine did not finish the generation: 'abort'.", generation)
        return generation

    def _step_of(self, version: str | None, began: int) -> int:
        """Return the oldest step that tokens of this version can be from, in a request that was sent at `began`."""
        weights = self.weights
        if began == weights.step:
            if weights.resumed is None:
                weights.versions[began] = version
            return began
        steps = range(began, weights.step + 1)
        return next((step for step in steps if version and weights.versions.get(step) == version), began)

    async def _sit_out_pause(self) -> bool:
        """Wait while another process has the engine paused, and say whether one had."""
        try:
            # A hung server must not take much longer to give up on than `timeout` says.
            async with asyncio.timeout(min(max(self.timeout or math.inf, 1), _PATIENCE_SECONDS)):
                if not await self._is_paused():
                    return False
        except TimeoutError:
            return False
        if not self._waiting:
            _log.warning("Waiting for %s, which is paused.", self.engine)
        self._waiting += 1
        try:
            async with asyncio.timeout(_LONGEST_OUTSIDE_PAUSE_SECONDS):
                while not self.weights.fault and await self._is_paused():
                    await asyncio.sleep(_OUTSIDE_PAUSE_POLL_SECONDS)
        except TimeoutError:
            raise EngineError(
                f"{self.engine} has been paused for {_LONGEST_OUTSIDE_PAUSE_SECONDS / 60:g} minutes. "
                "Look for a weight update that failed; one that succeeds resumes it."
            ) from None
        finally:
            self._waiting -= 1
        return True


def _check(generation: Generation, request: Request) -> None:
    if not isinstance(generation, Generation):
        raise EngineError(f"An engine must return a Generation, not {type(generation).__name__}.")
    ids, logprobs = generation.token_ids, generation.logprobs
    if generation.finish_reason not in ("stop", "length") and not (generation.finish_reason == "abort" and ids):
        raise EngineUnavailable(f"The engine did not finish the generation: {generation.finish_reason!r}.")
    if not (isinstance(ids, list) and isinstance(logprobs, list)):
        raise EngineError("An engine must return its IDs and logprobs as lists; call .tolist() on an array.")
    if not 0 < len(ids) <= request.max_tokens:
        raise EngineError(f"The engine returned {len(ids)} tokens when asked for 1 to {request.max_tokens}.")
    if len(logprobs) != len(ids):
        raise EngineError(f"The engine returned {len(ids)} token IDs but {len(logprobs)} logprobs.")
    try:
        array("I", ids)
    except OverflowError:
        raise EngineError(f"The engine returned the token ID {min(ids) if min(ids) < 0 else max(ids)}.") from None
    if not math.isfinite(total := sum(logprobs)) or (total < NOT_FINITE / 2 and min(logprobs) <= NOT_FINITE):
        raise EngineError("The engine returned a logprob that is not finite. Check the weights and their precision.")
    if max(logprobs) > _ROUNDING:
        raise EngineError("The engine returned a logprob above 0. Check that it is not set to return logits.")
    if (kept := generation.kept) is not None and (
        len(kept) != len(ids) or not all(each is None or id_ in each for id_, each in zip(ids, kept, strict=True))
    ):
        raise EngineError("The engine's kept sets do not hold the tokens that it sampled.")
    if request.routed_experts_from is not None:
        _check_experts(generation, len(request.prompt_ids) + len(ids) - 1 - request.routed_experts_from)
    if spans := generation.weight_versions:
        covered = 0
        for span in spans:
            covered = span.end if span.start == covered >= 0 else -1
        if covered != len(ids):
            raise EngineError(f"The engine's weight versions do not cover its {len(ids)} tokens: {spans}.")


def _checked_scores(scores: Scores, request: ScoreRequest) -> Scores:
    count = len(request.token_ids) - request.start
    if len(scores.logprobs) != count:
        raise EngineError(f"The engine scored {len(scores.logprobs)} tokens when asked for {count}.")
    if not all(NOT_FINITE < logprob <= _ROUNDING for logprob in scores.logprobs):
        raise EngineError(
            "The engine gave a score that is not a finite logprob. Check the weights and their precision."
        )
    for rows in (scores.top_ids, scores.top_logprobs) if request.top_k else ():
        if list(map(len, rows)) != [request.top_k] * count:
            raise EngineError(f"The engine did not give its top {request.top_k} for each of {count} tokens.")
    return scores


def _check_experts(generation: Generation, rows: int) -> None:
    experts = generation.routed_experts
    if experts is None:
        problem = (
            "no routed experts. `routed_experts` needs a mixture-of-experts model, "
            "on vLLM or SGLang with --enable-return-routed-experts."
        )
    elif not (isinstance(experts, np.ndarray) and experts.ndim == 3 and experts.dtype.kind in "iu"):
        problem = "routed experts that are not a NumPy array of integers, [token, layer, k]."
    elif len(experts) != rows:
        problem = f"the routed experts of {len(experts)} tokens, and not of {rows}."
    elif experts.min(initial=0) < -1 or experts.max(initial=0) >= 2**15:
        problem = f"routed experts from {experts.min()} to {experts.max()}."
    else:
        return
    # An abort may lose them, and then the turn starts again.
    raise (EngineUnavailable if generation.finish_reason == "abort" else EngineError)(f"The engine returned {problem}")
