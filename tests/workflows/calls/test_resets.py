"""A reset repeats no write, though Temporal sends the new run the answers that the old one got."""

from contextlib import suppress

import pytest
from rig import until

from retinue import RetinueError
from retinue.testing import Call

pytestmark = pytest.mark.services

PAY = """
@tool
def pay(who: str):
    if did(who) == 1 and who == "flow":
        raise OSError("the line went dead")
"""
TEAM = """
on_failure: hold
agents: [{name: a, tools: [{tool: pay, approval: true}]}]
flow: [{approval: Go}, {tool: pay, input: flow}, {agent: a}, {team: below/}]
"""


async def test_no_point_of_reset_repeats_a_write(rig, model):
    model.always(
        "a", lambda it: "done" if it.body["messages"][-1]["role"] == "tool" else Call("pay", who="a")
    )
    rig.write_other("below", "on_failure: hold\nflow: [{approval: Go}, {tool: pay, input: child}]", PAY)
    await rig.serve(TEAM, PAY)
    task = await rig.start()
    for decision in ("approve", "retry", "approve", "approve"):
        await rig.answer(await rig.hold(task), decision)
    await task.result()
    [history] = await rig.histories(task.id)
    for point in range(sum(it.HasField("workflow_task_completed_event_attributes") for it in history.events)):
        await rig.reset(task, history, point, wait=False)
        while isinstance(holds := await task.result_or_holds(), list):
            with suppress(RetinueError):  # An answer that was sent again came first.
                await rig.answer(holds[0], "reject" if holds[0].kind == "in_doubt" else "approve")
        assert rig.effects == ["flow", "flow", "a", "child"], point
        assert (await rig.client.verify(task.id)).findings == [], point


@pytest.mark.parametrize("workflow_task", [0, 1])
async def test_a_reset_does_not_redo_a_write(rig, workflow_task):
    await rig.run("flow: [{tool: echo}, {tool: pay}]", 1, '@tool\ndef pay(): did("pay")')
    [task] = rig.tasks
    hold = await rig.reset(task, (await rig.histories(task.id))[0], workflow_task)
    assert (hold.kind, rig.effects) == ("in_doubt", ["pay"])
    await rig.answer(hold, "resolve", data=None)
    assert (await task.result()).status == "success"
    assert await rig.column("tool_calls", "outcome", "tool = 'pay'") == ["ok", "in_doubt"]
    assert len(set(await rig.column("events", "chain_id"))) == 2


@pytest.mark.parametrize("workflow_task", [0, 1])
async def test_after_a_reset_finally_counts_a_write_that_it_did_not_reach_as_in_doubt(rig, workflow_task):
    told = "{tool: echo, id: told, input: {value: '{{ outcome.in_doubt }}'}}"
    team = f"flow: [{{tool: echo}}, {{approval: Go}}, {{tool: pay}}]\nfinally: [{told}]"
    await rig.answer(await rig.held(team, 1, tools='@tool\ndef pay(): did("pay")'), "approve")
    [task] = rig.tasks
    await task.result()
    await rig.answer(await rig.reset(task, (await rig.histories(task.id))[0], workflow_task), "reject")
    await task.result()
    assert sorted(await rig.column("tool_calls", "result", "step = 'told'")) == ['["pay"]', "[]"]


async def test_an_approval_that_a_reset_sends_again_does_not_redo_the_write(rig):
    team = "flow: [{approval: Go}, {tool: pay}]"
    await rig.answer(await rig.held(team, tools='@tool\ndef pay(): did("pay")'), "approve")
    [task] = rig.tasks
    await task.result()
    await rig.reset(task, (await rig.histories(task.id))[0], 1)
    await until(lambda: rig.rows("holds", where="kind = 'in_doubt'"))
    assert rig.effects == ["pay"]


