"""Answers an agent's requests on one tree. A history that goes on from a turn goes on from that turn's very tokens.

Each turn that reaches the agent is trained once. A retry gets the turn that was sampled for the first try.
"""

import asyncio
import re
import secrets
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from tokengym.environments.core.messages import Message, as_text
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.errors import ApiError, invalid, unsupported
from tokengym.sdk.chat_api.history import THINK, History, call_ids
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.request import Ask, Codec, Json, Reader
from tokengym.sdk.episodes.tree import Node, Tree
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.seeds import derive_seed
from tokengym.sdk.types import Query

Prefix = Literal["new", "continued", "edited", "replayed", "given"]
"""Where a reply's prompt came from."""

_NUMBERED_ID = re.compile("c[0-9a-f]{8}")


@dataclass(eq=False, slots=True)
class _Attempt:
    """A task of its own outlives a client that gives up, so that the retry finds the turn under way."""

    task: "asyncio.Task[list[Said]]"
    waiting: int = 0
    delivered: bool = False


@dataclass(slots=True)
class Placed:
    """A request, at its place in the tree."""

    codec: Codec
    history: History
    parent: Said | None
    query: Query
    key: int
    """The same for a request that repeats this one."""
    prefix: Prefix
    edit: str = ""
    """Where the history was edited, in words."""
    lost_at: int | None = None
    """The first message that differs, unless this is a side request."""

    @property
    def parent_turn(self) -> Node | None:
        return self.parent.turn if self.parent else None


