"""gpt-oss: messages on the `analysis`, `commentary` and `final` channels. A call is one sent `to=functions.NAME`."""

import re
from collections.abc import Sequence

from tokengym.environments.core.messages import ToolCall, as_text
from tokengym.sdk.parsers.core import Cursor, ToolFormat

_REST_OF_HEADER = re.compile(r"(?:[\w ]++|<\|channel\|>|<\|constrain\|>)*+")


class Harmony(ToolFormat):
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
