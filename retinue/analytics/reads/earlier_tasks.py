"""Finds the task that has had an id, which the ledger knows for longer than Temporal does."""

from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.analytics.reads.queries import envelope_of, is_partial
from retinue.schemas.payloads.calls import EarlierTask
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import canonical

KINDS = ["task_started", "task_ended"]
# It reads two ranges of the table's key. A repeated row does no harm, so it needs no FINAL.
FIND = """
SELECT kind, task_id, team, tenant, at, facts, payload FROM event_log
WHERE kind IN {kinds:Array(String)} AND trace_id = {id:String}
"""


async def find(database: Database, id: str, input: Any) -> EarlierTask | None:
    """The newest task with this id, and how its input compares with `input`."""
    rows = sorted(await database.rows(FIND, {"kinds": KINDS, "id": id}), key=lambda row: row["at"])
    if not rows:
        return None
    newest = {row["kind"]: row for row in rows}
    start, end = newest.get("task_started", rows[0]), newest.get("task_ended")
    has_ended = end is not None and end["task_id"] == start["task_id"]
    envelope = envelope_of(id, orjson.loads(end["facts"]), end["payload"]) if end and has_ended else None
    return EarlierTask(
        task_id=start["task_id"],
        team=start["team"],
        tenant=start["tenant"],
        started_at=str(start["at"])[:19],
        has_this_input=_has_input(start["payload"], input),
        envelope=envelope,
        is_partial=envelope is not None and is_partial(envelope),
    )


def _has_input(payload: str, input: Any) -> bool | None:
    recorded = orjson.loads(payload or "{}")
    if "input" not in recorded:
        return None
    if canonical(recorded["input"]) == canonical(input):
        return True
    return None if MASKED in payload else False
