"""Turns a conversation into the model's prompt, turn by turn, and parses what the model samples.

Sampled IDs are only ever appended, after exactly the prompt that the engine was given, and are never encoded again.
Every method takes a state and returns a new one, so two branches can go on from the same turn.
"""

import bisect
import functools
from array import array
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokengym.environments.core.images import Image, check_image_count
from tokengym.environments.core.messages import DecodedReply, Message, Reply, Tool, ToolCall, images_in, text_of
from tokengym.errors import HistoryError, UsageError
from tokengym.sdk.parsers.core import function_of, read_reply
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.chat_format import ChatFormat, split_turns
from tokengym.sdk.templates.codec import Cache, Runs
from tokengym.sdk.templates.template import Conversation
from tokengym.sdk.templates.tokenizer.processor import ImageExpander
from tokengym.sdk.types import Completion, Prompt, PromptImage


class RenderState(Struct, frozen=True, eq=False):
    """A conversation's tokens so far, and what the chat template needs to know to go on from them."""

    prompt: Prompt
    tools: list[Tool]
    opening: Conversation
    turns: int
    """How many assistant turns have ended. Their calls are numbered by it."""
    since: tuple[Message, ...] = ()
    """What the template must see of all that came after the opening."""
    switches: Mapping[str, Message] = {}
    """The last message with each string that the template looks for, such as `/no_think`."""
    turn_start: int = 0
    """Where the current turn begins in the prompt."""
    open_reasoning: str = ""
    """The opening of reasoning that the template put before the current turn, if any."""
    reply: Reply | None = None
    """The current turn, once it has ended."""
    given_turn: Message | None = None
    """The current turn as a client sent it, where its tokens came from that client."""
    runs: Runs = {}
    """Where each prompt is rendered whole, the texts of the latest one with their IDs."""


