"""Reads and writes OpenAI's Responses API. The model sees each kind of tool that a client runs as a function."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Raw, Struct

from tokengym.environments.core.messages import Message, as_text
from tokengym.environments.core.responses_api import BUILT_IN_CALLS, add_item, qualified_name, response_items
from tokengym.errors import UsageError
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, invalid, unsupported, warn_once
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import (
    NULL,
    ChatRequest,
    Json,
    ReplyContext,
    RequestOptions,
    function_tool,
    named_events,
    read_body,
    read_field,
    sampling_of,
    usage_of,
)
from tokengym.sdk.options import Count

_HARMLESS = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "include", "reasoning"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options", "truncation"),
}
_ONLY_AS = {"background": False, "conversation": None, "prompt": None, "top_logprobs": 0}
_HOSTED_TOOLS = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp"),
    *("clock", "programmatic_tool_calling"),
)
"""A tool whose type begins with one of these can be run only by OpenAI's servers."""


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}
_FREE_TEXT = _object({"input": _STRING})
_BUILT_IN_TOOLS = {
    "shell": (
        "Run shell commands, one after another.",
        _object({"commands": _STRINGS}, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "local_shell": (
        "Run a program. `command` is its name, followed by its arguments.",
        _object({"command": _STRINGS}, timeout_ms=_INTEGER, working_directory=_STRING),
    ),
    "apply_patch": (
        "Create, update or delete a file. In `diff`, each line begins with + to add it, - to remove it or a space to "
        "keep it, and a line of @@ begins each change to an existing file.",
        _object(
            {"type": _STRING | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING}, diff=_STRING
        ),
    ),
}
"""OpenAI's models know these tools from their training, so a request does not describe them. Other models need this."""
_CALL_DEFAULTS: dict[str, Json] = {"shell": {"commands": []}, "local_shell": {"type": "exec", "command": [], "env": {}}}
"""The fields that clients require in a call, whether or not the model wrote them."""


class _InputItem(TypedDict, total=False):
    """The types that the fields of an input item may have."""

    type: str
    role: Literal["system", "developer", "user", "assistant"] | None
    content: str | list[Json] | None
    summary: list[Json] | None
    id: str | None
    call_id: str | None
    status: str | None
    name: str | None
    namespace: str | None
    arguments: str | Json | None
    action: Json | None
    operation: Json | None
    input: str
    output: str | list[Json] | None
    tools: list[Json]


class _ResponsesTool(Struct):
    """A tool, a namespace of tools, or a `tool_choice`."""

    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    environment: Json | str | None = None
    execution: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["_ResponsesTool"] = []

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(_HOSTED_TOOLS) and self.execution != "client"

    @property
    def is_strict(self) -> bool:
        """Whether calls must obey the schema.

        If the request does not say, they must if it allows no other properties.
        """
        is_closed = (self.parameters or {}).get("additionalProperties") is False
        return self.type == "function" and (is_closed if self.strict is None else self.strict)

    def shown_name(self, namespace: str | None) -> str:
        """Return the name by which the model calls it."""
        return qualified_name(namespace, self.name) if self.type in ("function", "custom") else self.type


class _ToolsItem(Struct):
    """An input item, read only for the tools that it adds."""

    type: str = "message"
    tools: list[_ResponsesTool] = []


class _TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json = {}


class _TextOptions(Struct):
    format: _TextFormat | None = None


class _ResponsesBody(Struct, kw_only=True):
    model: str | None = None
    input: Raw = NULL
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | _ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: Count | None = None
    stream: bool = False


class ResponsesRequest(ChatRequest):
    def __init__(self, body: bytes) -> None:
        self._request = request = read_body(body, _ResponsesBody, _ONLY_AS, _HARMLESS, strict=False)
        self.stream = request.stream
        if bytes(memoryview(request.input)[:1]) == b'"':
            self.items = [Raw(msgspec.json.encode({"role": "user", "content": request.input}))]
        else:
            self.items = [] if request.input == NULL else read_field("input", request.input, list[Raw])
        if b'"additional_tools"' in body or b'"tool_search_output"' in body:  # most histories need no second reading
            items = read_field("input", request.input, str | list[_ToolsItem] | None)
            self.history_tools = [tool for item in items for tool in item.tools] if isinstance(items, list) else []
        allowed_tools, forced_call = _read_tool_choice(request.tool_choice)
        format_ = (request.text and request.text.format) or _TextFormat()
        self.options = RequestOptions(
            allowed_tools=allowed_tools,
            model=request.model,
            sampling=sampling_of(request, request.max_output_tokens),
            forced_call=forced_call,
            single_call=not request.parallel_tool_calls,
            schema=None if format_.type == "text" else format_.schema,
            previous=request.previous_response_id,
            instructions=request.instructions,
        )
        self.inherit_tools([])

    def inherit_tools(self, history_tools: Sequence[Any]) -> None:
        self.history_tools = [*history_tools, *self.history_tools]
        self._tools = dict(_by_shown_name([*self._request.tools, *self.history_tools], None))
        self.options.tools = [
            function_tool(name, *_described(tool), tool.is_strict) for name, (tool, _) in self._tools.items()
        ]

    def read_item(self, index: int, messages: list[Message]) -> None:
        item = read_field("input", self.items[index], _InputItem, index)
        try:
            if item.get("type") != "additional_tools":
                add_item(messages, item)
        except UsageError as error:
            raise invalid("input", f"`input[{index}]` is not valid. {error}") from None
        except ValueError as error:
            raise unsupported("input", str(error).rstrip(".")) from None
        except (KeyError, TypeError) as error:
            raise invalid("input", f"`input[{index}]` is not valid: {type(error).__name__}: {error}") from None

    def reply(self, turns: list[ChatTurn], context: ReplyContext) -> Json:
        (turn,) = turns
        prompt, generated, cached = usage_of([turn.node])
        cut_off = bool(turn.node.completion.cut_off)
        return self._response(f"resp_{turn.id}", context.model) | {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": list(self._output(turn, "incomplete" if cut_off else "completed")),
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
        """Report an overflow inside the stream, since Codex recognises one in no other form."""
        if error.code != OVERFLOW:
            return None
        begun, cause = (
            self._response("resp_failed", self.options.model or ""),
            {"code": error.code, "message": str(error)},
        )
        failed = {"type": "response.failed", "response": begun | {"status": "failed", "error": cause}}
        told = {"type": "error", **cause, "param": "input", **self.failure(error)}
        return _numbered([{"type": "response.created", "response": begun}, told, failed])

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

    def _output(self, turn: ChatTurn, status: str) -> Iterator[Json]:
        """Yield a turn's output items. Each call gets the type of the tool that it calls."""
        items, calls = response_items(turn.message, turn.id), turn.node.reply.calls
        for item in items[: len(items) - len(calls)]:
            if item["type"] == "message":
                item |= {"status": status, "content": [item["content"][0] | {"logprobs": []}]}
            yield item
        for call in calls:
            tool, namespace = self._tools.get(call.name) or (_ResponsesTool("function", call.name), None)
            item = {"id": f"fc_{call.id}", "call_id": call.id, "status": "completed"}
            if field := BUILT_IN_CALLS.get(kind := f"{tool.type}_call"):
                item |= {"execution": "client"} if tool.execution else {}
                yield item | {"type": kind, field: _CALL_DEFAULTS.get(tool.type, {}) | call.arguments}
                continue
            item |= {"name": tool.name} | ({"namespace": namespace} if namespace else {})
            if tool.type == "custom":
                yield item | {"type": "custom_tool_call", "input": as_text(call.arguments.get("input", ""))}
            else:
                yield item | {"type": "function_call", "arguments": as_text(call.arguments)}


def _read_tool_choice(choice: str | _ResponsesTool) -> tuple[list[str] | None, str | None]:
    """Return the `allowed_tools` and the `forced_call` of `RequestOptions`."""
    if isinstance(choice, str):
        return [] if choice == "none" else None, "" if choice == "required" else None
    if choice.type == "allowed_tools":
        names = [tool.shown_name(tool.namespace) for tool in choice.tools if not tool.is_hosted]
        return names, "" if choice.mode == "required" else None
    if not (name := choice.shown_name(choice.namespace)):
        raise invalid("tool_choice", "`tool_choice` needs the name of a function.")
    return None, name


def _by_shown_name(
    tools: list[_ResponsesTool], namespace: str | None
) -> Iterator[tuple[str, tuple[_ResponsesTool, str | None]]]:
    """Yield the name of each tool that the model can be offered, with the tool and its namespace."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _by_shown_name(tool.tools, tool.name)
        elif tool.is_hosted:
            warn_once(f"The model is not offered the {tool.type[:50]!r} tool, which only OpenAI's servers can run.")
        elif tool.type not in ("function", "custom", "tool_search", *_BUILT_IN_TOOLS):
            raise unsupported("tools", f"the model cannot be offered a tool of type {tool.type[:50]!r}")
        elif isinstance(tool.environment, dict) and tool.environment.get("type") != "local":
            raise unsupported("tools", "a shell in one of OpenAI's containers cannot run here. Use a local one")
        elif tool.type in ("function", "custom") and not tool.name:
            raise invalid("tools", "Each of `tools` needs a name.")
        else:
            yield tool.shown_name(namespace), (tool, namespace)


def _described(tool: _ResponsesTool) -> tuple[str | None, Json | None]:
    """Return the description and the parameters of the function that stands for a tool."""
    if tool.type != "custom":
        return _BUILT_IN_TOOLS.get(tool.type, (tool.description, tool.parameters))
    if tool.format and (grammar := tool.format.get("definition")):
        rule = f"`input` must follow this {tool.format.get('syntax', '')} grammar:\n{grammar}"
        return f"{tool.description or ''}\n{rule}".lstrip(), _FREE_TEXT
    return tool.description, _FREE_TEXT


def _item_events(item: Json) -> Iterator[Json]:
    """Yield the events that build one output item."""
    if item["type"] in BUILT_IN_CALLS:
        yield {"type": "response.output_item.added", "item": item | {"status": "in_progress"}}
        yield {"type": "response.output_item.done", "item": item}
        return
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
