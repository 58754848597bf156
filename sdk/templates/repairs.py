"""Changes a conversation that a template refuses, or drops a part of, into the nearest one that it takes."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from tokengym.environments.core.messages import Message
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.codec import Controls


class Repair(NamedTuple):
    """One such change, and the probe that shows whether a template needs it."""

    note: str
    """What it does, for `tokengym doctor`."""
    role: str
    """It changes nothing unless a message has this role."""
    apply: Callable[[list[Message], Controls], list[Message]]
    probe: list[Message]
    must_show: tuple[str, ...]
    """The words that the probe's rendering holds, in this order, if the template needs no repair."""
    needs_calls: bool = False


def joined(first: Message, second: Message, controls: Controls, separator: str = "\n\n") -> Message:
    """Return the message `first`, with the text of `second` after its own."""
    texts = [controls.markup(message["content"]) for message in (first, second) if message["content"]]
    return first | {"content": controls.content(separator.join(texts))}


def _merge(first_role: str, second_role: str) -> Callable[[list[Message], Controls], list[Message]]:
    def merge(messages: list[Message], controls: Controls) -> list[Message]:
        merged = messages[:1]
        for message in messages[1:]:
            if message["role"] == second_role and merged[-1]["role"] == first_role:
                merged[-1] = joined(merged[-1], message, controls)
            else:
                merged.append(message)
        return merged

    return merge


def _developer_as_system(messages: list[Message], _: Controls) -> list[Message]:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def _late_system_as_user(messages: list[Message], _: Controls) -> list[Message]:
    return [m | {"role": "user"} if i and m["role"] == "system" else m for i, m in enumerate(messages)]


def _system_in_first_user(messages: list[Message], controls: Controls) -> list[Message]:
    if messages[0]["role"] != "system":
        return messages
    return _merge("user", "user")([messages[0] | {"role": "user"}, *messages[1:2]], controls) + messages[2:]


def _nine_character_ids(messages: list[Message], _: Controls) -> list[Message]:
    def short(id_: str) -> str:
        fits = len(id_) == 9 and id_.isalnum()
        return id_ if fits else hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:9]

    def with_short_ids(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message["tool_call_id"])}
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        return message

    return list(map(with_short_ids, messages))


def _names_in_ids(messages: list[Message], _: Controls) -> list[Message]:
    """Name each call's tool in its ID, as Kimi does, for a template that writes only the ID."""
    ids: dict[str, str] = {}
    shown = []
    for message in messages:
        if calls := message.get("tool_calls"):
            starts = [f"functions.{call['function']['name']}:" for call in calls]
            named = [
                call if call["id"].startswith(start) else call | {"id": f"{start}{index}"}
                for index, (call, start) in enumerate(zip(calls, starts, strict=True))
            ]
            ids = {old["id"]: new["id"] for old, new in zip(calls, named, strict=True)}
            message = message | {"tool_calls": named}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        shown.append(message)
    return shown


def _name_stray_results(messages: list[Message], _: Controls) -> list[Message]:
    known = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    return [{"name": "unknown"} | m if m["role"] == "tool" and m["tool_call_id"] not in known else m for m in messages]


def _uncalled_results_as_user(messages: list[Message], _: Controls) -> list[Message]:
    shown: list[Message] = []
    for message in messages:
        is_called_for = shown and (shown[-1]["role"] == "tool" or "tool_calls" in shown[-1])
        shown.append(p.user(message["content"]) if message["role"] == "tool" and not is_called_for else message)
    return shown


def _no_text_beside_calls(messages: list[Message], _: Controls) -> list[Message]:
    return [m | {"content": ""} if "tool_calls" in m else m for m in messages]


def _no_text_beside_calls_and_reasoning(messages: list[Message], _: Controls) -> list[Message]:
    return [m | {"content": ""} if "tool_calls" in m and "reasoning_content" in m else m for m in messages]


def _space_for_empty_turn(messages: list[Message], _: Controls) -> list[Message]:
    return [
        m if m["content"] or "tool_calls" in m or m["role"] != "assistant" else m | {"content": " "} for m in messages
    ]


