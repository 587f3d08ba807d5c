"""Keeps a task that was reset, and the run that it abandoned, from getting in each other's way."""

from dataclasses import replace

from temporalio import workflow

from retinue.schemas.payloads.calls import RunId
from retinue.workflows.holds import holds
from retinue.workflows.state.scope import Scope, Stopped

_STEP = "(reset)"


def ancestors_of(scope: Scope) -> list[RunId]:
    """The runs above a sub-team. It starts no write unless they all still run."""
    context, parent = scope.state.parent, workflow.info().parent
    if context is None or parent is None or scope.state.revision == 1:
        return []
    return [*context.ancestors, RunId(workflow_id=parent.workflow_id, run_id=parent.run_id)]


def must_confirm(scope: Scope) -> bool:
    """Whether the next write would build on others that the abandoned run may have undone."""
    state = scope.state
    is_unconfirmed = state.was_reset and state.reset_confirmed_in != state.chain.chain_id
    is_building = state.outcome is None and not (scope.is_undo or state.mode.is_dry)
    return is_unconfirmed and is_building and scope.definition.has_undo


async def confirm(scope: Scope) -> None:
    """Ask a person, once for each reset and for all of the task's branches."""
    run, state = scope.run, scope.state
    path = f"{state.parent.path}/{_STEP}" if state.parent else _STEP
    asking = replace(scope, step=_STEP, path=path, agent="")
    while must_confirm(scope):
        if scope.stopped:
            raise Stopped
        if run.confirming:
            await scope.wait(lambda: not run.confirming)
            continue
        if asking.hold is None:
            advice = [
                f"`retinue trace {state.chain.trace_id}` shows what that run did.",
                "Approve if it undid nothing. If it undid something, reject, and start a new task.",
            ]
            headline = (
                "The workflow was reset, and the run before may have undone writes. May the task go on?"
            )
            holds.open_hold(
                asking, "approval", headline, {"What to do": advice}, subject=state.chain.chain_id
            )
        assert asking.hold is not None
        asked_in, run.confirming = asking.hold.subject, True
        try:
            await holds.await_decision(asking)
        finally:
            run.confirming = False
        state.reset_confirmed_in = asked_in
