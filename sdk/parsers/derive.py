"""Learns a syntax from how a few known calls are written. What comes out is a guess, until it has been proved.

Each known name and value is replaced by its place. What stands between two arguments is then cut into the end of one
and the start of the next, and what stands between two calls likewise.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from tokengym.environments.core.messages import ToolCall
from tokengym.sdk.parsers.arguments import Elements, Entries, Quoted, Tagged
from tokengym.sdk.parsers.core import ToolFormat, adapted
from tokengym.sdk.parsers.markup import Splitter
from tokengym.sdk.parsers.shapes import pattern_of, sought
from tokengym.sdk.parsers.syntax import Envelope, Syntax

DERIVED = "derived"
NAME = "probe_tool"

_KEYS, _VALUES = ("probe_a", "probe_b"), ("ProbeOne", "ProbeTwo")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_IDS = ("probe0001", "probe0002")
_NUMBER = re.compile(r"(?<![\w.])[012](?![\w.])")
_ANY_KEY = re.compile("|".join(_KEYS))

Writer = Callable[[list[ToolCall]], str]


class Underivable(Exception):
    """Says what the written calls lack."""


def derive(write: Writer, answer: tuple[str, str], elsewhere: str, splitter: Splitter) -> ToolFormat:
    """`write` gives a turn of calls, and `answer` is the markup on each side of a turn of text.

    `elsewhere` holds the markup that means something other than a call.
    """
    calls = [ToolCall(NAME, _ARGUMENTS, id_) for id_ in _IDS]
    one, two = write(calls[:1]), write(calls)
    if not all(word in one for word in (NAME, *_KEYS, *_VALUES)):
        raise Underivable("a call's name and arguments are not all written before the turn ends")
    is_bare = _unframed(one, answer, splitter).startswith("{")
    arguments, spans = _json_arguments(one + two, is_bare) or _entries(write, one, splitter)
    for span in spans:
        one, two = one.replace(span, "$arguments"), two.replace(span, "$arguments")
    first_index = int(number[0]) if (number := _NUMBER.search(one)) else 0
    one, two = (_with_places(_unframed(text, answer, splitter)) for text in (one, two))

    opening, *rest = (two if two.count("$arguments") == 2 else one).split("$arguments")
    middle, closing = rest[0] if len(rest) > 1 else None, rest[-1].rstrip()
    core = ""
    if not isinstance(arguments, Envelope):
        if "$name" not in opening:
            raise Underivable("a call's name does not come before its arguments")
        core = opening[opening.rindex("$name") :]
        opening, middle = opening.removesuffix(core), middle and middle.removesuffix(core)
    # Where the name also stands before the block, it addresses the message that holds it.
    lead, named, opening = opening.rpartition("$name")
    lead = lead.rpartition(splitter.markers(lead)[-1])[2] + named if splitter.markers(lead) else lead + named
    opening = opening.lstrip()

    head, tail, between, grouped = "", "", "\n", False
    if middle is not None:
        tail = splitter.shared_start(middle, closing)
        head = splitter.shared_end(opening, middle[len(tail) :])
        between = middle[len(tail) : len(middle) - len(head)].removesuffix(lead)
        if grouped := bool(opening.removesuffix(head).strip()):
            opening, closing = opening.removesuffix(head), closing.removeprefix(tail)
        else:
            head, tail, closing = "", "", tail.rstrip()
    if not opening.strip():
        raise Underivable("nothing marks where a call begins")

    inside = one.partition(opening)[2]
    opener = splitter.telling_start(opening.partition("$")[0], elsewhere + inside)
    opener = opener or opening.partition("$")[0].rstrip().removesuffix("[").rstrip() or opening.strip()
    closer = splitter.telling_end(closing.rpartition("$")[2], elsewhere + one.rstrip().removesuffix(closing))
    closer = closer or (closing.strip() if splitter.is_marker(closing.strip()) else "")
    before, after = opening.removeprefix(opener), closing.removesuffix(closer)
    if not grouped:
        head, tail, before, after = before, after, "", ""
    needs_closer = closer in one
    syntax = Syntax(
        DERIVED, opener, closer, head + core, arguments, tail, before, after, lead, between, grouped, needs_closer,
        first_index,
    )  # fmt: skip
    return syntax if splitter.markers(opener) else adapted(syntax, opener_pattern=_opener_pattern(syntax))


def _json_arguments(text: str, is_bare: bool) -> tuple[Envelope | None, list[str]] | None:
    """How JSON holds the arguments, if it does, and each stretch of `text` that is that JSON.

    An object that `is_bare` is not taken whole, because its first key has to serve as the opener.
    """
    spans: dict[Envelope | None, list[str]] = {}
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        names = [key for key, item in value.items() if item == NAME]
        holders = [key for key, item in value.items() if item in (_ARGUMENTS, json.dumps(_ARGUMENTS))]
        if value == _ARGUMENTS or (names and holders and not is_bare):
            spans.setdefault(Envelope(names[0], holders[0]) if names else None, []).append(text[brace.start() : end])
    return next(iter(spans.items()), None)


def _entries(write: Writer, text: str, splitter: Splitter) -> tuple[Entries, list[str]]:
    def around(value: Any, shown: str) -> tuple[str, str]:
        """What stands before the first value and after it, when that value is another."""
        written = write([ToolCall(NAME, _ARGUMENTS | {_KEYS[0]: value}, _IDS[0])])
        before, _, after = written.partition(shown)
        return before, after.partition(_KEYS[1])[0]

    before, gap = around(_VALUES[0], _VALUES[0])
    before_number = around(7351, "7351")[0]
    quote = before.removeprefix(before_number) if before.startswith(before_number) else ""
    if not gap.startswith(quote):
        raise Underivable("a string is not closed as it is opened")
    start, _, to_value = before.removesuffix(quote).partition(_KEYS[0])
    gap, rest = gap.removeprefix(quote), text.partition(_VALUES[1] + quote)[2]
    end = splitter.shared_start(*(_ANY_KEY.sub("$key", part) for part in (gap, rest)))
    if "$key" in end:
        end = "".join(re.split(r"(\$key[^\s\w]?)", end)[:2])
    gap = gap[len(end.replace("$key", _KEYS[0])) :]
    to_key = splitter.shared_end(start, gap)
    key, between = f"{to_key}$key{to_value}", gap.removesuffix(to_key)
    span = text[len(start) - len(to_key) : len(text) - len(rest) + len(end.replace("$key", _KEYS[1]))]

    if quote:
        return Quoted(key, end, between, quote), [span]
    if "$key" in end:
        words = re.findall(r"\w+", around([_VALUES[0]], _VALUES[0])[0].removeprefix(before))
        return Elements(key, end, between, *words[-1:]), [span]
    words_by_type = (re.findall(r"\w+", part) for part in (before, before_number))
    types = next((pair for pair in zip(*words_by_type, strict=False) if pair[0] != pair[1]), None)
    awkward = f"{_VALUES[0]}<\n"
    opened, closed = around(awkward, awkward)
    wrapper = opened.removeprefix(before), closed.removesuffix(end + gap)
    key = re.sub(rf"\b{types[0]}\b(?!=)", "$type", key) if types else key
    return Tagged(key, end, between, types, wrapper if all(wrapper) else None), [span]


def _unframed(text: str, answer: tuple[str, str], splitter: Splitter) -> str:
    """Without what ends every turn, and the empty answer that some templates write before the calls."""
    text, opening = text.strip().removesuffix(answer[1].strip()), answer[0].strip()
    if not opening or not text.startswith(opening):
        return text
    text = text.removeprefix(opening)
    return text.removeprefix(splitter.shared_start(text, answer[1]))


def _with_places(text: str) -> str:
    return _NUMBER.sub("$index", re.sub("|".join(_IDS), "$id", text.replace(NAME, "$name")))


def _opener_pattern(syntax: Syntax) -> str:
    """For an opener that ordinary text may hold: it counts only before what begins a call."""
    opener, start = sought(pattern_of(syntax.opener)), syntax.before + syntax.head
    if len(syntax.opener) < 4 or syntax.opener.startswith("{"):
        arguments = "" if isinstance(syntax.arguments, Entries) else r"\s*+\{"
        return f"{opener}(?={pattern_of(start)}{arguments})"
    return opener + (r"(?=\w)" if start.startswith("$") else r"(?=\s*+[\[{])" if start.strip() in "[" else "")
