"""Prints and saves the reports of `eval` and `stress`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retinue.cli.output import (
    print_json,
    print_rows,
    print_text,
    say,
)

if TYPE_CHECKING:
    from retinue.trials.report import Report


Html = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Where to write the HTML report. Default: ID.html."),
]


def check_report(path: Path | None) -> None:
    from retinue.schemas.errors import RetinueError

    if path is not None and not (path.parent.is_dir() and path.suffix.lower() in (".html", ".htm")):
        raise RetinueError(f"the report {path} needs a folder that exists, and a name that ends in .html")


def show(report: "Report", path: Path, data: object | None) -> None:
    from retinue.links import Links
    from retinue.settings import Settings

    if data is not None:
        print_json(data)
    else:
        for table in (table for table in report.tables if table.rows and not table.is_detail):
            print_text(table.title)
            print_rows(table.rows, empty="")
            print_text(f"{table.note}\n")
        print_text("\n".join(report.verdict))
    report.save(path, Links(Settings.from_environment()).for_task)
    say(f"The report is in {path}.")
