"""Work that fails undoes its writes, the newest first, or tells a person exactly what is left."""

import asyncio
from unittest.mock import patch

import pytest
from rig import until

from retinue import RetinueError
from retinue.testing import Call
from retinue.workflows.calls import earlier_writes
from retinue.workflows.undo import reports

SHOP = """
def mark(what):
    count = did(what)
    if (HERE / f"{what} refuses").exists():
        raise ToolError("not today")
    if (HERE / f"{what} crashes").exists():
        raise OSError("the line went dead")
    return count

@tool
def release(order: str): mark(f"release {order}")

@tool(undo=release)
def reserve(order: str) -> str: return f"r{mark(f'reserve {order}')}"

@tool
def void(result: dict, currency: str): mark(f"void {result['id']} {currency}")

@tool(undo="void")
def charge(order: str, currency: str = "EUR", reservation: str = "") -> dict:
    return {"id": f"{order}{mark(f'charge {order}')}"}

@tool
def mail(order: str): mark(f"mail {order}")

@tool(effect="read")
def book(order: str):
    if order.startswith("bad"):
        raise ToolError("no carrier")
"""
STEPS = "{tool: reserve, input: '{{ input }}'}, {tool: charge, input: '{{ input }}'}"
BOOK = "{tool: book, input: '{{ input }}'}"
ORDER = f"flow: [{STEPS}, {BOOK}]"
UNDONE = ["reserve bad", "charge bad", "void bad1 EUR", "release bad"]


def outcomes(envelope):
    return [(it.tool, it.outcome) for it in [*envelope.meta.undone, *envelope.meta.standing]]


@pytest.mark.parametrize("where", ["simulator", pytest.param("real", marks=pytest.mark.services)])
async def test_a_failed_task_is_undone_newest_first_and_before_finally(rig, where):
    ending = "{tool: mail, input: '{{ outcome.meta.undone | length }} {{ charge is none }}'}"
    team = f"flow: [{{tool: mail}}, {STEPS}, {BOOK}]\nfinally: [{ending}]"
    envelope = await rig.run(team, "bad", SHOP)
    assert (envelope.status, rig.effects) == ("failed", ["mail bad", *UNDONE, "mail 2 true"])
    assert outcomes(envelope) == [("charge", "undone"), ("reserve", "undone"), ("mail", "no_undo")]
    assert await rig.rows("undos", "tool, undo, stands") == [
        {"tool": "charge", "undo": "void", "stands": False},
        {"tool": "reserve", "undo": "release", "stands": False},
        {"tool": "mail", "undo": "", "stands": True},
    ]
    spans = [it for it in (await rig.client.trace(envelope.trace_id)).children if it.kind == "undo"]
    assert [it.status for it in spans] == ["undone", "undone", "standing"]


async def test_a_task_that_succeeds_undoes_nothing(rig):
    envelope = await rig.run(ORDER, "a", SHOP)
    assert (rig.effects, outcomes(envelope)) == (["reserve a", "charge a"], [])


@pytest.mark.parametrize("ending", ["rejected", "cancelled", "failed"])
async def test_each_ending_is_undone(rig, ending):
    hold = await rig.held(f"deadline: 1h\nflow: [{STEPS}, {{approval: Go}}]", "bad", SHOP)
    if ending == "rejected":
        await rig.answer(hold, "reject")
    elif ending == "cancelled":
        await rig.tasks[0].cancel()
    assert ((await rig.result()).status, rig.effects) == (ending, UNDONE)


async def test_a_write_that_did_nothing_is_not_undone(rig):
    rig.release("charge bad refuses")
    envelope = await rig.run(ORDER, "bad", SHOP)
    assert (rig.effects[2:], outcomes(envelope)) == (["release bad"], [("reserve", "undone")])


