"""Converts between chat messages and tools, and the OpenAI Responses forms of NeMo Gym's rows and rollouts."""

import re
from collections.abc import Collection
from typing import Any

from tokengym.environments.core.messages import Message, Task, Tool, as_text, check_text_only, text_of
from tokengym.errors import UsageError

_MEDIA = re.compile("image|audio|video|file|document")


def chat_tool(tool: dict[str, Any]) -> Tool:
    """A tool in the Chat form, the Responses form or as a bare function, in the Chat form."""
    function = tool.get("function", tool)
    kept = {key: function[key] for key in ("description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": {"name": function["name"], **_without_nulls(kept)}}


def _without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """In an Arrow column each tool has every other tool's parameters too, as nulls."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) and key != "default" else value
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def chat_messages(items: str | list[dict[str, Any]]) -> list[Message]:
    """Responses input or output items as chat messages. The items of one model turn become one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Message] = []
    names: dict[str, str] = {}  # some chat templates print the tool's name in its result

    def model_turn() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for given in items:
        item = {key: value for key, value in given.items() if value is not None}  # Arrow fills in every key of a column
        check_text_only(item)
        match item.get("type", "message"), item.get("role"):
            case "function_call", _:
                function = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
                call = {"id": item.get("call_id", ""), "type": "function", "function": function}
                model_turn().setdefault("tool_calls", []).append(call)
                names[call["id"]] = item["name"]
            case "function_call_output", _:
                named = {"name": names[item["call_id"]]} if item["call_id"] in names else {}
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], **named, "content": text_of(item.get("output"))}
                )
            case "reasoning", _:
                model_turn()["reasoning_content"] = text_of(item.get("summary") or item.get("content"))
            case "message", "assistant" if "tool_calls" not in item:
                model_turn()["content"] += text_of(item.get("content"))
            case "message", str(role):
                kept: Message = {key: item[key] for key in ("tool_calls", "tool_call_id", "name") if key in item}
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
    except ValueError as error:
        raise UsageError(f"The task's `input` cannot be played: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"The task's `input` or `tools` is malformed: {type(error).__name__}: {error}") from None
    return messages, tools


def own_opening_fields(row: Task, declared: Collection[str], reads_whole_row: bool) -> list[str]:
    """Which of `input` and `tools` are a row's data, and no opening: data sets often have a column of either name.

    Only a list can be an opening. Where the environment reads the whole row, it must also look like messages or tools.
    """
    own = []
    for name, signs in (("input", {"role", "call_id"}), ("tools", {"function", "parameters", "strict"})):
        value = row.get(name)
        is_opening = isinstance(value, list) and name not in declared
        if is_opening and reads_whole_row:
            items = [item if isinstance(item, dict) else {} for item in value or ()]
            is_opening = all(signs & item.keys() or item.get("type") in ("function", "reasoning") for item in items)
        if not is_opening:
            own.append(name)
    return own


def check_no_media(row: Task) -> None:
    """Refuse a row that holds messages with an image, audio or a file, in whichever field."""
    for name, value in row.items():
        for message in value if isinstance(value, list) else ():
            if not isinstance(message, dict) or "role" not in message:
                break
            try:
                check_text_only(message)
            except ValueError as error:
                if _MEDIA.search(str(error)):  # another kind of part may be data that the environment reads
                    raise UsageError(f"The task's `{name}` cannot be played: {error}") from None


def unwrapped_row(row: Task) -> Task:
    """A row of NeMo Gym's newer form, which holds the task under `task_input`, as a flat one."""
    inner = row.get("task_input")
    if not isinstance(inner, dict):
        return row
    flat = {key: value for key, value in row.items() if key != "task_input"} | inner
    data = flat.pop("task_data") if isinstance(inner.get("task_data"), dict) else {}
    return flat | data


def response_items(message: Message, label: object) -> list[dict[str, Any]]:
    """A chat message as Responses items: the inverse of `chat_messages`. `label` makes their IDs unique."""
    text = text_of(message.get("content"))
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}]
    if message["role"] != "assistant":
        return [{"type": "message", "role": message["role"], "content": text}]
    items: list[dict[str, Any]] = []
    if reasoning := message.get("reasoning_content"):
        items.append(
            {"type": "reasoning", "id": f"rs_{label}", "summary": [{"type": "summary_text", "text": reasoning}]}
        )
    if text or not message.get("tool_calls"):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{label}", "role": "assistant", "content": content})
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], as_text(call["function"]["arguments"])
        items.append({"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments})
    return items


def response_params(messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
    """An opening as a row's `responses_create_params`."""
    return {
        "input": [item for index, message in enumerate(messages) for item in response_items(message, index)],
        "tools": [{"type": "function", "parameters": None, "strict": False, **tool["function"]} for tool in tools],
    }
