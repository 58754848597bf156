"""One seat's turns in one episode. `Tree.grow` adds a turn after an earlier one, and `fill` writes all to a record.

In the record, each trained turn is in exactly one segment, after exactly the tokens that the engine was given. A turn
joins a segment if its prompt begins with that whole segment. Otherwise it starts a new one, in which the tokens that it
shares with earlier turns are masked out.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.core.messages import DecodedReply, Ending, Message, Reply
from tokengym.environments.core.scores import checked_metrics, checked_reward
from tokengym.errors import EngineError, LimitReached, UsageError
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.records.segment import PackedSegment
from tokengym.sdk.records.trajectory import RunSettings, Trajectory, Turn, format_of, held_segments
from tokengym.sdk.types import Completion, Prompt, Query, Span, derive_seed

_Row = list[tuple["Node", Prompt]]
"""The trained turns of one segment, each with its tokens."""


@dataclass(eq=False, slots=True)
class Node:
    """One turn of a tree: what the policy was asked, what it answered, and what became of that answer."""

    parent: "Node | None"
    query: Query
    completion: Completion
    settings: RunSettings
    seed: int
    reply: Reply
    messages: list[Message]
    """Those that came since its parent, and last its reply."""
    depth: int = 0
    call: int = 0
    """How many times its seat had asked for a turn, when it asked for this one."""
    train: bool = True
    malformed_calls: int = 0
    reward: float = 0.0
    engine_seconds: float = 0.0
    env_seconds: float = 0.0
    decoded: DecodedReply | None = None
    prefix_lost_at: int | None = None
    is_aside: bool = False
    """Whether it is never taken for the final turn unless it is named, as a request for a title is not."""

    def conversation(self) -> list[Message]:
        """Return a copy of all the messages that lead to this turn, with its reply last."""
        line = [self]
        while parent := line[-1].parent:
            line.append(parent)
        return [dict(message) for node in reversed(line) for message in node.messages]


class Limit(NamedTuple):
    """A limit that a seat ran into."""

    call: int
    error: LimitReached


class Submission(NamedTuple):
    """The latest turn of a seat that went to the environment."""

    node: Node
    calls: int
    """How many times the seat had asked for a turn by then."""
    answers: list[Message] | None
    """None if the environment never got it, because it was cut off."""


@dataclass
class SeatScore:
    """What an agent has said of a seat."""

    reward: float | None = None
    final: Node | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


class Tree:
    """Holds a seat's turns and its score. It also remembers what went wrong, since an agent may swallow an exception.

    Args:
        key: What the engine routes by. The seats of an episode share it.
        name: The seat's, or None for the main seat.
        place: What names the seat within its run. Each turn's seed comes from it.
    """

    def __init__(
        self,
        completer: Completer,
        settings: RunSettings,
        key: str,
        name: str | None = None,
        place: tuple[object, ...] = (),
    ) -> None:
        self.completer, self.settings, self.key, self.name, self.place = completer, settings, key, name, place
        self.nodes: list[Node] = []
        self.score = SeatScore()
        self.submitted: Submission | None = None
        self.outages: dict[object, EngineError] = {}
        """Those that no later try at the same place has made good."""
        self.limit: Limit | None = None
        """The latest that was reached."""
        self.lead = asyncio.current_task()
        """The agent's own task."""
        self.judged_tools: frozenset[str] = frozenset()
        """The names of the environment's tools."""
        self.is_over = False
        self.calls = self._in_flight = 0
        self._trunk: list[int] = []
        """The seeds of the branch of turns that the agent's own task began with."""
        self._times_asked: dict[int, int] = {}
        self._order: dict[int, tuple[int, ...]] = {}
        """Where each turn goes in the record, by its seed."""

    def __str__(self) -> str:
        return "the main seat" if self.name is None else f"seat {self.name!r}"

    @property
    def has_malformed_calls(self) -> bool:
        return any(node.malformed_calls for node in self.nodes)

    def check_in_play(self) -> None:
        if self.is_over:
            raise UsageError("This episode is over. An agent must await all its work before it returns.")

    async def grow(
        self, parent: Node | None, query: Query, settings: RunSettings, seed: int, train: bool = True
    ) -> Node:
        """Have the policy answer `query`, which follows `parent`, and add that turn."""
        self.calls = call = self.calls + 1
        is_retry = bool(self.outages) and _place_of(query) in self.outages
        self._in_flight += 1
        try:
            if settings.max_steps and len(self.nodes) + self._in_flight > settings.max_steps:
                raise LimitReached(f"The episode has had its {settings.max_steps} turns (`max_steps`).", "max_steps")
            if settings.sampling != self.settings.sampling:
                await self._note_logprob_mode(settings)
            started = perf_counter()
            asked = replace(query, judged_tools=self.judged_tools) if query.tools else query
            completion = await self.completer.complete(asked, settings, seed, self.key)
        except LimitReached as limit:
            limit.episode_key = self.key
            self.limit = Limit(call, LimitReached(str(limit), limit.stop_reason))
            raise
        except EngineError as outage:
            self.outages[_place_of(query)] = type(outage)(str(outage))  # without the traceback, which holds the prompt
            raise
        finally:
            self._in_flight -= 1
        if is_retry:
            self.outages.pop(_place_of(query), None)
        reply = completion.reply
        reply.cut_off, reply.turn_id = bool(completion.cut_off), seed  # no other turn of the episode has this seed
        messages, depth = [*query.messages, reply.to_message()], parent.depth + 1 if parent else 0
        node = Node(parent, query, completion, settings, seed, reply, messages, depth, call, train, len(reply.errors))
        node.engine_seconds = perf_counter() - started
        self.nodes.append(node)
        return node

    def seed_for(self, parent: Node | None, query: Query, options: object, leads: bool, when: tuple[int, ...]) -> int:
        """Return the seed for a new turn. It depends on the turn's place in the tree, and never on timing.

        `leads` says that the agent's own task asks, and `when` is where the call stands in the agent's program.
        """
        depth = parent.depth + 1 if parent else 0
        if leads and len(self._trunk) == depth and (parent is None or parent.seed == self._trunk[-1]):
            self._trunk.append(seed := derive_seed(*self.place, depth))
        else:
            asked = query.messages, query.prefill, options, parent.seed if parent else query.tools
            question = derive_seed(*self.place, *asked)
            self._times_asked[question] = self._times_asked.get(question, 0) + 1
            seed = derive_seed(question, self._times_asked[question])
        self._order[seed] = max(when, self._order[parent.seed]) if parent else when
        return seed

    def in_order(self) -> list[Node]:
        """Return the turns in the order of the agent's program, which has each parent before its children."""
        return sorted(self.nodes, key=lambda node: self._order.get(node.seed, ()))

    def decoded(self, node: Node) -> DecodedReply:
        """Return a turn's tokens as unparsed text."""
        if node.decoded is None:
            node.decoded = self.completer.unparsed_text(node.completion, node.query.parent)
        return node.decoded

    def add_score(self, reward: float | None, metrics: Mapping[str, float], notes: Mapping[str, object]) -> None:
        if reward is not None:
            self.score.reward = checked_reward(reward, f"The reward of {self}")
        kept, complaints = checked_metrics(metrics, "The agent")
        self.score.metrics |= kept
        self.score.notes |= {str(name): str(note) for name, note in notes.items()} | complaints

    def close(self) -> None:
        self.completer.release(self.key)
        self.completer = self.completer.with_solver(None)  # or a solver and its environment would keep each other

    async def _note_logprob_mode(self, settings: RunSettings) -> None:
        """Record the engine's real logprob mode. A run says "raw" only until some turn's logprobs are processed."""
        mode = await self.completer.logprob_mode(settings)
        if self.settings.logprob_mode == "raw" or mode == "unknown":
            self.settings = replace(self.settings, logprob_mode=mode)