class Renderer:
    """Renders and parses turns. A turn is `open` or `extend`, then `add_sampled` once or more, then `parse`."""

    def __init__(self, chat_format: ChatFormat, images: ImageExpander | None = None) -> None:
        self.chat_format = chat_format
        self.images = images or ImageExpander(getattr(chat_format.tokenizer, "name_or_path", ""))
        self._codec, self._boundary = chat_format.codec, chat_format.boundary
        self._keeps_history = chat_format.history != "append" or chat_format.boundary.looks_back
        self._openings: Cache[Hashable, RenderState] = Cache(2_000_000)
        self._bridges: Cache[Hashable, tuple[str, list[int]]] = Cache(4_000_000)

    def open(self, messages: list[Message], tools: list[Tool] | None = None) -> RenderState:
        """Render the first prompt of a conversation."""
        try:
            key = msgspec.json.encode([messages, tools]), self.chat_format.template.now()
        except (TypeError, ValueError):
            return self._open(messages, tools)
        # The episodes of a group, and often of a whole run, open alike.
        return self._openings.get(key) or self._openings.keep(key, self._open(messages, tools), len(key[0]) + 2000)

    def resume(self, messages: list[Message], tools: list[Tool] | None, token_ids: list[int]) -> RenderState:
        """Return the state after the assistant turn that ends `messages`, given the tokens up to that turn's end."""
        opening, exchanges = split_turns(messages)
        if not exchanges or len(exchanges[-1]) > 1:
            raise UsageError("To resume from token IDs, the messages must end with the assistant turn that they hold.")
        turns, images = len(exchanges), self._images_in(messages)
        while len(exchanges) > 1 and not any(message.get("role") == "user" for message in opening):
            opening += exchanges.pop(0)  # Many templates need a user's message in every conversation.
        context, offered = self.chat_format.context(opening, tools), self.chat_format.offered(tools)
        state = RenderState(
            Prompt.of(token_ids, self.images.locate(token_ids, images) if images else ()), offered, context, turns
        )
        for turn, *answers in exchanges[:-1]:
            state = self._remember(state, turn, answers)
        return replace(state, given_turn=messages[-1], reply=Reply.from_message(messages[-1]))

    def extend(self, state: RenderState, messages: list[Message]) -> RenderState:
        """End the current turn, and render the prompt for the next one, which follows `messages`."""
        chat_format, (state, reply) = self.chat_format, self.parse(state)
        if images := self._images_in(messages, earlier=len(state.prompt.images)):
            images = images_in(messages := _in_call_order([reply.to_message(), *messages])[1:])
        later = self._remember(state, self._turn_message(state, reply) if self._keeps_history else {}, messages)
        if chat_format.history != "append":
            shown = chat_format.template.render(_conversation(later))
            whole, runs = self._codec.encode_again(shown, state.runs)
            later = replace(later, runs=runs)
            rendered, placed = self._expanded(whole, [each.image for each in state.prompt.images] + images, 0)
        if chat_format.history == "template":
            prompt = _rewritten(state.prompt, rendered, placed)
        else:
            reused = not (state.since or images)
            shown, ids = self.bridge(_conversation(state), reply.calls, messages, reused=reused)
            prompt = state.prompt.extended(*self._expanded(self._after_turn(state, ids), images, state.prompt.length))
            if chat_format.history == "strict":
                self._check_against(list(rendered), prompt.ids(), state.turns + 1)
        chat_format.style.warn_of_altered_text(messages)
        return self._begin_turn(later, prompt, shown)

    def bridge(
        self, context: Conversation, calls: list[ToolCall], messages: list[Message], reused: bool
    ) -> tuple[str, list[int]]:
        """Return the seam: what the template writes from the end of a turn with these calls to the start of the next.

        It comes as text, and as IDs that the caller must not change. Episodes that open alike often get the same
        `messages` too, so the seam is cached if `context` will be `reused`.
        """
        try:
            key = reused and (context, msgspec.msgpack.encode([[(call.id, call.name) for call in calls], messages]))
        except (TypeError, ValueError, OverflowError):
            key = False
        if key and (known := self._bridges.get(key)):
            return known
        found = (text := self._boundary.bridge(context, calls, messages)), self._codec.encode(text)
        return self._bridges.keep(key, found, 4 * len(text) + sum(map(len, context.texts)) + 500) if key else found

    def prefill(self, state: RenderState, message: Message) -> RenderState:
        """Begin the turn with this assistant message, which the model then goes on with."""
        if message.get("tool_calls"):
            raise UsageError("A conversation cannot end with an assistant's call. Add its result.")
        if images_in([message]):
            raise UsageError("A reply cannot begin with an image. Show it in a user's message.")
        shield, opening = self._codec.controls.shield, self.chat_format.reasoning_tags[0]
        markup, reasons = "", bool(state.open_reasoning)
        if thought := message.get("reasoning_content"):
            markup, reasons = ("" if reasons else opening) + shield(thought), True
        if text := text_of(message.get("content")):
            markup += (self.chat_format.reasoning_end if reasons else self._boundary.head) + shield(text)
        return self.add_markup(state, markup)

    def begin_call(self, state: RenderState, name: str) -> RenderState:
        """Begin the turn with a call of this tool or, with no name, with all that the calls of every tool share."""
        codec, render = self._codec, self.chat_format.style.format.render_calls
        names = [name] if name else [function_of(tool)["name"] for tool in state.tools]
        calls = [render([ToolCall(codec.controls.shield(name), values)]) for name in names for values in ({}, {"a": 1})]
        ids = codec.encode(functools.reduce(p.shared_start, calls).removeprefix(self._boundary.primer), continues=True)
        # The model might have joined the last piece to what follows it, so that piece is left to the model.
        whole = ids if len(ids) == 1 or ids[-1] in codec.ids.values() else ids[:-1]
        return self.add_sampled(self.close_reasoning(state), whole)

    def add_sampled(self, state: RenderState, token_ids: list[int]) -> RenderState:
        """Add tokens to the current turn, exactly as they are."""
        if state.reply is not None:
            raise UsageError("This turn has ended. Call `extend` before sampling the next one.")
        return replace(state, prompt=state.prompt.extended(token_ids))

    def add_markup(self, state: RenderState, markup: str) -> RenderState:
        """Add the template's own words to the current turn. They are not trained."""
        return self.add_sampled(state, self._codec.encode(markup, continues=True))

    def rewind(self, state: RenderState, length: int) -> RenderState:
        """Keep only the first `length` tokens of the current turn, which has not ended."""
        return replace(state, prompt=state.prompt.first(state.turn_start + length))

    def turn_ids(self, state: RenderState) -> list[int]:
        """Return the tokens of the current turn, without its stop token."""
        return self._packed_turn(state).tolist()

    def in_reasoning(self, state: RenderState) -> bool:
        opening, closing = self.chat_format.reasoning_tags
        text = state.open_reasoning + self._codec.decode(self._packed_turn(state))
        return text.lstrip().startswith(opening) and closing not in text

    def close_reasoning(self, state: RenderState) -> RenderState:
        """End open reasoning with the template's own words, which are not trained."""
        if not self.in_reasoning(state):
            return state
        return self.add_markup(state, self.chat_format.reasoning_end)

    def parse(self, state: RenderState) -> tuple[RenderState, Reply]:
        """End the current turn, and read its reasoning, text and calls."""
        if state.reply is not None:
            return state, state.reply
        reply = self.read(state, self._codec.decode(self._packed_turn(state)))
        return self.end_turn(state, reply), reply

    def read(self, state: RenderState, text: str) -> Reply:
        """Parse a text as if it were the current turn."""
        tool_format = self.chat_format.style.format if state.tools else self.chat_format.text_only_format
        return read_reply(self._boundary.unframed(text), tool_format, state.tools, bool(state.open_reasoning))[0]

    def end_turn(self, state: RenderState, reply: Reply) -> RenderState:
        """End the current turn, whose tokens say `reply`."""
        reply.number_calls(state.turns)
        return replace(state, reply=reply, turns=state.turns + 1)

    def _packed_turn(self, state: RenderState) -> "array[int]":
        ids = state.prompt.packed(state.turn_start)
        return ids[:-1] if ids and ids[-1] in self.chat_format.stop_token_ids else ids

    def _open(self, messages: list[Message], tools: list[Tool] | None) -> RenderState:
        if images := self._images_in(messages):
            images = images_in(messages := _in_call_order(messages))
        context = self.chat_format.context(messages, tools)
        turns, shown = sum(m["role"] == "assistant" for m in messages), self.chat_format.template.render(context)
        state = RenderState(Prompt(), self.chat_format.offered(tools), context, turns)
        return self._begin_turn(state, Prompt().extended(*self._expanded(self._codec.encode(shown), images, 0)), shown)

    def _begin_turn(self, state: RenderState, prompt: Prompt, shown: str) -> RenderState:
        opening = self.chat_format.reasoning_tags[0]
        reasoning = shown[shown.rindex(opening) :] if shown[-64:].rstrip().endswith(opening) else ""
        return replace(
            state, prompt=prompt, turn_start=prompt.length, open_reasoning=reasoning, reply=None, given_turn=None
        )

    def _images_in(self, messages: list[Message], earlier: int = 0) -> list[Image]:
        """Return the images of some messages, and have the template ready to show them."""
        if images := images_in(messages):
            check_image_count(earlier + len(images))
            self.chat_format.style.placeholder = self.images.placeholder
        return images

    def _expanded(
        self, ids: Sequence[int], images: list[Image], start: int
    ) -> tuple[Sequence[int], tuple[PromptImage, ...]]:
        return self.images.expand(list(ids), images, start) if images else (ids, ())

    def _after_turn(self, state: RenderState, ids: list[int]) -> list[int]:
        """Return the IDs that follow a turn, less the end token if the model has sampled one."""
        codec, boundary = self._codec, self._boundary
        ending = state.prompt.ids(max(state.turn_start, state.prompt.length - max(len(boundary.lead), 1)))
        last = ending[-1] if ending else None
        if last == ids[0] or any(last == codec.ids[token] for token in boundary.other_ends):
            return ids[1:]
        if last in self.chat_format.stop_token_ids or not boundary.lead or codec.decode(ending).endswith(boundary.lead):
            return ids
        return codec.encode(boundary.lead, continues=True) + ids

    def _turn_message(self, state: RenderState, reply: Reply) -> Message:
        """Return the turn as a message: the model's very text, unless the template has fields for its parts."""
        if state.given_turn is not None:
            return state.given_turn
        style, codec, opened = self.chat_format.style, self._codec, state.open_reasoning
        markup = self._boundary.unframed(codec.decode_markup(self.turn_ids(state)))
        thought, closing, answer = (opened + markup).partition(self.chat_format.reasoning_tags[1])
        if style.format.framing or (style.reads_reasoning and (reply.reasoning or closing or opened)):
            return reply.to_message()
        if not (reply.calls and style.shows_calls):
            return p.assistant(codec.controls.content(thought + closing + answer if closing else markup))
        text = codec.controls.shield(reply.content)
        if closing and (reply.reasoning or opened):
            gap = answer[: len(answer) - len(answer.lstrip())] if text else ""
            text = thought + closing + gap + text.lstrip()
        return reply.to_message() | {"content": codec.controls.content(text)}

    def _remember(self, state: RenderState, turn: Message, answers: list[Message]) -> RenderState:
        """Keep what the template will need of a turn and its answers: all of it, or only what may steer later turns."""
        exchange = self.chat_format.style.exchange
        if self._keeps_history:
            return replace(state, since=state.since + tuple(exchange([turn, *answers])))
        for message in answers:
            for needle in self.chat_format.template.needles if message["role"] != "tool" else ():
                if needle in text_of(message.get("content")):
                    switches = {key: old for key, old in state.switches.items() if key != needle} | {needle: message}
                    turns = [each for switch in switches.values() for each in (p.assistant(), switch)]
                    state = replace(state, switches=switches, since=tuple(exchange(turns)))
        return state

    def _check_against(self, rendered: list[int], ids: list[int], turn: int) -> None:
        codec = self._codec
        ours, theirs = codec.decode(ids), codec.decode(rendered)
        if ours != theirs:
            shared = p.shared_start(ours, theirs)
            index = codec.index_at(ids, len(shared))
            place = len(p.shared_start(shared, codec.decode(ids[:index])))
            raise HistoryError(
                f"The prompt for turn {turn} differs from the chat template's at token index "
                f"{index}, after {ours[max(0, place - 40) : place]!r}: the "
                f"model saw {ours[place : place + 40]!r}, and the template shows {theirs[place : place + 40]!r}. "
                'Set `history` to "append" to keep what the model saw, or to "template" to follow the template.'
            )


