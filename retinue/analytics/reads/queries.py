"""The queries behind `cost`, `trace`, forks and batches."""

from typing import Any, Literal

import orjson

from retinue.analytics.database import Database
from retinue.schemas.envelope import Envelope, Error, Meta
from retinue.schemas.errors import NotFound
from retinue.schemas.ledger.event import EVENT_NAME_LENGTH
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import HUMAN_ASK
from retinue.schemas.undo import undo_id

Grouping = Literal["team", "agent", "model", "day", "tenant"]

_KEYS: dict[Grouping, str] = {
    "team": "team",
    "agent": "team, agent",
    "model": "provider, model",
    "day": "toDate(at) AS day",
    "tenant": "tenant",
}


AMONG_TENANTS = "(empty({tenants:Array(String)}) OR has({tenants:Array(String)}, tenant))"


def _where(**filters: str | None) -> tuple[str, dict[str, Any]]:
    given = {column: value for column, value in filters.items() if value is not None}
    return " AND ".join(f"{column} = {{{column}:String}}" for column in given) or "true", given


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


NEWEST_TASK = """
    trace_id = {id:String} AND task_id = (
        SELECT argMax(task_id, at) FROM event_log WHERE trace_id = {id:String} AND kind = 'task_started'
    )
"""


def no_task(trace_id: str) -> NotFound:
    return NotFound(f"the ledger has no task `{trace_id}`; `retinue tasks` lists those that it has")


async def start_of(database: Database, trace_id: str) -> dict[str, Any]:
    """The first event of the newest task with this id."""
    query = (
        "SELECT * FROM events WHERE trace_id = {id:String} AND kind = 'task_started' ORDER BY at DESC LIMIT 1"
    )
    if not (rows := _with_facts(await database.rows(query, {"id": trace_id}))):
        raise no_task(trace_id)
    return rows[0]


async def events(database: Database, trace_id: str) -> list[dict[str, Any]]:
    """The events of the newest task with this id, in order, with their facts and no payloads."""
    query = f"""
        SELECT task_id, team, tenant, chain_id, seq, at, kind, step, path, agent, facts,
            left(hash, {EVENT_NAME_LENGTH}) AS name,
            if(kind IN ('answer_refused', 'verdict'), JSONExtractString(payload, 'reason'), '')
                || if(kind = 'decision', JSONExtractString(payload, 'because'), '') AS reason
        FROM events WHERE {NEWEST_TASK} AND kind != 'feedback'
        ORDER BY min(at) OVER (PARTITION BY chain_id), chain_id, seq
    """
    return _with_facts(await database.rows(query, {"id": trace_id}))


async def with_payloads(database: Database, trace_id: str, kinds: list[str]) -> list[dict[str, Any]]:
    """A task's events of some kinds, in order, with their payloads. An expired payload is empty."""
    query = f"""
        SELECT chain_id, hash, at, kind, step, path, agent, facts, payload FROM events
        WHERE kind IN {{kinds:Array(String)}} AND {NEWEST_TASK} ORDER BY at, seq
    """
    rows = _with_facts(await database.rows(query, {"id": trace_id, "kinds": kinds}))
    return [row | {"payload": orjson.loads(row["payload"] or "{}")} for row in rows]


_OF_FAMILY = """(trace_id, task_id) IN (
    SELECT trace_id, task_id FROM event_log WHERE kind = 'task_started'
        AND (task_id = {root:String} OR position(facts, {root:String}) > 0)
        AND JSONExtractString(facts, 'trial') IN ('', 'live')
)"""


async def acts_of_family(database: Database, root: str) -> list[dict[str, Any]]:
    """The events that show what a task and its forks have changed outside themselves, in order."""
    query = f"""
        WITH JSONExtractString(facts, 'kind') AS its_kind
        SELECT trace_id, task_id, chain_id, path, agent, kind, its_kind,
            JSONExtractString(facts, if(kind = 'step_ended', 'subject', 'tool')) AS subject,
            JSONExtractString(facts, 'effect') AS effect, JSONExtractString(facts, 'outcome') AS outcome,
            JSONExtractString(facts, 'idempotency_key') AS key, JSONExtractUInt(facts, 'attempt') AS attempt
        FROM events
        WHERE kind IN ('task_started', 'task_ended', 'step_ended', 'hold_closed', 'tool_started', 'tool_call')
            AND {_OF_FAMILY} AND multiIf(
                kind = 'step_ended', its_kind = 'publish' AND JSONExtractString(facts, 'status') = 'success',
                kind = 'hold_closed', its_kind != 'question' AND JSONExtractString(facts, 'decision') = 'resolve',
                kind IN ('task_started', 'task_ended'), true,
                effect IN ('write', 'idempotent') AND subject != {{ask:String}} AND outcome != 'denied'
                    AND JSONExtractString(facts, 'shelf', 'layer') IN ('', 'knowledge')
            )
        ORDER BY at, seq
    """
    return await database.rows(query, {"root": root, "ask": HUMAN_ASK})


