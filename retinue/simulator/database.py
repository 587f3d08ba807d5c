"""Keeps what is inserted in memory. ClickHouse's engine starts, in this process, only if SQL is asked for."""

import asyncio
import atexit
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import orjson
from clickhouse_connect.driver.binding import bind_query

from retinue.analytics import migrate, store
from retinue.analytics.database import INSERT_SETTINGS, READ_SETTINGS, Database, LedgerUnavailable, reason_in
from retinue.schemas.errors import RetinueError

if TYPE_CHECKING:
    from retinue.embedded.clickhouse_engine import Engine


class MemoryDatabase(Database):
    def __init__(self) -> None:
        super().__init__("http://simulator")
        self.tables: defaultdict[str, list[Mapping[str, Any]]] = defaultdict(list)
        """Every row that was inserted, repeats included."""
        self.is_down = False
        self.loses_replies = False
        """An insert then takes effect, and fails all the same."""
        self._values: dict[str, bytes] = {}
        self._in_engine: defaultdict[str, int] = defaultdict(int)

    async def open(self) -> None:
        await self._reach()

    async def close(self) -> None:
        """Later simulations of this process find this one's memory, as they would on a real server."""
        if _engine.cache_info().currsize:
            self._catch_up()

    async def insert(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        await self._reach()
        self.tables[table] += (rows := list(rows))
        if table == "stored_values":
            self._values |= {it["hash"]: it["data"].encode() for it in rows}
        if self.loses_replies:
            raise LedgerUnavailable("the simulated ClickHouse has lost its reply")

    async def change(self, statement: str, parameters: dict[str, Any]) -> None:
        await self._reach()
        self._catch_up()
        self._values.clear()
        _run(statement, parameters, {"mutations_sync": 2})

    async def read(self, query: str, parameters: dict[str, Any] | None, output_format: str) -> bytes:
        await self._reach()
        if query == store.FIND and parameters and (value := self._values.get(parameters["hash"])):
            return value
        self._catch_up()
        return _run(query, parameters, READ_SETTINGS, output_format)

    async def _reach(self) -> None:
        await asyncio.sleep(0)
        if self.is_down:
            raise LedgerUnavailable("the simulated ClickHouse does not answer")

    def _catch_up(self) -> None:
        for table, rows in self.tables.items():
            if new := rows[self._in_engine[table] :]:
                lines = b"\n".join(map(orjson.dumps, new)).decode()
                _run(f"INSERT INTO retinue.{table} FORMAT JSONEachRow\n{lines}", None, INSERT_SETTINGS)
                self._in_engine[table] = len(rows)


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
        settings={name: str(value) for name, value in settings.items() if name != "database"},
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
    for statement in ["CREATE DATABASE retinue", *(it for _, script in migrate.scripts() for it in script)]:
        engine.run(Statement(statement.encode(), read_only=False))
    return engine
