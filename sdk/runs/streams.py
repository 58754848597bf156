"""Defines the generators that `stream()` and `astream()` return. They can save their state, and continue from it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from tokengym.environments.core import background
from tokengym.errors import UsageError
from tokengym.sdk.engines.base import Engine
from tokengym.sdk.options import StreamOptions
from tokengym.sdk.policies.weights.status import WeightStatus
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.trajectory import task_id
from tokengym.sdk.runs.curriculum import Curriculum
from tokengym.sdk.runs.feed import Feed
from tokengym.sdk.runs.run import Run
from tokengym.sdk.runs.scheduler import Group


class _StreamState(msgspec.Struct, kw_only=True):
    """How far a stream has come. `state_dict()` has these fields, and checkpoints store them."""

    seed: int
    run_id: str = ""
    drawn: int = 0
    """How many tasks have been taken."""
    last_task: str = ""
    """The ID of the last of them, which shows whether a restored stream has the same tasks."""
    pending: frozenset[int] = frozenset()
    """The numbers of the groups that were drawn, and not yet handed out."""
    weight_step: int = 0
    dropped: dict[str, int] = {}
    curriculum: dict[str, Any] = {}


class AsyncStream(AsyncGenerator[Batch, None]):
    """What `astream` returns. Use it with `async for`, which gives a `Batch` for each group as that ends."""

    def __init__(self, run: Run, options: StreamOptions, weights: WeightStatus, engine: Engine | None) -> None:
        try:
            state = msgspec.convert({"seed": run.seed} if options.state is None else options.state, _StreamState)
        except msgspec.ValidationError as error:
            raise UsageError(f"`state` is not what a stream's state_dict() gives: {error}") from None
        if options.seed not in (None, state.seed):
            raise UsageError(f"`state` is of a stream with the seed {state.seed}, not {options.seed}.")
        run.seed, weights.step = state.seed, max(weights.step, state.weight_step)
        run.run_id = state.run_id = state.run_id or run.run_id
        if options.state is not None:
            run.handed_out = set(range(state.drawn)) - state.pending
        if not isinstance(curriculum := options.curriculum, Curriculum | None):
            raise UsageError(f"`curriculum` must be an sdk.Curriculum(), not {curriculum!r:.60}.")
        if curriculum and state.curriculum:
            curriculum.load_state_dict(state.curriculum)
        self._curriculum, write_late = curriculum, options.max_staleness is not None
        self._progress = progress = _StreamProgress(state, run, curriculum, write_late)
        self._weights, self._feed = weights, Feed(options, weights, progress.settled)
        self._feed.dropped.update(state.dropped)
        self._groups = _play(run, self._feed, progress, weights, engine)

    @property
    def dropped(self) -> Mapping[str, int]:
        """How many groups `keep` refused, and how many went `stale` and were played again, under those two keys."""
        return {why: self._feed.dropped[why] for why in ("keep", "stale")}

    def state_dict(self) -> dict[str, Any]:
        """Return plain data to save with a checkpoint. Pass it as `state=` to play the groups not yet yielded."""
        state = self._progress.state
        return msgspec.structs.asdict(state) | {
            "pending": sorted(state.pending),
            "weight_step": self._weights.step,
            "dropped": dict(self.dropped),
            "curriculum": self._curriculum.state_dict() if self._curriculum else {},
        }

    async def asend(self, value: None) -> Batch:
        return await self._groups.asend(value)

    async def athrow(self, *error: Any) -> Batch:
        return await self._groups.athrow(*error)

    async def aclose(self) -> None:
        """End the stream, and cancel the episodes in play."""
        await self._groups.aclose()  # the inherited one raises if the stream has already ended


class Stream(Generator[Batch, None, None]):
    """What `stream` returns. It is a generator that gives a `Batch` for each group as that ends.

    Call `close()` to end it early, which cancels the episodes in play.
    """

    def __init__(self, inner: AsyncStream) -> None:
        self._inner, self._groups = inner, _waiting_for(inner)

    @property
    def dropped(self) -> Mapping[str, int]:
        """How many groups `keep` refused, and how many went `stale` and were played again, under those two keys."""
        return self._inner.dropped

    def state_dict(self) -> dict[str, Any]:
        """Return plain data to save with a checkpoint. Pass it as `state=` to play the groups not yet yielded."""
        return self._inner.state_dict()

    def send(self, value: None) -> Batch:
        return self._groups.send(value)

    def throw(self, *error: Any) -> Batch:
        return self._groups.throw(*error)


class _StreamProgress:
    """Keeps a stream's state up to date as groups are drawn and handed out."""

    def __init__(self, state: _StreamState, run: Run, curriculum: Curriculum | None, write_late: bool) -> None:
        """With `write_late`, a group goes to the file only once it cannot go stale, so the file has each group once."""
        self._run, self._curriculum, self.write_late = run, curriculum, write_late
        self.state = state
        """It is only ever replaced whole, since another thread may read it."""

    async def remaining(self, groups: AsyncIterator[Group]) -> AsyncIterator[Group]:
        """Yield the groups to play: those that a restored state had pending, and then the ones after its last."""
        restored, again, count = self.state, [], 0
        changed = UsageError("`state` is of a stream with other tasks. Give the same tasks, from their beginning.")
        while count < restored.drawn:
            if (group := await anext(groups, None)) is None:
                raise changed
            if (count := count + 1) == restored.drawn and task_id(*group.assignment) != restored.last_task:
                raise changed
            if group.number in restored.pending:
                again.append(group)
        for group in again:
            yield group
        async for group in groups:
            # A skipped task counts as drawn and is not pending, so a restored stream passes over it too.
            is_played = self._curriculum is None or self._curriculum.should_play(group.assignment.task)
            pending = self.state.pending | {group.number} if is_played else self.state.pending
            last_task = task_id(*group.assignment)
            self.state = replace(self.state, drawn=group.number + 1, last_task=last_task, pending=pending)
            if is_played:
                yield group

    def settled(self, group: Group, records: Batch) -> None:
        """Note that a group has been handed out, or refused by `keep`."""
        if self.write_late:
            self._run.write(sorted(records, key=lambda record: (record.sample, record.seat is None)))
        if self._curriculum:
            self._curriculum.observe(records)
        self.state = replace(self.state, pending=self.state.pending - {group.number})


