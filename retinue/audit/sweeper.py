"""Completes the ledger of terminated workflows, in the background. It leaves tampering for `verify` to report."""

import asyncio
import logging
from datetime import UTC, datetime, timedelta

from temporalio.client import Client

from retinue.analytics.database import Database
from retinue.analytics.writer import Writer
from retinue.audit.histories import read_runs
from retinue.audit.termination import owed_by

_FIRST_SECONDS = 5
_EVERY_SECONDS = 20
# Temporal's list of workflows is a little behind, and clocks differ.
_OVERLAP = timedelta(minutes=5)

_ENDED = """
SELECT JSONExtractString(facts, 'run_id') AS run_id FROM event_log
WHERE kind IN ('task_ended', 'team_ended', 'chain_ended') AND run_id IN {runs:Array(String)}
"""

log = logging.getLogger("retinue")


async def keep_sweeping(temporal: Client, database: Database, writer: Writer, queue: str) -> None:
    since, swept = datetime.fromtimestamp(0, UTC), set[str]()
    await asyncio.sleep(_FIRST_SECONDS)
    while True:
        began = datetime.now(UTC)
        query = (
            f"TaskQueue = '{queue}' AND ExecutionStatus IN ('Terminated', 'TimedOut') "
            f"AND WorkflowType NOT IN ('Steward', 'Routes', 'Registrar') AND CloseTime > '{since.isoformat()}'"
        )
        try:
            listed = {run.run_id: run.id async for run in temporal.list_workflows(query)}
            await _sweep(
                temporal,
                database,
                writer,
                {key: workflow_id for key, workflow_id in listed.items() if key not in swept},
            )
        except Exception as error:
            log.debug("the sweeper will try again: %r", error)
        else:
            since, swept = began - _OVERLAP, set(listed)
        await asyncio.sleep(_EVERY_SECONDS)


async def _sweep(temporal: Client, database: Database, writer: Writer, runs: dict[str, str]) -> None:
    ids = list(runs)
    for start in range(0, len(ids), 500):
        ended = {row["run_id"] for row in await database.rows(_ENDED, {"runs": ids[start : start + 500]})}
        for run_id in (
            candidate_id for candidate_id in ids[start : start + 500] if candidate_id not in ended
        ):
            family = await read_runs(temporal, [(runs[run_id], run_id)])
            for run in (relative for relative in family if relative.run_id == run_id):
                await writer.write(await owed_by(run, family), at_once=True)
