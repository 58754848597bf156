"""The ways in which a call's arguments are written, other than as one JSON object: an entry for each."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokengym.environments.core.messages import as_text
from tokengym.sdk.parsers.core import MAX_DEPTH, TOO_DEEP, Cursor, Malformed
from tokengym.sdk.parsers.literals import read_literal, write_literal
from tokengym.sdk.parsers.schemas import parameters_of, properties_of, schema_at, typed_value, types_of
from tokengym.sdk.parsers.shapes import fill, pattern_of, sought, space_before

_TWICE = "An argument is given twice."


class Surroundings(NamedTuple):
    """Patterns for what stands around a call's arguments."""

    block_start: str
    """From the opener up to the first argument."""
    next_call: str
    """The same for a later call of the block."""
    call_end: str
    gap: str
    """The white space that the template writes before `call_end`. It is text, and no pattern."""


@dataclass(frozen=True)
class Entries:
    key: str
    """The shape of an entry up to its value."""
    end: str = ""
    """What follows each value."""
    between: str = ""

    def read(self, cursor: Cursor, tool_name: str, boundary: re.Pattern[str]) -> dict[str, Any]:
        raise NotImplementedError

    def write(self, arguments: dict[str, Any]) -> str:
        return self.between.join(self._entry(key, value) for key, value in arguments.items())

    def boundary(self, around: Surroundings) -> str:
        """A pattern for where a value may end."""
        return f"{pattern_of(self.end)}(?P<more>{pattern_of(self.between)})?"

    def _entry(self, key: str, value: Any) -> str:
        return fill(self.key, key=key) + self._value(value) + fill(self.end, key=key)

    def _value(self, value: Any) -> str:
        return as_text(value)


