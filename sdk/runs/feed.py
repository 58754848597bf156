"""Decides when a stream starts a group, and which finished group it hands out next.

Under `max_staleness`, each group has a last weight step at which it may be handed out. A group starts only if the
trainer will have room for it by then. A younger group is handed out first only if that leaves room for all the older
ones. So no episode is wasted while the trainer keeps its pace. A group that does go stale is dropped, and its task is
played again.
"""

import asyncio
import inspect
import math
import warnings
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.options import StreamOptions
from tokengym.sdk.policies.weights.status import WeightStatus
from tokengym.sdk.records.batch import Batch, in_order
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs.scheduler import Group

_MOST_DROPS_IN_A_ROW = 256
_MOST_TRIES = 8
_GROUPS_BEFORE_ASKING = 32


@dataclass(eq=False)
class _Outstanding:
    """A group that has started, and has not yet been handed out or dropped."""

    group: Group
    oldest: int
    """The weight step of its oldest token. Until the group ends, it is the step at which the group started."""
    tries: int = 1
    records: list[Trajectory] = field(default_factory=list)


class Pace:
    """Learns how many groups the trainer takes before it updates the weights, and how many updates it then makes."""

    def __init__(self, weights: WeightStatus, given: int | None) -> None:
        self._weights, self._given = weights, given
        self._groups, self._updates = given or 0, 1
        self.step, self.taken = weights.step, 0

    def look(self) -> int:
        """Note any new updates, and return the weight step.

        Call this only while the trainer asks for a group, since only then has it made all its updates.
        """
        if (step := self._weights.step) != self.step:
            if self.taken:
                self._groups, self._updates = self._given or self.taken, step - self.step
            self.step, self.taken = step, 0
        return step

    def room_through(self, step: int, asked: bool) -> int:
        """Count the groups that the trainer will still take by the end of `step`.

        `asked` says that it awaits one now.
        """
        groups = self._groups or self.taken + asked
        return max(groups - self.taken, asked) + (step - self.step) // self._updates * groups

    def check(self, max_staleness: int) -> None:
        """Warn or raise if the trainer keeps taking groups and never reports a weight update."""
        cause = (
            f"This stream has handed out {self.taken} groups with no weight update, so it cannot tell their age. "
            "Call policy.update_weights(), or change the weights inside `with policy.paused()`."
        )
        if self._given and self.taken >= (max_staleness + 2) * self._given:
            raise UsageError(cause)
        if not self._given and self.taken == max(_GROUPS_BEFORE_ASKING, 4 * self._groups):
            warnings.warn(f"{cause} If one step takes this many, say so with `groups_per_update`.", stacklevel=1)


