"""Compares the conversation that an agent sends with what was said before.

Harnesses tidy a history before they send it back, so these changes are not edits: reformatted arguments, any arguments
of a call that keeps its ID, new call IDs, text as parts, white space round a reply, reasoning that is dropped or moved
into the text, and text that is dropped from beside a call. Any other change is an edit.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

import msgspec

from tokengym.environments.core.messages import Content, Message, Tool

Tags = tuple[str, str]
THINK: Tags = ("<think>", "</think>")


class MessageHash(NamedTuple):
    """The hashes of a message's parts. A part that is missing or empty has the hash 0."""

    frame: int
    """The hash of its role, together with its tool calls or with the call that it answers."""
    text: int
    reasoning: int = 0
    calls: int = 0
    """The hash of the IDs and names of its calls."""

    def is_kept_by(self, sent: "MessageHash", trusts_ids: bool = True) -> bool:
        """Tell whether `sent` is this message, unedited. Without `trusts_ids`, a call's arguments must be equal."""
        return (
            (sent.frame == self.frame or (trusts_ids and sent.calls == self.calls != 0))
            and (sent.text == self.text or bool(self.calls and not sent.text))
            and sent.reasoning in (0, self.reasoning)
        )


class ChatHistory:
    """The messages and tools of one request, with their hashes.

    Args:
        tags: What opens and closes reasoning in the model's text.
        earlier: The session's previous history. The messages that the two share are not hashed again.
    """

    def __init__(
        self, messages: list[Message], tools: list[Tool], tags: Tags, earlier: "ChatHistory | None" = None
    ) -> None:
        self.as_sent, self.tools, self.tags = messages, tools, tags
        self.tools_hash = hash(_canonical([_essentials(tool["function"]) for tool in tools]))
        self.messages: list[Message] = []
        self.hashes: list[MessageHash] = []
        self.replies: list[int] = []
        """The positions of the assistant's messages."""
        self.prefill: Message | None = None
        if earlier and (kept := bisect_right(earlier.replies, shared_length(messages, earlier.as_sent) - 1)):
            start, self.replies = earlier.replies[kept - 1], earlier.replies[: kept - 1]
            self.messages, self.hashes = earlier.messages[:start], earlier.hashes[:start]
        calls: dict[str, tuple[int, str]] = {}
        for index, message in enumerate(messages[len(self.hashes) :], len(self.hashes)):
            if (role := message["role"]) == "assistant":
                message = self._with_reasoning_apart(message)
                calls = {c["id"]: (n, c["function"]["name"]) for n, c in enumerate(message.get("tool_calls", ()))}
                self.replies.append(index)
                hashed = self.hash_reply(message)
            elif role == "tool":
                position, name = calls.get(message["tool_call_id"], (-1, ""))
                message = message | {"name": name} if name else message
                hashed = MessageHash(hash((role, position)), _hash_of(message["content"]))
            else:
                hashed = MessageHash(hash((role, message.get("name", ""))), _hash_of(message["content"]))
            self.messages.append(message)
            self.hashes.append(hashed)

    def take_prefill(self) -> None:
        """Set a last assistant message apart, as the beginning of the reply."""
        if self.replies[-1:] == [len(self.messages) - 1]:
            self.prefill = self.messages.pop()
            del self.hashes[-1], self.replies[-1]

    def hash_reply(self, reply: Message) -> MessageHash:
        reply = self._with_reasoning_apart(reply)
        calls = [(call["id"], *call["function"].values()) for call in reply.get("tool_calls", ())]
        frame = hash(("assistant", *[(name, _canonical_text(arguments)) for _, name, arguments in calls]))
        text, reasoning = reply["content"].strip(), reply.get("reasoning_content", "").strip()
        return MessageHash(
            frame, hash(text), hash(reasoning), hash(tuple([call[:2] for call in calls])) if calls else 0
        )

    def keeps(self, hashes: list[MessageHash], start: int = 0, trusts_ids: bool = True) -> bool:
        """Tell whether the messages from `start` on begin with the ones that have these hashes, unedited."""
        is_equal = self.hashes[start : start + len(hashes)] == hashes
        return is_equal or self.count_kept(hashes, start, trusts_ids) == len(hashes)

    def count_kept(self, hashes: list[MessageHash], start: int = 0, trusts_ids: bool = True) -> int:
        """Count the messages from `start` on that match these hashes, up to the first edit."""
        sent = self.hashes[start : start + len(hashes)]
        return next((n for n, each in enumerate(sent) if not hashes[n].is_kept_by(each, trusts_ids)), len(sent))

    def _with_reasoning_apart(self, reply: Message) -> Message:
        for opening, closing in self.tags, THINK:
            if closing in reply["content"] and (text := reply["content"].lstrip()).startswith(opening):
                reasoning, _, text = text.removeprefix(opening).partition(closing)
                moved = {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
                return reply | {"content": text.lstrip()} | moved
        return reply


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def call_ids(reply: Message) -> list[str]:
    return [call["id"] for call in reply.get("tool_calls", ())]


def _hash_of(content: Content) -> int:
    if isinstance(content, str):
        return hash(content)
    return hash(tuple([part.get("text") or (part["image_url"]["url"],) for part in content]))


def _essentials(function: dict[str, Any]) -> list[Any]:
    is_strict = function.get("strict") is True
    return [function["name"], function.get("description") or "", function.get("parameters") or {}, is_strict]


def _number(text: str) -> float:
    """Read a whole number as an int, since JavaScript writes 2.0 back as 2."""
    number = float(text)
    return int(number) if number.is_integer() else number


_read_json = msgspec.json.Decoder(float_hook=_number).decode


def _canonical_text(arguments: str) -> str | bytes:
    try:
        return _canonical(_read_json(arguments))
    except (msgspec.MsgspecError, RecursionError, ValueError):
        return arguments


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