def _place_of(query: Query) -> object:
    """Return what a query shares with a later try of the same query."""
    return query.parent, hash(repr(query.messages))


def fill(record: Trajectory, tree: Tree, nodes: list[Node], final: Node | None, run: RunSettings | None = None) -> None:
    """Write turns and segments into a record. Its `messages` become the conversation that leads to `final`.

    `nodes` lists each parent before its children. `run` replaces the tree's settings in the record.
    """
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(nodes)}
    rows = _rows(nodes)
    if final:
        record.messages, record.tools, record.final = final.conversation(), final.query.tools, numbers[final]
    record.run, record.on_policy = run or tree.settings, tree.completer.exact
    record.segments = []  # the blank's own list is shared by all seats
    held_segments(record).extend(map(_segment, rows))
    if vision := next((node.completion.vision for node in nodes if node.completion.vision), None):
        images = [list(row[-1][1].images) for row in rows]
        record.images, record.vision = (images, vision) if any(images) else ([], None)
    segment_of = {node: number for number, row in enumerate(rows) for node, _ in row}
    record.turns = [_turn(node, record, numbers.get(node.parent), segment_of.get(node), rows) for node in nodes]
    record.format = format_of(record)


def ending_of(tree: Tree, nodes: list[Node], final: Node | None) -> Ending:
    """Say why the seat stopped. A limit is the reason only if the final turn did not come after it."""
    sampled = sum([len(node.completion.logprobs) + node.completion.untrained_tokens for node in nodes])
    tokens = final and final.completion.tokens
    counts = len(nodes), sampled if tree.completer.exact else None, tokens.length if tokens else None
    if tree.limit and not (final and final.call > tree.limit.call):
        return Ending(tree.limit.error.stop_reason, *counts)
    return Ending((final and final.completion.cut_off) or "done", *counts)


