"""What each kind of tool is promised when it crashes, hangs or is slow."""

import orjson
import pytest

from retinue.testing import Call

FLAKY = """
@tool(effect="%s", timeout="1s")
def act(how: str, context: ToolContext):
    if did(context.idempotency_key) == 1:
        if how == "hang":
            wait_for("never")
        raise SystemExit("boom")
    return "done"
"""


@pytest.mark.services
@pytest.mark.parametrize("how", ["crash", "hang"])
@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_a_safe_tool_is_retried_with_the_same_key(rig, effect, how):
    assert (await rig.run("flow: [{tool: act}]", how, FLAKY % effect)).data == "done"
    assert rig.effects[0] == rig.effects[1]
    assert await rig.column("tool_calls", "outcome") == ["error", "ok"]
    rig.release("never")


@pytest.mark.services
@pytest.mark.parametrize("how", ["crash", "hang"])
async def test_a_write_is_never_started_twice(rig, how):
    await rig.serve("flow: [{parallel: [{tool: act}], tolerate: 1}]", FLAKY % "write")
    hold = await rig.hold(await rig.start(how))
    await rig.answer(hold, "reject")
    assert (hold.kind, (await rig.result()).status, len(rig.effects)) == ("in_doubt", "rejected", 1)
    assert await rig.column("tool_calls", "outcome") == ["in_doubt"]
    rig.release("never")


async def test_a_key_from_an_argument_is_the_same_in_every_task_of_a_tenant(rig):
    tools = """
        @tool(effect="idempotent", key="order")
        def refund(order: int, context: ToolContext):
            return context.idempotency_key
    """
    await rig.serve("flow: [{tool: refund}]", tools)
    tasks = [await rig.start(7), await rig.start(7), await rig.start(8), await rig.start(7, tenant="other")]
    keys = [(await task.result()).data for task in tasks]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


@pytest.mark.services
async def test_healthy_tools_that_outlast_the_heartbeat_timeout_run_once(rig):
    tools = """
        @tool
        def blocking():
            did("blocking"), time.sleep(14)

        @tool
        async def blocks_its_loop():
            did("async"), time.sleep(14)
    """
    envelope = await rig.run("flow: [{parallel: [{tool: blocking}, {tool: blocks_its_loop}]}]", tools=tools)
    assert (envelope.status, sorted(rig.effects)) == ("success", ["async", "blocking"])


async def test_a_sensitive_tool_leaves_neither_arguments_nor_result_in_the_ledger(rig, model):
    model.script("a", Call("card", number="4111-1111"), "done")
    tools = '@tool(sensitive=True)\ndef card(number: str): return "pin 90210"'
    await rig.run("agents: [{name: a, tools: [card]}]\nflow: [{agent: a}]", tools=tools)
    ledger = orjson.dumps(await rig.rows("events", "facts, payload")).decode()
    assert "4111-1111" not in ledger
    assert "pin 90210" not in ledger
    assert await rig.column("tool_calls", "sensitive") == [True]


async def test_a_sensitive_tools_error_stays_out_of_the_ledger(rig):
    tools = '@tool(sensitive=True)\ndef card(): raise ToolError("4111 declined")'
    assert (await rig.run("flow: [{tool: card}]", tools=tools)).error.code == "tool_error"
    assert "4111 declined" not in str(await rig.rows("events", "facts, payload"))
    assert await rig.column("tool_calls", "outcome") == ["error"]


async def test_a_key_is_the_same_however_its_argument_is_spelt(rig):
    tools = '@tool(effect="idempotent", key="order")\ndef refund(order: int): ...'
    await rig.run("flow: [{for_each: input, do: [{tool: refund}]}]", [7, 7.0, "07"], tools)
    assert len(set(await rig.column("tool_calls", "idempotency_key"))) == 1


async def test_an_object_that_is_not_json_is_no_result(rig):
    envelope = await rig.run("flow: [{tool: odd}]", tools='@tool(effect="read")\ndef odd(): return object()')
    assert "not JSON" in envelope.error.message


async def test_a_sensitive_call_with_a_nan_is_turned_down_like_any_other(rig, model):
    model.script("a", Call("pay", '{"amount": NaN}'), "done")
    tools = "@tool(sensitive=True)\ndef pay(amount: float): did('pay')"
    envelope = await rig.run("agents: [{name: a, tools: [pay]}]\nflow: [{agent: a}]", "Pay.", tools)
    assert (envelope.error, envelope.data, rig.effects) == (None, "done", [])
