"""Turns the rows of a file into tasks' inputs, typed as the team's `input_schema` asks."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from retinue import tables
from retinue.analytics.reads.cases import EARLIER_MESSAGES
from retinue.schemas.base import first_fault
from retinue.schemas.envelope import TaskRequest
from retinue.schemas.errors import Failure, RetinueError, suggest
from retinue.schemas.secrets import Secrets
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.value import as_text
from retinue.tables import Declared, Options, Row, Table, column_name, totals
from retinue.tables.numbers import NumberColumn
from retinue.tables.table import Ambiguous, DecimalMark, as_json
from retinue.teams.validation import mismatch
from retinue.trials.cells import Column, kind_of


@dataclass(frozen=True, slots=True)
class Case:
    line: int
    input: Any = None
    expected: Any = None
    problem: str = ""
    identity: Any = None
    """What identifies the row in a later run: its declared fields, or else those that are filled in."""
    secrets: Secrets | None = None
    is_unclear: bool = False
    """The problem is in how to read the file, and not in a value that was read. Other rows may share it."""
    decimal: DecimalMark | None = "."
    """The decimal mark of the column that `expected` is in, if that is known."""
    history: tuple[Any, ...] = ()
    """The messages that came before the input."""


@dataclass(frozen=True)
class CaseFile:
    table: Table
    cases: list[Case]


def read_cases(
    path: Path,
    team: Team,
    options: Options | None = None,
    *,
    column: str | None = None,
    expected: str | None = None,
    are_scored: bool = False,
) -> CaseFile:
    """Read a whole file's cases. A bad row has a `problem`.

    `column` holds the whole input, and `expected` is taken out of each row.
    """
    options, schema = options or Options(), team.input_json_schema
    table = tables.read(path, options, _declared(schema, column, expected))
    if table.columns and not options.as_is:
        fields = schema.get("properties", {}).items()
        amounts = {column_name(name) for name, own in fields if kind_of(own) in ("integer", "number")}
        totals.take_out(table, [name for name in table.columns if column_name(name) in amounts])
    if not table.rows:
        raise RetinueError(f"{table.place} has no rows below its header")
    if is_optional := are_scored and expected is None:
        names = table.columns or [key for row in table.rows if isinstance(row.data, dict) for key in row.data]
        expected = next((name for name in names if column_name(name) == "expected"), None)
    try:
        reader = (
            _Cells(table, schema, options, column, expected)
            if table.columns
            else _JsonLines(schema, column, expected, is_optional)
        )
    except ValueError as error:
        raise RetinueError(f"{table.place}: {error}") from None
    return CaseFile(table, [_case_of(row, reader, schema) for row in table.rows])


def _declared(schema: JsonSchema, column: str | None, expected: str | None) -> Declared:
    required = [column] if column is not None else schema.get("required", [])
    return Declared(
        required=frozenset(map(column_name, filter(None, [*required, expected]))),
        optional=frozenset(map(column_name, schema.get("properties", ()))),
    )


def _case_of(row: Row, reader: "_Cells | _JsonLines", schema: JsonSchema) -> Case:
    if row.problem:
        return Case(row.line, problem=row.problem, is_unclear=row.is_unclear)
    try:
        given, expected = reader.read(row.data)
        history = reader.history_of(row.data)
        TaskRequest(input=given, history=history).within_limits()
        if reason := mismatch(given, schema, checks_formats=True):
            raise ValueError(reason)
    except ValidationError as invalid:
        return Case(row.line, problem=f"`{EARLIER_MESSAGES}` is malformed: {first_fault(invalid)}")
    except (ValueError, OverflowError, Failure) as error:
        return Case(row.line, problem=str(error), is_unclear=isinstance(error, Ambiguous))
    declared = schema.get("properties")
    kept = (
        {key: value for key, value in given.items() if value != "" and (not declared or key in declared)}
        if isinstance(given, dict)
        else None
    )
    identity = [history, given] if history else kept
    return Case(row.line, given, expected, identity=identity, decimal=reader.decimal, history=tuple(history))


class _Cells:
    """Reads a table's rows. A fault that every row would have is raised once, as this is built."""

    def __init__(
        self, table: Table, schema: JsonSchema, options: Options, column: str | None, expected: str | None
    ) -> None:
        def cells_of(name: str) -> list[tables.Cell]:
            return [row.data[name] for row in table.rows if row.data]

        self._expected = expected and _find(expected, table.columns, "the answer to expect is in")
        answers = cells_of(self._expected) if self._expected else []
        self.decimal = "." if float in map(type, answers) else NumberColumn(answers, options.decimal).mark
        names = [name for name in table.columns if name != self._expected]
        self._whole = _input_column(names, schema, column)
        self._fields: dict[str, JsonSchema] = schema.get("properties", {})
        self._required: list[str] = schema.get("required", [])
        self._columns: dict[str, tuple[str, Column]] = {}
        if self._whole is not None:
            self._columns[self._whole] = "", Column(self._whole, cells_of(self._whole), schema, options)
        else:
            for field in self._required:
                _find(field, names, "the team needs")
            spelling = {column_name(field): field for field in self._fields}
            for name in names:
                field = spelling.get(column_name(name), name)
                self._columns[name] = field, Column(field, cells_of(name), self._fields.get(field), options)
        table.remarks += filter(None, (column.remark for _, column in self._columns.values()))

    def read(self, cells: dict[str, tables.Cell]) -> tuple[Any, Any]:
        # An expected answer is text in a workbook too, since a spreadsheet makes a number of the label `2`.
        expected = as_text(as_json(cells[self._expected])) if self._expected else None
        if expected == "":
            raise ValueError(f"`{self._expected}` is empty")
        if self._whole is not None:
            return self._columns[self._whole][1].read(cells[self._whole]), expected
        given = {}
        for name, (field, column) in self._columns.items():
            if cells[name] != "" or field in self._required or field not in self._fields:
                given[field] = column.read(cells[name])
        return given, expected

    def history_of(self, _cells: Any) -> Any:
        return []


