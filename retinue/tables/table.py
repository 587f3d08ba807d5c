"""What a file of rows is read into, and what a caller can say about the file beforehand."""

import re
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from retinue.schemas.errors import clip

Cell = str | int | float | bool | date | time | timedelta
"""Only a workbook has cells that are not text. An empty cell is an empty text."""

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]


class Ambiguous(ValueError):
    """A cell could mean two things, and the rest of its column does not say which."""


@dataclass(frozen=True)
class Options:
    """What a user can say about a file that does not say it itself."""

    encoding: str | None = None
    sheet: str | None = None
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    as_is: bool = False
    """Rows that look like totals or headers are data, and cells of several lines are meant."""


@dataclass(frozen=True)
class Declared:
    """The columns that the caller looks for, as `column_name` spells them."""

    required: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()


@dataclass(slots=True)
class Record:
    """A row before the header is known. It has no empty cells at its end."""

    line: int
    cells: list[Cell]
    problem: str = ""
    empty_at_end: int = 0
    is_unclear: bool = False

    @property
    def shown(self) -> str:
        return clip(", ".join(str(cell) for cell in self.cells if cell != ""), 60)


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    data: Any = None
    """A table's row maps each column's name to a `Cell`. A JSON line is whatever it holds."""
    problem: str = ""
    """Why the row cannot be read."""
    is_unclear: bool = False
    """The problem is in how to read the file, and not in one value, so other rows may be misread too."""


@dataclass
class Table:
    path: Path
    sheet: str = ""
    columns: list[str] = field(default_factory=list)
    """JSON Lines have none."""
    rows: list[Row] = field(default_factory=list)
    left_out: dict[int, str] = field(default_factory=dict)
    """The lines that are not data, such as a title, and why. Empty lines are not listed."""
    unread: list[str] = field(default_factory=list)
    """The columns and sheets that are left out, and why."""
    remarks: list[str] = field(default_factory=list)
    """Whatever else the user should know about how the file was read."""

    @property
    def place(self) -> str:
        return f"{self.path}[{self.sheet}]" if self.sheet else str(self.path)


def column_name(name: str) -> str:
    """Normalise a column's name, so that `Order ID`, `order-id` and `order_id` are equal."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def as_json(cell: Cell) -> Any:
    """A workbook's dates, times and durations become ISO 8601."""
    return to_jsonable_python(cell) if isinstance(cell, date | time | timedelta) else cell


def record_of(line: int, cells: list[Cell], problem: str = "") -> Record:
    width = len(cells)
    while cells and cells[-1] == "":
        cells.pop()
    return Record(line, cells, problem, width - len(cells))
