"""Reads the OpenAI Responses forms that NeMo Gym's rows and rollouts use as chat messages and chat tools."""

from collections.abc import Collection
from typing import Any

from tokengym.environments.messages import Message, Task, Tool, text_of
from tokengym.errors import UsageError


def chat_tool(tool: dict[str, Any]) -> Tool:
    """A tool in the Chat form, the Responses form or as a bare function, in the Chat form."""
    function = tool.get("function", tool)
    kept = {key: function[key] for key in ("description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": {"name": function["name"], **kept}}


def chat_messages(items: str | list[dict[str, Any]]) -> list[Message]:
    """Responses input or output items as chat messages. The items of one model turn become one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Message] = []

    def model_turn() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type", "message"), item.get("role"):
            case "function_call", _:
                function = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
                call = {"id": item.get("call_id", ""), "type": "function", "function": function}
                model_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output", _:
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item["output"])})
            case "reasoning", _:
                model_turn()["reasoning_content"] = text_of(item.get("summary") or item.get("content"))
            case "message", "assistant" if "tool_calls" not in item:
                model_turn()["content"] += text_of(item.get("content"))
            case "message", str(role):
                kept = {key: item[key] for key in ("tool_calls", "tool_call_id", "name") if key in item}
                role = "system" if role == "developer" else role
                messages.append({"role": role, "content": text_of(item.get("content")), **kept})
            case kind, _:
                raise ValueError(f"an item of type {kind!r} is not a message with a role, a call or a result")
    return messages


def opening_overrides(row: Task, own_fields: Collection[str] = ()) -> tuple[list[Message] | None, list[Tool] | None]:
    """The `input` and `tools` of a row, where it gives them and they are not the task's `own_fields`."""
    given = row.get("responses_create_params") or {
        key: row[key] for key in ("input", "tools") if key in row and key not in own_fields
    }
    try:
        messages = chat_messages(given["input"]) if given.get("input") else None
        tools = [chat_tool(tool) for tool in given["tools"]] if given.get("tools") else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The task's `input` or `tools` is malformed: {type(error).__name__}: {error}") from None
    return messages, tools
