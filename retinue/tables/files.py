"""Reads a file's tables, in the format that its name says."""

from pathlib import Path

from retinue.schemas.errors import RetinueError, suggest
from retinue.tables import header, separated
from retinue.tables.table import Declared, Options, Record, Row, Table
from retinue.tables.text import json_lines, text_of

SEPARATED = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm")
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*SEPARATED, *WORKBOOKS, *JSON_LINES)

_NAME_IT = "name the column"


def read(path: Path, options: Options | None = None, declared: Declared | None = None) -> Table:
    """A file's one table, without the empty rows. A row that cannot be read has a `problem`."""
    options, declared, suffix = options or Options(), declared or Declared(), path.suffix.lower()
    if suffix in WORKBOOKS:
        return _chosen_sheet(path, options, declared)
    if options.sheet is not None:
        raise RetinueError(f"{path} is not a workbook, so it has no sheets; leave out --sheet")
    if suffix in JSON_LINES:
        return Table(path, rows=list(json_lines(path, text_of(path, options.encoding))))
    if suffix not in (*SEPARATED, ".txt"):
        raise RetinueError(f"{path} is not named .csv, .tsv, .xlsx or .jsonl; save it as one of those")
    return separated.table_in(path, text_of(path, options.encoding), declared, as_is=options.as_is)


def read_all(path: Path, encoding: str | None = None) -> list[Table]:
    """A table for each sheet of a workbook, or the one table of another file. A hidden sheet has no rows."""
    if path.suffix.lower() not in WORKBOOKS:
        return [read(path, Options(encoding))]
    return [
        _sheet_alone(Table(path, name), records)
        if is_visible
        else Table(path, name, unread=["the whole sheet, which is hidden"])
        for name, (records, is_visible) in _sheets_in(path).items()
        if records
    ]


def _sheet_alone(table: Table, records: list[Record]) -> Table:
    """A sheet that is no table, such as a page of notes, keeps no other sheet from being read."""
    try:
        return header.fill(table, records, Declared(), _NAME_IT)
    except RetinueError as error:
        reason = str(error).removeprefix(table.place).partition(": ")[2]
        return Table(table.path, table.sheet, rows=[Row(records[0].line, problem=reason)])


def _chosen_sheet(path: Path, options: Options, declared: Declared) -> Table:
    """The sheet that is asked for, or else the only visible one that could be meant."""
    sheets, wanted = _sheets_in(path), options.sheet
    if wanted is not None:
        if not (names := [name for name in sheets if name.casefold() == wanted.casefold()]):
            raise RetinueError(f"{path} has no sheet `{wanted}`; {suggest(wanted, sheets)}")
    else:
        names = [name for name, (records, is_visible) in sheets.items() if records and is_visible]
        fitting = [name for name in names if header.declared_header(sheets[name][0], declared) is not None]
        names = fitting or names
    if len(names) > 1:
        listed = ", ".join(f"`{name}`" for name in names)
        raise RetinueError(f"{path} has the sheets {listed}; say which to read, with --sheet")
    if not names:
        return Table(path)
    table = Table(path, names[0])
    if others := [name for name, (records, _) in sheets.items() if records and name != table.sheet]:
        table.unread.append(f"the other sheets: {', '.join(others)}")
    return header.fill(table, sheets[table.sheet][0], declared, _NAME_IT, as_is=options.as_is)


def _sheets_in(path: Path) -> dict[str, tuple[list[Record], bool]]:
    # openpyxl takes a tenth of a second to import, and every worker imports this module.
    from retinue.tables.workbooks import sheets_in

    return sheets_in(path)
