"""Reads CSV and TSV: finds the separator, and splits the text into records."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from retinue.schemas.limits import DATA_FILE_BYTES
from retinue.tables import header
from retinue.tables.table import Cell, Declared, Record, Table, record_of

_SEPARATORS = ",;\t|"
# No text holds this one, so each line is then one cell.
_NONE = "\x1f"
# As a table is copied out of a chat with a model.
_FENCED = re.compile(r"```\w*\n(.*\n)```\s*", re.DOTALL)
_SAMPLE_CHARACTERS = 200_000


def table_in(path: Path, text: str, declared: Declared) -> Table:
    csv.field_size_limit(DATA_FILE_BYTES)
    if fenced := _FENCED.fullmatch(text):
        text = f"\n{fenced[1]}"
    if hint := re.match(r'"?sep=(.)"?\n', text):
        text, separator = text[hint.end() - 1 :], hint[1]
    else:
        separator = _separator_of(text[:_SAMPLE_CHARACTERS], declared)
    remedy = f"put quotes around text that holds `{separator}`, or name the column"
    table = header.fill(Table(path), list(_records(text, separator)), declared, remedy)
    if long := [row.line for row in table.rows if row.data and any("\n" in it for it in row.data.values())]:
        table.remarks.append(
            f"Rows with a cell of several lines: {len(long):,}. The first is at line {long[0]}."
        )
    return table


def _records(text: str, separator: str) -> Iterator[Record]:
    """The records that are not empty. After one that cannot be parsed, parsing starts again at the next line."""
    source, line = io.StringIO(text), 1
    while (start := source.tell()) < len(text):
        reader = csv.reader(
            iter(source.readline, ""), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            cells: list[Cell] = [cell.strip() for cell in next(reader)]
            problem, lines = "", reader.line_num
        except csv.Error:
            source.seek(start)
            cells, lines = [cell.strip() for cell in source.readline().split(separator)], 1
            # Much TSV is written with no quoting at all.
            problem = "" if separator == "\t" else "a quote is never closed, or its cell goes on after it"
        if lines > 1 and _swallows_rows(text[start : source.tell()], separator, len(cells)):
            problem = (
                f"a quote joins the lines {line} to {line + lines - 1} into one row, and they look like "
                "several; remove the quote, or if the cell is meant so, save the file as .xlsx"
            )
        if (record := record_of(line, cells, problem)).cells:
            yield record
        line += lines


def _swallows_rows(source: str, separator: str, width: int) -> bool:
    """Whether a cell of several lines has begun with a stray quote, and ended with another such as that of `27"`.

    Its lines then have as many separators each as a whole row. In prose, a space follows a comma.
    """
    if separator == _NONE:
        return False
    lines = [line for line in source.split("\n") if line.strip()]
    is_spaced = re.match(rf'[^"]*{re.escape(separator)} ', lines[0])
    pattern = re.compile(re.escape(separator) + ("" if is_spaced or separator == "\t" else "(?! )"))
    first, *rest = [len(pattern.findall(line)) + 1 for line in lines]
    if first < max(width, 2) or not rest:
        return False
    whole = rest.count(first)
    if first > 2:
        return whole * 2 >= len(rest)
    # With two columns, one separator in a line proves little.
    return whole == len(rest) and (whole > 1 or bool(re.search(r'\d"', lines[-1])))


def _separator_of(text: str, declared: Declared) -> str:
    """The separator under which a row has the declared columns, or else the one that gives the evenest rows."""
    samples = {it: list(islice(_records(text, it), header.SEARCHED_ROWS)) for it in _SEPARATORS}
    headers = {
        separator: sample[place]
        for separator, sample in samples.items()
        if (place := header.declared_header(sample, declared)) is not None
    }
    if headers:
        best = max(headers, key=lambda it: (header.declared_in(headers[it], declared), _width(headers[it])))
        return best if _width(headers[best]) > 1 else _NONE

    def fit(separator: str) -> tuple[float, int]:
        if not (sample := samples[separator]):
            return 0, 0
        start = header.undeclared_header(sample)
        width = len(sample[start].cells)
        fitting = sum(1 < len(it.cells) <= width and not it.problem for it in sample[start:])
        return (fitting / len(sample), width) if width > 1 else (0, 0)

    best, first = max(_SEPARATORS, key=fit), text.strip().partition("\n")[0].strip('" ')
    if first.casefold() in header.USUAL_NAMES:
        return _NONE
    # One column, saved with an empty one beside it.
    trailing = next((it for it in _SEPARATORS if first.endswith(it)), _NONE)
    return best if fit(best)[0] else trailing


def _width(record: Record) -> int:
    return len(record.cells) + record.empty_at_end
