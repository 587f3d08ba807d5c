"""Takes a table's totals out of its rows, so that a sum is never paid as if it were an order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from retinue.tables import numbers
from retinue.tables.table import Cell, Row, Table

_WORDS = (
    r"(?:grand |sub[- ]?|sous-)?totals?|totale|totaal|totalt|razem|celkem|toplam|\w*summe|gesamt\w*|insgesamt"
    "|итого|всего"
)
_CHARACTERS = "[合总總小共総累][计計]|总和|总额|汇总|합계|총계|소계"
# These often mean something else, so they count only beside a sum.
_VAGUE = "sum|som|soma|somme|suma|summa|net|netto|gross|brutto|balance|due|to pay|ergebnis|all"
_NAMES_A_TOTAL = re.compile(rf"\b(?:{_WORDS})\b|{_CHARACTERS}", re.IGNORECASE)
_IS_ONLY_THAT = re.compile(rf"[\s*=-]*(?:{_WORDS}|{_CHARACTERS}|sum)[\s*:：=]*", re.IGNORECASE)
_HINTS_AT_A_TOTAL = re.compile(rf"\b(?:{_VAGUE})\b", re.IGNORECASE)
_LONGEST_LABEL = 40
_CURRENCY = re.compile(r"^[$€£¥￥]\s*|\s*([€元]|[A-Z]{3})$")

_Figures = dict[tuple[str, str], Decimal]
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
        return abs(self.value - figure) <= slack


class _Sums:
    """The sums of all rows so far, and of those since the last total."""

    def __init__(self) -> None:
        self._whole, self.section = (defaultdict[tuple[str, str], _Sum](_Sum) for _ in range(2))

    def add(self, figures: _Figures) -> None:
        for key, figure in figures.items():
            self._whole[key].add(figure)
            self.section[key].add(figure)

    def terms_in(self, figures: _Figures) -> dict[str, int]:
        """For each of a row's columns, how many of the rows above add up to its number. 0 if they do not."""
        terms = dict.fromkeys((column for column, _ in figures), 0)
        for key, figure in figures.items():
            for above in (self._whole[key], self.section[key]):
                terms[key[0]] = max(terms[key[0]], above.terms if above.is_shown_as(figure) else 0)
        return terms


def take_out(table: Table, amounts: Sequence[str]) -> None:
    """Leave out each row that has a word for a total, and whose amounts are all sums of the rows above it.

    A row that has only some of those signs gets a problem. With no `amounts`, any column may hold one.
    """
    readable = [row for row in table.rows if row.data]
    labels = {row.line: found for row in readable if (found := _labels_in(row))}
    last = next((row for row in reversed(readable) if _figures_in(row, amounts or table.columns)), None)
    suspects = [row for row in readable if row.line in labels or row is last]
    columns = amounts or list({name for row in suspects for name, _ in _figures_in(row, table.columns)})
    sums, kept, has_totals = _Sums(), [], False
    for row in table.rows:
        figures = _figures_in(row, columns) if row.data else {}
        if row.line in labels or row is last:
            terms, is_at_the_end = sums.terms_in(figures), last is not None and row.line >= last.line
            own = labels.get(row.line, [])
            is_named = any(_NAMES_A_TOTAL.search(it) or _IS_ONLY_THAT.fullmatch(it) for it in own)
            # One row above may have the same amount by chance.
            if is_named and terms and min(terms.values()) >= (1 if has_totals or is_at_the_end else 2):
                table.left_out[row.line] = "it is the total of the rows above it"
                sums.section.clear()
                has_totals = True
                continue
            is_suspect = any(map(_IS_ONLY_THAT.fullmatch, own)) or (
                is_named and (has_totals or is_at_the_end)
            )
            if is_suspect and (is_at_the_end or figures):
                row = _doubted(row, "it is labelled as a total, and is not the sum of the rows above it")
            elif _is_telling(row, figures, terms, is_named=is_named, is_labelled=bool(own)):
                row = _doubted(row, "it is the sum of the rows above it, so it may be their total")
        sums.add(figures if row.data else {})
        kept.append(row)
    table.rows = kept


def _is_telling(
    row: Row, figures: _Figures, terms: dict[str, int], *, is_named: bool, is_labelled: bool
) -> bool:
    """Whether a row is a sum by more than chance, as 10 + 20 = 30 may well be."""
    if is_named:
        return any(terms.values())
    fewest = min(terms.values(), default=0)
    is_odd = "" in row.data.values() or any(
        len(it.normalize().as_tuple().digits) > 2 for it in figures.values()
    )
    return fewest >= (2 if is_labelled or is_odd else 3)


def _doubted(row: Row, reason: str) -> Row:
    return Row(row.line, problem=f"{reason}; remove it, or if it is data, add --as-is", is_unclear=True)


def _labels_in(row: Row) -> list[str]:
    texts = (_unspaced(it) for it in row.data.values() if isinstance(it, str) and len(it) <= _LONGEST_LABEL)
    return [
        it
        for it in texts
        if (_NAMES_A_TOTAL.search(it) or _HINTS_AT_A_TOTAL.search(it)) and it[-1] not in "?？."
    ]


def _unspaced(label: str) -> str:
    """Chinese labels are often spaced out, as in `合  计`."""
    return label if label.isascii() else re.sub(r"(?<=[\u3400-\u9fff])\s+", "", label)


def _figures_in(row: Row, columns: Sequence[str]) -> _Figures:
    return {
        (name, mark): figure
        for name in columns
        for mark, figure in numbers.readings(_without_currency(row.data[name])).items()
    }


def _without_currency(cell: Cell) -> Cell:
    return _CURRENCY.sub("", cell) if isinstance(cell, str) and len(cell) <= _LONGEST_LABEL else cell
