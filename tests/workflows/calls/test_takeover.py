"""Whoever takes work over repeats none of its writes silently, and is not given another write's result."""

import asyncio
import json

import pytest
from rig import until

from retinue.testing import Call, Gate, Reply

TOOLS = """
@tool
def pay(order: int):
    did(f"pay {order}")
    return "paid"

@tool
def shaky(order: int):
    if did(f"pay {order}") == 1:
        raise ConnectionError("the bank hung up after it had paid")
    return "paid"

@tool(effect="idempotent", retries=1)
def keyed(order: int, context: ToolContext):
    if did(context.idempotency_key) <= 2 and order == 0:
        raise ConnectionError("the bank hung up after it had paid")
    return "paid"

@tool(effect="read")
def broken():
    raise ToolError("no")
"""
TWO_TRIES = "agents: [{name: boss}]\nflow: [{supervisor: boss, workers: [{team: inner}], tolerate: 1}]"


def told(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


def plans(worker, *ids):
    return [{"subtasks": [{"id": id, "worker": worker, "input": "Go."}]} for id in ids]


def kinds_with(rig, secret):
    return [event.kind for event in rig.simulation.events() if secret in event.model_dump_json()]


async def hold_after_the_deadline(rig):
    await asyncio.sleep(3700)
    return await rig.hold()


@pytest.mark.parametrize(("decision", "payments"), [("resolve", 1), ("retry", 2)])
async def test_a_person_settles_the_doubt_that_a_sub_team_left_to_the_fallback(
    rig, model, decision, payments
):
    rig.write_other("inner", "deadline: 1h\nflow: [{tool: shaky, input: {order: 1}}]", TOOLS)
    model.script("a", Call("shaky", order=1), "Done.")
    await rig.serve("agents: [{name: a, tools: [shaky]}]\nfallback: a\nflow: [{team: inner}]", TOOLS)
    await rig.start("Pay.")
    hold = await hold_after_the_deadline(rig)
    assert (hold.kind, hold.step, rig.effects) == ("in_doubt", "(a)", ["pay 1"])
    assert "may or may not have acted" in model.requests[0].input
    await rig.answer(hold, decision, **({"data": "paid"} if decision == "resolve" else {}))
    assert ((await rig.result()).data, len(rig.effects)) == ("Done.", payments)


async def test_a_supervisor_hears_of_a_doubt_and_its_next_try_waits_for_a_person(rig, model):
    inner = rig.write_other("inner", "deadline: 1h\nflow: [{tool: shaky, input: {order: 1}}]", TOOLS)
    model.script("boss", *plans(inner, "one", "two"))
    await rig.serve(TWO_TRIES)
    await rig.start("Pay.")
    hold = await hold_after_the_deadline(rig)
    assert (hold.kind, hold.step, rig.effects) == ("in_doubt", "boss/two/shaky", ["pay 1"])
    assert "may or may not have acted" in model.requests[1].input


async def test_an_idempotent_call_that_was_left_in_doubt_keeps_its_key(rig, model):
    model.script("a", Call("keyed", order=0), "Done.")
    body = "agents: [{name: a, tools: [keyed]}]\nfallback: a\nflow: [{tool: keyed, input: {order: 0}}]"
    await rig.run(body, "Pay.", TOOLS)
    assert (len(rig.effects), len(set(rig.effects)), told(model.requests[1])) == (3, 1, ["paid"])


async def test_a_second_try_at_a_sub_team_asks_before_it_repeats_an_idempotent_call(rig, model):
    inner = rig.write_other("inner", "flow: [{tool: keyed, input: {order: 1}}, {tool: broken}]", TOOLS)
    model.script("boss", *plans(inner, "one", "two"))
    await rig.serve(TWO_TRIES)
    assert "AGAIN" in (await rig.hold(await rig.start("Pay."))).summary
    assert len(rig.effects) == 1


async def test_a_second_try_asks_even_from_a_sub_team_of_a_sub_team(restless, model):
    restless.write_other("inner/deep", "flow: [{tool: pay, input: {order: 1}}, {tool: broken}]", TOOLS)
    model.script("boss", *plans(restless.write_other("inner", "flow: [{team: deep}]"), "one", "two"))
    await restless.serve(TWO_TRIES)
    assert "AGAIN" in (await restless.hold(await restless.start("Pay."))).summary
    assert restless.effects == ["pay 1"]


async def test_a_peer_that_insists_on_repeating_a_write_needs_an_approval(rig, model):
    model.script("a", Call("pay", order=1), {"handoff": "b"})
    model.script("b", Call("pay", order=1), Call("pay", order=1))
    body = "agents: [{name: a, tools: [pay]}, {name: b, tools: [pay]}]\nflow: [{handoff: [a, b]}]"
    assert "AGAIN" in (await rig.held(body, "Pay.", TOOLS)).summary
    assert rig.effects == ["pay 1"]


async def test_another_teams_tool_of_the_same_name_does_not_answer_the_call(rig, model):
    def send(what):
        return f"@tool\ndef send(order: int):\n    'Sends the {what}.'\n    did('{what}')\n" + TOOLS

    rig.write_other("inner", "flow: [{tool: send, input: {order: 1}}, {tool: broken}]", send("email"))
    model.script("a", Call("send", order=1), "Done.")
    hold = await rig.held(
        "agents: [{name: a, tools: [send]}]\nfallback: a\nflow: [{team: inner}]", "Go.", send("parcel")
    )
    await rig.answer(hold, "approve")
    await rig.result()
    assert rig.effects == ["email", "parcel"]


async def test_two_peers_write_the_same_entry_each_to_its_own_shelf(rig, model):
    write = Call("private.write", key="k", text="The customer prefers email.")
    model.script("a", write, {"handoff": "b"})
    model.script("b", write, Call("private.read", key="k"), "Done.")
    grants = "tools: [private.write, private.read]"
    await rig.run(
        f"agents: [{{name: a, {grants}}}, {{name: b, {grants}}}]\nflow: [{{handoff: [a, b]}}]", "Go."
    )
    assert "prefers email" in told(model.requests[-1])[-1]


async def test_a_later_plan_does_not_repeat_the_write_of_a_repair(rig, model):
    gate = Gate()
    model.script("boss", *plans("a", "one"), Reply(json.dumps(plans("a", "two")[0]), gate=gate), "Done.")
    model.script("a", "First.", Call("pay", order=2), "Repaired.", Call("pay", order=2), "Second.")
    model.script("r", {"passed": False, "reason": "pay 2"}, {"passed": True, "reason": "ok"})
    agents = "agents: [{name: boss}, {name: r}, {name: a, tools: [pay]}]\n"
    await rig.serve(agents + "flow: [{supervisor: boss, workers: [a], review: {agent: r}}]", TOOLS)
    await rig.answer(await rig.hold(await rig.start("Go.")), "approve")
    await until(lambda: any(event.kind == "team_returned" for event in rig.simulation.events()))
    gate.open()
    assert ((await rig.result()).data, rig.effects) == ("Done.", ["pay 2"])


async def test_each_round_of_a_repeat_makes_its_own_write(restless, model):
    model.script("a", Call("pay", order=1), "no", Call("pay", order=1), "yes")
    flow = "flow: [{repeat: [{agent: a}], until: previous == 'yes', max: 3}]"
    await restless.run("agents: [{name: a, tools: [pay]}]\n" + flow, "Go.", TOOLS)
    assert restless.effects == ["pay 1"] * 2


async def test_a_secret_that_the_note_cuts_in_two_stays_out_of_the_ledger(rig, model):
    tools = TOOLS + "\n@tool\ndef charge(card: str):\n    return 'x' * 84 + ' ' + card"
    model.script("a", "Done.")
    body = "input_schema: {card: string}\nsensitive: [input.card]\nagents: [{name: a, tools: [charge]}]\n"
    await rig.run(
        body + "fallback: a\nflow: [{tool: charge}, {tool: broken}]", {"card": "4111222233334444"}, tools
    )
    assert "411122" in model.requests[0].input
    assert kinds_with(rig, "x 41112222") == []


@pytest.mark.parametrize("padding", [0, 70_000])
async def test_a_sensitive_result_reaches_the_fallback_and_not_the_ledger(restless, model, padding):
    issue = f"@tool(sensitive=True)\ndef issue(who: str):\n    did(who)\n    return 'PIN-90817263' + '.' * {padding}"
    restless.write_other(
        "inner", "flow: [{tool: issue, input: {who: zanzibar}}, {tool: broken}]", TOOLS + issue
    )
    model.script("a", Call("issue", who="zanzibar"), "Done.")
    await restless.run(
        "agents: [{name: a, tools: [issue]}]\nfallback: a\nflow: [{team: inner}]", "Go.", issue
    )
    assert "PIN-90817263" in told(model.requests[1])[0]
    assert (restless.effects, kinds_with(restless, "90817263")) == (["zanzibar"], [])
