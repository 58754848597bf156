"""Reads values that are nearly JSON: Python's literals, and Gemma's with bare keys and its own quote token."""

import re
from collections.abc import Iterator
from typing import Any

from tokengym.sdk.parsers.cursor import MAX_DEPTH, TOO_DEEP, Cursor, Malformed, decode_json

GEMMA_QUOTE = '<|"|>'

_CONSTANTS = {"True": True, "False": False, "None": None}
_SCALAR = re.compile(r"[\w.+-]++")
_BARE_KEY = re.compile(r"[^:,{}\[\]<]++")
_STRING_BODIES = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "'\""}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = dict(zip("ntrbf'\"\\/", "\n\t\r\b\f'\"\\/", strict=True))


def read_literal(cursor: Cursor, depth: int = 1, *, bare_keys: bool = False) -> Any:
    first = cursor.peek()
    if first in ("[", "(", "{"):
        if depth > MAX_DEPTH:
            raise Malformed(TOO_DEEP)
        cursor.position += 1
        if first != "{":
            closer = "]" if first == "[" else ")"
            return [read_literal(cursor, depth + 1, bare_keys=bare_keys) for _ in items(cursor, closer)]
        return {
            _key(cursor, bare_keys): read_literal(cursor, depth + 1, bare_keys=bare_keys) for _ in items(cursor, "}")
        }
    if (string := _string(cursor)) is not None:
        return string
    if scalar := cursor.match(_SCALAR):
        try:
            return _CONSTANTS[scalar[0]] if scalar[0] in _CONSTANTS else decode_json(scalar[0])
        except Malformed:
            pass
    raise Malformed("Each value must be a quoted string, a number, a boolean, null, a list or an object.")


def items(cursor: Cursor, closer: str) -> Iterator[None]:
    """Stops before each item of a comma-separated list, and ends after its `closer`."""
    while not cursor.take(closer):
        yield
        if not cursor.take(","):
            cursor.expect(closer)
            return


def _key(cursor: Cursor, bare: bool) -> str:
    cursor.peek()
    key = _string(cursor)
    if key is None and bare and (found := cursor.match(_BARE_KEY)):
        key = found[0].strip()
    if key is None:
        raise Malformed("Each key of an object must be a string.")
    cursor.expect(":")
    return key


def _string(cursor: Cursor) -> str | None:
    text, quote = cursor.text, cursor.peek()
    if cursor.take(GEMMA_QUOTE):
        start, end = cursor.position, text.find(GEMMA_QUOTE, cursor.position)
        cursor.position = len(text) if end < 0 else end
        cursor.expect(GEMMA_QUOTE)
        return text[start:end]
    if quote not in _STRING_BODIES:
        return None
    start = cursor.position = cursor.position + 1
    cursor.match(_STRING_BODIES[quote])
    body = text[start : cursor.position]
    cursor.expect(quote)
    try:
        # The round trip joins the halves of an escaped surrogate pair, and refuses a lone one.
        return _ESCAPE.sub(_unescape, body).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise Malformed("A string holds half of a surrogate pair.") from None


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])
