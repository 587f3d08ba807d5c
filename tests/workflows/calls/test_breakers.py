"""The three levels: a request's timeout, a pause, and a freeze."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from rig import until

from retinue import RetinueError
from retinue.schemas.payloads.breaker import Breaker
from retinue.schemas.team_file.agent import BreakerSettings
from retinue.testing import Gate, HttpReply, Reply
from retinue.workflows.policy.attribution import is_refusal
from retinue.workflows.policy.breaker import record_outcome, start_probe

REFUSAL = "I'm sorry, but I can't help with that."


async def outcome(rig, input=None, **options):
    envelope = await (await rig.start(input, **options)).result()
    return envelope.error.code if envelope.error else envelope.data


async def states(rig):
    return {row["tenant"]: row["state"] for row in await rig.client.agents(team=rig.name)}


async def replace_workers(rig, workers):
    for worker in workers:
        worker.kill()
    return await rig.spawn_workers(1)


@pytest.mark.services
async def test_timeouts_are_cut_off_and_counted_across_two_workers(rig, model):
    gate = Gate()
    model.always("a", Reply(gate=gate))
    rig.write("agents: [{name: a, retries: 0, timeout: 3s, breaker: {errors: 2}}]\nflow: [{agent: a}]")
    first = await rig.spawn_workers(1)
    assert await outcome(rig) == "timeout"
    await until(lambda: not gate.waiting)
    await replace_workers(rig, first)
    assert [await outcome(rig), await outcome(rig)] == ["timeout", "agent_paused"]
    assert len(model.requests) == 2


@pytest.mark.services
async def test_a_pause_holds_on_both_workers_for_one_tenant_and_through_a_restart(rig, model):
    model.always("a", lambda asked: REFUSAL if asked.input == "bad" else "Sorry, it has shipped.")
    rig.write("agents: [{name: a, breaker: {refusals: 2}}]\nflow: [{agent: a}]")
    workers = await rig.spawn_workers(2)
    assert [await outcome(rig, "bad", tenant="x") for _ in range(2)] == [REFUSAL] * 2
    assert await states(rig) == {"x": "paused"}

    async def all_are_barred():
        return set(await asyncio.gather(*(outcome(rig, "bad", tenant="x") for _ in range(6)))) == {
            "agent_paused"
        }

    await until(all_are_barred)
    assert await outcome(rig, "good", tenant="y") == "Sorry, it has shipped."
    await replace_workers(rig, workers)
    assert await outcome(rig, "good", tenant="x") == "agent_paused"
    assert await rig.client.release(rig.name, "a", by="ann")
    assert await outcome(rig, "good", tenant="x") == "Sorry, it has shipped."


@pytest.mark.services
async def test_an_error_state_freezes_on_both_workers_until_a_person_releases(rig, model):
    model.script("a", {"state": "error"})
    model.always("a", {"state": "ok"})
    rig.write("""
        on_failure: hold
        agents:
          - name: a
            output_schema: {state: [ok, error]}
            llm: {fallback: [{model: spare}]}
            breaker: {freeze_when: output.state == 'error', pause: 1ms}
        flow: [{agent: a}]
    """)
    await rig.spawn_workers(2)
    tasks = [await rig.start()]
    await until(lambda: rig.rows("events", where="kind = 'warning'"))
    assert await states(rig) == {"default": "frozen"}
    await rig.client.freeze(rig.name, "a", by="ann", note="looking into it")
    tasks += [await rig.start(tenant=tenant) for tenant in "wxyz"]

    async def all_wait():
        return len(await rig.rows("events", where="kind = 'warning'")) == 5

    await until(all_wait)
    assert len(model.requests) == 1
    await rig.client.release(rig.name, "a", by="ann")
    assert [(await task.result()).data for task in tasks] == [{"state": "ok"}] * 5
    assert await states(rig) == {None: "ok"}


@pytest.mark.slow
async def test_after_a_pause_one_probe_decides_for_all_that_wait(rig, model):
    gate = Gate()
    model.script("a", HttpReply(500), Reply("ok", gate=gate))
    model.always("a", "ok")
    await rig.serve(
        "on_failure: hold\nagents: [{name: a, breaker: {errors: 1, pause: 2s}}]\nflow: [{agent: a}]"
    )
    tasks = [await rig.start()]
    await until(lambda: gate.waiting)
    tasks += [await rig.start() for _ in range(4)]

    async def all_wait():
        return len(set(await rig.column("events", "trace_id", "kind = 'warning'")) - {tasks[0].id}) == 4

    await until(all_wait)
    assert len(model.requests) == 2
    gate.open()
    assert [(await task.result()).data for task in tasks] == ["ok"] * 5


async def test_a_paused_agents_work_goes_to_its_fallback(rig, model):
    model.always("a", lambda asked: "spare" if asked.body["model"] == "spare" else HttpReply(400))
    team = "agents: [{name: a, breaker: {errors: 1}, llm: {fallback: [{model: spare}]}}]\nflow: [{agent: a}]"
    await rig.serve(team)
    assert [await outcome(rig), await outcome(rig)] == ["spare", "spare"]
    assert [asked.body["model"] for asked in model.requests] == ["m", "spare", "spare"]


async def test_a_success_clears_the_count_and_a_rate_limit_does_not_count(rig, model):
    model.script("a", REFUSAL, "fine", REFUSAL, "fine", HttpReply(429), "fine")
    await rig.serve("agents: [{name: a, breaker: {errors: 1, refusals: 2}}]\nflow: [{agent: a}]")
    assert [await outcome(rig) for _ in range(5)] == [REFUSAL, "fine", REFUSAL, "fine", "fine"]


async def test_an_order_for_an_unknown_agent_or_team_is_refused(rig, model):
    model.script("a", "ok")
    await rig.run("flow: [{agent: a}]")
    with pytest.raises(RetinueError, match="has no agent `b`"):
        await rig.client.freeze(rig.name, "b", by="ann")
    with pytest.raises(RetinueError, match="no worker has served"):
        await rig.client.freeze("nobody", "a", by="ann")


def test_a_failed_probe_pauses_again_and_a_repeated_report_counts_once():
    now, settings, breaker = datetime(2026, 1, 1, tzinfo=UTC), BreakerSettings(), Breaker(agent="a")
    for attempt in "11234":
        record_outcome(breaker, "x", attempt, "error", "", settings, now)
    assert breaker.state == "ok"
    record_outcome(breaker, "x", "5", "error", "", settings, now)
    record_outcome(breaker, "straggler", "6", "ok", "", settings, now)
    later = now + timedelta(minutes=10)
    assert breaker.paused_until == later
    assert not breaker.probe_is_due("y", later - timedelta(seconds=1))
    start_probe(breaker, "y", 60, later)
    assert (breaker.probe_is_due("z", later), breaker.probe_is_due("z", later + timedelta(minutes=1))) == (
        False,
        True,
    )
    record_outcome(breaker, "y", "7", "refusal", "", settings, later)
    assert breaker.paused_until == later + timedelta(minutes=10)


@pytest.mark.parametrize(
    ("text", "refuses"),
    [
        (REFUSAL, True),
        ("I cannot comply with this request.", True),
        ("抱歉，我无法协助处理这个请求。", True),
        ("Sorry, I can't find that order.", False),
        ("Sorry for the wait! I can't help with that over chat, so I have booked a call.", False),
        ("抱歉，您的订单已经发货了。", False),
    ],
)
def test_an_apology_is_no_refusal(text, refuses):
    assert is_refusal(text) == refuses


async def test_a_freeze_is_in_the_ledger_and_so_is_the_wait_that_it_causes(rig, model):
    model.always("a", "ok")
    await rig.serve("on_failure: hold\nflow: [{agent: a}]")
    await (await rig.start()).result()
    await rig.client.freeze(rig.name, "a", by="ann")
    await rig.start()
    [why] = await until(lambda: rig.column("events", "facts", "kind = 'waiting'"))
    assert f"retinue agents release {rig.name} a" in why
    await rig.client.release(rig.name, "a", by="bo")
    assert (await rig.result()).data == "ok"
    await until(lambda: rig.rows("events", where="kind = 'order' AND facts LIKE '%release%'"))
    assert await rig.column("events", "JSONExtractString(facts, 'by')", "kind = 'order'") == ["ann", "bo"]
