"""Reads a model's reply: `read_reply` splits it into reasoning, content and calls, by the same rules for all formats.

It finds the tags, and has the `ToolFormat` read each block of calls with a `Cursor`. The rules are:

- A tag inside a well-formed call is text.
- A closing reasoning tag is text, unless the reply or the prompt opened the reasoning.
- A call inside closed reasoning is a draft: it is neither run nor reported.
- If reasoning is never closed, the calls that end the reply are run. If there are only earlier ones, that is an error.
- A block that cannot be read is an error, and its text stays in the content.
- Every value that is accepted can be encoded as JSON again.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from tokengym.environments.core.messages import Reply, Tool, ToolCall, as_text
from tokengym.errors import UsageError

MAX_DEPTH = 64
TOO_DEEP = f"Values may be nested at most {MAX_DEPTH} deep."
NAME = re.compile(r"\s*+([\w.:/-]++)")

_SPACE = re.compile(r"\s*+")
# Stops at markup outside strings, so that an unfinished value never swallows the next block.
_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}<\\]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}]?)', re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_decode = msgspec.json.Decoder().decode

MAX_ERRORS = 16
_REREADS = 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_PROSE = re.compile(r"[`'\".,;)]|[ \t]++[^\W\d_]++[ ,.:;]")


class Malformed(Exception):
    """Raise this if a block of tool calls cannot be read. The model sees the message, so do not quote its text."""


class Cursor:
    """Reads one block of tool calls for a `ToolFormat`, and collects the calls and errors in it.

    It holds a position in the reply's text. Every method that reads, except `match`, first skips whitespace.
    """

    __slots__ = ("calls", "errors", "position", "read_until", "start", "text", "tools")

    def __init__(self, text: str, tools: Sequence[Tool] = (), start: int = 0, position: int = 0) -> None:
        self.text = text
        self.tools = tools
        self.start = start
        """Where the block begins: at its opener, unless the format moves this back."""
        self.position = position
        self.read_until = position
        """The end of the last whole value. If the block fails later, tags before here are still only text."""
        self.calls: list[ToolCall] = []
        self.errors: list[str] = []

    def peek(self) -> str:
        """Return the next character, or an empty string at the end."""
        character = self.text[self.position : self.position + 1]
        if character.isspace():
            self.match(_SPACE)
            return self.text[self.position : self.position + 1]
        return character

    def take(self, literal: str) -> bool:
        """Step over `literal` if it comes next, and tell whether it did."""
        text, position, literal = self.text, self.position, literal.lstrip()
        while text[position : position + 1].isspace():
            position += 1
        found = text.startswith(literal, position)
        self.position = position + len(literal) if found else position
        return found

    def expect(self, literal: str) -> None:
        """Step over `literal`, or raise Malformed if it does not come next."""
        if not self.take(literal):
            raise Malformed(f"Expected {literal} in the call.")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Step over `pattern` and return the match, or return None if it does not match right here."""
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def name(self) -> str:
        """Read a tool's name, or raise Malformed if none comes next."""
        if found := self.match(NAME):
            return found[1]
        raise Malformed("The call has no tool name.")

    def json(self) -> Any:
        """Read the JSON object or array that comes next. Tags inside its strings are text."""
        if self.peek() not in ("{", "["):
            raise Malformed("Expected a JSON object.")
        text, start, depth = self.text, self.position, 0
        while found := _NEXT_BRACKET.match(text, self.position):
            self.position = found.end()
            if not (bracket := found[1]):
                break
            depth += 1 if bracket in "[{" else -1
            if depth > MAX_DEPTH:
                raise Malformed(TOO_DEEP)
            if depth == 0:
                self.read_until = self.position
                try:
                    return _decode(text[start : self.position])
                except ValueError as error:
                    raise Malformed(f"{error}.") from None
        raise Malformed("The JSON is incomplete: close every string and bracket.")

    def short_json(self, closer: str) -> Any:
        """Quickly read a small JSON value and the `closer` after it.

        For any other text, return None and do not move.
        """
        end = self.text.find(closer, self.position, self.position + 1024)
        body = self.text[self.position : max(end, 0)]
        if not body or (len(body) > 2 * MAX_DEPTH and body.count("[") + body.count("{") > MAX_DEPTH):
            return None
        try:
            value = _decode(body)
        except ValueError:
            return None
        if value is not None:
            self.position = end + len(closer)
        return value

    def add_call(self, name: object, arguments: object = None, call_id: str = "") -> None:
        """Record a call, or an error if it is invalid.

        `arguments` is a dict, a JSON string of one, or None for `{}`.
        """
        if isinstance(arguments, str):
            try:
                arguments = decode_json(arguments) if arguments.strip() else None
            except Malformed as error:
                self.errors.append(f"The arguments must be a JSON object. {error}")
                return
        if not isinstance(name, str) or not name:
            self.errors.append('Each call needs a "name" that is a string.')
        elif arguments is not None and not isinstance(arguments, dict):
            self.errors.append("The arguments must be a JSON object.")
        else:
            self.calls.append(ToolCall(name, arguments or {}, call_id))

    def add_json_calls(self, value: object) -> None:
        """Record the calls in a `{"name": ..., "arguments": ...}` object, or in a list of such objects."""
        for entry in value if isinstance(value, list) and value else (value,):
            if not isinstance(entry, dict):
                self.errors.append('Each call must be a JSON object with "name" and "arguments".')
                continue
            call_id = entry.get("id")
            call_id = call_id if isinstance(call_id, str) else ""
            for key in _ARGUMENT_KEYS:
                if key in entry:
                    self.add_call(entry.get("name"), entry[key], call_id)
                    break
            else:
                if "name" in entry and entry.keys() - {"name", "id", "type"}:
                    self.errors.append('A call\'s arguments belong in an object under "arguments".')
                else:
                    self.add_call(entry.get("name"), None, call_id)


