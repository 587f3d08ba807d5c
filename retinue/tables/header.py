"""Finds a table's header, and names each row's cells by it.

Where columns are declared, the header is the row that has them. Otherwise it is the first row that is not a
title or a note.
"""

import re
from collections import Counter
from collections.abc import Sequence

from retinue.schemas.errors import RetinueError
from retinue.tables.table import Cell, Declared, Record, Row, Table, column_name

SEARCHED_ROWS = 50

USUAL_NAMES = frozenset(
    ["text", "input", "question", "message", "ticket", "prompt", "query", "问题", "文本", "内容"]
)
"""The usual names of a table's main column. A first row with one of them is a header, however narrow it is."""

_FIGURE = re.compile(r"[-+]?\d[\d\s:/.,T-]*")
_ROW_NUMBER = re.compile(r"0|[1-9]\d{0,6}")
_SENTENCE = re.compile(r".{12}.*\w[.!。]|.{120,}", re.DOTALL)


def names_in(record: Record) -> set[str]:
    return {column_name(cell) for cell in record.cells if isinstance(cell, str)}


def declared_in(record: Record, declared: Declared) -> int:
    """How many declared columns a row names, or 0 if it lacks a required one."""
    names = names_in(record)
    return len(names & (declared.required | declared.optional)) if declared.required <= names else 0


def declared_header(records: Sequence[Record], declared: Declared) -> int | None:
    """The index of the first row that names the most declared columns, or None if no row has the required ones."""
    counts = [declared_in(record, declared) for record in records[:SEARCHED_ROWS]]
    if not any(counts):
        return None
    place = counts.index(max(counts))
    # A title may be the very name of a column.
    is_title = len(records[place].cells) == 1 and counts[place + 1 : place + 2] == [counts[place]]
    return place + is_title


def undeclared_header(records: Sequence[Record]) -> int:
    """The index of the first row that is neither a title, with one cell, nor a note, with a label and a value."""
    sample = records[:SEARCHED_ROWS]
    widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    for place, record in enumerate(sample):
        filled = [cell for cell in record.cells if cell != ""]
        is_narrow = len(record.cells) < usual
        if len(filled) == 1:
            # pandas leaves the first column unnamed.
            is_header = usual == 1 or (usual == 2 and record.cells[0] == "")
        elif len(filled) == 2 and not names_in(record) & USUAL_NAMES:
            is_header = not (is_narrow or _is_figure(filled[1]) or str(filled[0]).endswith((":", "：")))
        else:
            is_header = True
        if is_header:
            return place
    return 0


def fill(table: Table, records: list[Record], declared: Declared, remedy: str) -> Table:
    """Give a table its columns and rows. `remedy` is for a row that has a cell under no name."""
    if not records:
        return table
    if (place := declared_header(records, declared)) is None:
        place = undeclared_header(records)
        _refuse_data_as_header(table, records[:place], records[place])
    header, below = records[place], records[place + 1 :]
    table.left_out = {it.line: f"it is above the header: {it.shown}" for it in records[:place]}
    names = [str(cell) for cell in header.cells]
    if twice := [name for name, count in Counter(map(column_name, filter(None, names))).items() if count > 1]:
        raise RetinueError(
            f"{table.place}:{header.line}: two columns are named `{twice[0]}`; rename one, or add a header"
        )
    start = 0 if names[0] else _name_first_column(table, names, below)
    table.columns = [name for name in names if name]
    unnamed = [place for place, name in enumerate(names) if not name and place >= start]
    width = len(names) + header.empty_at_end
    is_even = sum(len(it.cells) + it.empty_at_end <= width for it in below) * 2 >= len(below)
    for record in below:
        cells = record.cells
        # A separator inside a cell pushes the rest to the right, and the last of them may be empty.
        is_shifted = is_even and len(cells) == len(names) > 1 and len(cells) + record.empty_at_end > width
        if record.problem:
            table.rows.append(Row(record.line, problem=record.problem))
        elif len(cells) > len(names) or any(cells[at] != "" for at in unnamed if at < len(cells)):
            table.rows.append(Row(record.line, problem=f"it has a cell under no column's name; {remedy}"))
        elif is_shifted:
            table.rows.append(Row(record.line, problem=f"it has more cells than the header; {remedy}"))
        elif cells == header.cells:
            table.left_out[record.line] = "it repeats the header"
        else:
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            table.rows.append(Row(record.line, dict.fromkeys(table.columns, "") | named))
    return table


def _name_first_column(table: Table, names: list[str], below: list[Record]) -> int:
    """Deal with the unnamed column that pandas and R write first. Returns 1 if it is to be left out."""
    cells = [record.cells[0] for record in below if record.cells and record.cells[0] != ""]
    if cells and all(_ROW_NUMBER.fullmatch(str(cell)) for cell in cells):
        table.unread.append("the first column, which has no name and holds only row numbers")
        return 1
    if cells and "index" not in map(column_name, names):
        table.remarks.append("The first column has no name, so it is called `index`.")
        names[0] = "index"
    return 0


def _refuse_data_as_header(table: Table, above: list[Record], header: Record) -> None:
    names = [str(cell) for cell in header.cells]
    if header.problem:
        raise RetinueError(f"{table.place}:{header.line}: {header.problem}")
    if len(names) == 1:
        is_data = len(names[0].split()) > 3 or names[0].endswith(("?", "？", "!", "。"))
    else:
        is_data = any(map(_SENTENCE.fullmatch, names))
    figures = [
        cell for cell in header.cells if _is_figure(cell) and not re.fullmatch(r"(19|20)\d\d", str(cell))
    ]
    is_doubtful = len(names) <= 2 or any(len(record.cells) > 1 for record in above)
    if is_data or (figures and is_doubtful):
        columns = "the column, `text`" if len(names) == 1 else "the columns"
        raise RetinueError(
            f"{table.place}:{header.line}: this row looks like data; add a first row that names {columns}"
        )


def _is_figure(cell: Cell) -> bool:
    return not isinstance(cell, str) or bool(_FIGURE.fullmatch(cell))
