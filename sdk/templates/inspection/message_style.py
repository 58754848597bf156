"""Finds the form in which a chat template takes messages, by rendering small probes."""

import re

import jinja2

from tokengym.environments.core.messages import Message, Reply, Tool, ToolCall, as_text
from tokengym.errors import TemplateError
from tokengym.sdk.parsers import ToolFormat
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.codec import unshield
from tokengym.sdk.templates.conventions import MessageStyle
from tokengym.sdk.templates.repairs import REPAIRS, one_call_a_turn
from tokengym.sdk.templates.template import Template
from tokengym.sdk.templates.tool_schemas import prints_any_schema


def find_style(template: Template) -> MessageStyle:
    """Return a template's style. Each probe is rendered with all that has been found before it."""
    style = MessageStyle(template, template.controls)
    style.text_as_parts = p.QUESTION not in template.attempt([p.user()], [])
    fields = re.findall(r"reasoning_content|(?<=message)\W+(?:thinking|reasoning)\b", template.source)
    style.reads_reasoning = bool(fields)
    only_reasoning = fields and all(field.endswith("reasoning") for field in fields)
    style.reasoning_fields = ("reasoning_content", "reasoning" if only_reasoning else "thinking")
    if not show(style, [p.user(), p.assistant(), p.user()], []):
        style.required_fields = {"reasoning_content": ""}
    if p.QUESTION not in show(style, [p.user()], []):
        template.render_plainly([p.user()], [])
        raise TemplateError("The chat template does not show a user's message. Pass another as `chat_template`.")

    as_object, as_json = (_show_call(style, choice) for choice in (False, True))
    # An object that is only printed comes out as Python, and text that is encoded again gets backslashes.
    is_printed = repr({"text": p.ARGUMENT}) in as_object and as_text({"text": p.ARGUMENT}) in as_json
    style.arguments_as_text = is_printed or p.ARGUMENT not in as_object
    style.shows_tools = p.TOOL_NAME in show(style, [p.user()])
    style.fault = "" if p.ARGUMENT in as_object + as_json and style.shows_tools else _fault(style)
    style.shows_calls = p.ARGUMENT in as_object + as_json
    alone = Reply(calls=[ToolCall(p.TOOL_NAME, {"text": p.ARGUMENT})]).to_message() | {"content": None}
    style.writes_calls = style.shows_calls or p.ARGUMENT in template.attempt([p.user(), alone], [], prompt=False)
    style.shows_results = p.RESULT in show(style, [p.user(), p.calling(), p.result()])
    has_tool_role = style.shows_results and re.search(r"""["']tool["']""", template.source)
    style.knows_tools = bool(style.shows_tools or style.writes_calls or style.fault or has_tool_role)
    style.rewrites_schemas = style.shows_tools and not prints_any_schema(template)
    _find_repairs(style)
    return style


def teach(style: MessageStyle, tool_format: ToolFormat) -> None:
    """Have tools, calls and results written into the messages' text in this format, whatever the template can show."""
    style.format, style.is_taught = tool_format, True
    style.shows_tools = style.shows_calls = style.shows_results = style.rewrites_schemas = False
    _find_repairs(style)


def show(style: MessageStyle, probe: list[Message], tools: list[Tool] = p.TOOLS) -> str:
    """Render a probe in this style. The text is empty if the template refuses it."""
    return unshield(style.template.attempt(style.exchange(probe), tools))


def _find_repairs(style: MessageStyle) -> None:
    style.repairs = []
    for repair in REPAIRS:
        if style.shows_calls or not repair.needs_calls:
            shown = show(style, repair.probe, p.TOOLS if repair.needs_calls else [])
            if not re.search(".*".join(repair.must_show), shown, re.DOTALL):
                style.repairs.append(repair)
    style.one_call_a_turn = any(repair.apply is one_call_a_turn for repair in style.repairs)


def _fault(style: MessageStyle) -> str:
    """Say how a template crashes on tools. One that only refuses them, in its own words, has no fault."""
    template = style.template
    for what, messages in (("tools", [p.user()]), ("a call", [p.user(), p.calling(), p.result()])):
        try:
            if "tool" in template.source:
                template.render_plainly(style.exchange(messages), p.TOOLS)
        except TemplateError as error:
            if style.shows_tools or type(error.__cause__) is not jinja2.TemplateError:
                return f"{str(template.blame(error, what)).rstrip('.')}."
    return ""


def _show_call(style: MessageStyle, arguments_as_text: bool) -> str:
    style.arguments_as_text = arguments_as_text
    return p.between(show(style, [p.user(), p.calling(), p.result()]), p.QUESTION, p.RESULT)
