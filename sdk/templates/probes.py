"""Small conversations that show how a template behaves. Each text is a word that no template holds."""

from typing import Any, TypeVar

from tokengym.environments.core.messages import Message, Tool

Items = TypeVar("Items", str, list[str], list[int])

SYSTEM, QUESTION, THOUGHT, ANSWER = "ProbeSystem", "ProbeQuestion", "ProbeThought", "ProbeAnswer"
ARGUMENT, RESULT, FOLLOW_UP = "ProbeArgument", "ProbeResult", "ProbeFollowUp"
TOOL_NAME, TOOL_DESCRIPTION = "probe_tool", "ProbeDescription"

TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": TOOL_DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {"text": {"type": "string", "description": "Any text."}},
                "required": ["text"],
            },
        },
    }
]


def system(text: str = SYSTEM) -> Message:
    return {"role": "system", "content": text}


def user(text: str = QUESTION) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str = ANSWER, **fields: Any) -> Message:
    return {"role": "assistant", "content": text, **fields}


def call(argument: str = ARGUMENT, id_: str = "probe0001") -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": TOOL_NAME, "arguments": {"text": argument}}}


def calling(*calls: dict[str, Any], text: str = "", **fields: Any) -> Message:
    return assistant(text, tool_calls=list(calls or [call()]), **fields)


def result(text: str = RESULT, id_: str = "probe0001") -> Message:
    return {"role": "tool", "tool_call_id": id_, "name": TOOL_NAME, "content": text}


def after(text: str, word: str) -> str:
    """What follows the last `word` in `text`; nothing if it is absent."""
    return text.rpartition(word)[2] if word in text else ""


def between(text: str, first: str, second: str) -> str:
    return after(text, first).partition(second)[0]


def shared_start(first: Items, second: Items) -> Items:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]
