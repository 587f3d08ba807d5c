"""The id of a message or of a task is taken once, also after Temporal has forgotten it."""

import asyncio

import pytest
from rig import until
from temporalio.client import WorkflowUpdateFailedError

from retinue import RetinueError
from retinue.simulator import commands

TEAM = "flow: [{tool: pay, input: {what: '{{ input }}'}}]"
PAY = "@tool\ndef pay(what):\n    return f'paid {did(what)}'"
# Its rounds call nothing, unless they pay.
QUICK = "flow: [{tool: pay, input: {what: x}, when: input == 'pay'}]"


async def talk(rig, body=QUICK, **options):
    await rig.serve(body, PAY)
    rig.tasks.append(await rig.client.converse(rig.name, **options))
    return rig.tasks[-1]


async def again(rig, input, **options):
    """The envelope of a start with the test's id, once Temporal has forgotten that."""
    rig.simulation.server.forget(rig.name)
    return await (await rig.start(input, id=rig.name, **options)).result()


async def test_a_message_is_known_after_many_rounds_and_without_the_ledger(rig):
    chat = await talk(rig)
    await chat.say("pay", id="m-1")
    for _ in range(215):
        await chat.say("Hello.")
    rig.simulation.database.is_down = True
    with pytest.raises(RetinueError, match=r"answered in round 1, .* in the ledger$"):
        await chat.say("pay", id="m-1")
    with pytest.raises(RetinueError, match="with another input"):
        await chat.say("Hello.", id="m-1")
    rig.simulation.database.is_down = False
    assert rig.effects == ["x"]


async def test_an_update_s_id_counts_in_later_runs_too(restless):
    chat = await talk(restless)
    handle = (await restless.temporal()).get_workflow_handle(chat.id)
    await handle.execute_update("say", {"input": "pay"}, id="u-1")
    for _ in range(12):
        await chat.say("Hello.")
        await asyncio.sleep(0.1)  # In simulated time, or no delivery would ever end between two rounds.
    with pytest.raises(WorkflowUpdateFailedError):
        await handle.execute_update("say", {"input": "pay"}, id="u-1")
    assert (restless.effects, await restless.runs(chat.id) > 1) == (["x"], True)


async def test_a_known_id_with_another_input_gets_the_first_reply_and_a_warning(rig):
    chat = await talk(rig, "flow: [{approval: Go?}]")
    first = asyncio.create_task(chat.say("one", id="m"))
    hold = await rig.hold()
    early = asyncio.create_task(chat.say("two", id="m"))
    await asyncio.sleep(1)
    await rig.answer(hold, "approve")
    replies = [await first, await early, await chat.say("three", id="m"), await chat.say("one", id="m")]
    assert [(it.data, len(it.meta.warnings)) for it in replies] == [("one", n) for n in (0, 1, 1, 0)]
    await chat.end()
    assert sum("another input" in event.facts for event in rig.simulation.events()) == 2


async def test_a_task_that_only_the_ledger_has_does_not_run_again(rig):
    await rig.run(TEAM, "A-1", PAY, id=rig.name)
    same, other, followed = [await again(rig, it) for it in ("A-1", "A-2", None)]
    assert [(it.status, it.data) for it in (same, other, followed)] == [("success", "paid 1")] * 3
    assert [len(it.meta.warnings) for it in (same, other, followed)] == [1, 2, 1]
    assert "another input" in other.meta.warnings[1]
    assert (rig.effects, await rig.column("tasks", "status")) == (["A-1"], ["success"])
    assert [it.kind for it in (await rig.client.trace(rig.name)).children].count("warning") == 3
    assert not await rig.client.has_task(rig.name)


async def test_attaching_with_another_input_is_warned_of(rig, caplog):
    await rig.run(TEAM, "A-1", PAY, id=rig.name)
    for input in ("A-1", None, "A-2"):
        await rig.start(input, id=rig.name)
    assert caplog.text.count("another input") == 1


