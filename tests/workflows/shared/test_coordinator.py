"""A coordinator that somebody has ended loses no spend, lease, top-up or freeze."""

import asyncio
import json

import pytest
from rig import replay, until
from temporalio.common import WorkflowIDConflictPolicy

from retinue import RetinueError
from retinue.schemas.payloads.coordination import COORDINATOR_TYPE, Caps, Claim, coordinator_id
from retinue.schemas.payloads.fork import BatchBudget
from retinue.schemas.team_file.definition import task_queue
from retinue.simulator import commands
from retinue.temporal.coordinator import consult
from retinue.testing import Gate, Reply

CALL = Reply("ok", tokens=(40, 100))
TWO_CALLS = "budget: {daily: {tokens: 400}}\nflow: [{agent: a}]"


async def outcome(rig, input=None, **options):
    envelope = await (await rig.start(input, **options)).result()
    return envelope.error.code if envelope.error else envelope.status


async def handle_of(rig):
    return (await rig.temporal()).get_workflow_handle(coordinator_id(rig.name))


async def terminate(rig):
    await (await handle_of(rig)).terminate()


async def cancel(rig):
    await (await handle_of(rig)).cancel()


def delete(rig, team=None):
    """As if Temporal's retention had passed, so that only the ledger is left."""
    server = rig.simulation.server
    commands.terminate(server, server.newest.pop(coordinator_id(team or rig.name)))


async def recorded(rig, kind, count=1):
    async def enough():
        found = await rig.column("events", "facts", f"kind = '{kind}'")
        return [json.loads(facts) for facts in found] if len(found) >= count else None

    return await until(enough)


async def frozen(rig):
    rows = [*await rig.client.agents(team=rig.name), *await rig.client.tools(team=rig.name)]
    return [(row.get("agent") or row["tool"], row["tenant"]) for row in rows if row["state"] == "frozen"]


@pytest.mark.services
async def test_spend_and_freezes_outlast_a_cancel_a_termination_and_the_loss_of_the_history(rig, model):
    async def terminate_and_serve(rig):
        await terminate(rig)
        await rig.serve(TWO_CALLS)

    async def replace(rig):
        await (await rig.temporal()).start_workflow(
            COORDINATOR_TYPE,
            "",
            id=coordinator_id(rig.name),
            task_queue=task_queue(rig.name),
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )

    model.always("a", CALL)
    async with rig.client.worker(rig.write(TWO_CALLS)):
        assert [await outcome(rig), await outcome(rig)] == ["success"] * 2
        await rig.client.freeze(rig.name, "a", tenant="x", by="ann")
        await recorded(rig, "task_ended", 2)
    for number, end in enumerate([terminate_and_serve, cancel, replace], 1):
        await end(rig)
        recoveries = await recorded(rig, "recovery", number)
        assert (await outcome(rig), await frozen(rig)) == ("budget_exceeded", [("a", "x")])
        await replay(await (await handle_of(rig)).fetch_history())
    assert [(it["source"], it["spent"]["daily"]["tokens"], it["freezes"]) for it in recoveries] == [
        ("temporal", 280, 1),
        ("temporal", 280, 1),
        ("ledger", 280, 1),
    ]
    assert (await rig.client.verify(coordinator_id(rig.name))).ok


async def test_cancel_refuses_a_workflow_that_is_not_a_task(rig, model):
    model.always("a", CALL)
    await rig.run(TWO_CALLS)
    coordinator = await rig.client.task(coordinator_id(rig.name))
    with pytest.raises(RetinueError, match="is not a task"):
        await coordinator.cancel()
    assert not rig.simulation.server.newest[coordinator.id].is_cancel_requested


@pytest.mark.parametrize("end", [terminate, cancel])
async def test_a_lease_in_use_stays_held_and_counts_once_even_with_the_ledger_down(rig, model, end):
    model.script("a", Reply("ok", tokens=(10, 10), gate=(gate := Gate())), CALL)
    await rig.serve("budget: {daily: {tokens: 250}}\nflow: [{agent: a}]")
    first = await rig.start()
    await until(lambda: gate.waiting)
    rig.simulation.database.is_down = True
    await end(rig)
    second = await rig.start()
    await until(lambda: waits_for_a_lease(rig, second))
    gate.open()
    assert [(await task.result()).status for task in (first, second)] == ["success"] * 2
    assert "has spent 160 of its daily 250" in (await (await rig.start()).result()).error.message
    rig.simulation.database.is_down = False
    assert (await recorded(rig, "recovery"))[0]["leases"] == 1


def waits_for_a_lease(rig, task):
    history = rig.simulation.server.newest[task.id].history
    issued = [command for step in (history.steps if history else ()) for command in step.commands]
    return any(b"other tasks hold" in command.user_metadata.summary.data for command in issued)


async def test_a_coordinator_that_is_ended_again_before_it_has_taken_over_passes_the_state_on(rig, model):
    model.always("a", CALL)
    async with rig.client.worker(rig.write(TWO_CALLS)):
        assert [await outcome(rig), await outcome(rig)] == ["success"] * 2
    await terminate(rig)
    assert not await rig.client.freeze(rig.name, "a", tenant="x", by="ann")
    await terminate(rig)
    assert not await rig.client.freeze(rig.name, "a", tenant="y", by="ann")
    await rig.serve(TWO_CALLS)
    assert (await outcome(rig), await frozen(rig)) == ("budget_exceeded", [("a", "y")])
    assert [it["source"] for it in await recorded(rig, "recovery")] == ["temporal"]


