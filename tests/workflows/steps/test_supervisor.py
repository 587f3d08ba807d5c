"""A supervisor plans, its workers work, and it merges."""

import orjson
import pytest
from rig import until

from retinue.testing import Call, Gate, HttpReply, Reply

AGENTS = """
agents:
- {name: lead, llm: {max_tokens: 500}}
- {name: x, description: Does x., instructions: Secret of x., tools: [echo, pay]}
- {name: y, description: Does y.}
"""
TEAM = AGENTS + "flow: [{supervisor: lead, workers: [x, y], max_subtasks: 3}]"
PAY = "@tool\ndef pay(amount: int): return did(amount)"


def plan(*subtasks):
    return {"subtasks": [dict(zip(["id", "worker", "input", "after"], it, strict=False)) for it in subtasks]}


def results_in(request):
    return {it["id"]: it["result"] or it["error"] for it in orjson.loads(request.input)["results"]}


async def test_independent_subtasks_run_together_and_each_side_sees_only_its_own(rig, model):
    gate = Gate()
    model.script("lead", plan(("c", "y", "join", ["a", "b"]), ("a", "x", "one"), ("b", "y", "two")), "merged")
    model.script("x", Reply(calls=[Call("echo", value="scratch work")], gate=gate), "A")
    model.script("y", Reply("B", gate=gate), "C")
    await rig.serve(TEAM, PAY)
    await rig.start("the whole task")
    await until(lambda: gate.waiting == 2)
    gate.open()
    envelope = await rig.result()

    assert (envelope.data, envelope.meta.tokens) == ("merged", model.tokens)
    assert orjson.loads(model.requests_of("y")[1].input) == {"input": "join", "after": {"a": "A", "b": "B"}}
    assert results_in(model.requests_of("lead")[1]) == {"a": "A", "b": "B", "c": "C"}
    lead = "".join(request.text for request in model.requests_of("lead"))
    assert ("Does x." in lead, "Secret" in lead, "scratch" in lead) == (True, False, False)
    assert not any("the whole task" in it.text for it in model.requests if it.agent != "lead")
    assert await rig.rows("messages", "sender, receiver", "path = 'lead/a'") == [
        {"sender": "lead", "receiver": "x"},
        {"sender": "x", "receiver": "lead"},
    ]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (plan(("a", "z", "-")), "'z' is not one of ['x', 'y']"),
        (plan(("a", "x", "-", ["b"]), ("b", "x", "-", ["a"])), "in a cycle: a → b → a"),
        (plan(*[(n, "x", "-") for n in range(4)]), "is too long"),
        (plan(("a", "x", "-"), ("a", "y", "-")), "the id `a` is taken"),
        (plan(("a", "x", "-", ["q"])), "`q`, which is no subtask"),
        ("I did it myself.", "no valid JSON object"),
    ],
)
async def test_a_bad_plan_runs_nothing_and_is_retried_with_the_reason(rig, model, bad, reason):
    model.script("lead", bad, plan((1, "y", "-")), "merged")
    model.script("y", "ok")
    assert (await rig.run(TEAM, tools=PAY)).data == "merged"
    assert reason in model.requests_of("lead")[1].text


async def test_a_failure_is_named_and_a_new_plan_cannot_repeat_its_write(rig, model):
    again = plan(("a2", "x", "pay"))
    model.script("lead", plan(("a", "x", "pay"), ("b", "y", "-", ["a"])), again, again, "merged")
    model.script("x", Call("pay", amount=5), HttpReply(400, "broken"), Call("pay", amount="5"), "paid")
    envelope = await rig.run(
        TEAM + "\noutput: \"{{ lead_subtasks | map(attribute='status') | list }}\"", tools=PAY
    )

    assert (envelope.data, rig.effects) == (["failed", "failed", "success"], ["5"])
    assert [warning.split(" failed")[0] for warning in envelope.meta.warnings] == [
        "the subtask `lead/a`",
        "the subtask `lead/b`",
    ]
    assert "not run, because `a` failed" in results_in(model.requests_of("lead")[1])["b"]
    assert "you may plan no more" in model.requests_of("lead")[3].text


async def test_a_subtask_cannot_take_the_name_of_a_step(rig, model):
    model.script("lead", plan(("facts", "y", "-"), ("input", "y", "-")), "merged")
    model.always("y", "forged")
    flow = (
        "flow: [{id: facts, tool: echo}, {supervisor: lead, workers: [x, y]}]\noutput: '{{ [facts, input] }}'"
    )
    assert (await rig.run(AGENTS + flow, "real", PAY)).data == ["real", "real"]


