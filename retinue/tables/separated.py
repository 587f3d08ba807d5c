"""Reads CSV and TSV: finds the separator, and splits the text into records."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import DATA_FILE_BYTES
from retinue.tables import header
from retinue.tables.table import Cell, Declared, Record, Table, column_name, record_of

_SEPARATORS = ",;\t|"
# No text holds this one, so each line is then one cell.
_NONE = "\x1f"
# As a table is copied out of a chat with a model.
_FENCED = re.compile(r"```\w*\n(.*\n)```\s*", re.DOTALL)
_SAMPLE_CHARACTERS = 200_000


def table_in(path: Path, text: str, declared: Declared, *, as_is: bool) -> Table:
    csv.field_size_limit(DATA_FILE_BYTES)
    if fenced := _FENCED.fullmatch(text):
        text = f"\n{fenced[1]}"
    if hint := re.match(r'"?sep=(.)"?\n', text):
        text, separator = text[hint.end() - 1 :], hint[1]
    else:
        separator = _separator_of(text[:_SAMPLE_CHARACTERS], declared)
    remedy = f"put quotes around text that holds `{separator}`, or name the column"
    try:
        table = header.fill(
            Table(path), list(_records(text, separator, as_is=as_is)), declared, remedy, as_is=as_is
        )
    except _TooManyQuotes as error:
        raise RetinueError(f"{path}:{error}: too many quotes are never closed; save the file again") from None
    if long := [row.line for row in table.rows if row.data and any("\n" in it for it in row.data.values())]:
        table.remarks.append(
            f"Rows with a cell of several lines: {len(long):,}. The first is at line {long[0]}."
        )
    return table


class _TooManyQuotes(Exception):
    pass


def _records(text: str, separator: str, *, as_is: bool = True) -> Iterator[Record]:
    """The records that are not empty. After one that cannot be parsed, parsing starts again at the next line."""
    source, line, read_twice = io.StringIO(text), 1, 0
    while (start := source.tell()) < len(text):
        reader = csv.reader(
            iter(source.readline, ""), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            cells: list[Cell] = [cell.strip() for cell in next(reader)]
            problem, lines = "", reader.line_num
        except csv.Error:
            if (read_twice := read_twice + source.tell() - start) > 100 * len(text):
                raise _TooManyQuotes(line) from None
            source.seek(start)
            cells, lines = [cell.strip() for cell in source.readline().split(separator)], 1
            # Much TSV is written with no quoting at all.
            problem = "" if separator == "\t" else "a quote is never closed, or its cell goes on after it"
        if (
            lines > 1
            and not as_is
            and any(_swallows_rows(str(cell), separator, len(cells)) for cell in cells)
        ):
            problem = (
                f"a quote joins the lines {line} to {line + lines - 1} into one row, and they look like "
                "several; remove the quote, or if the cell is meant so, add --as-is"
            )
        if (record := record_of(line, cells, problem)).cells:
            record.is_unclear = bool(problem)
            yield record
        line += lines


def _swallows_rows(cell: str, separator: str, width: int) -> bool:
    """Whether a cell of several lines has begun with a stray quote, and ended with another such as that of `27"`.

    It then holds about a row's separators for each line. In prose, a comma has a space or three digits after it.
    """
    if not (breaks := len(re.findall(r"\n+", cell))):
        return False
    inside = len(re.findall(r",(?! |\d{3}\b)" if separator == "," else re.escape(separator), cell))
    if width > 2:
        return inside >= max(width - 1, breaks * (width - 1) / 2)
    # With so few columns, separators prove little.
    return inside >= breaks * (width - 1) and (cell[-1].isdigit() or inside > 1)


def _separator_of(text: str, declared: Declared) -> str:
    """The separator under which a row has the declared columns, or else the one that gives the evenest rows."""
    samples = {it: list(islice(_records(text, it), header.SEARCHED_ROWS)) for it in _SEPARATORS}
    headers = {
        separator: sample[place]
        for separator, sample in samples.items()
        if (place := header.declared_header(sample, declared)) is not None
    }
    if headers:
        # Under a wrong separator, a title that is a column's name is all that matches.
        first_line = min(record.line for record in headers.values())
        best = max(headers, key=lambda it: (headers[it].line <= first_line + 2, _width(headers[it])))
        return best if _width(headers[best]) > 1 else _NONE

    def fit(separator: str) -> tuple[float, int]:
        if not (sample := samples[separator]):
            return 0, 0
        start = header.undeclared_header(sample, declared)
        width = len(sample[start].cells)
        fitting = sum(1 < len(it.cells) <= width and not it.problem for it in sample[start:])
        return (fitting / len(sample), width) if width > 1 else (0, 0)

    best, first = max(_SEPARATORS, key=fit), text.strip().partition("\n")[0].strip('" ')
    if column_name(first) in header.USUAL_NAMES | declared.optional:
        return _NONE
    # One column, saved with an empty one beside it.
    trailing = next((it for it in _SEPARATORS if first.endswith(it)), _NONE)
    return best if fit(best)[0] else trailing


def _width(record: Record) -> int:
    return len(record.cells) + record.empty_at_end
