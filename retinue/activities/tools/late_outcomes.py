"""Reports the outcome of a write that its task may have given up on, also after that task has ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic import TypeAdapter
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from retinue import clock
from retinue.activities.tools.attempts import Attempt
from retinue.schemas.payloads.calls import Errand, LateOutcome, ToolReply, ToolRequest
from retinue.temporal.rpc import AWAY, unless_missing

Result = TypeVar("Result")

_ERRANDS = TypeAdapter[list[Errand] | None](list[Errand] | None)

log = logging.getLogger("retinue")


async def report_unless_taken(
    attempt: Attempt, request: ToolRequest, outcome: Awaitable[ToolReply], is_returned: Awaitable[bool]
) -> None:
    """Report the outcome, unless the activity has returned it and Temporal must have taken it.

    A worker is not told when Temporal refuses a result, so it goes by the clock and by the run's status.
    """
    started = clock.monotonic()
    reply = await outcome
    latency_ms = round((clock.monotonic() - started) * 1000)
    late = LateOutcome(
        attempt_id=request.attempt_id,
        reply=reply.model_copy(update={"latency_ms": latency_ms}),
        ended_at=clock.now(),
    )
    if attempt.is_cancelled and reply.fault and not reply.fault.completed and reply.fault.may_have_acted:
        return  # The cancellation broke it off, and the task has recorded it as in doubt.
    if request.effect == "idempotent" and reply.fault and not reply.fault.completed:
        return  # The task has recorded an error already, and this tells it no more.
    try:
        was_returned, status = await is_returned, await _status_of_the_run(attempt)
        if not (was_returned and attempt.is_current and status != Status.TERMINATED):
            if status == Status.TERMINATED or await is_abandoned(attempt, request):
                late = late.model_copy(update={"reply": late.reply.model_copy(update={"is_abandoned": True})})
            await _report(attempt, late)
    except BaseException:
        ending = "failed" if reply.fault else "succeeded"
        log.warning("`%s` %s for `%s`, and the ledger may lack that.", request.tool, ending, request.trace_id)
        raise


async def is_abandoned(attempt: Attempt, request: ToolRequest) -> bool:
    """Whether a run above this sub-team has been reset or terminated. Temporal does not tell the sub-team."""
    for run in request.ancestors:
        status: Status | None = Status.TERMINATED
        with unless_missing():
            handle = attempt.client.get_workflow_handle(run.workflow_id, run_id=run.run_id)
            status = (await _when_reachable(handle.describe)).status
        if status == Status.TERMINATED:
            return True
    return False


async def _report(attempt: Attempt, late: LateOutcome) -> None:
    """Signal the outcome, and then start whatever the task says is left to do."""
    client, info = attempt.client, attempt.info
    with unless_missing():
        newest = client.get_workflow_handle(str(info.workflow_id))
        await _when_reachable(lambda: newest.signal("late_outcome", late))
    while (errands := await _ask_for_errands(attempt, late)) is None:  # noqa: ASYNC110
        await asyncio.sleep(1)
    for errand in errands:
        start = partial(
            client.start_workflow,
            errand.workflow_type,
            errand.argument,
            id=errand.id,
            task_queue=info.task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        )
        with suppress(WorkflowAlreadyStartedError):
            await _when_reachable(start)


async def _ask_for_errands(attempt: Attempt, late: LateOutcome) -> list[Errand] | None:
    """Query the task, which answers even if it has ended."""
    # After a reset, or when the id has been used again, the newest run may know nothing of this attempt.
    has_moved_on = await _status_of_the_run(attempt) == Status.CONTINUED_AS_NEW
    run_id = None if has_moved_on else attempt.info.workflow_run_id
    task = attempt.client.get_workflow_handle(str(attempt.info.workflow_id), run_id=run_id)
    return _ERRANDS.validate_python(await _when_reachable(lambda: task.query("errands", late)))


async def _status_of_the_run(attempt: Attempt) -> Status | None:
    info = attempt.info
    run = attempt.client.get_workflow_handle(str(info.workflow_id), run_id=info.workflow_run_id)
    return (await _when_reachable(run.describe)).status


async def _when_reachable(request: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status not in AWAY:
                raise
            await asyncio.sleep(1)
