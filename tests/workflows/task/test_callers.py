"""However many callers wait in a conversation, its hold can be answered and it can be cancelled."""

import asyncio

import pytest
from rig import until
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateStage

from retinue import RetinueError

TEAM = "flow: [{approval: Go?, when: input == 'big'}, {tool: pay, input: '{{ input }}'}]"
PAY = "@tool\ndef pay(what: str):\n    did(what)\n    return what"


async def held(rig):
    """A conversation whose first round waits in a hold, and the reply to that round's message."""
    await rig.serve(TEAM, PAY)
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    first = asyncio.create_task(chat.say("big", id="first"))
    return chat, first, await rig.hold()


async def send_plainly(rig, chat, **message):
    """The update's handle, or the type of the error that has declined it."""
    handle = (await rig.temporal()).get_workflow_handle(chat.id)
    update = await handle.start_update("say", message, wait_for_stage=WorkflowUpdateStage.ACCEPTED)
    try:
        await asyncio.wait_for(update.result(), 0.01)
    except WorkflowUpdateFailedError as error:
        return error.cause.type
    except Exception:
        pass
    return update


@pytest.mark.parametrize("on", ["simulator", pytest.param("services", marks=pytest.mark.services)])
async def test_plain_callers_leave_room_for_an_answer(rig, on):
    chat, first, hold = await held(rig)
    sent = [await send_plainly(rig, chat, input=f"m{n}") for n in range(9)]
    sent += [await send_plainly(rig, chat, input=f"u{n}", priority="urgent") for n in range(2)]
    assert [n for n, update in enumerate(sent) if update == "busy"] == [7, 8, 10]
    await rig.answer(hold, "approve")
    await asyncio.gather(first, *(update.result() for update in sent if update != "busy"))
    assert rig.effects == ["big", "u0", *(f"m{n}" for n in range(7))]


async def test_each_of_many_callers_gets_its_own_reply(restless):
    chat, first, hold = await held(restless)
    others = [asyncio.create_task(chat.say(f"m{n}")) for n in range(30)]
    await asyncio.sleep(60)
    await restless.answer(hold, "approve")
    said = ["big", *(f"m{n}" for n in range(30))]
    assert [it.data for it in await asyncio.gather(first, *others)] == said
    assert sorted(restless.effects) == sorted(said)


async def test_callers_that_come_before_any_worker_leave_room_too(rig):
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    saying = [asyncio.create_task(chat.say("big")) for _ in range(10)]
    await asyncio.sleep(1)
    await rig.serve(TEAM, PAY)
    for number in range(10):
        await rig.answer(await rig.hold(), "approve")
        await until(lambda: len(rig.effects) > number)  # noqa: B023
    assert {it.kind for it in await asyncio.gather(*saying)} == {"answer"}


async def test_a_cancel_releases_every_caller(rig):
    chat, first, _ = await held(rig)
    others = [asyncio.create_task(chat.say(f"m{n}")) for n in range(12)]
    await asyncio.sleep(5)
    await chat.cancel()
    assert {type(it) for it in await asyncio.gather(first, *others, return_exceptions=True)} == {RetinueError}
    assert ((await chat.result()).status, rig.effects) == ("cancelled", [])


async def test_a_failure_blocks_the_messages_that_had_no_room_too(rig):
    chat, first, hold = await held(rig)
    others = [asyncio.create_task(chat.say(f"m{n}")) for n in range(12)]
    await asyncio.sleep(5)
    await rig.answer(hold, "reject")
    assert [it.kind for it in await asyncio.gather(first, *others)] == ["rejected", *["blocked"] * 12]


async def test_repeats_cannot_use_up_the_updates_of_a_run(rig, monkeypatch):
    monkeypatch.setattr("retinue.simulator.service._UPDATES_PER_RUN", 20)
    monkeypatch.setattr("retinue.workflows.task.callers._PER_RUN", 15)
    chat, first, hold = await held(rig)
    await rig.answer(hold, "approve")
    await first
    second = asyncio.create_task(chat.say("big"))
    hold = await rig.hold()
    sent = [await send_plainly(rig, chat, input="big", id="first") for _ in range(25)]
    assert sent.count("busy") == 12
    await rig.answer(hold, "approve")
    assert (await second).kind == "answer"
