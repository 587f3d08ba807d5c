"""Tampers with the real table in each way."""

import time
from dataclasses import replace

import clickhouse_connect
import orjson
import pytest
from rig import Rig, until
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from retinue import Client, RetinueError
from retinue.analytics.writer import Writer
from retinue.audit import termination
from retinue.embedded import clickhouse
from retinue.embedded.temporal import Temporal
from retinue.schemas.ledger.event import Event
from retinue.testing import Gate, Reply

pytestmark = pytest.mark.services

TEAM = "flow: [{agent: a}, {tool: echo}]"
PAY = "@tool\ndef pay(): did('pay'); wait_for('go')"


@pytest.fixture
def rig(rig, model):
    model.always("a", "ok")
    rig.verifies = False
    return rig


@pytest.fixture
def apart(alone, model):
    """The same, on a Temporal that has no other test's histories, and that deletes one without a minute's delay."""
    intervals = (f'history.{queue}ProcessorUpdateAckInterval="200ms"' for queue in ("transfer", "visibility"))
    alone.client.services.home.ensure(Temporal(dynamic_config=tuple(intervals)))
    model.always("a", "ok")
    alone.verifies = False
    return alone


def execute(rig, statement):
    url = clickhouse.url(rig.client.services.home.ensure(clickhouse.ClickHouse()))
    with clickhouse_connect.get_client(dsn=url, database="retinue", settings={"mutations_sync": 1}) as plain:
        plain.command(statement)


async def events_of(rig):
    return [Event(**row | {"at": row["at"] + "Z"}) for row in await rig.rows("event_log FINAL")]


async def rewrite(rig, forge):
    """Replace the task's rows, as someone could who can write to ClickHouse and has no key."""
    await replace_with(rig, forge(await events_of(rig)))


async def replace_with(rig, events):
    execute(rig, f"ALTER TABLE event_log DELETE WHERE startsWith(team, '{rig.name}')")
    await Writer(await rig.client.services.database()).write(events, at_once=True)


async def found(rig, client=None, **options):
    return [
        (it.problem, it.seq)
        for it in (await (client or rig.client).verify(rig.tasks[0].id, **options)).findings
    ]


async def forget(rig):
    """As Temporal does once its retention is over."""
    temporal, task = await rig.temporal(), rig.tasks.pop()
    await temporal.workflow_service.delete_workflow_execution(
        DeleteWorkflowExecutionRequest(
            namespace="default", workflow_execution=WorkflowExecution(workflow_id=task.id)
        )
    )

    async def is_gone():
        return not (await rig.client.verify(task.id)).witnessed

    await until(is_gone, 150)
    return task.id


def edited(event, **changes):
    return event.model_copy(update=changes)


def rechained(events):
    chain = []
    for seq, event in enumerate(events, 1):
        chain.append(edited(event, seq=seq, prev_hash=chain[-1].hash if chain else "").hashed())
    return chain


FORGERIES = {
    "facts": (lambda e: [*e[:2], edited(e[2], facts="{}"), *e[3:]], ("changed", 3)),
    "payload": (lambda e: [*e[:2], edited(e[2], payload=""), *e[3:]], ("changed", 3)),
    "salted": (lambda e: [edited(e[0], salt=e[0].salt + e[0].payload, payload=""), *e[1:]], ("changed", 1)),
    "kind": (lambda e: [*e[:2], edited(e[2], kind="nothing"), *e[3:]], ("changed", 3)),
    "rehashed": (lambda e: [*e[:2], edited(e[2], facts="{}").hashed(), *e[3:]], ("changed", 3)),
    "first": (lambda e: e[1:], ("removed", 1)),
    "middle": (lambda e: e[:3] + e[4:], ("removed", 4)),
    "beside": (lambda e: [*e, edited(e[2], facts="{}").hashed()], ("inserted", 3)),
    "after": (lambda e: [*e, edited(e[2], seq=9, prev_hash=e[-1].hash).hashed()], ("inserted", 9)),
    "swapped": (lambda e: [*e[:2], edited(e[3], seq=3), edited(e[2], seq=4), *e[4:]], ("reordered", 3)),
    "tail": (lambda e: e[:5], ("cut_off", 6)),
}


async def test_each_kind_of_tampering_is_named_with_and_without_temporal(apart):
    rig = apart
    await rig.run(TEAM)
    original, task = await events_of(rig), rig.tasks[0]
    for has_history in (True, False):
        for name, (forge, expected) in {**FORGERIES, "none": (lambda e: e, None)}.items():
            await replace_with(rig, forge(original))
            findings = (await rig.client.verify(task.id)).findings
            assert [(it.problem, it.seq) for it in findings] == [expected][: bool(expected)], name
        if has_history:
            await forget(rig)


async def test_temporal_shows_a_chain_forged_whole_a_made_up_one_and_a_deleted_task(apart):
    rig = apart
    await rig.run(TEAM)
    original = await events_of(rig)
    await rewrite(rig, lambda e: rechained(e[:2] + e[3:]))
    assert await found(rig) == [("changed", 3)]
    await rewrite(rig, lambda _: original + rechained([edited(it, chain_id="made up") for it in original]))
    assert await found(rig) == [("inserted", 1)]

    await rewrite(rig, lambda _: [])
    await until(lambda: rig.client.has_task(rig.tasks[0].id))
    everything = await rig.cli("verify", "--since", "10m")
    assert (everything.returncode, f"{rig.tasks[0].id}: event 1 of chain" in everything.stdout) == (1, True)
    repaired = await rig.cli("verify", rig.tasks[0].id, "--repair", "--json")
    assert (repaired.returncode, orjson.loads(repaired.stdout)["restored"]) == (0, 8)
    assert await events_of(rig) == original


