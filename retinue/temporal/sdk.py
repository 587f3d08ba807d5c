"""Every use of a private part of Temporal's SDK (1.38). A worker checks that they are there as it starts."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from temporalio import activity, common, workflow
from temporalio.api.common.v1 import Payloads
from temporalio.client import Client, WithStartWorkflowOperation, WorkflowUpdateHandle
from temporalio.converter import DataConverter
from temporalio.service import ServiceClient
from temporalio.worker import Worker, WorkflowInstanceDetails, _workflow_instance

from retinue.schemas.errors import RetinueError

_ALL_JOBS_AT_ONCE = "PROCESS_WORKFLOW_ACTIVATION_JOBS_AS_SINGLE_BATCH"


def check_private_parts(worker: Worker) -> None:
    """Without these, a reset could repeat a write and a query could leave a history that does not replay."""
    flags = getattr(_workflow_instance, "_WorkflowLogicFlag", None)
    needed = {
        _ALL_JOBS_AT_ONCE: hasattr(flags, _ALL_JOBS_AT_ONCE),
        "default_workflow_logic_flags": any(
            field.name == "default_workflow_logic_flags" for field in fields(WorkflowInstanceDetails)
        ),
        "request_workflow_eviction": hasattr(
            getattr(worker, "_bridge_worker", None), "request_workflow_eviction"
        ),
        "_workflow_handle": "_workflow_handle" in WithStartWorkflowOperation.__init__.__code__.co_names,
        "_known_outcome": "_known_outcome" in WorkflowUpdateHandle.__init__.__code__.co_names,
    }
    if missing := [name for name, is_there in needed.items() if not is_there]:
        raise RetinueError(
            f"temporalio {version('temporalio')} lacks `{missing[0]}`, which Retinue's promises rest on; "
            "install `temporalio>=1.38,<1.39`"
        )


def with_all_jobs_at_once(details: WorkflowInstanceDetails) -> WorkflowInstanceDetails:
    """The workflow then runs only once every job of a workflow task has been applied."""
    flag = getattr(_workflow_instance, "_WorkflowLogicFlag")[_ALL_JOBS_AT_ONCE]  # noqa: B009
    return replace(details, default_workflow_logic_flags=details.default_workflow_logic_flags | {flag})


def evict(worker: Worker, run_id: str) -> None:
    worker._bridge_worker.request_workflow_eviction(run_id)


def ignore_failed_start(operation: WithStartWorkflowOperation[Any, Any]) -> None:
    """The SDK puts a failed start's error in a future too, and asyncio would log that nobody read it."""
    operation._workflow_handle.add_done_callback(lambda start: start.cancelled() or start.exception())


def has_ended(update: WorkflowUpdateHandle[Any]) -> bool:
    """Whether an update's outcome came with its start. A validator's refusal does, and raises nothing there."""
    return update._known_outcome is not None


# The rest serves the simulator, which stands in for the SDK's core and for the server.


def workflow_type_of(workflow_class: type) -> str | None:
    """The name under which Temporal knows a workflow's class, or None if the workflow is dynamic."""
    return workflow._Definition.must_from_class(workflow_class).name


def signature_of(function: Callable[..., Any]) -> tuple[str, list[type]]:
    """An activity's name, and the types of its arguments."""
    definition = activity._Definition.must_from_callable(function)
    return str(definition.name), definition.arg_types or []


def instance_details(
    workflow_class: type, info: workflow.Info, seed: int, converter: DataConverter
) -> WorkflowInstanceDetails:
    return WorkflowInstanceDetails(
        payload_converter_factory=converter._new_payload_converter,
        failure_converter_class=converter.failure_converter_class,
        interceptor_classes=[],
        defn=workflow._Definition.must_from_class(workflow_class),
        info=info,
        randomness_seed=seed,
        extern_functions={"__temporal_assert_local_activity_valid": lambda _name: None},
        disable_eager_activity_execution=True,
        worker_level_failure_exception_types=[],
        patch_activation_callback=None,
        last_completion_result=Payloads(),
        last_failure=None,
    )


class ActivityContext:
    """What `temporalio.activity` tells one attempt at an activity.

    The SDK's `ActivityEnvironment` does the same, but with an asyncio task of its own for each attempt.
    """

    _NO_SHUTDOWN = common._CompositeEvent(threading.Event(), None)

    def __init__(
        self, client: Client, info: Callable[[], activity.Info], on_heartbeat: Callable[..., None]
    ) -> None:
        self._context = activity._Context(
            info=info,
            heartbeat=on_heartbeat,
            cancelled_event=common._CompositeEvent(threading.Event(), asyncio.Event()),
            worker_shutdown_event=self._NO_SHUTDOWN,
            shield_thread_cancel_exception=None,
            payload_converter_class_or_instance=client.data_converter.payload_converter,
            runtime_metric_meter=common.MetricMeter.noop,
            client=client,
            cancellation_details=activity._ActivityCancellationDetailsHolder(),
        )

    def enter(self) -> None:
        """Make it the context of the current asyncio task, and of those that this one starts."""
        activity._Context.set(self._context)

    def note_cancellation(self, details: activity.ActivityCancellationDetails) -> None:
        self._context.cancellation_details.details = details
        self._context.cancelled_event.set()


def restore_running_loop(loop: asyncio.AbstractEventLoop) -> None:
    """An activation leaves its thread with no running loop, since a real worker gives it a thread of its own."""
    asyncio._set_running_loop(loop)


class LocalService(ServiceClient):
    """Answers a client's requests in this process, each with the method that has the request's name."""

    @property
    def worker_service_client(self) -> Any:
        raise NotImplementedError("a real worker cannot poll the simulator")

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        pass

    def update_api_key(self, api_key: str | None) -> None:
        pass

    async def answer(self, name: str, request: Any, timeout: timedelta | None) -> Any:
        raise NotImplementedError

    async def _rpc_call(self, rpc: str, req: Any, resp_type: Any, **options: Any) -> Any:
        return await self.answer(rpc, req, options["timeout"])
