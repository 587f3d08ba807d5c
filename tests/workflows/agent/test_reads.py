"""The reads of one round run side by side, and its writes in order."""

import pytest
from rig import until

from retinue.testing import Call

TOOLS = '''
@tool(effect="read")
def look(name: str, after: str = ""):
    """Ends only once the call named `after` has begun."""
    did(f"begin {name}")
    (HERE / name).touch()
    if after:
        wait_for(after)
    did(f"end {name}")
    if name == "missing":
        raise ToolError("no such thing")
    return f"saw {name}"

@tool
def pay(name: str):
    did(f"pay {name}")
    return "paid"
'''
TEAM = "agents: [{name: a, tools: [look, pay]}]\nflow: [{agent: a}]"


def told(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


@pytest.mark.services
async def test_reads_overlap_and_a_write_waits_for_those_before_it(rig, model):
    first = [Call("look", name="a", after="b"), Call("look", name="b", after="a")]
    model.script("a", [*first, Call("pay", name="x"), Call("look", name="c")], "Done.")
    assert (await rig.run(TEAM, "Go.", TOOLS)).data == "Done."
    assert sorted(rig.effects[:2]) == ["begin a", "begin b"]
    assert rig.effects[4:] == ["pay x", "begin c", "end c"]
    assert told(model.requests[1]) == ["saw a", "saw b", "paid", "saw c"]


async def test_each_read_runs_once_and_is_told_in_order_through_continue_as_new(restless, model):
    names = [*map(str, range(10)), "missing", "last"]
    model.script("a", [Call("look", name=name) for name in names], "Done.")
    ending = await restless.run(TEAM, "Go.", TOOLS)
    assert await restless.runs(ending.trace_id) > 1
    assert sorted(mark for mark in restless.effects if "begin" in mark) == sorted(
        f"begin {name}" for name in names
    )
    expected = [f"saw {name}" for name in names]
    expected[-2] = "Error: `look` failed: no such thing"
    assert told(model.requests[1]) == expected


async def test_one_read_asked_for_many_times_in_a_round_is_still_a_loop(rig, model):
    model.script("a", [Call("look", name="a")] * 6)
    assert (await rig.run(TEAM, "Go.", TOOLS)).error.code == "loop_limit"
    assert rig.effects.count("begin a") == 3


async def test_a_read_that_needs_an_approval_waits_for_it_beside_others(rig, model):
    model.script("a", [Call("echo", value=1), Call("look", name="a"), Call("echo", value=2)], "Done.")
    body = "agents: [{name: a, tools: [echo, {tool: look, approval: true}]}]\nflow: [{agent: a}]"
    hold = await rig.held(body, "Go.", TOOLS)
    assert rig.effects == []
    await rig.answer(hold, "approve")
    await rig.result()
    assert told(model.requests[1]) == ["1", "saw a", "2"]


async def test_a_read_that_quotes_the_secret_of_an_earlier_one_is_masked(rig, model):
    tools = """
    @tool(effect="read", sensitive=True)
    async def card(who: str):
        await asyncio.sleep(0.1)
        return "4111222233334444"

    @tool(effect="read")
    def statement(who: str):
        return "paid with 4111222233334444"
    """
    model.script("a", [Call("card", who="ada"), Call("statement", who="ada")], "Done.")
    await rig.run("agents: [{name: a, tools: [card, statement]}]\nflow: [{agent: a}]", "Go.", tools)
    assert told(model.requests[1])[1] == "paid with 4111222233334444"
    assert [
        event.kind for event in rig.simulation.events() if "4111222233334444" in event.model_dump_json()
    ] == []


async def test_a_cancel_records_each_read_under_way_and_starts_no_later_call(rig, model):
    slow = "@tool(effect='read')\nasync def slow(n: int):\n    did(n)\n    await asyncio.sleep(3)"
    model.script("a", [*(Call("slow", n=n) for n in range(3)), Call("pay", name="x")])
    await rig.serve("agents: [{name: a, tools: [slow, pay]}]\nflow: [{agent: a}]", TOOLS + slow)
    task = await rig.start("Go.")
    await until(lambda: len(rig.effects) == 3)
    await task.cancel()
    assert ((await task.result()).status, len(rig.effects)) == ("cancelled", 3)
    assert sum(event.kind == "tool_call" for event in rig.simulation.events()) == 3
