"""The conversation that an agent sends, and whether it still says what was said before.

Not an edit: reformatted arguments, new call IDs, text as parts, white space round a reply, reasoning dropped or moved
into the text, and text dropped from beside a call. With `trusts_ids`, nor is any change to the arguments of a call that
keeps its ID, since harnesses tidy those. Any other change is one.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

import msgspec

from tokengym.environments.core.messages import Message, Tool

Tags = tuple[str, str]
THINK: Tags = ("<think>", "</think>")


class Mark(NamedTuple):
    """What a message says, as hashes. Text that is not there is 0."""

    frame: int
    """Its role, and its calls or the call that it answers."""
    text: int
    reasoning: int = 0
    calls: int = 0
    """The IDs and names of its calls."""


class History:
    def __init__(
        self,
        messages: list[Message],
        tools: list[Tool],
        tags: Tags,
        trusts_ids: bool = False,
        earlier: "History | None" = None,
    ) -> None:
        """What it shares with `earlier`, up to a reply, is not worked out again."""
        self._sent, self.tags, self._trusts_ids = messages, tags, trusts_ids
        self.tools = tools
        self.tools_mark = hash(_canonical([_essentials(tool["function"]) for tool in tools]))
        self.messages: list[Message] = []
        self.marks: list[Mark] = []
        self.replies: list[int] = []
        """Where the assistant's messages are."""
        self.prefill: Message | None = None
        if earlier and (kept := bisect_right(earlier.replies, shared_length(messages, earlier._sent) - 1)):
            start, self.replies = earlier.replies[kept - 1], earlier.replies[: kept - 1]
            self.messages, self.marks = earlier.messages[:start], earlier.marks[:start]
        calls: dict[str, tuple[int, str]] = {}
        for index, message in enumerate(messages[len(self.marks) :], len(self.marks)):
            if (role := message["role"]) == "assistant":
                message = self._with_reasoning_apart(message)
                calls = {c["id"]: (n, c["function"]["name"]) for n, c in enumerate(message.get("tool_calls", ()))}
                self.replies.append(index)
                mark = self.mark(message)
            elif role == "tool":
                position, name = calls.get(message["tool_call_id"], (-1, ""))
                message = message | {"name": name} if name else message
                mark = Mark(hash((role, position)), hash(message["content"]))
            else:
                mark = Mark(hash((role, message.get("name", ""))), hash(message["content"]))
            self.messages.append(message)
            self.marks.append(mark)

    def take_prefill(self) -> None:
        """Set a last assistant message apart, as the beginning of the reply."""
        if self.replies[-1:] == [len(self.messages) - 1]:
            self.prefill = self.messages.pop()
            del self.marks[-1], self.replies[-1]

    def mark(self, reply: Message) -> Mark:
        reply = self._with_reasoning_apart(reply)
        calls = [(call["id"], *call["function"].values()) for call in reply.get("tool_calls", ())]
        frame = hash(("assistant", *[(name, _canonical_text(arguments)) for _, name, arguments in calls]))
        text, reasoning = reply["content"].strip(), reply.get("reasoning_content", "").strip()
        return Mark(frame, hash(text), hash(reasoning), hash(tuple([call[:2] for call in calls])) if calls else 0)

    def keeps(self, marks: list[Mark], start: int = 0) -> bool:
        """Whether the messages from `start` on begin with what these marks stand for."""
        return self.marks[start : start + len(marks)] == marks or self.kept(marks, start) == len(marks)

    def kept(self, marks: list[Mark], start: int = 0) -> int:
        """How many of these marks the messages from `start` on keep, before the first that they do not."""
        sent = self.marks[start : start + len(marks)]
        return next((n for n, mark in enumerate(sent) if not self.is_kept(marks[n], mark)), len(sent))

    def is_kept(self, said: Mark, sent: Mark) -> bool:
        return (
            (sent.frame == said.frame or (self._trusts_ids and sent.calls == said.calls != 0))
            and (sent.text == said.text or bool(said.calls and not sent.text))
            and sent.reasoning in (0, said.reasoning)
        )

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


def _essentials(function: dict[str, Any]) -> list[Any]:
    return [function["name"], function.get("description") or "", function.get("parameters") or {}]


def _number(text: str) -> float:
    """JavaScript writes 2.0 back as 2."""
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
