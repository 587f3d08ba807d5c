"""An operator stops a tool, for running tasks too."""

import json

import pytest
from rig import until

from retinue import RetinueError
from retinue.schemas.payloads.coordination import coordinator_id
from retinue.testing import Call

PAY = "@tool\ndef pay(): return did('pay')"


async def waits(rig, count=1):
    async def enough():
        found = await rig.column("events", "JSONExtractString(facts, 'why')", "kind = 'waiting'")
        return found if len(found) >= count else None

    return await until(enough)


async def test_a_running_tasks_approved_call_waits_through_a_new_coordinator_until_the_release(restless):
    rig = restless
    hold = await rig.held("flow: [{approval: Go?}, {tool: pay}]", tools=PAY)
    assert await rig.client.freeze_tool(rig.name, "pay", by="ann", note="it pays twice")
    await (await rig.temporal()).get_workflow_handle(coordinator_id(rig.name)).terminate()
    await rig.answer(hold, "approve")
    why, *_ = await waits(rig)
    assert "ann froze it: it pays twice" in why
    assert (f"retinue tools release {rig.name} pay" in why, rig.effects) == (True, [])
    assert await rig.client.release_tool(rig.name, "pay", by="bo")
    assert ((await rig.result()).status, rig.effects) == ("success", ["pay"])
    await until(lambda: rig.rows("events", where="kind = 'order' AND facts LIKE '%release%'"))
    orders = map(json.loads, await rig.column("events", "facts", "kind = 'order'"))
    assert [(it["action"], it["tool"], it["by"]) for it in orders] == [
        ("freeze", "pay", "ann"),
        ("release", "pay", "bo"),
    ]


async def test_a_freeze_covers_one_tenant_and_no_agent_of_that_name_and_a_waiting_task_can_be_cancelled(
    rig, model
):
    model.always("pay", "ok")
    await rig.serve("on_failure: hold\nagents: [{name: pay}]\nflow: [{agent: pay}, {tool: pay}]", PAY)
    await (await rig.start(tenant="x")).result()
    await rig.client.freeze_tool(rig.name, "pay", by="ann", tenant="x")
    assert (await (await rig.start(tenant="y")).result()).status == "success"
    barred = await rig.start(tenant="x")
    await waits(rig)
    await barred.cancel()
    assert ((await barred.result()).status, rig.effects, len(model.requests)) == ("cancelled", ["pay"] * 2, 3)
    assert [row["state"] for row in await rig.client.agents(team=rig.name)] == ["ok"]


async def test_where_nothing_may_wait_an_agent_is_told_and_a_step_fails(rig, model):
    model.script("a", Call("pay"), "sorry")
    body = "agents: [{name: a, tools: [pay]}]\nflow: [{agent: a, when: input}, {tool: pay}]"
    await rig.run(body, False, PAY)
    await rig.client.freeze_tool(rig.name, "pay", by="ann")
    error = (await (await rig.start(True)).result()).error
    assert (error.code, "is frozen" in error.message, rig.effects) == ("tool_error", True, ["pay"])
    assert "`pay` is frozen" in model.requests[1].text


async def test_an_order_given_with_no_worker_bars_the_first_call_of_the_next(rig):
    async with rig.client.worker(rig.write("flow: [{tool: pay}]", PAY)):
        await (await rig.start()).result()
    with pytest.raises(RetinueError, match="has no tool `pai`; did you mean `pay`"):
        await rig.client.freeze_tool(rig.name, "pai", by="ann")
    assert not await rig.client.freeze_tool(rig.name, "pay", by="ann")
    assert ((await rig.run("flow: [{tool: pay}]", tools=PAY)).status, rig.effects) == ("failed", ["pay"])


async def test_a_freeze_reaches_the_sub_teams_tool_of_that_name(rig):
    rig.write_other("below", "on_failure: hold\nflow: [{tool: pay}]", PAY)
    hold = await rig.held("flow: [{approval: Go?}, {team: below}]")
    assert await rig.client.freeze_tool(rig.name, "pay", by="ann")
    await rig.answer(hold, "approve")
    [why] = await waits(rig)
    assert (f"retinue tools release {rig.name} pay" in why, rig.effects) == (True, [])
    await rig.client.release_tool(rig.name, "pay", by="ann")
    assert ((await rig.result()).status, rig.effects) == ("success", ["pay"])
