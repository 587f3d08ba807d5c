"""The queries behind the console's pages and its stream of events."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.analytics.queries import AMONG_TENANTS, NEWEST_TASK, Grouping, envelope_of
from retinue.schemas.envelope import Envelope

_NAMES = {
    "team": "team",
    "agent": "team || ' / ' || agent",
    "model": "provider || ':' || model",
    "tenant": "tenant",
}
_SUMS = "sum(input_tokens + output_tokens) AS tokens, ifNull(sum(cost_usd), 0) AS usd"
_OF_TASK = f"tenant = {{tenant:String}} AND {NEWEST_TASK}"
_SHOWN = 40_000


async def ending(database: Database, trace_id: str, tenant: str) -> Envelope | None:
    """A task's envelope as the ledger has it, with its secrets masked."""
    query = (
        f"SELECT facts, payload FROM events WHERE kind = 'task_ended' AND {_OF_TASK} ORDER BY at DESC LIMIT 1"
    )
    rows = await database.rows(query, {"id": trace_id, "tenant": tenant})
    return envelope_of(trace_id, orjson.loads(rows[0]["facts"]), rows[0]["payload"]) if rows else None


async def last_seqs(database: Database, trace_id: str, tenant: str) -> dict[str, int] | None:
    """The last `seq` of the task's chain and of each sub-team's.

    None unless the task has ended since its last reset.
    """
    query = f"""
        SELECT kind, kind != 'team_returned' AS is_own,
            right(if(is_own, chain_id, JSONExtractString(facts, 'chain_id')), 8) AS chain,
            if(is_own, seq, JSONExtractUInt(facts, 'seq')) AS last
        FROM events WHERE kind IN ('task_started', 'task_reset', 'task_ended', 'team_returned') AND {_OF_TASK}
        ORDER BY at, seq
    """
    rows = await database.rows(query, {"id": trace_id, "tenant": tenant})
    own = [row for row in rows if row["is_own"]]
    if not own or own[-1]["kind"] != "task_ended":
        return None
    return {row["chain"]: row["last"] for row in rows if not row["is_own"] or row is own[-1]}


async def events_after(
    database: Database, trace_id: str, tenant: str, sent: dict[str, int]
) -> list[dict[str, Any]]:
    """The events not yet sent. `sent` maps the last 8 characters of each chain's id to a `seq`."""
    query = f"""
        SELECT right(chain_id, 8) AS chain, seq, at, kind, team, path, agent, facts, payload FROM events
        WHERE {_OF_TASK} AND seq > {{seqs:Array(UInt64)}}[indexOf({{chains:Array(String)}}, chain)]
        ORDER BY at, seq LIMIT 500
    """
    rows = await database.rows(
        query, {"id": trace_id, "tenant": tenant, "chains": list(sent), "seqs": list(sent.values())}
    )
    return [row | {key: orjson.loads(row[key] or "null") for key in ("facts", "payload")} for row in rows]


async def hold(database: Database, hold_id: str) -> list[dict[str, Any]]:
    """A hold's rows.

    Its trace id is a prefix of the hold's id, since a sub-team's workflow id starts with its task's.
    """
    query = """
        SELECT * FROM holds WHERE hold_id = {hold:String}
            AND trace_id IN {starts:Array(String)}
    """
    starts = [hold_id[:end] for end, mark in enumerate(hold_id) if mark in ".:"]
    return await database.rows(query, {"hold": hold_id, "starts": starts})


async def lists_of(
    database: Database, trace_id: str, task_id: str, limit: int
) -> dict[str, list[dict[str, Any]]]:
    """A task's first messages, tool calls, decisions and undos, with long texts cut."""
    columns = {
        "messages": f"sender, receiver, leftUTF8(payload, {_SHOWN}) AS body",
        "tool_calls": f"tool, effect, outcome, error, leftUTF8(arguments, {_SHOWN}) AS arguments, "
        f"leftUTF8(result, {_SHOWN}) AS result",
        "decisions": "path, condition, held, because",
        "undos": f"path, tool, outcome, stands, reason, leftUTF8(arguments, {_SHOWN}) AS arguments",
    }
    own = "trace_id = {id:String} AND task_id = {task:String} ORDER BY at, seq LIMIT {limit:UInt32}"
    parameters = {"id": trace_id, "task": task_id, "limit": limit}
    found = {
        view: await database.rows(f"SELECT {names} FROM {view} WHERE {own}", parameters)
        for view, names in columns.items()
    }
    return found | {"messages": [row | {"body": _body_of(row["body"])} for row in found["messages"]]}


def _body_of(payload: str) -> Any:
    try:
        body = orjson.loads(payload)
    except orjson.JSONDecodeError:
        return payload or "[expired]"
    return next((body[key] for key in ("input", "error", "reason", "data") if body.get(key) is not None), "")


async def cost_by_day(
    database: Database, by: Grouping, first: date, tenants: Sequence[str]
) -> list[dict[str, Any]]:
    query = f"""
        SELECT toDate(at) AS day, {_NAMES[by]} AS name, count() AS calls, countIf(cost_usd IS NULL) AS unpriced, {_SUMS}
        FROM model_calls WHERE at >= {{first:Date}} AND {AMONG_TENANTS} GROUP BY day, name
    """
    return await database.rows(query, {"first": first, "tenants": list(tenants)})


async def spend_of_team(
    database: Database, team: str, first: date, tenants: Sequence[str], *, per_tenant: bool
) -> list[dict[str, Any]]:
    """A team's spend since a date, including its sub-teams'."""
    query = f"""
        SELECT {"tenant" if per_tenant else "''"} AS whose, {_SUMS} FROM model_calls
        WHERE at >= {{first:Date}} AND {AMONG_TENANTS} AND (team = {{team:String}} OR task_id IN (
            SELECT task_id FROM event_log WHERE kind = 'task_started' AND team = {{team:String}}
        )) GROUP BY whose
    """
    return await database.rows(query, {"team": team, "first": first, "tenants": list(tenants)})
