"""Peers, and the agent that takes over when a flow fails."""

import orjson
import pytest
from rig import until

from retinue.testing import Call, HttpReply

PAY = "@tool\ndef pay(amount: int): return did(amount)"
PEERS = "agents: [{name: sales, tools: [pay]}, {name: billing, output_schema: {done: bool}}, {name: legal}]\n"


def to(peer):
    return {"handoff": peer, "message": f"One for {peer}."}


async def test_three_agents_that_pass_a_refund_in_a_circle_are_stopped_and_people_are_told(rig, model):
    for peer, next_peer in [("sales", "billing"), ("billing", "legal"), ("legal", "sales")]:
        model.always(peer, to(next_peer))
    flow = "holds: {notify: MODEL_URL/hook}\n"
    flow += "flow: [{parallel: [{handoff: [sales, billing, legal], max_exchanges: 4}]}]"
    envelope = await rig.run("on_failure: hold\n" + PEERS + flow, "Refund order 7", PAY)
    assert (envelope.error.code, len(model.requests)) == ("loop_limit", 5)
    assert envelope.error.message.endswith("sales → billing → legal → sales → billing → legal")
    assert await until(lambda: rig.column("notices", "topic")) == ["loop_limit"]


async def test_a_pair_has_its_own_cap(rig, model):
    model.always("sales", to("legal"))
    model.always("legal", to("sales"))
    envelope = await rig.run(PEERS + "flow: [{handoff: [sales, billing, legal], max_per_pair: 2}]", tools=PAY)
    assert envelope.error.message.startswith("`legal` and `sales` have used their 2 handoffs")
    assert len(model.requests) == 3


@pytest.mark.services
async def test_a_peer_gets_the_task_and_the_trail_and_no_write_is_made_twice(rig, model):
    model.script(
        "sales", Call("pay", amount=5), to("nobody"), to("billing"), Call("pay", amount=5), to("billing")
    )
    model.script("billing", f"Not mine. {orjson.dumps(to('sales')).decode()}", {"done": True})
    envelope = await rig.run(PEERS + "flow: [{handoff: [sales, billing, legal]}]", "ticket", PAY)
    assert (envelope.data, rig.effects) == ({"done": True}, ["5"])
    brief, note = model.requests_of("billing")[0].input.split("\n\n")
    assert orjson.loads(brief) == {
        "task": "ticket",
        "handoffs": [{"from": "sales", "to": "billing", "message": "One for billing."}],
    }
    assert 'pay({"amount":5})' in note


FALLBACK = "fallback: solo\nagents: [{name: a}, {name: solo, tools: [pay]}]\n"


async def test_the_fallback_is_told_of_the_writes_and_cannot_repeat_them(rig, model):
    rig.write_other("below", "flow: [{tool: pay, input: {amount: 2}}]", PAY)
    model.script("a", HttpReply(400, "broken"))
    model.script("solo", [Call("pay", amount=n) for n in (1, 2, 3)], "rescued")
    flow = "on_failure: hold\nflow: [{tool: pay, input: {amount: '1'}}, {team: below}, {agent: a}]"
    envelope = await rig.run(FALLBACK + flow, "ticket", PAY)
    assert (envelope.data, rig.effects, envelope.meta.tokens) == ("rescued", ["1", "2", "3"], model.tokens)
    told = model.requests_of("solo")[0].input
    assert told.startswith("ticket")
    assert all(part in told for part in ["model_error", 'pay({"amount":"1"})', 'pay({"amount":2})'])
    assert "the fallback `solo` answered" in envelope.meta.warnings[0]


async def test_the_fallback_stays_inside_the_budget(rig, model):
    model.always("a", "not JSON")
    body = (
        FALLBACK.replace("{name: a}", "{name: a, retries: 0, output_schema: {x: int}}")
        + "budget: {tokens: 900}\n"
    )
    envelope = await rig.run(body + "flow: [{agent: a}]", tools=PAY)
    assert (envelope.error.code, model.requests_of("solo")) == ("invalid_output", [])
    assert "failed too, with budget_exceeded" in envelope.meta.warnings[0]


async def test_the_fallback_overrides_neither_an_author_nor_a_person(rig):
    await rig.serve(FALLBACK + "flow: [{fail: never, when: input}, {approval: Go}]", PAY)
    assert (await (await rig.start(True)).result()).error.code == "flow_failed"
    await rig.answer(await rig.hold(await rig.start(False)), "reject")
    assert (await rig.result()).status == "rejected"