@pytest.mark.parametrize(
    ("decision", "later", "outcome"),
    [("retry", ["void bad1 EUR"], "undone"), ("resolve", [], "undone"), ("reject", [], "not_undone")],
)
async def test_a_failed_undo_holds_even_after_a_cancel_and_stops_no_other(rig, decision, later, outcome):
    rig.release("void bad1 EUR refuses")
    await rig.held(f"flow: [{STEPS}, {{approval: Go}}]", "bad", SHOP)
    await rig.tasks[0].cancel()
    await until(lambda: rig.effects == UNDONE)
    hold = await rig.hold()
    assert (hold.kind, hold.needs_data, "This call is the undo of:\n  charge(" in hold.summary) == (
        "failure",
        False,
        True,
    )
    (rig.folder / "void bad1 EUR refuses").unlink()
    await rig.answer(hold, decision)
    envelope = await rig.result()
    assert (envelope.status, rig.effects) == ("cancelled", UNDONE + later)
    assert dict(outcomes(envelope)) == {"reserve": "undone", "charge": outcome}


@pytest.mark.parametrize(("decision", "later"), [("resolve", ["release bad"]), ("reject", [])])
async def test_a_write_whose_result_another_has_used_is_undone_only_after_that_one(rig, decision, later):
    rig.release("void bad1 EUR refuses")
    charge = "{tool: charge, input: {order: bad, reservation: '{{ reserve }}'}}"
    await rig.serve(f"flow: [{{tool: reserve}}, {charge}, {BOOK}]", SHOP)
    hold = await rig.hold(await rig.start("bad"))
    assert rig.effects == UNDONE[:3]
    await rig.answer(hold, decision)
    assert (len((await rig.result()).meta.standing), rig.effects[3:]) == (0 if later else 2, later)


@pytest.mark.parametrize(
    ("answer", "later", "outcome"),
    [
        ({"decision": "resolve", "data": {"id": "found"}}, ["void found EUR"], "undone"),
        ({"decision": "retry"}, [], "did_nothing"),
        ({"decision": "reject"}, [], "in_doubt"),
    ],
)
async def test_a_write_in_doubt_is_settled_first(rig, answer, later, outcome):
    rig.release("charge bad crashes")
    await rig.answer(await rig.held(ORDER, "bad", SHOP), "reject")
    await until(lambda: "release bad" in rig.effects)
    await rig.answer(await rig.hold(), **answer)
    await rig.result()
    assert rig.effects == ["reserve bad", "charge bad", "release bad", *later]
    assert await rig.column("undos", "outcome", "tool = 'charge'") == [outcome]


async def test_an_undo_that_crashes_is_in_doubt_and_never_repeated_unasked(rig):
    rig.release("void bad1 EUR crashes")
    await rig.serve(ORDER + "\nholds: {timeout: 1d}", SHOP)
    assert (await rig.hold(await rig.start("bad"))).kind == "in_doubt"
    assert (outcomes(await rig.result())[-1], rig.effects) == (("charge", "undo_in_doubt"), UNDONE)


@pytest.mark.services
async def test_a_write_that_is_cancelled_in_flight_is_undone_once_its_worker_reports(rig):
    tools = SHOP + "@tool(undo=release)\ndef slow(order: str):\n did('slow')\n wait_for('go')"
    await rig.serve("flow: [{tool: slow}]", tools)
    task = await rig.start("a")
    await until(lambda: rig.effects)
    await task.cancel()

    async def is_undoing():
        return any("undo" in step for step in (await task.status()).steps)

    await until(is_undoing)
    rig.release("go")
    assert (outcomes(await task.result()), rig.effects) == ([("slow", "undone")], ["slow", "release a"])


@pytest.mark.services
async def test_a_worker_that_is_killed_in_an_undo_leaves_it_in_doubt(rig):
    tools = SHOP + "@tool\ndef unsend(order: str):\n did('unsend')\n wait_for('go')"
    rig.write(f"flow: [{{tool: reserve}}, {{tool: mail, undo: unsend, input: bad}}, {BOOK}]", tools)
    [worker] = await rig.spawn_workers(1)
    task = await rig.start("bad")
    await until(lambda: "unsend" in rig.effects)
    worker.kill()
    await rig.spawn_workers(1)
    await rig.answer(hold := await rig.hold(task), "resolve")
    assert (hold.kind, len((await task.result()).meta.undone)) == ("in_doubt", 2)
    assert rig.effects == ["reserve bad", "mail bad", "unsend", "release bad"]


