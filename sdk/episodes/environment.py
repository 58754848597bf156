"""Calls an episode's environment: one call at a time, each within `env_timeout`. It keeps all that was said."""

import asyncio
import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tokengym.environments.core.deadline import Deadline
from tokengym.environments.core.messages import (
    DecodedReply,
    Ending,
    FinalScore,
    Message,
    Opening,
    Reply,
    Step,
    ToolCall,
)
from tokengym.environments.core.session import LocalSession, Session
from tokengym.errors import ContextOverflow, EnvError, LimitReached, UsageError
from tokengym.sdk import spawned
from tokengym.sdk.episodes.tree import Node, Submission, Tree
from tokengym.sdk.parsers.core import function_of
from tokengym.sdk.records.trajectory import Replay, SavedStep

T = TypeVar("T")

_CLOSE_SECONDS = 30.0
_log = logging.getLogger("tokengym")


class _Source(NamedTuple):
    """The turn that sampled a reply."""

    tree: Tree
    node: Node


class _Exchange(NamedTuple):
    """Copies of a reply and its answer, since an agent or an environment may go on to change its own."""

    reply: Reply
    step: Step
    source: _Source | None
    """None for a reply that the agent wrote."""


class EnvDriver:
    """Starts, steps and finishes one episode's environment, and credits each step to the turn that caused it.

    `trees` are the episode's seats, the main one first. With `has_agent`, a reply may be edited on its way here.
    """

    def __init__(self, session: Session, trees: Sequence[Tree], timeout: float | None, has_agent: bool) -> None:
        self.session, self._trees, self._timeout, self._has_agent = session, trees, timeout, has_agent
        self.opening: Opening | None = None
        self._opening_messages: list[Message] = []
        self.is_done = False
        self.failure: EnvError | None = None
        self._exchanges: list[_Exchange] = []
        self._lock = asyncio.Lock()

    async def start(self) -> Opening:
        if self.opening is None:
            async with self._lock:
                if self.opening is None:
                    self.opening = await self._in_time(self.session.start())
                    self._opening_messages = list(map(dict, self.opening.transcript))
                    names = frozenset(function_of(tool).get("name", "") for tool in self.opening.tools)
                    for tree in self._trees:
                        tree.judged_tools = names
        return self.opening

    async def step(self, reply: Reply) -> Step:
        self._trees[0].check_in_play()
        opening = self.opening or await self.start()
        await self._lock.acquire()  # `async with` costs twice as much
        try:
            if self.is_done:
                raise UsageError("The environment has ended this episode, so it takes no further step.")
            if source := self._source_of(reply):
                tree, node = source
                tree.submitted = Submission(node, tree.calls, None)
                reply.cut_off = bool(cut_off := node.completion.cut_off)
                if cut_off == "context":
                    raise ContextOverflow("The context window filled up in the middle of this reply.")
                if cut_off and tree.settings.on_length == "stop" and not opening.steps_on_cut_off:
                    raise LimitReached("This reply was cut off at `max_tokens`, so its calls are not run.", "length")
            sent, started = _copy_of(reply), perf_counter()
            step = await self._in_time(self.session.step(reply))
            for kept, call in zip(sent.calls, reply.calls, strict=False):
                kept.id = kept.id or call.id  # the session gives one to a call that has none
            answer = Step(list(map(dict, step.messages)), step.reward, step.done)
            self._exchanges.append(_Exchange(sent, answer, source))
            self.is_done = step.done
            if source:
                tree.submitted = Submission(node, tree.calls, answer.messages)
                node.reward += step.reward
                node.env_seconds += perf_counter() - started
            return step
        finally:
            self._lock.release()

    async def solve(self, seed: int) -> Reply:
        await self.start()
        async with self._lock:
            return await self._in_time(self.session.solve(seed))

    async def replay(self, unsent: Node | None, ending: Ending) -> Replay:
        """Return what the environment was sent and what it answered, and a last reply that it was not sent."""
        await self.start()
        main = self._trees[0]
        if unsent and self._was_passed_on_as_text(unsent.messages[-1]):
            unsent = None
        numbers = {node: number for tree in self._trees for number, node in enumerate(tree.in_order())}
        steps = [
            SavedStep(reply, step, source and numbers[source.node], source and source.tree.name)
            for reply, step, source in self._exchanges
        ]
        sources = [
            source if source and self._is_intact(reply, source) else None for reply, _, source in self._exchanges
        ]
        decoded = _decoded([*sources, _Source(main, unsent)] if unsent else sources)
        last = unsent.messages[-1] if unsent else None
        return Replay(ending, self._opening_messages, steps, last, decoded, main.score.metrics, main.score.notes)

    async def finish(self, replay: Replay) -> FinalScore:
        sampled_ids = functools.partial(_sampled_ids, self._trees[0].in_order())
        return await self._in_time(finish_session(self.session, replay, sampled_ids))

    def _source_of(self, reply: Reply) -> _Source | None:
        """Find the turn that sampled a reply. One that was built anew is a seat's latest turn if it says the same."""
        for tree in self._trees:
            if reply.turn_id is not None:
                if node := next((node for node in reversed(tree.nodes) if node.seed == reply.turn_id), None):
                    return _Source(tree, node)
            elif tree.nodes and not (tree.submitted and tree.submitted.node is tree.nodes[-1]):
                latest = tree.nodes[-1]
                if (reply.content, reply.calls) == (latest.reply.content, latest.reply.calls):
                    return _Source(tree, latest)
        return None

    def _is_intact(self, reply: Reply, source: _Source) -> bool:
        if not self._has_agent:
            return True
        sent, sampled = reply.to_message(), source.node.messages[-1]
        return sent["content"] == sampled["content"] and sent.get("tool_calls") == sampled.get("tool_calls")

    def _was_passed_on_as_text(self, message: Message) -> bool:
        if not self._exchanges or message.get("tool_calls"):
            return False
        reply, _, source = self._exchanges[-1]
        return not (source or reply.calls) and reply.content.strip() == message["content"].strip()

    async def _in_time(self, call: Awaitable[T]) -> T:
        try:
            with spawned.UNOWNED:
                return await in_time(call, self._timeout)
        except EnvError as failure:
            self.failure = failure
            raise


