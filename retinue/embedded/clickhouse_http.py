"""Enough of ClickHouse's HTTP interface for drivers and curl, in front of chdb, which cannot listen."""

import asyncio
import hmac
import io
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import lz4.frame
from aiohttp import BasicAuth, web

from retinue.embedded.clickhouse import OWNER, READER
from retinue.embedded.clickhouse_engine import Engine, Refused, Statement
from retinue.embedded.home import HOST
from retinue.schemas.limits import KIB, MIB

# These are about the request and its reply. Any other key in the URL is a setting of the engine.
_NOT_SETTINGS = re.compile(
    r"query|query_id|database|default_format|user|password|quota_key|buffer_size|wait_end_of_query|"
    r"(de)?compress|client_protocol_version|readonly|param_.*|session_(id|timeout|check)"
)
# A real server's `http_max_field_value_size`. It applies here too, so that a query that works here works there.
_FIELD_BYTES = 128 * KIB


class Endpoint:
    def __init__(self, engine: Engine, passwords: dict[str, str]) -> None:
        self._engine = engine
        self._passwords = passwords
        # Inserts have their own threads, so that slow queries cannot hold up the ledger.
        self._inserting = ThreadPoolExecutor(4)
        self._querying = ThreadPoolExecutor(16)

    async def ping(self, _request: web.Request) -> web.Response:
        return web.Response(text="Ok.\n")

    async def query(self, request: web.Request) -> web.Response:
        if not (request.query_string or request.can_read_body):
            return await self.ping(request)
        if (user := self._user(request)) is None:
            return _error(
                "Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)", status=403
            )
        try:
            statement = await _statement_of(request, reader=user == READER)
            pool = self._inserting if statement.is_insert else self._querying
            answer = await asyncio.get_running_loop().run_in_executor(pool, self._engine.run, statement)
        except Exception as error:
            return _error(str(error), status=400)
        headers = {"X-ClickHouse-Timezone": "UTC", "X-ClickHouse-Summary": "{}"}
        return web.Response(body=answer, headers=headers, content_type="text/plain", charset="utf-8")

    def _user(self, request: web.Request) -> str | None:
        user = request.headers.get("X-ClickHouse-User", request.query.get("user", ""))
        password = request.headers.get("X-ClickHouse-Key", request.query.get("password", ""))
        with suppress(KeyError, ValueError):
            user, password, _ = BasicAuth.decode(request.headers["Authorization"])
        expected = self._passwords.get(user)
        return (
            user
            if expected and hmac.compare_digest(password.encode(errors="replace"), expected.encode())
            else None
        )


async def _statement_of(request: web.Request, *, reader: bool) -> Statement:
    fields, form, body = dict(request.query), {}, b""
    if request.content_type == "multipart/form-data":
        form = {name: value for name, value in (await request.post()).items() if isinstance(value, str)}
    else:
        body = await request.read()
    in_url = (field.partition("=")[2] for field in request.rel_url.raw_query_string.split("&"))
    if any(len(value.encode()) > _FIELD_BYTES for value in (*in_url, *form.values())):
        raise Refused(1000, "HTML Form Exception: Field value too long", "POCO_EXCEPTION")
    fields |= form
    if request.headers.get("Content-Encoding") == "lz4":
        body = lz4.frame.open(io.BytesIO(body)).read()
    return Statement(
        text=b"\n".join(filter(None, [fields.get("query", "").encode(), body])),
        read_only=reader or request.method == "GET" or fields.get("readonly", "0") != "0",
        database=fields.get("database") or request.headers.get("X-ClickHouse-Database"),
        output_format=fields.get("default_format")
        or request.headers.get("X-ClickHouse-Format", "TabSeparated"),
        parameters={name[6:]: value for name, value in fields.items() if name.startswith("param_")},
        settings={name: value for name, value in fields.items() if not _NOT_SETTINGS.fullmatch(name)},
    )


def _error(message: str, *, status: int) -> web.Response:
    code = re.search(r"Code: (\d+)", message)
    return web.Response(
        status=status, text=f"{message}\n", headers={"X-ClickHouse-Exception-Code": code[1] if code else "0"}
    )


def serve(port: int, folder: str) -> None:
    engine = Engine(folder)
    endpoint = Endpoint(engine, {OWNER: os.environ["OWNER_PASSWORD"], READER: os.environ["READER_PASSWORD"]})
    app = web.Application(client_max_size=256 * MIB)
    app.add_routes(
        [web.get("/ping", endpoint.ping), web.get("/", endpoint.query), web.post("/", endpoint.query)]
    )
    web.run_app(app, host=HOST, port=port, access_log=None, shutdown_timeout=2, max_line_size=MIB)
    engine.close()


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
