"""Starts a team's coordinator, and sends it requests."""

from temporalio.client import Client
from temporalio.common import Priority, WorkflowIDConflictPolicy

from retinue.schemas.envelope import URGENT_PRIORITY_KEY
from retinue.schemas.payloads.coordination import (
    COORDINATOR_TYPE,
    PREVIOUS_RUN_MEMO,
    CoordinatorReply,
    CoordinatorRequest,
    coordinator_id,
)
from retinue.schemas.team_file.definition import task_queue
from retinue.temporal.rpc import NOT_ENDED, describe, explaining_update, unless_missing


async def consult(client: Client, team: str, requests: list[CoordinatorRequest]) -> list[CoordinatorReply]:
    coordinator = client.get_workflow_handle(coordinator_id(team))
    with explaining_update():
        while True:
            with unless_missing():
                replies: list[CoordinatorReply] = await coordinator.execute_update(
                    "consult", requests, result_type=list[CoordinatorReply]
                )
                return replies
            await start_coordinator(client, team)


async def start_coordinator(client: Client, team: str) -> None:
    """Start it unless it is running. It gets the memos of the one before, so no freeze lapses for a moment."""
    previous, memos = await describe(client, coordinator_id(team)), {}
    if previous is not None:
        if previous.status in NOT_ENDED:
            return
        # One that ended before it had taken over still names the run that has the state.
        memos = {PREVIOUS_RUN_MEMO: previous.run_id, **await previous.memo()}
    await client.start_workflow(
        COORDINATOR_TYPE,
        "",
        id=coordinator_id(team),
        task_queue=task_queue(team),
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        memo=memos,
        # The team's tasks wait for it, so it must not wait behind them.
        priority=Priority(priority_key=URGENT_PRIORITY_KEY),
    )
