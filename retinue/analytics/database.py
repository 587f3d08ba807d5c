"""The connection to ClickHouse. It opens on first use, so a worker can start during an outage."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import clickhouse_connect
import orjson
from aiohttp import SocketTimeoutError
from clickhouse_connect.driver.asyncclient import AsyncClient
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError

from retinue.analytics.consistency import require_consistent_reads
from retinue.analytics.migrate import migrate
from retinue.analytics.parameters import within_limits
from retinue.schemas.errors import RetinueError, Unavailable, clip

# With these, an acknowledged insert is on disk, whatever the server's defaults are.
INSERT_SETTINGS = {
    "async_insert": 0,
    "date_time_input_format": "best_effort",
    "input_format_parallel_parsing": 0,
}
READ_SETTINGS = {"database": "retinue", "output_format_json_quote_64bit_integers": 0}
REPLY_SECONDS = 120
_OWN_FORMAT = re.compile(r"\sFORMAT\s+(CSV|TSV|TabSep|JSON|Pretty|Vertical)\w*[\s;]*$", re.IGNORECASE)


class LedgerUnavailable(Unavailable):
    pass


class _NoReply(LedgerUnavailable):
    pass


class Database:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RetinueError("the ClickHouse URL should look like http://user:password@host:8123")
        self._url = parts._replace(path="").geturl()
        self._secure = parts.scheme == "https"
        self.address = parts.netloc.rpartition("@")[2]
        self._client: AsyncClient | None = None
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        """Connect and migrate now, instead of on first use."""
        async with self._connection():
            pass

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()
            self._client = None

    async def insert(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Insert rows as JSON. The driver's own format would cost more, and would import pandas."""
        block = b"\n".join(map(orjson.dumps, rows))
        async with self._connection() as client:
            await client.raw_insert(
                f"retinue.{table}", insert_block=block, settings=INSERT_SETTINGS, fmt="JSONEachRow"
            )

    async def change(self, statement: str, parameters: dict[str, Any]) -> None:
        """Run a statement that changes data.

        It returns once a mutation has finished, and an insert makes one part.
        """
        settings = {"async_insert": 0, "max_insert_threads": 1, "mutations_sync": 2}
        try:
            async with self._connection() as client:
                await client.command(*within_limits(statement, parameters), settings=settings)
        except _NoReply:
            # A mutation goes on without its request. It may take hours on a large table.
            if not (statement.lstrip().startswith("ALTER") and await self._mutations()):
                raise
            while mutations := await self._mutations():
                if reason := next(filter(None, mutations), None):
                    raise RetinueError(reason_in(reason)) from None
                await asyncio.sleep(1)

    async def _mutations(self) -> list[str]:
        """For each mutation that has not finished, why it has last failed, or ""."""
        query = "SELECT latest_fail_reason FROM system.mutations WHERE database = 'retinue' AND NOT is_done"
        return [row["latest_fail_reason"] for row in await self.rows(query)]

    async def read(self, query: str, parameters: dict[str, Any] | None, output_format: str) -> bytes:
        async with self._connection() as client:
            # A user that is already read-only may not change the setting, not even from 2 to 1.
            is_writer = client.server_settings["readonly"].value == "0"
            settings = READ_SETTINGS | {"readonly": 1} if is_writer else READ_SETTINGS
            return await client.raw_query(
                *within_limits(query, parameters), settings=settings, fmt=output_format
            )

    async def rows(self, query: str, parameters: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Run a query that cannot change anything. Parameters are bound by the server: `{id:String}`."""
        if _OWN_FORMAT.search(query):
            raise RetinueError("leave out the FORMAT clause: rows come as a table, or with --json as JSON")
        answer = await self.read(query, parameters, "JSONEachRow")
        try:
            return [orjson.loads(line) for line in answer.decode(errors="replace").split("\n") if line]
        except orjson.JSONDecodeError:
            raise RetinueError(reason_in(answer[-2000:].decode(errors="replace"))) from None

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[AsyncClient]:
        try:
            async with self._opening:
                self._client = self._client or await self._connect()
            yield self._client
        except (OperationalError, OSError) as error:
            if isinstance(error.__cause__ or error, SocketTimeoutError):
                said = f"ClickHouse at {self.address} has not finished the request within {REPLY_SECONDS} s"
                raise _NoReply(said) from error
            raise LedgerUnavailable(
                f"ClickHouse at {self.address} does not answer; see `retinue status`"
            ) from error
        except ClickHouseError as error:
            raise RetinueError(reason_in(str(error))) from error

    async def _connect(self) -> AsyncClient:
        client = await clickhouse_connect.get_async_client(
            dsn=self._url,
            secure=self._secure,
            compress=False,
            connect_timeout=3,
            send_receive_timeout=REPLY_SECONDS,
        )
        try:
            await migrate(client)
            await require_consistent_reads(client)
        except BaseException:
            await client.close()
            raise
        return client


def reason_in(error: str) -> str:
    """ClickHouse's own message, without the driver's wrapping."""
    if re.search("NOT_ENOUGH_SPACE|No space left on device", error):
        return "ClickHouse's disk is full; free some space"
    said = re.search(r"DB::Exception: (.*?)(?: \(version .*| \(for url .*)?$", error, re.DOTALL)
    return f"ClickHouse says: {clip(said[1] if said else error, 1500)}"
