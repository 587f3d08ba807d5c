"""The write journal: whole results, no limit on their number, and pages in the store."""

import json
from unittest.mock import patch

import pytest

from retinue.testing import Call
from retinue.workflows.state.task_state import TaskState

TOOLS = """
@tool
def pay(order: int, padding: int = 0):
    did(order)
    return f"paid {order}" + "." * padding + "!"

@tool(effect="read")
def broken():
    raise ToolError("no")
"""
PAYER = "agents: [{name: a, tools: [pay]}]\n"


@pytest.fixture
def small_pages():
    """The journal stores every few entries, so that a short task has pages."""
    sizes = {"_CARRIED_BYTES": 1500, "_PAGE_BYTES": 1000, "_HANDED_OVER_BYTES": 700}
    with patch.multiple("retinue.workflows.calls.earlier_writes", **sizes):
        yield


def paying(count, padding=0):
    step = {"tool": "pay", "input": {"order": "{{ item }}", "padding": padding}}
    return json.dumps({"for_each": f"range({count})", "concurrency": 8, "do": [step]})


def told(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


async def test_a_fallback_takes_over_after_more_than_200_writes_and_repeats_none(rig, model):
    model.script("a", [Call("pay", order=0), Call("pay", order="209"), Call("pay", order=210)], "Done.")
    ending = await rig.run(f"{PAYER}fallback: a\nflow: [{paying(210)}, {{tool: broken}}]", tools=TOOLS)
    assert ending.data == "Done."
    assert sorted(map(int, rig.effects)) == list(range(211))
    assert "and 10 more" in model.requests[0].input
    assert told(model.requests[1])[1] == "This call has been made already. It gave: paid 209!"


@pytest.mark.services
async def test_whoever_takes_over_gets_the_whole_result_from_a_stored_page(rig, model):
    model.script("a", Call("pay", order=1, padding=60_000), "Done.")
    ending = await rig.run(f"{PAYER}fallback: a\nflow: [{paying(20, 60_000)}, {{tool: broken}}]", tools=TOOLS)
    assert (ending.data, len(rig.effects)) == ("Done.", 20)
    assert told(model.requests[1]) == [f"This call has been made already. It gave: paid 1{'.' * 60_000}!"]
    assert {"store_writes", "find_writes"} <= set(await activities_of(rig))
    [*_, last] = await rig.client.prompts(ending.trace_id)
    assert last["prompt"][-1]["text"] == told(model.requests[1])[0]


async def test_stored_writes_last_through_continue_as_new_and_come_back_from_a_child(
    small_pages, restless, model
):
    restless.write_other("inner", f"flow: [{paying(12)}, {{tool: broken}}]", TOOLS)
    model.script("a", [Call("pay", order=number) for number in (0, 11, 12)], "Done.")
    ending = await restless.run(f"{PAYER}fallback: a\nflow: [{{team: inner}}]", tools=TOOLS)
    assert ending.data == "Done."
    assert sorted(map(int, restless.effects)) == list(range(13))
    assert all(f"paid {number}!" in model.requests[0].input for number in range(12))


async def test_an_agent_that_answers_again_does_not_repeat_its_stored_writes(small_pages, rig, model):
    calls = [Call("pay", order=number) for number in range(12)]
    model.script("a", calls, "bad", calls, "good")
    body = "agents: [{name: a, tools: [pay], checks: [output == 'good']}]\nflow: [{agent: a}]"
    assert (await rig.run(body, "Pay.", TOOLS)).data == "good"
    assert list(map(int, rig.effects)) == list(range(12))
    assert told(model.requests[3])[12:] == told(model.requests[1])


async def test_a_second_try_at_a_sub_teams_work_asks_before_it_repeats_a_stored_write(
    small_pages, rig, model
):
    inner = rig.write_other("inner", f"flow: [{paying(6)}, {{tool: broken}}]", TOOLS)
    plans = [{"subtasks": [{"id": name, "worker": inner, "input": "Go."}]} for name in ("first", "second")]
    model.script("boss", *plans)
    body = "agents: [{name: boss}]\nflow: [{supervisor: boss, workers: [{team: inner}], tolerate: 1}]"
    await rig.serve(body)
    holds = await rig.holds(await rig.start("Pay."), 6)
    assert all("AGAIN" in hold.summary for hold in holds)
    assert len(rig.effects) == 6


def test_a_state_of_the_first_release_keeps_its_effects_and_doubts():
    doubt = {"step": "s", "path": "s", "agent": "", "facts": {}, "tool": "pay"}
    moved = TaskState._move_released_fields({"effects": {"acted": ["ship"]}, "doubts": {"c:1": doubt}})
    journal = TaskState.model_fields["journal"].annotation.model_validate(moved["journal"])
    assert (journal.effects.acted, journal.unconfirmed["c:1"].tool) == (["ship"], "pay")


async def activities_of(rig):
    """Of every run, since Temporal may ask a task with large results to continue as new."""
    events = [event for history in await rig.histories(rig.tasks[-1].id) for event in history.events]
    names = [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]
    return [name for name in names if name not in ("", "deliver", "breathe")]


@pytest.mark.services
async def test_a_tool_call_is_one_activity(rig, model):
    tools = TOOLS + "\n@tool(key='order')\ndef refund(order: int):\n    return 'ok'"
    model.script("a", Call("pay", order=1), "Done.")
    await rig.run(f"{PAYER}flow: [{{agent: a}}, {{tool: refund, input: {{order: 1}}}}]", "Pay.", tools)
    assert await activities_of(rig) == ["call_model", "call_tool", "call_model", "call_tool"]
