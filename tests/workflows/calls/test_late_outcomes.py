"""Writes that their task has given up: those that have not started, and those that end late."""

import os
import signal

import pytest
from aiohttp import web
from rig import until

from retinue import load_team

PAY = """
@tool(timeout="1s")
def pay(how: str = "") -> str:
    if did("pay") == 1:
        wait_for("go")
        if how == "refuse":
            raise ToolError("no funds")
    return "paid to account 12345678"
"""
PAYMENTS = "on_failure: hold\nflow: [{for_each: range(16), concurrency: 16, do: [{tool: pay}]}]"
QUICK_PAY = "@tool\ndef pay(order: int): did(order)"
NOTIFY = "holds: {notify: ['${HOOK_URL}']}\n"


@pytest.fixture
async def told(monkeypatch):
    """The texts of the notices about late writes that a webhook gets."""
    texts, app = [], web.Application()

    async def take(request):
        notice = await request.json()
        texts.extend([notice["text"]] * (notice["topic"] == "late_write"))
        return web.Response(status=204)

    app.add_routes([web.post("/", take)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("HOOK_URL", f"http://127.0.0.1:{runner.addresses[0][1]}/")
    yield texts
    await runner.cleanup()


async def retry_all(rig, task):
    answered = set()
    while isinstance(holds := await task.result_or_holds(answered), list):
        for hold in holds:
            answered.add(hold.hold_id)
            await rig.answer(hold, "retry")
    return len(answered)


async def assert_none_starts_late(rig, doubts):
    assert doubts > 0

    async def all_reported():
        late = await rig.column("tool_calls", "(outcome, error)", "late")
        return len(late) == doubts and late

    assert all(outcome == "error" and "never started" in why for outcome, why in await until(all_reported))
    assert sorted(map(int, rig.effects)) == list(range(16))


async def paused_beside_another(rig):
    team = load_team(rig.write(PAYMENTS, QUICK_PAY))
    paused, _ = [await rig.simulation.spawn(team) for _ in range(2)]
    paused.is_frozen = True
    return paused


async def test_a_worker_that_wakes_after_the_task_has_ended_starts_none_of_its_writes(rig):
    paused = await paused_beside_another(rig)
    doubts = await retry_all(rig, await rig.start())
    rig.simulation.loop.thaw(paused)
    await assert_none_starts_late(rig, doubts)


async def test_writes_that_never_started_close_their_holds_and_are_made(rig):
    paused = await paused_beside_another(rig)
    task = await rig.start()
    await rig.holds(task, 1)
    rig.simulation.loop.thaw(paused)
    assert ((await task.result()).meta.warnings, sorted(map(int, rig.effects))) == ([], list(range(16)))
    assert set(await rig.column("holds", "decided_by")) == {"retinue"}


STOPS_ITS_WORKER = """
import signal
from typing import Annotated
from pydantic import AfterValidator
from temporalio import activity

def stop_once(order):
    if activity.info().activity_type == "call_tool" and did("attempt") == 1:
        (HERE / "pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    return order

@tool
def pay(order: Annotated[int, AfterValidator(stop_once)]): did("pay")
"""


@pytest.mark.services
@pytest.mark.slow
async def test_a_worker_that_got_sigstop_with_a_write_in_hand_does_not_start_it(rig):
    rig.write("on_failure: hold\nflow: [{tool: pay}]", STOPS_ITS_WORKER)
    rig.spawn_worker()
    task = await rig.start(1)
    await until(lambda: rig.effects)
    rig.spawn_worker()
    try:
        assert await retry_all(rig, task) == 1
    finally:
        os.kill(int((rig.folder / "pid").read_text()), signal.SIGCONT)
    [why] = await until(lambda: rig.column("tool_calls", "error", "late"))
    assert ("never started" in why, rig.effects) == (True, ["attempt", "attempt", "pay"])


async def late_rows(rig):
    return await until(lambda: rig.column("tool_calls", "(outcome, result)", "late"))


@pytest.mark.parametrize(
    ("decision", "said"),
    [
        pytest.param("retry", "may have been made twice", marks=pytest.mark.services),
        ("reject", "has acted after its task had been rejected"),
        ("cancel", "has acted after its task had been rejected, cancelled"),
    ],
)
async def test_an_outcome_after_the_end_is_recorded_and_people_are_told(told, rig, decision, said):
    hold = await rig.held(NOTIFY + "flow: [{tool: pay}]", "", PAY)
    await (rig.tasks[0].cancel() if decision == "cancel" else rig.answer(hold, decision))
    await rig.result()
    rig.release("go")
    assert await late_rows(rig) == [["ok", '"paid to account 12345678"']]
    [text] = await until(lambda: told)
    assert said in text
    assert said in (await rig.column("events", "facts", "kind = 'warning'"))[-1]


async def test_people_are_told_of_a_doubled_write_while_the_task_still_runs(told, rig):
    await rig.answer(await rig.held(NOTIFY + "flow: [{tool: pay}, {approval: End}]", "", PAY), "retry")
    await rig.hold()
    rig.release("go")
    assert "may have been made twice" in (await until(lambda: told))[0]
    assert len(await late_rows(rig)) == 1


@pytest.mark.parametrize(("how", "warnings"), [("", 0), ("refuse", 1)])
async def test_a_resolved_write_is_news_only_if_it_did_nothing(rig, how, warnings):
    await rig.answer(await rig.held("flow: [{tool: pay}]", how, PAY), "resolve", data="paid")
    await rig.result()
    rig.release("go")
    await late_rows(rig)
    assert len(await rig.rows("events", where="kind = 'warning' AND facts LIKE '%did nothing%'")) == warnings


async def test_an_outcome_after_the_end_is_masked(rig):
    hold = await rig.held("sensitive: [input.account]\nflow: [{tool: pay}]", {"account": "12345678"}, PAY)
    await rig.answer(hold, "reject")
    await rig.result()
    rig.release("go")
    [[_, result]] = await late_rows(rig)
    assert ("paid to" in result, "12345678" in result) == (True, False)


async def test_the_outcome_of_a_terminated_tasks_write_is_recorded(rig):
    rig.verifies = False  # The simulator has no sweeper to end the terminated chain.
    await rig.serve("flow: [{tool: pay}]", PAY.replace('"1s"', '"1m"'))
    task = await rig.start("")
    await until(lambda: rig.effects)
    await (await rig.temporal()).get_workflow_handle(task.id).terminate()
    rig.release("go")
    assert [outcome for outcome, _ in await late_rows(rig)] == ["ok"]


async def test_a_retry_that_has_not_started_takes_the_late_result(rig):
    hold = await rig.held("flow: [{tool: pay}]", tools=PAY)
    await rig.client.freeze_tool(rig.name, "pay", by="ann")
    await rig.answer(hold, "retry")
    await until(lambda: rig.rows("events", where="kind = 'waiting'"))
    rig.release("go")
    await until(lambda: rig.rows("tool_calls", where="late"))
    await rig.client.release_tool(rig.name, "pay", by="ann")
    assert ((await rig.result()).data, rig.effects) == ("paid to account 12345678", ["pay"])


async def test_an_idempotent_call_that_acts_after_it_was_rejected_is_recorded(rig):
    tools = PAY.replace('timeout="1s"', 'timeout="1s", effect="idempotent", retries=0')
    await rig.answer(await rig.held("flow: [{tool: pay}]", tools=tools), "reject")
    await rig.result()
    rig.release("go")
    assert await until(lambda: rig.column("tool_calls", "outcome", "late")) == ["ok"]
