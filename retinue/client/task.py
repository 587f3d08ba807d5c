"""The client's handle on a task."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from typing import Any, Generic, TypeVar

import orjson
from temporalio import exceptions
from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
)
from temporalio.service import RPCError

from retinue.analytics import store
from retinue.client.errors import explained, explaining, validating
from retinue.client.holds import holds_of
from retinue.client.signals import send_signal
from retinue.client.streams.following import Followed, follow
from retinue.schemas.bus import BROADCAST_TYPE
from retinue.schemas.conversation import Response
from retinue.schemas.envelope import OUTCOME_MEMO, WORKFLOW_TYPE, Envelope, Error, Output, Progress
from retinue.schemas.errors import Conflict, Failure, NotFound, RetinueError
from retinue.schemas.hold import Hold
from retinue.schemas.notice import NOTICE_TYPE
from retinue.schemas.payloads.child_protocol import WAITING_MEMO
from retinue.schemas.signal import WAITS_MEMO, Signal, SignalReceipt, Wait
from retinue.schemas.stream import StreamEvent
from retinue.schemas.team_file.definition import team_of
from retinue.schemas.values.instances import as_data
from retinue.services import Services
from retinue.temporal.rpc import AWAY

Result = TypeVar("Result", Envelope[Any], Response)

_NOTICE_SECONDS = 10


class TaskHandle(Generic[Output]):
    """A handle on a task, whether it is running or has ended. `Client.start` and `Client.task` return one."""

    def __init__(self, services: Services, handle: WorkflowHandle[Any, Any], url: str | None) -> None:
        self.id = handle.id
        self.url = url
        """The task's page in Temporal's UI, if the UI's address is known."""
        self.attached = False
        """Whether `start` found a task with this id, and so started nothing."""
        self.output_type: Any = Any
        """The type of the envelope's `output`."""
        self._services = services
        self._handle = handle

    async def result(self) -> Envelope[Output]:
        """Wait for the task to end, through any outage, and return its envelope. A failed task does not raise."""
        while True:
            try:
                envelope = await self.ending()
            except RPCError as error:
                if error.status not in AWAY:
                    raise explained(error, self.id) from error
                await asyncio.sleep(1)
            else:
                return (await self._whole(envelope)).typed(self.output_type)

    async def result_or_holds(self, known: Collection[str] = ()) -> Envelope[Output] | list[Hold]:
        """Wait until the task ends or needs a person.

        Returns its envelope, or the open holds whose ids are not in `known`.
        """
        ending, pause = asyncio.create_task(self.result()), 0.1
        try:
            while not (await asyncio.wait([ending], timeout=pause))[0]:
                with suppress(RetinueError):
                    if new := [hold for hold in await self.holds() if hold.hold_id not in known]:
                        return new
                pause = min(pause * 1.2, 2)
            return ending.result()
        finally:
            ending.cancel()

    async def stream(self) -> AsyncGenerator[StreamEvent]:
        """Yield the task's events until it ends.

        The answer's text arrives as it is written only if the task was started with `stream=True`. Each stream
        begins at the task's start. Leaving one early does not affect the task.
        """
        async with aclosing(follow(self._services, await self._followed())) as events:
            async for event in events:
                yield event

    async def _followed(self) -> Followed:
        with explaining(self.id):
            found = await self._handle.describe()
        return Followed(
            self.id, found.raw_info.first_run_id, team_of(found.task_queue), self.result, self.holds
        )

    async def holds(self) -> list[Hold]:
        """The task's open holds, its sub-teams' included, the oldest first."""
        with explaining(self.id):
            description = await self._handle.describe()
        below = [hold for child in await self._waiting_children(description) for hold in await child.holds()]
        return sorted([*await holds_of(description), *below], key=lambda hold: hold.opened_at)

    async def waits(self) -> list[Wait]:
        """The first 20 signals and times that the task and its sub-teams wait for. This needs no worker."""
        with explaining(self.id):
            description = await self._handle.describe()
        is_running = description.status == WorkflowExecutionStatus.RUNNING
        listed = await description.memo_value(WAITS_MEMO, None) if is_running else None
        return [Wait.model_validate(wait) for wait in listed or ()]

    async def signal(
        self, name: str, data: Any = None, *, id: str | None = None, key: str | int | None = None
    ) -> SignalReceipt:
        """Send a signal, with the data that a step waits for or will wait for.

        The task ignores a repeat of an `id`, or without an id, a repeat of the same data. With a `key`, only a step
        that waits with that key gets it. If the task refuses the signal, this raises a `RetinueError` with the
        reason.
        """
        with validating():
            signal = Signal.model_validate(
                {"name": name, "data": as_data(data), "id": id, "key": key}
            ).within_limits()
        return await send_signal(self._handle, signal)

    async def is_busy(self) -> bool:
        """Whether a worker is doing something for the task, or for a sub-team that also has a hold open."""
        if (await self.status()).busy:
            return True
        with explaining(self.id):
            children = await self._waiting_children(await self._handle.describe())
        return any([await child.is_busy() for child in children])

    async def awaits_worker(self, seconds: float = 5) -> bool:
        """Whether Temporal has had work for the task for this long, and no worker has taken it."""
        with explaining(self.id):
            found = (await self._handle.describe()).raw_description
        untaken = [it.scheduled_time for it in found.pending_activities if _is_untaken(it)]
        if (
            step := found.pending_workflow_task
        ).state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED:
            untaken.append(step.original_scheduled_time)
        is_running = found.workflow_execution_info.status == WorkflowExecutionStatus.RUNNING.value
        return is_running and any(time.time() - since.ToMilliseconds() / 1000 >= seconds for since in untaken)

    async def _waiting_children(self, description: WorkflowExecutionDescription) -> list["TaskHandle"]:
        temporal = await self._services.temporal()
        ids = await description.memo_value(WAITING_MEMO, None) or []
        return [TaskHandle(self._services, temporal.get_workflow_handle(id), None) for id in ids]

    async def status(self, *, timeout: float = 10) -> Progress:
        """The task's state, current steps and spend. This needs a worker."""
        with explaining(self.id):
            progress: Progress = await self._handle.query(
                "status", result_type=Progress, rpc_timeout=timedelta(seconds=timeout)
            )
        return progress

    async def input(self) -> Any:
        """The task's input as it was given, with no masking."""
        return (await self._first_request()).get("input")

    async def history(self) -> list[dict[str, str]]:
        """The earlier messages that the task was given, with no masking."""
        return list((await self._first_request()).get("history", ()))

    async def private(self) -> dict[str, Any]:
        """The values that the task was given as `private`. Only Temporal has them."""
        return dict((await self._first_request()).get("private", {}))

    async def _first_request(self) -> dict[str, Any]:
        temporal = await self._services.temporal()
        with explaining(self.id):
            first = (await self._handle.describe()).raw_description.workflow_execution_info.first_run_id
        return await self._request(temporal.get_workflow_handle(self.id, run_id=first))

    async def tenant(self) -> str:
        """The tenant that the task belongs to."""
        return str((await self._request(self._handle)).get("tenant", "default"))

    async def _request(self, run: WorkflowHandle[Any, Any]) -> dict[str, Any]:
        temporal = await self._services.temporal()
        with explaining(self.id):
            started = (
                await anext(run.fetch_history_events(page_size=1))
            ).workflow_execution_started_event_attributes
        if started.workflow_type.name != WORKFLOW_TYPE:
            raise NotFound(f"`{self.id}` is not a task")
        given = await temporal.data_converter.decode(started.input.payloads[:1])
        return given[0] if given and isinstance(given[0], dict) else {}

    async def is_running(self) -> bool:
        """Whether the task has not ended yet. A task that waits for a person counts as running."""
        with explaining(self.id):
            return (await self._handle.describe()).status == WorkflowExecutionStatus.RUNNING

    async def ended_at(self) -> datetime | None:
        """When the task ended, or None if it is still running."""
        with explaining(self.id):
            return (await self._handle.describe()).close_time

    async def team(self) -> str:
        """The name of the task's team."""
        with explaining(self.id):
            return team_of((await self._handle.describe()).task_queue)

    async def cancel(self) -> None:
        """Ask the task to stop. Calls in flight are cancelled and recorded, writes are undone, and `finally` runs."""
        with explaining(self.id):
            description = await self._handle.describe()
        if description.workflow_type != WORKFLOW_TYPE:
            raise NotFound(
                f"`{self.id}` is not a task, so it cannot be cancelled; `retinue tasks` lists the tasks"
            )
        if description.status != WorkflowExecutionStatus.RUNNING:
            raise Conflict(f"the task `{self.id}` has already ended")
        with explaining(self.id):
            await self._handle.cancel()

    async def await_outgoing(self) -> None:
        """Give the task's notices and messages a few seconds to go out, before the only worker stops."""
        temporal = await self._services.temporal()
        with suppress(RPCError, TimeoutError, WorkflowFailureError):
            async with asyncio.timeout(_NOTICE_SECONDS):
                for child in (await self._handle.describe()).raw_description.pending_children:
                    handle = temporal.get_workflow_handle(child.workflow_id)
                    if child.workflow_type_name in (NOTICE_TYPE, BROADCAST_TYPE):
                        await handle.result()
                    elif child.workflow_type_name == WORKFLOW_TYPE:
                        await TaskHandle(self._services, handle, None).await_outgoing()

    async def ending(self) -> Envelope:
        """Wait for the task's envelope, using only Temporal.

        Unlike `result`, this raises in an outage, and gives only a reference to a large result.
        """
        try:
            return Envelope.model_validate(await self._handle.result())
        except WorkflowFailureError as failure:
            cause = failure.cause
        if isinstance(cause, exceptions.ApplicationError) and cause.details:
            return Envelope.model_validate(cause.details[0])
        if isinstance(cause, exceptions.CancelledError):
            left = await (await self._handle.describe()).memo_value(OUTCOME_MEMO, None)
            return Envelope.model_validate(left or {"trace_id": self.id, "status": "cancelled"})
        code: Any = "timeout" if isinstance(cause, exceptions.TimeoutError) else "flow_failed"
        error = Error(code=code, message=f"Temporal ended the workflow: {cause}")
        return Envelope(trace_id=self.id, status="failed", error=error)

    async def _whole(self, result: Result) -> Result:
        """The envelope or the response with its data in full, if that is stored apart."""
        if not result.meta.stored:
            return result
        database, ref = await self._services.database(), result.data
        try:
            data = orjson.loads(await store.get(database, ref["stored"], ref.get("key")))
        except Failure as failure:
            raise NotFound(f"the result of `{self.id}` cannot be read: {failure}") from None
        except orjson.JSONDecodeError:
            raise NotFound(
                f"that result of `{self.id}` is encrypted, and its key is no longer kept"
            ) from None
        meta = result.meta.model_copy(update={"stored": False})
        return result.model_copy(update={"data": data, "meta": meta})


def _is_untaken(activity: PendingActivityInfo) -> bool:
    is_scheduled = activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    return is_scheduled and not activity.HasField("next_attempt_schedule_time")
