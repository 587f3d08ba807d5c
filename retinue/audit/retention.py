"""Erases old message bodies. The facts stay, and the ledger records the erasure, so it still verifies."""

import asyncio
import logging
import secrets
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import orjson

from retinue.analytics.chains import findings_in, read_chains
from retinue.analytics.database import Database
from retinue.analytics.writer import Writer
from retinue.schemas.errors import RetinueError
from retinue.workflows.runtime.chain import Chain

RETENTION_ID = "retinue-retention"

_EVERY = timedelta(hours=1)
_OLD = "at < fromUnixTimestamp64Micro({before:Int64}) AND payload != ''"
# A running task may yet read a value that it stored, and a tool's arguments are part of the audit.
_OLD_VALUES = """
ALTER TABLE retinue.stored_values DELETE WHERE hash IN (
    SELECT hash FROM retinue.stored_times GROUP BY hash HAVING max(at) < fromUnixTimestamp64Micro({before:Int64})
) AND hash NOT IN (
    SELECT arrayJoin(extractAll(facts, '"stored":"([0-9a-f]+)"')) FROM retinue.event_log WHERE kind = 'tool_call'
)
"""
_OLDEST_RUNNING = """
SELECT toUnixTimestamp64Micro(minOrNull(at)) AS at FROM event_log
WHERE kind = 'task_started' AND task_id NOT IN (SELECT task_id FROM event_log WHERE kind = 'task_ended')
"""

log = logging.getLogger("retinue")


async def expire(database: Database, keys: Sequence[str], seconds: float, by: str) -> int:
    """Erase the bodies older than `seconds`, and return how many there were."""
    now = datetime.now(UTC)
    before = now - timedelta(seconds=seconds)
    cutoff = {"before": round(before.timestamp() * 1e6)}
    [old] = await database.rows(
        f"SELECT count() AS bodies, countIf(signature != '') AS signed FROM event_log WHERE {_OLD}", cutoff
    )
    if old["signed"] and not keys:
        raise RetinueError(
            "the ledger is signed; set RETINUE_LEDGER_KEY, or `verify` would call this tampering"
        )
    if old["bodies"]:
        ids = {"trace_id": RETENTION_ID, "task_id": RETENTION_ID, "chain_id": str(uuid.uuid4())}
        chain = Chain(**ids, team="", tenant="", secret=secrets.token_hex(16))
        chain.append(
            "expiry", now, {"before": before.isoformat(), "by": by, "bodies": old["bodies"], "last": True}
        )
        await Writer(database, keys).write(chain.outbox, at_once=True)
        # Without its salt, a body cannot be guessed from its hash.
        await database.change(
            f"ALTER TABLE retinue.event_log UPDATE payload = '', salt = '' WHERE {_OLD}", cutoff
        )
    [running] = await database.rows(_OLDEST_RUNNING)
    await database.change(_OLD_VALUES, {"before": min(cutoff["before"], running["at"] or cutoff["before"])})
    return int(old["bodies"])


async def horizon(database: Database, keys: Sequence[str]) -> datetime | None:
    """The time before which a body may have been erased. Only records of erasure that verify count."""
    query = f"SELECT chain_id FROM event_log WHERE kind = 'expiry' AND trace_id = '{RETENTION_ID}' LIMIT 1"
    if not await database.rows(query):
        return None
    chains = (await read_chains(database, [RETENTION_ID]))[RETENTION_ID]
    invalid = {finding.chain_id for finding in findings_in(chains, keys, None, unfinished=False)}
    moments = []
    for event in (row.event for chain_id, rows in chains.items() if chain_id not in invalid for row in rows):
        try:
            moments.append(min(datetime.fromisoformat(orjson.loads(event.facts)["before"]), event.at))
        except (ValueError, TypeError, LookupError):
            continue
    return max(moments, default=None)


async def keep_expiring(database: Database, keys: Sequence[str], seconds: float) -> None:
    last = "SELECT count() AS recent FROM event_log WHERE kind = 'expiry' AND at > now() - {seconds:UInt32}"
    pause = min(_EVERY.total_seconds(), max(seconds / 2, 1))
    while True:
        try:
            if not (await database.rows(last, {"seconds": int(pause)}))[0]["recent"]:
                await expire(database, keys, seconds, "RETINUE_RETENTION")
        except RetinueError as error:
            log.warning("Old bodies were not erased: %s", error)
        await asyncio.sleep(pause)
