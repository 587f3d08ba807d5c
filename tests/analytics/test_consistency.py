"""No cluster runs here. A proxy before the real engine gives its tables a cluster's engines, and lets reads lag."""

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from retinue import RetinueError
from retinue.analytics import store
from retinue.analytics.database import Database
from retinue.embedded import clickhouse

pytestmark = pytest.mark.services

SETTING = "select_sequential_consistency"


async def cluster(rig, tables, database="Atomic", settings=None):
    """A connection through such a proxy, whose user has the `settings`, and the queries that have passed it."""
    real = URL(clickhouse.url(rig.client.services.home.ensure(clickhouse.ClickHouse())))
    http, asked = await rig.enter_async_context(aiohttp.ClientSession()), []

    async def forward(request):
        body, given = await request.read(), dict(settings or {}) | dict(request.query)
        asked.append(given)
        if b"FROM stored_values" in body and tables and given.get(SETTING) != "1":
            return web.Response()
        headers = {"Content-Type": request.content_type}
        async with http.post(real, params=given, data=body, headers=headers) as reply:
            answer = await reply.read()
        if b"SELECT engine" in body:
            answer = answer.replace(b"Replacing", f"{tables}Replacing".encode())
            answer = answer.replace(b"Atomic", database.encode())
        return web.Response(status=reply.status, body=answer)

    app = web.Application()
    app.router.add_post("/", forward)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    connection = Database(f"http://127.0.0.1:{runner.addresses[0][1]}")
    rig.push_async_callback(connection.close)
    return connection, asked


@pytest.mark.parametrize("engine", ["Shared", "Replicated"])
async def test_in_the_cloud_every_statement_sees_the_inserts_before_it(rig, engine):
    database, asked = await cluster(rig, "Shared", engine)
    value = await store.put(database, f'"{rig.name}"'.encode(), seal=False)
    assert await store.get(database, value.ref, None) == f'"{rig.name}"'.encode()
    await database.change("INSERT INTO retinue.migrations SELECT * FROM retinue.migrations WHERE 0", {})
    assert asked[-1][SETTING] == "1"


async def test_a_read_only_user_in_the_cloud_needs_the_setting_in_their_profile(rig):
    value = await store.put(await rig.client.services.database(), b'"kept"', seal=False)
    without, _ = await cluster(rig, "Shared", settings={"readonly": "1"})
    with pytest.raises(RetinueError, match="set it to 1 in the user's profile"):
        await without.open()
    database, _ = await cluster(rig, "Shared", settings={"readonly": "1", SETTING: "1"})
    assert await store.get(database, value.ref, None) == b'"kept"'


@pytest.mark.parametrize(
    ("tables", "engine", "named"),
    [("Replicated", "Atomic", "ReplicatedReplacingMergeTree"), ("", "Replicated", "Replicated")],
)
async def test_other_replicas_are_refused_on_connecting(rig, tables, engine, named):
    database, _ = await cluster(rig, tables, engine)
    with pytest.raises(RetinueError, match=f"the engine {named}, where a read can miss"):
        await database.open()