class Feed:
    """Stands between a run and the trainer. The run draws groups from `paced`, and the trainer calls `take`."""

    def __init__(self, options: StreamOptions, weights: WeightStatus, settled: Callable[[Group, Batch], None]) -> None:
        """`settled` is called with each group that is handed out, or that `keep` refuses."""
        self._bound, self._keep, self._settled = options.max_staleness, options.keep, settled
        self._look_ahead = options.look_ahead or 2 * math.ceil(options.concurrency / options.group_size)
        self._pace = Pace(weights, options.groups_per_update)
        self._outstanding: dict[int, _Outstanding] = {}
        self._ended: deque[_Outstanding] = deque()
        self._judging: dict[asyncio.Future[object], _Outstanding] = {}
        """The groups whose async `keep` has been called, and whose verdict is not yet taken."""
        self._ready: list[_Outstanding] = []
        self._again: deque[_Outstanding] = deque()
        self._wake_starter, self._wake_taker = asyncio.Event(), asyncio.Event()
        self._asked = self._over = False
        self._refused_in_a_row = self._handed_out = 0
        self._last_error: str | None = None
        self.dropped: Counter[str] = Counter()

    async def paced(self, groups: AsyncIterator[Group]) -> AsyncIterator[Group]:
        """Yield each group when it may start, and yield again a group that went stale.

        A task is drawn only when its group may start. Under `max_staleness`, this does not end while any group could
        still go stale.
        """
        drawing: asyncio.Future[Group | None] | None = None  # apart, since a curriculum may wait for a replayed group
        try:
            while True:
                self._wake_starter.clear()
                self._judge_ended()  # here too, so that a refused group is replaced while the trainer is busy
                fresh = drawing.result() if drawing and drawing.done() else None
                may_replay = self._bound is not None and (self._outstanding or self._again)
                if drawing and drawing.done() and not (fresh or may_replay):
                    return
                if (self._again or fresh) and self._may_start():
                    if self._again:
                        group, tries = (again := self._again.popleft()).group, again.tries + 1
                    elif fresh:
                        group, tries, drawing = fresh, 1, None
                    self._outstanding[group.number] = _Outstanding(group, self._pace.step, tries)
                    yield group
                    continue
                if drawing is None and self._may_start():
                    drawing = asyncio.ensure_future(anext(groups, None))
                    drawing.add_done_callback(lambda _: self._wake_starter.set())
                await self._wake_starter.wait()
        finally:
            if drawing:
                drawing.cancel()

    def collect(self, record: Trajectory) -> None:
        """Take a record from the run, and note when its group is complete."""
        entry = self._outstanding[record.group]
        entry.records.append(record)
        if record.seat is None and sum(other.seat is None for other in entry.records) == len(entry.group.samples):
            self._ended.append(entry)
            self._wake_both()

    def stop(self) -> None:
        """Note that the run has ended, so no more groups will come."""
        self._over = True
        self._wake_taker.set()

    async def close(self) -> None:
        """Cancel the calls of `keep` that are still running."""
        for verdict in self._judging:
            verdict.cancel()
        await asyncio.gather(*self._judging, return_exceptions=True)

    async def take(self) -> Batch | None:
        """Wait for the next group to hand out. Return None when there are no more."""
        self._asked = True
        try:
            while True:
                self._wake_taker.clear()
                self._pace.look()
                self._wake_starter.set()
                self._judge_ended()
                if entry := self._choose():
                    self._ready.remove(entry)
                    self._pace.taken, self._handed_out = self._pace.taken + 1, self._handed_out + 1
                    return self._settle(entry)
                if self._over and not self._judging:
                    return None
                await self._wake_taker.wait()
        finally:
            self._asked = False

    def check_end(self) -> None:
        """Raise if `keep` refused every group of a stream that has ended."""
        if self._refused_in_a_row and not self._handed_out:
            raise UsageError(self._refusal(f"all {self._refused_in_a_row} groups of this stream"))

    def _refusal(self, how_many: str) -> str:
        cause = f" The last had an episode that failed: {self._last_error}" if self._last_error else ""
        return f"`keep` refused {how_many}.{cause}"

    def _may_start(self) -> bool:
        step, count = self._pace.step, len(self._outstanding)
        if count >= self._look_ahead:
            return False
        return self._bound is None or count < self._pace.room_through(step + self._bound, self._asked)

    def _wake_both(self, *_: object) -> None:
        self._wake_starter.set()
        self._wake_taker.set()

    def _judge_ended(self) -> None:
        """Ask `keep` about each group that has ended, and act on the verdicts that have come."""
        while self._ended:
            entry = self._ended.popleft()
            own = (record for record in entry.records if record.seat not in record.run.seats)
            steps = [span.weight_step or 0 for record in own for turn in record.turns for span in turn.spans]
            entry.oldest = min(steps, default=self._pace.step)
            kept = self._keep(in_order(entry.records)) if self._keep else True
            if inspect.isawaitable(kept):
                self._judging[judging := asyncio.ensure_future(kept)] = entry
                judging.add_done_callback(self._wake_both)
            else:
                self._take_verdict(entry, bool(kept))
        for verdict in [verdict for verdict in self._judging if verdict.done()]:
            self._take_verdict(self._judging.pop(verdict), bool(verdict.result()))

    def _take_verdict(self, entry: _Outstanding, is_kept: bool) -> None:
        self._wake_taker.set()
        if is_kept:
            self._ready.append(entry)
            self._refused_in_a_row = 0
            return
        self._settle(entry)
        self.dropped["keep"] += 1
        self._refused_in_a_row += 1
        self._last_error = next((record.error for record in entry.records if record.error), None)
        if self._refused_in_a_row >= _MOST_DROPS_IN_A_ROW:
            raise UsageError(self._refusal(f"{_MOST_DROPS_IN_A_ROW} groups in a row, so the stream stops"))

    def _choose(self) -> _Outstanding | None:
        """Drop the stale groups, and return the one to hand out now. None means that the trainer must wait."""
        step, bound = self._pace.look(), self._bound
        if bound is None:
            return next(iter(self._ready), None)
        for entry in [entry for entry in self._ready if step - entry.oldest > bound]:
            self._drop_as_stale(entry)
        self._pace.check(bound)
        if (first := min(self._ready, key=lambda entry: entry.oldest, default=None)) is None or self._over:
            return first
        older = sorted(e.oldest + bound for e in self._outstanding.values() if step - bound <= e.oldest < first.oldest)
        leaves_room = all(count < self._pace.room_through(last, True) for count, last in enumerate(older, 1))
        return first if leaves_room else None

    def _drop_as_stale(self, entry: _Outstanding) -> None:
        self._ready.remove(entry)
        self._again.append(self._outstanding.pop(entry.group.number))
        self.dropped["stale"] += 1
        self._wake_starter.set()
        if entry.tries >= _MOST_TRIES:
            raise TokengymError(
                f"Group {entry.group.number} went stale {entry.tries} times: the weights change more than "
                f"{self._bound} times while it plays. Raise `max_staleness`, or update less often."
            )

    def _settle(self, entry: _Outstanding) -> Batch:
        del self._outstanding[entry.group.number]
        self._wake_starter.set()
        self._settled(entry.group, batch := in_order(entry.records))
        return batch