class ApiSession:
    """A server adapts it by `_admit`, `_sampling` and `_add`, which each new turn passes in that order."""

    def __init__(self, tree: Tree, name: str = "") -> None:
        self.tree, self.name = tree, name
        self.turns: list[Said] = []
        self.closed = False
        self._model: str | None = None
        self._reader, self._deliveries = Reader(), 0
        self._latest: History | None = None
        self._attempts: dict[int, list[_Attempt]] = {}
        self._failed: Counter[int] = Counter()
        """Failures that no new try has followed yet. Both are by a request's key."""

    async def answer(self, codec: Codec, is_retry: bool, replays: bool = False) -> tuple[list[Said], Prefix]:
        """With `replays`, any request that the session has had before counts as a retry."""
        self._check(codec.ask)
        request = self._place(codec)
        earlier = self._attempts.get(request.key, [])
        attempt = next((attempt for attempt in earlier if not (attempt.waiting or attempt.delivered)), None)
        if not attempt and earlier and (replays or (is_retry and not self._failed[request.key])):
            attempt = min(reversed(earlier), key=lambda attempt: attempt.delivered)
        if attempt:
            request.prefix = "replayed"
        else:
            self._admit(request)
            attempt, self._model = self._start(request), self._model or codec.ask.model
        attempt.waiting += 1
        try:
            await asyncio.wait([attempt.task])  # which, when cancelled, leaves the task running
        finally:
            attempt.waiting -= 1
        if self.closed:
            raise finished(self.name)
        for said in (turns := attempt.task.result())[::-1]:
            said.delivered = self._deliveries = self._deliveries + 1
        attempt.delivered = True
        return turns, request.prefix

    def count_tokens(self, codec: Codec) -> int:
        if not isinstance(completer := self.tree.completer, TokenCompleter):
            raise unsupported("count_tokens", "this policy has no tokenizer")
        return completer.render(self._place(codec).query).prompt.length

    @property
    def is_busy(self) -> bool:
        return any(not attempt.task.done() for attempts in self._attempts.values() for attempt in attempts)

    def played(self) -> list[Said]:
        """The turns that count: all but those that never reached the agent."""
        return [said for said in self.turns if said.delivered or said.continued]

    def named(self, id_: str, param: str) -> Said:
        """The turn of a reply's ID, whichever API's prefix it has."""
        wanted = re.split("[-_]", id_)[-1]
        if said := next((said for said in reversed(self.turns) if said.id == wanted and said.delivered), None):
            return said
        code = "previous_response_not_found" if param == "previous_response_id" else "invalid_value"
        raise ApiError(400, code, f"`{param}` is {id_[:80]!r}, and this session gave no such reply.", param)

    def close(self) -> None:
        self.closed = True
        for attempts in self._attempts.values():
            for attempt in attempts:
                attempt.task.cancel()

    def _check(self, ask: Ask) -> None:
        run, first = self.tree.settings, self._model
        if ask.model and first and ask.model != first and not {ask.model, first} <= {"policy", run.model}:
            reason = (
                f"this episode began with {first[:80]!r}, and {ask.model[:80]!r} would be answered by the same policy "
                "and trained on. Send a judge's calls to another address, and give the policy one name"
            )
            raise unsupported("model", reason)
        if ask.thinking not in (None, run.thinking):
            raise unsupported("chat_template_kwargs", "one template serves all requests. Set it with --thinking")

    def _locate(self, codec: Codec) -> tuple[History, Said | None]:
        ask, completer = codec.ask, self.tree.completer
        messages = self._reader.messages(codec)
        if ask.previous is not None:
            line = self.named(ask.previous, "previous_response_id").line()
            earlier = [message for said in line for message in said.messages]
            messages = earlier[bool(line[-1].ask.instructions) :] + messages
        if ask.instructions:
            messages = [{"role": "system", "content": ask.instructions}, *messages]
        tags = completer.chat_format.reasoning_tags if isinstance(completer, TokenCompleter) else THINK
        self._latest = history = History(messages, ask.tools, tags, not codec.released, self._latest)
        if ask.ends_in_prefill:
            history.take_prefill()
        rivals = matching.find(self.turns, history)
        if len(rivals) > 1:
            generated = codec.token_ids(rivals[0].end - 1)[1]
            rivals = [max(rivals, key=lambda said: matching.likeness(said, history, generated))]
        if ask.ends_in_prefill is None and not (rivals and rivals[0].end == len(messages)):
            history.take_prefill()
        if not history.messages:
            raise invalid("messages", "`messages` holds nothing for the model to answer.")
        return history, rivals[0] if rivals else None

    def _place(self, codec: Codec) -> Placed:
        ask, (history, parent) = codec.ask, self._locate(codec)
        options = ask.sampling, ask.seed, ask.choices, ask.forced_call, ask.one_call, ask.schema, history.prefill
        key = hash((parent, history.tools_mark, *history.marks, repr(options)))
        if (edited_at := matching.edited_at(self.turns, history, parent)) is None:
            query = self._query(history, parent, ask)
            return Placed(codec, history, parent, query, key, "continued" if parent else "new")
        where = f"after its first {parent.end} messages" if parent else "in its opening, tools or first reply"
        if parent and history.replies[-1] >= parent.end:
            parent = None  # the model must see the later replies too, for which there are no tokens
        is_side_request = not history.replies and all(said.end - 1 > edited_at for said in self.turns)
        query = self._query(history, parent, ask)
        return Placed(codec, history, parent, query, key, "edited", where, None if is_side_request else edited_at)

    def _query(self, history: History, parent: Said | None, ask: Ask) -> Query:
        messages = history.messages
        if parent:
            messages = matching.renamed(messages[parent.end :], call_ids(messages[parent.end - 1]), parent.shown_ids)
        if ask.schema is not None and ask.schema != (parent and parent.ask.schema):
            messages = _asking_for(ask.schema, messages, opens=parent is None)
        earlier, tools = (parent.turn.completion, parent.turn.query.tools) if parent else (None, ask.tools)
        return Query(earlier, messages, tools, history.prefill, ask.forced_call, ask.one_call)

    def _start(self, request: Placed) -> _Attempt:
        def settle(_: object) -> None:
            if task.cancelled() or task.exception():
                self._attempts[key].remove(attempt)
                self._failed[key] += 1

        key, task = request.key, asyncio.create_task(self._sample(request, *self._sampling(request)))
        self._failed -= Counter([key])
        self._attempts.setdefault(key, []).append(attempt := _Attempt(task))
        task.add_done_callback(settle)
        return attempt

    async def _sample(self, request: Placed, settings: RunSettings, seeds: list[int]) -> list[Said]:
        async def one(seed: int) -> Said:
            node = await self.tree.grow(request.parent_turn, request.query, settings, seed)
            said = self._as_said(node, request, seed)
            self._add(said, request)
            return said

        if len(seeds) == 1:
            return [await one(seeds[0])]
        choices = [asyncio.create_task(one(seed)) for seed in seeds]
        try:
            return await asyncio.gather(*choices)
        finally:
            for choice in choices:
                choice.cancel()

    def _as_said(self, turn: Node, request: Placed, seed: int) -> Said:
        """The turn's reply and record become what the agent is told. Its tokens stay as they are."""
        parent, history, ask = request.parent, request.history, request.codec.ask
        length = tokens.length if (tokens := turn.completion.tokens) else None
        shown_ids = [call.id for call in turn.reply.calls]
        calls = [  # agents expect an ID to be new, also after a summary
            replace(call, id=matching.call_id(self.name, seed, length, index))
            if _NUMBERED_ID.fullmatch(call.id)
            else call
            for index, call in enumerate(turn.reply.calls)
        ]
        turn.reply = replace(turn.reply, calls=calls)
        added, reply, start = turn.messages[:-1], turn.reply.to_message(), 0
        if parent:
            added, start = matching.renamed(added, parent.shown_ids, call_ids(parent.messages[-1])), parent.end
            parent.continued = True
        turn.messages, turn.prefix_lost_at = [*added, reply], request.lost_at
        messages, marks = [*history.messages[start:], reply], [*history.marks[start:], history.mark(reply)]
        ask = replace(ask, tools=request.query.tools)  # so that a conversation holds one copy of them
        return Said(
            turn,
            secrets.token_hex(12),
            parent,
            start,
            messages,
            marks,
            history.tools_mark,
            ask,
            self.tree.completer,
            shown_ids,
        )

    def _admit(self, request: Placed) -> None:
        """Raises to refuse a request."""

    def _sampling(self, request: Placed) -> tuple[RunSettings, list[int]]:
        """The settings, and a seed for each choice."""
        ask = request.codec.ask
        seed = secrets.randbits(63) if ask.seed is None else ask.seed
        seeds = [derive_seed(seed, choice) if choice else seed % 2**63 for choice in range(ask.choices)]
        return ask.sampling.over(self.tree.settings), seeds

    def _add(self, said: Said, request: Placed) -> None:
        self.turns.append(said)


def finished(name: str) -> ApiError:
    return ApiError(409, "session_finished", f"Session {name!r} is finished. Give each episode an ID of its own.")


def _asking_for(schema: Json, messages: list[Message], opens: bool) -> list[Message]:
    fitting = f" that fits this JSON Schema: {as_text(schema)}" if schema else "."
    text = f"Give your final answer as JSON alone, with no other text and no code fence: one object{fitting}"
    if not opens:
        return [*messages, {"role": "user", "content": text}]
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
