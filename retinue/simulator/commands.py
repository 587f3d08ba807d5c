"""Carries out a workflow's commands: timers, activities, children, signals, memos, updates and its end."""

from functools import partial
from typing import TYPE_CHECKING, Any

from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.bridge.proto import child_workflow
from temporalio.bridge.proto import workflow_activation as jobs
from temporalio.bridge.proto import workflow_commands as kinds
from temporalio.bridge.proto.activity_result import ActivityResolution
from temporalio.bridge.proto.child_workflow import ChildWorkflowResult, ParentClosePolicy
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.bridge.proto.workflow_commands import WorkflowCommand as Command

from retinue.simulator.runs import Parent, Run
from retinue.simulator.workers import Activity

if TYPE_CHECKING:
    from retinue.simulator.server import Server

_ENDINGS = (
    *("complete_workflow_execution", "fail_workflow_execution"),
    *("cancel_workflow_execution", "continue_as_new_workflow_execution"),
)


def carry_out(server: "Server", run: Run, commands: list[Command]) -> None:
    """Carry out one activation's commands. The end of a workflow goes last, as in the SDK's core."""
    handlers = _Commands(server, run)
    if any(map(_is_ending, commands)) and any(
        command.schedule_activity.activity_type in ("call_model", "relay_model", "call_tool")
        for command in commands
    ):
        server.stalled.append(f"`{run.id}` has started a call as its run closed, so no run would record it")
    for command in sorted(commands, key=_is_ending):
        kind = str(command.WhichOneof("variant"))
        getattr(handlers, kind)(getattr(command, kind))


def _is_ending(command: Command) -> bool:
    return command.WhichOneof("variant") in _ENDINGS


def may_start(existing: Run | None, policy: WorkflowIdReusePolicy.ValueType) -> bool:
    is_once = policy == WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE
    return existing is None or not (existing.is_running or is_once)


def terminate(server: "Server", run: Run, *, is_reset: bool = False) -> None:
    event = HistoryEvent(workflow_execution_terminated_event_attributes={})  # type: ignore[arg-type]
    failure = _of_child(run, Failure(message="terminated", terminated_failure_info={}))  # type: ignore[arg-type]
    result = None if is_reset else ChildWorkflowResult(failed=child_workflow.Failure(failure=failure))
    _close(server, run, Status.WORKFLOW_EXECUTION_STATUS_TERMINATED, event, result)


def drop_pending(run: Run) -> None:
    for timer in run.timers.values():
        timer.cancel()
    for activity in run.activities.values():
        activity.forget()
    run.timers, run.activities, run.jobs = {}, {}, []