@pytest.mark.parametrize("status", ["failed", "cancelled", "rejected"])
async def test_a_repeat_ends_as_the_task_did(rig, status):
    await rig.serve("flow: [{approval: Go?}, {fail: No.}]")
    hold = await rig.hold(task := await rig.start(id=rig.name))
    decision = "reject" if status == "rejected" else "approve"
    await (task.cancel() if status == "cancelled" else rig.answer(hold, decision))
    first, second = await task.result(), await again(rig, None)
    assert (second.status, second.error, len(second.meta.warnings)) == (status, first.error, 1)


async def test_a_task_with_no_end_in_the_ledger_is_in_doubt(rig):
    rig.verifies = False
    await rig.serve("flow: [{approval: Go?}]")
    await rig.start(id=rig.name)
    await until(rig.simulation.events)
    commands.terminate(rig.simulation.server, rig.simulation.server.newest[rig.name])
    assert (await again(rig, None)).error.code == "in_doubt"


async def test_another_tenant_or_team_is_refused_and_learns_nothing(rig):
    await rig.run(TEAM, "A-1", PAY, id=rig.name, tenant="acme")
    refused = [await again(rig, "A-1", tenant="other")]
    other = rig.write_other("other", TEAM, PAY)
    rig.simulation.server.forget(rig.name)
    async with rig.client.worker(rig.folder / "other"):
        refused.append(await (await rig.client.start(other, "A-1", id=rig.name, tenant="acme")).result())
    assert [(it.error.code, it.data, it.meta.warnings) for it in refused] == [("invalid_input", None, [])] * 2
    assert rig.effects == ["A-1"]


async def test_masked_and_erased_bodies_do_not_free_an_id(rig):
    await rig.run(f"sensitive: [input]\n{TEAM}", "4111-1111", PAY, id=rig.name)
    assert "masked or erased" in (await again(rig, "4111-1111")).meta.warnings[1]
    erase = "ALTER TABLE retinue.event_log UPDATE payload = '' WHERE trace_id = {id:String}"
    await rig.simulation.database.change(erase, {"id": rig.name})
    erased = await again(rig, "4111-1111")
    assert (erased.data, len(erased.meta.warnings), len(rig.effects)) == (None, 3, 1)


async def test_a_conversation_that_has_ended_does_not_begin_again(rig):
    chat = await talk(rig, id=rig.name)
    await chat.say("pay", id="m-1")
    await chat.end()
    rig.simulation.server.forget(rig.name)
    with pytest.raises(RetinueError, match="has ended"):
        await (await rig.client.converse(rig.name, id=rig.name)).say("pay", id="m-1")
    assert rig.effects == ["x"]


async def test_a_message_of_the_bus_starts_its_subscriber_once(rig):
    await rig.serve(f"subscribe: [{rig.name}]\n{TEAM}", PAY)
    server = rig.simulation.server
    for _ in range(2):
        [receipt] = (await rig.client.publish(rig.name, "A-1", id="m-1")).receipts
        await (await rig.client.task(receipt.receiver_trace_id)).result()
        for id in [id for id, run in server.newest.items() if not run.is_running]:
            server.forget(id)
    assert rig.effects == ["A-1"]


async def test_without_the_ledger_a_task_runs_and_says_that_its_id_is_unchecked(rig):
    await rig.serve(QUICK, PAY)
    rig.simulation.database.is_down = True
    named, unnamed = [await (await rig.start("pay", id=id)).result() for id in (rig.name, None)]
    rig.tasks.append(chat := await rig.client.converse(rig.name, id=f"{rig.name}-chat"))
    replies = [await chat.say("Hello.") for _ in range(2)]
    rig.simulation.database.is_down = False
    assert [len(it.meta.warnings) for it in (named, unnamed, *replies)] == [1, 0, 1, 0]
    assert ("without a check" in named.meta.warnings[0], rig.effects) == (True, ["x", "x"])
