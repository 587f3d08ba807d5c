"""Takes a table's totals out of its rows, so that a sum is never paid as if it were an order."""

import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from retinue.tables import numbers
from retinue.tables.table import Cell, Row, Table

_WORDS = (
    r"(?:grand |sub[- ]?|sous-|running )?totals?|sum|totale|totaal|totalt|som|soma|somme|suma|summa|razem|celkem"
    "|toplam|(?:gesamt|zwischen|end)?summe|gesamt(?:betrag|ergebnis)?|insgesamt|ergebnis|итого|всего"
    "|[合总總小共総][计計]|总和|总额|汇总|합계|총계|소계"
)
_LABEL = re.compile(rf"\W*(?:{_WORDS})\W*", re.IGNORECASE)
_LABELLED = re.compile(rf"(?:^|\W)(?:{_WORDS})(?:\W|$)", re.IGNORECASE)
_LONGEST_LABEL = 60
_CURRENCY = re.compile(r"^[$€£¥￥]\s*|\s*([€元]|[A-Z]{3})$")

Figures = dict[tuple[str, str], Decimal]
"""A row's numbers, by column and decimal mark."""


@dataclass
class _Sum:
    value: Decimal = Decimal(0)
    terms: int = 0

    def add(self, figure: Decimal) -> None:
        self.value += figure
        self.terms += figure != 0

    def is_shown_as(self, figure: Decimal) -> bool:
        """A spreadsheet adds before it rounds, so each term may be off by half of its last digit."""
        places = -int(figure.as_tuple().exponent)
        slack = Decimal(self.terms) / 2 / 10**places if places > 0 else 0
        return self.terms > 0 and abs(self.value - figure) <= slack


def take_out(table: Table) -> None:
    """Leave out each row that is labelled as a total and is the sum of the rows above it.

    A row for which only one of the two holds may be a total or data, so it gets a problem.
    """
    readable = [row for row in table.rows if row.data]
    last = next((row for row in reversed(readable) if _figures_in(row, table.columns)), None)
    labelled = {row.line for row in readable if any(map(_mentions_total, row.data.values()))}
    suspects = [row for row in readable if row.line in labelled or row is last]
    columns = list({name for row in suspects for name, _ in _figures_in(row, table.columns)})
    whole, section = (defaultdict[tuple[str, str], _Sum](_Sum) for _ in range(2))
    kept = []
    for row in table.rows:
        figures = _figures_in(row, columns) if row.data else {}
        if figures and (row.line in labelled or row is last):
            sums = [(it[key], figure) for key, figure in figures.items() for it in (whole, section)]
            sums = [(above, figure) for above, figure in sums if above.is_shown_as(figure)]
            if sums and row.line in labelled and (_starts_with_label(row) or _is_telling(sums, terms=2)):
                table.left_out[row.line] = "it is the total of the rows above it"
                section.clear()
                continue
            if problem := _doubt_about(row, is_sum=_is_telling(sums, terms=3)):
                row, figures = Row(row.line, problem=f"{problem}; remove it, or add --keep-totals"), {}
        for key, figure in figures.items():
            whole[key].add(figure)
            section[key].add(figure)
        kept.append(row)
    table.rows = kept


def _doubt_about(row: Row, *, is_sum: bool) -> str:
    if _starts_with_label(row):
        return "it is labelled as a total, and is not the sum of the rows above it"
    return "it is the sum of the rows above it, so it may be their total" if is_sum else ""


def _is_telling(sums: list[tuple[_Sum, Decimal]], terms: int) -> bool:
    """Whether a sum is unlikely to be chance, as 1 + 2 = 3 and 100 + 200 + 300 = 600 may well be."""
    return any(
        above.terms >= terms and len(figure.normalize().as_tuple().digits) >= terms for above, figure in sums
    )


def _starts_with_label(row: Row) -> bool:
    first = next(
        (cell for cell in row.data.values() if isinstance(cell, str) and not _is_blank_or_figure(cell)), ""
    )
    return len(first) <= _LONGEST_LABEL and bool(_LABEL.fullmatch(_unspaced(first)))


def _is_blank_or_figure(cell: str) -> bool:
    return not any(map(str.isalpha, cell))


def _mentions_total(cell: Cell) -> bool:
    return isinstance(cell, str) and len(cell) <= _LONGEST_LABEL and bool(_LABELLED.search(_unspaced(cell)))


def _unspaced(label: str) -> str:
    """Chinese labels are often spaced out, as in `合  计`."""
    return label if label.isascii() else re.sub(r"(?<=[\u3400-\u9fff])\s+", "", label)


def _figures_in(row: Row, columns: list[str]) -> Figures:
    return {
        (name, mark): figure
        for name in columns
        for mark, figure in numbers.readings(_without_currency(row.data[name])).items()
    }


def _without_currency(cell: Cell) -> Cell:
    return _CURRENCY.sub("", cell) if isinstance(cell, str) and len(cell) <= _LONGEST_LABEL else cell
