"""The plugin under each layout that vLLM's modules have had, with stand-ins for its classes."""

import runpy
import sys
from types import ModuleType, SimpleNamespace

import pytest

LAYOUTS = {
    "0.10": ("entrypoints.openai.tool_parsers", "entrypoints.openai.protocol"),
    "0.17": ("tool_parsers", "entrypoints.openai.engine.protocol"),
    "0.35": ("tool_parsers", "entrypoints.generate.base.protocol"),
}
TYPES = [
    "ExtractedToolCallInformation",
    "ToolCall",
    "FunctionCall",
    "DeltaMessage",
    "DeltaToolCall",
    "DeltaFunctionCall",
]


@pytest.mark.parametrize("release", LAYOUTS)
def test_the_plugin_registers_and_streams(release, monkeypatch):
    class ToolParser:
        def __init__(self, tokenizer):
            pass

    registered = {}
    manager = SimpleNamespace(register_module=lambda name, module: registered.update({name: module}))
    contents = [{"ToolParser": ToolParser, "ToolParserManager": manager}, dict.fromkeys(TYPES, SimpleNamespace)]
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    for path, names in zip(LAYOUTS[release], contents, strict=True):
        monkeypatch.setitem(sys.modules, f"vllm.{path}", SimpleNamespace(__spec__=None, **names))
    runpy.run_module("tokengym.sdk.vllm_plugin")

    parser = registered["nemotron_json"](SimpleNamespace(eos_token_id=2))
    text = '<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]</TOOLCALL> <'
    expected = SimpleNamespace(name="f", arguments='{"a": 1}')
    assert parser.extract_tool_calls(text, None).tool_calls[0].function == expected
    assert parser.extract_tool_calls_streaming("", text, text, [], [9], [9], None).tool_calls[0].function == expected
    assert parser.extract_tool_calls_streaming(text, text, "", [9], [9, 2], [2], None).content == "<"
