"""Splits an episode's messages into parts for a person to read, and says of each who wrote it.

The search, the comparison of behaviour, the viewer and the notebook display all read a record through this file.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from tokengym.environments.core.images import is_image_part
from tokengym.environments.core.messages import Message, as_text
from tokengym.sdk.records.branches import branch_to
from tokengym.sdk.records.trajectory import Trajectory, Turn

Place = Literal["said", "thought", "called", "returned", "prompt"]
"""The model wrote the first three. `returned` is the answers that it got, and `prompt` is all else that it was
shown."""

IMAGE_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,([A-Za-z0-9+/]+=*)")
"""The images that are safe to put in a page."""
_IMAGE_IN_TEXT = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/]+=*|image:[0-9a-f]{64}")
_ARGUMENTS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class TranscriptPart(NamedTuple):
    """One piece of a message: some text, some reasoning, a tool call or an image."""

    kind: Literal["text", "reasoning", "call", "image"]
    place: Place
    text: str
    """For a call, its arguments. For an image, its URL."""
    tool: str = ""

    def arguments(self) -> dict[str, str]:
        """Return the JSON of each of a call's arguments. There are none unless they are a JSON object."""
        try:
            return {name: bytes(value).decode() for name, value in _ARGUMENTS.decode(self.text).items()}
        except (ValueError, RecursionError):
            return {}


class TranscriptEntry(NamedTuple):
    """One message, split into its parts."""

    role: str
    parts: list[TranscriptPart]
    turn: int | None
    """The turn that sampled it, or else the turn that it follows. None in the opening of an episode with no turns."""
    is_reply: bool


def entries(episode: Trajectory, branch: Sequence[int] | None = None) -> Iterator[TranscriptEntry]:
    """Yield the messages of a branch of turns, or by default of all turns. The record must come from `with_tree`."""
    turns = episode.turns
    for number in range(len(turns)) if branch is None else branch:
        turn = turns[number]
        for message in turn.messages[:-1]:
            if turn.parent is not None:
                yield _shown(message, message.get("role") in ("tool", "user"), turn.parent)
            else:  # An agent that trims its history opens a new conversation, with real results among any examples.
                yield _shown(message, message.get("role") == "tool" and message not in turns[0].messages, number)
        for reply in turn.messages[-1:]:
            yield TranscriptEntry("assistant", _reply_parts(reply, turn.prefill or {}), number, True)
    if not branch or branch[-1] == episode.final:  # No turn holds the answer to the final one.
        held = sum(len(turns[number].messages) for number in branch_to(episode, episode.final))
        for message in episode.messages[held:]:
            yield _shown(message, episode.final is not None, episode.final)


def faults_of(turn: Turn) -> list[str]:
    """Say what went wrong in a turn, in a few words each."""
    malformed = "malformed call" if turn.malformed_calls == 1 else f"{turn.malformed_calls} malformed calls"
    faults = {
        malformed: turn.malformed_calls,
        "cut off": turn.finish_reason == "length",
        "no stop token": turn.missing_stop_token,
        f"history changed at message {turn.prefix_lost_at}": turn.prefix_lost_at is not None,
    }
    return [fault for fault, happened in faults.items() if happened]


def readable(value: object) -> str:
    """Return a value as text, with the word [image] in place of each image's base64."""
    text = as_text(value)
    return _IMAGE_IN_TEXT.sub("[image]", text) if "image" in text else text


def parts_of(message: Message, place: Place) -> Iterator[TranscriptPart]:
    """Yield a message's reasoning, content and calls, whatever types a file gave them."""
    if reasoning := message.get("reasoning_content"):
        yield TranscriptPart("reasoning", place, readable(reasoning))
    content = message.get("content") or []
    for item in content if isinstance(content, list) else [content]:
        if is_image_part(item):
            source = item.get("image_url")
            yield TranscriptPart("image", place, as_text(source.get("url") if isinstance(source, dict) else source))
        else:
            yield TranscriptPart("text", place, readable(item.get("text", item) if isinstance(item, dict) else item))
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = _as_dict(_as_dict(call).get("function", call))
        yield TranscriptPart("call", place, readable(function.get("arguments", "")), as_text(function.get("name", "")))


def _shown(message: Message, is_answer: bool, turn: int | None) -> TranscriptEntry:
    parts = list(parts_of(message, "returned" if is_answer else "prompt"))
    return TranscriptEntry(as_text(message.get("role", "")), parts, turn, False)


def _reply_parts(reply: Message, prefill: Message) -> list[TranscriptPart]:
    """Split a reply into parts. Its prefill counts as `prompt`, since the model did not write that."""
    begun = {part.kind: part.text.strip() for part in parts_of(prefill, "prompt")} if prefill else {}
    parts = []
    for part in parts_of(reply, "said"):
        text = part.text
        if (start := begun.pop(part.kind, "")) and text.lstrip().startswith(start):
            parts.append(TranscriptPart(part.kind, "prompt", start))
            text = text.lstrip().removeprefix(start)
        if part.kind == "call":
            parts.append(TranscriptPart("call", "called", text, part.tool))
        elif text:
            parts.append(TranscriptPart(part.kind, "thought" if part.kind == "reasoning" else "said", text))
    return parts


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
