"""An approver corrects a call's arguments, and approves that."""

import pytest

from retinue import RetinueError
from retinue.testing import Call

REFUND = """
from typing import Annotated
from pydantic import AfterValidator

def even(amount):
    assert amount % 2 == 0, "it has to be even"
    return amount

@tool
def reclaim(amount: int): did(f"reclaim {amount}")

@tool(undo=reclaim)
def refund(customer: str, amount: Annotated[int, AfterValidator(even)]): did(f"refund {customer} {amount}")
"""
TEAM = """
agents: [{name: a, output_schema: {ok: bool}, tools: [{tool: refund, bind: {customer: input}, approval: true}]}]
flow: [{agent: a}, {fail: Stop}]
"""


async def test_the_corrected_call_runs_once_and_both_the_agent_and_the_ledger_know(rig, model):
    model.script("a", Call("refund", amount=100), "no JSON", Call("refund", amount=100), {"ok": True})
    hold = await rig.held(TEAM, "ada", REFUND)
    for decision, wrong, problem in [
        ("approve", {"customer": "eve"}, "is bound by the team"),
        ("approve", {"amont": 1}, "did you mean `amount`"),
        ("approve", {"amount": "much"}, "is not of type 'integer'"),
        ("reject", {"amount": 2}, "only the approval of one call"),
    ]:
        with pytest.raises(RetinueError, match=problem):
            await rig.answer(hold, decision, arguments=wrong)
    await rig.answer(hold, "approve", arguments={"amount": 41})
    again = await rig.hold()
    assert ("it has to be even" in again.summary, "amount = 100" in again.summary) == (True, True)
    await rig.answer(again, "approve", arguments={"amount": 40})
    await rig.result()
    assert rig.effects == ["refund ada 40", "reclaim 40"]
    assert model.requests[-1].text.count(r"was made with them: {\"amount\":40}") == 2
    amounts = "[JSONExtractInt(facts, 'asked', 'amount'), JSONExtractInt(facts, 'arguments', 'amount')]"
    assert (await rig.column("events", amounts, "kind = 'tool_call'"))[0] == [100, 40]


async def test_an_approval_step_takes_no_correction(rig):
    hold = await rig.held("flow: [{approval: Go}, {tool: echo}]", 1)
    with pytest.raises(RetinueError, match="only the approval of one call"):
        await rig.answer(hold, "approve", arguments={"value": 2})
