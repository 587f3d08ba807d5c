"""Daily and monthly budgets, and a provider's caps."""

import asyncio
from collections import Counter
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import replay, until

from retinue.schemas.payloads.coordination import Amount, Caps, Claim, Lease, coordinator_id
from retinue.schemas.team_file.budget import PeriodBudget
from retinue.simulator.resets import reset
from retinue.testing import Gate, Reply
from retinue.workflows.policy.rate_limiter import RateLimiter
from retinue.workflows.policy.team_budgets import TeamBudgets

CALL = Reply("ok", tokens=(40, 100))


@pytest.mark.services
async def test_a_daily_budget_holds_under_100_concurrent_tasks_on_two_workers(rig, model):
    model.always("a", CALL)
    rig.write("budget: {daily: {tokens: 4000}}\nflow: [{agent: a}]")
    await rig.spawn_workers(2)
    tasks = await asyncio.gather(*(rig.start() for _ in range(100)))
    envelopes = [await task.result() for task in tasks]
    endings = Counter(envelope.error.code if envelope.error else envelope.status for envelope in envelopes)
    # 28 calls fit. A 29th would pass the budget, and nothing stops one of the 28.
    assert endings == {"success": 28, "budget_exceeded": 72}
    assert sum(await rig.column("model_calls", "input_tokens + output_tokens")) == model.tokens == 3920


async def test_each_tenant_has_its_own_month_and_one_top_up_frees_all_that_wait(rig, model):
    model.always("a", CALL)
    await rig.serve("on_failure: hold\nbudget: {monthly: {usd: 0.0004, per: tenant}}\nflow: [{agent: a}]")
    assert [(await (await rig.start(tenant=it)).result()).status for it in "xy"] == ["success"] * 2
    first, second = await rig.start(tenant="x"), await rig.start(tenant="x")
    hold, _ = await rig.hold(first), await rig.hold(second)
    assert "the tenant `x` has spent $0.00024 of its monthly $0.0004" in hold.summary
    await rig.answer(hold, "approve", usd=0.01)
    assert [(await task.result()).status for task in (first, second)] == ["success"] * 2
    assert sorted(await rig.column("holds", "decision")) == ["approve", "lapsed"]


async def test_a_task_on_hold_keeps_no_lease_and_a_terminated_one_is_charged_in_full(rig, model):
    gate = Gate()
    model.script("a", Reply("ok", tokens=(1, 1)), Reply(gate=gate))
    await rig.serve("budget: {daily: {tokens: 250}}\nflow: [{agent: a}, {approval: Go}]")
    await rig.hold(await rig.start())
    doomed = await rig.client.start(rig.name)
    await until(lambda: gate.waiting)
    await (await rig.temporal()).get_workflow_handle(doomed.id).terminate()
    assert (await (await rig.start()).result()).error.code == "budget_exceeded"
    gate.open()


async def reset_in_mid_call(rig, gate):
    """Reset a task to its very start, while it holds a lease for a model call."""
    await until(lambda: gate.waiting)
    server = rig.simulation.server
    reset(server, server.newest[rig.tasks[-1].id], 0)
    gate.open()


async def test_a_reset_task_does_not_wait_for_its_own_abandoned_lease(rig, model):
    model.script("a", Reply(gate=(gate := Gate())))
    await rig.serve("budget: {daily: {tokens: 250}}\nflow: [{agent: a}]")
    rig.verifies = False  # The simulator has no sweeper to end the abandoned chain.
    task = await rig.start()
    await reset_in_mid_call(rig, gate)
    async with asyncio.timeout(600):
        assert (await task.result()).error.code == "budget_exceeded"


async def test_no_task_waits_for_the_abandoned_lease_of_a_reset_one_that_is_on_hold(rig, model):
    model.script("a", Reply(gate=(gate := Gate())))
    body = "budget: {daily: {tokens: 250}}\nflow: [{tool: pay, when: input == 'pay'}, {agent: a}]"
    await rig.serve(body, "@tool\ndef pay(): did('pay')")
    rig.verifies = False
    task = await rig.start("pay")
    await reset_in_mid_call(rig, gate)
    assert (await rig.hold(task)).kind == "in_doubt"
    async with asyncio.timeout(600):
        assert (await (await rig.start("ask")).result()).error.code == "budget_exceeded"


@pytest.mark.services
async def test_the_coordinator_keeps_its_books_and_breakers_through_continue_as_new(restless, model):
    model.always("a", CALL)
    await restless.serve("budget: {daily: {tokens: 1100}}\nflow: [{agent: a}]")
    statuses = [(await (await restless.start()).result()).status]
    await restless.client.freeze(restless.name, "a", tenant="x", by="ann")
    statuses += [(await (await restless.start()).result()).status for _ in range(7)]
    assert statuses == ["success"] * 7 + ["failed"]
    assert [row["state"] for row in await restless.client.agents(team=restless.name)] == ["frozen"]
    histories = await restless.histories(coordinator_id(restless.name))
    assert len(histories) > 2
    for history in histories:
        await replay(history)