async def test_a_models_writes_are_undone_when_its_budget_is_spent(rig, model):
    model.always("a", lambda it: Call("mail", order=str(len(it.body["messages"]))))
    team = "budget: {tokens: 1000}\nagents: [{name: a, tools: [{tool: mail, undo: release}]}]\nflow: [{agent: a}]"
    envelope = await rig.run(team, "go", SHOP)
    sent = [it for it in rig.effects if it.startswith("mail")]
    assert (envelope.error.code, len(sent) > 1) == ("budget_exceeded", True)
    assert rig.effects == sent + [it.replace("mail", "release") for it in reversed(sent)]


@pytest.mark.parametrize("where", ["simulator", pytest.param("real", marks=pytest.mark.services)])
async def test_the_writes_of_a_sub_team_that_succeeded_are_undone_by_its_own_tools(rig, where):
    rig.write_other("below", f"flow: [{STEPS}]", SHOP)
    envelope = await rig.run("flow: [{team: below/}, {fail: Stop}]", "bad")
    assert (rig.effects, [it.step for it in envelope.meta.undone]) == (
        UNDONE,
        ["below/charge", "below/reserve"],
    )


async def test_a_sub_team_that_fails_undoes_its_own_writes_once(rig):
    rig.write_other("below", ORDER, SHOP)
    envelope = await rig.run("flow: [{tool: reserve, input: top}, {team: below/, input: bad}]", None, SHOP)
    assert (rig.effects, len(envelope.meta.undone)) == (["reserve top", *UNDONE, "release top"], 3)


async def test_a_tolerated_branch_is_undone_and_its_results_are_gone(rig):
    branches = f"[[{STEPS}, {BOOK}], {{tool: mail, undo: release, input: other}}]"
    envelope = await rig.run(f"flow: [{{parallel: {branches}, tolerate: 1}}]", "bad", SHOP)
    assert (envelope.status, envelope.data["charge"], envelope.data["reserve"]) == ("success", None, None)
    assert [it for it in rig.effects if it != "mail other"] == UNDONE


async def test_a_fallback_starts_from_an_undone_flow_and_reuses_no_undone_result(rig, model):
    model.script("a", Call("charge", order="bad"), "done")
    envelope = await rig.run(f"agents: [{{name: a, tools: [charge]}}]\nfallback: a\n{ORDER}", "bad", SHOP)
    assert (envelope.data, rig.effects) == ("done", [*UNDONE, "charge bad"])
    assert ("have been undone" in model.requests[0].text, "bad2" in model.requests[1].text) == (True, True)


async def test_a_failed_subtask_is_undone_before_its_supervisor_hears_of_it(rig, model):
    model.script("boss", {"subtasks": [{"id": "s", "worker": "w", "input": "x"}]}, "merged")
    model.script("w", Call("reserve", order="a"), "no JSON")
    agents = "[{name: boss}, {name: w, tools: [reserve], retries: 0, output_schema: {ok: bool}}]"
    envelope = await rig.run(
        f"agents: {agents}\nflow: [{{supervisor: boss, workers: [w], tolerate: 1}}]", "x", SHOP
    )
    assert (envelope.data, rig.effects) == ("merged", ["reserve a", "release a"])
    assert "calls_made" not in model.requests[-1].text


async def test_a_failed_round_is_undone_alone_and_the_agent_is_told(rig, model):
    model.script("a", Call("reserve", order="a"), "ok", Call("reserve", order="b"), "ok", "fine")
    await rig.serve(f"agents: [{{name: a, tools: [reserve]}}]\nflow: [{{agent: a}}, {BOOK}]", SHOP)
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    replies = [await chat.say(it) for it in ("first", "bad", "third")]
    assert [outcomes(it) for it in replies] == [[], [("reserve", "undone")], []]
    assert rig.effects == ["reserve a", "reserve b", "release b"]
    assert r"no longer hold:\n- reserve(" in model.requests[-1].text


