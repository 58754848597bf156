"""The two kinds of work that the local engine's scheduler batches: sampling a turn, and scoring given tokens."""

import asyncio
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from tokengym.errors import ContextOverflow, EngineError, TokengymError, UsageError
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.engines.local.images import image_spans
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.runner import Sequence
from tokengym.sdk.engines.local.sampling import Mask, log_softmax, sample
from tokengym.sdk.types import Generation, Request, Scores, TokenIds

if TYPE_CHECKING:
    from tokengym.sdk.engines.local.grammar import Grammar

_MOST_RESTARTS = 16
_SCORED_LOGITS_A_STEP = 1 << 25
_MOST_SCORED_TOKENS_A_STEP = 2048
_DIVERGED = "The model's logits hold NaN or infinity: its weights may have diverged."


class EngineJob(Sequence):
    """A request in progress. The constructor checks it, so that a bad one fails alone and not with its batch."""

    def __init__(self, model: CausalLM, ids: list[int], request: Request | ScoreRequest) -> None:
        if min(ids) < 0 or max(ids) >= model.vocab_size:
            token = next(token for token in ids if not 0 <= token < model.vocab_size)
            raise EngineError(
                f"Token {token} is outside the model's vocabulary of {model.vocab_size}: is the tokenizer its own?"
            )
        images = image_spans(model, ids, request.images, request.vision) if request.images else []
        super().__init__(list(ids), request.session, images)
        self.logprobs: list[float] = []
        self._restarts = 0
        self.outcome: Generation | Scores | TokengymError | None = None
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def prepare(self) -> None:
        """Do the part of the setup that is too slow for the caller's event loop."""

    def restart(self) -> None:
        """Drop what was computed, so that the whole answer comes from one set of weights."""
        self._restarts += bool(self.logprobs)
        self.logprobs, self.outcome = [], None
        if self._restarts > _MOST_RESTARTS:
            self.outcome = EngineError("The model's weights keep changing. Change them inside `with policy.paused():`.")


class SamplingJob(EngineJob):
    def __init__(self, model: CausalLM, request: Request, max_context: int) -> None:
        ids = request.prompt_ids
        if not ids or request.max_tokens < 1:
            raise EngineError("A request needs at least one prompt token, and max_tokens of 1 or more.")
        if len(ids) >= max_context:
            raise ContextOverflow(f"A prompt of {len(ids)} tokens leaves no room in a context of {max_context}.")
        super().__init__(model, ids, request)
        self.sampling, self.seed = request.sampling, request.seed % 2**64
        self.grammar: Grammar | None = None
        self._request, self._placeholders = request, model.placeholder_ids
        self._prompt_length = len(ids)
        self._max_length = min(len(ids) + request.max_tokens, max_context)
        self._kept: list[TokenIds | None] = []
        self._sets: dict[bytes, TokenIds] = {}
        """Each different kept set is held once, since those of a schema are large and repeat."""

    def prepare(self) -> None:
        if (request := self._request).schema is not None:
            from tokengym.sdk.engines.local.grammar import Grammar

            stops = tuple(token for token in request.stop_token_ids if token not in self._placeholders)
            self.grammar = Grammar(request.schema, request.tokenizer, stops)

    def restart(self) -> None:
        super().restart()
        del self.tokens[self._prompt_length :]
        self._kept = []
        if self.grammar:
            self.grammar.restart()

    def add(self, token: int, logprob: float, kept: Mask | None) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if kept is not None:
            self._kept.append(None if kept.all() else self._ids_of(kept))
        has_stopped = token in self._request.stop_token_ids
        if not math.isfinite(logprob):
            self.outcome = EngineError(_DIVERGED)
        elif has_stopped or len(self.tokens) >= self._max_length:
            cached = min(self.cached_tokens or 0, self._prompt_length - 1)
            sampled = self.tokens[self._prompt_length :]
            reason: Any = "stop" if has_stopped else "length"
            self.outcome = Generation(sampled, self.logprobs, reason, cached, kept=self._kept or None)
        elif self.grammar:
            self.grammar.add(token)

    def _ids_of(self, kept: Mask) -> TokenIds:
        data = np.flatnonzero(kept).astype(np.int32).tobytes()
        return self._sets.setdefault(data, np.frombuffer(data, np.int32))


def sample_next(jobs: list[SamplingJob], logits: Tensor, processed: bool) -> None:
    """Add one token to each job, from its row of `logits`."""
    allowed = {}
    for row, job in enumerate(jobs):
        if job.grammar:
            try:
                allowed[row] = job.grammar.allowed(logits.shape[1])
            except EngineError as error:
                job.outcome = error
    settings, seeds = [job.sampling for job in jobs], [job.seed for job in jobs]
    tokens, logprobs, kept = sample(logits, settings, seeds, [len(job.logprobs) for job in jobs], processed, allowed)
    for row, job in enumerate(jobs):
        if job.outcome is None:
            job.add(tokens[row], logprobs[row], kept.get(row))


def scored_tokens_a_step(model: CausalLM) -> int:
    """Return how many tokens to score at once, so that memory never holds all tokens times the vocabulary."""
    return max(1, min(_MOST_SCORED_TOKENS_A_STEP, _SCORED_LOGITS_A_STEP // model.vocab_size))


class ScoringJob(EngineJob):
    """Reads its tokens a chunk at a time. `tokens` ends where the next chunk does."""

    def __init__(self, model: CausalLM, request: ScoreRequest, max_context: int) -> None:
        ids = request.token_ids
        if not 0 < request.start < len(ids):
            raise EngineError(f"Scoring must start from 1 to {len(ids) - 1}, and not at {request.start}.")
        if not 0 <= request.top_k <= model.vocab_size:
            raise UsageError(f"top_k must be from 0 to the vocabulary's {model.vocab_size}, not {request.top_k}.")
        if len(ids) > max_context:
            raise ContextOverflow(f"The {len(ids)} tokens to score do not fit in a context of {max_context}.")
        super().__init__(model, ids, request)
        self._ids, self._start, self._top_k = self.tokens, request.start, request.top_k
        self._chunk = scored_tokens_a_step(model)
        self.restart()

    def restart(self) -> None:
        super().restart()
        self._top_ids: list[list[int]] = []
        self._top_logprobs: list[list[float]] = []
        self._next_chunk()

    def add(self, logits: Tensor) -> None:
        first = self._start + len(self.logprobs)
        logprobs = log_softmax(logits.float())
        self.logprobs += logprobs[range(self.wanted), self._ids[first : first + self.wanted]].tolist()
        if self._top_k:
            values, ids = logprobs.topk(self._top_k)
            self._top_ids += ids.tolist()
            self._top_logprobs += values.tolist()
        if math.isnan(sum(self.logprobs[-self.wanted :])):
            self.outcome = EngineError(_DIVERGED)
        elif first + self.wanted == len(self._ids):
            self.outcome = Scores(self.logprobs, self._top_ids, self._top_logprobs)
        else:
            self._next_chunk()

    def _next_chunk(self) -> None:
        first = self._start + len(self.logprobs)
        self.wanted = min(self._chunk, len(self._ids) - first)
        self.tokens = self._ids[: first + self.wanted - 1]
