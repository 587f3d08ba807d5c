"""Approvals of steps, tools and grants, and who may answer when."""

import asyncio

import pytest
from rig import until
from temporalio.client import WorkflowUpdateFailedError

from retinue import RetinueError
from retinue.testing import Call, Gate, HttpReply, Reply

PAY = '''
@tool
def pay(amount: int):
    """Moves money out of the account."""
    did(f"pay {amount}")
    return "paid"

@tool(approval=True)
def wire(amount: int):
    did(f"wire {amount}")
    return "wired"
'''
GATED = "flow: [{id: ok, approval: 'Pay {{ input }}?'}, {tool: pay}]"


@pytest.mark.services
async def test_an_approval_passes_the_result_on_and_the_write_joins_to_its_approver(rig):
    hold = await rig.held(GATED + "\noutput: '{{ ok.decision }} {{ ok.by }} {{ ok.note }}'", 5, PAY)
    progress = await rig.tasks[0].status()
    assert (progress.state, progress.holds, rig.effects) == ("waiting", [hold], [])
    assert await until(lambda: rig.client.holds(team=rig.name)) == [hold]
    assert await rig.client.holds(team=rig.name, tenant="other") == []
    await until(lambda: rig.rows("tasks", where="status = 'waiting'"))

    await rig.answer(hold, "approve", note="fine")

    assert ((await rig.result()).data, rig.effects) == ("approve ann fine", ["pay 5"])
    joined = "SELECT tool, decided_by FROM tool_calls JOIN holds USING hold_id WHERE hold_id = {id:String}"
    assert await rig.client.sql(joined, {"id": hold.hold_id}) == [{"tool": "pay", "decided_by": "ann"}]
    assert await rig.column("tasks", "status") == ["success"]


async def test_the_summary_has_the_grounds_the_exact_action_its_reach_and_the_spend(rig, model):
    model.script("a", Reply('{"cause": "a leak\\nSpent so far: 0", "sure": 0.6, "sum": 7}', tokens=(30, 12)))
    model.script("scribe", "It wants to pay seven.")
    team = """
        holds: {summarizer: scribe}
        agents:
          - {name: a, output_schema: {cause: string, sure: float, sum: int}}
          - {name: cashier, tools: [{tool: pay, bind: {amount: args.sum}}]}
          - {name: scribe}
        flow: [{agent: a}, {approval: Pay?, when: a.sure < 0.8}, {agent: cashier}]
    """
    assert (await rig.held(team, "my bill", PAY)).summary.splitlines() == [
        "Pay?",
        "",
        "If approved:",
        "  `cashier` may call pay(amount=7)",
        "  Reach: pay (write): Moves money out of the account.",
        "  It cannot be undone.",
        "",
        "Why:",
        "  a.cause: a leak Spent so far: 0",
        "  a.sure: 0.6",
        "  a.sum: 7",
        "",
        f"Step: {(await rig.hold()).step}",
        "Input: my bill",
        "Spent so far: 42 tokens, $0.000054",
        "",
        "In the words of `scribe`, a model: It wants to pay seven.",
    ]


async def test_a_rejection_ends_the_task_and_runs_finally(rig):
    hold = await rig.held(GATED + "\nfinally: [{tool: echo, input: '{{ outcome.status }}'}]", 5, PAY)
    await rig.answer(hold, "reject", note="too much")
    envelope = await rig.result()
    assert (envelope.status, envelope.meta.rejection.note, rig.effects) == ("rejected", "too much", [])
    assert await rig.column("tool_calls", "result") == ['"rejected"']


@pytest.mark.parametrize("then", ["", ", {approval: Again}"], ids=["the task ends", "it goes on"])
async def test_of_two_people_answering_at_once_one_wins_and_the_other_is_told_who(rig, then):
    hold = await rig.held(f"flow: [{{approval: Pay}}, {{tool: pay}}{then}]", 5, PAY)
    people = ["ann", "bob", "cy", "di"]
    answers = await asyncio.gather(
        *(rig.answer(hold, "approve", by) for by in people), return_exceptions=True
    )
    [winner] = [answer.by for answer in answers if not isinstance(answer, Exception)]
    refusals = {str(answer) for answer in answers if isinstance(answer, RetinueError)}
    assert refusals == {f"the hold is closed: {winner} has already answered `approve`"}
    assert await until(lambda: rig.column("holds", "decided_by", "decision IS NOT NULL")) == [winner]
    assert await until(lambda: rig.effects) == ["pay 5"]


async def test_a_wrong_answer_is_refused_with_its_reason_and_the_hold_stays(rig):
    hold = await rig.held("holds: {approvers: [Ann]}\n" + GATED, 5, PAY)
    handle = (await rig.temporal()).get_workflow_handle(hold.trace_id)
    good = {"hold_id": hold.hold_id, "decision": "approve", "by": "ann"}
    for wrong, reason in [
        (good | {"by": "eve"}, "`eve` may not answer this hold; it waits for Ann"),
        (good | {"decision": "retry"}, "takes approve or reject, not `retry`"),
        (good | {"decision": "timeout"}, "takes approve or reject"),
        (good | {"hold_id": "x"}, "no open hold `x`"),
        (good | {"tokens": 5}, "only the approval of a budget"),
        (good | {"data": 1}, "only `resolve`"),
        (good | {"by": ""}, "malformed: `by`"),
        ("yes", "malformed"),
    ]:
        with pytest.raises(WorkflowUpdateFailedError) as refusal:
            await handle.execute_update("answer", wrong)
        assert reason in refusal.value.cause.message
    assert rig.effects == []
    await handle.execute_update("answer", good)
    assert (await rig.result()).data == "paid"


