"""A task as it was read from a file, and the rules that an environment may add to the reading of its files."""

import difflib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from tokengym.environments.core.messages import Task
from tokengym.environments.core.names import usual_name
from tokengym.errors import UsageError

USUAL_HEADINGS = ("prompt", "question", "problem", "instruction", "text", "task", "input", "word", "name", "query")


class TaskRow(NamedTuple):
    place: str
    """Such as "tasks.csv, line 3"."""
    value: Task | str | int | float
    """Its fields, or the one value of a plain list."""
    header_place: str = ""
    """Where a table names its fields."""

    @property
    def env(self) -> str | None:
        """The environment that the row names, in a mixed run."""
        fields = self.value if isinstance(self.value, dict) else {}
        name = next((str(value) for key, value in fields.items() if fold(key) == "env" and value), "")
        return usual_name(name) or None


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """What "Max Turns", "maxTurns" and "max_turns" have in common."""
    return re.sub(r"[\s_\-\u200b]+", "", name).casefold()


def misspelt(name: str, fields: Iterable[str]) -> str | None:
    """The field that `name` is a slip for, if any. "request_id" is a name of its own, and no slip for "request"."""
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
    """An environment names its own in the class attribute `_file_rules`."""

    headings: tuple[str, ...] = ()
    """Names, beside the task's fields, by which a table's header is known."""

    plain_field: str | None = None
    """Where a plain value goes, for an environment that declares no fields."""

    may_be_blank: tuple[str, ...] = ()
    """Columns in which an empty cell is empty text. In any other it is a value that is not given."""

    def may_be_task(self, text: str) -> bool:
        """False only for a cell that is surely a title or a comment."""
        return True

    def listed(self, entries: list[Entry], file: str) -> list[Entry]:
        """The tasks among the lines of a list that has no header."""
        for entry in entries:
            if is_comment(entry.text) and not entry.quoted:
                raise comment_or_task(f"{file}, line {entry.line}")
        if len(entries) > 1 and entries[0].text.casefold().removesuffix("s") in USUAL_HEADINGS:
            raise heading_or_entry(entries[0], file)
        return entries

    def completed(self, rows: list[TaskRow], path: Path | None) -> list[TaskRow]:
        """Some of a source's rows, as the environment should get them."""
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
