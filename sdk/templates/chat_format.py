"""A tokenizer and its chat template, proved at construction to give exact tokens, and shared by all episodes."""

import copy
import hashlib
import re
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple, get_args

import msgspec

from tokengym.environments.core.messages import Message, Tool, ToolCall, text_of
from tokengym.errors import TemplateError, UsageError, unknown_name
from tokengym.sdk.cache import Cache
from tokengym.sdk.parsers import ToolFormat
from tokengym.sdk.parsers.format import adapted
from tokengym.sdk.records.trajectory import History
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.codec import Codec
from tokengym.sdk.templates.inspection.message_style import MessageStyle
from tokengym.sdk.templates.inspection.thinking import closing_text, find_switch, find_tags, set_thinking
from tokengym.sdk.templates.inspection.tool_syntax import TEACH, SyntaxFinder, named_format
from tokengym.sdk.templates.template import Conversation, Template


class TemplateWarning(UserWarning):
    """The chat template shows the model something other than what was asked for."""


class _Toolbox(NamedTuple):
    key: bytes
    offered: list[Tool]
    for_template: list[Tool]
    instructions: str


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        *,
        chat_template: str | None = None,
        tool_format: str | ToolFormat | None = None,
        history: History = "append",
        thinking: bool | None = None,
        model_stops: tuple[int, ...] = (),
        placeholder_ids: tuple[int, ...] = (),
    ) -> None:
        if history not in get_args(History):
            raise unknown_name("history mode", history, get_args(History))
        if thinking not in (None, True, False):
            raise UsageError(f"`thinking` is True, False or None, not {thinking!r}.")
        self.tokenizer = tokenizer
        self.history = history
        self.thinking = thinking
        self.codec = Codec(tokenizer)
        self.vocab_size = self.codec.vocab_size

        source = template_source(tokenizer, chat_template)
        self.template_hash = hash_of(source)
        self.template = Template(source, self.codec.controls, dict(tokenizer.special_tokens_map))
        self.style = MessageStyle(self.template)
        self.thinking_switch = find_switch(self.template, self.style)
        variables, self._switch_text = set_thinking(self.thinking_switch, thinking)
        self.template.variables |= variables

        tags = find_tags(self.template, self.style, self.thinking_switch, named_format(tool_format))
        finder = SyntaxFinder(self.template, self.style, tokenizer, tags)
        self.reading, self.boundary = finder.settle(tool_format, needs_seam=history != "template")
        is_replaced = self.style.is_taught and self.style.knows_tools
        self.tool_format = None if self.style.refusal else TEACH * is_replaced + self.style.format.name
        """The option that gives this format again."""
        stops = self.boundary.stop_tokens | {tokenizer.eos_token}
        stop_ids = {self.codec.ids[token] for token in stops if token in self.codec.ids}
        self.stop_token_ids = tuple(sorted(stop_ids | {id_ for id_ in model_stops if 0 <= id_ < self.vocab_size}))
        self.placeholder_ids = tuple(sorted({id_ for id_ in placeholder_ids if 0 <= id_ < self.vocab_size}))
        """The tokens that stand for an image, a video or a sound, and so must never be among sampled ones."""
        self.check_history()

        self.has_reasoning = tags is not None
        self.reasoning_tags = tags or self.style.format.reasoning_tags[0]
        self.reasoning_end = closing_text(self.template, self.style, self.reasoning_tags[1])
        self.text_only_format = adapted(self.style.format, opener_pattern="(?!)", closer="")
        self.altered_texts = [needle for needle in self.template.needles if self._alters(needle)]
        """What the template deletes or replaces in a user's text."""
        probe = self.template.render_plainly(self.style.opening([p.user(), p.assistant(), p.user(p.FOLLOW_UP)]), [])
        if not self.codec.agrees_on(probe):
            warnings.warn(
                "The tokenizer matches its added tokens in an unusual way (`normalized` or `single_word`), so the "
                "template's text may be split differently than by `apply_chat_template`. Sampled tokens stay exact.",
                TemplateWarning,
                stacklevel=1,
            )
        self._toolboxes: Cache[bytes, _Toolbox] = Cache(1_000_000)
        self._bridges: Cache[Hashable, tuple[str, list[int]]] = Cache(4_000_000)

    def bridge(
        self, context: Conversation, calls: list[ToolCall], messages: list[Message], reused: bool
    ) -> tuple[str, list[int]]:
        """What follows a turn with these calls, as text and as IDs that must not be changed.

        Episodes that open alike often get the same answer too, so it is kept where `context` will be `reused`.
        """
        try:
            key = reused and (context, msgspec.msgpack.encode([[(call.id, call.name) for call in calls], messages]))
        except (TypeError, ValueError, OverflowError):
            key = False
        if key and (known := self._bridges.get(key)):
            return known
        found = (text := self.boundary.bridge(context, calls, messages)), self.codec.encode(text)
        return self._bridges.keep(key, found, 4 * len(text) + sum(map(len, context.texts)) + 500) if key else found

    def offered(self, tools: list[Tool] | None) -> list[Tool]:
        """Return a checked copy of the tools, which the caller cannot change."""
        return self._toolbox(tools).offered

    def with_history(self, history: History) -> "ChatFormat":
        """The same template in another history mode, without examining it again."""
        other = copy.copy(self)
        other.history = history
        other.check_history()
        return other

    def check_history(self) -> None:
        if self.boundary.refusal and (self.history != "template" or not self.stop_token_ids):
            way_out = 'of your own, or set `history` to "template"' if self.stop_token_ids else "with an end token"
            raise TemplateError(f"{self.boundary.refusal} Pass a `chat_template` {way_out}.")

    def check_thinking_budget(self) -> None:
        if self.thinking is False or not self.has_reasoning:
            cause = "`thinking` is off" if self.thinking is False else "the chat template has no reasoning tags"
            raise TemplateError(f"`thinking_budget` has no reasoning to close, because {cause}. Leave it unset.")

    def context(self, messages: list[Message], tools: list[Tool] | None) -> Conversation:
        if not messages:
            raise UsageError("A conversation needs at least one message.")
        toolbox = self._toolbox(tools)
        shown = self.style.opening(messages, toolbox.instructions, self._switch_text)
        self.warn_of_altered_text(messages)
        return self.template.context(shown, toolbox.for_template, toolbox.key)

    def warn_of_altered_text(self, messages: list[Message]) -> None:
        for message in messages:
            text = text_of(message.get("content")) if message["role"] in ("system", "developer", "user") else ""
            for needle in self.altered_texts:
                if needle in text and not self._is_switch(needle, text):
                    warnings.warn(
                        f"The chat template alters {needle!r} in a {message['role']} message, and may act on it, so "
                        "the model does not see that text as it was written.",
                        TemplateWarning,
                        stacklevel=1,
                    )

    def _is_switch(self, needle: str, text: str) -> bool:
        """Whether `needle` stands only as a word of its own, and overrides no `thinking` option."""
        inside_word = re.search(rf"\S{re.escape(needle)}|{re.escape(needle)}\S", text)
        return needle.startswith("/") and not inside_word and self._switch_text in ("", needle)

    def _toolbox(self, tools: list[Tool] | None) -> _Toolbox:
        try:
            key = msgspec.json.encode(tools or [])
            if known := self._toolboxes.get(key):
                return known
            tools = msgspec.json.decode(key, type=list[Tool])  # A copy, which the caller cannot change.
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise UsageError(f"Tools must be a list of JSON objects: {error}") from None
        if tools and self.reading.doubt and self.style.writes_calls:
            warnings.warn(self.reading.doubt, TemplateWarning, stacklevel=1)
        return self._toolboxes.keep(key, _Toolbox(key, tools, *self.style.tools(tools)), len(key))

    def _alters(self, needle: str) -> bool:
        text = f"{p.QUESTION}{needle}{p.FOLLOW_UP}"
        shown = self.template.attempt(self.style.opening([p.user(text)]), [])
        return self.codec.controls.shield(text) not in shown


def split_turns(messages: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """The messages before the first assistant turn, and each assistant turn with the messages that answer it."""
    groups: list[list[Message]] = [[]]
    for message in messages:
        if message.get("role") == "assistant":
            groups.append([])
        groups[-1].append(message)
    return groups[0], groups[1:]


def hash_of(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def template_source(tokenizer: Any, chat_template: str | None) -> str:
    template = chat_template or tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default")
    if not template:
        raise TemplateError(
            "The tokenizer has no chat template. Use an instruct model's tokenizer, or pass a template as "
            "`chat_template` (--chat-template FILE)."
        )
    return str(template)