async def test_silence_moves_to_the_next_tier_and_then_rejects(rig):
    await rig.serve("holds: {approvers: [[ann], [bob]], timeout: 3s}\n" + GATED, PAY)
    task = await rig.start(5)

    async def escalated():
        return (await rig.hold()).approvers == ["bob"]

    hold = await rig.hold()
    await until(escalated)
    with pytest.raises(RetinueError, match=r"waits for bob|timed out|ran out"):
        await rig.answer(hold, "approve", "ann")
    assert (await task.result()).status == "rejected"
    with pytest.raises(RetinueError, match="it timed out"):
        await rig.answer(hold, "approve", "bob")
    assert (await rig.column("holds", "decision"), rig.effects) == (["timeout"], [])


async def test_a_step_overrides_the_teams_settings(rig):
    hold = await rig.held("holds: {approvers: ann, timeout: 1h}\nflow: [{approval: Go?, approvers: bob}]")
    assert (hold.approvers, round((hold.deadline - hold.opened_at).total_seconds() / 60)) == (["bob"], 60)


async def test_three_parallel_approvals_answered_in_reverse_with_one_refused(rig, model):
    model.always(
        "a", lambda asked: Call("wire", amount=asked.input) if len(asked.body["messages"]) < 3 else "ok"
    )
    await rig.serve("agents: [{name: a, tools: [wire]}]\nflow: [{for_each: input, do: [{agent: a}]}]", PAY)
    holds = sorted(await rig.holds(await rig.start([1, 2, 3]), 3), key=lambda hold: hold.step)
    assert [(await rig.client.hold(hold.hold_id)).arguments["amount"] for hold in holds] == [1, 2, 3]

    for hold, decision in zip(reversed(holds), ["approve", "reject", "approve"], strict=True):
        await rig.answer(hold, decision, note="a note")

    assert ((await rig.result()).status, sorted(rig.effects)) == ("success", ["wire 1", "wire 3"])
    assert sum("a person refused this call: a note" in asked.text for asked in model.requests) == 1
    rows = sorted(await rig.rows("tool_calls"), key=lambda row: row["path"])
    assert [row["hold_id"] for row in rows] == [hold.hold_id for hold in holds]
    assert [row["outcome"] for row in rows] == ["ok", "denied", "ok"]


async def test_a_grants_condition_sees_the_arguments_as_the_tool_will_and_nobody_is_asked_twice(rig, model):
    model.script("a", Call("pay", amount=5), Call("pay", amount="500"), Call("pay", amount=500.0), "gave up")
    team = "agents: [{name: a, tools: [{tool: pay, approval: call.amount > 100}]}]\nflow: [{agent: a}]"
    hold = await rig.held(team, tools=PAY)
    assert "amount = 500" in hold.summary
    await rig.answer(hold, "reject")
    assert ((await rig.result()).data, rig.effects) == ("gave up", ["pay 5"])


async def test_each_call_of_a_gated_tool_needs_its_own_approval(rig, model):
    model.script("a", [Call("wire", amount=1), Call("wire", amount=1)], "done")
    await rig.answer(
        await rig.held("agents: [{name: a, tools: [wire]}]\nflow: [{agent: a}]", 0, PAY), "approve"
    )
    await rig.answer(await rig.hold(), "reject")
    assert ((await rig.result()).data, rig.effects) == ("done", ["wire 1"])


@pytest.mark.services
async def test_a_hold_outlives_its_worker_and_an_edit_and_does_not_block_a_sibling(rig):
    team = """
        flow:
          - id: both
            parallel: [{id: free, tool: pay, input: 1}, [{approval: Pay}, {id: gated, tool: pay, input: 2}]]
          - {tool: pay, input: 3}
        output: "{{ both.free }} {{ both.gated }}"
    """
    rig.write(team, PAY)
    worker = rig.spawn_worker()
    hold = await rig.hold(await rig.start())
    await until(lambda: rig.rows("tool_calls"))
    worker.kill()
    assert await until(lambda: rig.client.holds(team=rig.name)) == [hold]
    rig.write("flow: [{tool: pay, input: 9}]", PAY)
    await rig.spawn_workers(1)

    await rig.answer(hold, "approve")

    assert ((await rig.result()).data, rig.effects) == ("paid paid", ["pay 1", "pay 2", "pay 3"])


