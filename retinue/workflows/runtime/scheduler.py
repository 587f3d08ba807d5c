"""Starts activities and detached workflows, and keeps each workflow task within Temporal's limits."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from retinue.schemas.envelope import URGENT_PRIORITY_KEY
from retinue.schemas.errors import clip
from retinue.schemas.limits import HEARTBEAT_TIMEOUT, PAYLOAD_BYTES
from retinue.schemas.payloads.calls import Request, YieldWorkflowTask
from retinue.workflows.runtime.waiting import wait_until

Result = TypeVar("Result")

ONCE = RetryPolicy(maximum_attempts=1)
RETRY_FOREVER = RetryPolicy(maximum_interval=timedelta(seconds=5))


class Scheduler:
    """Counts the activities in flight, and caps the load of one workflow task.

    Temporal terminates a workflow whose task issues over 4 MiB of commands, and fails a task that
    computes for 2 s. Load is bytes, plus an equivalent for work. Workflow code cannot see where a
    workflow task ends, but an activity's result proves that the one which scheduled it is over.
    """

    def __init__(self, *, urgent: bool) -> None:
        self.in_flight = 0
        self._urgent = urgent
        self._load = 0
        self._past_load = 0
        self._yielding: asyncio.Task[None] | None = None

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the block as work in flight, so that the task does not continue as new during it."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def has_room(self, load: int) -> bool:
        current = self._load - self._past_load
        return current == 0 or current + load <= PAYLOAD_BYTES

    def add_load(self, load: int) -> None:
        self._load += load

    async def yield_workflow_task(self) -> None:
        """Wait for the next workflow task."""
        if self._yielding is None or self._yielding.done():
            self._yielding = asyncio.create_task(self.execute(YieldWorkflowTask(), type(None), seconds=5))
        await self._yielding

    async def make_room(self, load: int) -> None:
        while not self.has_room(load):
            await self.yield_workflow_task()
        self.add_load(load)

    async def execute(
        self,
        request: Request,
        result_type: type[Result],
        *,
        seconds: float,
        summary: str | None = None,
        retry: RetryPolicy = RETRY_FOREVER,
        cancel_when: Callable[[], bool] | None = None,
        urgent: bool = False,
        queue: str | None = None,
        pickup_seconds: float | None = None,
    ) -> Result:
        """Run an activity. With `cancel_when` it must heartbeat, which also reveals a lost worker.

        With `pickup_seconds`, it fails unless a worker takes it within that time.
        """
        load = self._load
        handle: Any = workflow.start_activity(
            request.activity,
            request,
            task_queue=queue,
            result_type=result_type,
            start_to_close_timeout=timedelta(seconds=seconds),
            schedule_to_start_timeout=timedelta(seconds=pickup_seconds) if pickup_seconds else None,
            heartbeat_timeout=HEARTBEAT_TIMEOUT if cancel_when else None,
            retry_policy=retry,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=summary and clip(summary, 190),
            priority=Priority(priority_key=URGENT_PRIORITY_KEY)
            if urgent or self._urgent
            else Priority.default,
        )
        with self.counting():
            if cancel_when is not None:
                await wait_until(lambda: handle.done() or cancel_when())
                if not handle.done():
                    handle.cancel()
            result: Result = await handle
            self._past_load = max(self._past_load, load)
            return result

    async def execute_locally(self, request: Request, result_type: type[Result]) -> Result:
        """Run a local activity. It is part of the current workflow task, so the load stands."""
        with self.counting():
            return await execute_locally(request, result_type)

    async def spawn(self, workflow_type: str, argument: Any, id: str, queue: str | None = None) -> None:
        """Start a workflow that outlives this one, unless there has been one with its id."""
        # After a reset, the run before may have started the very same one.
        with self.counting(), suppress(WorkflowAlreadyStartedError):
            await workflow.start_child_workflow(
                workflow_type,
                argument,
                id=id,
                task_queue=queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            )


async def execute_locally(request: Request, result_type: type[Result]) -> Result:
    result: Result = await workflow.execute_local_activity(
        request.activity,
        request,
        result_type=result_type,
        start_to_close_timeout=timedelta(seconds=60),
        retry_policy=RetryPolicy(maximum_attempts=5),
    )
    return result
