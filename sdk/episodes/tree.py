"""One player's part of an episode: contexts, and the turns that were sampled after them.

A context never changes, so sampling twice from one is a branch. A turn keeps only the messages and IDs that it adds.
"""

from array import array
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tokengym.environments.contract.messages import DecodedReply, Message, Reply, Tool
from tokengym.errors import EngineError, LimitReached, UsageError
from tokengym.sdk.records.trajectory import RunSettings, Turn

if TYPE_CHECKING:
    from tokengym.sdk.models.base import Actor
    from tokengym.sdk.tokens import Tape

_CHUNK_BYTES = 4096


class Tokens(Struct):
    """A turn's prompt and its sampled IDs."""

    base: "Tokens | None"
    """The parent's, if this prompt begins with them."""
    added: tuple[bytes, ...]
    """The IDs after those, in 32 bits each."""
    logprobs: "array[float]"
    """One for each token of the turn's spans."""
    length: int

    @classmethod
    def of(cls, ids: list[int], logprobs: "array[float]", parent: "Tokens | None", extends: bool) -> "Tokens":
        """A prompt that does not extend its parent's mostly repeats it, so equal chunks are held once."""
        if parent and extends:
            return cls(parent, (array("I", ids[parent.length :]).tobytes(),), logprobs, len(ids))
        packed, known = array("I", ids).tobytes(), {chunk: chunk for chunk in parent.chunks()} if parent else {}
        chunks = [packed[start : start + _CHUNK_BYTES] for start in range(0, len(packed), _CHUNK_BYTES)]
        return cls(None, tuple(map(known.get, chunks, chunks)), logprobs, len(ids))

    def chunks(self) -> tuple[bytes, ...]:
        parts, tokens = [self.added], self
        while tokens.base:
            parts.append((tokens := tokens.base).added)
        return tuple(chain.from_iterable(reversed(parts)))

    def ids(self) -> list[int]:
        return array("I", b"".join(self.chunks())).tolist()


class Context:
    """What a model is asked to answer. `episode.open(messages)` makes one, and so does `turn.then(*messages)`."""

    __slots__ = ("_added", "_forced_call", "_parent", "_prefill", "_tape", "_tools", "_tree")

    def __init__(self, tree: "Tree", parent: "SampledTurn | None", added: Iterable[Message], tools: list[Tool]) -> None:
        self._tree, self._parent, self._tools = tree, parent, tools
        self._added = list(map(_checked, added))
        self._prefill = self._added.pop() if self._added and self._added[-1]["role"] == "assistant" else None
        self._forced_call: str | None = None
        """The tool that the reply must begin to call, or "" for any."""
        self._tape: Tape | None = None
        """The prompt, where a client brought its tokens along."""

    @property
    def messages(self) -> list[Message]:
        """A copy of the whole conversation so far."""
        added = [*self._added, self._prefill] if self._prefill else self._added
        return (self._parent.messages if self._parent else []) + list(map(dict, added))

    @property
    def tools(self) -> list[Tool]:
        return self._tools


class SampledTurn:
    """One reply of a model, and the way to go on from it."""

    __slots__ = ("_call", "_context", "_cut", "_decoded", "_depth", "_record", "_reply", "_seed", "_state", "_tokens")

    def __init__(
        self,
        context: Context,
        reply: Reply,
        record: Turn,
        *,
        tokens: Tokens | None = None,
        state: Any = None,
        context_full: bool = False,
    ) -> None:
        """`state` is what the model needs to go on from here."""
        self._context, self._reply, self._record, self._tokens, self._state = context, reply, record, tokens, state
        self._depth: int = context._parent._depth + 1 if context._parent else 0
        self._call = self._seed = 0
        self._decoded: DecodedReply | None = None
        self._cut: Literal["length", "context"] | None = None
        if record.finish_reason == "length":
            self._cut, reply.cut_off = "context" if context_full else "length", True
        record.messages, record.malformed_calls = [*context._added, reply.to_message()], len(reply.errors)

    @property
    def reply(self) -> Reply:
        return self._reply

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """`length` if the reply was cut off, by `max_tokens` or by the end of the context window."""
        return "length" if self._cut else "stop"

    @property
    def messages(self) -> list[Message]:
        """A copy of the whole conversation, which ends with this reply."""
        return [dict(message) for turn in self._line() for message in turn._record.messages]

    @property
    def context_tokens(self) -> int | None:
        """How much of the context window the prompt and this reply take. None for a hosted model or a solver."""
        return self._tokens.length if self._tokens else None

    def then(self, *messages: Message) -> Context:
        """This conversation with more messages. The model will see this turn as the very tokens that it sampled."""
        return Context(self._context._tree, self, messages, self._context._tools)

    def _line(self) -> list["SampledTurn"]:
        line = [self]
        while parent := line[-1]._context._parent:
            line.append(parent)
        return line[::-1]


