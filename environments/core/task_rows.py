"""Defines a task's row as it was read from a file, and converts its cells to the task's declared types.

A task then has one ID, whether it came from JSON or from a spreadsheet. An environment can adjust how its files are
read with `FileRules`.
"""

import contextlib
import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import inspect as types

from tokengym.environments.core.messages import Task
from tokengym.environments.core.names import BUILT_IN
from tokengym.errors import UsageError

USUAL_HEADINGS = ("prompt", "question", "problem", "instruction", "text", "task", "input", "word", "name", "query")

_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")  # 1,500 may be either of two numbers


class TaskRow(NamedTuple):
    """One task as it was read, before any check."""

    place: str
    """Where it came from, such as "tasks.csv, line 3". Errors repeat this."""
    value: Task | str | int | float
    """Its fields, or its one value if the file is a plain list."""
    header_place: str = ""
    """Where the header is, if the row comes from a table."""

    @property
    def env(self) -> str | None:
        """The environment that the row names, in a mixed run. A built-in name may be in any letter case."""
        fields = self.value if isinstance(self.value, dict) else {}
        name = next((str(value).strip() for key, value in fields.items() if fold(key) == "env" and value), "")
        return name.lower() if name.lower() in BUILT_IN else name or None


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Drop a name's case and separators, so that "Max Turns", "maxTurns" and "max_turns" compare equal."""
    return re.sub(r"[\s_\-\u200b]+", "", name).casefold()


def misspelt(name: str, fields: Iterable[str]) -> str | None:
    """Return the field that `name` is a typo for, if any. A longer name such as "request_id" is no typo."""
    folded, words = fold(name), re.split(r"[\s_-]+", name.strip().casefold())
    others = {fold(field): field for field in fields if fold(field) != "".join(words[:-1])}
    if len(folded) > 2 * max(map(len, others), default=0):
        return None
    swapped = [other for other in others if sorted(other) == sorted(folded) and other[0] == folded[0]]
    nearest = swapped or difflib.get_close_matches(folded, others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None


class Entry(NamedTuple):
    """One line of a plain list."""

    line: int
    text: str
    quoted: bool = False


class FileRules:
    """Adjusts how an environment's task files are read. An environment sets its own as `_file_rules`."""

    headings: tuple[str, ...] = ()
    """Other names than the task's fields that mark a row as a table's header."""

    plain_field: str | None = None
    """The field that gets a plain list's values, if the environment declares no fields."""

    may_be_blank: tuple[str, ...] = ()
    """Columns in which an empty cell means empty text. Elsewhere it means that no value is given."""

    def may_be_task(self, text: str) -> bool:
        """Tell whether a cell could be a task. Return False only if it is surely a title or a comment."""
        return True

    def listed(self, entries: list[Entry], file: str) -> list[Entry]:
        """Return the lines that are tasks, of a list that has no header."""
        for entry in entries:
            if is_comment(entry.text) and not entry.quoted:
                raise comment_or_task(f"{file}, line {entry.line}")
        if len(entries) > 1 and entries[0].text.casefold().removesuffix("s") in USUAL_HEADINGS:
            raise heading_or_entry(entries[0], file)
        return entries

    def completed(self, rows: list[TaskRow], path: Path | None) -> list[TaskRow]:
        """Return a batch of rows with any changes that the environment needs, such as a renamed column."""
        return rows


class TaskFields(tuple[str, ...]):
    """An environment's field names, the required ones first, with its rules for files."""

    rules: FileRules

    def __new__(cls, names: Iterable[str], rules: FileRules | None = None) -> Self:
        fields = super().__new__(cls, names)
        fields.rules = rules or FileRules()
        return fields


def rules_of(fields: Sequence[str]) -> FileRules:
    return fields.rules if isinstance(fields, TaskFields) else FileRules()


def is_comment(text: str) -> bool:
    return text.startswith(("# ", "## ")) and "\n" not in text


def comment_or_task(place: str) -> UsageError:
    return UsageError(
        f"{place}: this may be a comment or a task. Remove it if it is a comment. "
        "If it is a task, put it in quotes in a .csv file, or use JSON Lines."
    )


def heading_or_entry(entry: Entry, file: str) -> UsageError:
    return UsageError(
        f"{file}, line {entry.line}: {entry.text!r} may be a heading or an entry. "
        "Remove it if it is a heading, and move it down if it is an entry."
    )


@cache
def declared_fields(declared: Any) -> Mapping[str, types.Field]:
    """Return the fields of a dataclass, struct or TypedDict by their JSON names, with the required ones first."""
    fields = () if declared is None else getattr(types.type_info(declared), "fields", ())
    return {field.encode_name: field for field in sorted(fields, key=lambda field: not field.required)}


def choices_of(declared: types.Type) -> list[Any]:
    """Return the values that a Literal or an enum allows, even inside a union."""
    if isinstance(declared, types.UnionType):
        return [choice for kind in declared.types for choice in choices_of(kind)]
    if isinstance(declared, types.EnumType):
        return [member.value for member in declared.cls]
    return list(declared.values) if isinstance(declared, types.LiteralType) else []


def read_cells(row: Task, fields: Mapping[str, types.Field]) -> Task:
    """Convert the cells that msgspec cannot, such as JSON text or a choice in another case. Drop empty cells."""
    cells = {}
    for name, value in row.items():
        field = fields.get(name)
        if field is not None and value is None and _means_not_given(field):
            continue
        cells[name] = _read_cell(value, field.type) if field is not None and isinstance(value, str) else value
    return cells


def with_checked_values(row: Task, task: Any, fields: Mapping[str, types.Field]) -> Task:
    """Return the row with the numbers, letter case and spacing of the checked task."""
    tidy = dict(row)
    for name in row.keys() & fields.keys():
        checked = task[name] if isinstance(task, dict) else getattr(task, fields[name].name)
        given = row[name]
        if type(checked) is str and isinstance(given, str):
            if checked != given and _loosely(checked) == _loosely(given):
                tidy[name] = checked
        elif type(checked) in (bool, int, float) and type(checked) is not type(given):
            tidy[name] = checked if abs(checked) < math.inf else given  # JSON would hold infinity as null
    return tidy


def _means_not_given(field: types.Field) -> bool:
    """Tell whether a null stands for an empty cell. It does not if the field allows None and has another default."""
    kinds = field.type.types if isinstance(field.type, types.UnionType) else (field.type,)
    takes_null = any(isinstance(kind, types.NoneType | types.AnyType) for kind in kinds)
    return field.default is None or not (field.required or takes_null)


def _read_cell(text: str, declared: types.Type) -> Any:
    kinds = declared.types if isinstance(declared, types.UnionType) else (declared,)
    for kind in kinds:
        if isinstance(kind, types.StrType | types.AnyType | types.CustomType):
            return text
        if (choices := choices_of(kind)) and text not in choices:
            return next((choice for choice in choices if _loosely(str(choice)) == _loosely(text)), text)
        if isinstance(kind, types.BoolType) and _loosely(text) in ("yes", "no"):
            return _loosely(text) == "yes"
    if any(isinstance(kind, types.FloatType) for kind in kinds) and _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text)
    return text.strip()


def _loosely(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())
