"""Mistral: `[TOOL_CALLS][{"name", "arguments", "id"}, ...]`, or `[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}` each."""

import re
from collections.abc import Sequence

from tokengym.environments.core.messages import ToolCall, as_text
from tokengym.sdk.parsers.core import Cursor, ToolFormat, call_object

_CALL_ID = re.compile(r"\s*+\[CALL_ID\]\s*+([\w-]*+)")
_VALID_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_ARGUMENTS = re.compile(r"\s*+(?=\[TOOL_CALLS\])")


class Mistral(ToolFormat):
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
