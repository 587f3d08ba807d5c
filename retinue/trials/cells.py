"""Gives a table's cells the types that a schema asks for, and compares a value with a cell."""

from collections.abc import Sequence
from typing import Any

from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import as_text
from retinue.tables import Cell, Options
from retinue.tables.dates import DateColumn
from retinue.tables.numbers import MARKS, NumberColumn, refuse_rounded
from retinue.tables.table import Ambiguous, DecimalMark, as_json

_BOOLEANS = dict.fromkeys(["true", "yes", "y", "1", "是", "wahr", "ja", "vrai", "oui"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "否", "falsch", "nein", "faux", "non"], False
)
_ORDERS = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}


class Column:
    """Reads one column's cells. It sees them all first, since one cell may say how to read another."""

    def __init__(self, name: str, cells: Sequence[Cell], schema: JsonSchema | None, options: Options) -> None:
        """`schema` is None for a column that the team does not declare."""
        self._name = name
        self._is_declared = schema is not None
        self._schema = _own_schema(schema or {})
        self._kind = kind_of(self._schema)
        self._numbers, self._dates = None, None
        if self._kind in ("integer", "number"):
            self._numbers = NumberColumn(cells, options.decimal, is_whole=self._kind == "integer")
        elif (format := self._schema.get("format")) in ("date", "date-time"):
            self._dates = DateColumn(cells, options.dates, has_time=format == "date-time")

    @property
    def remark(self) -> str:
        """How the column was read, if there was a choice."""
        if self._numbers and (mark := self._numbers.mark):
            return f"`{self._name}` is read with a decimal {MARKS[mark]}."
        if self._dates and (order := self._dates.order):
            return f"`{self._name}` is read with {_ORDERS[order]}."
        return ""

    def read(self, cell: Cell) -> Any:
        try:
            return self._typed(cell)
        except exact_json.Inexact as error:
            raise ValueError(f"`{self._name}`: {error}") from None
        except ValueError as error:
            raise (Ambiguous if isinstance(error, Ambiguous) else ValueError)(
                f"`{self._name}` {error}"
            ) from None

    def _typed(self, cell: Cell) -> Any:
        if not self._is_declared:
            return as_json(cell)
        if cell == "":
            raise ValueError("is empty")
        if self._numbers:
            return self._numbers.read(cell)
        if self._dates:
            return self._dates.read(cell)
        if not (self._schema or isinstance(cell, str)):
            return as_json(cell)
        text = as_text(as_json(cell))
        refuse_rounded(text)
        if "enum" in self._schema:
            return next((option for option in self._schema["enum"] if is_the_same(option, text)), text)
        if self._kind == "boolean":
            return _BOOLEANS.get(text.casefold(), text)
        if self._kind in ("array", "object") or (not self._schema and text[0] in "{["):
            return self._json_in(text)
        return text

    def _json_in(self, text: str) -> Any:
        try:
            return exact_json.loads_strictly(text)
        except exact_json.Inexact:
            raise
        except ValueError:
            if self._schema:
                raise ValueError('has to be JSON, such as ["a", "b"]') from None
            return text


def kind_of(schema: JsonSchema) -> str | None:
    """The one type that a field has, apart from null."""
    kinds = _own_schema(schema).get("type")
    others = [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "null"]
    return others[0] if len(others) == 1 else None


def _own_schema(schema: Any) -> JsonSchema:
    choices = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    return next((it for it in choices if isinstance(it, dict) and it.get("type") != "null"), {})


def is_the_same(value: Any, expected: Any, decimal: DecimalMark | None = ".") -> bool:
    """Whether a value matches the expected one. Raises `Ambiguous` for a number that needs `decimal`.

    A cell is text, so `TRUE` matches true and `1,50` matches 1.5. A mapping may have further fields.
    """
    if isinstance(expected, str) and isinstance(value, dict | list):
        try:
            expected, decimal = exact_json.loads(expected), "."
        except ValueError:
            return False
    if isinstance(expected, dict) and isinstance(value, dict):
        return all(key in value and is_the_same(value[key], part, decimal) for key, part in expected.items())
    if not isinstance(expected, str):
        return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)
    if isinstance(value, bool):
        return _BOOLEANS.get(expected.casefold()) is value
    if isinstance(value, int | float):
        column = NumberColumn([expected], None)
        try:
            return (column if column.mark else NumberColumn([], decimal)).read(expected) == value
        except Ambiguous:
            raise
        except ValueError:
            return False
    return str("" if value is None else value).strip().casefold() == expected.strip().casefold()