def _conversation(state: RenderState) -> Conversation:
    return state.opening.extended(list(state.since)) if state.since else state.opening


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Put tools' results in the order of their calls. Some templates do so themselves, which would swap the images."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message.get("role") == "tool"):
        calls = (ordered[-1].get("tool_calls") or ()) if are_results and ordered else ()
        numbers = {call.get("id"): number for number, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: numbers.get(message.get("tool_call_id"), len(numbers)))
    return ordered


def _rewritten(earlier: Prompt, ids: Sequence[int], images: tuple[PromptImage, ...]) -> Prompt:
    """Make a prompt that was rendered whole. It extends the earlier one if the template has changed nothing in that."""
    if array("I", ids[: earlier.length]).tobytes() == b"".join(earlier.all_chunks()):
        return earlier.extended(ids[earlier.length :], images[len(earlier.images) :])
    return Prompt.of(ids, images, reusing=earlier.all_chunks())


def stop_at(chat_format: ChatFormat, ids: list[int], stops: Sequence[str]) -> tuple[int, str]:
    """Find the first stop string in a turn.

    Return how many IDs to keep, which includes the one that completes the string, and their text from the string on.
    That text is empty if there is no stop string.
    """

    def tail(end: int) -> str:
        text = chat_format.codec.decode(ids[:end])
        return text[min((text.index(stop) for stop in stops if stop in text), default=len(text)) :]

    last = len(ids) - (bool(ids) and ids[-1] in chat_format.stop_token_ids)
    if not tail(last):
        return len(ids), ""
    end = bisect.bisect_left(range(last), True, key=lambda end: bool(tail(end)))
    return end, tail(end)


