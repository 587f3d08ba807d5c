"""One report for the terminal and for HTML: a verdict, tables, and perhaps a plot."""

from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]
    note: str = ""
    is_detail: bool = False
    """The table is too long for a terminal, so only the HTML has it."""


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

    def save(self, path: Path) -> None:
        pages = Environment(
            loader=PackageLoader("retinue.trials", "."), autoescape=True, undefined=StrictUndefined
        )
        path.write_text(pages.get_template("report.html").render(report=self), encoding="utf-8")
