"""Reads CSV, TSV, sheets and plain lists. A line that may be a task is read or refused, and never skipped."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from tokengym.environments.core.task_rows import (
    USUAL_HEADINGS,
    Entry,
    FileRules,
    TaskRow,
    comment_or_task,
    fold,
    is_comment,
    misspelt,
    rules_of,
)
from tokengym.errors import UsageError

PADDING = " \t\n\xa0\u200b\u2009\u202f\u3000"
_HEAD = 50  # records among which the header is looked for
_END = "\0"  # no text holds it, so a cell that does has run on from an unclosed quote
_NUMBER = re.compile(r"-?\d+(?:[.,:/-]\d+)*")  # or a date
_NAME = re.compile(r"[^\W\d][\w.-]*(?: [\w.-]+)?")


class TableRow(NamedTuple):
    line: int
    cells: list[str]
    """Its cells, stripped, and without any empty ones at the end."""
    written: int
    """How many cells the file has in this row, including the empty ones."""
    text: str = ""
    """The row as it is written in a text file. It is empty for a workbook."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_quoted(self) -> bool:
        return not self.text or self.text.lstrip(",;|\t ").startswith('"')

    def may_be_task(self, rules: FileRules) -> bool:
        cells = list(filter(None, self.cells))
        return not is_comment(cells[0]) and any(map(rules.may_be_task, cells))


def table_rows(text: str, path: Path, fields: Sequence[str]) -> Iterator[TaskRow]:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    delimiters = "\t,;|" if ".tsv" in suffixes else ",;\t|"  # the first wins a tie
    if hint := re.match(r'"?sep=(.)"?$', text, re.MULTILINE):  # Excel's own way to name it
        delimiters, text = hint[1], text[hint.end() :]
    heads = {delimiter: head for delimiter in delimiters if (head := _head(text, str(path), delimiter))}
    if not heads:
        return iter(())

    def fit(delimiter: str) -> tuple[int, int, int]:
        widths = [record.written for record in heads[delimiter]]
        header = find_header(heads[delimiter], fields) if fields else None
        return header.width if header else 0, 0 if header else median_high(widths), min(widths)

    delimiter = max(heads, key=fit)
    if {".csv", ".tsv"} & suffixes or _is_table(heads[delimiter], delimiter, fields):
        return sheet_rows(list(_records(text, str(path), delimiter)), str(path), fields)
    _refuse_misspelt_header([r for r in heads[delimiter] if f"{delimiter} " not in r.text], str(path), fields)
    lines = (Entry(number, line.strip(PADDING)) for number, line in enumerate(text.split("\n"), 1))
    return _listed([entry for entry in lines if entry.text], str(path), fields)


def sheet_rows(records: list[TableRow], file: str, fields: Sequence[str]) -> Iterator[TaskRow]:
    """Return the rows under the header, or the entries of a sheet that has one column and no header."""
    if header := find_header(records, fields):
        above, below = records[: records.index(header)], records[records.index(header) + 1 :]
        _refuse_doubtful_header(header, below, file, fields)
        _refuse_rows_above(above, header, below, file, fields)
        return _under_header(header, below, file, rules_of(fields))
    head = _without_comments(records)
    _refuse_misspelt_header(head, file, fields)
    if len(records) > 1 and median_high(record.width for record in head) > 1:
        first = next(record for record in head if record.width > 1)
        found = ", ".join(repr(cell[:40]) for cell in first.cells[:8])
        wanted = f"{fields[0]!r} or another field" if fields else "its columns"
        raise UsageError(f"{file}, line {first.line}: a table's header must name {wanted}, and this has {found}.")
    entries = [
        Entry(r.line, r.cells[-1] if r.width == 1 else r.text or "\t".join(r.cells), r.is_quoted) for r in records
    ]
    return _listed(entries, file, fields)


def find_header(records: list[TableRow], fields: Sequence[str]) -> TableRow | None:
    """Return the first row that names a field.

    Where no fields are declared, any name may be one. The header is then the first row that spans the table.
    """
    head = _without_comments(records)
    if not fields:
        columns = median_high(len(record.cells) for record in head)
        first = next(record for record in head if len(record.cells) >= columns)
        return first if first.width > 1 or _NAME.fullmatch(first.cells[-1]) else None
    # A heading such as "guess" may be an entry when it stands alone, so the rules for lists decide about that.
    others = ("env", *rules_of(fields).headings)
    return next((r for r in head if _named(r, fields) or (r.width > 1 and _named(r, others))), None)


