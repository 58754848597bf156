"""What one chat template expects, as plain data that a turn applies. `inspection/` finds the values, once.

`MessageStyle` turns OpenAI chat messages into the ones that the template takes. `TurnBoundary` knows where the model's
turn ends, and so which text the template writes from there to the next turn.
"""

import re
import warnings
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from tokengym.environments.core.images import is_image_part
from tokengym.environments.core.messages import Message, Tool, ToolCall, as_text, text_of
from tokengym.errors import TemplateError, UsageError
from tokengym.sdk.parsers import FORMATS, ToolFormat
from tokengym.sdk.parsers.core import function_of
from tokengym.sdk.templates.codec import FENCE, Controls, Markup
from tokengym.sdk.templates.probes import TOOL_NAME
from tokengym.sdk.templates.repairs import Repair, joined
from tokengym.sdk.templates.template import MARKER, Conversation, Template
from tokengym.sdk.templates.tool_schemas import printable

DEFAULT_FORMAT = FORMATS["nemotron_json"]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class TemplateWarning(UserWarning):
    """The chat template shows the model something other than what was asked for."""


@dataclass(eq=False)
class MessageStyle:
    """The form in which a template takes messages. What it would ignore is written into the text that it does show."""

    template: Template
    controls: Controls
    format: ToolFormat = DEFAULT_FORMAT
    is_taught: bool = False
    """Whether we teach the model this format, in place of the template's own."""
    refusal: str = ""
    """Why no tools can be offered, if none can."""
    fault: str = ""
    """How the template fails on tools, if it does."""
    knows_tools: bool = False
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    writes_calls: bool = True
    """Whether it writes calls at all, even if only in a message with null content, which history cannot use."""
    one_call_a_turn: bool = False
    rewrites_schemas: bool = False
    text_as_parts: bool = False
    arguments_as_text: bool = False
    reads_reasoning: bool = False
    reasoning_fields: tuple[str, ...] = ()
    required_fields: Message = field(default_factory=dict)
    """The fields that it demands of every assistant message, with empty values."""
    repairs: list[Repair] = field(default_factory=list)
    placeholder: str = ""
    """The token that it writes for an image, once a processor has named it."""
    switch_text: str = ""
    """What the system message must say to turn reasoning on or off, such as `/no_think`."""
    altered_texts: tuple[str, ...] = ()
    """What it deletes or replaces in a user's text."""

    def tools(self, tools: list[Tool]) -> tuple[list[Tool], str]:
        """Return the tools for the template, and the instructions that take their place if it ignores them."""
        if tools and self.refusal:
            raise TemplateError(self.refusal)
        tools = [_chat_tool(tool) for tool in tools]
        if self.shows_tools or not tools:
            return [printable(tool, self.template) for tool in tools] if self.rewrites_schemas else tools, ""
        return [], self.controls.content(self.format.instructions(self.controls.shield_all(tools)))

    def opening(self, messages: list[Message], *system_additions: str) -> list[Message]:
        """Convert the first messages of a conversation, and add some text to its system message."""
        shown = list(map(self._message, messages))
        for addition in filter(None, system_additions):
            system = {"role": "system", "content": addition}
            if shown[0]["role"] in ("system", "developer"):
                shown[0] = joined(shown[0], system, self.controls)
            else:
                shown.insert(0, system)
        return self._repaired(shown)

    def exchange(self, messages: list[Message]) -> list[Message]:
        """Convert an assistant turn and the messages that answer it."""
        return self._repaired(list(map(self._message, messages)))

    def _repaired(self, messages: list[Message]) -> list[Message]:
        if not self.shows_results:
            messages = self._results_as_user(messages)
        roles = {message["role"] for message in messages}
        for repair in self.repairs:
            if repair.role in roles:
                messages = repair.apply(messages, self.controls)
                roles = {message["role"] for message in messages}
        if self.text_as_parts or self.placeholder:
            return list(map(self._with_parts, messages))
        return messages

    def _with_parts(self, message: Message) -> Message:
        """Give a message's content as a list of parts, where it has images or where the template wants that."""
        content = message["content"]
        if not (self.placeholder and isinstance(content, Markup) and self.placeholder in content):
            return message | {"content": [{"type": "text", "text": content}]} if self.text_as_parts else message
        parts: list[dict[str, str]] = []
        for text in map(self.controls.content, content.split(self.placeholder)):
            parts += [{"type": "text", "text": text}, {"type": "image"}] if text else [{"type": "image"}]
        return message | {"content": parts[:-1]}

    def _content(self, content: Any) -> str:
        """Return a message's content as one string, with a placeholder for each image, so that it can be joined."""
        if not (self.placeholder and isinstance(content, list) and any(map(is_image_part, content))):
            return _text(content)
        return Markup(
            "".join(
                self.placeholder * len(list(parts)) if are_images else self.controls.shield(_text(list(parts)))
                for are_images, parts in groupby(content, key=is_image_part)
            )
        )

    def _message(self, message: Message) -> Message:
        role = message.get("role") if isinstance(message, dict) else None
        if role not in _ROLES:
            raise UsageError(f"A message needs a role, one of {', '.join(_ROLES)}: {str(message)[:200]}")
        content = message.get("content")
        shown: Message = {"role": role, "content": content if isinstance(content, str) else self._content(content)}
        if name := message.get("name"):
            shown["name"] = name
        if role == "tool":
            shown["tool_call_id"] = message.get("tool_call_id") or ""
        elif role == "assistant":
            shown |= self.required_fields
            if reasoning := message.get("reasoning_content") or message.get("reasoning"):
                shown |= dict.fromkeys(self.reasoning_fields, reasoning)
            if calls := message.get("tool_calls"):
                shown = self._with_calls(shown, calls)
        return shown

    def _with_calls(self, message: Message, calls: list[dict[str, Any]]) -> Message:
        try:
            functions = [call.get("function", call) for call in calls]
            names = [function["name"] for function in functions]
        except (AttributeError, LookupError, TypeError):
            raise UsageError(f"Each of a message's `tool_calls` needs a function's name: {str(calls)[:200]}") from None
        if self.shows_calls:
            convert = as_text if self.arguments_as_text else _as_object
            return message | {
                "tool_calls": [
                    {
                        "id": call.get("id") or "",
                        "type": "function",
                        "function": {"name": name, "arguments": convert(f.get("arguments") or {})},
                    }
                    for call, name, f in zip(calls, names, functions, strict=True)
                ]
            }
        parts = self.controls.shield_all([(f["name"], _as_object(f.get("arguments"))) for f in functions])
        written = self.controls.content(self.format.render_calls([ToolCall(*part) for part in parts]))
        return joined(message, {"content": written}, self.controls, "\n")

    def _results_as_user(self, messages: list[Message]) -> list[Message]:
        shown: list[Message] = []
        for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if are_results:
                results = [FENCE + self.controls.markup(message["content"]) + FENCE for message in run]
                shown.append({"role": "user", "content": self.controls.content(self._render_results(results))})
            else:
                shown += run
        return shown

    def _render_results(self, results: list[str]) -> str:
        if not self.is_taught or self.controls.pattern.search(self.format.render_results([""])):
            return self.format.render_results(results)
        # A model that has never seen the format's tags mixes up the two, and writes a result where it means a call.
        return "\n".join(f"Result: {result}" for result in results)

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
        """Tell whether `needle` stands only as a word of its own, and overrides no `thinking` option."""
        inside_word = re.search(rf"\S{re.escape(needle)}|{re.escape(needle)}\S", text)
        return needle.startswith("/") and not inside_word and self.switch_text in ("", needle)


