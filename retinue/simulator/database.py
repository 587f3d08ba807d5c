"""Keeps what is inserted in memory. ClickHouse's engine starts, in this process, only if SQL is asked for."""

import asyncio
import atexit
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import orjson
from clickhouse_connect.driver.binding import bind_query

from retinue.analytics import migrate, store, streams
from retinue.analytics.database import INSERT_SETTINGS, READ_SETTINGS, Database, LedgerUnavailable, reason_in
from retinue.analytics.reads import earlier_tasks, recovery
from retinue.schemas.errors import RetinueError

if TYPE_CHECKING:
    from retinue.embedded.clickhouse_engine import Engine

_WORD = re.compile(r"\w+")
_DEFINED = re.compile(r"retinue\.(\w+)")
_FSYNC = re.compile(r"(fsync\w*) = 1")

_backlog: defaultdict[str, list[Mapping[str, Any]]] = defaultdict(list)
"""The rows that the engine lacks. An insert is slow, so they wait for a statement that can see their table."""


class MemoryDatabase(Database):
    def __init__(self) -> None:
        super().__init__("http://simulator")
        self.tables: defaultdict[str, list[Mapping[str, Any]]] = defaultdict(list)
        """Every row that was inserted, repeats included."""
        self.is_down = False
        self.loses_replies = False
        """An insert then takes effect, and fails all the same."""
        self._values: dict[str, bytes] = {}
        self._first_coordinators: dict[str, int] = {}
        """When each team's first coordinator started."""
        self._handed_over: defaultdict[str, int] = defaultdict(int)
        self._was_changed = False
        self._indexes = defaultdict[str, dict[str, list[Mapping[str, Any]]]](lambda: defaultdict(list))
        self._indexed: defaultdict[str, int] = defaultdict(int)

    async def open(self) -> None:
        await self._reach()

    async def close(self) -> None:
        """Later simulations of this process find this one's memory, as they would on a real server."""
        if _engine.cache_info().currsize:
            self._hand_over()

    async def insert(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        await self._reach()
        self.tables[table] += (rows := list(rows))
        if table == "stored_values":
            self._values |= {it["hash"]: it["data"].encode() for it in rows}
        if self.loses_replies:
            raise LedgerUnavailable("the simulated ClickHouse has lost its reply")

    async def change(self, statement: str, parameters: dict[str, Any]) -> None:
        await self._reach()
        self._catch_up(statement)
        self._values.clear()
        self._was_changed = True
        _run(statement, parameters, {"mutations_sync": 2})

    async def read(self, query: str, parameters: dict[str, Any] | None, output_format: str) -> bytes:
        await self._reach()
        if query == store.FIND and parameters and (value := self._values.get(parameters["hash"])):
            return value
        self._catch_up(query)
        return _run(query, parameters, READ_SETTINGS, output_format)

    async def rows(self, query: str, parameters: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Answers the engine's own lookups. chdb is slow to start, and has other simulations' rows too."""
        if query in recovery.QUERIES and parameters and self._is_first_coordinator(parameters):
            await self._reach()
            return []
        if query == earlier_tasks.FIND and parameters and not self._was_changed:
            await self._reach()
            own = (row for row in self.tables["event_log"] if row["trace_id"] == parameters["id"])
            return [dict(row) for row in own if row["kind"] in parameters["kinds"]]
        if query in (streams.PIECES, streams.EVENTS) and parameters:
            await self._reach()
            return self._pieces(**parameters) if query == streams.PIECES else self._events(**parameters)
        return await super().rows(query, parameters)

    def _pieces(self, streams: list[str], asked: list[int], numbers: list[int]) -> list[dict[str, Any]]:
        cursors = dict(reversed(list(zip(streams, zip(asked, numbers, strict=True), strict=True))))
        rows = self._index("stream_pieces", "stream")
        found = [row for id, cursor in cursors.items() for row in rows[id] if _place_of(row) >= cursor]
        return sorted(map(dict, found), key=_place_of)

    def _events(self, kinds: list[str], traces: list[str], since: list[int]) -> list[dict[str, Any]]:
        rows = self._index("event_log", "trace_id")
        found = [
            {**row, "micros": micros}
            for id, start in dict(reversed(list(zip(traces, since, strict=True)))).items()
            for row in rows[id]
            if row["kind"] in kinds and (micros := round(row["at"].timestamp() * 1e6)) >= start
        ]
        return sorted(found, key=lambda row: (row["micros"], row["seq"]))

    def _index(self, table: str, column: str) -> dict[str, list[Mapping[str, Any]]]:
        """A table's rows by one column. Followers poll, so each row is sorted in only once."""
        index = self._indexes[table]
        for row in self.tables[table][self._indexed[table] :]:
            index[row[column]].append(row)
        self._indexed[table] = len(self.tables[table])
        return index

    def _is_first_coordinator(self, parameters: dict[str, Any]) -> bool:
        started: int = parameters["before"]
        return self._first_coordinators.setdefault(parameters["served"], started) == started

    async def _reach(self) -> None:
        await asyncio.sleep(0)
        if self.is_down:
            raise LedgerUnavailable("the simulated ClickHouse does not answer")

    def _hand_over(self) -> None:
        for table, rows in self.tables.items():
            _backlog[table] += rows[self._handed_over[table] :]
            self._handed_over[table] = len(rows)

    def _catch_up(self, statement: str) -> None:
        self._hand_over()
        for table in _names_behind(statement):
            if rows := _backlog.pop(table, None):
                lines = b"\n".join(map(orjson.dumps, rows)).decode()
                _run(f"INSERT INTO retinue.{table} FORMAT JSONEachRow\n{lines}", None, INSERT_SETTINGS)


def _place_of(piece: Mapping[str, Any]) -> tuple[int, int]:
    return piece["asked_at"], piece["number"]


def _names_behind(statement: str) -> list[str]:
    """The tables and views that a statement names, and those from which they are made."""
    sources = _sources()
    names = sorted(sources.keys() & _WORD.findall(statement))
    for name in names:
        names += sorted(sources[name].difference(names))
    return names


@cache
def _sources() -> dict[str, set[str]]:
    """For each table and view, those that its definitions mention."""
    words: defaultdict[str, set[str]] = defaultdict(set)
    for statement in _migrations():
        if defined := _DEFINED.search(re.sub("(?m)^ *--.*", "", statement)):
            words[defined[1]].update(_WORD.findall(statement))
    return {name: mentioned & words.keys() for name, mentioned in words.items()}


def _migrations() -> list[str]:
    return [statement for _, script in migrate.scripts() for statement in script]


def _run(
    query: str,
    parameters: dict[str, Any] | None,
    settings: Mapping[str, Any],
    output_format: str | None = None,
) -> bytes:
    from retinue.embedded.clickhouse_engine import Statement

    bound = bind_query(query, parameters)[1] if parameters else {}
    statement = Statement(
        query.encode(),
        read_only=output_format is not None,
        database=settings.get("database"),
        output_format=output_format or "TabSeparated",
        parameters={name.removeprefix("param_"): value for name, value in bound.items()},
        # For so few rows, more threads only cost more.
        settings={"max_threads": "1"}
        | {name: str(it) for name, it in settings.items() if name != "database"},
    )
    try:
        return _engine().run(statement)
    except Exception as error:
        raise RetinueError(reason_in(str(error))) from error


@cache
def _engine() -> "Engine":
    """A process can have only one."""
    from retinue.embedded.clickhouse_engine import Engine, Statement

    folder = tempfile.mkdtemp(prefix="retinue-simulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    engine = Engine(folder)
    atexit.register(engine.close)
    for statement in ["CREATE DATABASE retinue", *_migrations()]:
        # The folder goes with the process, so nothing has to reach the disk.
        engine.run(Statement(_FSYNC.sub(r"\1 = 0", statement).encode(), read_only=False))
    return engine
