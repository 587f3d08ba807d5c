"""No loop of a worker ends unseen, and nobody waits for one that has."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from rig import until

from retinue import clock
from retinue.activities import heartbeats
from retinue.activities.background import Background
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.coordination.throttle import Busy, Throttle
from retinue.activities.memory import Memory
from retinue.analytics.writer import Writer
from retinue.audit import sweeper
from retinue.memory import commits
from retinue.schemas.errors import Unavailable
from retinue.schemas.memory import Access, Shelf
from retinue.schemas.payloads.coordination import Caps, CoordinatorReply, Queue
from retinue.simulator import run_virtually
from retinue.teams.tools.event_loop import tool_loop
from retinue.teams.tools.mcp import connection as mcp
from retinue.workflows.policy.rate_limiter import RateLimiter
from retinue.workflows.runtime.chain import Chain


def within_an_hour(work):
    return run_virtually(asyncio.wait_for(work, 3600), is_sealed=True)


def test_capped_calls_all_finish_although_waiters_give_up_during_a_claim(caplog):
    limiter, running, most, gave_up = RateLimiter(), set(), 0, 0

    async def ask(claim):
        await asyncio.sleep(0.1)
        return CoordinatorReply(admitted=limiter.admit(claim, clock.monotonic()))

    async def call(throttle, number):
        nonlocal most, gave_up
        await asyncio.sleep(number / 8)
        while True:
            with suppress(Busy):
                async with throttle.slot("provider", Caps(concurrency=2)):
                    running.add(number)
                    most = max(most, len(running))
                    await asyncio.sleep(1)
                    return running.remove(number)
            gave_up += 1

    async def load():
        throttle = Throttle(SimpleNamespace(ask=ask), Background())
        await asyncio.gather(*(call(throttle, number) for number in range(120)))

    within_an_hour(load())
    assert (most, gave_up > 0, caplog.messages) == (2, True, [])


def test_capped_calls_go_on_after_a_claim_has_failed(caplog):
    ask = AsyncMock(side_effect=[ValueError("odd reply"), *[CoordinatorReply(admitted=1)] * 9])

    async def call():
        async with Throttle(SimpleNamespace(ask=ask), Background()).slot("provider", Caps(concurrency=1)):
            return "called"

    assert within_an_hour(call()) == "called"
    assert "odd reply" in caplog.text


@pytest.mark.parametrize("error", [KeyError("lost"), asyncio.CancelledError("lost")])
def test_a_loop_that_fails_is_logged_and_starts_again_until_the_worker_stops(error, caplog):
    starts = []

    async def loop():
        starts.append(clock.monotonic())
        if len(starts) < 3:
            raise error
        await asyncio.Event().wait()

    async def serve():
        (background := Background()).keep_running(loop, "the test")
        await until(lambda: len(starts) == 3)
        await background.close()

    within_an_hour(serve())
    assert (len(starts), caplog.text.count("The loop for the test has failed")) == (3, 2)


async def test_work_that_fails_once_is_logged(caplog):
    async def report():
        raise KeyError("lost")

    await asyncio.wait([Background().start(report())])
    assert "A background task has failed" in caplog.text


def test_a_failed_batch_to_the_coordinator_fails_its_waiters_and_the_next_goes_out(monkeypatch):
    async def send(_self, requests):
        if any(getattr(request, "key", "") == "odd" for request in requests):
            raise ValueError("odd reply")
        return [CoordinatorReply(first="me")] * len(requests)

    async def ask_twice():
        temporal = Mock(**{"get_workflow_handle.return_value.result": asyncio.Event().wait})
        client = CoordinatorClient(temporal, "t", SimpleNamespace(agents={}, family=list), Background())
        with pytest.raises(ValueError, match="odd reply"):
            await client.ask(Queue(key="odd", workflow_id="me"))
        return await client.ask(Queue(key="even", workflow_id="me"))

    monkeypatch.setattr(CoordinatorClient, "_send", send)
    assert within_an_hour(ask_twice()).first == "me"


def test_a_failed_commit_to_memory_fails_its_waiters_and_the_shelf_takes_the_next(monkeypatch):
    monkeypatch.setattr(
        commits, "update_with_start", AsyncMock(side_effect=[ValueError("odd"), {"b": ["ok"]}])
    )
    access = Access(shelf=Shelf(layer="knowledge", owner="t"), tenant="default", author="ann")

    async def commit_twice():
        committer = commits.Committer(Mock(), AsyncMock())
        with pytest.raises(ValueError, match="odd"):
            await committer.commit(access, "a", [])
        return await committer.commit(access, "b", [])

    assert within_an_hour(commit_twice()) == ["ok"]


def events(name):
    chain = Chain(trace_id=name, task_id=name, team="t", tenant="", chain_id=name, secret="")
    return [chain.append("warning", clock.now(), {"message": name})]


def test_a_flush_that_is_broken_off_fails_its_waiters_and_a_failed_observer_is_logged(caplog):
    database = Mock(insert=AsyncMock(side_effect=[asyncio.CancelledError(), None]))

    async def write_twice():
        writer = Writer(database, observe=Mock(side_effect=ValueError("odd metric")))
        with pytest.raises(Unavailable):
            await writer.write(events("a"), at_once=True)
        await writer.write(events("a"), at_once=True)
        await until(lambda: "writer has failed" in caplog.text)

    within_an_hour(write_twice())


def test_heartbeats_go_on_after_one_has_failed(monkeypatch, caplog):
    beat = Mock(side_effect=[asyncio.QueueFull(), *[None] * 9])
    monkeypatch.setattr(heartbeats.activity, "heartbeat", beat)
    monkeypatch.setattr(heartbeats.activity, "info", lambda: Mock(heartbeat_timeout=None))

    async def work():
        async with heartbeats.heartbeating():
            await until(lambda: beat.call_count > 1)

    within_an_hour(work())
    assert "QueueFull" in caplog.text


def test_a_call_of_30_seconds_has_five_heartbeats_and_a_cancel_brings_the_next_one_forward(monkeypatch):
    times = []
    monkeypatch.setattr(heartbeats.activity, "heartbeat", lambda: times.append(clock.monotonic()))
    monkeypatch.setattr(
        heartbeats.activity, "info", lambda: Mock(heartbeat_timeout=None, workflow_run_id="run")
    )

    async def work():
        began = clock.monotonic()
        async with heartbeats.heartbeating():
            heartbeats.hurry_heartbeats("another run")
            await asyncio.sleep(31)
            heartbeats.hurry_heartbeats("run")
            await asyncio.sleep(0.5)
            heartbeats.hurry_heartbeats("run")
        await asyncio.sleep(60)
        assert [round(it - began, 1) for it in times] == [6, 12, 18, 24, 30, 31.1]

    within_an_hour(work())


async def test_one_odd_history_does_not_keep_the_sweeper_from_the_others(monkeypatch, caplog):
    read_runs = AsyncMock(side_effect=[ValueError("odd history"), []])
    monkeypatch.setattr(sweeper, "read_runs", read_runs)
    await sweeper._sweep(Mock(), Mock(rows=AsyncMock(return_value=[])), Mock(), {"1": "first", "2": "second"})
    assert (read_runs.await_count, "`first` was not completed" in caplog.text) == (2, True)


async def test_an_import_that_crashes_is_logged_and_tasks_do_not_wait_for_it(monkeypatch, caplog):
    monkeypatch.setattr(Memory, "_import", AsyncMock(side_effect=OSError("odd file")))
    await Memory(Mock(), Mock(), Path(), Mock()).import_knowledge(Mock(family=lambda: [Mock()]))
    assert "odd file" in caplog.text


async def test_async_tools_run_on_after_one_has_exited_in_the_background():
    tool_loop().call_soon_threadsafe(sys.exit)
    later = asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, "ran"), tool_loop())
    assert await asyncio.wait_for(asyncio.wrap_future(later), 30) == "ran"


def test_a_call_does_not_wait_for_an_mcp_session_that_was_closed_as_it_opened(monkeypatch):
    monkeypatch.setattr(mcp.Connection, "_transport", lambda *_: asyncio.Event().wait())

    async def call_and_close():
        connection = mcp.Connection("files", Mock(timeout=120), Path())
        calling = asyncio.create_task(connection.call("list", "read", arguments={}, meta=None))
        await asyncio.sleep(1)
        await connection.close()
        with pytest.raises(mcp.ServerError, match="closed before it had opened"):
            await calling

    within_an_hour(call_and_close())


@pytest.mark.parametrize("turns", range(4))
def test_a_worker_stops_although_a_capped_call_ends_at_that_moment(turns):
    async def ask(claim):
        return CoordinatorReply(admitted=claim.waiting)

    async def stop():
        throttle = Throttle(SimpleNamespace(ask=ask), background := Background())
        async with throttle.slot("provider", Caps(concurrency=2)):
            async with throttle.slot("provider", Caps(concurrency=2)):
                await asyncio.sleep(0.1)
            for _ in range(turns):
                await asyncio.sleep(0)
            began = clock.monotonic()
            await background.close()
            return clock.monotonic() - began

    assert within_an_hour(stop()) == 0
