"""Continuous batching on a thread of its own. A request joins at the next step and leaves when it is done.

Every request is answered, with a generation or an error, unless its caller has cancelled it.
"""

import asyncio
import math
import threading
from array import array
from collections.abc import Callable
from functools import partial

from tokengym.errors import EngineError
from tokengym.sdk.engines.local.mailbox import Mailbox
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.engines.local.runner import Runner, Sequence
from tokengym.sdk.engines.local.sampling import sample
from tokengym.sdk.engines.local.weights_watch import WeightsWatch
from tokengym.sdk.types import Generation, Request

_MOST_RESTARTS = 16


class _Job(Sequence):
    def __init__(self, request: Request, max_context: int) -> None:
        super().__init__(list(request.prompt_ids), request.session)
        self.sampling, self.seed, self.stops = request.sampling, request.seed % 2**64, request.stop_token_ids
        self.prompt_length = len(self.tokens)
        self.max_length = min(self.prompt_length + request.max_tokens, max_context)
        self.logprobs: list[float] = []
        self._restarts = 0
        self.outcome: Generation | EngineError | None = None
        self.future: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()

    def restart(self) -> None:
        """Drop what was sampled, so that the whole turn comes from one set of weights."""
        self._restarts += bool(self.logprobs)
        del self.tokens[self.prompt_length :]
        self.logprobs, self.outcome = [], None
        if self._restarts > _MOST_RESTARTS:
            self.outcome = EngineError("The model's weights keep changing. Change them inside `with policy.paused():`.")

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if not math.isfinite(logprob):
            self.outcome = EngineError("The model's logits hold NaN or infinity: its weights may have diverged.")
        elif token in self.stops or len(self.tokens) >= self.max_length:
            cached = min(self.cached_tokens or 0, self.prompt_length - 1)
            sampled = self.tokens[self.prompt_length :]
            self.outcome = Generation(sampled, self.logprobs, "stop" if token in self.stops else "length", cached)


class BatchScheduler:
    def __init__(
        self,
        model: CausalLM,
        new_runner: Callable[[CausalLM], Runner],
        max_batch: int,
        *,
        on_change: Callable[[], None] | None,
        processed: bool,
    ) -> None:
        """With `on_change`, others hold the module too and may change it at any time. It is called when they have."""
        self._on_change, self._has_looked = on_change, False
        self.model, self._new_runner, self._max_batch = model, new_runner, max_batch
        self._runner, self._processed = new_runner(model), processed
        self.max_context = min(model.max_context or self._runner.capacity, self._runner.capacity)
        self._watch = WeightsWatch(model.module) if on_change else None
        self._jobs: list[_Job] = []
        self._in_batch: dict[_Job, None] = {}
        self._mailbox: Mailbox[_Job | Callable[[], None] | None] = Mailbox()
        self._thread = threading.Thread(target=self._work, name="tokengym-local", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> "asyncio.Future[Generation]":
        self._mailbox.send(job := _Job(request, self.max_context))
        return job.future

    def release(self, session: str) -> None:
        self._mailbox.send(lambda: self._runner.release(session))

    def forget(self) -> None:
        """What is submitted from now on uses nothing that was computed before."""
        self._mailbox.send_now(self._reset)

    def stop(self) -> None:
        """For when no caller is waiting. Returns once the model is no longer in use."""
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
                    job.outcome = EngineError(f"The model's forward pass failed: {type(error).__name__}: {error}")
                    job.outcome.__cause__ = error
                self._reset()  # The pass may have left slots half written.
            self._answer()
        self._reset()

    def _receive(self) -> bool:
        """Takes all that has come, waiting only when there is nothing to do. False means stop."""
        messages = self._mailbox.receive(block=not self._jobs)
        for message in messages:
            if isinstance(message, _Job):
                self._jobs.append(message)
            elif message:
                message()
        return None not in messages

    def _next_batch(self) -> list[_Job]:
        """The oldest requests that fit. One that no longer does waits, and is computed again if it has to be."""
        batch: list[_Job] = []
        room = self._runner.capacity
        for job in self._jobs:
            if not job.future.cancelled():
                room -= len(job.tokens)
                if room < 0 or len(batch) == self._max_batch:
                    break
                batch.append(job)
        before, self._in_batch = self._in_batch, dict.fromkeys(batch)
        for job in before:
            if job not in self._in_batch:
                self._runner.park(job)
        return batch

    def _step(self, batch: list[_Job]) -> None:
        if self._restart_if_changed(thorough=any(job.cached_tokens is None for job in batch)):
            return
        with self.model.evaluating():
            indices, logits = self._runner.step(list(batch))
        if ready := [batch[index] for index in indices]:
            settings, seeds = [job.sampling for job in ready], [job.seed for job in ready]
            tokens, logprobs = sample(logits, settings, seeds, [len(job.logprobs) for job in ready], self._processed)
            for job, token, logprob in zip(ready, tokens, logprobs, strict=True):
                job.add(token, logprob)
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
        done: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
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
        self._runner = self._new_runner(self.model)
        for job in self._jobs:
            job.path = array("q")


def _resolve(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if isinstance(job.outcome, Generation):
            job.future.set_result(job.outcome)
        elif job.outcome:
            job.future.set_exception(job.outcome)
