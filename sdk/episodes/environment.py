"""An episode's environment, as an agent sees it: one call at a time, each within `env_timeout`."""

import asyncio
import copy
from collections.abc import Awaitable
from functools import partial
from time import perf_counter
from typing import TypeVar

from msgspec.structs import replace

from tokengym.environments.contract.messages import Ending, Message, Opening, Outcome, Reply, Step
from tokengym.environments.runtime.session import Session
from tokengym.errors import ContextOverflow, EnvError, LimitReached, UsageError
from tokengym.sdk.episodes import spawned
from tokengym.sdk.episodes.decoding import decode_replies
from tokengym.sdk.episodes.scoring import close_session, finish_session, in_time
from tokengym.sdk.episodes.seat import Seat
from tokengym.sdk.episodes.tree import SampledTurn, Tree
from tokengym.sdk.records.trajectory import Replay, SavedStep

T = TypeVar("T")


class EpisodeEnv:
    """`episode.env`. Its reward is asked for after the agent returns, and it is always closed."""

    def __init__(self, session: Session, main: Seat, seats: dict[str, Seat], timeout: float | None) -> None:
        self._session, self._main, self._seats, self._timeout = session, main, seats, timeout
        self._lock = asyncio.Lock()
        self._opening: Opening | None = None
        self._transcript: list[Message] = []
        self._steps: list[tuple[Reply, Step, SampledTurn | None]] = []
        self._sampled_by: list[SampledTurn | None] = []
        """The turn of each reply in the transcript, or None where the agent wrote or changed the reply."""
        self._submitted: dict[Tree, tuple[SampledTurn, int, list[Message] | None]] = {}
        """Each seat's latest turn that came here, how many calls the seat had made, and the answer if it got one."""
        self._replies_are_intact = False
        """True of the default agent. Another may edit a reply before it submits it."""
        self._done = False
        self._last_text: str | None = None
        self._failure: EnvError | None = None

    async def start(self) -> Opening:
        """The task's first messages and its tools. A second call gives the same."""
        if self._opening is None:
            async with self._lock:
                if self._opening is None:
                    self._opening = await self._in_time(self._session.start())
                    self._transcript = self._opening._transcript
        return self._opening

    async def step(self, reply: Reply) -> Step:
        """Run the reply's calls, or answer its text. One that was cut off raises `LimitReached`: see `on_length`."""
        self._main._check_in_play()
        if not isinstance(reply, Reply):
            raise UsageError(f"step() takes a Reply, such as `turn.reply`, not {type(reply).__name__}.")
        opening = self._opening or await self.start()
        await self._lock.acquire()  # `async with` costs twice as much
        try:
            if self._done:
                raise UsageError("The environment has ended this episode, so it takes no further step.")
            if turn := self._turn_of(reply):
                self._submitted[turn._context._tree] = turn, turn._context._tree.calls, None
                if turn._cut == "context":
                    raise ContextOverflow("The context window filled up in the middle of this reply.")
                if turn._cut and turn._context._tree.settings.on_length == "stop" and not opening.steps_on_cut_off:
                    raise LimitReached("This reply was cut off at `max_tokens`, so its calls are not run.", "length")
                reply.cut_off = bool(turn._cut)
            started = perf_counter()
            step = await self._in_time(self._session.step(reply))
            said = dict(turn._record.messages[-1]) if turn and self._replies_are_intact else reply.to_message()
            self._transcript += [said, *step.messages]
            sent = (reply, step) if self._replies_are_intact else copy.deepcopy((reply, step))
            self._steps.append((*sent, turn))
            self._sampled_by.append(turn if turn and _says_the_same(said, turn._record.messages[-1]) else None)
            self._done, self._last_text = step.done, None if turn or reply.calls else reply.content.strip()
            if turn:
                self._submitted[turn._context._tree] = turn, turn._context._tree.calls, step.messages
                turn._record.reward += step.reward
                turn._record.env_seconds = round(turn._record.env_seconds + perf_counter() - started, 5)
            return step
        finally:
            self._lock.release()

    def _turn_of(self, reply: Reply) -> SampledTurn | None:
        """Find the turn that sampled a reply. One that was built anew is a seat's latest turn if it says the same."""
        for seat in self._main, *self._seats.values():
            turns = seat._tree.turns
            if reply.turn_id is not None:
                if found := next((turn for turn in reversed(turns) if turn.reply.turn_id == reply.turn_id), None):
                    return found
            elif turns and turns[-1] is not self._submitted.get(seat._tree, [None])[0]:
                latest = turns[-1].reply
                if (reply.content, reply.calls) == (latest.content, latest.calls):
                    return turns[-1]
        return None

    async def _solve(self, seed: int) -> Reply:
        await self.start()
        async with self._lock:
            return await self._in_time(self._session.solve(seed))

    async def _replay(self, unsent: SampledTurn | None, ending: Ending) -> Replay:
        """Return what the environment was sent and what it answered, and a last reply that it was not sent."""
        opening = await self.start()
        last = unsent._record.messages[-1] if unsent else None
        if last and not last.get("tool_calls") and last["content"].strip() == self._last_text:
            last = None  # the agent passed it on as text
        seats = self._main, *self._seats.values()
        places = {turn: (number, seat._name) for seat in seats for number, turn in enumerate(seat._turns())}
        steps = [
            SavedStep(replace(reply, turn_id=None), step, *(places[turn] if turn else (None, None)))
            for reply, step, turn in self._steps
        ]
        decoded = list(decode_replies(self._sampled_by + ([unsent] if last else [])))
        return Replay(ending, opening._transcript, steps, last, decoded, self._main._metrics, self._main._notes)

    async def _finish(self, replay: Replay) -> Outcome:
        transcript = self._transcript + ([replay.unsent] if replay.unsent else [])
        ending = replace(replay.ending, decoded=tuple(replay.decoded))
        return await self._in_time(finish_session(self._session, transcript, ending, partial(_sampled_ids, self._main)))

    async def _in_time(self, call: Awaitable[T]) -> T:
        try:
            with spawned.UNOWNED:
                return await in_time(call, self._timeout)
        except EnvError as failure:
            self._failure = failure
            raise

    async def _close(self, name: str) -> None:
        await close_session(self._session, name, self._timeout)


def _says_the_same(reply: Message, other: Message) -> bool:
    return reply["content"] == other["content"] and reply.get("tool_calls") == other.get("tool_calls")


def _sampled_ids(seat: Seat) -> list[int]:
    turns = [(turn._tokens.ids(), turn._record.spans) for turn in seat._turns() if turn._tokens]
    return [id_ for ids, spans in turns for span in spans for id_ in ids[span.start : span.end]]
