"""The simulated server's API, so that Temporal's own client can be used against it."""

import asyncio
import re
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from google.protobuf.any_pb2 import Any as AnyMessage
from temporalio.api.common.v1 import GrpcStatus, Memo, Payloads, WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, WorkflowIdConflictPolicy
from temporalio.api.enums.v1 import UpdateWorkflowExecutionLifecycleStage as Stage
from temporalio.api.errordetails.v1 import WorkflowExecutionAlreadyStartedFailure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.bridge.proto import workflow_activation as jobs
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.service import ConnectConfig, RPCError, RPCStatusCode

from retinue.simulator import commands
from retinue.simulator.runs import Run, Update
from retinue.simulator.server import Server
from retinue.temporal import sdk

_UPDATES_IN_FLIGHT = 10
_UPDATES_PER_RUN = 2000
_COMPLETED = Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED


class Service(sdk.LocalService):
    def __init__(self, server: Server) -> None:
        super().__init__(ConnectConfig(target_host="simulator", identity="simulator"))
        self._server = server

    async def answer(self, name: str, request: Any, timeout: timedelta | None) -> Any:
        if (method := getattr(self, f"_{name}", None)) is None:
            raise _error(RPCStatusCode.UNIMPLEMENTED, f"the simulator has no `{name}`; use the real services")
        try:
            async with asyncio.timeout(timeout.total_seconds()) if timeout else nullcontext():
                await asyncio.sleep(self._server.latency())
                return await method(request)
        except TimeoutError:
            raise _error(RPCStatusCode.DEADLINE_EXCEEDED, "the deadline has passed") from None

    async def _record_activity_task_heartbeat(
        self, request: api.RecordActivityTaskHeartbeatRequest
    ) -> api.RecordActivityTaskHeartbeatResponse:
        if (activity := self._server.attempts.get(request.task_token)) is None:
            raise _error(RPCStatusCode.NOT_FOUND, "the activity has timed out, or its workflow has closed")
        return api.RecordActivityTaskHeartbeatResponse(cancel_requested=activity.take_heartbeat())

    async def _start_workflow_execution(
        self, request: api.StartWorkflowExecutionRequest
    ) -> api.StartWorkflowExecutionResponse:
        existing = self._server.find(request.workflow_id)
        if commands.may_start(existing, request.workflow_id_reuse_policy):
            what = request.workflow_id, request.workflow_type.name, request.task_queue.name
            run = self._server.start(*what, request.input.payloads, request.memo.fields)
            return api.StartWorkflowExecutionResponse(run_id=run.run_id, started=True)
        assert existing is not None
        if (
            request.workflow_id_conflict_policy
            == WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING
        ):
            return api.StartWorkflowExecutionResponse(run_id=existing.run_id)
        detail = AnyMessage()
        detail.Pack(WorkflowExecutionAlreadyStartedFailure(run_id=existing.run_id))
        status = GrpcStatus(details=[detail]).SerializeToString()
        raise RPCError("the workflow has been started already", RPCStatusCode.ALREADY_EXISTS, status)

    async def _signal_workflow_execution(
        self, request: api.SignalWorkflowExecutionRequest
    ) -> api.SignalWorkflowExecutionResponse:
        run, server = self._running(request.workflow_execution), self._server
        for _ in range(1 + (server.dice.random() < server.conditions.repeat_rate)):
            server.signal(run, request.signal_name, request.input.payloads)
        return api.SignalWorkflowExecutionResponse()

    async def _request_cancel_workflow_execution(
        self, request: api.RequestCancelWorkflowExecutionRequest
    ) -> api.RequestCancelWorkflowExecutionResponse:
        self._server.request_cancel(self._found(request.workflow_execution))
        return api.RequestCancelWorkflowExecutionResponse()

    async def _terminate_workflow_execution(
        self, request: api.TerminateWorkflowExecutionRequest
    ) -> api.TerminateWorkflowExecutionResponse:
        commands.terminate(self._server, self._running(request.workflow_execution))
        return api.TerminateWorkflowExecutionResponse()

    async def _query_workflow(self, request: api.QueryWorkflowRequest) -> api.QueryWorkflowResponse:
        run, query = self._found(request.execution), request.query
        job = jobs.QueryWorkflow(
            query_id="query", query_type=query.query_type, arguments=query.query_args.payloads
        )
        run.queries.append((Job(query_workflow=job), answered := self._server.loop.create_future()))
        self._server.wake(run)
        if (result := await answered).HasField("failed"):
            raise _error(RPCStatusCode.INVALID_ARGUMENT, result.failed.message)
        return api.QueryWorkflowResponse(query_result=Payloads(payloads=[result.succeeded.response]))

    async def _update_workflow_execution(
        self, request: api.UpdateWorkflowExecutionRequest
    ) -> api.UpdateWorkflowExecutionResponse:
        """A reply without a stage makes the client ask again."""
        id, given = request.request.meta.update_id, request.request.input
        run = self._found(request.workflow_execution)
        if id not in run.updates or not (run.is_running or run.updates[id].outcome):
            run = self._running(request.workflow_execution)
            if sum(update.outcome is None for update in run.updates.values()) >= _UPDATES_IN_FLIGHT:
                raise _error(RPCStatusCode.RESOURCE_EXHAUSTED, "too many updates are in flight")
            if len(run.updates) >= _UPDATES_PER_RUN:
                raise _error(RPCStatusCode.FAILED_PRECONDITION, "the run has had too many updates")
            job = jobs.DoUpdate(
                id=id, protocol_instance_id=id, name=given.name, input=given.args.payloads, run_validator=True
            )
            run.updates[id] = Update(Job(do_update=job))
            self._server.deliver(run, run.updates[id].job)
        update, response = run.updates[id], api.UpdateWorkflowExecutionResponse()
        await update.is_accepted.wait()
        if update.outcome is None and not run.is_running:
            return response
        response.update_ref.workflow_execution.run_id = run.run_id
        response.stage = Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_ACCEPTED
        if update.outcome is not None:
            response.stage = _COMPLETED
            response.outcome.CopyFrom(update.outcome)
        return response

    async def _poll_workflow_execution_update(
        self, request: api.PollWorkflowExecutionUpdateRequest
    ) -> api.PollWorkflowExecutionUpdateResponse:
        update = self._found(request.update_ref.workflow_execution).updates[request.update_ref.update_id]
        await update.has_ended.wait()
        return api.PollWorkflowExecutionUpdateResponse(outcome=update.outcome, stage=_COMPLETED)

    async def _execute_multi_operation(
        self, request: api.ExecuteMultiOperationRequest
    ) -> api.ExecuteMultiOperationResponse:
        response = api.ExecuteMultiOperationResponse()
        started = await self._start_workflow_execution(request.operations[0].start_workflow)
        response.responses.add().start_workflow.CopyFrom(started)
        updated = await self._update_workflow_execution(request.operations[1].update_workflow)
        response.responses.add().update_workflow.CopyFrom(updated)
        return response

    async def _describe_workflow_execution(
        self, request: api.DescribeWorkflowExecutionRequest
    ) -> api.DescribeWorkflowExecutionResponse:
        run = self._found(request.execution)
        response = api.DescribeWorkflowExecutionResponse(workflow_execution_info=_described(run))
        for child in run.children.values():
            response.pending_children.add(
                workflow_id=child.workflow_id, workflow_type_name=child.workflow_type
            )
        return response

    async def _list_workflow_executions(
        self, request: api.ListWorkflowExecutionsRequest
    ) -> api.ListWorkflowExecutionsResponse:
        """It reads only the queries that Retinue makes: equalities, joined by AND."""
        wanted = dict(re.findall(r"(\w+) = '([^']*)'", request.query)).items()
        found = [
            run
            for run in self._server.runs.values()
            if wanted
            <= {
                "WorkflowType": run.start.workflow_type,
                "TaskQueue": run.queue,
                "ExecutionStatus": "Running" if run.is_running else "",
            }.items()
        ]
        return api.ListWorkflowExecutionsResponse(executions=map(_described, found))

    async def _get_workflow_execution_history(
        self, request: api.GetWorkflowExecutionHistoryRequest
    ) -> api.GetWorkflowExecutionHistoryResponse:
        """It has only a run's first and last events."""
        run, response = self._found(request.execution), api.GetWorkflowExecutionHistoryResponse()
        if request.history_event_filter_type == HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT:
            await run.has_closed.wait()
            assert run.last_event is not None
            response.history.events.append(run.last_event)
        elif request.maximum_page_size == 1:
            response.history.events.append(_first_event(run))
        else:
            raise _error(RPCStatusCode.UNIMPLEMENTED, "the simulator has no histories; use the real services")
        return response

    async def _describe_task_queue(
        self, request: api.DescribeTaskQueueRequest
    ) -> api.DescribeTaskQueueResponse:
        response = api.DescribeTaskQueueResponse()
        for _ in self._server.workers(request.task_queue.name):
            response.pollers.add()
        return response

    def _found(self, named: WorkflowExecution) -> Run:
        if (run := self._server.find(named.workflow_id, named.run_id)) is None:
            raise _error(RPCStatusCode.NOT_FOUND, f"workflow not found for ID: {named.workflow_id}")
        return run

    def _running(self, named: WorkflowExecution) -> Run:
        if not (run := self._found(named)).is_running:
            raise _error(RPCStatusCode.NOT_FOUND, "workflow execution already completed")
        return run


def _described(run: Run) -> WorkflowExecutionInfo:
    info = WorkflowExecutionInfo(
        execution=WorkflowExecution(workflow_id=run.id, run_id=run.run_id),
        start_time=run.start.start_time,
        status=run.status,
        memo=Memo(fields=run.memo),
        task_queue=run.queue,
        first_run_id=run.start.first_execution_run_id,
    )
    info.type.name = run.start.workflow_type
    return info


def _first_event(run: Run) -> HistoryEvent:
    event = HistoryEvent()
    started = event.workflow_execution_started_event_attributes
    started.workflow_type.name = run.start.workflow_type
    started.input.payloads.extend(run.start.arguments)
    return event


def _error(status: RPCStatusCode, message: str) -> RPCError:
    return RPCError(message, status, b"")