class _Commands:
    """Each method is named after the command that it carries out."""

    def __init__(self, server: "Server", run: Run) -> None:
        self._server, self._run = server, run

    def start_timer(self, command: kinds.StartTimer, elapsed_seconds: float = 0) -> None:
        def fire() -> None:
            del self._run.timers[command.seq]
            self._deliver(fire_timer=jobs.FireTimer(seq=command.seq))

        seconds = command.start_to_fire_timeout.ToNanoseconds() / 1e9 - elapsed_seconds
        # Temporal never fires a timer early, even by the rounding of a float.
        self._run.timers[command.seq] = self._server.later(fire, seconds + 1e-3)

    def cancel_timer(self, command: kinds.CancelTimer) -> None:
        if timer := self._run.timers.pop(command.seq, None):
            timer.cancel()

    def schedule_activity(self, command: kinds.ScheduleActivity) -> None:
        def end(result: ActivityResolution) -> None:
            del run.activities[command.seq]
            self._deliver(resolve_activity=jobs.ResolveActivity(seq=command.seq, result=result))

        run = self._run
        place = command.task_queue or run.queue, run.id, run.run_id
        run.activities[command.seq] = Activity(self._server, command, place, end)
        run.activities[command.seq].schedule()

    def request_cancel_activity(self, command: kinds.RequestCancelActivity) -> None:
        if activity := self._run.activities.get(command.seq):
            activity.cancel()

    def schedule_local_activity(self, command: kinds.ScheduleLocalActivity) -> None:
        def end(result: ActivityResolution) -> None:
            job = Job(resolve_activity=jobs.ResolveActivity(seq=command.seq, result=result, is_local=True))
            server.loop.call_soon(server.go_on_after_local_activity, run, job, context=server.context)

        server, run = self._server, self._run
        assert run.worker is not None
        run.local_activities += 1
        Activity(server, command, (run.queue, run.id, run.run_id), end).run_on(run.worker)

    def start_child_workflow_execution(self, command: kinds.StartChildWorkflowExecution) -> None:
        server, run, started = (
            self._server,
            self._run,
            jobs.ResolveChildWorkflowExecutionStart(seq=command.seq),
        )
        if may_start(server.find(command.workflow_id), command.workflow_id_reuse_policy):
            queue, parent = command.task_queue or run.queue, Parent(run, command)
            child = server.start(
                command.workflow_id, command.workflow_type, queue, command.input, command.memo, parent
            )
            run.children[command.seq], started.succeeded.run_id = command, child.run_id
        else:
            started.failed.workflow_id, started.failed.workflow_type = (
                command.workflow_id,
                command.workflow_type,
            )
            started.failed.cause = child_workflow.StartChildWorkflowExecutionFailedCause.Value(
                "START_CHILD_WORKFLOW_EXECUTION_FAILED_CAUSE_WORKFLOW_ALREADY_EXISTS"
            )
        self._deliver(resolve_child_workflow_execution_start=started)

    def cancel_child_workflow_execution(self, command: kinds.CancelChildWorkflowExecution) -> None:
        if started := self._run.children.get(command.child_workflow_seq):
            self._server.later(lambda: self._server.request_cancel(self._server.newest[started.workflow_id]))

    def signal_external_workflow_execution(self, command: kinds.SignalExternalWorkflowExecution) -> None:
        """Temporal keeps no order among the signals that one workflow has in flight."""

        def send() -> None:
            named, resolved = command.workflow_execution, jobs.ResolveSignalExternalWorkflow(seq=command.seq)
            target = self._server.find(command.child_workflow_id or named.workflow_id, named.run_id)
            if target is not None and target.is_running:
                self._server.signal(target, command.signal_name, command.args)
            else:
                resolved.failure.CopyFrom(
                    _failure("the workflow was not found", "ExternalWorkflowExecutionNotFound")
                )
            self._deliver(resolve_signal_external_workflow=resolved)

        self._server.later(send)

    def modify_workflow_properties(self, command: kinds.ModifyWorkflowProperties) -> None:
        for key, payload in sorted(command.upserted_memo.fields.items()):
            if payload.metadata["encoding"] == b"binary/null":
                self._run.memo.pop(key, None)
            else:
                self._run.memo[key] = payload
                for listener in self._server.on_memo:
                    listener(self._run, key)

    def update_response(self, command: kinds.UpdateResponse) -> None:
        update = self._run.updates[command.protocol_instance_id]
        if command.HasField("accepted"):
            update.is_accepted.set()
            return
        if not update.is_accepted.is_set():
            del self._run.updates[command.protocol_instance_id]
        update.end(command.completed if command.HasField("completed") else command.rejected)

    def set_patch_marker(self, command: kinds.SetPatchMarker) -> None:
        """Nothing is left to do: `History` tells a replay of the patch."""

    def complete_workflow_execution(self, command: kinds.CompleteWorkflowExecution) -> None:
        event = HistoryEvent()
        event.workflow_execution_completed_event_attributes.result.CopyFrom(
            Payloads(payloads=[command.result])
        )
        result = ChildWorkflowResult(completed=child_workflow.Success(result=command.result))
        _close(self._server, self._run, Status.WORKFLOW_EXECUTION_STATUS_COMPLETED, event, result)

    def fail_workflow_execution(self, command: kinds.FailWorkflowExecution) -> None:
        event = HistoryEvent()
        event.workflow_execution_failed_event_attributes.failure.CopyFrom(command.failure)
        result = ChildWorkflowResult(
            failed=child_workflow.Failure(failure=_of_child(self._run, command.failure))
        )
        _close(self._server, self._run, Status.WORKFLOW_EXECUTION_STATUS_FAILED, event, result)

    def cancel_workflow_execution(self, command: kinds.CancelWorkflowExecution) -> None:
        event, cause = HistoryEvent(), Failure(message="cancelled")
        event.workflow_execution_canceled_event_attributes.SetInParent()
        cause.canceled_failure_info.SetInParent()
        result = ChildWorkflowResult(
            cancelled=child_workflow.Cancellation(failure=_of_child(self._run, cause))
        )
        _close(self._server, self._run, Status.WORKFLOW_EXECUTION_STATUS_CANCELED, event, result)

    def continue_as_new_workflow_execution(self, command: kinds.ContinueAsNewWorkflowExecution) -> None:
        server, run, event = self._server, self._run, HistoryEvent()
        # Real Temporal lets no run close before it has seen these. They can only have come during a local activity.
        unseen = [job for job in run.jobs if job.HasField("signal_workflow")]
        had_unseen_cancel = any(job.HasField("cancel_workflow") for job in run.jobs)
        memo = command.memo or run.start.memo.fields
        following = server.start(
            run.id, run.start.workflow_type, run.queue, command.arguments, memo, run.parent, run
        )
        following.jobs += unseen
        if had_unseen_cancel:
            server.request_cancel(following)
        event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id = following.run_id
        _close(server, run, Status.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW, event, None)

    def _deliver(self, **job: Any) -> None:
        self._server.deliver(self._run, Job(**job))


def resume(server: "Server", run: Run, command: Command, elapsed_seconds: float) -> None:
    """After a reset, go on with a timer or an activity that the history has begun."""
    if command.HasField("start_timer"):
        _Commands(server, run).start_timer(command.start_timer, elapsed_seconds)
    else:
        _Commands(server, run).schedule_activity(command.schedule_activity)


def _close(
    server: "Server",
    run: Run,
    status: Status.ValueType,
    event: HistoryEvent,
    result: ChildWorkflowResult | None,
) -> None:
    run.status, run.last_event = status, event
    drop_pending(run)
    run.has_closed.set()
    for update in run.updates.values():
        if update.is_accepted.is_set() and update.outcome is None:
            update.end(
                _failure("the workflow closed before the update ended", "AcceptedUpdateCompletedWorkflow")
            )
        # Its sender then sends it again, to the next run if there is one.
        update.is_accepted.set()
    for child in run.children.values():
        if child.parent_close_policy != ParentClosePolicy.PARENT_CLOSE_POLICY_ABANDON:
            server.later(lambda id=child.workflow_id: server.request_cancel(server.newest[id]))  # type: ignore[misc]
    if run.parent is not None and result is not None:
        above, seq = run.parent.run, run.parent.command.seq
        job = Job(resolve_child_workflow_execution=jobs.ResolveChildWorkflowExecution(seq=seq, result=result))
        del above.children[seq]
        server.later(partial(server.deliver, above, job))


def _failure(message: str, type_name: str) -> Failure:
    failure = Failure(message=message)
    failure.application_failure_info.type = type_name
    return failure


def _of_child(child: Run, cause: Failure) -> Failure:
    failure = Failure(message="the child workflow failed", cause=cause)
    failure.child_workflow_execution_failure_info.workflow_execution.workflow_id = child.id
    return failure