@dataclass(eq=False)
class TurnBoundary:
    """Where the model's turn ends, and the template's text takes over.

    To get that text, a stand-in turn that holds a marker is rendered. The bridge to the next prompt is the first
    turn-ending token after the marker, and all that follows. So it does not matter what the template does to history.
    """

    style: MessageStyle
    text_end: str
    call_end: str
    """The tokens with which history ends a turn of text, and a turn of calls."""
    any_stop: re.Pattern[str]
    end_of_text: re.Pattern[str]
    stop_tokens: set[str] = field(default_factory=set)
    other_ends: set[str] = field(default_factory=set)
    """Tokens with which the model may end a turn, in place of the one that history shows."""
    head: str = ""
    lead: str = ""
    """The template's text between the prompt and an answer, and between an answer and the end token."""
    primer: str = ""
    """The end of the prompt, where it is also the start of the turn's own markup."""
    ends_with_role: bool = False
    """Whether a turn has no closing token, so that the model ends it by sampling the next role's marker."""
    last_turn_is_prefill: bool = False
    """Whether a last assistant turn is left open, for the model to go on with."""
    looks_back: bool = False
    """Whether the text for new messages depends on earlier turns, so that those must be rendered too."""
    refusal: str = ""
    """Why turns cannot be bridged, if they cannot."""

    def bridge(self, context: Conversation, calls: list[ToolCall], messages: list[Message]) -> str:
        """Return the markup from the token that ends a turn with `calls`, through `messages`, to the next turn."""
        shown = self.after_stand_in(calls, messages)
        return self.from_end_token(self.style.template.render_after_marker(context, shown), shown[0])

    def unframed(self, turn: str, tool_format: ToolFormat | None = None) -> str:
        """Strip what the template itself puts around an answer from a turn's text, unless its parser needs that."""
        if not (tool_format or self.style.format).framing:
            turn = turn.removeprefix(self.head).removesuffix(self.lead)
        return self.primer + turn

    def end_of(self, turn: Message) -> re.Pattern[str]:
        """Return the pattern of the token with which history ends this assistant turn."""
        return self.any_stop if "tool_calls" in turn else self.end_of_text

    def after_stand_in(self, calls: list[ToolCall], messages: list[Message]) -> list[Message]:
        """Return a stand-in for a turn that made these calls, followed by the messages that answer it."""
        stand_in: Message = {"role": "assistant", "content": MARKER}
        if messages and self.style.shows_calls and messages[0].get("role") == "tool":
            # Results may show their call's name or ID, so the stand-in keeps those.
            named = [(call.id, call.name) for call in calls] or [
                (m.get("tool_call_id", ""), m.get("name") or TOOL_NAME) for m in messages if m.get("role") == "tool"
            ]
            stand_in["content"] = ""
            stand_in["tool_calls"] = [
                {"id": id_, "function": {"name": name, "arguments": {"text": MARKER}}}
                for id_, name in (named[:1] if self.style.one_call_a_turn else named)
            ]
        elif not messages and self.last_turn_is_prefill:
            messages = [{"role": "assistant", "content": ""}]
        return self.style.exchange([stand_in, *messages])

    def from_end_token(self, rest: str, stand_in: Message) -> str:
        """Cut the text that follows the stand-in's marker, so that it begins with the token that ends the turn."""
        if not (end := self.end_of(stand_in).search(rest)):
            raise TemplateError("The chat template does not end the assistant's turn, so messages cannot be appended.")
        return rest[end.start() :]


def _chat_tool(tool: Tool) -> Tool:
    if not isinstance(function_of(tool).get("name"), str):
        raise UsageError(f"A tool needs a name: {str(tool)[:200]}")
    return tool if isinstance(tool.get("function"), dict) else {"type": "function", "function": function_of(tool)}


def _text(content: Any) -> str:
    if content is None:
        return ""
    if not isinstance(content, list) or not all(isinstance(part, dict) and "text" in part for part in content):
        raise UsageError(f"A message's content must be text, or a list of text and image parts: {str(content)[:200]}")
    return text_of(content)


def _as_object(arguments: Any) -> dict[str, Any]:
    """Decode a call's arguments. Any that are no JSON object stay text, so that the conversation still renders."""
    try:
        value = msgspec.json.decode(arguments or "{}") if not isinstance(arguments, dict) else arguments
    except (msgspec.DecodeError, RecursionError, TypeError, UnicodeError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
