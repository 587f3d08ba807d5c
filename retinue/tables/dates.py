"""Reads dates by their whole column, since `01/02/2026` is in February beside `31/01/2026`."""

import re
from collections.abc import Iterable
from datetime import date, datetime, time

from retinue.schemas.errors import clip
from retinue.tables.table import Ambiguous, Cell, DateOrder

_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
# `calendar` would give the names of the process's locale.
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name: number for number, month in enumerate(_MONTHS.split(), 1) for name in (month, month[:3], month[:4])
}
_PART = r"(\d{1,4}|[A-Za-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"{_PART}[-/.年, ]{{1,2}}{_PART}[-/.月, ]{{1,2}}(\d{{1,4}})[日.]?"
    r"(?:(?:,? |T)(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?)"
    r"(?: ?(?P<half>[AaPp])[Mm])? ?(?P<zone>Z|[-+]\d\d:?\d\d)?)?"
)


def readings(cell: str) -> dict[DateOrder, datetime]:
    """What a cell means under each order with which it is a date."""
    if re.fullmatch(r"(19|20)\d{6}", cell):
        cell = f"{cell[:4]}-{cell[4:6]}-{cell[6:]}"
    if not (parts := _DATE.fullmatch(cell.replace("\u202f", " "))):
        return {}
    found = {}
    for order in _ORDERS:
        year, month, day = (parts[order.index(letter) + 1] for letter in "ymd")
        try:
            if len(year) in (2, 4) and len(day) <= 2:
                # As POSIX has it, a year of two digits is between 1969 and 2068.
                full_year = int(year) + (0 if len(year) == 4 else 1900 if int(year) > 68 else 2000)
                day_only = date(full_year, _MONTH_NUMBERS.get(month.lower()) or int(month), int(day))
                found[order] = datetime.combine(day_only, _time_in(parts))
        except ValueError:
            continue
    return found


def _time_in(parts: re.Match[str]) -> time:
    if not parts["time"]:
        return time()
    hour, _, rest = parts["time"].partition(":")
    if parts["half"] and int(hour) > 12:
        raise ValueError(hour)
    hours = int(hour) % 12 + 12 * (parts["half"] in "Pp") if parts["half"] else int(hour)
    return time.fromisoformat(f"{hours:02}:{rest}{parts['zone'] or ''}")


class DateColumn:
    def __init__(self, cells: Iterable[Cell], stated: DateOrder | None, *, has_time: bool = False) -> None:
        """`stated` is the user's word on the order. Without it, the order is one that fits every cell."""
        self._stated, self._has_time = stated, has_time
        self._orders, self._is_needed = set(_ORDERS), False
        for cell in cells:
            # A cell that starts with its year or spells its month says nothing about the others.
            if isinstance(cell, str) and not _is_plain(cell) and (found := readings(cell)):
                self._orders &= found.keys()
                self._is_needed = True

    @property
    def order(self) -> DateOrder | None:
        if self._stated or not self._is_needed:
            return self._stated
        return next(iter(self._orders)) if len(self._orders) == 1 else None

    def read(self, cell: Cell) -> str:
        """The date in ISO 8601."""
        if self._has_time and isinstance(cell, str) and re.match(r"\d{4}-\d\d-\d\d", cell):
            return cell
        if isinstance(cell, date):
            moment = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
        elif not (isinstance(cell, str) and (found := readings(cell))):
            raise ValueError(f"is {clip(str(cell), 40)}, which is not a date; write it as 2026-12-31")
        else:
            moment = self._choose(cell, found)
        if self._has_time:
            return moment.isoformat()
        if moment.time() != time():
            raise ValueError(f"is {cell}, which has a time of day, and the team takes only a date")
        return moment.date().isoformat()

    def _choose(self, cell: str, found: dict[DateOrder, datetime]) -> datetime:
        if _is_plain(cell):
            return next(iter(found.values()))
        if self._stated:
            if self._stated not in found:
                raise Ambiguous(f"is {cell}, which is not a date in the order of --dates {self._stated}")
            return found[self._stated]
        possible = {order: it for order, it in found.items() if order in self._orders} or found
        if len(meanings := sorted(set(possible.values()))) == 1:
            return meanings[0]
        listed = " or ".join(moment.date().isoformat() for moment in meanings)
        options = " or ".join(f"--dates {order}" for order in possible)
        raise Ambiguous(f"is {cell}, which may be {listed}; say which with {options}")


def _is_plain(cell: str) -> bool:
    """Whether a date has a year of four digits, and either starts with it or spells its month."""
    return bool(
        re.match(r"\d{4}", cell) or (re.search(r"[A-Za-z]{3}", cell) and re.search(r"\b\d{4}\b", cell))
    )
