"""Muse: messages addressed `to=self` (reasoning) or to a tool, with calls in `<atem:function_calls>`."""

from tokengym.sdk.parsers.invoke import InvokeFormat


class Atem(InvokeFormat):
    namespace = "atem:"
    reasoning_tags = (("to=self<|message|>", "<|eom|>"),)
    framing = r"<\|start\|>assistant|to=[\w.:/-]++<\|message\|>|<\|message\|>"


ATEM = Atem("atem", "<atem:function_calls>", "</atem:function_calls>")
