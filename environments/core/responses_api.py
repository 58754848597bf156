"""Converts between chat messages and the items of OpenAI's Responses API, which NeMo Gym's rows also use."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from tokengym.environments.core.images import check_image_count, image_of, is_image_part, is_image_place
from tokengym.environments.core.messages import (
    Content,
    Message,
    Task,
    Tool,
    as_parts,
    as_text,
    check_media,
    joined_parts,
    text_of,
    with_checked_images,
)
from tokengym.environments.core.task_images import with_task_images
from tokengym.errors import UsageError

_MEDIA = re.compile("image|audio|video|file|document")
BUILT_IN_CALLS = {
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
"""For each built-in tool that a client runs, the type of its call and the field that holds the arguments."""
_RESULTS = {f"{tool}_call_output" for tool in ("function", "custom_tool", "shell", "local_shell", "apply_patch")}


def chat_tool(tool: dict[str, Any]) -> Tool:
    """Return a tool in the Chat form. It may come in that form, in the Responses form or as a bare function."""
    function = tool.get("function", tool)
    kept = {key: function[key] for key in ("description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": {"name": function["name"], **_without_nulls(kept)}}


def _without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls of a schema. In an Arrow column, each tool has every other tool's parameters as nulls."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) and key != "default" else value
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def chat_call(id_: str | None, name: str, arguments: object) -> dict[str, Any]:
    """Return a tool call in the Chat form."""
    return {"id": id_ or "", "type": "function", "function": {"name": name, "arguments": as_text(arguments or {})}}


def assistant_message(messages: list[Message]) -> Message:
    """Return the last message if it is the assistant's. Otherwise add an empty one, and return that."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def join_parts(texts: Iterable[str | None]) -> str:
    """Join the text parts of one message with newlines, as vLLM does."""
    return "\n".join(filter(None, texts))


def marked_as_error(result: Content) -> Content:
    """Return a failed call's result with its failure in words, since a chat template has no flag for that."""
    if text_of(result)[:5].lower() == "error":
        return result
    return joined_parts([{"type": "text", "text": "Error: "}, *as_parts(result)], "")


def qualified_name(namespace: str | None, name: str) -> str:
    """Return the one name by which a model calls a tool in a namespace."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def chat_messages(items: str | list[dict[str, Any]]) -> list[Message]:
    """Convert Responses input or output items to chat messages. The items of one model turn become one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Message] = []
    names: dict[str, str] = {}  # some chat templates print the tool's name in its result
    for item in items:
        add_item(messages, item)
        last = messages[-1] if messages else {}
        if str(item.get("type")).endswith("_call"):
            names[last["tool_calls"][-1]["id"]] = last["tool_calls"][-1]["function"]["name"]
        elif item.get("call_id") in names:
            last["name"] = names[item["call_id"]]
    return messages


def add_item(messages: list[Message], given: dict[str, Any]) -> None:
    """Add one Responses item to a list of chat messages. Raise ValueError for one that a model cannot be shown."""
    item = {key: value for key, value in given.items() if value is not None}  # Arrow fills in every key of a column
    check_media(item)
    kind, role = item.get("type", "message"), item.get("role")
    if kind == "message" and role == "assistant" and "tool_calls" not in item:
        message = assistant_message(messages)
        message["content"] = join_parts([message["content"], _text(item.get("content"))])
    elif kind == "message" and isinstance(role, str):
        kept: Message = {key: item[key] for key in ("tool_calls", "tool_call_id", "name") if key in item}
        role = "system" if role == "developer" else role
        messages.append({"role": role, "content": _content(item.get("content")), **kept})
    elif kind == "reasoning":
        if reasoning := _text(item.get("content") or item.get("summary")):
            message = assistant_message(messages)
            message["reasoning_content"] = join_parts([message.get("reasoning_content"), reasoning])
    elif kind in ("function_call", "custom_tool_call", *BUILT_IN_CALLS):
        assistant_message(messages).setdefault("tool_calls", []).append(_call(kind, item))
    elif kind in _RESULTS or kind == "tool_search_output":
        call_id = item["id"] if kind == "local_shell_call_output" and "call_id" not in item else item["call_id"]
        messages.append({"role": "tool", "content": _result(kind, item), "tool_call_id": call_id})
    else:
        raise ValueError(f"an item of type {kind!r:.60} is not a message with a role, a call or a result")