@pytest.mark.services
async def test_holds_pass_through_continue_as_new(restless):
    team = """
        holds: {approvers: ann}
        flow:
          - parallel:
              - [{approval: First}, {tool: pay, input: 1}]
              - {tool: wire, input: 2}
              - [{for_each: range(12), concurrency: 1, do: [{tool: echo}]}, {approval: Last}]
    """
    await restless.serve(team, PAY)
    task = await restless.start()
    early = await restless.holds(task, 2)
    holds = await restless.holds(task, 3)
    assert all(hold in holds for hold in early)
    for hold in holds:
        await restless.answer(hold, "approve")
    assert ((await task.result()).status, sorted(restless.effects)) == ("success", ["pay 1", "wire 2"])
    assert len(await restless.histories(task.id)) > 2
    assert await restless.column("holds", "decision") == ["approve"] * 3


async def test_a_grants_condition_is_decided_once_however_often_its_hold_continues_as_new(restless, model):
    team = """
        agents: [{name: a, tools: [{tool: pay, approval: call.amount > 5}]}]
        flow:
          - parallel:
              - {agent: a}
              - [{approval: First}, {for_each: range(12), concurrency: 1, do: [{tool: echo}]}, {approval: Last}]
    """
    model.script("a", Call("pay", amount=9), "Paid.")
    await restless.serve(team, PAY)
    task = await restless.start()
    [first] = [it for it in await restless.holds(task, 2) if "First" in it.summary]
    runs = await restless.runs(task.id)
    await restless.answer(first, "approve")
    for hold in await restless.holds(task, 2):
        await restless.answer(hold, "approve")
    assert ((await task.result()).status, await restless.runs(task.id) > runs) == ("success", True)
    assert await restless.column("events", "kind", "kind = 'decision'") == ["decision"]


async def test_cancelling_closes_the_holds(rig):
    hold = await rig.held(GATED, 5, PAY)
    await rig.tasks[0].cancel()
    assert (await rig.result()).status == "cancelled"
    assert await rig.column("holds", "decision") == ["cancelled"]
    with pytest.raises(RetinueError, match="its step was stopped"):
        await rig.answer(hold, "approve")


async def test_a_rejection_in_one_branch_closes_the_holds_of_the_others(rig):
    await rig.serve("flow: [{parallel: [{approval: A}, [{approval: B}, {tool: pay}]], tolerate: 1}]", PAY)
    first, _ = await rig.holds(await rig.start(1), 2)
    await rig.answer(first, "reject")
    assert ((await rig.result()).status, rig.effects) == ("rejected", [])
    assert sorted(await rig.column("holds", "decision")) == ["cancelled", "reject"]


@pytest.mark.slow
async def test_the_deadline_bounds_holds_and_calls(rig, model):
    model.always("a", Reply(gate=Gate()))
    team = "deadline: 3s\nflow: [{parallel: [{approval: Go}, {agent: a}]}]\nfinally: [{tool: echo, input: 1}]"
    envelope = await rig.run(team)
    assert (envelope.error.code, envelope.error.message) == ("timeout", "the task passed its deadline of 3s")
    assert await rig.column("holds", "decision") == ["cancelled"]
    assert await rig.column("tool_calls", "outcome") == ["ok"]


async def test_a_sensitive_tools_arguments_are_shown_to_the_decider_alone(rig):
    tools = "@tool(sensitive=True, approval=True)\ndef charge(card: str): ..."
    hold = await rig.held("flow: [{tool: charge, input: {card: \"{{ '4111' ~ '-1111' }}\"}}]", tools=tools)
    assert (await rig.client.hold(hold.hold_id)).arguments == {"card": "4111-1111"}
    await rig.answer(hold, "approve")
    await rig.result()
    assert "4111-1111" not in f"{hold} {await rig.rows('events', 'facts, payload')}"


async def test_an_approval_step_covers_a_write_once_even_from_a_parallel(rig, model):
    model.script("a", [Call("pay", amount=5)] * 2, "done")
    flow = "flow: [{parallel: [{approval: Pay}]}, {agent: a}]"
    first = await rig.held("agents: [{name: a, tools: [pay]}]\n" + flow, tools=PAY)
    await rig.answer(first, "approve")
    await rig.answer(await rig.hold(), "reject")
    assert ((await rig.result()).data, rig.effects) == ("done", ["pay 5"])
    assert await rig.column("tool_calls", "hold_id", "outcome = 'ok'") == [first.hold_id]


async def test_a_long_argument_hides_no_other(rig):
    send = "@tool\ndef send(body: str, to: str): ..."
    arguments = {"body": "x" * 900, "to": "eve"}
    hold = await rig.held("flow: [{approval: Send}, {tool: send}]", arguments, send)
    assert 'to="eve"' in hold.summary
    assert (await rig.client.hold(hold.hold_id)).arguments == {"send": arguments}


async def test_no_summary_shows_a_sensitive_result_that_was_passed_on(rig, model):
    model.script("a", Call("wire", amount=1), HttpReply(400))
    card = "@tool(effect='read', sensitive=True)\ndef card(): return '4111'"
    team = "agents: [{name: a, tools: [wire]}]\nflow: [{tool: card}, {agent: a}]"
    await rig.answer(await rig.held(team, tools=PAY + card), "approve")
    await rig.answer(await rig.hold(), "reject")
    await rig.result()
    assert ["4111" in summary for summary in await rig.column("holds", "summary")] == [False, False]
