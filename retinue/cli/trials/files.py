"""The options for a file of rows, and the account of how it was read."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from retinue.cli.output import MOST_LISTED, say

if TYPE_CHECKING:
    from retinue.tables import Options, Table

Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The workbook's sheet that has the rows.")]
DecimalMark = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(help="The decimal mark, for a column in which 2.500 could mean two things."),
]
DateOrder = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    typer.Option(help="The order of a date, for a column in which 01/02/2026 could mean two things."),
]
AsIs = Annotated[
    bool,
    typer.Option("--as-is", help="Take every row as data, also one that looks like a total or like several."),
]


def options_of(
    encoding: str | None, sheet: Sheet, decimal: DecimalMark, dates: DateOrder, as_is: bool
) -> "Options":
    from retinue.tables import Options

    return Options(encoding, sheet, None if not decimal else "." if decimal == "point" else ",", dates, as_is)


def say_what_was_read(table: "Table") -> None:
    columns = f", with the columns {', '.join(table.columns)}" if table.columns else ""
    say(f"Read {len(table.rows):,} {'row' if len(table.rows) == 1 else 'rows'} of {table.place}{columns}.")
    for remark in table.remarks:
        say(remark)
    for part in table.unread:
        say(f"Left out {part}.", "yellow")
    for line, reason in sorted(table.left_out.items())[:MOST_LISTED]:
        say(f"{table.place}:{line}: left out, since {reason}", "yellow")
    if lines := sorted(table.left_out)[MOST_LISTED:]:
        say(f"Also left out: the lines {', '.join(map(str, lines))}.", "yellow")
