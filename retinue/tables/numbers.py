"""Reads numbers by their whole column, since `2.500` is 2.5 beside `0.25` and 2,500 beside `19,99`."""

import re
from collections.abc import Iterable
from decimal import Decimal

from retinue.schemas.errors import clip
from retinue.schemas.values import exact_json
from retinue.tables.table import Ambiguous, Cell, DecimalMark

MARKS: dict[DecimalMark, str] = {".": "point", ",": "comma"}

_SPACES = " '’\xa0\u202f\u2009"
_FULL_WIDTH = str.maketrans("．，－＋", ".,-+")
_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[-+−]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{group}{_SPACES}])\d{{3}}(?:(?P=group)\d{{3}})*"
        # India groups by twos, above the thousands.
        rf"|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}})"
        rf"(?:[{mark}](?P<part>\d+))?(?<=\d)(?P<power>[eE][-+]?\d{{1,2}})?"
    )
    for mark, group in ((".", ","), (",", "."))
}
# A spreadsheet shows a number of 12 digits or more in this way, and saves it as it shows it.
_ROUNDED = re.compile(r"\d([.,]\d{1,14})?E\+(1[1-9]|[2-9]\d)")


def refuse_rounded(cell: str) -> None:
    if _ROUNDED.fullmatch(cell):
        raise ValueError(f"is {cell}: a spreadsheet has dropped its digits; format the column as text")


def readings(cell: Cell) -> dict[DecimalMark, Decimal]:
    """What a cell is worth under each decimal mark with which it is a number."""
    if type(cell) in (int, float):
        return dict.fromkeys(MARKS, Decimal(str(cell)))
    if not isinstance(cell, str) or len(cell) > 400:
        return {}
    found, cell = {}, cell.translate(_FULL_WIDTH)
    for mark in MARKS:
        if parts := _PATTERNS[mark].fullmatch(cell):
            sign, whole = "-" * (parts["sign"] in ("-", "−")), re.sub(r"\D", "", parts["whole"]) or "0"
            part = f".{parts['part']}" if parts["part"] else ""
            found[mark] = Decimal(f"{sign}{whole}{part}{parts['power'] or ''}")
    return found


class NumberColumn:
    def __init__(self, cells: Iterable[Cell], stated: DecimalMark | None, *, is_whole: bool = False) -> None:
        """`stated` is the user's word on the decimal mark. Without it, the cells that allow only one say which."""
        self._stated = stated
        self._seen: dict[DecimalMark, str] = {}
        self._by_wholeness: set[DecimalMark] = set()
        settled = unsettled = 0
        for cell in cells:
            if isinstance(cell, str) and not cell.isdecimal():
                if len(found := readings(cell)) == 1:
                    self._seen.setdefault(next(iter(found)), cell)
                    settled += 1
                elif is_whole and len(whole := _whole_ones(found)) == 1:
                    self._by_wholeness |= whole.keys()
                else:
                    unsettled += len(set(found.values())) > 1
        # One cell may be a typing error, and must not rescale several others.
        if settled == 1 and unsettled > 1:
            self._seen = {}

    @property
    def mark(self) -> DecimalMark | None:
        """The column's decimal mark, unless it has none or both."""
        marks = list(self._seen or self._by_wholeness)
        return self._stated or (marks[0] if len(marks) == 1 else None)

    def read(self, cell: Cell) -> int | float:
        if isinstance(cell, str):
            refuse_rounded(cell)
        if not (found := readings(cell)):
            raise ValueError(f"is {clip(str(cell), 40)}, which is not a plain number")
        if (mark := self.mark) is not None:
            if mark not in found:
                raise Ambiguous(f"is {cell}, and --decimal says that the decimal mark is a {MARKS[mark]}")
            number = found[mark]
        elif len(values := set(found.values())) == 1:
            number = values.pop()
        else:
            raise Ambiguous(self._two_meanings(cell, found))
        try:
            plain = str(int(number)) if number == number.to_integral_value() else str(number)
            return exact_json.loads(plain)  # type: ignore[no-any-return]
        except exact_json.Inexact:
            raise ValueError(f"is {clip(str(cell), 40)}, which has too many digits to keep exactly") from None

    def _two_meanings(self, cell: Cell, found: dict[DecimalMark, Decimal]) -> str:
        meanings = " or ".join(f"{number.normalize():f}" for number in sorted(found.values()))
        if self._seen:
            both = " and ".join(self._seen.values())
            return f"is {cell}, which may be {meanings}, and the column has both {both}; write all one way"
        return f"is {cell}, which may be {meanings}; say which with --decimal point or --decimal comma"


def _whole_ones(found: dict[DecimalMark, Decimal]) -> dict[DecimalMark, Decimal]:
    return {mark: number for mark, number in found.items() if number == number.to_integral_value()}
