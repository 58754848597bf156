"""Answers an agent's chat requests on one tree, by the same rules for an endpoint and for the gateway.

A history that continues a turn goes on from that turn's very tokens. Each turn that reaches the agent is trained once,
and a retry gets the turn that was sampled for the first try.
"""

import asyncio
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tokengym.environments.core.messages import Message, as_text, text_of
from tokengym.errors import ContextOverflow
from tokengym.sdk import spawned
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.errors import ApiError, invalid, unsupported
from tokengym.sdk.chat_api.history import THINK, ChatHistory, call_ids
from tokengym.sdk.chat_api.history_reader import HistoryReader
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import ChatRequest, Json, RequestOptions
from tokengym.sdk.episodes.tree import Limit, Node, Tree
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.types import Query, derive_seed

Prefix = Literal["new", "continued", "edited", "replayed", "given"]
"""Where a reply's prompt came from."""

_NUMBERED_ID = re.compile("c[0-9a-f]{8}")


@dataclass(slots=True)
class MatchedRequest:
    """A request, together with its place in the tree."""

    request: ChatRequest
    history: ChatHistory
    parent: ChatTurn | None
    query: Query
    key: int
    """A request that repeats this one has the same key."""
    prefix: Prefix
    edit: str = ""
    """Where the history was edited, in words."""
    lost_at: int | None = None
    """The position of the first edited message. It is None for a side request, such as one for a title."""

    @property
    def parent_node(self) -> Node | None:
        return self.parent.node if self.parent else None


class SessionOptions(Struct, frozen=True, kw_only=True):
    """All the ways in which sessions differ. The defaults are an endpoint's, and the gateway changes some."""

    in_run: bool = True
    """Whether the tree belongs to a run. The run's seed then stands, and a request can only lower its token limit."""
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    """Values that replace those of each request in a run."""
    token_fields: bool = False
    """Whether each chat completion's message carries its token IDs."""
    on_edit: Literal["segment", "error"] = "segment"
    on_repeat: Literal["replay", "resample"] = "resample"
    admit: "Callable[[ChatSession, MatchedRequest], None] | None" = None
    """Called before each new turn. It raises to refuse the request."""
    resume: "Callable[[ChatSession, MatchedRequest], None] | None" = None
    """Called for a request that continues no turn of the tree. It may go on from tokens that the request brings."""
    on_turn: "Callable[[ChatSession, MatchedRequest, ChatTurn], None] | None" = None
    """Called when a turn has been sampled, even if its client has left."""


@dataclass(eq=False, slots=True)
class _SamplingTask:
    """The task that samples for one request. It outlives a client that gives up, so that a retry can find it."""

    task: "asyncio.Task[list[ChatTurn]]"
    waiting: int = 0
    delivered: bool = False


