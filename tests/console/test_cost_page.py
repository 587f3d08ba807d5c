"""A manager's day, in a browser."""

import csv
from datetime import UTC, date, datetime, timedelta

import pytest
from visitor import Visitor

from retinue.analytics.writer import Writer
from retinue.console.views.spending import Period, usual_periods
from retinue.workflows.runtime.chain import Chain

TEAM = """
budget: {monthly: {usd: 100}}
llm: {provider: scripted, model: m, price: {input: 10, output: 20, cache_read: 1}}
flow: [{agent: a}]
"""


def spend(rig, tenant, at, usd, **facts):
    """Record a task with one call, at a time that no real one can be given."""
    id = f"{rig.name}-{tenant}-{at.timestamp()}"
    chain = Chain(trace_id=id, task_id=id, chain_id=id, team=rig.name, tenant=tenant, secret=id)
    call = {"attempt": 1, "provider": "scripted", "model": "m", "request_id": id, "estimated": False}
    chain.append("task_started", at, {"team_version": "v", "priority": "normal"})
    chain.append("model_call", at, call | {"input_tokens": 90, "output_tokens": 10, "cost_usd": usd} | facts)
    return chain.outbox


async def test_a_months_cost_is_whole_with_134_tenants_and_ends_at_its_last_microsecond(alone, page):
    rig = alone
    await rig.serve(TEAM)
    first = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    last = first - timedelta(microseconds=1)
    calls = [spend(rig, f"tenant-{n}", first, 0.25) for n in range(133)]
    calls += [spend(rig, "=cmd()", first, 0.000004, cached_tokens=1_000_000), spend(rig, "old", last, 70)]
    await Writer(await rig.client.services.database()).write(
        [it for own in calls for it in own], at_once=True
    )
    await rig.known()

    ann = await Visitor.sign_in(rig, page, "viewer")
    await ann.go("/cost")
    await ann.sees("$33.25 from", "$66.75 left of $100.00", "saved about $9.00")
    await ann.type("By", "tenant")
    await ann.submit("Show")
    await ann.sees("$33.25 from", "84 others")
    await ann.sees("8,400", "$20.75", within=page.locator("tr", has_text="84 others"))
    await ann.check("cost")
    async with page.expect_download() as download:
        await ann.press("Download CSV")
    rows = list(csv.DictReader((await (await download.value).path()).read_text("utf-8-sig").splitlines()))
    assert (len(rows), sum(float(row["cost_usd"]) for row in rows)) == (134, pytest.approx(33.250004))
    assert (rows[0]["tenant"], rows[0]["cost_usd"]) == ("'=cmd()", "0.000004000")

    await ann.follow("Last month")
    await ann.sees(f"$70.00 from {last:%Y-%m}-01 to {last:%Y-%m-%d}", "Nothing was read from a cache")
    await ann.type("To", f"{first:%m%d%Y}")
    await ann.submit("Show")
    await ann.sees("$103.25 from")
    for query, said in [
        ("first_day=2026-02-02&last_day=2026-02-01", "ends before it begins"),
        ("days=x", "“days”"),
    ]:
        await ann.go(f"/cost?{query}")
        await ann.sees(said)
        await ann.check("error")


@pytest.mark.parametrize(
    ("today", "first", "last"),
    [
        (date(2027, 1, 1), date(2026, 12, 1), date(2026, 12, 31)),
        (date(2028, 3, 31), date(2028, 2, 1), date(2028, 2, 29)),
    ],
)
def test_last_month_is_a_whole_month_of_the_calendar(today, first, last):
    assert usual_periods(today)["Last month"] == Period(first, last)
