"""Enforces the deadline of a whole task, which includes the time that it spends waiting."""

from datetime import timedelta

from temporalio import workflow

from retinue.schemas.errors import Failure
from retinue.workflows.shared.notices import notify
from retinue.workflows.state.scope import Scope

_NOTICE_AT = 0.8


async def enforce_deadline(scope: Scope) -> None:
    """Send a notice as the deadline nears, and halt the task when it passes.

    This runs beside the flow. After the flow has ended, the deadline still closes the holds of `finally`.
    """
    state = scope.state
    if (seconds := state.seconds_allowed) is None:
        return
    deadline = state.started_at + timedelta(seconds=seconds)
    if not state.deadline_is_near:
        await scope.sleep_until(
            state.started_at + timedelta(seconds=seconds * _NOTICE_AT), "nearing the deadline"
        )
        state.deadline_is_near = True
        if state.outcome is None and not scope.stopped:
            steps = ", ".join(list(scope.run.working)[:10]) or "none"
            body = f"The task {state.chain.trace_id} ends as `timeout` at {deadline:%Y-%m-%d %H:%M:%S} UTC."
            body += f"\nSteps under way: {steps}. Open holds: {len(state.holds)}."
            await notify(scope, topic="deadline", title=f"{state.chain.team} is near its deadline", body=body)
    if deadline > workflow.now():
        await workflow.sleep(deadline - workflow.now(), summary="the deadline")
    _halt(scope, seconds)


def halt_if_overdue(scope: Scope) -> None:
    state = scope.state
    seconds = state.seconds_allowed
    if seconds is not None and workflow.now() >= state.started_at + timedelta(seconds=seconds):
        _halt(scope, seconds)


def _halt(scope: Scope, seconds: float) -> None:
    scope.run.halt = scope.run.halt or Failure("timeout", f"the task passed its deadline of {seconds:g}s")
