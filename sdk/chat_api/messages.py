"""Reads and writes Anthropic's Messages API. Tool results become tool messages, and cache markers are left out."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict

from tokengym.environments.core.messages import Content, Message, Tool, as_text
from tokengym.environments.core.responses_api import assistant_message, chat_call, join_parts, marked_as_error
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, unsupported, warn_once
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import (
    ChatRequest,
    Json,
    Name,
    ReplyContext,
    RequestOptions,
    content_from,
    function_tool,
    named_events,
    read_body,
    read_field,
    sampling_of,
    usage_of,
)
from tokengym.sdk.options import Count, Stops

_HARMLESS = {"metadata", "service_tier", "context_management", "cache_control", "inference_geo", "speed"}
_ONLY_AS: dict[str, Any] = {"mcp_servers": [], "container": None}
_ERROR_TYPES = {401: "authentication", 404: "not_found", 429: "rate_limit", 503: "overloaded"}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system text with this. It is for Anthropic's servers, and may change with each request."""


class _ImageSource(Struct):
    data: str | None = None
    url: str | None = None


class _ContentBlock(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[_ContentBlock] | None" = None
    is_error: bool | None = None
    source: _ImageSource | str | None = None

    def as_read(self) -> Json:
        if self.type == "image" and isinstance(self.source, _ImageSource):
            return {"type": "image", "source": asdict(self.source)}
        return {"type": self.type, "text": self.text}


class _AnthropicMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_ContentBlock]


class _AnthropicTool(Struct):
    name: Name
    description: str | None = None
    input_schema: Json | None = None
    type: str | None = None
    strict: bool | None = None


class _AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputFormat(Struct):
    schema: Json = {}


class _OutputConfig(Struct):
    format: _OutputFormat | None = None


class _Thinking(Struct):
    type: str = ""


class _MessagesBody(Struct, kw_only=True):
    model: str | None = None
    system: str | list[_ContentBlock] = ""
    messages: list[Raw] = []
    tools: list[_AnthropicTool] = []
    tool_choice: _AnthropicToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    stream: bool = False


class MessagesRequest(ChatRequest):
    def __init__(self, body: bytes) -> None:
        request = read_body(body, _MessagesBody, _ONLY_AS, _HARMLESS, strict=False)
        choice = request.tool_choice or _AnthropicToolChoice()
        format_ = (request.output_config and request.output_config.format) or request.output_format
        system = join_parts(_BILLING_LINE.sub("", _text([block])) for block in _blocks(request.system))
        self.stream, self.items = request.stream, request.messages
        self._hides_thinking = request.thinking == _Thinking("disabled")
        self.options = RequestOptions(
            instructions=system,
            tools=list(_tools(request.tools)),
            allowed_tools=[] if choice.type == "none" else None,
            model=request.model,
            sampling=sampling_of(request, request.max_tokens, request.stop_sequences),
            forced_call=choice.name if choice.type in ("any", "tool") else None,
            single_call=choice.disable_parallel_tool_use,
            schema=format_.schema if format_ else None,
            ends_in_prefill=True,
        )

    def read_item(self, index: int, messages: list[Message]) -> None:
        message: _AnthropicMessage = read_field("messages", self.items[index], _AnthropicMessage, index)
        blocks = _blocks(message.content)
        if message.role == "assistant":
            _add_to_message(assistant_message(messages), blocks)
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = _content(_blocks(result.content))
            content = marked_as_error(content) if result.is_error else content
            messages.append({"role": "tool", "content": content, "tool_call_id": result.tool_use_id})
        if len(results) < len(blocks):
            messages.append({"role": message.role, "content": _content([b for b in blocks if b.type != "tool_result"])})

    def reply(self, turns: list[ChatTurn], context: ReplyContext) -> Json:
        (turn,) = turns
        node, message = turn.node, turn.message
        prompt, generated, cached = usage_of([node])
        content: list[Json] = []
        if (reasoning := message.get("reasoning_content")) and not self._hides_thinking:
            content.append({"type": "thinking", "thinking": reasoning, "signature": turn.id})
        if message["content"] or not node.reply.calls:
            content.append({"type": "text", "text": message["content"]})
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in node.reply.calls]
        stop_reason = "tool_use" if node.reply.calls else "stop_sequence" if node.completion.stop else "end_turn"
        if node.completion.cut_off:
            stop_reason = "max_tokens" if node.completion.cut_off == "length" else "model_context_window_exceeded"
        return {
            "id": f"msg_{turn.id}",
            "type": "message",
            "role": "assistant",
            "model": context.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": node.completion.stop if stop_reason == "stop_sequence" else None,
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


def _tools(tools: list[_AnthropicTool]) -> Iterator[Tool]:
    for tool in tools:
        if tool.input_schema is not None:
            yield function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
        elif (tool.type or "").startswith(("web_", "code_execution", "tool_search", "advisor")):
            warn_once(f"The model is not offered the {tool.name[:50]!r} tool, which only Anthropic's servers can run.")
        else:
            raise unsupported("tools", f"{tool.name[:50]!r} has no `input_schema`, so the model cannot be told of it")


def _add_to_message(message: Message, blocks: list[_ContentBlock]) -> None:
    """Add an assistant's blocks to its message. Any text already there is a prefill, which these blocks go on with."""
    others = [block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")]
    message["content"] += _text(others)
    if reasoning := join_parts(block.thinking for block in blocks):
        message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
    for block in blocks:
        if block.type == "tool_use":
            message.setdefault("tool_calls", []).append(chat_call(block.id, block.name, block.input))


def _blocks(content: str | list[_ContentBlock] | None) -> list[_ContentBlock]:
    return content if isinstance(content, list) else [_ContentBlock("text", content or "")]


def _content(blocks: list[_ContentBlock]) -> Content:
    if len(blocks) == 1 and blocks[0].type == "text":
        return blocks[0].text
    return content_from([block.as_read() for block in blocks])


def _text(blocks: list[_ContentBlock]) -> str:
    if not isinstance(text := _content(blocks), str):
        raise unsupported("messages", "an image may be in a user's message or in a tool's result only")
    return text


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