def cut_reply(reply: Reply, tail: str) -> Reply:
    """Remove from a reply the `tail` that `stop_at` found."""
    if tail and reply.content:
        reply.content = reply.content.rstrip().removesuffix(tail.strip()).rstrip()
    elif tail and not reply.calls:
        reply.reasoning = reply.reasoning.removesuffix(tail.strip()).rstrip()
    return reply


def decode_turn(chat_format: ChatFormat, completion: Completion, parent: Completion | None) -> DecodedReply:
    """Decode a turn as TRL and verl do for their reward functions: unparsed, and without special tokens.

    A parsed reply cannot give this text back, since it does not say which tags or white space the model wrote. The
    result is empty if the reply's `content` is all of it.
    """
    tokens, start, decode = completion.tokens, completion.sampled_from, chat_format.codec.decode
    assert tokens is not None
    if parent and parent.tokens and tokens.extends(parent.tokens):
        added, between = tokens.packed(parent.tokens.length), start - parent.tokens.length
        return {
            "before": decode(added[:between], skip_special=True),
            "text": decode(added[between:], skip_special=True),
        }
    text = decode(sampled := tokens.ids(start), skip_special=True)
    if text.startswith(" ") and not chat_format.tokenizer.backend_tokenizer.decode(sampled).startswith(" "):
        text = text[1:]  # SentencePiece tokenizers drop the space that begins a text
    reply = completion.reply
    return {} if reply.content == text and not (reply.calls or reply.reasoning) else {"text": text}
