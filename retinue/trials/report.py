"""One report for the terminal and for HTML: a verdict, tables, and perhaps a plot."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from jinja2 import Environment, PackageLoader, StrictUndefined

_MOST_DETAILS = 500


class TaskLink(str):
    """The text of a cell that, in HTML, leads to a task's page."""

    trace_id: str

    def __new__(cls, text: str, trace_id: str) -> Self:
        link = super().__new__(cls, text)
        link.trace_id = trace_id
        return link


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]
    note: str = ""
    is_detail: bool = False
    """The table is too long for a terminal, so only the HTML has it."""

    @classmethod
    def of_details(cls, title: str, rows: list[dict[str, str]]) -> Self:
        note = f"These are the first {_MOST_DETAILS} of {len(rows):,}." if len(rows) > _MOST_DETAILS else ""
        return cls(title, rows[:_MOST_DETAILS], note, is_detail=True)


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    series: dict[str, list[float]]
    """Each series has a value for x = 1, 2, …"""


@dataclass(frozen=True)
class Report:
    title: str
    verdict: list[str]
    tables: list[Table]
    plots: list[Plot] = field(default_factory=list)

    def save(self, path: Path, url_of: Callable[[str], str]) -> None:
        """`url_of` gives the address of a task's page."""
        pages = Environment(
            loader=PackageLoader("retinue.trials", "."), autoescape=True, undefined=StrictUndefined
        )
        path.write_text(
            pages.get_template("report.html").render(report=self, url_of=url_of), encoding="utf-8"
        )
