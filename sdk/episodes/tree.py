"""One seat's turns in one episode. A turn is added by sampling after an earlier one, so together they form a tree."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.core.messages import DecodedReply, Message, Reply
from tokengym.environments.core.scores import checked_metrics, checked_reward
from tokengym.errors import EngineError, LimitReached, UsageError
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.seeds import derive_seed
from tokengym.sdk.types import Completion, Query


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
        self.judged_tools: Callable[[], frozenset[str]] = frozenset
        """Gives the names of the environment's tools."""
        self.is_over = False
        self.calls = self._in_flight = 0
        self._trunk: list[int] = []
        """The seeds of the line of turns that the agent's own task began with."""
        self._times_asked: dict[int, int] = {}
        self._order: dict[int, tuple[int, ...]] = {}
        """Where each turn goes in the record, by its seed."""

    def __str__(self) -> str:
        return "the main seat" if self.name is None else f"seat {self.name!r}"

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
            asked = replace(query, judged_tools=self.judged_tools()) if query.tools else query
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
        self.judged_tools = frozenset
        self.completer = self.completer.with_solver(None)  # or a solver and its environment would keep each other

    async def _note_logprob_mode(self, settings: RunSettings) -> None:
        """A run says "raw" where nothing is processed. One turn that is processed shows the engine's real mode."""
        mode = await self.completer.logprob_mode(settings)
        if self.settings.logprob_mode == "raw" or mode == "unknown":
            self.settings = replace(self.settings, logprob_mode=mode)


def _place_of(query: Query) -> object:
    return query.parent, hash(repr(query.messages))
