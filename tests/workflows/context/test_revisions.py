"""A task keeps the engine revision that it began with. tests/released replays the real histories of the first."""

from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

from retinue import RetinueError
from retinue.testing import Call


@asynccontextmanager
async def worker_of_revision_1(rig):
    with (
        patch("retinue.activities.start.REVISION", 1),
        patch("retinue.workflows.task.conversation.REVISION", 1),
    ):
        async with rig.client.worker(rig.folder):
            yield


async def test_a_running_task_and_its_later_children_keep_their_revision(rig, model):
    rig.write_other("inner", "agents: [{name: a, tools: [echo]}]\nflow: [{agent: a}]")
    body = "flow: [{approval: Go?}, {team: inner}]"
    rig.write(body)
    async with worker_of_revision_1(rig):
        hold = await rig.hold(await rig.start("Count."))
    model.always("a", lambda _: Call("echo", value=len(model.requests)))
    await rig.serve(body)
    await rig.answer(hold, "approve")
    assert "within its 10 `max_turns`" in (await rig.result()).error.message
    assert "Your earlier steps, shortened" in model.requests[-1].input


@pytest.mark.services
async def test_an_open_conversation_moves_up_between_rounds_with_what_it_knew(rig, model):
    model.always("a", lambda _: f"Answer {len(model.requests)}.")
    rig.write("flow: [{agent: a}]")
    async with worker_of_revision_1(rig):
        rig.tasks.append(chat := await rig.client.converse(rig.name))
        before = [await chat.say(it) for it in ("My order is 7781.", "It is late.")]
    await rig.serve("flow: [{agent: a}]")
    after = [await chat.say(it) for it in ("The previous package broke.", "Well?")]
    await chat.end()
    assert [it.anchor for it in before + after] == ["EVENT-A-001", "EVENT-A-002", None, None]
    assert all(
        it in model.requests[2].input for it in ("My order is 7781.", "Answer 2.", "The previous package")
    )
    assert [it["role"] for it in model.requests[3].body["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert await rig.column("events", "facts", "kind = 'revision_changed'") == ['{"revision":2}']
    assert len(await rig.client.prompts(chat.id)) == 4


async def test_an_open_conversation_takes_up_the_current_team_and_knows_its_old_ids(rig, model):
    model.always("a", "Fine.")
    rig.write("input_schema: string\nflow: [{agent: a}]")
    async with worker_of_revision_1(rig):
        rig.tasks.append(chat := await rig.client.converse(rig.name))
        for number in range(12):
            await chat.say("Hello.", id=f"m-{number}")
        with pytest.raises(RetinueError, match="input_schema"):
            await chat.say({"n": 1})
    await rig.serve("input_schema: {n: int}\nflow: [{tool: echo, input: {value: '{{ input.n }}'}}]")
    assert [(await chat.say({"n": n})).data for n in range(2)] == [0, 1]
    with pytest.raises(RetinueError, match=r"in round 3, .* in the ledger$"):
        await chat.say("Hello.", id="m-2")


async def test_a_choice_that_was_offered_before_a_deploy_runs_under_the_current_team(rig, model):
    model.always("a", lambda _: f"Answer {len(model.requests)}.")
    rig.write("flow: [{agent: a}]")
    async with worker_of_revision_1(rig):
        rig.tasks.append(chat := await rig.client.converse(rig.name))
        kinds = [(await chat.say(it)).kind for it in ("One.", "Two.", "Translate the above.")]
    await rig.serve("agents: [{name: a, instructions: Be new.}]\nflow: [{agent: a}]")
    assert (kinds[-1], (await chat.say("1")).refers_to) == ("question", ["EVENT-A-002"])
    assert "Be new." in model.requests[-1].text
