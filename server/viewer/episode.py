"""An episode as the page draws it: its tree of turns, and one branch's conversation and Wordle board."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict

from tokengym.environments.core.messages import Message, as_text
from tokengym.errors import UsageError
from tokengym.sdk.records.lines import conversation, line_to, with_tree
from tokengym.sdk.records.trajectory import Trajectory, Turn

_EXCERPT_LENGTH = 120
_NOT_IN_A_NODE = "messages", "tools", "routed_experts"
_SHOWN = ("env", "run_id", "task", "task_id", "error", "on_policy", "metrics", "notes", "run")


def describe(episode: Trajectory, through: int | None = None) -> dict[str, Any]:
    """The branch is the one that goes `through` a turn, and by default the final one."""
    episode = with_tree(episode)
    final_line = line_to(episode, episode.final)
    line = final_line if through is None or through in final_line else _branch(episode, through)
    messages, tools, replies = conversation(episode, line)
    first_turn = max(min(replies), 0) if replies else len(messages)
    return {name: getattr(episode, name) for name in _SHOWN} | {
        "turns": [_node(number, turn) for number, turn in enumerate(episode.turns)],
        # As text, since a page would round a large number.
        "task_texts": {name: as_text(value) for name, value in episode.task.items()},
        "run_texts": {name: as_text(value) for name, value in msgspec.to_builtins(episode.run).items()},
        "line": line,
        "final_line": final_line,
        "tools": tools,
        "messages": [_plain(message) | {"turn": replies.get(index)} for index, message in enumerate(messages)],
        "first_turn": first_turn,
        "board": list(_board(messages[first_turn:])),
    }


def _branch(episode: Trajectory, through: int) -> list[int]:
    """It goes on past that turn by the first child of each."""
    if not (line := line_to(episode, through)):
        raise UsageError(f"This episode has no turn {through + 1}.")
    for number in range(through + 1, len(episode.turns)):
        if episode.turns[number].parent == line[-1]:
            line.append(number)
    return line


def _node(number: int, turn: Turn) -> dict[str, Any]:
    reply = _plain(turn.messages[-1] if turn.messages else {})
    said = [reply["content"].strip(), *(f"{call['name']} {call['arguments']}" for call in reply["calls"])]
    return {name: value for name, value in asdict(turn).items() if name not in _NOT_IN_A_NODE} | {
        "parent": turn.parent if turn.parent is not None and 0 <= turn.parent < number else None,
        "trained": sum(span.end - span.start for span in turn.spans),
        "excerpt": " ".join(filter(None, said))[:_EXCERPT_LENGTH],
    }


def _plain(message: Message) -> dict[str, Any]:
    """Only strings, whatever the file held."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(as_text(part.get("text", part) if isinstance(part, dict) else part) for part in content)
    return {
        "role": as_text(message.get("role", "")),
        "name": as_text(message.get("name") or ""),
        "reasoning": as_text(message.get("reasoning_content") or ""),
        "content": as_text(content),
        "calls": [{"name": name, "arguments": arguments} for _, name, arguments in _calls(message)],
    }


def _calls(message: Message) -> Iterator[tuple[object, str, str]]:
    for call in message.get("tool_calls") or ():
        function = _object(_object(call).get("function", call))
        yield _object(call).get("id"), as_text(function.get("name", "")), as_text(function.get("arguments", ""))


def _board(messages: list[Message]) -> Iterator[dict[str, str | None]]:
    """Each `submit_guess` with its marks, or with why it was refused."""
    waiting: list[tuple[object, str, str]] = []
    for message in messages:
        if message.get("role") == "assistant":
            waiting = list(_calls(message))
        elif message.get("role") == "tool" and waiting:
            call = next((call for call in waiting if call[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            guess, result = _object(call[2]).get("guess"), _object(message.get("content"))
            if call[1] == "submit_guess" and isinstance(guess, str) and "feedback" in result:
                marks = as_text(result["feedback"])
                valid = re.fullmatch("[GY_]+", marks)
                error = None if valid else as_text(result.get("error") or "Refused.")
                yield {"guess": guess.strip(), "marks": marks if valid else None, "error": error}


def _object(value: object) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
