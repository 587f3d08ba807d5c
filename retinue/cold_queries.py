"""Keeps a query from spoiling a history.

To answer a query, a worker replays the whole history, even events that no workflow task has covered yet.
Temporal's SDK (1.38) then keeps that workflow cached, and gives it the rest of the next workflow task
separately. A later replay gives it both at once, in another order, and fails. It happens when a hold is
answered just after a worker has died. So a workflow that was replayed for a query is dropped from the cache.
"""

from collections.abc import Callable
from typing import Any

from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkflowInstance, WorkflowInstanceDetails


class ForgetfulRunner(UnsandboxedWorkflowRunner):
    def __init__(self, worker: Callable[[], Worker]) -> None:
        self._worker = worker

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        activate, has_replayed = instance.activate, False

        def watched(act: Any) -> Any:
            nonlocal has_replayed
            if not any(job.HasField("query_workflow") for job in act.jobs):
                has_replayed = act.is_replaying
            elif has_replayed:
                self._worker()._bridge_worker.request_workflow_eviction(act.run_id)
            return activate(act)

        instance.activate = watched  # type: ignore[method-assign]
        return instance
