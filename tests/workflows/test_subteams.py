"""A sub-team shares its parent's trace, tenant, budget, cancellation and queue of holds."""

import pytest
from rig import until
from temporalio.client import WorkflowExecutionStatus, WorkflowUpdateFailedError

from retinue.testing import Gate, HttpReply, Reply

CALL = Reply("ok", tokens=(40, 100))
PAY = "@tool\ndef pay(amount: int): return did(amount)"


async def children_of(rig, task):
    temporal = await rig.temporal()
    pending = (await temporal.get_workflow_handle(task.id).describe()).raw_description.pending_children
    return [temporal.get_workflow_handle(child.workflow_id) for child in pending]


async def test_the_tokens_of_three_levels_add_up_in_result_budget_and_sql(rig, model):
    bottom = rig.write_other("mid/bottom", "agents: [{name: c}]\nflow: [{agent: c}]")
    mid = rig.write_other("mid", "agents: [{name: b}]\nflow: [{agent: b}, {team: bottom}]")
    for agent, tokens in [("a", (10, 2)), ("b", (100, 10)), ("c", (50, 50))]:
        model.always(agent, Reply(agent, tokens=tokens))
    hold = await rig.held(
        "budget: {tokens: 400}\nflow: [{agent: a}, {team: mid}, {id: last, agent: a, input: %s}]"
        % ("x" * 100),
        tenant="acme",
    )
    assert "the task has spent 222 of its 400 tokens" in hold.summary
    await rig.answer(hold, "approve", tokens=1000)
    envelope = await rig.result()

    assert (envelope.meta.tokens, envelope.meta.cost_usd, model.tokens) == (234, 0.000298, 234)
    assert await rig.column("tasks", "(team, input_tokens + output_tokens, cost_usd)") == [
        [rig.name, 234, 0.000298]
    ]
    calls = await rig.column("model_calls", "(trace_id, tenant, team, path)")
    assert calls[1:3] == [
        [envelope.trace_id, "acme", mid, "mid/b"],
        [envelope.trace_id, "acme", bottom, "mid/bottom/c"],
    ]
    heads = await rig.column("events", "JSONExtractString(facts, 'head')", "kind = 'team_returned'")
    assert heads == await rig.column("events", "hash", "kind = 'team_ended'")
    tree = await rig.client.trace(envelope.trace_id)
    assert [(span.name, span.tokens) for span in tree.children[1].children] == [("b", 110), ("bottom", 100)]


@pytest.mark.parametrize("budget", ["{tokens: 2000}", "{daily: {tokens: 2000}}"])
async def test_wide_sub_teams_use_the_budget_up_and_never_pass_it(rig, model, budget):
    rig.write_other("mid/bottom", "flow: [{for_each: 'range(4)', tolerate: 9, do: [{agent: a, input: ''}]}]")
    rig.write_other("mid", "flow: [{for_each: 'range(2)', do: [{team: bottom}]}]")
    model.always("a", CALL)
    envelope = await rig.run(f"budget: {budget}\nflow: [{{for_each: 'range(3)', do: [{{team: mid}}]}}]")
    # 14 calls fit, and nothing stops one of them.
    assert (envelope.status, envelope.meta.tokens, model.tokens) == ("success", 1960, 1960)


async def test_a_sub_teams_branches_run_together_and_the_parents_people_top_it_up(rig, model):
    gate = Gate()
    rig.write_other("sub", "holds: {approvers: bo}\nflow: [{for_each: 'range(6)', do: [{agent: a}]}]")
    model.always("a", Reply("ok", tokens=(40, 100), gate=gate))
    await rig.serve("on_failure: hold\nbudget: {tokens: 600}\nholds: {approvers: ann}\nflow: [{team: sub}]")
    await rig.start()
    await until(lambda: gate.waiting == 3)
    gate.open()
    hold = await rig.hold()
    assert (hold.kind, hold.approvers, hold.step) == ("budget", ["ann"], "sub")
    await until(lambda: is_idle(rig.tasks[0]))
    await rig.answer(hold, "approve", tokens=5000)
    assert (await rig.result()).meta.tokens == 840


async def is_idle(task):
    return not await task.is_busy()


async def test_its_holds_are_in_the_same_queue_and_can_be_answered_through_the_parent(rig):
    rig.write_other("mid/bottom", "flow: [{approval: Pay}, {tool: pay, input: {amount: 1}}]", PAY)
    rig.write_other("mid", "flow: [{team: bottom}]")
    hold = await rig.held("holds: {approvers: ann}\nflow: [{team: mid}]")
    task = rig.tasks[0]
    assert (hold.trace_id, hold.approvers, hold.step) == (task.id, ["ann"], "mid/bottom/approval")
    assert await until(lambda: rig.client.holds(team=rig.name)) == [hold]
    assert ((await task.status()).state, (await task.status()).holds) == ("waiting", [hold])
    await until(lambda: rig.rows("tasks", where="status = 'waiting'"))

    parent = (await rig.temporal()).get_workflow_handle(task.id)
    answer = {"hold_id": hold.hold_id, "decision": "approve"}
    with pytest.raises(WorkflowUpdateFailedError) as refused:
        await parent.execute_update("answer", answer | {"by": "eve"})
    assert "`eve` may not answer" in refused.value.cause.message
    await parent.execute_update("answer", answer | {"by": "ann"})
    assert (await task.result()).data == 1
    assert await rig.column("tool_calls", "hold_id") == [hold.hold_id]


async def test_a_rejection_below_rejects_the_task(rig):
    rig.write_other("sub", "flow: [{approval: Go}]")
    await rig.answer(await rig.held("flow: [{team: sub}, {fail: unreachable}]"), "reject")
    envelope = await rig.result()
    assert (envelope.status, envelope.meta.rejection.by) == ("rejected", "ann")


