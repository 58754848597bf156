"""Gives a row's values their usual form, so that a task has one ID whether it came from JSON or from a spreadsheet."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect as types

from tokengym.environments.core.messages import Task

_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")  # 1,500 may be either of two numbers


@cache
def declared_fields(declared: Any) -> Mapping[str, types.Field]:
    """The fields of a dataclass, struct or TypedDict by their names in JSON, the required ones first."""
    fields = () if declared is None else getattr(types.type_info(declared), "fields", ())
    return {field.encode_name: field for field in sorted(fields, key=lambda field: not field.required)}


def choices_of(declared: types.Type) -> list[Any]:
    """The values that a Literal or an enum allows, also inside a union."""
    if isinstance(declared, types.UnionType):
        return [choice for kind in declared.types for choice in choices_of(kind)]
    if isinstance(declared, types.EnumType):
        return [member.value for member in declared.cls]
    return list(declared.values) if isinstance(declared, types.LiteralType) else []


def read_cells(row: Task, fields: Mapping[str, types.Field]) -> Task:
    """What msgspec's lax mode leaves undone: JSON inside a cell, a choice in other letters, a null for "not given"."""
    cells = {}
    for name, value in row.items():
        field = fields.get(name)
        if field is not None and value is None and _means_not_given(field):
            continue
        cells[name] = _read_cell(value, field.type) if field is not None and isinstance(value, str) else value
    return cells


def with_checked_values(row: Task, task: Any, fields: Mapping[str, types.Field]) -> Task:
    """The row with the numbers, and the letter case and spacing, that the checked task has."""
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
    """A null is an empty cell, unless the field has a default of its own and may also be None."""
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
