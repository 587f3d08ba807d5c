"""Calls that meet another version of their tool than the one that was pinned or approved."""

import json

import pytest
from rig import until

from retinue import load_team
from retinue.testing import Call

PAY = """
@tool(approval=True)
def pay(order: int, currency: str = "JPY", note: str = None):
    did(f"{order} {currency}")
"""
NESTED = """
from pydantic import BaseModel, SecretStr

class Line(BaseModel):
    card: SecretStr
    currency: str = "JPY"

@tool(approval=True)
def pay(lines: list[Line], tags: set[str] = frozenset()):
    did(f"{lines[0].card.get_secret_value()} {lines[0].currency}")
"""
BY_AN_AGENT = "agents: [{name: a, tools: [pay]}]\nflow: [{agent: a}]"
BY_A_STEP = "flow: [{tool: pay}]"


async def held_through_a_deploy(rig, body, given, old, new):
    async with rig.client.worker(rig.write(body, old)):
        hold = await rig.hold(await rig.start(given))
    await rig.serve(body, new)
    return hold


@pytest.mark.parametrize("body", [BY_AN_AGENT, pytest.param(BY_A_STEP, marks=pytest.mark.services)])
async def test_the_default_that_was_approved_is_paid_and_recorded(rig, model, body):
    if body == BY_AN_AGENT:
        model.script("a", Call("pay", order="7"), "Done.")
    hold = await held_through_a_deploy(rig, body, {"order": "7"}, PAY, PAY.replace("JPY", "GBP"))
    assert 'currency = "JPY"' in hold.summary
    await rig.answer(hold, "approve")
    assert ((await rig.result()).status, rig.effects) == ("success", ["7 JPY"])
    [arguments] = await rig.column("tool_calls", "arguments")
    assert json.loads(arguments) == {"order": 7, "currency": "JPY", "note": None}


async def test_a_default_inside_a_model_is_shown_and_paid_too(restless):
    given = {"lines": [{"card": "4242"}], "tags": list("abcdef")}
    hold = await held_through_a_deploy(restless, BY_A_STEP, given, NESTED, NESTED.replace("JPY", "GBP"))
    assert '"currency":"JPY"' in hold.summary
    await restless.answer(hold, "approve")
    assert ((await restless.result()).status, restless.effects) == ("success", ["4242 JPY"])


async def test_an_approval_step_shows_the_default_that_is_then_paid(rig):
    old = PAY.replace("approval=True", "")
    body = "flow: [{approval: Pay}, {tool: pay, input: {order: 7}}]"
    hold = await held_through_a_deploy(rig, body, None, old, old.replace("JPY", "GBP"))
    assert 'pay(order=7, currency="JPY", note=null)' in hold.summary
    await rig.answer(hold, "approve")
    assert ((await rig.result()).status, rig.effects) == ("success", ["7 JPY"])


async def test_a_deploy_cannot_reorder_a_list_that_was_approved(rig):
    old = NESTED.replace('currency: str = "JPY"', 'currency: tuple[str, str] = ("JPY", "GBP")')
    given, new = {"lines": [{"card": "1"}]}, old.replace('"JPY", "GBP"', '"GBP", "JPY"')
    await rig.answer(await held_through_a_deploy(rig, BY_A_STEP, given, old, new), "approve")
    assert ((await rig.result()).status, rig.effects) == ("success", ["1 ('JPY', 'GBP')"])


@pytest.mark.parametrize(
    ("old", "new", "given"),
    [
        (PAY, PAY.replace("note: str = None", "note: str = None, tip: int = 5"), {"order": 7}),
        (NESTED, NESTED.replace("JPY", "GBP"), {"lines": [{"card": "4242"}]}),
    ],
    ids=["a new parameter", "a default inside a model"],
)
async def test_an_approval_step_does_not_cover_a_tool_whose_parameters_have_changed(rig, old, new, given):
    body = "flow: [{approval: Pay}, {tool: pay, input: '{{ input }}'}]"
    old, new = (it.replace("approval=True", "") for it in (old, new))
    await rig.answer(await held_through_a_deploy(rig, body, given, old, new), "approve")
    again = await rig.hold()
    assert (again.kind, again.step, rig.effects) == ("approval", "pay", [])
    await rig.answer(again, "approve")
    assert ((await rig.result()).status, len(rig.effects)) == ("success", 1)


