"""What workers and clients both ask of Temporal."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from retinue.schemas.errors import Conflict, Unavailable
from retinue.temporal import sdk

AWAY = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)
"""How Temporal's client says that the server is not there, or is too busy, for now."""
NOT_ENDED = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


def running(workflow_type: str) -> str:
    """A query for `list_workflows`."""
    return f"WorkflowType = '{workflow_type}' AND ExecutionStatus = 'Running'"


def is_missing(error: RPCError) -> bool:
    """The workflow is not there. A namespace that is not there has the same status."""
    return error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace")


@contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if not is_missing(error):
            raise


async def describe(client: Client, workflow_id: str) -> WorkflowExecutionDescription | None:
    with unless_missing():
        return await client.get_workflow_handle(workflow_id).describe()
    return None


async def update_with_start(
    client: Client, update: str, argument: Any, result_type: Any, start: tuple[str, Any], **options: Any
) -> Any:
    """Send an update to the one workflow of an id. `start` is its type and argument, for when none is running."""
    operation = WithStartWorkflowOperation[None, None](
        *start, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING, **options
    )
    sdk.ignore_failed_start(operation)
    with explaining_update():
        return await client.execute_update_with_start_workflow(
            update, argument, start_workflow_operation=operation, result_type=result_type
        )


@contextmanager
def explaining_update() -> Iterator[None]:
    try:
        yield
    except WorkflowUpdateFailedError as error:
        raise Conflict(getattr(error.cause, "message", str(error))) from error
    except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
        if isinstance(error.__cause__, asyncio.CancelledError):
            raise error.__cause__ from None
        raise Unavailable(f"Temporal says: {error}") from error
