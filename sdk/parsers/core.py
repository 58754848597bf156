"""Splits a reply into reasoning, content and calls, by the same rules for every format.

- A tag inside a well-formed call is text.
- A closing reasoning tag is text, unless the reply or the prompt opened the reasoning.
- A call inside closed reasoning is a draft: it is neither run nor reported.
- If reasoning is never closed, the calls that end the reply are run. If there are only earlier ones, that is an error.
- A block that cannot be read is an error, and its text stays in the content.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from tokengym.environments.core.messages import Reply, Tool, ToolCall
from tokengym.sdk.parsers.cursor import Cursor, Malformed
from tokengym.sdk.parsers.format import ToolFormat

MAX_ERRORS = 16
_REREADS = 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_PROSE = re.compile(r"[`'\".,;)]|[ \t]++[^\W\d_]++[ ,.:;]")


class Piece(Struct, gc=False):
    """A stretch of markup. What lies between pieces is plain text."""

    kind: str
    """think, end_think, framing, block, or for a block that cannot be read: unclosed or broken."""
    start: int
    end: int
    calls: Sequence[ToolCall] = ()
    errors: Sequence[str] = ()


def read_reply(
    text: str, tool_format: ToolFormat, tools: Sequence[Tool], in_reasoning: bool | None
) -> tuple[Reply, list[Piece]]:
    """The reply, and the markup of its answer: that which is not inside reasoning."""
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text)
    pieces = scan(text, tool_format, tools)
    if len(pieces) == 1 and not in_reasoning and (only := pieces[0]).calls and not only.errors:
        return Reply(_join([text[: only.start], text[only.end :]]), list(only.calls)), pieces

    framed = bool(tool_format.framing)
    may_be_prefilled = in_reasoning is None and not framed
    last_closing = -1
    for piece in pieces:
        if piece.kind == "end_think":
            last_closing = piece.start
    thought_start = 0 if in_reasoning else None
    reply = Reply()
    content: list[str] = []
    reasoning: list[str] = []
    answer: list[Piece] = []
    pending: list[Piece] = []  # Drafts, if a closing tag follows.
    position = 0
    for piece in pieces:
        if piece.kind == "think":
            if piece is pieces[0] and not text[: piece.start].strip():
                thought_start = piece.end
            elif thought_start is None and (
                framed or (piece.start < last_closing and (may_be_prefilled or not _PROSE.match(text, piece.end)))
            ):
                content += _add_answer(reply, text, position, piece.start, pending)
                answer += pending
                thought_start, pending = piece.end, []
        elif piece.kind == "end_think" and (thought_start is not None or may_be_prefilled):
            reasoning.append(text[thought_start or 0 : piece.start])
            position, thought_start, pending, may_be_prefilled = piece.end, None, [], False
        elif piece.kind != "end_think" or framed:
            pending.append(piece)
    if thought_start is not None:
        position, pending = _final_blocks(reply, text, pending)
        reasoning.append(text[thought_start:position])
    reply.content = _join(content + _add_answer(reply, text, position, len(text), pending))
    reply.reasoning = "\n".join(filter(None, map(str.strip, reasoning)))
    del reply.errors[MAX_ERRORS:]
    return reply, answer + pending


def scan(text: str, tool_format: ToolFormat, tools: Sequence[Tool]) -> list[Piece]:
    pieces: list[Piece] = []
    search, kinds = tool_format.markers.search, tool_format.marker_kinds
    position = 0
    # The search goes on inside a block that failed, so its text is read again. This bounds how often.
    allowance = after_reasoning = _REREADS * len(text)
    while marker := search(text, position):
        start, position = marker.span()
        kind = kinds.get(marker[0])
        if kind is None:
            kind = "framing" if tool_format.framing and re.fullmatch(tool_format.framing, marker[0]) else "block"
        if kind == "closer":
            if pieces and pieces[-1].kind == "unclosed":
                pieces[-1].kind, pieces[-1].end = "broken", position
            elif _follows_call(text, start):
                pieces.append(
                    Piece("broken", start, position, errors=[f"A call must begin with {tool_format.opener}."])
                )
        elif kind != "block":
            pieces.append(Piece(kind, start, position))
            if kind == "end_think":
                allowance, after_reasoning = allowance + after_reasoning, 0
        else:
            cursor = Cursor(text, tools, start, position)
            try:
                if allowance < 0:
                    raise Malformed("Too many calls before this one were left unfinished.")
                tool_format.read_block(cursor)
            except Malformed as error:
                position = cursor.read_until
                pieces.append(Piece("unclosed", start, position, errors=[str(error)]))
            else:
                if cursor.calls or cursor.errors:
                    position = cursor.position
                    while text[position - 1].isspace():  # A look past the block's end must not take an indent.
                        position -= 1
                    pieces.append(Piece("block", cursor.start, position, cursor.calls, cursor.errors))
            allowance -= max(cursor.position - position, 0)
    return pieces


def _follows_call(text: str, position: int) -> bool:
    """Whether a closer here ends something like a call, and is not just mentioned."""
    return text[max(0, position - 16) : position].rstrip().endswith(("}", "]", ">", ")"))


def _final_blocks(reply: Reply, text: str, pieces: list[Piece]) -> tuple[int, list[Piece]]:
    """Where reasoning that was never closed gives way to the blocks that end the reply, and those blocks."""
    first, end = len(pieces), len(text)
    while first and pieces[first - 1].kind != "unclosed" and not text[pieces[first - 1].end : end].strip():
        first -= 1
        end = pieces[first].start
    if not any(piece.calls or piece.errors for piece in pieces[first:]):
        attempts = [piece for piece in pieces if piece.calls or (piece.errors and not is_mention(text, piece))]
        if attempts:
            reply.errors.append(" ".join(["Finish your reasoning before you call a tool.", *attempts[-1].errors[:1]]))
    return end, pieces[first:]


def is_mention(text: str, piece: Piece) -> bool:
    """Whether this is an opener in the middle of a sentence, with no closer."""
    return piece.kind == "unclosed" and _PROSE.match(text, piece.end) is not None


def _add_answer(reply: Reply, text: str, start: int, end: int, pieces: list[Piece]) -> list[str]:
    """Give `reply` the calls and errors of `text[start:end]`, and return the text that is left."""
    content = []
    last_call = None
    for piece in pieces:
        if piece.errors:
            if last_call is None:
                last_call = max((other.start for other in pieces if other.calls), default=-1)
            if not (piece.start < last_call and is_mention(text, piece)):
                reply.errors += piece.errors
        if piece.calls or not piece.errors:
            reply.calls += piece.calls
            content.append(text[start : piece.start])
            start = piece.end
    content.append(text[start:end])
    return content


def _join(parts: list[str]) -> str:
    """Each part keeps its first line's indent. One space after a tag is none: it only parts the tag from a word."""
    lines = []
    for part in parts:
        if text := part.strip():
            before = part[: part.index(text[0])]
            lines.append(text if before == " " else before.rpartition("\n")[2] + text)
    return "\n".join(lines)
