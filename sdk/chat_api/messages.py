"""Anthropic's Messages API. A user's tool results become tool messages, and cache markers are left out."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from tokengym.environments.core.messages import Message, Tool, as_text
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, unsupported
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.request import (
    Ask,
    Codec,
    Json,
    Name,
    chat_call,
    chat_tool,
    model_turn,
    named_events,
    not_text,
    read_body,
    read_field,
    sampling_of,
    say_once,
)
from tokengym.sdk.chat_api.token_fields import usage_of
from tokengym.sdk.options import Count, Stops

_HARMLESS = {"metadata", "service_tier", "context_management", "cache_control", "inference_geo", "speed"}
_ONLY_AS: dict[str, Any] = {"mcp_servers": [], "container": None}
_ERROR_TYPES = {401: "authentication", 404: "not_found", 429: "rate_limit", 503: "overloaded"}
_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code's first system block. It is for Anthropic's servers, and may change from one request to the next."""


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(Struct):
    name: Name
    description: str | None = None
    input_schema: Json | None = None
    type: str | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Struct):
    schema: Json = {}


class _Output(Struct):
    format: _Format | None = None


class _Thinking(Struct):
    type: str = ""


class _Request(Struct, kw_only=True):
    model: str | None = None
    system: str | list[_Block] = ""
    messages: list[Raw] = []
    tools: list[_Tool] = []
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    stream: bool = False


class Messages(Codec):
    def __init__(self, body: bytes) -> None:
        request = read_body(body, _Request, _ONLY_AS, _HARMLESS, strict=False)
        choice = request.tool_choice or _Choice()
        format_ = (request.output_config and request.output_config.format) or request.output_format
        system = _text([block for block in _blocks(request.system) if not block.text.startswith(_BILLING_LINE)])
        self.stream, self.items = request.stream, request.messages
        self._hides_thinking = request.thinking == _Thinking("disabled")
        self.ask = Ask(
            instructions=system,
            tools=[] if choice.type == "none" else list(_tools(request.tools)),
            model=request.model,
            sampling=sampling_of(request, request.max_tokens, request.stop_sequences),
            forced_call=choice.name if choice.type in ("any", "tool") else None,
            one_call=choice.disable_parallel_tool_use,
            schema=format_.schema if format_ else None,
            ends_in_prefill=True,
        )

    def read_item(self, index: int, messages: list[Message]) -> None:
        message: _Message = read_field("messages", self.items[index], _Message, index)
        blocks = _blocks(message.content)
        if message.role == "assistant":
            _add_to_turn(model_turn(messages), blocks)
            return
        results = [block for block in blocks if block.type == "tool_result"]
        messages += [
            {"role": "tool", "content": _text(_blocks(r.content)), "tool_call_id": r.tool_use_id} for r in results
        ]
        if len(results) < len(blocks):
            messages.append({"role": message.role, "content": _text([b for b in blocks if b.type != "tool_result"])})

    def reply(self, turns: list[Said], model: str) -> Json:
        (said,) = turns
        turn, message = said.turn, said.message
        prompt, generated, cached = usage_of([turn])
        content: list[Json] = []
        if (reasoning := message.get("reasoning_content")) and not self._hides_thinking:
            content.append({"type": "thinking", "thinking": reasoning, "signature": said.id})
        if message["content"] or not turn.reply.calls:
            content.append({"type": "text", "text": message["content"]})
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in turn.reply.calls]
        stop_reason = "tool_use" if turn.reply.calls else "stop_sequence" if turn.completion.stop else "end_turn"
        if turn.completion.cut_off:
            stop_reason = "max_tokens" if turn.completion.cut_off == "length" else "model_context_window_exceeded"
        return {
            "id": f"msg_{said.id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": turn.completion.stop if stop_reason == "stop_sequence" else None,
            "usage": {
                "input_tokens": prompt - (cached or 0),
                "cache_read_input_tokens": cached or 0,
                "cache_creation_input_tokens": 0,
                "output_tokens": generated,
            },
        }

    def events(self, reply: Json) -> bytes:
        ending = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = reply | dict.fromkeys(ending) | {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
        events: list[Json] = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(reply["content"]):
            events += [event | {"index": index} for event in _block_events(block)]
        events += [{"type": "message_delta", "delta": ending, "usage": reply["usage"]}, {"type": "message_stop"}]
        return named_events(events)

    @staticmethod
    def failure(error: ApiError) -> Json:
        kind, message = _ERROR_TYPES.get(error.status, "api" if error.status >= 500 else "invalid_request"), str(error)
        if error.code == OVERFLOW:  # clients compact on these words, and by these numbers
            sizes = re.search(r"has (\d+) tokens, and the context holds (\d+)", message)
            message = "prompt is too long" + (f": {sizes[1]} tokens > {sizes[2]} maximum" if sizes else f". {message}")
        kind = "request_too_large" if error.status == 413 else f"{kind}_error"
        return {"type": "error", "error": {"type": kind, "message": message}}


def _tools(tools: list[_Tool]) -> Iterator[Tool]:
    for tool in tools:
        if tool.input_schema is not None:
            yield chat_tool(tool.name, tool.description, tool.input_schema)
        elif (tool.type or "").startswith(("web_", "code_execution", "tool_search", "advisor")):
            say_once(f"The model is not offered the {tool.name[:50]!r} tool, which only Anthropic's servers can run.")
        else:
            raise unsupported("tools", f"{tool.name[:50]!r} has no `input_schema`, so the model cannot be told of it")


def _add_to_turn(turn: Message, blocks: list[_Block]) -> None:
    for block in blocks:
        if block.type == "tool_use":
            turn.setdefault("tool_calls", []).append(chat_call(block.id, block.name, block.input))
        elif block.thinking:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + block.thinking
        elif block.type not in ("thinking", "redacted_thinking"):
            turn["content"] += _text([block])


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return content if isinstance(content, list) else [_Block("text", content or "")]


def _text(blocks: list[_Block]) -> str:
    if other := next((block for block in blocks if block.type != "text"), None):
        raise not_text("messages", other.type)
    return "\n\n".join([block.text for block in blocks if block.text])


def _block_events(block: Json) -> Iterator[Json]:
    if block["type"] == "tool_use":
        empty: Json = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": as_text(block["input"])}]
    else:
        empty = {name: "" for name in block if name != "type"}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