def decode_json(text: str) -> Any:
    """Decode a text as one JSON value, within the same limits as `Cursor.json`."""
    if text.count("[") + text.count("{") > MAX_DEPTH and (cursor := Cursor(text)).peek() in ("{", "["):
        value = cursor.json()
        if cursor.peek():
            raise Malformed("Text follows the JSON value.")
        return value
    try:
        return _decode(text)
    except ValueError as error:
        raise Malformed(f"{error}.") from None


@dataclass(frozen=True)
class ToolFormat:
    """Describes how a model writes tool calls. By default, they are JSON between two tags.

    For another syntax, override `read_block` and `render_calls`.

    Reasoning, text around the blocks, several blocks and error reports are handled for every format alike.
    A format that reads `<run>look {"at": "door"}</run>` has this `read_block`:

        cursor.add_call(cursor.name(), cursor.json())
        cursor.expect(self.closer)
    """

    name: str
    """The name that selects it, as in `tool_format="hermes"`."""
    opener: str
    """The text that begins a block of calls, such as `<tool_call>`."""
    closer: str = ""
    """The text that ends a block, such as `</tool_call>`. It is empty if the format has none."""

    reasoning_tags: ClassVar[tuple[tuple[str, str], ...]] = (("<think>", "</think>"),)
    """The pairs of tags that enclose reasoning, with the usual pair first."""
    opener_pattern: ClassVar[str] = ""
    """A regular expression to search for instead of `opener`, where a block has no fixed beginning."""
    framing: ClassVar[str] = ""
    """A regular expression for the headers of a turn that is made of several messages. They are left out of the
    content. In such a turn, the tag that closes reasoning also closes other messages."""

    def __post_init__(self) -> None:
        if not self.name or not self.opener.strip():
            raise UsageError("A tool format needs a name, and an opener that is more than whitespace.")

    def read_block(self, cursor: Cursor) -> None:
        """Read from just after the opener through the closer, and add the calls to `cursor`.

        Raise Malformed if the block cannot be read. Add nothing if it turns out to be ordinary text.
        """
        if (value := cursor.short_json(self.closer)) is not None:
            cursor.add_json_calls(value)
            return
        cursor.add_json_calls(cursor.json())
        while not cursor.take(self.closer):
            if not cursor.take(",") and cursor.peek() != "{":
                cursor.expect(self.closer)
            cursor.add_json_calls(cursor.json())

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        """Return the calls as a model writes them."""
        return "\n".join(f"{self.opener}\n{as_text(call_object(call))}\n{self.closer}" for call in calls)

    def render_results(self, results: Sequence[str]) -> str:
        """Return tool results as the text of a user message, for a template with no tool role."""
        return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)

    def instructions(self, tools: Sequence[Tool]) -> str:
        """Return system text that offers `tools`, for a template that ignores them."""
        listed = "\n".join(as_text(function_of(tool)) for tool in tools)
        example = self.render_calls([ToolCall("tool_name", {"argument_name": "value"})])
        return f"You can call these tools:\n{listed}\n\nWrite a call like this, then wait for its result:\n{example}"

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """A pattern that finds this format's tags in a reply. It is built from the fields above."""
        tags = [re.escape(tag) for pair in self.reasoning_tags for tag in pair]
        opener = self.opener_pattern or re.escape(self.opener)
        # Without groups, `re` skips ahead to a possible first character instead of trying every position.
        return re.compile("|".join(filter(None, [*tags, self.framing, opener, re.escape(self.closer)])))

    @cached_property
    def marker_kinds(self) -> dict[str, str]:
        """What each tag means to the parser: `block`, `closer`, `think` or `end_think`."""
        kinds = {self.closer: "closer", self.opener: "block"}
        for opening, closing in self.reasoning_tags:
            kinds |= {opening: "think", closing: "end_think"}
        return kinds


def adapted(tool_format: ToolFormat, **attributes: Any) -> ToolFormat:
    """Copy a format with other values, also for the attributes that a subclass would set, such as `reasoning_tags`."""
    other = copy.copy(tool_format)
    for cached in ("markers", "marker_kinds"):
        vars(other).pop(cached, None)
    vars(other).update(attributes)
    return other


def call_object(call: ToolCall, arguments_key: str = "arguments") -> dict[str, Any]:
    return {"name": call.name, arguments_key: call.arguments}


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
    """Return the reply that a text says, and the pieces of markup that are not inside its reasoning."""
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
    """Find the reasoning tags and the blocks of calls in a text, in order."""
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
    """Tell whether a closer here ends something like a call, and is not just mentioned."""
    return text[max(0, position - 16) : position].rstrip().endswith(("}", "]", ">", ")"))


def _final_blocks(reply: Reply, text: str, pieces: list[Piece]) -> tuple[int, list[Piece]]:
    """Return where reasoning that was never closed gives way to the blocks that end the reply, and those blocks."""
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
    """Tell whether this is an opener in the middle of a sentence, with no closer."""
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
    """Join the parts of an answer. Each keeps its first line's indent, but one space after a tag is no indent."""
    lines = []
    for part in parts:
        if text := part.strip():
            before = part[: part.index(text[0])]
            lines.append(text if before == " " else before.rpartition("\n")[2] + text)
    return "\n".join(lines)


def function_of(tool: Tool) -> dict[str, Any]:
    """Return the name, description and parameters of a tool in Chat, Responses or bare form."""
    function = tool.get("function")
    return function if isinstance(function, dict) else {key: value for key, value in tool.items() if key != "type"}
