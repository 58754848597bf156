"""The tool formats that have a name. A template needs none, since its own format is derived from it.

Those of Llama 3, Mistral and gpt-oss are classes, because they also read what their models write and no template shows.
"""

# ruff: noqa: RUF001
import re
from collections.abc import Sequence
from typing import Any

from tokengym.environments.core.messages import Tool, ToolCall, as_text
from tokengym.sdk.parsers.arguments import Quoted, Tagged
from tokengym.sdk.parsers.core import Cursor, Malformed, ToolFormat, adapted, call_object, function_of
from tokengym.sdk.parsers.syntax import Envelope, Syntax

_CALL_KEYS = {"name", "parameters", "arguments", "type", "id"}
_FIRST_KEY = r"""\{\s*+["'](?:name|parameters|arguments|type["']\s*+:\s*+["']function)["']"""
_PLAINLY_A_CALL = re.compile(
    r'\[?\s*+\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"parameters"'
    r'\s*+(?::\s*+(?:\{|"\{|null|\Z)|\Z)'
)
_NAME_AND_NEXT_KEY = re.compile(r"""name["']\s*+:\s*+["']([^"']*+)(["']\s*+,\s*+["'](?:parameters|arguments))?""")
_ARGUMENTS = re.compile(r"""["'](?:parameters|arguments)["']\s*+:\s*+\{""")
_ANOTHER_CALL = re.compile(rf"\s*+[;,]?\s*+(?={_FIRST_KEY})")

_CALL_ID = re.compile(r"\s*+\[CALL_ID\]\s*+([\w-]*+)")
_VALID_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_ARGUMENTS = re.compile(r"\s*+(?=\[TOOL_CALLS\])")

_REST_OF_HEADER = re.compile(r"(?:[\w ]++|<\|channel\|>|<\|constrain\|>)*+")


class NemotronJson(ToolFormat):
    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.opener}{as_text([call_object(call) for call in calls])}{self.closer}" if calls else ""

    def render_results(self, results: Sequence[str]) -> str:
        return f"<TOOL_RESPONSE>[{', '.join(results)}]</TOOL_RESPONSE>"


def _deepseek(name: str, head: str, tail: str, between: str) -> Syntax:
    markers = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    head, tail = f"<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    return Syntax(name, *markers, head, None, tail, between=between, grouped=True, needs_closer=False)


def _invoke(name: str, space: str, block: str, types: tuple[str, str] | None = None) -> Syntax:
    typed = ' string="$type"' if types else ""
    arguments = Tagged(f'<{space}parameter name="$key"{typed}>', f"</{space}parameter>\n", types=types)
    call = f'<{space}invoke name="$name">\n', arguments, f"</{space}invoke>"
    return Syntax(name, f"<{space}{block}>", f"</{space}{block}>", *call, "\n", "\n", grouped=True)


_TOOL_CALL = "<tool_call>", "</tool_call>"
_PYTHON = "$name(", Quoted("$key=", between=", "), ")"

NEMOTRON_JSON = NemotronJson("nemotron_json", "<TOOLCALL>", "</TOOLCALL>")
HERMES = ToolFormat("hermes", *_TOOL_CALL)
QWEN_XML = Syntax(
    "qwen_xml", *_TOOL_CALL, "\n<function=$name>\n", Tagged("<parameter=$key>\n", "\n</parameter>\n"), "</function>\n"
)
GLM = Syntax("glm", *_TOOL_CALL, "$name\n", Tagged("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"))
DEEPSEEK_V3 = _deepseek("deepseek_v3", "function<｜tool▁sep｜>$name\n```json\n", "\n```", "\n")
DEEPSEEK_V31 = _deepseek("deepseek_v31", "$name<｜tool▁sep｜>", "", "")
DEEPSEEK_DSML = _invoke("deepseek_dsml", "｜DSML｜ ", "calls", ("true", "false"))
LFM2 = Syntax("lfm2", "<|tool_call_start|>", "<|tool_call_end|>", *_PYTHON, "[", "]", between=", ", grouped=True)
OLMO3 = Syntax("olmo3", "<function_calls>", "</function_calls>", *_PYTHON, grouped=True)
GEMMA4 = adapted(
    Syntax("gemma4", "<|tool_call>", "<tool_call|>", "call:$name{", Quoted("$key:", "", ",", '<|"|>'), "}", between=""),
    reasoning_tags=(("<|channel>thought", "<channel|>"),),
)
ATEM = adapted(
    _invoke("atem", "atem:", "function_calls"),
    reasoning_tags=(("to=self<|message|>", "<|eom|>"),),
    framing=r"<\|start\|>assistant|to=[\w.:/-]++<\|message\|>|<\|message\|>",
)
INKLING = adapted(
    Syntax(
        "inkling",
        "<|content_invoke_tool_json|>",
        "<|end_message|>",
        arguments=Envelope("name", "args"),
        lead="$name",
        between="<|message_model|>",
        needs_closer=False,
    ),
    reasoning_tags=(("<|content_thinking|>", "<|end_message|>"),),
    framing=r"<\|(?:message_model|content_text|content_model_end_sampling)\|>",
)


