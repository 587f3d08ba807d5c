"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import Request

from retinue.console.rendering import with_query

Row = TypeVar("Row")


@dataclass(frozen=True)
class Paging:
    request: Request
    size: int
    parameter: str = "page"
    """A page with several lists has a query parameter for each."""

    @property
    def number(self) -> int:
        given = self.request.query_params.get(self.parameter, "")
        return max(int(given), 1) if given.isdecimal() and len(given) < 8 else 1

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def url(self, step: int) -> str:
        return with_query(self.request, **{self.parameter: self.number + step})

    def of_all(self, rows: Sequence[Row]) -> "Page[Row]":
        return self.of(rows[self.offset : self.offset + self.size], len(rows))

    def of(self, rows: Sequence[Row], total: int | None) -> "Page[Row]":
        """If the total is not known, `rows` has one too many when there is a further page."""
        has_more = len(rows) > self.size if total is None else self.offset + self.size < total
        previous, following = self.url(-1) if self.number > 1 else "", self.url(1) if has_more else ""
        return Page(rows[: self.size], self.offset + 1, total, previous, following)


@dataclass(frozen=True)
class Page(Generic[Row]):
    rows: Sequence[Row]
    first: int
    total: int | None
    previous: str
    following: str