@dataclass(frozen=True)
class _JsonLines:
    schema: JsonSchema
    column: str | None
    expected: str | None
    is_expected_optional: bool
    decimal: DecimalMark = "."

    def history_of(self, row: Any) -> Any:
        """Beside the input's own fields, a key of this name is one of them."""
        has_them = isinstance(row, dict) and EARLIER_MESSAGES in row
        return row[EARLIER_MESSAGES] if has_them and _input_column(row, self.schema, self.column) else []

    def read(self, given: Any) -> tuple[Any, Any]:
        expected, names = None, given if isinstance(given, dict) else {}
        if self.expected is not None and not (
            self.is_expected_optional and column_name(self.expected) not in map(column_name, names)
        ):
            name = _find(self.expected, names, "the answer to expect is in")
            given, expected = {key: value for key, value in given.items() if key != name}, given[name]
        if isinstance(given, dict) and (whole := _input_column(given, self.schema, self.column)) is not None:
            given = given[whole]
        return given, expected


def _input_column(names: Collection[str], schema: JsonSchema, column: str | None) -> str | None:
    """The column that holds the whole input, or None if the columns are the input's fields."""
    if column is not None:
        return _find(column, names, "--column names")
    named = {column_name(name): name for name in names}
    if "input" in named and "input" not in schema.get("properties", {}):
        return named["input"]
    if schema.get("type", "object") == "object":
        return None
    if len(names) == 1 or "text" in named:
        return named.get("text", next(iter(names)))
    raise ValueError(f"the team takes one value; say which of {', '.join(names)} it is, with --column")


def _find(name: str, columns: Collection[str], why: str) -> str:
    found = next((column for column in columns if column_name(column) == column_name(name)), None)
    if found is None:
        raise ValueError(f"{why} a column `{name}`, and there is none; {suggest(name, columns, 'add it')}")
    return found