async def anchors(database: Database, trace_id: str) -> list[str]:
    return [event["facts"]["id"] for event in await with_payloads(database, trace_id, ["anchor"])]


_IN_BATCH = """startsWith(trace_id, {prefix:String})
    AND match(substring(trace_id, length({prefix:String}) + 1), '^[0-9a-f]{12}([0-9a-f]{4})?([.][0-9]+)?(~[0-9]+)?$')"""


async def endings(database: Database, prefix: str) -> dict[str, Envelope | None]:
    """The envelopes of a batch's tasks, by id. None for a task that has not ended."""
    query = f"""
        SELECT trace_id, kind, facts, if(kind = 'task_ended', payload, '') AS body FROM events
        WHERE kind IN ('task_started', 'task_ended') AND {_IN_BATCH} ORDER BY at, seq
    """
    found: dict[str, Envelope | None] = {}
    for row in _with_facts(await database.rows(query, {"prefix": prefix})):
        has_ended = row["kind"] == "task_ended"
        found[row["trace_id"]] = (
            envelope_of(row["trace_id"], row["facts"], row["body"]) if has_ended else None
        )
    return found


def envelope_of(trace_id: str, facts: dict[str, Any], payload: str) -> Envelope:
    """Build an envelope from a `task_ended` event, whose payload may have expired."""
    return Envelope(
        trace_id=trace_id,
        status=facts["status"],
        data=orjson.loads(payload or "{}").get("data"),
        error=Error(code=facts["error_code"], message=facts["error"]) if "error" in facts else None,
        meta=Meta(**facts, tokens=facts["input_tokens"] + facts["output_tokens"]),
    )


def is_partial(envelope: Envelope) -> bool:
    """Whether Temporal may have more of an envelope than the ledger does: it is masked, stored apart, or expired."""
    text = envelope.model_dump_json(include={"data", "error"})
    return MASKED in text or '"stored":' in text or (envelope.status == "success" and envelope.data is None)


async def unbudgeted_spend(database: Database, prefix: str) -> Amount:
    """The spend of a batch's tasks that ran without the batch's budget, and so are not in its account."""
    query = f"""
        SELECT sum(input_tokens + output_tokens) AS tokens, ifNull(sum(cost_usd), 0) AS usd
        FROM model_calls WHERE {_IN_BATCH} AND task_id IN (
            SELECT task_id FROM event_log WHERE kind = 'task_started' AND {_IN_BATCH} AND NOT JSONHas(facts, 'batch')
        )
    """
    return Amount(**(await database.rows(query, {"prefix": prefix}))[0])


async def progress(database: Database, trace_id: str, seen: dict[str, int]) -> list[dict[str, Any]]:
    """The ends of steps and the starts of waits that come after the `seq` that `seen` has for their chain."""
    query = f"""
        SELECT chain_id, seq, kind, path, facts FROM events
        WHERE kind IN ('step_ended', 'waiting') AND {NEWEST_TASK}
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


async def undone_in_family(database: Database, root: str) -> list[dict[str, Any]]:
    """The writes of a task and its forks that were undone, or may have been."""
    query = f"""
        SELECT path, idempotency_key, outcome FROM undos
        WHERE outcome IN ('undone', 'undo_in_doubt') AND {_OF_FAMILY}
    """
    return await database.rows(query, {"root": root})


async def keys_in_family(database: Database, root: str, tools: list[str]) -> list[str]:
    """The idempotency keys with which a task and its forks have called these tools, unless they were undone."""
    query = f"""
        SELECT DISTINCT idempotency_key AS key FROM tool_calls
        WHERE has({{tools:Array(String)}}, tool) AND outcome = 'ok' AND {_OF_FAMILY}
            AND key NOT IN (SELECT idempotency_key FROM undos WHERE outcome = 'undone' AND {_OF_FAMILY})
        ORDER BY key
    """
    return [row["key"] for row in await database.rows(query, {"root": root, "tools": tools})] if tools else []


async def undo_of(database: Database, trace_id: str) -> str | None:
    """The id of the task that an operator has started to undo this one."""
    query = """
        SELECT trace_id FROM event_log
        WHERE kind = 'task_started' AND trace_id = {undo:String} AND JSONExtractString(facts, 'undo_of') = {id:String}
    """
    rows = await database.rows(query, {"id": trace_id, "undo": undo_id(trace_id)})
    return str(rows[0]["trace_id"]) if rows else None