def _named(record: TableRow, names: Sequence[str]) -> int:
    """Count the names that the record holds."""
    return len(set(map(fold, record.cells)) & set(map(fold, names)))


def _without_comments(records: list[TableRow]) -> list[TableRow]:
    """Return the rows among which the header may be."""
    return [record for record in records[:_HEAD] if not is_comment(record.text)] or records[:_HEAD]


def _records(text: str, file: str, delimiter: str) -> Iterator[TableRow]:
    lines = text.split("\n")
    reader = csv.reader(
        itertools.chain((f"{line}\n" for line in lines), [_END]), delimiter=delimiter, skipinitialspace=True
    )
    line = 1
    try:
        for raw in reader:
            if raw and raw[-1].endswith(_END):
                if raw != [_END]:
                    raise UsageError(f"{file}, line {line}: a quote is opened and never closed.")
                return
            if cells := filled(raw):
                written = "\n".join(lines[line - 1 : reader.line_num]).strip(PADDING)
                if '"' in written and _runs_past_a_quote(written, delimiter):
                    raise UsageError(
                        f"{file}, line {line}: text follows a closing quote. Quote the cell, and double its quotes."
                    )
                yield TableRow(line, cells, len(raw), written)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {line}: {error}. Is a quote left open? Use JSON Lines for long cells."
        ) from None


def _runs_past_a_quote(record: str, delimiter: str) -> bool:
    """Tell whether text follows a closing quote. `csv` would drop the quotes, and its strict mode refuses a space."""
    other = f"[^{re.escape(delimiter)}]*"
    return any(rest.strip(PADDING + "\r") for rest in re.findall(f' *"(?:[^"]|"")*+"({other})|{other}', record))


