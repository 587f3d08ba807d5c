"""Reads from the ledger what a team's coordinator kept: spend, top-ups and freezes."""

from datetime import datetime
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.schemas.payloads.breaker import Breaker
from retinue.schemas.payloads.coordination import Amount, Order, Recovered, TopUp, coordinator_id
from retinue.schemas.team_file.definition import Definition

_BEFORE = "fromUnixTimestamp64Micro({before:Int64}, 'UTC')"
_SUMS = "sum(input_tokens + output_tokens) AS tokens, round(ifNull(sum(cost_usd), 0), 12) AS usd"
_STARTS = "FROM event_log WHERE kind = 'task_started' AND team = {top:String}"

_SPEND = f"""
SELECT if({{per_tenant:Bool}}, tenant, '') AS owner, {_SUMS} FROM model_calls
WHERE at >= {{first:Date}} AND at < {_BEFORE} AND task_id IN (SELECT task_id {_STARTS})
    AND ({{top:String}} = {{served:String}} OR team IN {{family:Array(String)}})
GROUP BY owner
"""
_BATCH_ROWS = f"{_STARTS} AND at > {_BEFORE} - INTERVAL 366 DAY AND JSONHas(facts, 'batch')"
_BATCHES = f"""
SELECT owner, {_SUMS} FROM (
    SELECT task_id, at, input_tokens, output_tokens, cost_usd FROM model_calls
    WHERE at < {_BEFORE} AND task_id IN (SELECT task_id {_BATCH_ROWS})
) AS calls
JOIN (SELECT DISTINCT task_id, JSONExtractString(facts, 'batch') AS owner {_BATCH_ROWS}) AS batches USING task_id
GROUP BY owner ORDER BY max(at) DESC LIMIT 5000
"""
_DECISIONS = f"""
SELECT kind, agent, tenant, facts FROM event_log
WHERE (kind = 'order' AND trace_id = {{coordinator:String}})
    OR (kind = 'top_up' AND trace_id = {{coordinator:String}} AND at >= toStartOfMonth({_BEFORE}))
    OR (kind = 'breaker_tripped' AND team = {{team:String}} AND JSONExtractString(facts, 'state') = 'frozen'
        AND task_id IN (SELECT task_id {_STARTS}))
ORDER BY at, JSONExtractString(facts, 'action') != 'release'
"""
QUERIES = (_SPEND, _BATCHES, _DECISIONS)


async def recover(
    database: Database, served: str, definition: Definition, before: datetime, *, with_batches: bool = True
) -> Recovered:
    """`served` is the name under which the team is served. Only what was spent `before` that moment counts."""
    top, today = served.partition("/")[0], before.date()
    parameters = {
        "served": served,
        "top": top,
        "team": definition.team.name,
        "family": [member.team.name for member in definition.family()],
        "coordinator": coordinator_id(served),
        "before": round(before.timestamp() * 1e6),
    }

    async def spend(query: str, **more: Any) -> dict[str, Amount]:
        rows = await database.rows(query, parameters | more)
        return {row["owner"]: Amount(tokens=row["tokens"], usd=row["usd"]) for row in rows}

    firsts = {"daily": today, "monthly": today.replace(day=1)}
    spent: dict[str, dict[str, Amount]] = {
        period: await spend(_SPEND, first=firsts[period], per_tenant=budget.per == "tenant")
        for period, budget in definition.team.budget.periods.items()
    }
    if served == top and with_batches:
        spent["batch"] = await spend(_BATCHES)
    decisions = await database.rows(_DECISIONS, parameters)
    return Recovered(
        spent=spent,
        top_ups=[TopUp.model_validate_json(row["facts"]) for row in decisions if row["kind"] == "top_up"],
        freezes=_standing_freezes(decisions),
    )


def _standing_freezes(decisions: list[dict[str, Any]]) -> list[Breaker]:
    frozen: dict[str, Breaker] = {}
    for row in decisions:
        if row["kind"] == "breaker_tripped":
            reason = orjson.loads(row["facts"])["reason"]
            breaker = Breaker(agent=row["agent"], tenant=row["tenant"], frozen=True, reason=reason)
            frozen[breaker.key] = breaker
        elif row["kind"] == "order":
            order = Order.model_validate_json(row["facts"])
            if order.action == "freeze":
                frozen[order.breaker.key] = order.breaker
            else:
                frozen = {key: breaker for key, breaker in frozen.items() if not order.covers(breaker)}
    return list(frozen.values())