class ChatSession:
    """Matches each request to the turns of `tree`, and samples the next one."""

    def __init__(self, tree: Tree, options: SessionOptions, name: str = "") -> None:
        self.tree, self.options, self.name = tree, options, name
        self.turns: list[ChatTurn] = []
        self.closed = False
        self._model: str | None = None
        self.reader, self._deliveries = HistoryReader(), 0
        self._began, self._seeds_drawn = spawned.now(), itertools.count()
        self._latest: ChatHistory | None = None
        self._attempts: dict[int, list[_SamplingTask]] = {}
        """The sampling tasks that are running or have succeeded, by the key of their request."""
        self._failed: Counter[int] = Counter()
        """How many times each request has failed and has not yet been tried again."""

    async def answer(self, request: ChatRequest, is_retry: bool) -> tuple[list[ChatTurn], Prefix]:
        """Return a turn for each choice of a request. `is_retry` says that its client has marked it as a retry."""
        self._check(request.options)
        matched = self._match(request)
        if attempt := self._earlier_attempt(matched.key, is_retry):
            matched.prefix = "replayed"
        else:
            self._prepare(matched)
            attempt, self._model = self._start(matched), self._model or request.options.model
        attempt.waiting += 1
        try:
            await asyncio.wait([attempt.task])  # which, when cancelled, leaves the task running
        finally:
            attempt.waiting -= 1
        if self.closed:
            raise finished(self.name)
        for turn in (turns := attempt.task.result())[::-1]:
            turn.delivered = self._deliveries = self._deliveries + 1
        attempt.delivered = True
        return turns, matched.prefix

    def count_tokens(self, request: ChatRequest) -> int:
        """Return the length of the prompt that `answer` would sample from."""
        if not isinstance(completer := self.tree.completer, TokenCompleter):
            raise unsupported("count_tokens", "this policy has no tokenizer")
        self._check_size(query := self._match(request).query)
        return completer.render(query).prompt.length

    @property
    def is_busy(self) -> bool:
        return any(not attempt.task.done() for attempts in self._attempts.values() for attempt in attempts)

    def played(self) -> list[ChatTurn]:
        """Return the turns that have reached the agent. Only those are recorded."""
        return [turn for turn in self.turns if turn.delivered or turn.continued]

    def named(self, id_: str, param: str) -> ChatTurn:
        """Return the turn whose reply has this ID, with any API's prefix. An error names the field `param`."""
        wanted = re.split("[-_]", id_)[-1]
        if turn := next((turn for turn in reversed(self.turns) if turn.id == wanted and turn.delivered), None):
            return turn
        code = "previous_response_not_found" if param == "previous_response_id" else "invalid_value"
        raise ApiError(400, code, f"`{param}` is {id_[:80]!r}, and this session gave no such reply.", param)

    def close(self) -> None:
        self.closed = True
        for attempts in self._attempts.values():
            for attempt in attempts:
                attempt.task.cancel()

    def _check(self, asked: RequestOptions) -> None:
        run, first = self.tree.settings, self._model
        if self.closed:
            raise finished(self.name)
        if asked.model and first and asked.model != first and not {asked.model, first} <= {"policy", run.model}:
            reason = (
                f"this episode began with {first[:80]!r}, and {asked.model[:80]!r} would be answered by the same "
                "policy and trained on. Send a judge's calls to another address, and give the policy one name"
            )
            raise unsupported("model", reason)
        if asked.thinking not in (None, run.thinking):
            raise unsupported("chat_template_kwargs", "one template serves all requests. Set it with --thinking")
        if asked.token_data:
            raise unsupported("nvext", "an episode is made of messages, so only the gateway takes `token_data`")

    def _read_history(self, request: ChatRequest) -> ChatHistory:
        """Return the whole conversation that a request stands for."""
        asked, completer = request.options, self.tree.completer
        messages = self.reader.messages(request)
        if asked.previous is not None:
            previous = self.named(asked.previous, "previous_response_id")
            earlier = [message for turn in previous.path() for message in turn.messages]
            messages = earlier[previous.has_instructions :] + messages
            request.inherit_tools(previous.history_tools)
        if asked.instructions:
            messages = [{"role": "system", "content": asked.instructions}, *messages]
        tags = completer.chat_format.reasoning_tags if isinstance(completer, TokenCompleter) else THINK
        self._latest = ChatHistory(messages, asked.offered_tools(), tags, self._latest)
        return self._latest

    def _find_parent(self, request: ChatRequest, history: ChatHistory) -> ChatTurn | None:
        """Return the turn that a history continues, and set any prefill apart."""
        if request.options.ends_in_prefill:
            history.take_prefill()
        rivals = matching.find(self.turns, history)
        if len(rivals) > 1:
            generated = request.token_ids(rivals[0].end - 1)[1]
            rivals = [max(rivals, key=lambda turn: matching.likeness(turn, history, generated))]
        if request.options.ends_in_prefill is None and not (rivals and rivals[0].end == len(history.messages)):
            history.take_prefill()
        if not history.messages:
            raise invalid("messages", "`messages` holds nothing for the model to answer.")
        return rivals[0] if rivals else None

    def _match(self, request: ChatRequest) -> MatchedRequest:
        asked, history = request.options, self._read_history(request)
        parent = self._find_parent(request, history)
        options = asked.sampling, asked.seed, asked.choices, asked.forced_call, asked.single_call, asked.schema
        key = hash(
            (parent, history.tools_hash, *history.hashes, repr((options, history.prefill)), *asked.required_prefix)
        )
        if (edited_at := matching.edited_at(self.turns, history, parent)) is None:
            query = _query(history, parent, asked)
            return MatchedRequest(request, history, parent, query, key, "continued" if parent else "new")
        where = f"after its first {parent.end} messages" if parent else "in its opening, tools or first reply"
        if parent and history.replies[-1] >= parent.end:
            parent = None  # the model must see the later replies too, for which there are no tokens
        is_side_request = not history.replies and all(turn.end - 1 > edited_at for turn in self.turns)
        query, lost_at = _query(history, parent, asked), None if is_side_request else edited_at
        return MatchedRequest(request, history, parent, query, key, "edited", where, lost_at)

    def _earlier_attempt(self, key: int, is_retry: bool) -> _SamplingTask | None:
        """Return the attempt that answers a repeated request, or None if the request needs a sample of its own."""
        earlier = self._attempts.get(key, [])
        if abandoned := next((attempt for attempt in earlier if not (attempt.waiting or attempt.delivered)), None):
            return abandoned
        if earlier and (self.options.on_repeat == "replay" or (is_retry and not self._failed[key])):
            return min(reversed(earlier), key=lambda attempt: attempt.delivered)
        return None

    def _prepare(self, matched: MatchedRequest) -> None:
        """Make a request ready to be sampled, or refuse it."""
        tree, options = self.tree, self.options
        tree.check_in_play()
        if options.admit:
            options.admit(self, matched)
        try:
            self._check_size(matched.query)
        except ContextOverflow as overflow:  # the record must show it, as it shows an overflow that the policy finds
            tree.calls, overflow.episode_key = tree.calls + 1, tree.key
            tree.limit = Limit(tree.calls, ContextOverflow(str(overflow)))
            raise
        if options.resume and matched.prefix == "new":
            options.resume(self, matched)
        if matched.edit and options.on_edit == "error":
            message = (
                f"The history was edited {matched.edit}. Send it back as it was, "
                "or start the gateway with --on-edit segment to let an edit begin a new segment."
            )
            raise ApiError(400, "history_edited", message, "messages")
        if required := matched.request.options.required_prefix:
            completer = tree.completer
            prompt = completer.render(matched.query).prompt.ids() if isinstance(completer, TokenCompleter) else []
            if prompt[: len(required)] != required:
                raise unsupported("required_prefix_token_ids", "the prompt for these messages does not begin with them")

    def _check_size(self, query: Query) -> None:
        """Refuse a flood of text, wherever it stands in a request, before tokenizing it holds up other episodes."""
        completer, run = self.tree.completer, self.tree.settings
        if isinstance(completer, TokenCompleter) and run.max_context:
            texts = list(_texts_to_show(query, completer.chat_format.reasoning_tags[1]))
            if sum(map(len, texts)) > 2 * run.max_context:
                completer.check_fits([{"role": "user", "content": text} for text in texts], run)

    def _start(self, matched: MatchedRequest) -> _SamplingTask:
        def forget_if_failed(_: object) -> None:
            if task.cancelled() or task.exception():
                self._attempts[key].remove(attempt)
                self._failed[key] += 1

        settings, seeds = self._settings_for(matched.request.options.sampling), self._seeds_for(matched)
        key, task = matched.key, asyncio.create_task(self._sample(matched, settings, seeds))
        self._failed -= Counter([key])
        self._attempts.setdefault(key, []).append(attempt := _SamplingTask(task))
        task.add_done_callback(forget_if_failed)
        return attempt

    def _settings_for(self, asked: SamplingOptions) -> RunSettings:
        """Return the sampling settings for a request. In a run it may lower `max_tokens`, but never raise it."""
        run = self.tree.settings
        settings = asked.over(run)
        if not self.options.in_run:
            return settings
        # A harness asks for as many tokens as its maker's model allows.
        settings = replace(settings, max_tokens=min(filter(None, (settings.max_tokens, run.max_tokens)), default=None))
        is_compared = (run.group_size or 1) > 1 and self.tree.name not in run.seats
        if is_compared and _is_greedy(asked):  # a group's episodes would be alike, and teach nothing
            settings = replace(settings, sampling=run.sampling)
        return self.options.sampling.over(settings)

    def _seeds_for(self, matched: MatchedRequest) -> list[int]:
        """Return a seed for each choice. In a run they come from the run's seed, and otherwise from the request's."""
        asked = matched.request.options
        if self.options.in_run:
            parent, options = matched.parent_node, (asked.sampling, asked.forced_call)
            times = itertools.islice(self._seeds_drawn, asked.choices)
            return [self.tree.seed_for(parent, matched.query, options, False, (*self._began, time)) for time in times]
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        return [derive_seed(seed, choice) if choice else seed % 2**63 for choice in range(asked.choices)]

    async def _sample(self, matched: MatchedRequest, settings: RunSettings, seeds: list[int]) -> list[ChatTurn]:
        async def one(seed: int) -> ChatTurn:
            node = await self.tree.grow(matched.parent_node, matched.query, settings, seed)
            self.turns.append(turn := self._chat_turn(node, matched))
            if self.options.on_turn:
                self.options.on_turn(self, matched, turn)
            return turn

        if len(seeds) == 1:
            return [await one(seeds[0])]
        choices = [asyncio.create_task(one(seed)) for seed in seeds]
        try:
            return await asyncio.gather(*choices)
        finally:
            for choice in choices:
                choice.cancel()

    def _chat_turn(self, node: Node, matched: MatchedRequest) -> ChatTurn:
        """Describe a new turn as the agent will know it. Its calls get unique IDs, and its tokens stay as they are."""
        parent, history, request = matched.parent, matched.history, matched.request
        length = tokens.length if (tokens := node.completion.tokens) else None
        shown_ids = [call.id for call in node.reply.calls]
        calls = [  # agents expect an ID to be new, also after a summary
            replace(call, id=matching.call_id(self.name, node.seed, length, index))
            if _NUMBERED_ID.fullmatch(call.id)
            else call
            for index, call in enumerate(node.reply.calls)
        ]
        node.reply = replace(node.reply, calls=calls)
        added, reply, start, history_tools = node.messages[:-1], node.reply.to_message(), 0, request.history_tools
        if parent:
            added, start = matching.renamed(added, parent.shown_ids, call_ids(parent.messages[-1])), parent.end
            parent.continued = True
            if history_tools == parent.history_tools:
                history_tools = parent.history_tools  # so that a conversation holds one copy of them
        node.messages, node.prefix_lost_at = [*added, reply], matched.lost_at
        return ChatTurn(
            node,
            secrets.token_hex(12),
            parent,
            start,
            messages=[*history.messages[start:], reply],
            hashes=[*history.hashes[start:], history.hash_reply(reply)],
            tools_hash=history.tools_hash,
            shown_ids=shown_ids,
            schema=request.options.schema,
            has_instructions=bool(request.options.instructions),
            history_tools=history_tools,
        )


