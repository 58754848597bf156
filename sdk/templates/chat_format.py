"""Inspects a tokenizer and its chat template once, and holds what was found for all episodes to use."""

import copy
import hashlib
import warnings
from typing import Any, NamedTuple, get_args

import msgspec

from tokengym.environments.core.messages import Message, Tool
from tokengym.errors import TemplateError, UsageError, unknown_name
from tokengym.sdk.parsers import ToolFormat
from tokengym.sdk.parsers.core import adapted
from tokengym.sdk.records.trajectory import History
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.codec import Cache, Codec
from tokengym.sdk.templates.conventions import TemplateWarning
from tokengym.sdk.templates.inspection.message_style import find_style
from tokengym.sdk.templates.inspection.thinking import closing_text, find_switch, find_tags, set_thinking
from tokengym.sdk.templates.inspection.tool_syntax import TEACH, SyntaxFinder, named_format
from tokengym.sdk.templates.template import Conversation, Template


class _ToolList(NamedTuple):
    """A list of tools as it was offered, as the template takes it, and as text for a template that ignores it."""

    key: bytes
    offered: list[Tool]
    for_template: list[Tool]
    instructions: str


class ChatFormat:
    """All that is known of one model's chat format. Making one raises if the template cannot give exact tokens."""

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
        self.style = find_style(self.template)
        self.thinking_switch = find_switch(self.template, self.style)
        variables, self.style.switch_text = set_thinking(self.thinking_switch, thinking)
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
        self.style.altered_texts = tuple(filter(self._alters, self.template.needles))
        probe = self.template.render_plainly(self.style.opening([p.user(), p.assistant(), p.user(p.FOLLOW_UP)]), [])
        if not self.codec.agrees_on(probe):
            warnings.warn(
                "The tokenizer matches its added tokens in an unusual way (`normalized` or `single_word`), so the "
                "template's text may be split differently than by `apply_chat_template`. Sampled tokens stay exact.",
                TemplateWarning,
                stacklevel=1,
            )
        self._tool_lists: Cache[bytes, _ToolList] = Cache(1_000_000)

    def offered(self, tools: list[Tool] | None) -> list[Tool]:
        """Return a checked copy of the tools, which the caller cannot change."""
        return self._tool_list(tools).offered

    def with_history(self, history: History) -> "ChatFormat":
        """Return the same format in another history mode, without inspecting the template again."""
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
        """Return the opening of a conversation, with its messages and tools as the template takes them."""
        if not messages:
            raise UsageError("A conversation needs at least one message.")
        tool_list = self._tool_list(tools)
        shown = self.style.opening(messages, tool_list.instructions, self.style.switch_text)
        self.style.warn_of_altered_text(messages)
        return self.template.context(shown, tool_list.for_template, tool_list.key)

    def _tool_list(self, tools: list[Tool] | None) -> _ToolList:
        try:
            key = msgspec.json.encode(tools or [])
            if known := self._tool_lists.get(key):
                return known
            tools = msgspec.json.decode(key, type=list[Tool])  # A copy, which the caller cannot change.
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise UsageError(f"Tools must be a list of JSON objects: {error}") from None
        if tools and self.reading.doubt and self.style.writes_calls:
            warnings.warn(self.reading.doubt, TemplateWarning, stacklevel=1)
        return self._tool_lists.keep(key, _ToolList(key, tools, *self.style.tools(tools)), len(key))

    def _alters(self, needle: str) -> bool:
        text = f"{p.QUESTION}{needle}{p.FOLLOW_UP}"
        shown = self.template.attempt(self.style.opening([p.user(text)]), [])
        return self.codec.controls.shield(text) not in shown


def split_turns(messages: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Return the messages before the first assistant turn, and each assistant turn with those that answer it."""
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
