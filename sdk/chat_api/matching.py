"""Finds a request's place in the tree from its history, since an agent in another process holds no context."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tokengym.environments.core.messages import Message
from tokengym.sdk.chat_api.history import History, Mark, call_ids
from tokengym.sdk.chat_api.request import Ask
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.policies.base import Completer


@dataclass(eq=False, slots=True)
class Said:
    """A turn, as its agent knows it."""

    turn: Node
    id: str
    parent: "Said | None"
    start: int
    """Where its messages start in the conversation."""
    messages: list[Message]
    """Those that the agent sent since the parent, and last the reply."""
    marks: list[Mark]
    tools_mark: int
    ask: Ask
    completer: Completer
    shown_ids: Sequence[str] = ()
    """Its calls' IDs as a template may show them to the model, which are those of any rollout."""
    delivered: int = 0
    """When the reply last went out to an agent that was still waiting for it, counted in deliveries."""
    continued: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.marks)

    @property
    def message(self) -> Message:
        """The reply, less what the agent had written of it."""
        message = dict(self.messages[-1])
        for name, begun in (self.turn.query.prefill or {}).items():
            if name in ("content", "reasoning_content") and name in message:
                text = message[name].lstrip()
                message[name] = text.removeprefix(begun.lstrip() if text.startswith(begun.lstrip()) else begun.strip())
        return message

    def line(self) -> list["Said"]:
        line = [self]
        while parent := line[-1].parent:
            line.append(parent)
        return line[::-1]


def find(turns: list[Said], history: History) -> list[Said]:
    """The latest turns that the history holds unedited, with all that came before. Several may read alike."""
    kept: dict[Said | None, None] = {None: None}
    for said in turns:
        if said.parent in kept and said.tools_mark == history.tools_mark and history.keeps(said.marks, said.start):
            kept[said] = None
    end = max([said.end for said in kept if said], default=0)
    return [said for said in reversed(kept) if said and said.end == end]


def likeness(said: Said, history: History, generated: list[int]) -> tuple[int, ...]:
    """Which of several turns that read alike the agent's message is. `generated` are the IDs that came back with it."""
    tokens, index = said.turn.completion.tokens, said.end - 1
    return (
        bool(generated and tokens and tokens.ids(max(tokens.length - len(generated), 0)) == generated),
        call_ids(history.messages[index]) == call_ids(said.messages[-1]),
        history.marks[index] == said.marks[-1],
        said.delivered,
    )


def edited_at(turns: list[Said], history: History, parent: Said | None) -> int | None:
    """The first message that differs, if the agent had gone on from there in another way than asking again."""
    others = [said for said in turns if said.parent is parent]
    if not any(said.continued or (said.delivered and not _asks_again(said, history)) for said in others):
        return None
    same_tools = [said for said in others if said.tools_mark == history.tools_mark]
    return max([said.start + history.kept(said.marks, said.start) for said in same_tools], default=0)


def _asks_again(said: Said, history: History) -> bool:
    same_length = len(history.marks) == said.end - 1
    return same_length and said.tools_mark == history.tools_mark and history.keeps(said.marks[:-1], said.start)


def renamed(messages: list[Message], old: Sequence[str], new: Sequence[str]) -> list[Message]:
    """With the results of one reply's calls under other IDs."""
    ids = dict(zip(old, new, strict=True))
    return [m | {"tool_call_id": ids[m["tool_call_id"]]} if m.get("tool_call_id") in ids else m for m in messages]


def main_turn(turns: list[Said]) -> Said | None:
    """The last turn of the main conversation, and not of a sub-agent or of a side request, such as one for a title.

    One that began and ended during another is never the main one. Of the rest, it has most turns, then tools.
    """
    conversations = _conversations(turns)
    times = [[said.turn.call for said in conversation] for conversation in conversations]
    spans = [(min(calls), max(calls)) for calls in times]
    outermost = [
        conversation
        for conversation, (first, last) in zip(conversations, spans, strict=True)
        if not any(start < first and last < end for start, end in spans)
    ]
    main = max(outermost, key=lambda turns: (len(turns), bool(turns[0].ask.tools)), default=[])
    return max(main, key=lambda said: said.delivered, default=None)


def _conversations(turns: list[Said]) -> list[list[Said]]:
    """A root joins the one whose call it answers, or that it retells, or with its tools or else its first message."""
    of_turn: dict[Said, list[Said]] = {}
    known: dict[object, list[Said]] = {}
    for said in turns:
        signs: list[object] = []
        if said.parent is None:
            asked, start = said.messages[:-1], ("start", said.marks[0])
            signs = [said.tools_mark if said.ask.tools else said.marks[0]]
            sought = [asked[-1].get("tool_call_id"), any(m["role"] == "assistant" for m in asked) and start, *signs]
            of_turn[said] = next((known[sign] for sign in sought if sign in known), [])
            signs.append(start)
        else:
            of_turn[said] = of_turn[said.parent]
        of_turn[said].append(said)
        for sign in *signs, *call_ids(said.messages[-1]):
            known.setdefault(sign, of_turn[said])
    return list({id(conversation): conversation for conversation in of_turn.values()}.values())


def call_id(session: str, *unique: object) -> str:
    """Nine letters and digits, as Mistral demands. The last three tie it to its session: see `is_call_of`."""
    start = _letters(repr(unique), 6)
    return start + _letters(session + start, 3)


def is_call_of(session: str, id_: str) -> bool:
    return len(id_) == 9 and id_[6:] == _letters(session + id_[:6], 3)


def _letters(text: str, count: int) -> str:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=5).digest()
    return base64.b32encode(digest).decode().lower()[:count]