async def test_with_a_key_a_chain_cannot_be_forged_and_an_old_key_still_verifies(
    retinue_settings, model, tmp_path
):
    model.always("a", "ok")
    async with Rig(replace(retinue_settings, ledger_keys=("old",)), model, tmp_path) as rig:
        await rig.run(TEAM)
        async with Client(replace(retinue_settings, ledger_keys=("new", "old"))) as rotated:
            assert await found(rig, rotated) == []
        execute(rig, f"ALTER TABLE event_log DELETE WHERE team = '{rig.name}' AND seq = 2")
        async with Client(retinue_settings) as keyless:
            with pytest.raises(RetinueError, match="is signed"):
                await found(rig, keyless, repair=True)
        assert await found(rig, repair=True) == []
        # Another task id, so that Temporal has nothing to say.
        forged = rechained([edited(it, trace_id=rig.name) for it in await events_of(rig)])
        await Writer(await rig.client.services.database(), ["guess"]).write(forged, at_once=True)
        assert [(it.problem, it.seq) for it in (await rig.client.verify(rig.name)).findings] == [
            ("unsigned", 1)
        ]


async def test_a_parent_vouches_for_its_sub_teams_chain(rig):
    name = rig.write_other("sub", TEAM)
    await rig.run("flow: [{team: sub}]")
    await rewrite(rig, lambda events: [it for it in events if it.team != name])
    assert await found(rig) == [("deleted", 1)]
    assert await found(rig, repair=True) == []


async def test_a_running_task_verifies_until_a_delivered_event_is_removed(rig):
    await rig.held("flow: [{agent: a}, {approval: Go}]")

    async def is_at_rest():
        return not await rig.tasks[0].is_busy()

    await until(is_at_rest)
    assert await found(rig) == []
    await rewrite(rig, lambda events: events[:-1])
    assert await found(rig) == [("cut_off", 6)]


async def terminated_mid_calls(rig, model):
    gate = Gate()
    model.script("a", Reply("never", gate=gate))
    rig.write("flow: [{parallel: [{agent: a}, {tool: pay}, {approval: Go}]}]", PAY)
    [worker] = await rig.spawn_workers(1)
    task = await rig.start()
    await until(lambda: gate.waiting and rig.effects)
    await rig.hold()
    worker.kill()
    await (await rig.temporal()).get_workflow_handle(task.id).terminate()


async def assert_complete(rig):
    assert await rig.column("tasks", "(status, error)") == [["failed", "its workflow was terminated"]]
    assert await rig.column("model_calls", "(outcome, estimated)") == [["lost", True]]
    assert (await rig.column("tool_calls", "outcome"), await rig.column("holds", "decision")) == (
        ["in_doubt"],
        ["cancelled"],
    )
    assert await found(rig) == []


async def test_repair_completes_a_terminated_task_with_no_worker(rig, model):
    await terminated_mid_calls(rig, model)
    assert [problem for problem, _ in await found(rig)] == ["terminated"]
    await found(rig, repair=True)
    await assert_complete(rig)


async def test_a_replay_that_is_too_slow_leaves_the_chain_open_for_the_next_try(rig, model, monkeypatch):
    await terminated_mid_calls(rig, model)
    create = termination._Watcher.create_instance

    def create_slow_instance(*arguments):
        instance = create(*arguments)
        activate, delays = instance.activate, [2.5]
        instance.activate = lambda act: time.sleep(delays.pop() if delays else 0) or activate(act)
        return instance

    with monkeypatch.context() as patch:
        patch.setattr(termination._Watcher, "create_instance", create_slow_instance)
        with pytest.raises(RetinueError, match="too busy"):
            await found(rig, repair=True)
    await found(rig, repair=True)
    await assert_complete(rig)


async def test_the_sweeper_does_so_unasked(rig, model):
    await terminated_mid_calls(rig, model)
    await rig.enter_async_context(rig.client.worker(rig.folder))
    await until(lambda: rig.rows("tasks", where="ended_at IS NOT NULL"))
    await assert_complete(rig)


async def test_no_id_or_date_hides_a_row_and_a_tasks_stored_values_are_checked(alone):
    alone.verifies = False
    await alone.serve("flow: [{tool: echo}]")
    # Only a plain client can give a task an id like the engine's own.
    temporal, id = await alone.temporal(), "retinue-steward-of-nothing"
    await temporal.execute_workflow(
        "Task", {"input": "x" * 100_000}, id=id, task_queue=f"retinue.{alone.name}"
    )
    report = await alone.client.verify()
    assert (report.ok, report.witnessed) == (True, 1)
    for trace_id, at in [("''", "at"), ("unhex('FF')", "at"), ("'old'", "at - INTERVAL 60 YEAR")]:
        copy = f"SELECT * REPLACE ({trace_id} AS trace_id, {at} AS at) FROM event_log WHERE seq = 1 LIMIT 1"
        execute(alone, f"INSERT INTO event_log {copy}")
    assert sorted(it.problem for it in (await alone.client.verify()).findings) == [
        "changed",
        "inserted",
        "inserted",
    ]
    execute(alone, "ALTER TABLE stored_values UPDATE data = '1' WHERE true")
    assert {(it.problem, it.seq) for it in (await alone.client.verify(id)).findings} == {("changed", 0)}
