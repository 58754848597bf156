"""A tokenizer and its chat template, proved at construction to give exact tokens, and shared by all episodes."""

import copy
import hashlib
import re
import warnings
from typing import Any, get_args

import msgspec

from tokengym.environments.messages import Message, Tool
from tokengym.errors import TemplateError, UsageError, unknown_name
from tokengym.sdk.parsers import ToolFormat
from tokengym.sdk.tokens import probes as p
from tokengym.sdk.tokens.cache import Cache
from tokengym.sdk.tokens.codec import Codec
from tokengym.sdk.tokens.dialect import Dialect
from tokengym.sdk.tokens.seam import Seam
from tokengym.sdk.tokens.tape import Tape
from tokengym.sdk.tokens.template import Context, Template
from tokengym.sdk.tokens.thinking import closing_text, find_switch, find_tags, set_thinking
from tokengym.sdk.trajectory import History


class TemplateWarning(UserWarning):
    """The chat template shows the model something other than what was asked for."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        *,
        chat_template: str | None = None,
        tool_format: str | ToolFormat | None = None,
        history: History = "append",
        thinking: bool | None = None,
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
        self.dialect = Dialect(self.template, tool_format)
        self.tool_format = self.dialect.format.name
        self.thinking_switch = find_switch(self.template, self.dialect)
        variables, self._switch_text = set_thinking(self.thinking_switch, thinking)
        self.template.variables |= variables

        self.seam = Seam(self.template, self.dialect, tokenizer.eos_token)
        stops = self.seam.stop_tokens | {tokenizer.eos_token}
        self.stop_token_ids = tuple(sorted(self.codec.ids[token] for token in stops if token in self.codec.ids))

        tags = find_tags(self.template, self.dialect)
        self.has_reasoning = tags is not None
        self.reasoning_tags = tags or self.dialect.format.reasoning_tags[0]
        self.reasoning_end = closing_text(self.template, self.dialect, self.reasoning_tags[1])
        self.text_only_format = _without_calls(self.dialect.format)
        self.altered_texts = [needle for needle in self.template.needles if self._alters(needle)]
        """What the template deletes or replaces in a user's text."""
        probe = self.template.render_plainly(self.dialect.opening([p.user(), p.assistant(), p.user(p.FOLLOW_UP)]), [])
        if not self.codec.agrees_on(probe):
            warnings.warn(
                "The tokenizer matches its added tokens in an unusual way (`normalized` or `single_word`), so the "
                "template's text may be split differently than by `apply_chat_template`. Sampled tokens stay exact.",
                TemplateWarning,
                stacklevel=1,
            )
        self._toolboxes: Cache[bytes, tuple[list[Tool], str]] = Cache(8_000_000)

    def open(self, messages: list[Message], tools: list[Tool] | None = None) -> Tape:
        """An episode whose first prompt shows `messages` and `tools`."""
        context = self.context(messages, tools)
        tape = Tape(self, context, tools or [], sum(message["role"] == "assistant" for message in messages))
        tape.start(self.template.render(context))
        return tape

    def resume(self, messages: list[Message], tools: list[Tool] | None, token_ids: list[int]) -> Tape:
        """An episode after the assistant turn that ends `messages`, whose prompt and generation were `token_ids`."""
        opening, exchanges = split_turns(messages)
        if not exchanges or len(exchanges[-1]) > 1:
            raise UsageError("To resume from token IDs, the messages must end with the assistant turn that they hold.")
        tape = Tape(self, self.context(opening, tools), tools or [], earlier_turns=0)
        tape.restore(exchanges, token_ids)
        return tape

    def with_history(self, history: History) -> "ChatFormat":
        """The same template in another history mode, without examining it again."""
        other = copy.copy(self)
        other.history = history
        return other

    def check_thinking_budget(self) -> None:
        if self.thinking is False or not self.has_reasoning:
            cause = "`thinking` is off" if self.thinking is False else "the chat template has no reasoning tags"
            raise TemplateError(f"`thinking_budget` has no reasoning to close, because {cause}. Leave it unset.")

    def context(self, messages: list[Message], tools: list[Tool] | None) -> Context:
        if not messages:
            raise UsageError("A conversation needs at least one message.")
        try:
            key = msgspec.json.encode(tools or [])
        except (TypeError, ValueError) as error:
            raise UsageError(f"Tools must be JSON: {error}") from None
        shown_tools, instructions = self._toolboxes.get(key) or self._toolboxes.keep(key, self._toolbox(key), len(key))
        shown = self.dialect.opening(messages, instructions, self._switch_text)
        self.warn_of_altered_text(messages)
        return self.template.context(shown, shown_tools, key)

    def warn_of_altered_text(self, messages: list[Message]) -> None:
        for needle in self.altered_texts:
            for message in messages:
                text = str(message.get("content"))
                if needle in text and message["role"] in ("system", "user") and not self._is_switch(needle, text):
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

    def _toolbox(self, tools_json: bytes) -> tuple[list[Tool], str]:
        tools = msgspec.json.decode(tools_json)
        if tools and self.dialect.unreadable_calls and not self.dialect.shows_calls:
            warnings.warn(
                f"No parser reads the chat template's own tool calls, so the model is taught {self.tool_format} "
                "instead. To use the template's format, add its parser with `sdk.register_tool_format`.",
                TemplateWarning,
                stacklevel=1,
            )
        return self.dialect.tools(tools)

    def _alters(self, needle: str) -> bool:
        text = f"{p.QUESTION}{needle}{p.FOLLOW_UP}"
        shown = self.template.attempt(self.dialect.opening([p.user(text)]), [])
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


def _without_calls(tool_format: ToolFormat) -> ToolFormat:
    class TextOnly(ToolFormat):
        reasoning_tags = tool_format.reasoning_tags
        framing = tool_format.framing
        opener_pattern = "(?!)"

    return TextOnly(tool_format.name, tool_format.opener)
