"""Turns OpenAI chat messages into the ones that a given template takes, as found by probing it.

What a template ignores (the tool list, calls, results) is written into the text that it does show.
"""

import re
from itertools import groupby
from typing import Any

import jinja2
import msgspec

from tokengym.environments.core.images import is_image_part
from tokengym.environments.core.messages import Message, Reply, Tool, ToolCall, as_text, text_of
from tokengym.errors import TemplateError, UsageError
from tokengym.sdk.parsers import FORMATS, ToolFormat
from tokengym.sdk.parsers.schemas import function_of
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.controls import FENCE, Markup, unshield
from tokengym.sdk.templates.inspection.repairs import REPAIRS, Repair, joined, one_call_a_turn
from tokengym.sdk.templates.inspection.tool_schemas import printable, prints_any_schema
from tokengym.sdk.templates.template import Template

DEFAULT_FORMAT = FORMATS["nemotron_json"]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class MessageStyle:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._controls = template.controls
        self.format = DEFAULT_FORMAT
        self.is_taught = False
        """The format is ours, and not the template's own."""
        self.refusal = ""
        """Why no tools can be offered, if none can."""
        self.repairs: list[Repair] = []
        self.placeholder = ""
        """The token that the template writes for an image, once a processor has named it."""
        self.text_as_parts = p.QUESTION not in template.attempt([p.user()], [])
        self.arguments_as_text = False
        self.shows_calls = self.shows_results = True
        fields = re.findall(r"reasoning_content|(?<=message)\W+(?:thinking|reasoning)\b", template.source)
        self.reads_reasoning = bool(fields)
        only_reasoning = fields and all(field.endswith("reasoning") for field in fields)
        self._reasoning_fields = ("reasoning_content", "reasoning" if only_reasoning else "thinking")
        self._blanks: Message = {}
        """What the template demands of every assistant message."""
        if not self.show([p.user(), p.assistant(), p.user()], []):
            self._blanks = {"reasoning_content": ""}
        if p.QUESTION not in self.show([p.user()], []):
            template.render_plainly([p.user()], [])
            raise TemplateError("The chat template does not show a user's message. Pass another as `chat_template`.")

        as_object, as_json = (self._show_call(choice) for choice in (False, True))
        # An object that is only printed comes out as Python, and text that is encoded again gets backslashes.
        is_printed = repr({"text": p.ARGUMENT}) in as_object and as_text({"text": p.ARGUMENT}) in as_json
        self.arguments_as_text = is_printed or p.ARGUMENT not in as_object
        self.shows_tools = p.TOOL_NAME in self.show([p.user()])
        self.fault = "" if p.ARGUMENT in as_object + as_json and self.shows_tools else self._fault()
        """How the template fails on tools, if it does."""
        self.shows_calls = p.ARGUMENT in as_object + as_json
        alone = Reply(calls=[ToolCall(p.TOOL_NAME, {"text": p.ARGUMENT})]).to_message() | {"content": None}
        self.writes_calls = self.shows_calls or p.ARGUMENT in template.attempt([p.user(), alone], [], prompt=False)
        """Also if it does so only for a message with null content, which history cannot use."""
        with_result = self.show([p.user(), p.calling(), p.result()])
        self.shows_results = p.RESULT in with_result
        has_tool_role = self.shows_results and re.search(r"""["']tool["']""", template.source)
        self.knows_tools = bool(self.shows_tools or self.writes_calls or self.fault or has_tool_role)
        self.rewrites_schemas = self.shows_tools and not prints_any_schema(template)
        self._find_repairs()

    def teach(self, tool_format: ToolFormat) -> None:
        """Write tools, calls and results into the messages' text in this format, whatever the template can show."""
        self.format, self.is_taught = tool_format, True
        self.shows_tools = self.shows_calls = self.shows_results = self.rewrites_schemas = False
        self._find_repairs()

    def _find_repairs(self) -> None:
        self.repairs = []
        for repair in REPAIRS:
            if self._needs(repair):
                self.repairs.append(repair)
        self.one_call_a_turn = any(repair.apply is one_call_a_turn for repair in self.repairs)

    def _fault(self) -> str:
        """A template that only refuses tools, in its own words, has none. One that crashes on them is broken."""
        for what, messages in (("tools", [p.user()]), ("a call", [p.user(), p.calling(), p.result()])):
            try:
                if "tool" in self._template.source:
                    self._template.render_plainly(self.exchange(messages), p.TOOLS)
            except TemplateError as error:
                if self.shows_tools or type(error.__cause__) is not jinja2.TemplateError:
                    return f"{str(self._template.blame(error, what)).rstrip('.')}."
        return ""

    def tools(self, tools: list[Tool]) -> tuple[list[Tool], str]:
        """The tools for the template, and the instructions that take their place where it ignores them."""
        if tools and self.refusal:
            raise TemplateError(self.refusal)
        tools = [_chat_tool(tool) for tool in tools]
        if self.shows_tools or not tools:
            return [printable(tool, self._template) for tool in tools] if self.rewrites_schemas else tools, ""
        return [], self._controls.content(self.format.instructions(self._controls.shield_all(tools)))

    def opening(self, messages: list[Message], *system_additions: str) -> list[Message]:
        """The first messages of a conversation, with more text for the system message."""
        shown = list(map(self._message, messages))
        for addition in filter(None, system_additions):
            if shown[0]["role"] in ("system", "developer"):
                shown[0] = joined(shown[0], p.system(addition), self._controls)
            else:
                shown.insert(0, p.system(addition))
        return self._repaired(shown)

    def exchange(self, messages: list[Message]) -> list[Message]:
        """An assistant turn and what answers it."""
        return self._repaired(list(map(self._message, messages)))

    def _repaired(self, messages: list[Message]) -> list[Message]:
        if not self.shows_results:
            messages = self._results_as_user(messages)
        roles = {message["role"] for message in messages}
        for repair in self.repairs:
            if repair.role in roles:
                messages = repair.apply(messages, self._controls)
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
        for text in map(self._controls.content, content.split(self.placeholder)):
            parts += [{"type": "text", "text": text}, {"type": "image"}] if text else [{"type": "image"}]
        return message | {"content": parts[:-1]}

    def _content(self, content: Any) -> str:
        """Return a message's content as one string, with a placeholder for each image, so that it can be joined."""
        if not (self.placeholder and isinstance(content, list) and any(map(is_image_part, content))):
            return _text(content)
        return Markup(
            "".join(
                self.placeholder * len(list(parts)) if are_images else self._controls.shield(_text(list(parts)))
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
            shown |= self._blanks
            if reasoning := message.get("reasoning_content") or message.get("reasoning"):
                shown |= dict.fromkeys(self._reasoning_fields, reasoning)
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
        parts = self._controls.shield_all([(f["name"], _as_object(f.get("arguments"))) for f in functions])
        written = self._controls.content(self.format.render_calls([ToolCall(*part) for part in parts]))
        return joined(message, p.assistant(written), self._controls, "\n")

    def _results_as_user(self, messages: list[Message]) -> list[Message]:
        shown: list[Message] = []
        for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if are_results:
                results = [FENCE + self._controls.markup(message["content"]) + FENCE for message in run]
                shown.append(p.user(self._controls.content(self._render_results(results))))
            else:
                shown += run
        return shown

    def _render_results(self, results: list[str]) -> str:
        if not self.is_taught or self._controls.pattern.search(self.format.render_results([""])):
            return self.format.render_results(results)
        # A model that has never seen the format's tags mixes up the two, and writes a result where it means a call.
        return "\n".join(f"Result: {result}" for result in results)

    def show(self, probe: list[Message], tools: list[Tool] = p.TOOLS) -> str:
        return unshield(self._template.attempt(self.exchange(probe), tools))

    def _needs(self, repair: Repair) -> bool:
        if repair.needs_calls and not self.shows_calls:
            return False
        shown = self.show(repair.probe, p.TOOLS if repair.needs_calls else [])
        return not re.search(".*".join(repair.must_show), shown, re.DOTALL)

    def _show_call(self, arguments_as_text: bool) -> str:
        self.arguments_as_text = arguments_as_text
        return p.between(self.show([p.user(), p.calling(), p.result()]), p.QUESTION, p.RESULT)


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
    """Arguments that are no JSON object are kept as text, so that the conversation still renders."""
    try:
        value = msgspec.json.decode(arguments or "{}") if not isinstance(arguments, dict) else arguments
    except (msgspec.DecodeError, RecursionError, TypeError, UnicodeError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
