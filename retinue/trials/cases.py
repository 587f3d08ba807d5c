"""Turns the rows of a file into tasks' inputs, typed as the team's `input_schema` asks."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from retinue import tables
from retinue.schemas.envelope import TaskRequest
from retinue.schemas.errors import Failure, RetinueError, suggest
from retinue.schemas.secrets import Secrets
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.team import Team
from retinue.teams.validation import mismatch

_BOOLEANS = dict.fromkeys(["true", "yes", "y", "1", "是", "wahr", "vrai"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "否", "falsch", "faux"], False
)
_ROUNDED_BY_EXCEL = re.compile(r"\d[.,]\d+E\+\d\d")
_NUMBER = re.compile(
    r"(?P<whole>[-+]?(?:[1-9]\d{0,2}(?P<group>[., '’\xa0\u202f])\d{3}(?:(?P=group)\d{3})*|\d+))"
    r"(?:(?P<point>[.,])(?P<part>\d+))?"
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年](\d{1,2})[-/.月](\d{1,2})日?(?:[ T]00:00(?::00)?)?")


@dataclass(frozen=True)
class Case:
    line: int
    input: Any = None
    expected: Any = None
    problem: str = ""
    identity: Any = None
    """What identifies the row in a later run: its declared fields, or else those that are filled in."""
    secrets: Secrets | None = None


def cases_in(
    path: Path,
    team: Team,
    *,
    encoding: str | None = None,
    column: str | None = None,
    expected: str | None = None,
    are_scored: bool = False,
) -> list[Case]:
    """Read a file's cases.

    `column` holds the whole input, and `expected` is taken out of each row. A bad row has a `problem`.
    """
    rows = tables.rows_of(path, encoding)
    if not rows:
        raise RetinueError(f"{path} has no rows below its header")
    schema = team.input_json_schema
    if are_scored and expected is None and isinstance(rows[0].data, dict):
        expected = next((name for name in rows[0].data if tables.column_name(name) == "expected"), None)
    reader = _Reader(schema, column, expected, is_table=path.suffix.lower() not in tables.JSON_LINES)
    if reader.is_table and (first := next((row for row in rows if not row.problem), None)):
        try:
            reader.check_columns(first.data)
        except ValueError as error:
            raise RetinueError(f"{path}: {error}") from None
    return [reader.case_of(row) for row in rows]


@dataclass(frozen=True)
class _Reader:
    schema: JsonSchema
    column: str | None
    expected: str | None
    is_table: bool

    def check_columns(self, cells: dict[str, Any]) -> None:
        """Report a fault that every row would have once, before any row runs."""
        rest, _ = self._without_expected(dict.fromkeys(cells, "-"))
        if self._input_column(rest) is None:
            for name in self.schema.get("required", ()):
                _find(name, rest, "the team needs")

    def case_of(self, row: tables.Row) -> Case:
        if row.problem:
            return Case(row.line, problem=row.problem)
        try:
            given, expected = self._without_expected(row.data)
            if isinstance(given, dict) and (name := self._input_column(given)) is not None:
                given = _parse_cell(name, given[name], self.schema) if self.is_table else given[name]
            elif self.is_table:
                given = self._fields_of(given)
            TaskRequest(input=given).within_limits()
            if reason := mismatch(given, self.schema):
                raise ValueError(reason)
        except (ValueError, OverflowError, Failure) as error:
            return Case(row.line, problem=str(error))
        declared = self.schema.get("properties")
        kept = (
            {key: value for key, value in given.items() if value != "" and (not declared or key in declared)}
            if isinstance(given, dict)
            else None
        )
        return Case(row.line, given, expected, identity=kept)

    def _without_expected(self, row: Any) -> tuple[Any, Any]:
        if self.expected is None:
            return row, None
        name = _find(self.expected, row if isinstance(row, dict) else {}, "the answer to expect is in")
        if self.is_table and not row[name]:
            raise ValueError(f"`{name}` is empty")
        return {key: value for key, value in row.items() if key != name}, row[name]

    def _input_column(self, cells: dict[str, Any]) -> str | None:
        """The column that holds the whole input, or None if the cells are the input's fields."""
        if self.column is not None:
            return _find(self.column, cells, "--column names")
        named = {tables.column_name(name): name for name in cells}
        fields = self.schema.get("properties", {})
        if "input" in named and "input" not in fields:
            return named["input"]
        if self.schema.get("type", "object") == "object":
            return None
        if len(cells) == 1 or "text" in named:
            return named.get("text", next(iter(cells)))
        raise ValueError(f"the team takes one value; say which of {', '.join(cells)} it is, with --column")

    def _fields_of(self, cells: dict[str, str]) -> dict[str, Any]:
        schemas = self.schema.get("properties", {})
        spelling = {tables.column_name(name): name for name in schemas}
        fields = {spelling.get(tables.column_name(name), name): cell for name, cell in cells.items()}
        return {
            name: _parse_cell(name, cell, schemas[name]) if name in schemas else cell
            for name, cell in fields.items()
            if cell or name in self.schema.get("required", ()) or name not in schemas
        }


