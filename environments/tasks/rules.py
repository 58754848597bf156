"""What an environment may add to the reading of its task files. By default no line that may be a task is dropped."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from tokengym.environments.tasks.row import TaskRow
from tokengym.errors import UsageError

USUAL_HEADINGS = ("prompt", "question", "problem", "instruction", "text", "task", "input", "word", "name", "query")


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
