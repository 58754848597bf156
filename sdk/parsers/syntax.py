"""A tool format that is only data: the markup around a block, around a call, and around each argument."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokengym.environments.core.messages import ToolCall, as_text
from tokengym.sdk.parsers.arguments import Entries, Surroundings
from tokengym.sdk.parsers.core import Cursor, Malformed, ToolFormat
from tokengym.sdk.parsers.shapes import fill, pattern_of, sought, space_before

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:/-"
_NAME_AS_ID = re.compile(r"([\w.]*\$name[:.-]\$index)")


class Envelope(NamedTuple):
    """The keys of a JSON object that holds a whole call."""

    name: str = "name"
    arguments: str = "arguments"

    def with_usual_keys(self, entry: dict[str, Any]) -> dict[str, Any]:
        if self.name in entry:
            entry["name"] = entry.pop(self.name)
        if self.arguments in entry:
            entry["arguments"] = entry.pop(self.arguments)
        return entry


class _Patterns(NamedTuple):
    first: re.Pattern[str]
    another: re.Pattern[str]
    last: re.Pattern[str]
    last_in_list: re.Pattern[str]
    boundary: re.Pattern[str]


@dataclass(frozen=True)
class Syntax(ToolFormat):
    """A block is `lead opener before CALLS after closer`, and a call is `head ARGUMENTS tail`. Each is a shape."""

    head: str = ""
    arguments: Entries | Envelope | None = None
    """None stands for a JSON object."""
    tail: str = ""
    before: str = ""
    after: str = ""
    lead: str = ""
    """It ends with the name, where that also addresses the message that holds the block."""
    between: str = "\n"
    """What parts two calls."""
    grouped: bool = False
    """A turn's calls share one block."""
    needs_closer: bool = True
    first_index: int = 0

    def read_block(self, cursor: Cursor) -> None:
        patterns, arguments = self._patterns, self.arguments
        if not (found := cursor.match(patterns.first)):
            start = fill(self.before + self.head).strip() or "a JSON object"
            raise Malformed(f"Expected {start} after {self.opener}.")
        last = patterns.last_in_list if found["list"] else patterns.last
        while found:
            if isinstance(arguments, Envelope):
                cursor.add_json_calls(arguments.with_usual_keys(cursor.json()))
            else:
                name = found["name"]
                value = arguments.read(cursor, name, patterns.boundary) if arguments else cursor.json()
                cursor.add_call(name, value, found["id"].strip())
            found = cursor.match(patterns.another)
        if not cursor.match(last):
            ending = " ".join(fill(self.tail + self.after + self.closer).split())
            entries = isinstance(arguments, Entries) and arguments.write({"KEY": "VALUE"}).strip()
            raise Malformed(f"Expected {ending} in the call" + (f", or an argument: {entries}" if entries else "."))
        if self.lead:
            before = cursor.text[max(0, cursor.start - 300) : cursor.start]
            text = before.rstrip(_NAME_CHARACTERS).removesuffix(self.lead.removesuffix("$name").strip())
            cursor.start -= len(before) - len(text)

    def render_calls(self, calls: Sequence[ToolCall]) -> str:
        def shaped(shape: str, index: int) -> str:
            call = calls[index]
            return fill(shape, name=call.name, id=call.id or f"call{index:05}", index=self.first_index + index)

        def block(indices: range) -> str:
            written = (shaped(self.head, n) + self._arguments(calls[n]) + shaped(self.tail, n) for n in indices)
            opening = shaped(self.lead + self.opener + self.before, indices[0])
            return opening + self.between.join(written) + self.after + self.closer

        if self.grouped and calls:
            return block(range(len(calls)))
        return self.between.join(block(range(index, index + 1)) for index in range(len(calls)))

    def _arguments(self, call: ToolCall) -> str:
        if isinstance(self.arguments, Envelope):
            return as_text({self.arguments.name: call.name, self.arguments.arguments: call.arguments})
        return self.arguments.write(call.arguments) if self.arguments else as_text(call.arguments)

    @cached_property
    def _patterns(self) -> _Patterns:
        # Models leave out the brackets around a list of calls, and add them where the template has none.
        before, after = self.before.rstrip(), self.after.lstrip()
        if before.endswith("[") and after.startswith("]"):
            before, after = before[:-1], after[1:]
        bracket = r"(?P<list>\s*+\[)?" if self.grouped or isinstance(self.arguments, Envelope) else "(?P<list>)"
        tail, closer = pattern_of(self.tail), pattern_of(after + self.closer)
        separator = rf"(?:\s*+,|{pattern_of(self.between)})?" if self.grouped else ""
        ending = closer if self.needs_closer else f"(?:{closer})?"
        head, start = self._head_pattern(), pattern_of(self.head.partition("$")[0])
        may_repeat = self.grouped or (start and closer)
        another = f"{tail}{separator}{'' if self.needs_closer else ending}{head}" if may_repeat else "(?!)"

        boundary = ""
        if isinstance(self.arguments, Entries):
            opener = re.escape(self.opener)
            follows = [closer or r"\s*+", start, rf"\s*+{opener}", r"\s*+[,\]]" * self.grouped, r"\s*+\Z"]
            call_end = f"{tail}(?:{'|'.join(filter(None, follows))})" if tail else closer or r"\s*+\Z"
            block_start, gap = opener + pattern_of(self.before + self.head), self.tail + self.after + self.closer
            next_call = sought(pattern_of(self.head)) if self.grouped and start else "(?!)"
            boundary = self.arguments.boundary(Surroundings(block_start, next_call, call_end, space_before(gap)))
        if self.grouped and start and not (self.needs_closer and self.closer):
            # With no closer to miss, a call that is broken or cut short would pass for text after the block.
            ending = f"(?>{ending})(?!{pattern_of(''.join(self.head.partition('$')[0].partition('>')[:2]))})"
        first, last = pattern_of(before) + bracket + head, f"{tail}(?>{separator})"
        return _Patterns(*map(re.compile, (first, another, last + ending, rf"{last}\s*+\]{ending}", boundary)))

    def _head_pattern(self) -> str:
        """Where the name and the call's number make one word, that word is the ID by which its result is shown."""
        parts = [pattern_of(part, capture=True) for part in _NAME_AS_ID.split(self.head, 1)]
        head = "{}(?P<id>{}){}".format(*parts) if len(parts) > 1 and "$id" not in self.head else "".join(parts)
        if isinstance(self.arguments, Envelope):
            return head + r"(?=\s*+\{)"
        return head if "(?P<id>" in head else head + "(?P<id>)"