@pytest.mark.services
async def test_a_providers_concurrency_holds_across_two_workers(rig, model):
    gates, in_flight = [], []

    def reply(_asked):
        in_flight.append(1 + sum(not gate.is_open for gate in gates))
        gates.append(Gate())
        return Reply("ok", gate=gates[-1])

    model.always("a", reply)
    rig.write("providers: {scripted: {base_url: MODEL_URL, concurrency: 3}}\nflow: [{agent: a}]")
    await rig.spawn_workers(2)
    tasks = await asyncio.gather(*(rig.start() for _ in range(12)))
    for number in range(12):
        await until(lambda: len(gates) >= min(number + 3, 12))  # noqa: B023
        gates[number].open()
    assert [(await task.result()).data for task in tasks] == ["ok"] * 12
    assert max(in_flight) == 3


@pytest.mark.slow
async def test_requests_past_the_minutes_cap_wait_unsent_and_uncharged(rig, model):
    model.always("a", CALL)
    team = "providers: {scripted: {base_url: MODEL_URL, requests_per_minute: 2}}\ndeadline: 4s\n"
    envelope = await rig.run(team + "flow: [{for_each: range(5), do: [{agent: a}]}]")
    assert (envelope.error.code, len(model.requests), envelope.meta.tokens) == ("timeout", 2, 280)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.floats(0, 30)), max_size=40))
def test_no_minute_has_more_starts_than_its_cap(claims):
    turnstile, now, starts = RateLimiter(), 0, []
    for worker, waiting, pause in claims:
        now += pause
        claim = Claim(
            name="p", caps=Caps(rates=[(7, 60)]), worker=worker, running=0, waiting=waiting, waited_seconds=0
        )
        starts += [now] * turnstile.admit(claim, now)
        assert sum(now - start <= 60 for start in starts) <= 7


def lease(holder, number, spent=0, need=0):
    return Lease(
        holder=holder,
        number=number,
        workflow_id=holder,
        tenant="t",
        in_flight=Amount(),
        budgets={"daily": PeriodBudget(tokens=1000), "monthly": PeriodBudget(tokens=1500)},
        spent=Amount(tokens=spent),
        need=Amount(tokens=need),
    )


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.floats(0, 1), st.integers(0, 400), st.booleans())))
def test_tasks_that_keep_to_their_leases_keep_to_the_budget_even_if_messages_repeat(moves):
    accounts, held, total, day = TeamBudgets(), Counter(), 0, date(2026, 1, 1)
    for number, (holder, share, need, twice) in enumerate(moves):
        total += (spent := int(held[holder] * share))
        for _ in range(1 + twice):
            held[holder] = accounts.lease(lease(holder, number, spent, need), day).held.tokens
        assert total + sum(held.values()) <= 1000
        assert accounts.accounts[f"{day} "].spent.tokens == total


def test_a_new_day_renews_the_daily_budget_and_only_a_new_month_the_monthly():
    accounts = TeamBudgets()
    accounts.lease(lease("a", 1, need=900), date(2026, 1, 30))
    assert "daily" in accounts.lease(lease("a", 2, spent=900, need=500), date(2026, 1, 30)).shortfall.message
    assert accounts.lease(lease("a", 3, need=500), date(2026, 1, 31)).held.tokens == 500
    assert (
        "monthly" in accounts.lease(lease("a", 4, spent=500, need=500), date(2026, 1, 31)).shortfall.message
    )
    assert accounts.lease(lease("a", 5, need=900), date(2026, 2, 1)).held.tokens == 900


async def test_a_lease_goes_back_when_the_last_call_beside_a_hold_ends(rig, model):
    gate = Gate()
    model.script("a", Reply("ok", tokens=(1, 1), gate=gate), Reply("ok", tokens=(1, 1)))
    flow = "flow: [{parallel: [{agent: a}, [{tool: echo}, {approval: Go, when: input}]]}]"
    await rig.held("budget: {daily: {tokens: 250}}\n" + flow, True)
    gate.open()
    assert (await (await rig.start(False)).result()).status == "success"


async def test_tasks_that_wait_for_a_lease_go_on_as_soon_as_it_is_returned(rig, model):
    model.script("a", Reply("ok", tokens=(1, 1), gate=(gate := Gate())), *[Reply("ok", tokens=(1, 1))] * 3)
    await rig.serve("budget: {daily: {tokens: 250}}\nflow: [{agent: a}]")
    tasks = [await rig.start() for _ in range(4)]
    runs = [rig.simulation.server.newest[task.id] for task in tasks]

    def waits():
        commands = [it for run in runs if run.history for step in run.history.steps for it in step.commands]
        return sum(b"other tasks hold" in it.user_metadata.summary.data for it in commands)

    await until(lambda: waits() == 3)
    gate.open()
    assert [(await task.result()).status for task in tasks] == ["success"] * 4
    jobs = [job for run in runs for step in run.history.steps for job in step.activation.jobs]
    assert (waits(), sum(job.signal_workflow.signal_name == "nudge" for job in jobs)) == (3, 3)


def test_waiters_are_released_in_turn_as_far_as_there_is_room_and_all_once_there_can_be_none():
    accounts, day = TeamBudgets(), date(2026, 1, 1)
    accounts.lease(lease("a", 1, need=900), day)
    for name in "bcd":
        accounts.lease(lease(name, 1, need=400).model_copy(update={"queues": True}), day)
    assert accounts.release_waiters() == []
    accounts.lease(lease("a", 2, spent=100), day)
    assert accounts.release_waiters() == ["b", "c"]
    accounts.lease(lease("b", 2, need=900), day)
    assert accounts.release_waiters() == []
    accounts.lease(lease("b", 3, spent=600), day)
    assert accounts.release_waiters() == ["d"]