def one_call_a_turn(messages: list[Message], _: Controls) -> list[Message]:
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            split, waiting = split + waiting, []
        elif waiting and split[-1]["role"] == "tool":
            split.append(waiting.pop(0))
        first, *others = message.get("tool_calls") or [None]
        split.append(message | {"tool_calls": [first]} if others else message)
        waiting += [p.calling(call) for call in others]
    return split + waiting


_SECOND = "ProbeSecond"
_THINKS = {"reasoning_content": p.THOUGHT, "thinking": p.THOUGHT}

REPAIRS = (
    Repair(
        "a developer message is shown as a system message",
        "developer",
        _developer_as_system,
        [{"role": "developer", "content": p.SYSTEM}, p.user()],
        (p.SYSTEM,),
    ),
    Repair(
        "system messages in a row are joined",
        "system",
        _merge("system", "system"),
        [p.system(), p.system(_SECOND), p.user()],
        (p.SYSTEM, _SECOND),
    ),
    Repair(
        "a later system message is shown as a user message",
        "system",
        _late_system_as_user,
        [p.user(), p.assistant(), p.system(), p.user(p.FOLLOW_UP)],
        (p.ANSWER, p.SYSTEM),
    ),
    Repair(
        "the system message is shown in the first user message",
        "system",
        _system_in_first_user,
        [p.system(), p.user()],
        (p.SYSTEM,),
    ),
    Repair(
        "a result that follows no call is shown as a user message",
        "tool",
        _uncalled_results_as_user,
        [p.user(), p.assistant(), p.result()],
        (p.RESULT,),
        needs_calls=True,
    ),
    Repair(
        "user messages in a row are joined",
        "user",
        _merge("user", "user"),
        [p.user(), p.user(_SECOND)],
        (p.QUESTION, _SECOND),
    ),
    Repair(
        "an empty assistant turn is shown as a space",
        "assistant",
        _space_for_empty_turn,
        [p.user(), p.assistant(""), p.user(p.FOLLOW_UP)],
        (p.FOLLOW_UP,),
    ),
    Repair(
        "a user message after a tool result is shown inside that result",
        "user",
        _merge("tool", "user"),
        [p.user(), p.calling(), p.result(), p.user(p.FOLLOW_UP)],
        (p.RESULT, p.FOLLOW_UP),
        needs_calls=True,
    ),
    Repair(
        "call IDs are hashed to nine characters",
        "assistant",
        _nine_character_ids,
        [p.user(), p.calling(p.call(id_="call_1")), p.result(id_="call_1")],
        (p.RESULT,),
        needs_calls=True,
    ),
    Repair(
        "a call's ID is functions.NAME:INDEX, since nothing else names its tool",
        "assistant",
        _names_in_ids,
        [p.user(), p.calling(), p.result() | {"name": "other"}],
        (p.QUESTION, p.TOOL_NAME),
        needs_calls=True,
    ),
    Repair(
        'a result with no name and an unknown call ID is named "unknown"',
        "tool",
        _name_stray_results,
        [p.user(), p.calling(), {"role": "tool", "tool_call_id": "probe0002", "content": p.RESULT}],
        (p.RESULT,),
        needs_calls=True,
    ),
    Repair(
        "text beside a call is left out when history is rendered",
        "assistant",
        _no_text_beside_calls,
        [p.user(), p.calling(text=p.ANSWER), p.result()],
        (p.ARGUMENT, p.RESULT),
        needs_calls=True,
    ),
    Repair(
        "text beside both reasoning and a call is left out when history is rendered",
        "assistant",
        _no_text_beside_calls_and_reasoning,
        [p.user(), p.calling(text=p.ANSWER, **_THINKS), p.result()],
        (p.ARGUMENT, p.RESULT),
        needs_calls=True,
    ),
    Repair(
        "parallel calls become one turn each when history is rendered",
        "assistant",
        one_call_a_turn,
        [p.user(), p.calling(p.call(), p.call(_SECOND, "probe0002")), p.result(), p.result(id_="probe0002")],
        (p.ARGUMENT, _SECOND, p.RESULT),
        needs_calls=True,
    ),
)
