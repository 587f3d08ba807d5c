"""What an operator does to single tasks with a plain Temporal client: resets one, or starts its id again."""

import asyncio
import random
from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError

from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.team_file.definition import task_queue


async def reset(temporal: Client, task: str, dice: random.Random) -> None:
    """Reset a task to any point that it has reached. A request that is sent again resets it only once."""
    request = None
    while True:
        with suppress(RPCError):
            request = request or await _reset_request(temporal, task, dice)
            if request is not None:
                await temporal.workflow_service.reset_workflow_execution(request)
                return
        await asyncio.sleep(1)


async def _reset_request(
    temporal: Client, task: str, dice: random.Random
) -> ResetWorkflowExecutionRequest | None:
    run_id = (await temporal.get_workflow_handle(task).describe()).run_id
    events = (await temporal.get_workflow_handle(task, run_id=run_id).fetch_history()).events
    points = [it.event_id for it in events if it.HasField("workflow_task_completed_event_attributes")]
    if not points:
        return None
    return ResetWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=task, run_id=run_id),
        workflow_task_finish_event_id=dice.choice(points),
        reason="chaos",
        request_id=f"reset-{task}",
    )


async def start_again(temporal: Client, team: str, task: str, input: object) -> None:
    """Temporal lets this client reuse the id, as it would let any once the task's history has expired."""
    with suppress(WorkflowFailureError):
        await temporal.execute_workflow(WORKFLOW_TYPE, {"input": input}, id=task, task_queue=task_queue(team))
