"""Checks rows against an environment's fields. A misspelt field is refused, or it would pass for an extra column."""

import difflib
from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol

from tokengym.environments.core.messages import Task
from tokengym.environments.core.responses_api import unwrapped_row
from tokengym.environments.core.task_rows import TaskRow, fold, misspelt, rules_of
from tokengym.errors import UsageError


class TaskChecker(Protocol):
    """An environment, in this process or behind a server."""

    @property
    def name(self) -> str: ...

    @property
    def task_fields(self) -> tuple[str, ...]:
        """The task's field names, with the required ones first. A plain list's values go to the very first."""

    def clean_task(self, row: Task) -> Task:
        """Return the row with its values in their usual form, or raise UsageError."""


def check_rows(spec: TaskChecker, rows: Iterable[TaskRow]) -> list[Task]:
    return [check_row(spec, row) for row in rows]


def check_row(spec: TaskChecker, row: TaskRow) -> Task:
    """Return a row as a checked task, the same in whatever format it was saved. Extra fields are kept."""
    fields, value = spec.task_fields, row.value
    if not isinstance(value, dict):
        if not (field := fields[0] if fields else rules_of(fields).plain_field):
            raise UsageError(f"{row.place}: {spec.name} declares no task fields, so a task must name its own.")
        value = {field: value}
    elif "task_input" not in fields:
        value = unwrapped_row(value)
    try:
        task = dict(zip(_usual_names(tuple(value), fields), value.values(), strict=True))
    except UsageError as error:
        raise UsageError(f"{row.header_place or row.place}: {error}") from None
    if "env" in task and "env" not in fields:
        task["env"] = row.env
        if row.env is None:
            del task["env"]
    try:
        return spec.clean_task(task)
    except UsageError as error:
        raise UsageError(f"{row.place}: {error}{_hint(task, fields, str(error))}") from None


@lru_cache(maxsize=256)
def _usual_names(names: tuple[str, ...], fields: tuple[str, ...]) -> list[str]:
    known = {fold(field): field for field in ("env", *fields)}
    usual = [name if name in fields else known.get(fold(name), name) for name in names]
    absent = [field for field in known.values() if field not in usual]
    for name, usual_name in zip(names, usual, strict=True):
        if usual.count(usual_name) > 1:
            raise UsageError(f"the field {usual_name!r} is given twice, in two spellings.")
        if fold(name) not in known and (field := misspelt(name, absent)):
            raise UsageError(
                f"unknown field {name!r}. Did you mean {field!r}? If it is an extra column, give it a name less alike."
            )
    return usual


def _hint(task: Task, fields: tuple[str, ...], error: str) -> str:
    """If a required field is missing, suggest the extra field whose name is most like it."""
    missing = next((field for field in fields if field not in task and f"`{field}`" in error), None)
    extras = [name for name in task if name not in fields and name != "env"]
    if missing is None or "missing" not in error or not extras:
        return ""
    if nearest := difflib.get_close_matches(missing, extras, n=1, cutoff=0.5):
        return f". Did you mean {missing!r} for {nearest[0][:40]!r}?"
    names = ", ".join(repr(name[:40]) for name in extras[:8])
    return f". Its fields are {names}. A table's header must name {missing!r}, and each row fill it."
