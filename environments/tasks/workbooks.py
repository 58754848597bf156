"""Reads an Excel workbook's sheet as if it were CSV. `book.xlsx#Name` picks one sheet of several."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokengym.environments.core.task_rows import TaskRow, rules_of
from tokengym.environments.tasks.tables import TableRow, filled, find_header, sheet_rows
from tokengym.environments.tasks.text_files import MAX_BYTES
from tokengym.errors import UsageError, require_extra, unknown_name


def workbook_rows(path: Path, wanted: str, fields: Sequence[str]) -> Iterator[TaskRow]:
    sheets = _sheets(path, wanted)
    if len(sheets) > 1:
        fitting = _sheets_with_tasks(sheets, fields)
        if len(fitting) > 1:
            names = ", ".join(map(repr, fitting))
            raise UsageError(f"{path} has the sheets {names}. Name one, as in '{path}#{fitting[0]}'.")
        others = ", ".join(repr(name) for name in sheets if name not in fitting)
        warnings.warn(
            f"{path}: only the sheet {fitting[0]!r} names a task's fields, so {others} is not read.", stacklevel=2
        )
        sheets = {fitting[0]: sheets[fitting[0]]}
    for name, records in sheets.items():
        yield from sheet_rows(records, f"{path}#{name}", fields)


def _sheets_with_tasks(sheets: dict[str, list[TableRow]], fields: Sequence[str]) -> list[str]:
    """Return the sheets that have a header, and then those with a row so wide that it may go on with that table."""
    headers = {name: header for name, rows in sheets.items() if fields and (header := find_header(rows, fields))}
    width, rules = min((header.width for header in headers.values()), default=0), rules_of(fields)
    alike = [name for name, rows in sheets.items() if any(r.width >= width and r.may_be_task(rules) for r in rows)]
    return list(dict.fromkeys([*headers, *alike])) if headers else list(sheets)


def _sheets(path: Path, wanted: str) -> dict[str, list[TableRow]]:
    """Return the rows of the wanted sheet, or of all sheets. Empty sheets are left out."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB. Save it as Parquet.")
        require_extra("data", "openpyxl")
        import openpyxl

        with path.open("rb") as one, path.open("rb") as other, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            values = openpyxl.load_workbook(one, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(other, read_only=True)
            names = [sheet.title for sheet in values.worksheets]
            if wanted and wanted not in names:
                raise unknown_name(f"sheet of {path}:", wanted, names)
            chosen = [wanted] if wanted else names
            sheets = {name: list(_records(values[name], formulas[name], f"{path}#{name}")) for name in chosen}
    except UsageError:
        raise
    except Exception as error:  # a damaged file raises anything
        raise UsageError(f"Cannot read {path} as an Excel workbook: {error}. Export it as CSV.") from None
    return {name: records for name, records in sheets.items() if records}


def _records(values: Any, formulas: Any, file: str) -> Iterator[TableRow]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs write a size that leaves rows out
    for line, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        for cell, source in zip(row, written, strict=True):
            if cell.value is None and source.data_type == "f" and cell.data_type != "str":
                raise UsageError(
                    f"{file}, line {line}: a formula has no saved value. Open the file in Excel and save it."
                )
        if cells := filled([_text(cell.value) for cell in row]):
            yield TableRow(line, cells, 2**14)


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel itself keeps
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
