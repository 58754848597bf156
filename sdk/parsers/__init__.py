"""From a model's text to its reasoning, answer and tool calls. Pure: no I/O.

No text raises, time is linear in its length, and a call that cannot be read is reported in `Reply.errors`.
"""

from collections.abc import Sequence

from tokengym.environments.core.messages import Reply, Tool
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.parsers import named
from tokengym.sdk.parsers.core import Cursor, Malformed, ToolFormat, read_reply
from tokengym.sdk.parsers.derive import DERIVED

__all__ = ["FORMATS", "Cursor", "Malformed", "ToolFormat", "get_format", "parse_reply", "register_tool_format"]

FORMATS: dict[str, ToolFormat] = {value.name: value for value in vars(named).values() if isinstance(value, ToolFormat)}


def register_tool_format(tool_format: ToolFormat) -> None:
    """Make a format known by its name, and a candidate when a template's format is detected."""
    if not isinstance(tool_format, ToolFormat):
        raise UsageError(f"A tool format is an instance of ToolFormat, not {tool_format!r}.")
    if FORMATS.setdefault(tool_format.name, tool_format) != tool_format:
        raise UsageError(f"Another tool format is already named {tool_format.name!r}. Choose a new name.")


def get_format(name: str | ToolFormat) -> ToolFormat:
    tool_format = name if isinstance(name, ToolFormat) else FORMATS.get(name)
    if name == DERIVED and tool_format is None:
        raise UsageError(f"The {DERIVED} format exists only beside its chat template, so only a policy can use it.")
    if tool_format is None:
        raise unknown_name("tool format", name, FORMATS)
    return tool_format


def parse_reply(
    text: str, tool_format: str | ToolFormat, tools: Sequence[Tool] | None = None, *, in_reasoning: bool | None = None
) -> Reply:
    """Read one turn of a model, decoded with its special tokens and without its stop token.

    `tools`, in Chat, Responses or bare form, type the values of formats that write them without quotes.
    `in_reasoning` says whether the prompt ended inside open reasoning. If that is not known, a closing tag with no
    opening one is taken to show that it did.
    """
    return read_reply(text, get_format(tool_format), tools or (), in_reasoning)[0]