def _find(name: str, columns: Collection[str], why: str) -> str:
    found = next(
        (column for column in columns if tables.column_name(column) == tables.column_name(name)), None
    )
    if found is None:
        raise ValueError(f"{why} a column `{name}`, and there is none; {suggest(name, columns, 'add it')}")
    return found


def _parse_cell(name: str, cell: str, schema: JsonSchema) -> Any:
    schema = schema.get("anyOf", [schema])[0]
    kind = schema.get("type")
    if not cell:
        raise ValueError(f"`{name}` is empty")
    if "enum" in schema:
        return next((option for option in schema["enum"] if is_the_same(option, cell)), cell)
    if _ROUNDED_BY_EXCEL.fullmatch(cell) and kind in ("string", "integer"):
        raise ValueError(
            f"`{name}` is {cell}: a spreadsheet has dropped its digits; format the column as text"
        )
    if schema.get("format") == "date":
        if not (date := _YEAR_FIRST.fullmatch(cell)):
            raise ValueError(
                f"`{name}` is {cell}, which may have the day or the month first; write 2026-12-31"
            )
        return f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}"
    if kind in ("integer", "number"):
        return _parse_number(name, cell, whole=kind == "integer")
    if kind == "boolean":
        return _BOOLEANS.get(cell.casefold(), cell)
    if kind in ("array", "object") or (not schema and cell[0] in "{["):
        try:
            return orjson.loads(cell)
        except orjson.JSONDecodeError:
            if schema:
                raise ValueError(f'`{name}` has to be JSON, such as ["a", "b"]') from None
    return cell


def _parse_number(name: str, cell: str, *, whole: bool) -> int | float:
    if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d{1,2})?", cell) and not (
        whole and re.fullmatch(r".*[1-9]\d*\.\d{3}", cell)
    ):
        number = int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
    elif not (parts := _NUMBER.fullmatch(cell)) or (parts["group"] and parts["group"] == parts["point"]):
        raise ValueError(f"`{name}` is {cell[:40]}, which is not a plain number")
    elif re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) and not (whole and cell[-3:] != "000"):
        raise ValueError(
            f"`{name}` is {cell}, in which the mark may be a decimal point or may group thousands"
        )
    else:
        digits = re.sub(r"[^\d+-]", "", parts["whole"])
        number = float(f"{digits}.{parts['part']}") if parts["part"] else int(digits)
    return int(number) if number == int(number) else number


def is_the_same(value: Any, expected: Any) -> bool:
    """Whether a value matches the expected one.

    A cell is text, so `TRUE` matches true and `1,50` matches 1.5. A mapping may have further fields.
    """
    if isinstance(expected, str) and isinstance(value, dict | list):
        try:
            expected = orjson.loads(expected)
        except orjson.JSONDecodeError:
            return False
    if isinstance(expected, dict) and isinstance(value, dict):
        return all(key in value and is_the_same(value[key], part) for key, part in expected.items())
    if not isinstance(expected, str):
        return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)
    if isinstance(value, bool):
        return _BOOLEANS.get(expected.casefold()) is value
    if isinstance(value, int | float):
        try:
            return _parse_number("", expected, whole=False) == value
        except ValueError:
            return False
    return str("" if value is None else value).strip().casefold() == expected.strip().casefold()
