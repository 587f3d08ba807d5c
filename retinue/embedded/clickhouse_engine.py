"""Runs one statement on chdb as a ClickHouse server would: on its own connection, with caps."""

import re
import tempfile
from dataclasses import dataclass, field
from typing import Any

import chdb

_CAPS = {"max_execution_time": "100", "max_memory_usage": "4000000000", "max_result_bytes": "500000000"}
_DEFAULTS = {"session_timezone": "UTC", **_CAPS}

_INSERT = re.compile(rb"(\s*INSERT\s+INTO\s.*?)\sFORMAT\s+(\w+)[ \t]*\r?\n?", re.IGNORECASE | re.DOTALL)
_SELECT = re.compile(rb"\s*SELECT\s", re.IGNORECASE)
_MOST_IDLE = 8
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`""", re.DOTALL)
# chdb is built for a local user, so even under `readonly` it lets a query read and write that user's files.
_TOUCHES_FILES = re.compile(r"\bINTO OUTFILE\b|\bfile\(|\bcatboostEvaluate\(", re.IGNORECASE)

# A query with none of these cannot name such a function or hold a second statement, so it needs no parsing.
_NEEDS_PARSING = re.compile(r"file|catboost|[\\;]", re.IGNORECASE)


class Refused(Exception):
    def __init__(self, code: int, message: str, name: str) -> None:
        super().__init__(f"Code: {code}. DB::Exception: {message}. ({name})")


@dataclass(frozen=True)
class Statement:
    text: bytes
    """The query, followed by the data if it is an insert."""
    read_only: bool
    database: str | None = None
    output_format: str = "TabSeparated"
    parameters: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def is_insert(self) -> bool:
        return self.text[:64].lstrip()[:6].upper() == b"INSERT"


class Engine:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        # The engine shuts down with its last connection.
        self._keep_alive = chdb.connect(folder)
        self._idle: dict[tuple[Any, ...], Any] = {}

    def run(self, statement: Statement) -> bytes:
        settings = _DEFAULTS | statement.settings | (_CAPS | {"readonly": "1"} if statement.read_only else {})
        # A read-only SELECT leaves nothing behind, so its connection can serve the next with the same settings.
        setup = (statement.database, *settings.items())
        is_reusable = statement.read_only and _SELECT.match(statement.text)
        connection = (is_reusable and self._idle.pop(setup, None)) or self._connect(
            statement.database, settings
        )
        try:
            return self._run(connection, statement)
        finally:
            has_room = is_reusable and len(self._idle) < _MOST_IDLE
            if not has_room or self._idle.setdefault(setup, connection) is not connection:
                connection.close()

    def close(self) -> None:
        for connection in [*self._idle.values(), self._keep_alive]:
            connection.close()

    def _connect(self, database: str | None, settings: dict[str, str]) -> Any:
        connection = chdb.connect(self._folder)
        try:
            if database:
                connection.query(f"USE {_quoted(database, '`')}")
            assignments = (f"{_quoted(name, '`')} = {_quoted(value)}" for name, value in settings.items())
            connection.query(f"SET {', '.join(assignments)}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _run(self, connection: Any, statement: Statement) -> bytes:
        insert = _INSERT.match(statement.text) if statement.is_insert and not statement.read_only else None
        if insert and insert.end() < len(statement.text):
            # Through a file, because chdb's streaming insert reports success when the disk is full.
            with tempfile.NamedTemporaryFile() as data:
                data.write(statement.text[insert.end() :])
                data.flush()
                source = f"FROM INFILE {_quoted(data.name)} FORMAT {insert[2].decode()}"
                connection.query(f"{insert[1].decode()} {source}")
            return b""
        query = statement.text.decode(errors="replace")
        if statement.read_only and _NEEDS_PARSING.search(query):
            _refuse_unless_harmless(connection, query)
        result = connection.query(query, statement.output_format, params=statement.parameters)
        return bytes(result.bytes()) if result is not None else b""


def _refuse_unless_harmless(connection: Any, query: str) -> None:
    # ClickHouse's own parser drops the comments, and refuses more than one statement.
    tidy = connection.query(f"SELECT formatQuerySingleLine({_quoted(query)})", "RawBLOB").bytes()
    if _TOUCHES_FILES.search(_LITERAL.sub("''", tidy.decode(errors="replace"))):
        raise Refused(164, "A read-only query cannot use this machine's files", "READONLY")


def _quoted(text: str, quote: str = "'") -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote
