"""Continuous batching on a thread of its own. A request joins at the next step and leaves when it is done.

Every request is answered, with its result or an error, unless its caller has cancelled it.
"""

import asyncio
import threading
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

from tokengym.errors import EngineError, TokengymError
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.engines.local.images import BadImage
from tokengym.sdk.engines.local.jobs import EngineJob, SamplingJob, ScoringJob, sample_next, scored_tokens_a_step
from tokengym.sdk.engines.local.mailbox import Mailbox
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.probe import RunnerChoice
from tokengym.sdk.engines.local.weights_watch import WeightsWatch
from tokengym.sdk.types import Request


class BatchScheduler:
    def __init__(
        self,
        model: CausalLM,
        choice: RunnerChoice,
        max_batch: int,
        *,
        on_change: Callable[[], None] | None,
        processed: bool,
    ) -> None:
        """Give `on_change` for a live module, which other code may change at any time. It is called on each change."""
        self._on_change, self._has_looked = on_change, False
        self.model, self._choice, self._max_batch = model, choice, max_batch
        self._runner, self._processed = choice.new_runner(model), processed
        self.max_context = min(model.max_context or self._runner.capacity, self._runner.capacity)
        self._watch = WeightsWatch(model.module) if on_change else None
        self._jobs: list[EngineJob] = []
        self._in_batch: dict[EngineJob, None] = {}
        self._mailbox: Mailbox[EngineJob | Callable[[], None] | None] = Mailbox()
        self._thread = threading.Thread(target=self._work, name="tokengym-local", daemon=True)
        self._thread.start()

    def submit(self, request: Request | ScoreRequest) -> "asyncio.Future[Any]":
        """Return a future for the request's `Generation` or `Scores`."""
        if isinstance(request, ScoreRequest):
            job: EngineJob = ScoringJob(self.model, request, self.max_context)
        else:
            job = SamplingJob(self.model, request, self.max_context)
        self._mailbox.send(job)
        return job.future

    def release(self, session: str) -> None:
        self._mailbox.send(lambda: self._runner.release(session))

    def forget(self) -> None:
        """Clear the cache, so that later requests use nothing that was computed before."""
        self._mailbox.send_now(self._reset)

    def stop(self) -> None:
        """Stop the thread, and return once the model is no longer in use. No request may still be waiting."""
        self._mailbox.send_now(None)
        self._thread.join()

    def _work(self) -> None:
        while self._receive():
            batch = self._next_batch()
            try:
                if batch:
                    self._step(batch)
            except BaseException as error:
                for job in batch:
                    if not isinstance(error, BadImage) or error.span in job.images:
                        job.outcome = _failure("The model's forward pass failed", error)
                self._reset()  # The pass may have left slots half written.
            self._answer()
        self._reset()

    def _receive(self) -> bool:
        """Handle all new messages, waiting for one only if there is no work. Return False if told to stop."""
        messages = self._mailbox.receive(block=not self._jobs)
        for message in messages:
            if isinstance(message, EngineJob):
                self._admit(message)
            elif message:
                message()
        return None not in messages

    def _admit(self, job: EngineJob) -> None:
        try:
            job.prepare()
            if job.images:
                self._choice.check_images(self.model, job.images[0])
        except BaseException as error:  # A panic in a Rust library is no Exception.
            job.outcome = _failure("The request could not be prepared", error)
            self._mailbox.answer(job.future.get_loop(), partial(_resolve, [job]))
        else:
            self._jobs.append(job)

    def _next_batch(self) -> list[EngineJob]:
        """Return the oldest requests that fit. One that no longer fits waits, and may have to be computed again."""
        batch: list[EngineJob] = []
        room, to_score = self._runner.capacity, scored_tokens_a_step(self.model)
        for job in self._jobs:
            if not job.future.cancelled():
                if isinstance(job, ScoringJob):
                    if to_score <= 0:
                        continue
                    to_score -= job.wanted
                room -= len(job.tokens)
                if room < 0 or len(batch) == self._max_batch:
                    break
                batch.append(job)
        before, self._in_batch = self._in_batch, dict.fromkeys(batch)
        for job in before:
            if job not in self._in_batch:
                self._runner.park(job)
        return batch

    def _step(self, batch: list[EngineJob]) -> None:
        if self._restart_if_changed(thorough=any(job.cached_tokens is None for job in batch)):
            return
        with self.model.evaluating():
            indices, logits = self._runner.step(list(batch))
        ready = [batch[index] for index in indices]
        sampling: dict[int, SamplingJob] = {}
        row = 0
        for job in ready:
            first, row = row, row + job.wanted
            if isinstance(job, SamplingJob):
                sampling[first] = job
            elif isinstance(job, ScoringJob):
                job.add(logits[first:row])
        if sampling:
            rows = logits if len(sampling) == row else logits[list(sampling)]
            sample_next(list(sampling.values()), rows, self._processed)
        if any(job.outcome for job in ready):  # the weights may have changed during its last pass
            self._restart_if_changed(thorough=False)

    def _restart_if_changed(self, thorough: bool) -> bool:
        had_looked, self._has_looked = self._has_looked, True
        if not (self._watch and self._on_change and self._watch.has_changed(thorough) and had_looked):
            return False
        self._on_change()
        for job in self._jobs:
            job.restart()
        self._reset()
        return True

    def _answer(self) -> None:
        done: dict[asyncio.AbstractEventLoop, list[EngineJob]] = {}
        unfinished = []
        for job in self._jobs:
            if job.outcome is None and not job.future.cancelled():
                unfinished.append(job)
            else:
                self._in_batch.pop(job, None)
                self._runner.park(job)
                done.setdefault(job.future.get_loop(), []).append(job)
        self._jobs = unfinished
        for loop, jobs in done.items():
            self._mailbox.answer(loop, partial(_resolve, jobs))

    def _reset(self) -> None:
        self._runner = self._choice.new_runner(self.model)
        for job in self._jobs:
            job.path = array("q")


def _failure(what: str, error: BaseException) -> TokengymError:
    if isinstance(error, TokengymError):
        return error
    failure = EngineError(f"{what}: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


def _resolve(jobs: list[EngineJob]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if isinstance(job.outcome, TokengymError):
            job.future.set_exception(job.outcome)
        elif job.outcome:
            job.future.set_result(job.outcome)
