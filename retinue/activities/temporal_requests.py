"""Activities for the requests to Temporal that a workflow cannot make by itself."""

from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError

from retinue.schemas.hold import REFUSED, Answer, task_id_of
from retinue.schemas.payloads.calls import CancelSelf, Forward
from retinue.temporal.rpc import unless_missing


@activity.defn
async def forward(request: Forward) -> Answer:
    child = activity.client().get_workflow_handle(task_id_of(request.answer.hold_id))
    reason = "the sub-team has ended"
    try:
        with unless_missing():
            taken: Answer = await child.execute_update(
                "answer", request.answer, id=request.update_id, result_type=Answer
            )
            return taken
    except WorkflowUpdateFailedError as error:
        reason = getattr(error.cause, "message", str(error))
    raise ApplicationError(reason, type=REFUSED, non_retryable=True)


@activity.defn
async def cancel_self(_request: CancelSelf) -> None:
    info = activity.info()
    await activity.client().get_workflow_handle(str(info.workflow_id), run_id=info.workflow_run_id).cancel()