async def test_a_long_undo_of_stored_entries_continues_as_new_after_a_cancel(restless):
    rig, each = restless, "{for_each: 'range(70)', concurrency: 1, do: {tool: reserve, input: 'o{{ item }}'}}"
    with patch.multiple(earlier_writes, _CARRIED_BYTES=2000, _PAGE_BYTES=1000):
        await rig.held(f"flow: [{each}, {{approval: Go}}]\nfinally: [{{approval: Stay}}]", None, SHOP)
        runs = await rig.runs(rig.tasks[0].id)
        await rig.tasks[0].cancel()
        envelope = await asyncio.wait_for(rig.result(), 3600)
        assert rig.effects[70:] == [f"release o{n}" for n in reversed(range(70))]
        assert (envelope.status, await rig.runs(envelope.trace_id) > runs + 5) == ("cancelled", True)
        await rig.audit()
        rig.tasks.clear()


async def test_an_approver_sees_whether_a_call_can_be_undone(rig):
    hold = await rig.held("flow: [{approval: Go}, {tool: reserve}, {tool: mail}]", "a", SHOP)
    assert "If the task fails, `release` undoes it.\n  the flow may call mail" in hold.summary
    assert "It cannot be undone." in hold.summary


async def test_an_operator_undoes_a_task_that_succeeded_once(rig):
    done = await rig.run(f"input_schema: string\nflow: [{STEPS}, {{tool: mail, input: a}}]", "a", SHOP)
    plan = await rig.client.undo_plan(done.trace_id)
    assert [(it.step, it.undo) for it in plan] == [("mail", ""), ("charge", "void"), ("reserve", "release")]
    rig.release("void a1 EUR refuses")
    rig.tasks.append(task := await rig.client.undo(done.trace_id, by="ann"))
    assert (await rig.client.undo(done.trace_id, by="ann")).attached
    await rig.answer(await rig.hold(), "reject")
    assert (await task.result()).error.message.endswith("was undone: 1 may stand")
    assert task.id in (await rig.client.trace(done.trace_id)).children[-1].detail
    (rig.folder / "void a1 EUR refuses").unlink()
    rig.tasks.append(again := await rig.client.undo(done.trace_id, by="ann"))
    assert (await again.result()).status == "success"
    assert rig.effects[3:] == ["void a1 EUR", "release a", "void a1 EUR"]
    with pytest.raises(RetinueError, match="has been undone by"):
        await rig.client.undo(done.trace_id, by="ann")


@pytest.mark.parametrize("undone_by", ["itself", "an operator"])
async def test_a_fork_reuses_no_result_of_an_undone_write(rig, undone_by):
    first = await rig.run(
        f"flow: [{{tool: mail}}, {STEPS}, {BOOK}]", "bad" if undone_by == "itself" else "a", SHOP
    )
    if undone_by == "an operator":
        await (await rig.client.undo(first.trace_id, by="ann")).result()
    rig.tasks.append(await rig.client.fork(first.trace_id, "book", input="b"))
    for step in ("reserve", "charge"):
        hold = await rig.hold()
        assert hold.step == step
        await rig.answer(hold, "approve")
    assert ((await rig.result()).status, rig.effects[5:]) == ("success", ["reserve b", "charge b"])


@pytest.mark.services
async def test_after_a_reset_nothing_builds_on_a_write_or_undoes_it_again_unasked(rig):
    await rig.run(f"flow: [{{tool: reserve}}, {{tool: echo}}, {BOOK}]", "bad", SHOP)
    [task] = rig.tasks
    hold = await rig.reset(task, (await rig.histories(task.id))[0], 2)
    assert "may have undone writes" in hold.summary
    await rig.answer(hold, "reject")
    await rig.answer(doubt := await rig.hold(task), "resolve")
    assert (doubt.kind, rig.effects) == ("in_doubt", ["reserve bad", "release bad"])
    assert "the workflow was reset" in (await task.result()).meta.warnings[-1]