def _turn(node: Node, record: Trajectory, parent: int | None, segment: int | None, rows: list[_Row]) -> Turn:
    """Make the record of one turn."""
    completion, own, run = node.completion, node.settings, record.run
    return Turn(
        spans=[] if segment is None else [replace(span, segment=segment) for span in completion.spans],
        finish_reason="length" if completion.cut_off else "stop",
        reward=node.reward,
        engine_seconds=round(node.engine_seconds, 5),
        env_seconds=round(node.env_seconds, 5),
        cached_tokens=completion.cached_tokens,
        malformed_calls=node.malformed_calls,
        missing_stop_token=completion.missing_stop_token,
        parent=parent,
        messages=node.messages,
        tools=None if node.parent or node.query.tools == record.tools else node.query.tools,
        train=node.train,
        sampling=None if own.sampling == run.sampling else own.sampling,
        max_tokens=None if own.max_tokens == run.max_tokens else own.max_tokens,
        stop=completion.stop,
        prefix_lost_at=node.prefix_lost_at,
        routed_experts=completion.routed_experts,
        decoded=node.decoded or None,
        kept=None if segment is None else completion.kept,
        untrained_tokens=completion.untrained_tokens,
        untrained_spans=_untrained_spans(node, segment, rows) if completion.untrained else [],
        prefill=node.query.prefill,
    )


def _untrained_spans(node: Node, segment: int | None, rows: list[_Row]) -> list[Span]:
    """Return where a turn's untrained tokens are: in its own segment, or else in the first that has it as context."""
    if segment is None and (tokens := node.completion.tokens):
        segment = next((number for number, row in enumerate(rows) if row[-1][1].extends(tokens)), None)
    return [] if segment is None else [replace(span, segment=segment) for span in node.completion.untrained]


def _rows(nodes: list[Node]) -> list[_Row]:
    """Group the trained turns into segments."""
    rows: list[_Row] = []
    row_after: dict[Node | None, _Row] = {}
    """For each turn, the row that holds the latest trained turn of its branch."""
    for node in nodes:
        if (tokens := node.completion.tokens) is None:
            continue
        row = row_after.get(node.parent, [])
        if node.train and node.completion.spans:
            if not row or not tokens.extends(row[-1][1]):
                rows.append(row := [])
            row.append((node, tokens))
        row_after[node] = row
    return rows


def _segment(row: _Row) -> PackedSegment:
    edges = tuple(edge for node, _ in row for span in node.completion.spans for edge in (span.start, span.end))
    return PackedSegment(row[-1][1].all_chunks(), edges, b"".join([node.completion.logprobs for node, _ in row]))
