"""The formats that have a name. A template needs none: its own is derived from it."""

# ruff: noqa: RUF001
from collections.abc import Sequence

from tokengym.environments.core.messages import ToolCall, as_text
from tokengym.sdk.parsers.arguments import Quoted, Tagged
from tokengym.sdk.parsers.core import ToolFormat, adapted, call_object
from tokengym.sdk.parsers.syntax import Envelope, Syntax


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
