"""Finds a table's header, and names each row's cells by it.

Where columns are declared, the header is the row that has them. Otherwise it is the first row that is not a
title or a note.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from retinue.schemas.errors import RetinueError
from retinue.tables.table import Cell, Declared, Record, Row, Table, column_name

SEARCHED_ROWS = 50

USUAL_NAMES = frozenset(
    ["text", "input", "question", "message", "ticket", "prompt", "query", "问题", "文本", "内容"]
)
"""The usual names of a table's main column. A first row with one of them is a header, however narrow it is."""

_FIGURE = re.compile(r"[-+]?\d[\d\s:/.,T-]*")
_SPLIT_NUMBER = re.compile(r"[-+]?[\d.]+,\d\d(\d(\.\d+)?)?")
_YEAR = re.compile(r"(19|20)\d\d")
_SENTENCE = re.compile(r".{12}.*\w[.!。]|.{120,}", re.DOTALL)


def names_in(record: Record) -> set[str]:
    return {column_name(cell) for cell in record.cells if isinstance(cell, str)}


def declared_header(records: Sequence[Record], declared: Declared) -> int | None:
    """The index of the first row that has all the required columns. None if none does, or none is required."""
    has_them = [
        bool(declared.required) and declared.required <= names_in(it) for it in records[:SEARCHED_ROWS]
    ]
    if not any(has_them):
        return None
    place = has_them.index(True)
    # A title may be the very name of a column.
    return place + (len(records[place].cells) == 1 and has_them[place + 1 : place + 2] == [True])


def undeclared_header(records: Sequence[Record], declared: Declared) -> int:
    """The index of the first row that is neither a title, with one cell, nor a note."""
    sample = records[:SEARCHED_ROWS]
    widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    for place, record in enumerate(sample):
        filled = [cell for cell in record.cells if cell != ""]
        if len(filled) == 1:
            # pandas leaves the first column unnamed.
            is_header = usual == 1 or (usual == 2 and record.cells[0] == "")
        elif names_in(record) & (USUAL_NAMES | declared.optional):
            is_header = True
        else:
            is_header = len(record.cells) >= usual and not _is_a_label_with_its_value(filled)
        if is_header:
            return place
    return 0


def _is_a_label_with_its_value(cells: list[Cell]) -> bool:
    colons = [str(cell).endswith((":", "：")) for cell in cells]
    return len(cells) == 2 and (_is_figure(cells[1]) or colons == [True, False])


def fill(
    table: Table, records: list[Record], declared: Declared, remedy: str, *, as_is: bool = False
) -> Table:
    """Give a table its columns and rows. `remedy` is for a row that has a cell under no name."""
    if not records:
        return table
    if (place := declared_header(records, declared)) is None:
        place = undeclared_header(records, declared)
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
        if record.problem:
            table.rows.append(Row(record.line, problem=record.problem, is_unclear=record.is_unclear))
            continue
        if len(cells) == len(names) and all(map(_is_named_alike, cells, header.cells)) and not as_is:
            table.left_out[record.line] = "it repeats the header"
            continue
        if len(cells) > len(names) or any(cells[at] != "" for at in unnamed if at < len(cells)):
            problem = f"it has a cell under no column's name; {remedy}"
        elif (
            len(cells) + record.empty_at_end > width > 1
            and not as_is
            and _is_shifted(cells, names, is_even=is_even)
        ):
            problem = f"it has more cells than the header; {remedy}, or add --as-is"
        elif (
            len(cells) > 1
            and names[0]
            and _is_named_alike(cells[0], names[0])
            and not as_is
            and not any(map(_is_figure, cells))
        ):
            problem = (
                "it looks like the header of another table; give each table a file of its own, or add --as-is"
            )
        else:
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            table.rows.append(Row(record.line, dict.fromkeys(table.columns, "") | named))
            continue
        table.rows.append(Row(record.line, problem=problem, is_unclear=True))
    return table


def _is_named_alike(cell: Cell, name: Cell) -> bool:
    return len(str(cell)) <= 2 * len(str(name)) and column_name(str(cell)) == column_name(str(name))


def _is_shifted(cells: list[Cell], names: list[str], *, is_even: bool) -> bool:
    """Whether a separator inside a cell has pushed the rest to the right, so that only empty cells are left over.

    `is_even` says that most rows are no wider than the header. Some programs end every row with a separator.
    """
    has_a_split_number = any(
        _SPLIT_NUMBER.fullmatch(f"{first},{second}") for first, second in pairwise(cells)
    )
    return has_a_split_number or (is_even and len(cells) == len(names))


def _name_first_column(table: Table, names: list[str], below: list[Record]) -> int:
    """Deal with the unnamed column that pandas and R write first. Returns 1 if it is to be left out."""
    cells = [record.cells[0] for record in below if record.cells and record.cells[0] != ""]
    if cells and any(all(str(cell) == str(n) for n, cell in enumerate(cells, start)) for start in (0, 1)):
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
    figures = [cell for cell in header.cells if _is_figure(cell)]
    # A wide table may name its later columns by dates.
    is_doubtful = len(names) <= 2 or _is_figure(header.cells[0]) or any(len(it.cells) > 1 for it in above)
    if is_data or (figures and is_doubtful):
        columns = "the column, `text`" if len(names) == 1 else "the columns"
        raise RetinueError(
            f"{table.place}:{header.line}: this row looks like data; add a first row that names {columns}"
        )


def _is_figure(cell: Cell) -> bool:
    """Whether a cell is a number or a date. A year is not, since it often names a column."""
    return (not isinstance(cell, str) or bool(_FIGURE.fullmatch(cell))) and not _YEAR.fullmatch(str(cell))