def filled(cells: list[str]) -> list[str]:
    """Strip cells, and drop empty ones at the end. A cell of several lines, such as code, keeps its first indent."""
    cells = [
        cell.rstrip(PADDING).lstrip("\n") if "\n" in (stripped := cell.strip(PADDING)) else stripped for cell in cells
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _head(text: str, file: str, delimiter: str) -> list[TableRow]:
    head: list[TableRow] = []
    try:
        head.extend(itertools.islice(_records(text[: 2**20], file, delimiter), _HEAD))
    except UsageError:  # the delimiter may be to blame; if not, reading the rows raises it again
        return head or [TableRow(1, ["?"], 1)]
    return head


def _is_table(head: list[TableRow], delimiter: str, fields: Sequence[str]) -> bool:
    """Tell whether a file that is not named .csv is a table. Lines of prose may hold commas too."""
    if delimiter == "\t" and len(head) > 1 and median_high(record.width for record in head) > 1:
        return True
    if (header := find_header(head, fields)) is None:
        return False
    is_spaced = f"{delimiter} " in header.text
    if fields:
        return not is_spaced or any(record.width > 1 for record in head if record.line > header.line)
    return (
        header.width > 1 and len(head) > 1 and not is_spaced and all(map(_NAME.fullmatch, filter(None, header.cells)))
    )


def _listed(entries: list[Entry], file: str, fields: Sequence[str]) -> Iterator[TaskRow]:
    return (TaskRow(f"{file}, line {entry.line}", entry.text) for entry in rules_of(fields).listed(entries, file))


def _under_header(header: TableRow, below: list[TableRow], file: str, rules: FileRules) -> Iterator[TaskRow]:
    names, header_place = header.cells, f"{file}, line {header.line}"
    for name, count in Counter(fold(name) for name in names if name).items():
        if count > 1:
            raise UsageError(f"{header_place}: two columns are called {name!r}. Rename or remove one.")
    rows = list(_task_records(header, below, file, rules))
    _refuse_totals(rows, file)
    blanks = {name: "" for name in names if name in rules.may_be_blank}
    for line, cells, *_ in rows:
        if len(cells) > len(names):
            raise UsageError(
                f"{file}, line {line}: {len(cells)} cells, but the header names {len(names)}. "
                "Name each column, and quote a cell that holds the delimiter."
            )
        # A column with no name, such as the index that pandas writes, is kept under its number.
        task = {names[i] or f"column_{i + 1}": cell for i, cell in enumerate(cells) if cell}
        yield TaskRow(f"{file}, line {line}", blanks | task, header_place)


def _task_records(header: TableRow, below: list[TableRow], file: str, rules: FileRules) -> Iterator[TableRow]:
    """Yield the rows under a header, except comments and the repeats of the header that joined exports have."""
    all_delimited = header.width > 1 and all(r.written > 1 or is_comment(r.text) for r in below)
    for record in below:
        cell = record.cells[-1]
        if record.cells == header.cells:
            if header.width == 1 and rules.may_be_task(cell):
                raise UsageError(f"{file}, line {record.line}: {cell!r} may be the header again, or a task. Remove it.")
        elif record.width > 1 or not is_comment(cell):
            yield record
        elif rules.may_be_task(cell):
            if record.is_quoted:
                yield record
            elif record.written > 1 or not all_delimited:
                raise comment_or_task(f"{file}, line {record.line}")


def _refuse_misspelt_header(head: list[TableRow], file: str, fields: Sequence[str]) -> None:
    """Name the slip in a file that has no header. Its header would otherwise be played as an entry of a list."""
    for record in head:
        cell = record.cells[-1]
        # A lone short word that is merely like a field, as "test" is like "text", is an entry.
        if record.width > 1 or (record is head[0] and (not cell.isalpha() or len(cell) > 8)):
            for name in filter(None, record.cells):
                if field := misspelt(name, fields):
                    raise UsageError(f"{file}, line {record.line}: unknown field {name!r}. Did you mean {field!r}?")


def _refuse_doubtful_header(header: TableRow, below: list[TableRow], file: str, fields: Sequence[str]) -> None:
    """Refuse a task or a title that was taken for the header."""
    names = fields or (*USUAL_HEADINGS, "answer")
    place, named = f"{file}, line {header.line}", _named(header, names)
    if not named and any(map(_NUMBER.fullmatch, header.cells)):
        raise UsageError(f"{place}: this looks like a task. A table needs a header that names its columns.")
    if other := next((record for record in below[:_HEAD] if _named(record, names) > max(named, 1)), None):
        raise UsageError(
            f"{place}: this was read as the header, but line {other.line} looks like it. Remove the rows above that."
        )


def _refuse_rows_above(
    above: list[TableRow], header: TableRow, below: list[TableRow], file: str, fields: Sequence[str]
) -> None:
    """Refuse a task above the header, which sorting a sheet can leave there.

    A row passes for a title if it is narrower than the header, and is set apart or shaped like none of the tasks.
    """
    shapes = {tuple(map(bool, record.cells)) for record in below} if above else set()
    for record in above:
        if not record.may_be_task(rules_of(fields)):
            continue
        set_apart = header.line > above[-1].line + above[-1].text.count("\n") + 1
        is_unlike = tuple(map(bool, record.cells)) not in shapes and (fields or record.written >= len(header.cells))
        if record.width >= header.width or not (set_apart or is_unlike):
            raise UsageError(
                f"{file}, line {record.line}: this looks like a task, but the header is on line {header.line}. "
                "Move the header to the top, or start a title with '# '."
            )


def _refuse_totals(rows: list[TableRow], file: str) -> None:
    """Refuse a last row of sums, which could pass for a task."""
    if len(rows) < 3 or fold(rows[-1].cells[0]).rstrip(":") not in ("total", "totals", "grandtotal", "sum"):
        return
    if any(_is_sum(column, rows) for column in range(len(rows[-1].cells))):
        raise UsageError(f"{file}, line {rows[-1].line}: this looks like a row of totals. Remove it, or move it up.")


def _is_sum(column: int, rows: list[TableRow]) -> bool:
    try:
        *parts, total = (float(row.cells[column]) for row in rows)
    except (ValueError, IndexError):
        return False
    return total != 0 and math.isclose(total, sum(parts))
