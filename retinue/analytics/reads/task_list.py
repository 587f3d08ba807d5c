"""Finds tasks. The view `tasks` sums all of a task's events, so the tasks are chosen before it is read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date
from typing import Any, Literal

import orjson

from retinue.analytics.database import Database
from retinue.analytics.reads.queries import AMONG_TENANTS
from retinue.schemas.ledger.feedback import GOOD_SCORE, Rating

Awaited = Literal["person", "signal", "time", "release", "worker"]

_WITH_STATUS = """
SELECT task_id FROM event_log WHERE kind IN ('task_started', 'task_reset', 'task_ended')
GROUP BY task_id HAVING argMax(if(kind = 'task_ended', {status}, ''), (at, seq)) = {wanted}
"""
_OPEN = _WITH_STATUS.format(status="'ended'", wanted="''")
_ENDED_AS = _WITH_STATUS.format(status="JSONExtractString(facts, 'status')", wanted="{status:String}")
# A hold and a wait for a signal have an event for their end. Any other wait lasts until its step does something.
_WAITS = """
SELECT task_id, argMax((kind, facts), (at, seq)) AS newest, JSONExtractString(newest.2, 'why') AS why,
    multiIf(
        newest.1 = 'hold_opened', 'person',
        newest.1 != 'waiting', '',
        JSONHas(newest.2, 'wait_id'), if(startsWith(why, 'for the signal'), 'signal', 'time'),
        JSONExtractString(newest.2, 'awaits')
    ) AS awaits
FROM event_log
WHERE kind IN (
    'hold_opened', 'hold_closed', 'waiting', 'wait_ended', 'model_call', 'cache_hit', 'tool_started', 'tool_call',
    'step_ended'
) AND (trace_id, task_id) IN (SELECT trace_id, task_id FROM event_log WHERE kind = 'task_started' AND %s)
GROUP BY task_id, multiIf(
    startsWith(kind, 'hold'), JSONExtractString(facts, 'hold_id'),
    startsWith(kind, 'wait') AND JSONHas(facts, 'wait_id'), JSONExtractString(facts, 'wait_id'),
    replaceRegexpOne(path, '\\\\[[0-9]+]$', '')
) HAVING awaits != ''
"""
_WITH_TEXT = """
SELECT task_id FROM event_log WHERE kind IN ('task_started', 'round_started')
    AND if(positionCaseInsensitiveUTF8(payload, {in_json:String}) > 0,
        positionCaseInsensitiveUTF8(JSONExtractRaw(payload, 'input'), {in_json:String}), 0) > 0
"""
_RATED = f"""
SELECT task_id FROM feedback GROUP BY task_id, round
HAVING if(argMax(score, at) >= {GOOD_SCORE}, 'good', 'bad') = {{feedback:String}}
"""
_CONDITIONS = {
    "trace_id": "trace_id = {trace_id:String}",
    "team": "team = {team:String}",
    "tenant": "tenant = {tenant:String}",
    "search": "positionCaseInsensitive(trace_id, {search:String}) > 0",
    "text": f"(positionCaseInsensitiveUTF8(trace_id, {{text:String}}) > 0 OR task_id IN ({_WITH_TEXT}))",
    "first_day": "toDate32(at) >= {first_day:Date32}",
    "last_day": "toDate32(at) <= {last_day:Date32}",
    "feedback": f"task_id IN ({_RATED})",
    "awaits": f"""(has({{known_to_wait:Array(String)}}, trace_id) OR task_id IN (
        SELECT task_id FROM ({_WAITS % f"task_id IN ({_OPEN})"}) WHERE awaits = {{awaits:String}}
    ))""",
}
_PAGE = "LIMIT {limit:UInt64} OFFSET {offset:UInt64}"


@dataclass(frozen=True)
class TaskFilter:
    trace_id: str | None = None
    team: str | None = None
    tenant: str | None = None
    tenants: Sequence[str] = ()
    status: str | None = None
    search: str | None = None
    """Any part of the id."""
    text: str | None = None
    """Any part of the id, of the input, or of a message to a conversation."""
    first_day: date | None = None
    last_day: date | None = None
    """The days, in UTC, on which a task may have started."""
    feedback: Rating | None = None
    """The newest rating of the task, or of any one of its rounds."""
    awaits: Awaited | None = None
    known_to_wait: Sequence[str] = ()
    """The ids of tasks that match `awaits`, although the ledger cannot tell."""


async def tasks(database: Database, chosen: TaskFilter, limit: int, offset: int) -> list[dict[str, Any]]:
    """Rows of the view `tasks`, the newest first."""
    given = {name: value for name, value in asdict(chosen).items() if value is not None}
    conditions = [AMONG_TENANTS, *(condition for name, condition in _CONDITIONS.items() if name in given)]
    # Only the view tells `running` from `waiting`.
    is_open = chosen.status in ("running", "waiting")
    conditions += [f"task_id IN ({_OPEN if is_open else _ENDED_AS})"] if chosen.status else []
    query = f"""
        SELECT * FROM tasks WHERE (trace_id, task_id) IN (
            SELECT trace_id, task_id FROM event_log WHERE kind = 'task_started' AND {" AND ".join(conditions)}
            ORDER BY at DESC, trace_id LIMIT 1 BY task_id {"" if is_open else _PAGE}
        ) {"AND status = {status:String}" if is_open else ""}
        ORDER BY started_at DESC, trace_id {_PAGE if is_open else ""}
    """
    in_json = orjson.dumps(chosen.text or "").decode()[1:-1]
    lists = {"tenants": list(chosen.tenants), "known_to_wait": list(chosen.known_to_wait)}
    return await database.rows(query, given | lists | {"limit": limit, "offset": offset, "in_json": in_json})


async def waits_of(database: Database, trace_ids: list[str]) -> list[dict[str, Any]]:
    """What some tasks were last waiting for: rows with `task_id`, `awaits` and `why`."""
    query = f"SELECT task_id, awaits, why FROM ({_WAITS % 'trace_id IN {ids:Array(String)}'}) ORDER BY ALL"
    return await database.rows(query, {"ids": trace_ids}) if trace_ids else []


async def unknown_among(database: Database, trace_ids: list[str]) -> list[str]:
    query = "SELECT trace_id FROM event_log WHERE kind = 'task_started' AND trace_id IN {ids:Array(String)}"
    known = {row["trace_id"] for row in await database.rows(query, {"ids": trace_ids})} if trace_ids else ()
    return [id for id in trace_ids if id not in known]


async def estimates_of(database: Database, trace_ids: list[str]) -> dict[str, int]:
    """By `task_id`, how many model calls were charged by estimate."""
    query = """
        SELECT task_id, count() AS calls FROM model_calls
        WHERE estimated AND trace_id IN {ids:Array(String)} GROUP BY task_id
    """
    return {row["task_id"]: row["calls"] for row in await database.rows(query, {"ids": trace_ids})}
