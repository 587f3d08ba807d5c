"""A step's beginning and end: the events that they record, and the anchors that they leave."""

from typing import cast

from temporalio import workflow

from retinue.schemas.envelope import Envelope, Error, Meta, Status
from retinue.schemas.ledger.facts import StepEnded, StepStarted
from retinue.schemas.payloads.fork import Reuse
from retinue.schemas.team_file.contract import Dispatch
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    RunStep,
    Step,
    SupervisorStep,
    TeamStep,
    ToolStep,
)
from retinue.schemas.values.value import NONE, Value
from retinue.workflows.agent import roles
from retinue.workflows.context import history
from retinue.workflows.holds.holds import withdraw
from retinue.workflows.memory import anchors
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.scope import Scope


def begin(step: Step, scope: Scope, args: Value, dispatch: Dispatch | None = None) -> Frame:
    facts = StepStarted(kind=step.kind)
    if isinstance(step, AgentStep) and step.sender:
        facts["sender"] = step.sender
    if dispatch:
        facts["dispatch"] = dispatch.id
    # Only an agent is sent a message. What a tool is given and returns is in its call's own event.
    scope.record("step_started", facts, {"input": args.shown} if scope.agent else None)
    return Frame(args=args, dispatch=dispatch, started_at=workflow.now())


def end(
    step: Step,
    scope: Scope,
    frame: Frame | None,
    status: Status,
    result: Value = NONE,
    error: Error | None = None,
    reused: str = "",
) -> None:
    scope.run.working.pop(scope.path, None)
    withdraw(scope)
    frame = frame or begin(step, scope, NONE)
    if isinstance(frame.progress, Turn):
        history.end_turn(scope, frame.progress, result if status == "success" else None)
    if status == "success" and isinstance(step, AgentStep):
        roles.apply_answer(step, scope, result)
    elif (
        status == "success"
        and isinstance(step, ToolStep | TeamStep | SupervisorStep | RunStep)
        and scope.state.has_anchors
    ):
        is_data = isinstance(step, ToolStep)
        anchor = anchors.add(scope, "DATA" if is_data else "EVENT", step.subject, result, step.subject)
        if scope.state.conversation is not None:
            scope.state.conversation.note_answer(anchor)
    meta = Meta.of(frame.spend, (workflow.now() - frame.started_at).total_seconds())
    envelope = Envelope(
        trace_id=scope.state.chain.trace_id, status=status, data=result.shown, error=error, meta=meta
    )
    others = {name: scope.names[name] for name in step.names[1:] if name in scope.names}
    facts = cast(StepEnded, {"kind": step.kind, "subject": step.identity, **envelope.facts})
    if isinstance(step, Assignment) and step.receiver:
        facts["receiver"] = step.receiver
    if isinstance(step, Assignment) and step.is_internal and scope.state.revision > 1:
        facts["internal"] = True
    if stored := [name for name, value in ({step.id: result} | others).items() if value.ref]:
        facts["stored"] = stored
    if reused:
        facts["reused"] = reused
    # A fork needs the result of each step that has none inside it. A tool's is in its call's event.
    payload = envelope.model_dump() if scope.agent else None
    if not (
        payload or any(step.bodies()) or status != "success" or (isinstance(step, ToolStep) and not reused)
    ):
        payload = {"data": result.shown, "names": {name: value.shown for name, value in others.items()}}
    scope.record("step_ended", facts, payload)


def reuse_result(step: Step, scope: Scope, frame: Frame, reuse: Reuse) -> Value:
    """End a step of a fork with the result that it had in the original task."""
    state = scope.state
    state.note_use("live")
    scope.names.update(reuse.names)
    scope.learn_from(
        step.id,
        reuse.result,
        is_secret=isinstance(step, ToolStep) and scope.definition.tools[step.tool].sensitive,
    )
    if isinstance(step, ApprovalStep):
        state.note_reused_approval(reuse.result.data["hold_id"])
    end(step, scope, frame, "success", reuse.result, reused="edited" if reuse.edited else "reused")
    return reuse.result