class Tree:
    """Also remembers what went wrong, since an agent may swallow an exception and give a reward all the same."""

    def __init__(
        self, actor: "Actor", settings: RunSettings, key: str, solve: Callable[[int], Awaitable[Reply]] | None = None
    ) -> None:
        """`key` is what the engine routes by, and `solve` asks the environment's reference player."""
        self.actor, self.settings, self.key, self.solve = actor, settings, key, solve
        self.turns: list[SampledTurn] = []
        self.outages: dict[object, EngineError] = {}
        """Those that no later try at the same place has made good."""
        self.limit: tuple[int, LimitReached] | None = None
        """The latest that was reached, and how many calls there had been."""
        self.calls = self._in_flight = 0
        self._newest: tuple[Tokens, list[int]] | None = None

    async def grow(self, context: Context, settings: RunSettings, seed: int, train: bool = True) -> SampledTurn:
        self.calls = call = self.calls + 1
        is_retry = bool(self.outages) and _place(context) in self.outages
        self._in_flight += 1
        try:
            if settings.max_steps and len(self.turns) + self._in_flight > settings.max_steps:
                raise LimitReached(f"The episode has had its {settings.max_steps} turns (`max_steps`).", "max_steps")
            if settings.sampling != self.settings.sampling:
                await self._note_logprob_mode(settings)
            started = perf_counter()
            turn = await self.actor.sample(context, settings, seed)
        except LimitReached as limit:
            limit.episode_key = self.key
            self.limit = call, LimitReached(str(limit), limit.stop_reason)
            raise
        except EngineError as outage:
            self.outages[_place(context)] = type(outage)(str(outage))  # without the traceback, which holds the prompt
            raise
        finally:
            self._in_flight -= 1
        if is_retry:
            self.outages.pop(_place(context), None)
        turn._call, turn._seed, record = call, seed, turn._record
        turn.reply.turn_id = seed  # which no other turn of the episode has
        record.engine_seconds, record.train = round(perf_counter() - started, 5), train
        if settings is not self.settings:
            record.sampling = settings.sampling if settings.sampling != self.settings.sampling else None
            record.max_tokens = settings.max_tokens if settings.max_tokens != self.settings.max_tokens else None
        self.turns.append(turn)
        return turn

    def keep_ids(self, tokens: Tokens, ids: list[int]) -> None:
        """The newest turn's list is handed on to the next, so that a line of turns builds its prompt only once."""
        self._newest = tokens, ids

    def take_ids(self, tokens: Tokens) -> list[int]:
        """A list that is the caller's own."""
        newest, self._newest = self._newest, None
        return newest[1] if newest and newest[0] is tokens else tokens.ids()

    def drop_ids(self) -> None:
        self._newest = None

    def close(self) -> None:
        self.actor.release(self.key)
        self.turns, self._newest, self.solve = [], None, None  # they point back here, which would leave them to the GC

    async def _note_logprob_mode(self, settings: RunSettings) -> None:
        """A run says "raw" where nothing is processed. One turn that is processed shows the engine's real mode."""
        mode = await self.actor.logprob_mode(settings)
        if self.settings.logprob_mode == "raw" or mode == "unknown":
            self.settings = replace(self.settings, logprob_mode=mode)


def _place(context: Context) -> object:
    return context._parent, hash(repr(context._added))


def _checked(message: Message) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise UsageError(f'A message is a dict such as {{"role": "user", "content": "Hello"}}, not {message!r:.80}.')
    return dict(message)
