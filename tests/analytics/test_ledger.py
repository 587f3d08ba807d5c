import asyncio
import os
import subprocess
import urllib.error
import urllib.request
from datetime import UTC, datetime

import clickhouse_connect
import pytest
from clickhouse_connect.driver.models import SettingDef

from retinue import RetinueError
from retinue.analytics.database import Database
from retinue.analytics.writer import Writer
from retinue.embedded import clickhouse
from retinue.workflows.runtime.chain import Chain

pytestmark = pytest.mark.services

EVERY_VIEW = "trace_id task_id team tenant "
COLUMNS = {
    "tasks": "team_version status error_code started_at ended_at input_tokens output_tokens cost_usd",
    "messages": "seq at sender receiver kind step payload",
    "model_calls": "at agent step attempt model outcome input_tokens output_tokens cached_tokens "
    "reasoning_tokens estimated cost_usd latency_ms",
    "tool_calls": "at agent step tool arguments outcome hold_id idempotency_key result result_bytes "
    "sensitive latency_ms",
    "holds": "hold_id kind summary opened_at closed_at decision decided_by",
    "events": "chain_id seq at kind payload prev_hash hash",
}


def url_of(rig, **options):
    return clickhouse.url(rig.client.services.home.ensure(clickhouse.ClickHouse()), **options)


@pytest.mark.parametrize("read_only", [True, False])
async def test_a_plain_driver_and_curl_query_the_views(rig, read_only):
    await rig.run("flow: [{tool: echo}]", "x", tenant="it's \\ {x}")
    url = url_of(rig, read_only=read_only)
    with clickhouse_connect.get_client(dsn=url, database="retinue") as plain:
        for view, columns in COLUMNS.items():
            described = plain.query(f"DESCRIBE {view}").result_rows
            assert set((EVERY_VIEW + columns).split()) <= {row[0] for row in described}
        found = plain.query("SELECT tenant, status FROM tasks WHERE team = {t:String}", {"t": rig.name})
        assert found.result_rows == [("it's \\ {x}", "success")]
    query = f"SELECT status FROM retinue.tasks WHERE team = '{rig.name}' FORMAT CSV"
    assert (
        await asyncio.to_thread(subprocess.check_output, ["curl", "-sS", url, "-d", query]) == b'"success"\n'
    )


async def test_a_repeated_insert_changes_nothing_and_none_replaces_an_event(rig):
    chain = Chain(trace_id="x", task_id="x", team=rig.name, tenant="x", chain_id=rig.name, secret="s")
    event = chain.append("warning", datetime.now(UTC), {"message": "true"})
    database = await rig.client.services.database()
    for version in (event, event, event.model_copy(update={"facts": '{"message":"forged"}'})):
        await Writer(database).write([version], at_once=True)
    assert await rig.column("events", "facts") == ['{"message":"true"}']


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE event_log",
        "INSERT INTO stored_values VALUES ('a', 'b')",
        "ALTER TABLE event_log DELETE WHERE 1",
        "SELECT 1; DROP VIEW tasks",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT * FROM file('{folder}/mine.csv')",
        "SELECT 1 INTO OUTFILE '{folder}/out.csv'",
    ],
)
async def test_sql_is_read_only(rig, query):
    (rig.folder / "mine.csv").write_text("1\n")
    with pytest.raises(RetinueError, match="ClickHouse says"):
        await rig.client.sql(query.format(folder=rig.folder))
    assert not (rig.folder / "out.csv").exists()


@pytest.mark.parametrize("query", ["SELECT 1 AS n;", "SELECT 1 AS n -- why", "select toUInt64(1) n\n\n"])
async def test_a_query_as_people_type_it(rig, query):
    assert await rig.client.sql(query) == [{"n": 1}]


async def test_a_parameter_is_as_limited_as_on_a_server(rig):
    """A list's one item cannot be divided."""
    database, query = await rig.client.services.database(), "SELECT length({texts:Array(String)}[1]) AS n"
    assert await database.rows(query, {"texts": ["x" * 131_068]}) == [{"n": 131_068}]
    with pytest.raises(RetinueError, match="Field value too long"):
        await database.rows(query, {"texts": ["x" * 131_069]})


@pytest.mark.parametrize("level", ["1", "2"])
async def test_a_read_only_user_of_either_level_reads(rig, monkeypatch, level):
    async def connect(connect=clickhouse_connect.get_async_client, **options):
        client = await connect(**options)
        client.server_settings["readonly"] = SettingDef("readonly", level, 1)
        return client

    await rig.client.sql("SELECT 1")
    monkeypatch.setattr(clickhouse_connect, "get_async_client", connect)
    database = Database(url_of(rig, read_only=True))
    rig.push_async_callback(database.close)
    assert await database.rows("SELECT count() AS n FROM tasks WHERE 0") == [{"n": 0}]


async def test_the_engine_is_the_one_that_make_has_asked_for(rig):
    [row] = await rig.client.sql("SELECT version() AS version")
    assert row["version"].startswith(os.environ.get("EXPECTED_CLICKHOUSE", ""))


async def test_the_endpoint_wants_its_password(rig):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        await asyncio.to_thread(
            urllib.request.urlopen, f"http://{url_of(rig).partition('@')[2]}", b"SELECT 1"
        )


async def test_workers_that_start_together_migrate_to_the_same_tables(alone):
    databases = [Database(url_of(alone)) for _ in range(4)]
    for database in databases:
        alone.push_async_callback(database.close)
    await asyncio.gather(*(database.open() for database in databases))
    assert set(COLUMNS) <= {row["name"] for row in await alone.client.sql("SHOW TABLES")}
