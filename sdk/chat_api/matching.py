"""Finds the turn that a request continues. An agent in another process sends only its history, so that must tell."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tokengym.environments.core.messages import Message
from tokengym.sdk.chat_api.history import ChatHistory, MessageHash, call_ids
from tokengym.sdk.episodes.tree import Node


@dataclass(eq=False, slots=True)
class ChatTurn:
    """A turn of the tree, as the agent knows it: by its messages and by the ID of its reply."""

    node: Node
    id: str
    parent: "ChatTurn | None"
    start: int
    """The position of its first message in the conversation."""
    messages: list[Message]
    """The messages that the agent sent since the parent turn, and last the reply."""
    hashes: list[MessageHash]
    tools_hash: int = 0
    shown_ids: Sequence[str] = ()
    """The IDs of its calls as a template may show them to the model. The agent gets other, unique ones."""
    schema: object = None
    """The JSON Schema that its prompt has asked for."""
    has_instructions: bool = False
    history_tools: Sequence[object] = ()
    """The tools that items of its history added, which a request with `previous_response_id` inherits."""
    delivered: int = 0
    """When this reply last reached the agent, as a count of the session's deliveries. It is 0 if it never has."""
    continued: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.hashes)

    @property
    def message(self) -> Message:
        """A copy of the reply, without the prefill that the agent wrote."""
        message = dict(self.messages[-1])
        for name, begun in (self.node.query.prefill or {}).items():
            if name in ("content", "reasoning_content") and name in message:
                text = message[name].lstrip()
                message[name] = text.removeprefix(begun.lstrip() if text.startswith(begun.lstrip()) else begun.strip())
        return message

    def path(self) -> list["ChatTurn"]:
        """Return the turns from the conversation's first to this one."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


def find(turns: list[ChatTurn], history: ChatHistory) -> list[ChatTurn]:
    """Return the last turn of the longest conversation that the history repeats, or several that read alike."""
    kept: dict[ChatTurn | None, None] = {None: None}
    for turn in turns:
        if turn.parent in kept and turn.tools_hash == history.tools_hash and history.keeps(turn.hashes, turn.start):
            kept[turn] = None
    end = max([turn.end for turn in kept if turn], default=0)
    return [turn for turn in reversed(kept) if turn and turn.end == end]


def likeness(turn: ChatTurn, history: ChatHistory, generated: list[int]) -> tuple[int, ...]:
    """Rank a turn among those that read alike. `generated` are the token IDs that the agent sent back, if any."""
    tokens, index = turn.node.completion.tokens, turn.end - 1
    return (
        bool(generated and tokens and tokens.ids(max(tokens.length - len(generated), 0)) == generated),
        call_ids(history.messages[index]) == call_ids(turn.messages[-1]),
        history.hashes[index] == turn.hashes[-1],
        turn.delivered,
    )


def edited_at(turns: list[ChatTurn], history: ChatHistory, parent: ChatTurn | None) -> int | None:
    """Return the position of the first edited message, or None if there is no edit.

    A history counts as edited if the agent has continued from `parent` before, and now sends something different.
    """
    others = [turn for turn in turns if turn.parent is parent]
    if not any(turn.continued or (turn.delivered and not _asks_again(turn, history)) for turn in others):
        return None
    same_tools = [turn for turn in others if turn.tools_hash == history.tools_hash]
    return max([turn.start + history.count_kept(turn.hashes, turn.start) for turn in same_tools], default=0)


def _asks_again(turn: ChatTurn, history: ChatHistory) -> bool:
    same_length = len(history.hashes) == turn.end - 1
    return same_length and turn.tools_hash == history.tools_hash and history.keeps(turn.hashes[:-1], turn.start)


def renamed(messages: list[Message], old: Sequence[str], new: Sequence[str]) -> list[Message]:
    """Return the messages with each result's call ID changed from one of `old` to its counterpart in `new`."""
    ids = dict(zip(old, new, strict=True))
    return [m | {"tool_call_id": ids[m["tool_call_id"]]} if m.get("tool_call_id") in ids else m for m in messages]


def main_turn(turns: list[ChatTurn]) -> ChatTurn | None:
    """Return the last turn of the main conversation, as opposed to a sub-agent's or a request for a title.

    A conversation that began and ended during another is never the main one. Of the rest, the main one has the most
    turns. In a tie, it is the first that has tools.
    """
    conversations = _conversations(turns)
    times = [[turn.node.call for turn in conversation] for conversation in conversations]
    spans = [(min(calls), max(calls)) for calls in times]
    outermost = [
        conversation
        for conversation, (first, last) in zip(conversations, spans, strict=True)
        if not any(start < first and last < end for start, end in spans)
    ]
    main = max(outermost, key=lambda turns: (len(turns), bool(turns[0].node.query.tools)), default=[])
    return max(main, key=lambda turn: turn.delivered, default=None)


def _conversations(turns: list[ChatTurn]) -> list[list[ChatTurn]]:
    """Group turns into conversations.

    A new root joins an earlier conversation if it answers that one's tool call, repeats its opening, or offers the same
    tools. With no tools, the same first message is enough.
    """
    of_turn: dict[ChatTurn, list[ChatTurn]] = {}
    known: dict[object, list[ChatTurn]] = {}
    for turn in turns:
        signs: list[object] = []
        if turn.parent is None:
            asked, start = turn.messages[:-1], ("start", turn.hashes[0])
            signs = [turn.tools_hash if turn.node.query.tools else turn.hashes[0]]
            sought = [asked[-1].get("tool_call_id"), any(m["role"] == "assistant" for m in asked) and start, *signs]
            of_turn[turn] = next((known[sign] for sign in sought if sign in known), [])
            signs.append(start)
        else:
            of_turn[turn] = of_turn[turn.parent]
        of_turn[turn].append(turn)
        for sign in *signs, *call_ids(turn.messages[-1]):
            known.setdefault(sign, of_turn[turn])
    return list({id(conversation): conversation for conversation in of_turn.values()}.values())


def call_id(session: str, *unique: object) -> str:
    """Make a call ID of nine letters and digits, as Mistral demands. The last three show which session made it."""
    start = _letters(repr(unique), 6)
    return start + _letters(session + start, 3)


def is_call_of(session: str, id_: str) -> bool:
    return len(id_) == 9 and id_[6:] == _letters(session + id_[:6], 3)


def _letters(text: str, count: int) -> str:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=5).digest()
    return base64.b32encode(digest).decode().lower()[:count]