async def test_a_tolerated_branchs_write_with_no_undo_is_listed(rig):
    envelope = await rig.run(
        f"flow: [{{parallel: [[{{tool: mail}}, {STEPS}, {BOOK}]], tolerate: 1}}]", "bad", SHOP
    )
    assert (envelope.status, outcomes(envelope)[-1]) == ("success", ("mail", "no_undo"))


async def test_a_currency_that_two_calls_share_holds_up_no_undo(rig):
    rig.release("void bad1 EUR refuses")
    tools = SHOP + "@tool(undo=release)\ndef quote(order: str): return {'currency': 'EUR'}"
    await rig.serve(f"flow: [{{tool: quote}}, {{tool: charge, input: bad}}, {BOOK}]", tools)
    await rig.answer(await rig.hold(await rig.start("bad")), "reject")
    assert outcomes(await rig.result()) == [("quote", "undone"), ("charge", "not_undone")]


async def test_the_undo_of_a_sensitive_call_is_masked_and_cannot_be_corrected(rig):
    tools = "@tool(approval=True)\ndef back(cvc: str): did(cvc)\n"
    tools += "@tool(sensitive=True, undo=back)\ndef pay(cvc: str): ..."
    hold = await rig.held("flow: [{tool: pay, input: x7y}, {fail: Stop}]", None, tools)
    with pytest.raises(RetinueError, match="only the approval of one call"):
        await rig.answer(hold, "approve", arguments={"cvc": "other"})
    await rig.answer(hold, "approve")
    await rig.result()
    assert (rig.effects, "x7y" in str(await rig.rows("events", "facts, payload"))) == (["x7y"], False)


async def test_people_are_told_what_stands(rig):
    with patch.object(reports, "notify") as notify:
        await rig.run(f"flow: [{{tool: mail}}, {STEPS}, {BOOK}]", "bad", SHOP)
    told = notify.call_args.kwargs["body"]
    assert told.endswith('stand:\n- mail({"order":"bad"}) at `mail`: it has no undo')


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("{tool: mail, undo: relase}", "did you mean `release`"),
        ("{tool: book, undo: release}", "nothing to undo"),
        ("{tool: mail, undo: book}", "cannot undo `mail`"),
        ("{tool: mail, undo: mail}", "only be called again"),
        ("{tool: mail, undo: void}", "`void` needs `currency`"),
        ("{tool: reserve, undo: drop}", "takes a mapping as `result`"),
        ("{tool: echo}]\nfinally: [{tool: mail, undo: release, input: a}", "nothing in `finally` is undone"),
    ],
)
async def test_check_refuses_an_undo_that_cannot_work(rig, step, problem):
    with pytest.raises(RetinueError, match=problem):
        rig.client.load(rig.write(f"flow: [{step}]", SHOP + "@tool\ndef drop(result: dict): ..."))


@pytest.mark.services
async def test_an_earlier_attempt_that_did_nothing_does_not_settle_a_later_one(rig):
    tools = """
        @tool
        def release(): did("release")

        @tool(undo=release, timeout=1)
        def slow():
            if did("attempt") == 1:
                wait_for("go")
                raise ToolError("not today")
            raise OSError("the line went dead")
    """

    async def next_hold(after):
        async def found():
            assert await rig.tasks[0].is_running()
            return next((it for it in await rig.tasks[0].holds() if it.hold_id != after.hold_id), None)

        return await until(found)

    hold = await rig.held("flow: [{tool: slow}]", tools=tools)
    await rig.answer(hold, "retry")
    await rig.answer(hold := await next_hold(hold), "reject")
    rig.release("go")
    await until(lambda: rig.rows("tool_calls", where="late"))
    await rig.answer(await next_hold(hold), "resolve")
    assert (outcomes(await rig.result()), rig.effects) == (
        [("slow", "undone")],
        ["attempt", "attempt", "release"],
    )
