"""Reads JSON Lines, a JSON array, or objects printed over several lines. Each row keeps its line number."""

import array
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from tokengym.environments.core.task_rows import TaskRow, rules_of
from tokengym.environments.tasks.text_files import not_text
from tokengym.errors import UsageError

_GAP = re.compile(r"(?:[\s,]|(?:#|//)[^\n]*)*+")
_WRAPPER = re.compile(r'\{\s*"(\w+)"\s*:\s*(?=\[)')


def is_json(text: str) -> bool:
    start = _skip_gap(text, 0)
    return text[start : start + 1] == "{" or re.compile(r'\[\s*(?:[\[\]{"\d#/-]|$)').match(text, start) is not None


def json_rows(text: str, path: Path, fields: Sequence[str]) -> Iterator[TaskRow]:
    position, line, counted_to = _skip_gap(text, 0), 1, 0
    wrapper = _WRAPPER.match(text, position)
    wraps = wrapper and wrapper[1] in ("tasks", "data", "rows", *rules_of(fields).headings) and wrapper[1] not in fields
    if wrapper and wraps and re.search(r"\]\s*\}\s*$", text[-64:]) and "\n{" not in text[position:]:
        text, position = text.rstrip()[:-1], wrapper.end()
    in_array = text.startswith("[", position)
    position += in_array
    while (position := _skip_gap(text, position)) < len(text):
        line, counted_to = line + text.count("\n", counted_to, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            raise UsageError(f"{path}, line {line}: this is not valid JSON: {error.msg} ({where}).") from None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise UsageError(f"{path}, line {line}: {cause}.") from None
        if not isinstance(value, dict | str | int | float):
            raise UsageError(
                f"{path}, line {line}: a task must be an object or one value, not {json.dumps(value)[:40]}."
            )
        yield TaskRow(f"{path}, line {line}", value)
    if in_array:
        raise UsageError(f"{path}, line {line}: the array is never closed. Is the file cut short?")


class JsonLines:
    """Reads a large JSON Lines file lazily. Only the offset of each line is held in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets, self._lines = array.array("q"), array.array("q")

    @property
    def count(self) -> int:
        return len(self._offsets)

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """Index a file, or return None if it does not have exactly one object on each line."""
        found, offset = cls(path), 0
        with path.open("rb") as file:
            if not file.peek(8).removeprefix(b"\xef\xbb\xbf").startswith(b'{"'):
                return None
            for number, line in enumerate(file, 1):
                if (text := line.lstrip(b"\xef\xbb\xbf \t").rstrip()).startswith(b"{") and text.endswith(b"}"):
                    found._offsets.append(offset)
                    found._lines.append(number)
                elif text and not text.startswith((b"#", b"//")):
                    return None
                offset += len(line)
        return found if found.count > 1 else None

    def take(self, indices: Sequence[int]) -> Iterator[TaskRow]:
        with self._path.open("rb") as file:
            for index in indices:
                file.seek(self._offsets[index])
                place = f"{self._path}, line {self._lines[index]}"
                try:
                    yield TaskRow(place, _DECODER.decode(file.readline().decode("utf-8-sig")))
                except UnicodeDecodeError as error:
                    raise not_text(place, error) from None
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"{place}: this is not valid JSON: {error}.") from None


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def _constant(name: str) -> None:
    """Read NaN as null, since pandas writes an empty cell that way. Refuse Infinity."""
    if name != "NaN":
        raise ValueError(f"{name} is not a JSON number")


def _number(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:40]} is too large")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=_constant)
