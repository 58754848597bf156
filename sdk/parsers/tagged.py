"""Reads arguments that are written between tags with no quoting, as the XML-like formats do.

Nothing escapes a tag inside such a value. So a value ends at the first closing tag that is followed by another
argument or by the end of the call, and a whole call quoted inside a value is stepped over.
"""

import re
from typing import Any

from tokengym.sdk.parsers.cursor import Cursor, Malformed
from tokengym.sdk.parsers.schemas import parameters_of, properties_of, typed_value


class TaggedArguments:
    def __init__(self, *, call_start: str, key: str, value_end: str, call_end: str, padded: bool = False) -> None:
        """`value_end` is a literal; the others are regular expressions.

        `key` runs up to the value, with the argument's name as group 1. A group 2 of "true" marks a string, and of
        "false" anything else. `padded` values stand on lines of their own.
        """
        self._key = re.compile(rf"\s*+{key}")
        self._key_on_new_line = re.compile(rf"\n{key}")
        self._value_end = value_end
        self._padded = padded
        self._boundary = re.compile(
            rf"{re.escape(value_end)}(?=\s*+(?:{key}|(?P<last>{call_end})))|{call_start}\s*+(?P<nested>{key})"
        )

    def read(self, cursor: Cursor, tool_name: str) -> dict[str, Any]:
        parameters = parameters_of(cursor.tools, tool_name)
        arguments: dict[str, Any] = {}
        swallowed: set[str] = set()
        while found := cursor.match(self._key):
            key, raw = found[1].strip(), self._value(cursor)
            if key in arguments:
                raise Malformed("An argument is given twice.")
            if "\n<" in raw and self._value_end not in raw:
                swallowed.update(inner[1] for inner in self._key_on_new_line.finditer(raw))
            is_string = found[2] if found.re.groups > 1 else None
            arguments[key] = raw if is_string == "true" else typed_value(raw, key, {} if is_string else parameters)
        if swallowed and (swallowed - arguments.keys()) & properties_of(parameters).keys():
            raise Malformed(f"End each value with {self._value_end}.")
        return arguments

    def _value(self, cursor: Cursor) -> str:
        start, quoted_calls = cursor.position, 0
        for boundary in self._boundary.finditer(cursor.text, start):
            if boundary["nested"]:
                quoted_calls += 1
            elif quoted_calls:
                quoted_calls -= boundary["last"] is not None
            else:
                cursor.position = cursor.read_until = boundary.end()
                raw = cursor.text[start : boundary.start()]
                return raw.removeprefix("\n").removesuffix("\n") if self._padded else raw
        cursor.position = len(cursor.text)
        raise Malformed(f"End each value with {self._value_end}, and then close the call.")