async def test_a_reset_of_a_continued_run_does_not_redo_a_write(restless):
    team = "flow: [{for_each: input, concurrency: 1, do: [{tool: pay}]}]"
    await restless.run(team, list(range(8)), "@tool\ndef pay(n: int): did(n)")
    [task] = restless.tasks
    hold = await restless.reset(task, (await restless.histories(task.id))[1], 0)
    assert (hold.kind, restless.effects) == ("in_doubt", list("01234567"))


@pytest.mark.parametrize("workflow_task", [0, 1])
async def test_a_task_that_is_reset_while_it_runs_verifies_before_and_after_its_old_chain_is_ended(
    rig, workflow_task
):
    await rig.held("flow: [{tool: echo}, {tool: echo}, {approval: Go}]", 1)
    [task] = rig.tasks
    hold = await rig.reset(task, (await rig.histories(task.id))[0], workflow_task)
    await rig.answer(hold, "approve")
    await task.result()
    assert (await rig.client.verify(task.id)).ok
    assert (await rig.client.verify(task.id, repair=True)).ok
    assert len(await rig.rows("events", where="kind = 'chain_ended'")) == 1
    assert await rig.column("tasks", "status") == ["success"]


@pytest.mark.parametrize("has_started", [True, False], ids=["after its start", "before its start"])
async def test_a_reset_replaces_a_running_sub_team_and_repeats_none_of_its_writes(rig, has_started):
    rig.write_other("below", "on_failure: hold\nflow: [{tool: pay, input: child}, {approval: Go}]", PAY)
    first = await rig.held("flow: [{team: below/}]")
    [task] = rig.tasks
    await rig.reset(task, (await rig.histories(task.id))[0], -1 if has_started else 0, wait=False)
    doubt = await until(lambda: hold_of_kind(task, "in_doubt"))
    await rig.answer(doubt, "resolve", data=None)
    await rig.answer(await until(lambda: hold_of_kind(task, "approval")), "approve")
    assert ((await task.result()).status, rig.effects) == ("success", ["child"])
    await until(lambda: rig.rows("holds", where=f"hold_id = '{first.hold_id}' AND decision = 'cancelled'"))


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_team_that_a_reset_left_running_starts_no_write(rig, depth):
    rig.write_other("inner", "on_failure: hold\nflow: [{approval: Go}, {tool: pay, input: child}]", PAY)
    rig.write_other("outer", "on_failure: hold\nflow: [{team: ../inner/}]")
    old = await rig.held(f"flow: [{{team: {['inner', 'outer'][depth - 1]}/}}]")
    [task] = rig.tasks
    await rig.reset(task, (await rig.histories(task.id))[0], 0, wait=False)
    await rig.answer(await until(lambda: hold_of_kind(task, "approval")), "approve")
    await rig.answer(await until(lambda: hold_of_kind(task, "in_doubt")), "retry")
    assert (await task.result()).status == "success"
    with suppress(RetinueError):
        await rig.answer(old, "approve")
    await until(lambda: rig.rows("events", where="kind = 'team_ended' AND facts LIKE '%cancelled%'"))
    assert rig.effects == ["child"]


@pytest.mark.parametrize("flow", ["[{team: below/}]", "[{tool: slow}]"], ids=["in a sub-team", "in the task"])
async def test_a_write_that_is_running_at_a_reset_gets_a_warning(rig, flow):
    slow = '@tool\ndef slow():\n    did("slow")\n    wait_for("go")'
    rig.write_other("below", "on_failure: hold\nflow: [{tool: slow}]", slow)
    await rig.serve(f"flow: {flow}", slow)
    task = await rig.start()
    await until(lambda: rig.effects)
    await rig.reset(task, (await rig.histories(task.id))[0], 0, wait=False)
    doubt = await until(lambda: hold_of_kind(task, "in_doubt"))
    rig.release("go")
    await until(
        lambda: rig.rows("events", where="kind = 'warning' AND facts LIKE '%may have been made twice%'")
    )
    await rig.answer(doubt, "resolve", data=None)
    await task.result()


async def hold_of_kind(task, kind):
    return next((it for it in await task.holds() if it.kind == kind), None)
