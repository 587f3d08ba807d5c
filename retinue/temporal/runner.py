"""Runs a team's workflows, with two corrections to Temporal's SDK (1.38).

By default the SDK lets a workflow act on signals and updates before it applies the rest of a workflow task.
A task that has been reset would then act on an approval, which Temporal sends again, before it learns of the
reset, and so repeat a write. A flag makes the SDK apply everything first. Histories record the flag, so any
replayer follows it.

To answer a query, a worker replays the whole history, even events that no workflow task has covered yet.
The SDK then keeps that workflow cached, and gives it the rest of the next workflow task
separately. A later replay gives it both at once, in another order, and fails. It happens when a hold is
answered just after a worker has died. So a workflow that was replayed for a query is dropped from the cache.
"""

from collections.abc import Callable
from typing import Any

from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkflowInstance, WorkflowInstanceDetails

from retinue.temporal import sdk


class Runner(UnsandboxedWorkflowRunner):
    def __init__(self, worker: Callable[[], Worker], on_cancel: Callable[[str], None]) -> None:
        """`on_cancel` is given the id of a run that asks to cancel an activity."""
        self._worker, self._on_cancel = worker, on_cancel

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(sdk.with_all_jobs_at_once(det))
        activate, has_replayed = instance.activate, False

        def watched(act: Any) -> Any:
            nonlocal has_replayed
            if not any(job.HasField("query_workflow") for job in act.jobs):
                has_replayed = act.is_replaying
            elif has_replayed:
                sdk.evict(self._worker(), act.run_id)
            completion = activate(act)
            if any(command.HasField("request_cancel_activity") for command in completion.successful.commands):
                self._on_cancel(act.run_id)
            return completion

        instance.activate = watched  # type: ignore[method-assign]
        return instance
