"""Asks an engine for one generation, with a timeout and bounded retries, and passes on only what can be trusted."""

import asyncio
import math
import random
import time

from tokengym.errors import EngineError, EngineUnavailable, TokengymError
from tokengym.sdk.engines.base import Engine, Generation, Request

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_ROUNDING = 1e-3
_jitter = random.Random()


class Sampler:
    def __init__(self, engine: Engine, *, timeout: float | None, retries: int) -> None:
        self.engine = engine
        self.timeout = timeout
        self.retries = retries
        self.last_success = 0.0
        """When a generation last came back, on the monotonic clock."""

    async def generate(self, request: Request) -> Generation:
        for attempt in range(self.retries):
            try:
                return await self._attempt(request)
            except EngineUnavailable:
                pause = min(_FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause * _jitter.uniform(0.75, 1.25))
        return await self._attempt(request)

    async def _attempt(self, request: Request) -> Generation:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                generation = await self.engine.generate(request)
        except TokengymError:
            raise
        except Exception as error:
            if deadline.expired():
                raise EngineUnavailable(
                    f"The engine gave no reply in {self.timeout:g} s. Check its load, or raise `timeout`."
                ) from None
            kind = EngineUnavailable if isinstance(error, ConnectionError | TimeoutError) else EngineError
            raise kind(f"The engine raised {type(error).__name__}: {error}") from error
        _check(generation, request)
        self.last_success = time.monotonic()
        return generation


def _check(generation: Generation, request: Request) -> None:
    if not isinstance(generation, Generation):
        raise EngineError(f"An engine must return a Generation, not {type(generation).__name__}.")
    ids, logprobs = generation.token_ids, generation.logprobs
    if generation.finish_reason not in ("stop", "length"):
        raise EngineUnavailable(f"The engine did not finish the generation: {generation.finish_reason!r}.")
    if not (isinstance(ids, list) and isinstance(logprobs, list)):
        raise EngineError("An engine must return its IDs and logprobs as lists; call .tolist() on an array.")
    if not 0 < len(ids) <= request.max_tokens:
        raise EngineError(f"The engine returned {len(ids)} tokens when asked for 1 to {request.max_tokens}.")
    if len(logprobs) != len(ids):
        raise EngineError(f"The engine returned {len(ids)} token IDs but {len(logprobs)} logprobs.")
    if min(ids) < 0:
        raise EngineError(f"The engine returned the token ID {min(ids)}.")
    if not math.isfinite(sum(logprobs)):
        raise EngineError("The engine returned a logprob that is not finite. Check the weights and their precision.")
    if max(logprobs) > _ROUNDING:
        raise EngineError("The engine returned a logprob above 0. Check that it is not set to return logits.")
    if spans := generation.weight_versions:
        edges = [0, *(span.end for span in spans)]
        if [span.start for span in spans] != edges[:-1] or edges[-1] != len(ids):
            raise EngineError(f"The engine's weight versions do not cover its {len(ids)} tokens: {spans}.")