def finished(name: str) -> ApiError:
    return ApiError(409, "session_finished", f"Session {name!r} is finished. Give each episode an ID of its own.")


def _query(history: ChatHistory, parent: ChatTurn | None, asked: RequestOptions) -> Query:
    """Return what the policy is asked: the messages that follow `parent`."""
    messages = history.messages
    if parent:
        messages = matching.renamed(messages[parent.end :], call_ids(messages[parent.end - 1]), parent.shown_ids)
    if asked.schema is not None and asked.schema != (parent and parent.schema):
        messages = _asking_for(asked.schema, messages, opens=parent is None)
    earlier, tools = (parent.node.completion, parent.node.query.tools) if parent else (None, history.tools)
    return Query(earlier, messages, tools, history.prefill, asked.forced_call, asked.single_call, asked.enforced_schema)


def _asking_for(schema: Json, messages: list[Message], opens: bool) -> list[Message]:
    """Return the messages with a sentence that asks for JSON. In an opening, it goes into the system message."""
    fitting = f" that fits this JSON Schema: {as_text(schema)}" if schema else "."
    text = f"Give your final answer as JSON alone, with no other text and no code fence: one object{fitting}"
    if not opens:
        return [*messages, {"role": "user", "content": text}]
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _texts_to_show(query: Query, reasoning_end: str) -> Iterator[str]:
    """Yield the texts that a query adds to the prompt.

    Many templates drop the reasoning of earlier turns, so only the longest counts. It had to fit when it was sampled.
    """
    reasonings = [""]
    for message in [*query.messages, query.prefill] if query.prefill else query.messages:
        text = text_of(message["content"])
        if message["role"] == "assistant":
            inline, _, text = text.rpartition(reasoning_end)
            reasonings += inline, message.get("reasoning_content", "")
        yield from (text, message.get("name", ""), message.get("tool_call_id", ""))
        for call in message.get("tool_calls", ()):
            yield from (call["id"], *call["function"].values())
    yield max(reasonings, key=len)
    if query.parent is None:
        yield from map(as_text, query.tools)


def _is_greedy(asked: SamplingOptions) -> bool:
    """Tell whether a request leaves sampling almost no choice. Some clients send a tiny value in place of 0."""
    return asked.top_k == 1 or any(value is not None and value <= 0.01 for value in (asked.temperature, asked.top_p))