async def _play(
    run: Run, feed: Feed, progress: _StreamProgress, weights: WeightStatus, engine: Engine | None
) -> AsyncGenerator[Batch, None]:
    """Play the run in a background task, and yield the groups that the feed hands out."""
    updates, changes = weights.updates, engine and engine.weight_changes
    playing = asyncio.create_task(
        run.play(feed.collect, lambda groups: feed.paced(progress.remaining(groups)), writes=not progress.write_late)
    )
    playing.add_done_callback(lambda _: feed.stop())
    try:
        while (group := await feed.take()) is not None:
            if engine and engine.weight_changes != changes and weights.updates == updates:
                raise UsageError(
                    "The model's weights changed while this stream was sampling from it, so its records cannot say "
                    "which weights made which tokens. Take each optimizer step inside `with policy.paused():`."
                )
            yield group
        await playing
        feed.check_end()
    finally:
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)
        await feed.close()


def _waiting_for(stream: AsyncStream) -> Generator[Batch, None, None]:
    """Drive an async stream on the background loop, and close it when this generator is closed."""

    async def until_closed() -> AsyncGenerator[Batch, None]:
        async with contextlib.aclosing(stream):
            async for group in stream:
                yield group

    groups = until_closed()

    async def next_group() -> Batch | None:
        return await anext(groups, None)

    try:
        while (group := background.run(next_group())) is not None:
            yield group
    finally:
        background.close(groups)