async def test_finally_does_not_wait_for_ever_for_a_tool_that_is_gone(rig):
    body = "flow: [{approval: Go}]\nfinally: [{tool: pay, input: {order: 1}}]"
    async with rig.client.worker(rig.write(body, PAY.replace("approval=True", ""))):
        hold = await rig.hold(await rig.start())
    await rig.serve("flow: [{tool: echo}]")
    await rig.answer(hold, "approve")
    assert "no worker has `pay` as pinned" in (await rig.result()).model_dump_json()


async def test_a_person_is_asked_again_if_the_tool_would_get_more_than_was_approved(rig):
    new = PAY.replace("note: str = None", "note: str = None, tip: int = 5")
    await rig.answer(await held_through_a_deploy(rig, BY_A_STEP, {"order": 7}, PAY, new), "approve")
    again = await rig.hold()
    assert ("tip = 5" in again.summary, "has changed" in again.summary, rig.effects) == (True, True, [])
    await rig.answer(again, "approve")
    assert ((await rig.result()).status, rig.effects) == ("success", ["7 JPY"])


NEW = "@tool(effect='write')\ndef pay(order: int, currency: str):\n    did(order)"
OLD = {
    "without it": "",
    "another effect": NEW.replace("write", "read"),
    "other parameters": NEW.replace(", currency: str", ""),
}
FAN_OUT = """
    agents: [{name: a, tools: [pay]}]
    flow:
      - approval: Go
      - for_each: range(6)
        do:
          - {tool: pay, input: {order: "{{ item }}", currency: JPY}}
          - {agent: a, input: "{{ item + 6 }}"}
"""


def pays_its_input(request):
    is_new = request.body["messages"][-1]["role"] != "tool"
    return Call("pay", order=int(request.input), currency="JPY") if is_new else "Done."


@pytest.mark.parametrize("old", OLD)
async def test_a_fan_out_beside_an_old_worker_makes_every_payment(rig, model, old):
    model.always("a", pays_its_input)
    await rig.simulation.spawn(load_team(rig.write(FAN_OUT, NEW)))
    hold = await rig.hold(await rig.start())
    await rig.simulation.spawn(load_team(rig.write("flow: [{tool: echo}]", OLD[old])))
    await rig.answer(hold, "approve")
    assert ((await rig.result()).status, sorted(map(int, rig.effects))) == ("success", list(range(12)))
    assert await rig.rows("events", where="kind = 'waiting'")


async def waiting_for_a_worker(rig, body):
    async with rig.client.worker(rig.write(body, NEW)):
        hold = await rig.hold(await rig.start({"order": 1, "currency": "JPY"}))
    rig.write("flow: [{tool: echo}]", OLD["another effect"])
    return hold


@pytest.mark.services
async def test_a_call_waits_until_a_worker_with_its_tool_is_back(rig):
    body = "flow: [{approval: Go}, {tool: pay, input: '{{ input }}'}]"
    hold = await waiting_for_a_worker(rig, body)
    async with rig.client.worker(rig.folder):
        await rig.answer(hold, "approve")
        [why] = await until(lambda: rig.column("events", "facts", "kind = 'waiting'"))
    assert ("declares it `read`, not `write`" in why, rig.effects) == (True, [])
    await rig.serve(body, NEW)
    assert ((await rig.result()).status, rig.effects) == ("success", ["1"])


async def test_a_siblings_failure_ends_the_wait_for_a_worker(rig):
    branches = "[{tool: pay, input: '{{ input }}'}, [{approval: Stop}, {fail: Stop}]]"
    hold = await waiting_for_a_worker(rig, f"flow: [{{approval: Go}}, {{parallel: {branches}}}]")
    async with rig.client.worker(rig.folder):
        await rig.answer(hold, "approve")
        await until(lambda: rig.rows("events", where="kind = 'waiting'"))
        await rig.answer(await rig.hold(), "approve")
        assert ((await rig.result()).error.code, rig.effects) == ("flow_failed", [])
