"""The queries behind the console's pages and its stream of events."""

import asyncio
from collections.abc import Sequence
from datetime import date
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.analytics.reads.queries import AMONG_TENANTS, NEWEST_TASK, Grouping, envelope_of
from retinue.schemas.envelope import Envelope

_NAMES = {
    "team": "team",
    "agent": "team || ' / ' || agent",
    "model": "provider || ':' || model",
    "tenant": "tenant",
}
_SUMS = "sum(input_tokens + output_tokens) AS tokens, ifNull(sum(cost_usd), 0) AS usd"
_OF_TASK = f"tenant = {{tenant:String}} AND {NEWEST_TASK}"
_IN_PERIOD = f"at >= {{first:Date}} AND toDate(at) <= {{last:Date}} AND {AMONG_TENANTS}"
_SHOWN = 20_000
_LISTS = {
    "messages": (
        f"sender, receiver, kind, leftUTF8(payload, {_SHOWN}) AS body, lengthUTF8(payload) > {_SHOWN} AS is_cut",
        "",
    ),
    "tool_calls": (
        f"tool, effect, outcome, error, leftUTF8(arguments, {_SHOWN}) AS given, "
        f"leftUTF8(result, {_SHOWN}) AS returned, "
        f"greatest(lengthUTF8(arguments), lengthUTF8(result)) > {_SHOWN} AS is_cut",
        "outcome != 'ok'",
    ),
    "decisions": ("path, condition, held, because", "key = 'checks' AND NOT held"),
    "undos": ("path, tool, outcome, stands, reason, leftUTF8(arguments, 300) AS given", "stands"),
}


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


async def correction(database: Database, trace_id: str, hold_id: str) -> Any:
    """The arguments that an approver has changed in answering a hold, or None."""
    query = """
        SELECT JSONExtractRaw(payload, 'arguments') AS arguments FROM event_log
        WHERE kind = 'hold_closed' AND trace_id = {id:String} AND JSONExtractString(facts, 'hold_id') = {hold:String}
    """
    rows = await database.rows(query, {"id": trace_id, "hold": hold_id})
    return orjson.loads(rows[0]["arguments"] or "null") if rows else None


async def listed(
    database: Database, view: str, start: dict[str, Any], limit: int, offset: int
) -> list[dict[str, Any]]:
    """Some of a task's rows in a view, each with the `total`. Failed calls come first, and long texts are cut."""
    columns, failed = _LISTS[view]
    query = f"""
        SELECT at, seq, {columns}, count() OVER () AS total FROM {view}
        WHERE trace_id = {{id:String}} AND task_id = {{task:String}}
        ORDER BY {failed and f"{failed} DESC,"} at, seq LIMIT {{limit:UInt32}} OFFSET {{offset:UInt64}}
    """
    parameters = {"id": start["trace_id"], "task": start["task_id"], "limit": limit, "offset": offset}
    rows = await database.rows(query, parameters)
    return [row | _body_of(row["body"]) for row in rows] if view == "messages" else rows


async def feedback_on(database: Database, start: dict[str, Any]) -> list[dict[str, Any]]:
    query = """
        SELECT at, ifNull(round, 0) AS round, score, given_by, note, expected FROM feedback
        WHERE trace_id = {id:String} AND task_id = {task:String} ORDER BY at DESC LIMIT 1000
    """
    return await database.rows(query, {"id": start["trace_id"], "task": start["task_id"]})


async def event(database: Database, start: dict[str, Any], name: str) -> dict[str, Any] | None:
    """One event of a task, whole. Its payload is None if it has none, or if that has expired."""
    query = """
        SELECT at, kind, chain_id, seq, path, agent, facts, payload FROM event_log
        WHERE trace_id = {id:String} AND task_id = {task:String} AND startsWith(hash, {name:String}) LIMIT 1
    """
    rows = await database.rows(query, {"id": start["trace_id"], "task": start["task_id"], "name": name})
    parsed = (row | {key: orjson.loads(row[key] or "null") for key in ("facts", "payload")} for row in rows)
    return next(parsed, None)


async def mentions(database: Database, start: dict[str, Any], stored: str) -> bool:
    """Whether one of a task's events refers to a stored value. What an approver has typed does not count."""
    query = """
        SELECT seq FROM event_log WHERE trace_id = {id:String} AND task_id = {task:String}
            AND kind NOT IN ('feedback', 'hold_closed')
            AND position(concat(facts, payload), {stored:String}) > 0 LIMIT 1
    """
    return bool(
        await database.rows(query, {"id": start["trace_id"], "task": start["task_id"], "stored": stored})
    )


def _body_of(payload: str) -> dict[str, Any]:
    """A message's `body`, and whether that is the engine's own words on a failure."""
    try:
        body = orjson.loads(payload)
    except orjson.JSONDecodeError:
        return {"body": payload or "[expired]", "is_error": False}
    if said := (body.get("error") or {}).get("message") or body.get("reason"):
        return {"body": said, "is_error": True}
    return {
        "body": next((body[key] for key in ("input", "data") if body.get(key) is not None), ""),
        "is_error": False,
    }


async def cost_by_day(
    database: Database, by: Grouping, first: date, last: date, tenants: Sequence[str]
) -> list[dict[str, Any]]:
    query = f"""
        SELECT toDate(at) AS day, {_NAMES[by]} AS name, count() AS calls, {_SUMS},
            countIf(cost_usd IS NULL) AS unpriced, countIf(estimated) AS estimates
        FROM model_calls WHERE {_IN_PERIOD} GROUP BY day, name ORDER BY day, name
    """
    return await database.rows(query, {"first": first, "last": last, "tenants": list(tenants)})


async def cache_use(
    database: Database, first: date, last: date, tenants: Sequence[str]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The tokens that each model's provider has read from its cache and written to it, and Retinue's own hits."""
    prompts = f"""
        SELECT team, JSONExtractString(facts, 'provider') || ':' || JSONExtractString(facts, 'model') AS model,
            sum(JSONExtractUInt(facts, 'cached_tokens')) AS read,
            sum(JSONExtractUInt(facts, 'cache_write_tokens')) AS written
        FROM events WHERE kind = 'model_call' AND {_IN_PERIOD} AND position(facts, '"cache') > 0 GROUP BY team, model
    """
    answers = f"""
        SELECT count() AS hits, sum(saved_tokens) AS tokens, ifNull(sum(saved_usd), 0) AS usd
        FROM cache_hits WHERE cache = 'model' AND {_IN_PERIOD}
    """
    parameters = {"first": first, "last": last, "tenants": list(tenants)}
    by_model, [hits] = await asyncio.gather(*(database.rows(it, parameters) for it in (prompts, answers)))
    return by_model, hits
