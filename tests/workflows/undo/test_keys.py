"""Calls whose idempotency key comes from an argument may share one effect, which is undone once, and last."""

import pytest
from rig import until

from retinue.testing import Call

TOOLS = """
@tool
def release(order: str): did("release")

@tool(effect="idempotent", key="order", undo=release, retries=0)
def hold(order: str, it: ToolContext, crashes: bool = False):
    did(it.idempotency_key)
    if crashes:
        raise OSError("the line went dead")

@tool(effect="read")
def book(order: str):
    if order == "bad":
        raise ToolError("no carrier")
"""
HOLD, BAD = "{tool: hold, input: a}", "{tool: book, input: bad}"
CRASH = "{tool: hold, input: {order: a, crashes: true}}"


def pattern(rig):
    """The effects, with each key as the number of its first use."""
    keys = [it for it in dict.fromkeys(rig.effects) if it != "release"]
    return [it if it == "release" else keys.index(it) for it in rig.effects]


def tolerated(*steps):
    return f"{{parallel: [[{', '.join(steps)}]], tolerate: 1}}"


@pytest.mark.parametrize(
    ("steps", "effects"),
    [
        ([HOLD, HOLD, BAD], [0, 0, "release"]),
        ([HOLD, CRASH], [0, 0, "release"]),
        ([HOLD, tolerated(HOLD, BAD)], [0, 0]),
        ([HOLD, tolerated(HOLD, BAD), BAD], [0, 0, "release"]),
        ([tolerated(HOLD, BAD), HOLD, BAD], [0, "release", 1, "release"]),
        ([HOLD, tolerated("{team: below/}")], [0, 0]),
    ],
)
async def test_an_effect_is_undone_when_no_call_of_it_stands(rig, steps, effects):
    rig.write_other("below", f"flow: [{HOLD}, {BAD}]", TOOLS)
    envelope = await rig.run(f"flow: [{', '.join(steps)}]", None, TOOLS)
    assert (pattern(rig), envelope.meta.standing) == (effects, [])


async def test_a_call_after_one_that_did_nothing_is_undone(rig):
    await rig.answer(
        await rig.held(f"flow: [{tolerated(CRASH)}, {HOLD}, {{fail: Stop}}]", None, TOOLS), "retry"
    )
    await rig.result()
    assert pattern(rig) == [0, 0, "release"]


async def test_a_call_that_waited_for_its_approval_does_not_use_a_key_that_was_undone_meanwhile(rig, model):
    model.script("a", Call("hold", order="a"), "done")
    team = f"""
        agents: [{{name: a, tools: [{{tool: hold, approval: true}}]}}]
        flow: [{{parallel: [{{agent: a}}, [{{sleep: 5s}}, {HOLD}, {BAD}]], tolerate: 1}}, {{fail: Stop}}]
    """
    await rig.serve(team, TOOLS)
    hold = await rig.hold(await rig.start("go"))
    await until(lambda: "release" in rig.effects)
    await rig.answer(hold, "approve")
    await rig.result()
    assert pattern(rig) == [0, "release", 1, "release"]


async def test_a_failed_round_or_fork_leaves_the_effect_of_an_earlier_one(rig):
    first = await rig.run(f"flow: [{HOLD}, {{tool: book, input: '{{{{ input }}}}'}}]", "good", TOOLS)
    rig.tasks.append(await rig.client.fork(first.trace_id, "hold", input="bad"))
    await rig.answer(await rig.hold(), "approve")
    assert (await rig.result()).status == "failed"
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    assert [(await chat.say(it)).kind for it in ("good", "bad")] == ["answer", "failed"]
    assert pattern(rig) == [0, 0, 0, 0]


@pytest.mark.parametrize(("key", "is_warned"), [('key="order", ', True), ("", False)])
async def test_check_warns_that_tasks_which_share_a_key_would_undo_each_other(rig, key, is_warned):
    team = rig.client.load(rig.write(f"flow: [{HOLD}]", TOOLS.replace('key="order", ', key)))
    assert any("would undo the write of another" in str(it) for it in team.warnings) == is_warned
