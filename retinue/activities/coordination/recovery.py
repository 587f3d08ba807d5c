"""Gives a coordinator that starts afresh what the one before it kept: from Temporal, or else from the ledger."""

import logging
from datetime import datetime, timedelta

from temporalio import activity
from temporalio.client import WorkflowQueryFailedError
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from retinue.activities.heartbeats import heartbeating
from retinue.analytics.database import Database
from retinue.analytics.reads.recovery import recover
from retinue.schemas.errors import RetinueError, Unavailable
from retinue.schemas.payloads.calls import ReadLedger, ReadPreviousRun
from retinue.schemas.payloads.coordination import Handover, Recovered, coordinator_id
from retinue.schemas.team_file.definition import Definition, served_name, task_queue, top_team_of
from retinue.temporal.rpc import AWAY, running

_QUERY_ATTEMPTS = 3
_QUERY_TIME = timedelta(seconds=20)
# In an outage, a task hands its events to a `Delivery` within this time.
_HANDED_OVER = timedelta(minutes=1)

log = logging.getLogger("retinue")


class Recovery:
    def __init__(self, name: str, definition: Definition, database: Database) -> None:
        self._team = name
        self._definition = definition
        self._database = database

    @activity.defn
    async def read_previous_run(self, request: ReadPreviousRun) -> Handover:
        """A workflow that has ended still answers a query. The handover is empty if this one does not."""
        run = activity.client().get_workflow_handle(coordinator_id(self._team), run_id=request.run_id)
        try:
            async with heartbeating():
                handover: Handover = await run.query(
                    "handover", result_type=Handover, rpc_timeout=_QUERY_TIME
                )
        except (RPCError, WorkflowQueryFailedError) as error:
            is_passing = isinstance(error, RPCError) and error.status in AWAY
            if is_passing and activity.info().attempt < _QUERY_ATTEMPTS:
                raise
            log.warning(
                "The last coordinator of `%s` does not answer (%s), so its state is recovered from the ledger.",
                self._team,
                error,
            )
            return Handover()
        return handover

    @activity.defn
    async def read_ledger(self, request: ReadLedger) -> Recovered:
        try:
            async with heartbeating():
                await self._check_nothing_is_undelivered(request.before)
                return await recover(self._database, self._team, self._definition, request.before)
        except RetinueError as error:
            if activity.info().attempt == 2:
                log.warning("The shared budgets of `%s` wait for the ledger: %s", self._team, error)
            raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None

    async def _check_nothing_is_undelivered(self, before: datetime) -> None:
        top = top_team_of(self._team)
        for member in self._definition.family():
            queue = task_queue(served_name(top, member.team.name))
            async for run in activity.client().list_workflows(
                f"{running('Delivery')} AND TaskQueue = '{queue}'"
            ):
                if run.start_time < before + _HANDED_OVER:
                    raise Unavailable(f"the events of `{run.id}` have yet to reach it")
