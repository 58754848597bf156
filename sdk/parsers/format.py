"""One way of writing tool calls: how to find and read them, write them, and explain them to a model."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tokengym.environments.core.messages import Tool, ToolCall, as_text
from tokengym.errors import UsageError
from tokengym.sdk.parsers.cursor import Cursor
from tokengym.sdk.parsers.schemas import function_of


@dataclass(frozen=True)
class ToolFormat:
    """JSON calls between two tags. For another syntax, override `read_block` and `render_calls`.

    Reasoning, text around the blocks, several blocks and error reports are handled for every format alike.
    A format that reads `<run>look {"at": "door"}</run>` has this `read_block`:

        cursor.add_call(cursor.name(), cursor.json())
        cursor.expect(self.closer)
    """

    name: str
    opener: str
    closer: str = ""

    reasoning_tags: ClassVar[tuple[tuple[str, str], ...]] = (("<think>", "</think>"),)
    """The pairs that enclose reasoning, the usual one first."""
    opener_pattern: ClassVar[str] = ""
    """A regular expression to search for instead of `opener`, where a block has no fixed beginning."""
    framing: ClassVar[str] = ""
    """A regular expression for the headers of a turn that is made of several messages. They are left out of the
    content. In such a turn, the tag that closes reasoning also closes other messages."""

    def __post_init__(self) -> None:
        if not self.name or not self.opener.strip():
            raise UsageError("A tool format needs a name, and an opener that is more than whitespace.")

    def read_block(self, cursor: Cursor) -> None:
        """Read from just after the opener through the closer, and add the calls to `cursor`.

        Raise Malformed if the block cannot be read. Add nothing if it turns out to be ordinary text.
        """
        if (value := cursor.short_json(self.closer)) is not None:
            cursor.add_json_calls(value)
            return
        cursor.add_json_calls(cursor.json())
        while not cursor.take(self.closer):
            if not cursor.take(",") and cursor.peek() != "{":
                cursor.expect(self.closer)
            cursor.add_json_calls(cursor.json())

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        """The calls as a model writes them."""
        return "\n".join(f"{self.opener}\n{as_text(call_object(call))}\n{self.closer}" for call in calls)

    def render_results(self, results: Sequence[str]) -> str:
        """Tool results as the text of a user message, for a template with no tool role."""
        return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)

    def instructions(self, tools: Sequence[Tool]) -> str:
        """System text that offers `tools`, for a template that ignores them."""
        listed = "\n".join(as_text(function_of(tool)) for tool in tools)
        example = self.render_calls([ToolCall("tool_name", {"argument_name": "value"})])
        return f"You can call these tools:\n{listed}\n\nWrite a call like this, then wait for its result:\n{example}"

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Finds every place where something other than plain text may begin."""
        tags = [re.escape(tag) for pair in self.reasoning_tags for tag in pair]
        opener = self.opener_pattern or re.escape(self.opener)
        # Without groups, `re` skips ahead to a possible first character instead of trying every position.
        return re.compile("|".join(filter(None, [*tags, self.framing, opener, re.escape(self.closer)])))

    @cached_property
    def marker_kinds(self) -> dict[str, str]:
        kinds = {self.closer: "closer", self.opener: "block"}
        for opening, closing in self.reasoning_tags:
            kinds |= {opening: "think", closing: "end_think"}
        return kinds


def adapted(tool_format: ToolFormat, **attributes: Any) -> ToolFormat:
    """A copy with other values, also for the attributes that a subclass would set, such as `reasoning_tags`."""
    other = copy.copy(tool_format)
    for cached in ("markers", "marker_kinds"):
        vars(other).pop(cached, None)
    vars(other).update(attributes)
    return other


def call_object(call: ToolCall, arguments_key: str = "arguments") -> dict[str, Any]:
    return {"name": call.name, arguments_key: call.arguments}