@dataclass(frozen=True)
class Quoted(Entries):
    """Values are literals: Python's, JSON's, or with a token of the model's own around each string."""

    quote: str = "'"

    @cached_property
    def _key(self) -> re.Pattern[str]:
        before, _, after = self.key.partition("$key")
        quote = f"(?:['\"]|{re.escape(self.quote)})?+"
        key = pattern_of("$key", capture=True, not_in_key=f"'\"(){{}}[],{self.quote[0]}{after.strip()[:1]}")
        return re.compile(rf"{pattern_of(before)}\s*+{quote}{key}{quote}{pattern_of(after)}")

    def read(self, cursor: Cursor, tool_name: str, boundary: re.Pattern[str]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        while found := cursor.match(self._key):
            if (key := found["key"].strip()) in arguments:
                raise Malformed(_TWICE)
            arguments[key] = read_literal(cursor, 2, self.quote)
            if not (ending := cursor.match(boundary)):
                raise Malformed(f"End each value with {self.end.strip()}.")
            if ending["more"] is None:
                break
        return arguments

    def _value(self, value: Any) -> str:
        return write_literal(value, self.quote)


@dataclass(frozen=True)
class Tagged(Entries):
    """Values stand bare between tags, and the tool's schema gives their type.

    Nothing escapes a tag inside such a value. So a value ends at the first closing tag that is followed by another
    argument or by the end of the call, and a whole call quoted inside a value is stepped over. Where that tag plainly
    closes a later value, some tag before it is missing or broken, which is an error.
    """

    types: tuple[str, str] | None = None
    """The `$type` of a string, and of another value."""
    wrapper: tuple[str, str] | None = None
    """What encloses a string that holds markup, as XML's CDATA does."""

    def _key_pattern(self, capture: bool) -> str:
        before, *typed = re.split(r"""(\s\w+=["']\$type["'])""", self.key)
        parts = [pattern_of(part, capture=capture) for part in (before, *typed)]
        return f"{parts[0]}(?:{parts[1]})?{parts[2]}" if typed else parts[0]

    @cached_property
    def _key(self) -> re.Pattern[str]:
        return re.compile(f"(?:{pattern_of(self.between)})?{self._key_pattern(capture=True)}")

    @cached_property
    def _tags(self) -> tuple[str, str, str]:
        """The white space before a value, that after it, and the tag that ends it."""
        tag = self.end.strip()
        return self.key[len(self.key.rstrip()) :], space_before(self.end) if tag else "", tag

    @cached_property
    def _key_start(self) -> str:
        """The first word of a key's markup, where values have a closing tag."""
        found = re.match(r"[^\w$]*\w*", self.key.lstrip())
        return found[0] if found and self._tags[2] else ""

    @cached_property
    def _inner_key(self) -> re.Pattern[str]:
        """A key that stands as markup does, and is not spoken of in a sentence."""
        return re.compile(rf"""(?<![ \t"'`]){sought(self._key_pattern(capture=True))}""")

    def boundary(self, around: Surroundings) -> str:
        key, tag = self._key_pattern(capture=False), self._tags[2]
        more, last = f"(?:{pattern_of(self.between)})?{key}", around.call_end
        if not tag:  # Then all white space is the value's, but for the template's own.
            more = rf"{re.escape(space_before(self.end + self.between + self.key))}(?!\s){more}"
            last = rf"{re.escape(self.end + around.gap)}(?!\s){last}"
        calls = f"{around.block_start}(?P<nested>{key})|{around.next_call}(?P<later>{key})"
        return f"{re.escape(tag)}(?={more}|(?P<last>{last}))|{calls}"

    def read(self, cursor: Cursor, tool_name: str, boundary: re.Pattern[str]) -> dict[str, Any]:
        parameters = parameters_of(cursor.tools, tool_name)
        arguments: dict[str, Any] = {}
        swallowed: set[str] = set()
        while found := cursor.match(self._key):
            if not self.wrapper or (raw := self._wrapped(cursor, *self.wrapper)) is None:
                raw = self._bare(cursor, boundary)
                if self._key_start and self._key_start in raw:
                    swallowed.update(self._keys_left_open(raw))
            if (key := found["key"].strip()) in arguments:
                raise Malformed(_TWICE)
            if not (self.types and found["type"]):
                arguments[key] = typed_value(raw, parameters, key, parameters)
            else:
                arguments[key] = raw if found["type"] == self.types[0] else typed_value(raw, {}, key, {})
        if swallowed and (swallowed - arguments.keys()) & properties_of(parameters).keys():
            raise Malformed(f"End each value with {self._tags[2]}.")
        return arguments

    def _wrapped(self, cursor: Cursor, opening: str, closing: str) -> str | None:
        before, after, tag = self._tags
        text, start, closing = cursor.text, cursor.position + len(before + opening), closing + after + tag
        if not text.startswith(before + opening, cursor.position):
            return None
        if (end := text.find(closing, start)) < 0:
            cursor.position = len(text)
            raise Malformed(f"End this value with {closing}.")
        cursor.position = cursor.read_until = end + len(closing)
        return text[start:end]

    def _bare(self, cursor: Cursor, boundary: re.Pattern[str]) -> str:
        text, start, quoted_calls, later_call = cursor.text, cursor.position, 0, 0
        before, after, tag = self._tags
        for found in boundary.finditer(text, start):
            if found["nested"]:
                quoted_calls += 1
            elif found["later"]:
                later_call = found.end()
            elif quoted_calls:
                quoted_calls -= found["last"] is not None
            elif later_call and text.find(tag, later_call, found.start()) < 0:
                break
            else:
                cursor.position = cursor.read_until = found.end()
                return text[start : found.start()].removeprefix(before).removesuffix(after)
        cursor.position = len(text)
        raise Malformed(f"End each value with {tag}, and then close the call." if tag else "Close the call.")

    def _keys_left_open(self, raw: str) -> list[str]:
        _, closed, rest = raw.rpartition(self._tags[2])
        if closed and rest.lstrip().startswith(self._key_start):
            raise Malformed(f"Write each argument as {self.write({'KEY': 'VALUE'}).strip()}")
        return [found["key"].strip() for found in self._inner_key.finditer(rest)]

    def _entry(self, key: str, value: Any) -> str:
        kind = self.types[not isinstance(value, str)] if self.types else ""
        is_wrapped = isinstance(value, str) and any(character in value for character in "<&\n")
        text = value.join(self.wrapper) if self.wrapper and is_wrapped else as_text(value)
        return fill(self.key, key=key, type=kind) + text + self.end


@dataclass(frozen=True)
class Elements(Entries):
    """Each value is an element named by its key. Objects and lists are elements inside it."""

    item: str = "item"
    """The key of each element of a list."""

    @cached_property
    def _key(self) -> re.Pattern[str]:
        return re.compile(pattern_of(self.key, capture=True, not_in_key="/"))

    def read(self, cursor: Cursor, tool_name: str, boundary: re.Pattern[str]) -> dict[str, Any]:
        parameters = parameters_of(cursor.tools, tool_name)
        return _object(self._children(cursor, parameters, parameters, 1, is_list=False))

    def _children(
        self, cursor: Cursor, schema: dict[str, Any], root: dict[str, Any], depth: int, *, is_list: bool
    ) -> list[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise Malformed(TOO_DEEP)
        children: list[tuple[str, Any]] = []
        while found := cursor.match(self._key):
            key, end = found["key"], fill(self.end, key=found["key"]).strip()
            own = schema_at(schema, None if is_list else key, root)
            types = types_of(own, root)
            value: Any
            if types != {"string"} and (first := self._key.match(cursor.text, cursor.position)):
                holds_items = first["key"] == self.item and ("array" in types or "object" not in types)
                inner = self._children(cursor, own, root, depth + 1, is_list=holds_items)
                value = [item for _, item in inner] if holds_items else _object(inner)
            else:
                start, stop = cursor.position, cursor.text.find(end, cursor.position)
                cursor.position = stop if stop >= 0 else len(cursor.text)
                if found[0].strip() in (raw := cursor.text[start : cursor.position]):
                    raise Malformed(f"End each value with {fill(self.end).strip()}.")  # That end is a later value's.
                if raw:
                    value = typed_value(raw, {"properties": {key: own}}, key, root)
                else:
                    empties: dict[str, Any] = {"string": "", "array": [], "object": {}, "null": None}
                    value = next((empty for name, empty in empties.items() if name in types), "")
            if not cursor.take(end):
                raise Malformed(f"End each value with {fill(self.end).strip()}.")
            cursor.read_until = cursor.position
            children.append((key, value))
        return children

    def _value(self, value: Any) -> str:
        if isinstance(value, list):
            return self.between.join(self._entry(self.item, item) for item in value)
        return self.write(value) if isinstance(value, dict) else as_text(value)


def _object(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(entries)) < len(entries):
        raise Malformed(_TWICE)
    return value