async def test_an_order_that_the_ledger_had_not_got_is_delivered_by_the_next_coordinator(rig, model):
    model.always("a", CALL)
    await rig.run(TWO_CALLS)
    await (await handle_of(rig)).signal("order", {"action": "freeze", "agent": "a", "by": "ann"})
    await until(lambda: frozen(rig))
    await terminate(rig)
    assert (await recorded(rig, "order"))[0]["by"] == "ann"


async def test_the_ledger_gives_back_each_tenants_spend_and_top_ups(rig, model):
    model.always("a", CALL)
    await rig.serve("on_failure: hold\nbudget: {monthly: {tokens: 250, per: tenant}}\nflow: [{agent: a}]")
    assert [await outcome(rig, tenant=tenant) for tenant in "xy"] == ["success"] * 2
    await rig.answer(await rig.hold(await rig.start(tenant="x")), "approve", tokens=300)
    await rig.result()
    await recorded(rig, "task_ended", 3)
    await recorded(rig, "top_up")
    delete(rig)
    assert [await outcome(rig, tenant=tenant) for tenant in "xz"] == ["success"] * 2
    assert "spent 420 of its monthly 550" in (await rig.hold(await rig.start(tenant="x"))).summary
    assert "spent 140 of its monthly 250" in (await rig.hold(await rig.start(tenant="y"))).summary


async def test_the_ledger_gives_back_the_freezes_that_stand(rig, model):
    model.script("a", {"state": "error"})
    agent = "{name: a, output_schema: {state: [ok, error]}, breaker: {freeze_when: output.state == 'error'}}"
    await rig.run(f"agents: [{agent}]\nflow: [{{agent: a}}]", tenant="x")
    await rig.client.freeze(rig.name, "a", tenant="y", by="ann")
    await rig.client.release(rig.name, "a", tenant="y", by="ann")
    await rig.client.freeze_tool(rig.name, "echo", by="ann")
    await recorded(rig, "order", 3)
    delete(rig)
    assert await outcome(rig, tenant="x") == "agent_paused"
    await recorded(rig, "recovery")
    assert await frozen(rig) == [("a", "x"), ("echo", None)]


async def test_the_ledger_gives_back_the_spend_of_sub_teams_and_of_a_batch(rig, model):
    model.always("a", CALL)
    below = rig.write_other("below", "budget: {daily: {tokens: 9000}}\nflow: [{agent: a}]")
    await rig.serve("budget: {daily: {tokens: 9000}}\nflow: [{agent: a}, {team: below}]")
    batch = BatchBudget(id=rig.name, tokens=400)
    assert await outcome(rig, batch=batch) == "success"
    await recorded(rig, "task_ended")
    delete(rig)
    delete(rig, f"{rig.name}/{below}")
    assert await outcome(rig, batch=batch) == "budget_exceeded"
    assert sorted(it["spent"]["daily"]["tokens"] for it in await recorded(rig, "recovery", 2)) == [140, 280]


async def test_with_only_the_ledger_left_leases_wait_for_it_and_for_undelivered_events(rig, model):
    model.always("a", CALL)
    await rig.serve(TWO_CALLS)
    assert await outcome(rig) == "success"
    rig.simulation.database.is_down = True
    assert await outcome(rig) == "success"
    delete(rig)
    waiting, cancelled = await rig.start(), await rig.start()
    await until(lambda: waits_for_a_lease(rig, waiting) and waits_for_a_lease(rig, cancelled))
    await cancelled.cancel()
    assert (await asyncio.wait_for(cancelled.result(), 60)).status == "cancelled"
    rig.simulation.database.is_down = False
    assert ((await waiting.result()).error.code, len(model.requests)) == ("budget_exceeded", 2)


async def test_with_only_the_ledger_left_a_lease_in_use_counts_when_its_task_reports(rig, model):
    model.script("a", CALL, Reply("ok", tokens=(40, 100), gate=(gate := Gate())))
    await rig.run(TWO_CALLS)
    await recorded(rig, "task_ended")
    await rig.start()
    await until(lambda: gate.waiting)
    delete(rig)
    await recorded(rig, "recovery")
    gate.open()
    assert (await rig.result()).status == "success"
    assert "has spent 280 of" in (await (await rig.start()).result()).error.message


@pytest.mark.services
async def test_a_busy_coordinator_stays_quick_to_take_over(rig):
    await rig.serve("flow: [{tool: echo}]")
    caps, temporal = Caps(rates=[(95, 3600)]), await rig.temporal()
    claim = Claim(name="host", caps=caps, worker="w", running=0, waiting=1, waited_seconds=0)
    assert sum([(await consult(temporal, rig.name, [claim]))[0].admitted for _ in range(100)]) == 95
    histories = await rig.histories(coordinator_id(rig.name))
    assert max(len(it.events) for it in histories) < 450
    starts = [it.events[0].workflow_execution_started_event_attributes for it in histories]
    assert [it.priority.priority_key for it in starts] == [1, 1]
