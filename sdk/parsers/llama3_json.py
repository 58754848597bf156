"""Llama 3.1 to 3.3: bare `{"name": ..., "parameters": {...}}`, sometimes after `<|python_tag|>`.

With no tag to go by, other JSON must stay content. An object is a call if it follows the tag, if it begins with a name
and an object of parameters, or if it opens the answer, has only a call's keys, and has arguments or names a tool.
"""

import re
from collections.abc import Sequence
from typing import Any

from tokengym.environments.core.messages import Tool, ToolCall, as_text
from tokengym.sdk.parsers.core import Cursor, Malformed, ToolFormat, call_object, function_of

_CALL_KEYS = {"name", "parameters", "arguments", "type", "id"}
_FIRST_KEY = r"""\{\s*+["'](?:name|parameters|arguments|type["']\s*+:\s*+["']function)["']"""
_PLAINLY_A_CALL = re.compile(
    r'\[?\s*+\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"parameters"'
    r'\s*+(?::\s*+(?:\{|"\{|null|\Z)|\Z)'
)
_NAME_AND_NEXT_KEY = re.compile(r"""name["']\s*+:\s*+["']([^"']*+)(["']\s*+,\s*+["'](?:parameters|arguments))?""")
_ARGUMENTS = re.compile(r"""["'](?:parameters|arguments)["']\s*+:\s*+\{""")
_ANOTHER_CALL = re.compile(rf"\s*+[;,]?\s*+(?={_FIRST_KEY})")


class Llama3Json(ToolFormat):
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