def _call(kind: str, item: dict[str, Any]) -> dict[str, Any]:
    if kind in BUILT_IN_CALLS:
        return chat_call(item.get("call_id"), kind.removesuffix("_call"), item.get(BUILT_IN_CALLS[kind]))
    arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input", "")}
    return chat_call(item.get("call_id"), qualified_name(item.get("namespace"), item["name"]), arguments)


def _result(kind: str, item: dict[str, Any]) -> Content:
    if kind == "tool_search_output":  # the tools themselves are offered with the request's own
        return as_text([tool.get("name") for tool in item.get("tools", ())])
    result = as_text(item.get("output", "")) if kind == "shell_call_output" else _content(item.get("output"))
    return marked_as_error(result) if item.get("status") == "failed" else result


def _content(content: Content | None) -> Content:
    """Return content with its text parts joined and its images checked. A place for a task's image is kept."""
    if not isinstance(content, list):
        return content or ""
    check_image_count(sum(map(is_image_part, content)))
    parts = [
        (part if is_image_place(part) else image_of(part).part())
        if is_image_part(part)
        else {"type": "text", "text": part.get("text") or part.get("refusal")}
        for part in content
    ]
    return joined_parts(parts)


def _text(content: Content | None) -> str:
    if isinstance(text := _content(content), list):
        raise ValueError("an assistant's message holds an image, and a model writes only text.")
    return text


def opening_overrides(row: Task, own_fields: Collection[str] = ()) -> tuple[list[Message] | None, list[Tool] | None]:
    """Return the `input` and `tools` of a row, where it gives them and they are not the task's `own_fields`."""
    given = row.get("responses_create_params") or {
        key: row[key] for key in ("input", "tools") if key in row and key not in own_fields
    }
    try:
        messages = None
        if given.get("input"):
            messages = list(map(with_checked_images, with_task_images(chat_messages(given["input"]), row)))
        tools = [chat_tool(tool) for tool in given["tools"]] if given.get("tools") else None
    except ValueError as error:
        raise UsageError(f"The task's `input` cannot be played: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"The task's `input` or `tools` is malformed: {type(error).__name__}: {error}") from None
    return messages, tools


def own_opening_fields(row: Task, declared: Collection[str], reads_whole_row: bool) -> list[str]:
    """Return which of `input` and `tools` are plain data. Data sets often have a column of either name.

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


def check_row_media(row: Task) -> None:
    """Refuse a row whose messages, in whichever field, hold audio, video, a file or an image that cannot be read."""
    for name, value in row.items():
        for message in value if isinstance(value, list) else ():
            if not isinstance(message, dict) or "role" not in message:
                break
            try:
                check_media(message)
                for part in content if isinstance(content := message.get("content"), list) else ():
                    if is_image_part(part) and not is_image_place(part):
                        image_of(part)
            except ValueError as error:
                if _MEDIA.search(str(error)):  # another kind of part may be data that the environment reads
                    raise UsageError(f"The task's `{name}` cannot be played: {error}") from None


def unwrapped_row(row: Task) -> Task:
    """Flatten a row of NeMo Gym's newer form, which holds the task under `task_input`."""
    inner = row.get("task_input")
    if not isinstance(inner, dict):
        return row
    flat = {key: value for key, value in row.items() if key != "task_input"} | inner
    data = flat.pop("task_data") if isinstance(inner.get("task_data"), dict) else {}
    return flat | data


def response_items(message: Message, label: object) -> list[dict[str, Any]]:
    """Convert a chat message to Responses items, as the inverse of `chat_messages`. `label` makes their IDs unique."""
    text = text_of(message.get("content"))
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": _as_input(message)}]
    if message["role"] != "assistant":
        return [{"type": "message", "role": message["role"], "content": _as_input(message)}]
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


def _as_input(message: Message) -> Content:
    """Return a message's content as the Responses API takes it."""
    content = message.get("content")
    if not (isinstance(content, list) and any(map(is_image_part, content))):
        return text_of(content)
    return [
        {"type": "input_image", "image_url": image_of(part).url, "detail": "auto"}
        if is_image_part(part)
        else {"type": "input_text", "text": part["text"]}
        for part in content
    ]


def response_params(messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
    """Return an opening as a row's `responses_create_params`."""
    return {
        "input": [item for index, message in enumerate(messages) for item in response_items(message, index)],
        "tools": [{"type": "function", "parameters": None, "strict": False, **tool["function"]} for tool in tools],
    }
