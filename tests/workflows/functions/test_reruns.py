"""A function that runs again from the top is answered from its outcomes, and repeats no write unasked."""

import asyncio

import pytest
from rig import until

from retinue import load_team
from retinue.testing import Call

PAYS = """
@tool
def pay(memo: str): did(f"pay {memo}")

async def say(context, text):
    reply = await context.openai().chat.completions.create(
        model=context.model, messages=[{"role": "user", "content": text}]
    )
    return reply.choices[0].message.content

async def main(context, input):
    run = did("top")
"""
TEAM = "on_failure: hold\nflow: [{run: 'tools.py:main', tools: [pay, echo]}]"


def function(*lines):
    return PAYS + "".join(f"    {line}\n" for line in lines)


def payments(rig):
    return [it for it in rig.effects if it != "top"]


async def test_equal_calls_are_told_apart_by_their_occurrence(rig, model):
    model.script("main", "one", "two")
    code = function(
        "said = [await say(context, 'next') for _ in range(2)]",
        "await asyncio.gather(*(context.call(pay, memo='m') for _ in range(2)))",
        "await context.sleep('1d')",
        "return said",
    )
    ended = await rig.run(TEAM, None, code)
    assert (ended.data, ended.meta.warnings) == (["one", "two"], [])
    assert rig.effects == ["top", "pay m", "pay m", "top"]


async def test_another_way_before_any_write_costs_a_request_and_asks_nobody(rig, model):
    model.always("main", "ok")
    code = function(
        "await say(context, f'run {min(run, 2)}')",
        "await context.sleep('1d')",
        "await context.call(pay, memo='a')",
        "await context.sleep('2d')",
        "await context.call(pay, memo='b')",
    )
    ended = await rig.run(TEAM, None, code)
    assert (payments(rig), len(model.requests), await rig.rows("holds")) == (["pay a", "pay b"], 2, [])
    [warning] = ended.meta.warnings
    assert "took another way" in warning and "person" not in warning


@pytest.mark.parametrize("writer", ["await context.call(pay, memo=str(run))", "await context.ask('a', run)"])
async def test_a_new_write_after_another_way_goes_to_a_person(rig, model, writer):
    model.always("a", lambda it: "done" if "tool_call_id" in it.text else Call("pay", memo=it.input))
    team = TEAM.replace("tools:", "agents: [a], tools:") + "\nagents: [{name: a, tools: [pay]}]"
    await rig.serve(team, function(writer, "await context.sleep('1d')"))
    task = await rig.start()
    await asyncio.sleep(86400)
    hold = await rig.hold(task)
    assert "took another way, after it had written" in hold.summary and payments(rig) == ["pay 1"]
    await rig.answer(hold, "reject")
    await rig.result()
    assert payments(rig) == ["pay 1"]


async def test_a_deploy_that_takes_the_function_away_makes_the_step_wait(rig):
    rig.write(TEAM, function("await context.wait_for('go')", "return 'old'"))
    old = await rig.simulation.spawn(load_team(rig.folder))
    task = await rig.start()
    await until(task.waits)
    await rig.simulation.stop(old)
    rig.write("flow: [{tool: echo}]")
    without = await rig.simulation.spawn(load_team(rig.folder))
    await task.signal("go")
    await until(lambda: rig.rows("events", where="facts LIKE '%needs a worker that has%'"))
    await rig.simulation.stop(without)
    await rig.serve(TEAM, function("await context.wait_for('go')", "return 'new'"))
    assert (await task.result()).data == "new"


@pytest.mark.services
async def test_a_reset_repeats_no_write_of_a_function(rig):
    await rig.run(
        TEAM, None, function("await context.call(echo, value=1)", "await context.call(pay, memo='a')")
    )
    [task] = rig.tasks
    [history] = await rig.histories(task.id)
    for point in range(4):
        hold = await rig.reset(task, history, point)
        assert hold.kind == "in_doubt"
        await rig.answer(hold, "resolve", data=None)
        assert ((await task.result()).status, payments(rig)) == ("success", ["pay a"])


async def test_an_approval_does_not_cover_what_a_rerun_does_another_way(rig):
    code = function(
        "amount = await context.call(echo, value=run)",
        "await context.approval('Pay that?')",
        "await context.call(pay, memo=str(amount))",
    )
    first = await rig.held(TEAM.removeprefix("on_failure: hold"), None, code)
    await asyncio.sleep(3600)
    await rig.answer(first, "approve")
    assert "may not be what was approved" in (await rig.hold()).summary
    assert payments(rig) == []


async def test_a_rerun_gets_its_outcomes_in_the_order_in_which_they_first_came(rig):
    code = function(
        "async def after(duration):",
        "    await context.sleep(duration)",
        "    return duration",
        "order = [await it for it in asyncio.as_completed([asyncio.create_task(after(it)) for it in ('9s', '3s')])]",
        "await context.sleep('1h')",
        "return order",
    )
    ended = await rig.run(TEAM, None, code)
    assert (ended.data, ended.meta.warnings, rig.effects) == (["3s", "9s"], [], ["top"] * 2)
