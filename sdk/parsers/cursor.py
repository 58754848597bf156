"""What a format reads one block of calls with. Every value that it accepts can be encoded as JSON again."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokengym.environments.core.messages import Tool, ToolCall

MAX_DEPTH = 64
TOO_DEEP = f"Values may be nested at most {MAX_DEPTH} deep."
NAME = re.compile(r"\s*+([\w.:/-]++)")

_SPACE = re.compile(r"\s*+")
# Stops at markup outside strings, so that an unfinished value never swallows the next block.
_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}<\\]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}]?)', re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_decode = msgspec.json.Decoder().decode


class Malformed(Exception):
    """A block cannot be read. The message is for the model, and does not quote it."""


class Cursor:
    """A position in a reply, and the calls and errors found in the current block. Reads skip leading whitespace."""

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
        """The next character, or nothing at the end."""
        character = self.text[self.position : self.position + 1]
        if character.isspace():
            self.match(_SPACE)
            return self.text[self.position : self.position + 1]
        return character

    def take(self, literal: str) -> bool:
        """Step over `literal` if it comes next."""
        text, position, literal = self.text, self.position, literal.lstrip()
        while text[position : position + 1].isspace():
            position += 1
        found = text.startswith(literal, position)
        self.position = position + len(literal) if found else position
        return found

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise Malformed(f"Expected {literal} in the call.")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Step over `pattern` if it matches right here."""
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def name(self) -> str:
        if found := self.match(NAME):
            return found[1]
        raise Malformed("The call has no tool name.")

    def json(self) -> Any:
        """The JSON object or array that comes next. Tags inside its strings are text."""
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
        """The usual block in one step: a small JSON value, then `closer`. None, without moving, for any other."""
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
        """Record a call, or why it is none. Missing arguments are `{}`, and a JSON string of them is decoded."""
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
        """Record `{"name", "arguments"}` objects: a list of them, or a bare one."""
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
    """`text` as one JSON value, within the same limits as `Cursor.json`."""
    if text.count("[") + text.count("{") > MAX_DEPTH and (cursor := Cursor(text)).peek() in ("{", "["):
        value = cursor.json()
        if cursor.peek():
            raise Malformed("Text follows the JSON value.")
        return value
    try:
        return _decode(text)
    except ValueError as error:
        raise Malformed(f"{error}.") from None
