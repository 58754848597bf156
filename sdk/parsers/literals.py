"""Values that are nearly JSON: Python's literals, and those with bare keys and a token of their own for a quote."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokengym.environments.core.messages import as_text
from tokengym.sdk.parsers.core import MAX_DEPTH, TOO_DEEP, Cursor, Malformed, decode_json

_CONSTANTS = {"True": True, "False": False, "None": None}
_SCALAR = re.compile(r"[\w.+-]++")
_BARE_KEY = re.compile(r"[^:,{}\[\]<]++")
_STRING_BODIES = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "'\""}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = dict(zip("ntrbf'\"\\/", "\n\t\r\b\f'\"\\/", strict=True))


def read_literal(cursor: Cursor, depth: int = 1, quote: str = "'") -> Any:
    first = cursor.peek()
    if first in ("[", "(", "{"):
        if depth > MAX_DEPTH:
            raise Malformed(TOO_DEEP)
        cursor.position += 1
        if first != "{":
            closer = "]" if first == "[" else ")"
            return [read_literal(cursor, depth + 1, quote) for _ in _items(cursor, closer)]
        return {_key(cursor, quote): read_literal(cursor, depth + 1, quote) for _ in _items(cursor, "}")}
    if (string := _string(cursor, first, quote)) is not None:
        return string
    if scalar := cursor.match(_SCALAR):
        try:
            return _CONSTANTS[scalar[0]] if scalar[0] in _CONSTANTS else decode_json(scalar[0])
        except Malformed:
            pass
    raise Malformed("Each value must be a quoted string, a number, a boolean, null, a list or an object.")


def write_literal(value: object, quote: str) -> str:
    if quote in _STRING_BODIES:
        return repr(value) if quote == "'" else json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_literal(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_literal(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else as_text(value)


def _items(cursor: Cursor, closer: str) -> Iterator[None]:
    """Stops before each item of a comma-separated list, and ends after its `closer`."""
    while not cursor.take(closer):
        yield
        if not cursor.take(","):
            cursor.expect(closer)
            return


def _key(cursor: Cursor, quote: str) -> str:
    key = _string(cursor, cursor.peek(), quote)
    if key is None and quote not in _STRING_BODIES and (found := cursor.match(_BARE_KEY)):
        key = found[0].strip()
    if key is None:
        raise Malformed("Each key of an object must be a string.")
    cursor.expect(":")
    return key


def _string(cursor: Cursor, quote: str, token: str) -> str | None:
    """The string that comes next, if one does. `quote` is the next character, and `token` the format's own quote."""
    text = cursor.text
    if token not in _STRING_BODIES and cursor.take(token):
        start, end = cursor.position, text.find(token, cursor.position)
        cursor.position = len(text) if end < 0 else end
        cursor.expect(token)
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
