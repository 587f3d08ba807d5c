"""What users stored with a release opens whole, and what they wrote against it works.

Each folder named for a version was recorded by `make release`, and is never edited. If a history fails
here, put the change behind `workflow.patched`. If the ledger does, add a migration.
"""

import gzip
import hashlib
import json
import re
from importlib.resources import files
from pathlib import Path

import clickhouse_connect
import pytest
from released.surface import breaks, entry, state_fields, surface
from rig import replay
from temporalio.client import WorkflowHistory
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor
from temporalio.workflow import NondeterminismError

from retinue import load_team
from retinue.analytics import definitions, tokens
from retinue.embedded import clickhouse
from retinue.embedded.home import Home
from retinue.workflows.state.task_state import MOVED_TO_THE_JOURNAL

KEY = "the key of the released ledgers"
MIGRATIONS = files("retinue.analytics") / "migrations"
RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
HISTORIES = [file for release in RELEASES for file in sorted(release.glob("histories/*"))]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def history_in(file):
    workflow_id, _, text = gzip.decompress(file.read_bytes()).decode().partition("\n")
    return WorkflowHistory.from_json(workflow_id, text)


class Hashes(Interceptor):
    """Of the events that a replay sends to the ledger. Temporal itself compares no arguments."""

    def __init__(self):
        self.sent = set()

    def workflow_interceptor_class(self, _input):
        sent = self.sent

        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input):
                sent.update(event.hash for it in input.args for event in getattr(it, "events", ()))
                return super().start_activity(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


@each_release
async def test_each_history_replays_and_gives_the_same_events(release):
    compared = 0
    for file in sorted(release.glob("histories/*")):
        history, hashes = history_in(file), Hashes()
        await replay(history, interceptors=[hashes])
        inputs = [it.activity_task_scheduled_event_attributes.input.payloads for it in history.events]
        recorded = {
            it["hash"] for given in inputs if given for it in json.loads(given[0].data).get("events", ())
        }
        assert recorded <= hashes.sent, file.name
        compared += len(recorded)
    assert compared > 500


async def test_a_history_that_does_not_fit_is_noticed():
    history = history_in(next(file for file in HISTORIES if file.name.startswith("task")))
    scheduled = [event.activity_task_scheduled_event_attributes for event in history.events]
    next(event for event in scheduled if event.activity_type.name).activity_type.name = "something_else"
    with pytest.raises(NondeterminismError):
        await replay(history)


async def rows_of(database, table, columns="*"):
    return sorted((await database.read(f"SELECT {columns} FROM {table}", None, "JSONEachRow")).splitlines())


def parsed(rows):
    """Another version of ClickHouse may escape or order the same rows otherwise."""
    return sorted((json.loads(row) for row in rows), key=json.dumps)


async def readings(client):
    """What the client makes of the ledger, and so what the commands and the console show."""
    knowledge, report = await client.memory("desk", tenant="acme"), await client.verify()
    # Without Temporal, the chain of a task that was running looks cut off.
    running = [("waiting", "cut_off"), ("conversation", "cut_off")]
    return {
        "verified": [report.signed, report.events],
        "findings": [it.detail for it in report.findings if (it.trace_id, it.problem) not in running],
        "tasks": sorted([it["trace_id"], it["status"]] for it in await client.tasks(limit=100)),
        "traces": [(await client.trace(id)).status for id in ("expired", "approved", "in-doubt", "waiting")],
        "prompts": len(await client.prompts("approved")),
        "anchors": [it["id"] for it in await client.anchors("conversation")],
        "found": [
            (await knowledge.search(it))[0].key for it in ("forgot my login", "银行转账", "opening hours")
        ],
        "hours": (await knowledge.read("hours")).text,
        "fees": await knowledge.read("fees"),
    }


async def restore(release, settings):
    """Lay the ledger out as that release did, so that the first client has the later migrations to apply."""
    url = clickhouse.url(Home(settings.home).ensure(clickhouse.ClickHouse()))
    async with await clickhouse_connect.get_async_client(dsn=url, compress=False) as server:
        await migrate_to(server, json.loads((release / "facts.json").read_text())["migrations"])
        for file in release.glob("ledger/table.*"):
            if rows := gzip.decompress(file.read_bytes()):
                await server.raw_insert(
                    f"retinue.{file.name.split('.')[1]}", insert_block=rows, fmt="JSONEachRow"
                )


async def migrate_to(server, names):
    await server.command("CREATE DATABASE retinue")
    await server.command(
        "CREATE TABLE retinue.migrations (name String, applied_at DateTime('UTC') DEFAULT now()) "
        "ENGINE = ReplacingMergeTree ORDER BY name"
    )
    for name in names:
        for statement in filter(str.strip, re.split(r";\n", (MIGRATIONS / name).read_text())):
            await server.command(statement)


@each_release
async def test_the_ledger_and_the_memory_open_whole(release, signed):
    await restore(release, signed.settings)
    facts, database = (
        json.loads((release / "facts.json").read_text()),
        await signed.client.services.database(),
    )
    for file in release.glob("ledger/view.*"):
        shown = gzip.decompress(file.read_bytes()).splitlines()
        columns = ", ".join(f"`{name}`" for name in json.loads(shown[0]))
        rows = await rows_of(database, file.name.split(".")[1], columns)
        assert parsed(rows) == parsed(shown), file.name
    assert await readings(signed.client) == facts["readings"]
    assert [it.hash for it in await tokens.valid(database)] == [tokens.hash_of(facts["token"])]
    assert (await definitions.newest(database, "desk")).team.exclusive == "{{ input.question }}"
    knowledge = await signed.client.memory("desk", tenant="acme")
    assert await knowledge.write("hours", "The desk opens at seven.", version=2) == 3


@each_release
def test_no_released_migration_has_changed(release):
    released = json.loads((release / "facts.json").read_text())["migrations"]
    assert {
        name: hashlib.sha256((MIGRATIONS / name).read_bytes()).hexdigest() for name in released
    } == released


@each_release
def test_its_team_files_load(release):
    assert [load_team(it).name for it in sorted(release.glob("teams/*"))][:2] == ["archive", "desk"]


@each_release
def test_every_name_flag_route_and_key_is_still_there(release):
    assert list(breaks(json.loads((release / "surface.json").read_text()), surface())) == []


def test_no_field_of_a_workflows_state_is_lost():
    """A renamed field would come back empty in a continued run, with no error. `make release` adds to the list."""
    released = (Path(__file__).parent / "state_fields.txt").read_text().splitlines()
    now = [set(it.split()) for it in state_fields()]
    now = [fields | set(MOVED_TO_THE_JOURNAL) if "journal" in fields else fields for fields in now]
    assert [it for it in released if not any(set(it.split()) <= fields for fields in now)] == []


def test_a_break_is_noticed_and_an_addition_is_not():
    old = {"f": entry("ab", "ab", "a")}
    assert list(breaks(old, {"f": entry("abc", "abc"), "g": entry()})) == []
    assert list(breaks(old, {})) == ["f is gone"]
    assert list(breaks(old, {"f": entry("ac", "ca", "ac")})) == [
        "f has lost b",
        "f now requires c",
        "f takes its arguments in another order",
    ]
