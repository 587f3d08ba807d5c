"""What the simulated server knows of one run of a workflow."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from temporalio import workflow
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.update.v1 import Outcome
from temporalio.bridge.proto.workflow_activation import InitializeWorkflow
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.bridge.proto.workflow_commands import QueryResult, StartChildWorkflowExecution
from temporalio.common import Priority, TypedSearchAttributes

from retinue.simulator.history import History
from retinue.simulator.workers import Activity, Worker

NAMESPACE = "default"


@dataclass(frozen=True)
class Parent:
    run: "Run"
    command: StartChildWorkflowExecution


@dataclass
class Update:
    job: Job
    is_accepted: asyncio.Event = field(default_factory=asyncio.Event)
    """Also set when the update is refused."""
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Outcome | None = None

    def end(self, result: Payload | Failure) -> None:
        is_failure = isinstance(result, Failure)
        self.outcome = Outcome(failure=result) if is_failure else Outcome(success=Payloads(payloads=[result]))  # type: ignore[arg-type, list-item]
        self.is_accepted.set()
        self.has_ended.set()


@dataclass(eq=False)
class Run:
    start: InitializeWorkflow
    run_id: str
    queue: str
    parent: Parent | None
    memo: dict[str, Payload]

    history: History | None = None
    """None until a worker has taken its first workflow task."""
    worker: Worker | None = None
    """The worker that has this run in its cache."""
    jobs: list[Job] = field(default_factory=list)
    queries: list[tuple[Job, asyncio.Future[QueryResult]]] = field(default_factory=list)
    is_scheduled: bool = False
    local_activities: int = 0
    is_cancel_requested: bool = False

    timers: dict[int, asyncio.TimerHandle] = field(default_factory=dict)
    activities: dict[int, Activity] = field(default_factory=dict)
    children: dict[int, StartChildWorkflowExecution] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)

    status: Status.ValueType = Status.WORKFLOW_EXECUTION_STATUS_RUNNING
    last_event: HistoryEvent | None = None
    """The event that closed it."""
    has_closed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.start.workflow_id

    @property
    def is_running(self) -> bool:
        return self.last_event is None

    def info(self, now: float) -> workflow.Info:
        start, above = self.start, self.parent and self.parent.run
        return workflow.Info(
            attempt=1,
            continued_run_id=start.continued_from_execution_run_id or None,
            cron_schedule=None,
            execution_timeout=None,
            first_execution_run_id=start.first_execution_run_id,
            headers={},
            namespace=NAMESPACE,
            original_execution_run_id=start.original_execution_run_id,
            parent=workflow.ParentInfo(NAMESPACE, above.run_id, above.id) if above else None,
            root=None,
            priority=Priority.default,
            raw_memo={},
            retry_policy=None,
            run_id=self.run_id,
            run_timeout=None,
            search_attributes={},
            start_time=datetime.fromtimestamp(now, UTC),
            task_queue=self.queue,
            task_timeout=timedelta(seconds=10),
            typed_search_attributes=TypedSearchAttributes.empty,
            workflow_id=self.id,
            workflow_start_time=start.start_time.ToDatetime(UTC),
            workflow_type=start.workflow_type,
        )
