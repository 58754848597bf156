"""The `nemotron_json` tool parser for vLLM. This is the only module that imports vLLM.

    vllm serve MODEL --enable-auto-tool-choice --tool-call-parser nemotron_json \\
        --tool-parser-plugin tokengym.sdk.vllm_plugin

vLLM has no field for a malformed call, so its text stays in the content. So does reasoning, unless the server also
has a reasoning parser.
"""

import importlib
import uuid
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tokengym.environments.core.messages import ToolCall, as_text
from tokengym.errors import require_extra
from tokengym.sdk.parsers.named import NEMOTRON_JSON
from tokengym.sdk.parsers.streaming import CallStream


def _module_with(name: str, *paths: str) -> ModuleType:
    """Import the first of `paths` that defines `name`. vLLM moves its classes between releases."""
    causes = []
    for path in paths:
        try:
            if hasattr(module := importlib.import_module(path), name):
                return module
        except ImportError as error:
            causes.append(str(error))
    require_extra("vllm", "vllm")
    raise ImportError(f"This vLLM has no {name} in {' or '.join(paths)}: {'; '.join(causes)}")


_parsers = _module_with("ToolParser", "vllm.tool_parsers", "vllm.entrypoints.openai.tool_parsers")
_protocol = _module_with(
    "ExtractedToolCallInformation",
    "vllm.entrypoints.generate.base.protocol",
    "vllm.entrypoints.openai.engine.protocol",
    "vllm.entrypoints.openai.protocol",
)
_TELLS_END_OF_STREAM = hasattr(_parsers.ToolParser, "engine_based_streaming")


class NemotronJsonToolParser(_parsers.ToolParser):  # type: ignore[misc, name-defined]
    """Reads Nemotron's tool calls for vLLM, from a whole reply or from a stream."""

    engine_based_streaming = True  # Makes vLLM call `finish_streaming`.

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._tokenizer = tokenizer
        self._stream = CallStream(NEMOTRON_JSON, eager=not _TELLS_END_OF_STREAM)
        # vLLM reads these two to set the finish reason, and to see that no arguments are left to send.
        self.prev_tool_call_arr: list[dict[str, Any]] = []
        self.streamed_args_for_tool: list[str] = []

    def extract_tool_calls(self, model_output: str, request: Any) -> Any:
        text, calls = CallStream(NEMOTRON_JSON).finish(model_output) if _may_call(request) else (model_output, [])
        tool_calls = [
            _protocol.ToolCall(
                type="function", function=_protocol.FunctionCall(name=call.name, arguments=as_text(call.arguments))
            )
            for call in calls
        ]
        content = text if text.strip() or not calls else None
        return _protocol.ExtractedToolCallInformation(tools_called=bool(calls), tool_calls=tool_calls, content=content)

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> Any:
        if not _may_call(request):
            return self._delta(delta_text, [])
        ends = getattr(self._tokenizer, "eos_token_id", None) in delta_token_ids
        return self._delta(*(self._stream.finish(delta_text) if ends else self._stream.feed(delta_text)))

    def finish_streaming(self) -> Any:
        return self._delta(*self._stream.finish())

    def get_remaining_unstreamed_args(self) -> str:
        return ""

    def _delta(self, text: str, calls: list[ToolCall]) -> Any:
        deltas = []
        for call in calls:
            function = _protocol.DeltaFunctionCall(name=call.name, arguments=as_text(call.arguments))
            call_id = f"chatcmpl-tool-{uuid.uuid4().hex}"
            index = len(self.prev_tool_call_arr)
            deltas.append(_protocol.DeltaToolCall(index=index, id=call_id, type="function", function=function))
            self.prev_tool_call_arr.append({"name": call.name, "arguments": call.arguments})
            self.streamed_args_for_tool.append(as_text(call.arguments))
        fields = {name: value for name, value in (("content", text), ("tool_calls", deltas)) if value}
        return _protocol.DeltaMessage(**fields) if fields else None


def _may_call(request: Any) -> bool:
    return getattr(request, "tool_choice", None) != "none"


_parsers.ToolParserManager.register_module(NEMOTRON_JSON.name, module=NemotronJsonToolParser)