class Llama3Json(ToolFormat):
    """Llama 3.1 to 3.3: bare `{"name": ..., "parameters": {...}}`, sometimes after `<|python_tag|>`.

    With no tag to go by, other JSON must stay content. An object is a call if it follows the tag, if it begins with a
    name and an object of parameters, or if it opens the answer, has only a call's keys, and has arguments or names a
    tool.
    """

    opener_pattern = rf"<\|python_tag\|>|\[\s*+{_FIRST_KEY}|{_FIRST_KEY}"

    def read_block(self, cursor: Cursor) -> None:
        certain = cursor.text.startswith(self.opener, cursor.start)
        if not certain:
            certain = _PLAINLY_A_CALL.match(cursor.text, cursor.start) is not None
            if not certain and not _opens_answer(cursor):
                return
            cursor.position = cursor.start
        try:
            value = cursor.json()
        except Malformed:
            if certain or _is_attempt(cursor):
                raise
            return
        if certain or _is_call(value, cursor.tools):
            cursor.add_json_calls(value)
            while cursor.match(_ANOTHER_CALL):
                start = cursor.position
                try:
                    cursor.add_json_calls(cursor.json())
                except Malformed as error:
                    cursor.errors.append(str(error))
                    cursor.position = max(cursor.position, start + 1)

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(as_text(call_object(call, "parameters")) for call in calls)


def _opens_answer(cursor: Cursor) -> bool:
    start = cursor.start
    while start and cursor.text[start - 1].isspace():
        start -= 1
    return start == 0 or cursor.text.endswith("</think>", 0, start)


def _is_call(value: Any, tools: Sequence[Tool]) -> bool:
    first = value[0] if isinstance(value, list) else value
    if not first.keys() <= _CALL_KEYS:
        return False
    if "name" in first and isinstance(first.get("parameters", first.get("arguments")), dict):
        return True
    return _is_offered(first.get("name"), tools) if tools else isinstance(value, list)


def _is_attempt(cursor: Cursor) -> bool:
    """Whether JSON that cannot be read was meant as a call."""
    start = cursor.text[cursor.start : cursor.start + 512]
    if start.lstrip("[{ \n\"'").startswith("name") and _ARGUMENTS.search(start):
        return True
    found = _NAME_AND_NEXT_KEY.search(start)
    return found is not None and (found[2] is not None or _is_offered(found[1], cursor.tools))


def _is_offered(name: object, tools: Sequence[Tool]) -> bool:
    return any(function_of(tool).get("name") == name for tool in tools)


LLAMA3_JSON = Llama3Json("llama3_json", "<|python_tag|>")


class Mistral(ToolFormat):
    """Mistral's two forms: one list of calls, or each call on its own.

    They are `[TOOL_CALLS][{"name", "arguments", "id"}, ...]` and `[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}`.
    """

    reasoning_tags = (("[THINK]", "[/THINK]"), ("<think>", "</think>"))

    def read_block(self, cursor: Cursor) -> None:
        if cursor.peek() in ("[", "{"):
            cursor.add_json_calls(cursor.json())
        else:
            name, call_id = cursor.name(), cursor.match(_CALL_ID)
            if cursor.peek() != "{":
                cursor.expect("[ARGS]")
            arguments = None if cursor.match(_NO_ARGUMENTS) else cursor.json()
            cursor.add_call(name, arguments, call_id[1] if call_id else "")
        for call in cursor.calls:
            # Mistral's templates raise on any other ID, so the caller has to number such a call itself.
            if not _VALID_ID.fullmatch(call.id):
                call.id = ""

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        entries = [call_object(call) | ({"id": call.id} if call.id else {}) for call in calls]
        return self.opener + as_text(entries) if calls else ""


MISTRAL = Mistral("mistral", "[TOOL_CALLS]")


class Harmony(ToolFormat):
    """The format of gpt-oss, which writes messages on channels. A call is a message `to=functions.NAME`."""

    reasoning_tags = (("<|channel|>analysis<|message|>", "<|end|>"),)
    # The recipient stands before or after the channel.
    opener_pattern = r"<\|channel\|>\w++ to=|to=(?=[\w.:/-]++ ?<\|)"
    framing = r"<\|start\|>assistant|<\|channel\|>[\w ]*+(?:<\|constrain\|>\w++)?<\|message\|>|<\|return\|>"

    def read_block(self, cursor: Cursor) -> None:
        name = cursor.name().removeprefix("functions.")
        cursor.match(_REST_OF_HEADER)
        cursor.expect("<|message|>")
        cursor.add_call(name, cursor.json())
        cursor.take("<|call|>")

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        return "<|call|><|start|>assistant".join(
            f" to=functions.{call.name}<|channel|>commentary json<|message|>{as_text(call.arguments)}" for call in calls
        )


HARMONY = Harmony("harmony", "to=")
