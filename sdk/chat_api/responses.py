"""OpenAI's Responses API. The items of one turn are one assistant message, and each kind of tool is a function."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from tokengym.environments.core.messages import Message, Tool, as_text
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, invalid, unsupported
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.request import (
    NULL,
    Ask,
    Codec,
    Json,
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
from tokengym.sdk.options import Count

_HARMLESS = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "include", "reasoning"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options", "truncation"),
}
_ONLY_AS = {"background": False, "conversation": None, "prompt": None, "top_logprobs": 0}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(Struct):
    type: str = "input_text"
    text: str | None = None


class _Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str = ""
    output: str | list[_Part] | None = None


class _Tool(Struct):
    """A tool, or the one that `tool_choice` names."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: list["_Tool"] = []


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json = {}


class _Text(Struct):
    format: _Format | None = None


class _Request(Struct, kw_only=True):
    model: str | None = None
    input: Raw = NULL
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: Count | None = None
    stream: bool = False


class Responses(Codec):
    def __init__(self, body: bytes) -> None:
        self._request = request = read_body(body, _Request, _ONLY_AS, _HARMLESS, strict=False)
        self._tools: dict[str, tuple[_Tool, str | None]] = {}
        """By the name that the model sees: the tool and its namespace."""
        tools, choice = list(self._functions(request.tools, None)), request.tool_choice
        if bytes(memoryview(request.input)[:1]) == b'"':
            self.items = [Raw(msgspec.json.encode({"role": "user", "content": request.input}))]
        else:
            self.items = [] if request.input == NULL else read_field("input", request.input, list[Raw])
        format_ = (request.text and request.text.format) or _Format()
        if isinstance(choice, _Tool) and not choice.name:
            raise unsupported("tool_choice", "it can force a function, by its name")
        self.stream = request.stream
        self.ask = Ask(
            tools=[] if choice == "none" else tools,
            model=request.model,
            sampling=sampling_of(request, request.max_output_tokens),
            forced_call=choice.name if isinstance(choice, _Tool) else "" if choice == "required" else None,
            one_call=not request.parallel_tool_calls,
            schema=None if format_.type == "text" else format_.schema,
            previous=request.previous_response_id,
            instructions=request.instructions,
        )

    def read_item(self, index: int, messages: list[Message]) -> None:
        item: _Item = read_field("input", self.items[index], _Item, index)
        match item.type, item.role:
            case "message", "assistant":
                model_turn(messages)["content"] += _text(item.content)
            case "message", str(role):
                messages.append({"role": "system" if role == "developer" else role, "content": _text(item.content)})
            case "reasoning", _:
                if reasoning := _text(item.content or item.summary):
                    model_turn(messages)["reasoning_content"] = reasoning
            case (("function_call" | "custom_tool_call"), _):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = chat_call(item.call_id, _full_name(item.namespace, item.name), arguments)
                model_turn(messages).setdefault("tool_calls", []).append(call)
            case (("function_call_output" | "custom_tool_call_output"), _):
                messages.append({"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id})
            case kind, _:
                raise unsupported("input", f"an item of type {kind[:50]!r} is no message with a role, call or result")

    def reply(self, turns: list[Said], model: str) -> Json:
        (said,) = turns
        prompt, generated, cached = usage_of([said.turn])
        cut_off = bool(said.turn.completion.cut_off)
        return self._response(f"resp_{said.id}", model) | {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": list(self._output(said, "incomplete" if cut_off else "completed")),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached or 0, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + generated,
            },
        }

    def events(self, reply: Json) -> bytes:
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[Json] = [{"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")]
        for index, item in enumerate(reply["output"]):
            events += [event | {"output_index": index} for event in _item_events(item)]
        return _numbered([*events, {"type": f"response.{reply['status']}", "response": reply}])

    def failure_events(self, error: ApiError) -> bytes | None:
        """The API reports an overflow inside the stream, and Codex knows one in no other form."""
        if error.code != OVERFLOW:
            return None
        begun, cause = self._response("resp_failed", self.ask.model or ""), {"code": error.code, "message": str(error)}
        failed = {"type": "response.failed", "response": begun | {"status": "failed", "error": cause}}
        told = {"type": "error", **cause, "param": "input", **self.failure(error)}
        return _numbered([{"type": "response.created", "response": begun}, told, failed])

    def _functions(self, tools: list[_Tool], namespace: str | None) -> Iterator[Tool]:
        for tool in tools:
            if tool.type == "namespace":
                yield from self._functions(tool.tools, tool.name)
            elif tool.type not in ("function", "custom"):
                say_once(f"The model is not offered the {tool.type[:50]!r} tool, which only OpenAI's servers can run.")
            elif not tool.name:
                raise invalid("tools", "Each of `tools` needs a name.")
            else:
                self._tools[name := _full_name(namespace, tool.name)] = tool, namespace
                yield chat_tool(name, tool.description, _FREE_TEXT if tool.type == "custom" else tool.parameters)

    def _response(self, id_: str, model: str) -> Json:
        request = self._request
        return {
            "id": id_,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "output": [],
            "previous_response_id": request.previous_response_id,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": request.tool_choice if isinstance(request.tool_choice, str) else "required",
            "tools": [],
        }

    def _output(self, said: Said, status: str) -> Iterator[Json]:
        message, calls = said.message, said.turn.reply.calls
        if reasoning := message.get("reasoning_content"):
            yield {"type": "reasoning", "id": f"rs_{said.id}", "summary": [{"type": "summary_text", "text": reasoning}]}
        if message["content"] or not calls:
            content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
            yield {"type": "message", "id": f"msg_{said.id}", "role": "assistant", "status": status, "content": content}
        for call in calls:
            tool, namespace = self._tools.get(call.name) or (_Tool("function", call.name), None)
            item = {"id": f"fc_{call.id}", "call_id": call.id, "name": tool.name, "status": "completed"}
            item |= {"namespace": namespace} if namespace else {}
            if tool.type == "custom":
                yield item | {"type": "custom_tool_call", "input": as_text(call.arguments.get("input", ""))}
            else:
                yield item | {"type": "function_call", "arguments": as_text(call.arguments)}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _text(content: str | list[_Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if part.text is None), None):
        raise not_text("input", other.type)
    return "\n\n".join([part.text for part in content if part.text])


def _item_events(item: Json) -> Iterator[Json]:
    field, name = {
        "reasoning": ("summary", "reasoning_summary_text"),
        "message": ("content", "output_text"),
        "function_call": ("arguments", "function_call_arguments"),
        "custom_tool_call": ("input", "custom_tool_call_input"),
    }[item["type"]]
    whole, place = item[field], {"item_id": item["id"]}
    yield {"type": "response.output_item.added", "item": item | {field: type(whole)(), "status": "in_progress"}}
    if isinstance(whole, str):
        yield place | {"type": f"response.{name}.delta", "delta": whole}
        yield place | {"type": f"response.{name}.done", field: whole, "name": item["name"]}
    else:
        (part,), kind = whole, "reasoning_summary_part" if field == "summary" else "content_part"
        text: dict[str, Any] = place | {f"{field}_index": 0}
        yield text | {"type": f"response.{kind}.added", "part": part | {"text": ""}}
        yield text | {"type": f"response.{name}.delta", "delta": part["text"], "logprobs": []}
        yield text | {"type": f"response.{name}.done", "text": part["text"], "logprobs": []}
        yield text | {"type": f"response.{kind}.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}


def _numbered(events: list[Json]) -> bytes:
    return named_events(event | {"sequence_number": number} for number, event in enumerate(events))
