"""What must hold for any text at all. The property tests and the fuzzer both check it."""

import json

import msgspec

from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.parsers import FORMATS, parse_reply

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "x": {"type": "number"},
    "b": {"type": "boolean"},
    "z": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "l": {"type": "array"},
    "o": {"type": "object"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: schema | {"description": "A value."} for key, schema in PROPERTIES.items()},
                "required": [],
            },
        },
    }
    for name in ("f", "get_weather")
]
EVERY_TYPE = ToolCall("f", {"s": "é ", "n": -1, "x": 2.5, "b": True, "z": None, "l": [1, "a"], "o": {"k": False}})


def fragments(name):
    """The format's own markup cut at its tags, and values that are hard to hold."""
    tool_format = FORMATS[name]
    written = tool_format.render_calls([EVERY_TYPE, ToolCall("get_weather")])
    tags = written.replace("<", "\0<").replace(">", ">\0").split("\0")
    awkward = ['"', "\\", "\n", "{", "}", "[", "]", ",", "NaN", "1e999", "9" * 30, "\\ud800", "\ud800", "[" * 70]
    reasoning = [tag for pair in tool_format.reasoning_tags for tag in pair]
    return sorted({written, tool_format.opener, tool_format.closer, *tags, *awkward, *reasoning} - {""})


def check_any_text(text, name, tools, in_reasoning):
    reply = parse_reply(text, name, tools, in_reasoning=in_reasoning)
    assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
    for call in reply.calls:
        assert call.name and isinstance(call.arguments, dict)
        json.dumps(call.arguments, allow_nan=False)
    for error in reply.errors:
        assert 0 < len(error) < 250 and "/think" not in error
    return reply
