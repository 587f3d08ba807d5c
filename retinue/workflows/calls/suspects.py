"""Deals with a tool call that keeps losing its worker. It may be the cause, or only run beside the cause."""

from temporalio import workflow

from retinue.schemas.payloads.calls import Fault
from retinue.schemas.team_file.definition import ToolSpec
from retinue.workflows.policy.retry import LOST_ATTEMPTS, most_lost_attempts
from retinue.workflows.state.frames import Call
from retinue.workflows.state.scope import Scope

# One loss is an ordinary crash or deploy.
_LOSSES_OF_A_SUSPECT = 2


def precautions(scope: Scope, call: Call, spec: ToolSpec) -> dict[str, bool]:
    """The fields of a `ToolRequest` that keep the next attempt from harming its worker."""
    return {
        "is_suspect": _is_suspect(scope, call) or spec.name in scope.state.harmful_tools,
        "spares_the_worker": call.attempts.lost >= LOST_ATTEMPTS,
    }


def may_retry(scope: Scope, call: Call, spec: ToolSpec, fault: Fault) -> bool:
    """Count a fault, and say whether another attempt is due."""
    state = scope.state
    # It fails in a process of its own too, so the task's later calls of it start there.
    if (
        _is_suspect(scope, call)
        and fault.kind in ("transient", "timeout")
        and spec.name not in state.harmful_tools
    ):
        state.harmful_tools = [*state.harmful_tools, spec.name]
    most_lost = most_lost_attempts(state.revision)
    return call.attempts.retry_after_fault(
        fault, spec.retries, workflow.now(), workflow.random().random(), most_lost
    )


def name_once(scope: Scope, call: Call, spec: ToolSpec, fault: Fault) -> None:
    if _is_suspect(scope, call) and fault.kind == "lost" and call.attempts.lost == _LOSSES_OF_A_SUSPECT:
        scope.warn(f"`{spec.name}` at `{scope.path}` has lost its worker twice, and may be the cause")


def _is_suspect(scope: Scope, call: Call) -> bool:
    return scope.state.revision > 1 and call.attempts.lost >= _LOSSES_OF_A_SUSPECT