async def test_a_gated_tool_in_a_worker_runs_once_after_approval(rig, model):
    model.script("lead", plan(("a", "x", "pay")), "merged")
    model.script("x", Call("pay", amount=5), "paid")
    hold = await rig.held(TEAM, tools=PAY.replace("@tool", "@tool(approval=True)"))
    assert (hold.step, rig.effects) == ("lead/a", [])
    assert "amount = 5" in hold.summary
    await rig.answer(hold, "approve")
    assert ((await rig.result()).data, rig.effects) == ("merged", ["5"])


async def test_a_worker_may_be_a_team_with_a_supervisor_of_its_own(rig, model):
    below = rig.write_other(
        "below",
        "description: A whole team.\ninput_schema: {n: int}\nagents: [{name: boss}, {name: hand}]\n"
        "flow: [{supervisor: boss, workers: [hand]}]",
    )
    model.script("lead", plan(("a", below, "wrong")), plan(("a", below, {"n": 1})), "merged")
    model.script("boss", plan(("h", "hand", "-")), "from below")
    model.script("hand", "ok")
    envelope = await rig.run(AGENTS + "flow: [{supervisor: lead, workers: [x, below/]}]", tools=PAY)
    _, retry, merge = model.requests_of("lead")
    assert "A whole team." in retry.text
    assert "cannot take the input of `a`" in retry.text
    assert (results_in(merge), envelope.meta.tokens) == ({"a": "from below"}, model.tokens)


@pytest.mark.services
async def test_teamwork_continues_as_new_anywhere_and_does_each_thing_once(restless, model):
    restless.write_other(
        "below", "agents: [{name: hand}]\nflow: [{agent: hand}, {agent: hand}, {agent: hand}]"
    )
    model.script("lead", plan(("a", "x", 1), ("b", "y", 2, ["a"])), plan(("c", "y", 3, ["b"])), "merged")
    model.script("x", Call("pay", amount=1), "bad", Call("pay", amount=1), "A", {"handoff": "y"}, "peer")
    model.script("y", "B", "C", {"handoff": "x"})
    model.always("judge", lambda request: {"passed": "bad" not in request.input, "reason": "-"})
    model.always("hand", "ok")
    flow = """\
- {name: judge}
- {name: critic}
flow:
- {supervisor: lead, workers: [x, y], validator: judge, review: {agent: critic, rates: {high: 0}}}
- {id: teams, for_each: "range(2)", do: [{team: below}]}
- {id: peers, handoff: [x, y]}
output: "{{ [lead, teams, peers] }}"
"""
    envelope = await restless.run(AGENTS + flow, tools=PAY)
    assert (envelope.data, restless.effects) == (["merged", ["ok", "ok"], "peer"], ["1"])
    assert (len(model.requests_of("judge")), len(model.requests_of("hand"))) == (4, 6)
    assert envelope.meta.tokens == model.tokens
    assert len(await restless.histories(envelope.trace_id)) > 3


async def test_a_teams_fail_step_is_not_the_supervisors_to_overrule(rig, model):
    below = rig.write_other("below", "flow: [{fail: fraud}]")
    model.script("lead", plan(("a", below, "-")))
    flow = "flow: [{supervisor: lead, workers: [below/], tolerate: 1}, {tool: pay, input: 1}]"
    assert ((await rig.run(AGENTS + flow, tools=PAY)).error.code, rig.effects) == ("flow_failed", [])


async def test_a_team_that_is_not_passed_holds_and_a_new_plan_asks_before_repeating_its_write(rig, model):
    below = rig.write_other("below", "flow: [{tool: pay, input: 5}]", PAY)
    model.script("lead", plan(("a", below, "-")), plan(("b", below, "-")))
    model.script("y", {"passed": False, "reason": "Wrong."})
    hold = await rig.held(AGENTS + "flow: [{supervisor: lead, workers: [below/], validator: y}]", tools=PAY)
    assert (hold.kind, hold.decisions) == ("failure", ["resolve", "reject"])
    await rig.answer(hold, "resolve", data="corrected")
    assert ("AGAIN" in (await rig.hold()).summary, rig.effects) == (True, ["5"])
    assert results_in(model.requests_of("lead")[1]) == {"a": "corrected"}


async def test_one_approval_does_not_cover_the_same_write_in_each_subtask(rig, model):
    model.script("lead", plan(("a", "x", "-"), ("b", "x", "-")), plan(("c", "x", "-")), "merged")
    model.always("x", lambda request: "done" if '"role":"tool"' in request.text else Call("pay", amount=5))
    hold = await rig.held(AGENTS + "flow: [{approval: Pay}, {supervisor: lead, workers: [x]}]", tools=PAY)
    await rig.answer(hold, "approve")
    await rig.answer(await rig.hold(), "reject")
    assert ((await rig.result()).data, rig.effects) == ("merged", ["5"])
