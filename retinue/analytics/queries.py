"""What `tasks`, `cost` and `trace` ask of the ledger."""

from typing import Any, Literal

import orjson

from retinue.analytics.database import Database
from retinue.schemas.errors import RetinueError

Grouping = Literal["team", "agent", "model", "day", "tenant"]

_KEYS: dict[Grouping, str] = {
    "team": "team",
    "agent": "team, agent",
    "model": "provider, model",
    "day": "toDate(at) AS day",
    "tenant": "tenant",
}


def _where(**filters: str | None) -> tuple[str, dict[str, Any]]:
    given = {column: value for column, value in filters.items() if value is not None}
    return " AND ".join(f"{column} = {{{column}:String}}" for column in given) or "true", given


async def tasks(
    database: Database, *, team: str | None, tenant: str | None, status: str | None, limit: int
) -> list[dict[str, Any]]:
    """The newest first."""
    where, parameters = _where(team=team, tenant=tenant, status=status)
    query = f"SELECT * FROM tasks WHERE {where} ORDER BY started_at DESC LIMIT {{limit:UInt64}}"
    return await database.rows(query, parameters | {"limit": limit})


async def cost(
    database: Database,
    by: Grouping,
    *,
    team: str | None,
    tenant: str | None,
    trace_id: str | None,
    since_seconds: float | None,
) -> list[dict[str, Any]]:
    where, parameters = _where(team=team, tenant=tenant, trace_id=trace_id)
    if since_seconds is not None:
        where += " AND at >= now() - {since:UInt64}"
        parameters["since"] = round(since_seconds)
    query = f"""
        SELECT {_KEYS[by]}, count() AS calls, sum(c.input_tokens) AS input_tokens,
            sum(c.output_tokens) AS output_tokens, round(sum(c.cost_usd), 12) AS cost_usd,
            countIf(c.cost_usd IS NULL) AS unpriced_calls
        FROM model_calls AS c WHERE {where}
        GROUP BY ALL ORDER BY {"day" if by == "day" else "cost_usd DESC, input_tokens DESC"}
    """
    return await database.rows(query, parameters)


_NEWEST_TASK = """
    trace_id = {id:String} AND task_id = (
        SELECT argMax(task_id, at) FROM events WHERE trace_id = {id:String} AND kind = 'task_started'
    )
"""


async def start_of(database: Database, trace_id: str) -> dict[str, Any]:
    """The first event of the newest task with this id."""
    query = (
        "SELECT * FROM events WHERE trace_id = {id:String} AND kind = 'task_started' ORDER BY at DESC LIMIT 1"
    )
    if not (rows := _with_facts(await database.rows(query, {"id": trace_id}))):
        raise RetinueError(f"the ledger has no task `{trace_id}`; `retinue tasks` lists those that it has")
    return rows[0]


async def events(database: Database, trace_id: str) -> list[dict[str, Any]]:
    """The events of the newest task with this id, in order, with their facts and no payloads."""
    query = f"""
        SELECT task_id, team, tenant, chain_id, seq, at, kind, step, path, agent, facts,
            if(kind IN ('answer_refused', 'verdict'), JSONExtractString(payload, 'reason'), '') AS reason
        FROM events WHERE {_NEWEST_TASK}
        ORDER BY min(at) OVER (PARTITION BY chain_id), chain_id, seq
    """
    return _with_facts(await database.rows(query, {"id": trace_id}))


async def progress(database: Database, trace_id: str, seen: dict[str, int]) -> list[dict[str, Any]]:
    """The ends of steps and the starts of waits, after the `seq` that `seen` has for their chain."""
    query = f"""
        SELECT chain_id, seq, kind, path, facts FROM events
        WHERE kind IN ('step_ended', 'waiting') AND {_NEWEST_TASK}
            AND seq > {{seqs:Array(UInt64)}}[indexOf({{chains:Array(String)}}, chain_id)]
        ORDER BY at, seq
    """
    # A chain that is not listed has the position 0, which gives the default of 0.
    recent = dict(list(seen.items())[-2000:])
    return _with_facts(
        await database.rows(query, {"id": trace_id, "chains": list(recent), "seqs": list(recent.values())})
    )


def _with_facts(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"facts": orjson.loads(row["facts"])} for row in rows]