async def test_cancelling_during_a_sub_teams_call_closes_holds_and_records_the_spend(rig, model):
    gate = Gate()
    model.script("a", Reply("never", gate=gate))
    model.script("b", "tidied")
    body = "agents: [{name: a}, {name: b}]\nfinally: [{agent: b, input: x}]\n"
    rig.write_other("sub", body + "flow: [{parallel: [{agent: a}, {approval: Go}]}, {id: next, agent: a}]")
    await rig.held("flow: [{team: sub}]")
    await until(lambda: gate.waiting)
    [child] = await children_of(rig, rig.tasks[0])
    await rig.tasks[0].cancel()
    envelope = await rig.result()

    assert (envelope.status, (await child.describe()).status) == (
        "cancelled",
        WorkflowExecutionStatus.CANCELED,
    )
    assert await rig.column("holds", "decision") == ["cancelled"]
    assert await rig.column("model_calls", "outcome") == ["cancelled", "ok"]
    assert [envelope.meta.tokens] == await rig.column("tasks", "input_tokens + output_tokens")


@pytest.mark.services
async def test_a_siblings_failure_lets_a_sub_teams_write_finish(rig, model):
    gate = Gate()
    model.script("a", Reply(finish="cut_off", gate=gate))
    slow = "@tool\ndef pay(amount: int):\n    did('begun'); wait_for('go'); return did(amount)"
    rig.write_other("sub", "flow: [{tool: pay, input: {amount: 1}}, {tool: pay, input: {amount: 2}}]", slow)
    await rig.serve("agents: [{name: a, retries: 0}]\nflow: [{parallel: [{team: sub}, {agent: a}]}]")
    task = await rig.start()
    await until(lambda: rig.effects)
    gate.open()
    [child] = await children_of(rig, task)

    async def is_recalled():
        events = (await child.fetch_history()).events
        return any(it.workflow_execution_signaled_event_attributes.signal_name == "recall" for it in events)

    await until(is_recalled)
    rig.release("go")
    assert ((await task.result()).error.code, rig.effects) == ("invalid_output", ["begun", "1"])
    assert await rig.column("tool_calls", "outcome") == ["ok"]


@pytest.mark.services
async def test_a_terminated_child_is_charged_in_full_and_a_terminated_parent_cancels_its_child(rig, model):
    gate = Gate()
    model.always("a", Reply("ok", gate=gate))
    rig.write_other("sub", "flow: [{agent: a}]")
    await rig.serve("flow: [{team: sub}]")
    first, second = await rig.start(), await rig.client.start(rig.name)
    await until(lambda: gate.waiting == 2)
    [doomed], [orphan] = await children_of(rig, first), await children_of(rig, second)
    await doomed.terminate()
    await (await rig.temporal()).get_workflow_handle(second.id).terminate()
    envelope = await first.result()
    assert "ended without a word" in envelope.error.message
    assert envelope.meta.tokens > 100
    assert (await (await rig.client.task(orphan.id)).result()).status == "cancelled"
    gate.open()


async def test_failures_bad_input_and_large_values_cross_the_boundary(rig, model):
    model.script("a", HttpReply(400, "broken"))
    below = "on_failure: hold\ninput_schema: {text: string}\nflow: [{agent: a, when: input.text == 'fail'}]"
    name = rig.write_other("sub", below)
    await rig.serve("flow: [{team: sub}]")
    large = {"text": "x" * 200_000}
    assert (await (await rig.start(large)).result()).data == large
    for wrong in ({"text": 1}, {"text": ["x" * 200_000]}):
        assert (await (await rig.start(wrong)).result()).error.code == "invalid_input"
    error = (await (await rig.start({"text": "fail"})).result()).error
    assert (error.code, error.message.partition(":")[0]) == ("model_error", f"`{name}`")


@pytest.mark.services
async def test_a_sub_team_outlives_its_worker_and_runs_as_it_was_pinned(rig):
    """The answer also queries a cold worker while a timer is due, which the rig's replay then checks."""
    rig.write_other("sub", "flow: [{tool: echo, input: pinned}]")
    rig.write_other("ask", "flow: [{approval: Go}]")
    rig.write("flow: [{team: ask}, {team: sub}]")
    [worker] = await rig.spawn_workers(1)
    hold = await rig.hold(await rig.start())
    worker.kill()
    rig.write_other("sub", "flow: [{tool: echo, input: edited}]")
    await rig.serve("flow: [{team: ask}, {team: sub}]")
    await rig.answer(hold, "approve")
    assert (await rig.result()).data == "pinned"


async def test_a_sub_team_on_hold_does_not_stop_a_sibling_when_the_history_is_long(restless):
    restless.write_other("sub", "flow: [{approval: Go}]")
    flow = "flow: [{parallel: [{team: sub}, {for_each: 'range(8)', concurrency: 1, do: [{tool: pay}]}]}]"
    hold = await restless.held(flow, tools=PAY)
    await until(lambda: len(restless.effects) == 8)
    await restless.answer(hold, "approve")
    assert (await restless.result()).status == "success"


async def test_two_teams_sub_teams_of_one_name_each_run_their_own_tools(rig):
    for top in "ab":
        rig.write_other(f"{top}/helper", "flow: [{tool: send}]", f"@tool\ndef send(): return '{top}'")
        rig.write_other(top, "flow: [{for_each: 'range(4)', do: [{team: helper}]}]")
    await rig.enter_async_context(rig.client.worker(rig.folder / "a", rig.folder / "b"))
    assert [(await rig.client.run(f"{rig.name}-{top}")).data for top in "ab"] == [["a"] * 4, ["b"] * 4]
