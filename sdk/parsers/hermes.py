"""Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call."""

from tokengym.sdk.parsers.format import ToolFormat

HERMES = ToolFormat("hermes", "<tool_call>", "</tool_call>")
