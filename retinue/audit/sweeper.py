"""Completes the ledger of terminated workflows, in the background. It leaves tampering for `verify` to report."""

import asyncio
import logging
from datetime import UTC, datetime, timedelta

from temporalio.client import Client
from temporalio.service import RPCError

from retinue.analytics.database import Database
from retinue.analytics.writer import Writer
from retinue.audit.histories import RunHistory, read_runs
from retinue.audit.termination import owed_by
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import RetinueError

_FIRST_SECONDS = 5
_EVERY_SECONDS = 20
_FAILURES_TO_WARN = 3
# Temporal's list of workflows is a little behind, and clocks differ.
_OVERLAP = timedelta(minutes=5)

_ENDED = """
SELECT JSONExtractString(facts, 'run_id') AS run_id FROM event_log
WHERE kind IN ('task_ended', 'team_ended', 'chain_ended') AND run_id IN {runs:Array(String)}
"""

log = logging.getLogger("retinue")


async def keep_sweeping(temporal: Client, database: Database, writer: Writer, queue: str) -> None:
    since, swept, failures = datetime.fromtimestamp(0, UTC), set[str](), 0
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
        except (RetinueError, RPCError) as error:
            failures += 1
            level = logging.WARNING if failures == _FAILURES_TO_WARN else logging.DEBUG
            log.log(level, "The ledger of terminated workflows waits to be completed: %s", error)
        else:
            since, swept, failures = began - _OVERLAP, set(listed), 0
        await asyncio.sleep(_EVERY_SECONDS)


async def _sweep(temporal: Client, database: Database, writer: Writer, runs: dict[str, str]) -> None:
    ids = list(runs)
    for start in range(0, len(ids), 500):
        ended = {row["run_id"] for row in await database.rows(_ENDED, {"runs": ids[start : start + 500]})}
        for run_id in (
            candidate_id for candidate_id in ids[start : start + 500] if candidate_id not in ended
        ):
            try:
                await _complete(temporal, writer, runs[run_id], run_id)
            except (RetinueError, RPCError):
                raise
            except Exception:
                # Or this one would keep all the others from being completed.
                log.exception("The ledger of the terminated workflow `%s` was not completed.", runs[run_id])


async def _complete(temporal: Client, writer: Writer, workflow_id: str, run_id: str) -> None:
    family = await read_runs(temporal, [(workflow_id, run_id)])
    for run in (relative for relative in family if relative.run_id == run_id):
        if run.state == "reset":
            await _cancel_sub_teams(temporal, run, family)
        await writer.write(await owed_by(run, family), at_once=True)


async def _cancel_sub_teams(temporal: Client, parent: RunHistory, family: list[RunHistory]) -> None:
    """Temporal leaves the children of a reset run running, though nothing takes their results any more."""
    for child in (it for it in family if it.state == "running" and it.workflow_type == WORKFLOW_TYPE):
        started = child.history.events[0].workflow_execution_started_event_attributes
        if started.parent_workflow_execution.run_id == parent.run_id:
            handle = temporal.get_workflow_handle(
                child.history.workflow_id, first_execution_run_id=started.first_execution_run_id
            )
            await handle.cancel()