def _copy_of(reply: Reply) -> Reply:
    calls = [ToolCall(call.name, copy.deepcopy(call.arguments), call.id) for call in reply.calls]
    return Reply(reply.content, calls, reply.reasoning, list(reply.errors), reply.cut_off)


def _sampled_ids(nodes: list[Node]) -> list[int]:
    return [
        id_
        for node in nodes
        if (tokens := node.completion.tokens)
        for span in node.completion.spans
        for id_ in tokens.ids(span.start)[: span.end - span.start]
    ]


def _decoded(sources: list[_Source | None]) -> list[DecodedReply]:
    """Return `Ending.decoded` for a transcript's replies. None stands for a reply that an agent wrote or changed."""
    replies: list[DecodedReply] = []
    for previous, source in zip([None, *sources], sources, strict=False):
        decoded = source.tree.decoded(source.node) if source else {}
        if source and "before" in decoded and source.node.parent is not (previous and previous.node):
            decoded = {"text": decoded["text"]}  # the environment never saw what this turn followed
        replies.append(decoded)
    return replies if any(replies) else []


async def in_time(call: Awaitable[T], timeout: float | None) -> T:
    """Await a call to an environment, and raise EnvError if it takes longer than `timeout`."""
    try:
        with Deadline(timeout):
            return await call
    except TimeoutError:
        raise EnvError(f"The environment gave no answer in {timeout} s (`env_timeout`).") from None


def finish_session(session: Session, replay: Replay, sampled_ids: Callable[[], list[int]]) -> Awaitable[FinalScore]:
    """Ask for the final reward of what `replay` holds. Reward code in this process may read the token IDs too."""
    transcript = list(replay.opening)
    for saved in replay.steps:
        transcript += saved.reply.to_message(), *saved.step.messages
    if isinstance(session, LocalSession) and replay.ending.sampled_tokens is not None:
        vars(session.env)["_tokengym_sampled_ids"] = sampled_ids
    ending = replace(replay.ending, decoded=tuple(replay.decoded))
    return session.finish([*transcript, replay.unsent] if replay.unsent else transcript, ending)


async def close_session(session: Session, name: str, timeout: float | None) -> None:
    """Close a session. That outlasts a cancellation, and its failure does not undo a scored episode."""

    async def close() -> None:
        try:
            with Deadline(min(timeout or _CLOSE_SECONDS, _CLOSE_SECONDS)):
                await session.close()
        except (Exception, SystemExit) as error:
            _log.warning("Could not close an episode of %s: %r", name, error)

    closing = asyncio.ensure_future(close())
    try:
        await asyncio.shield(closing)
    finally:
        await closing
