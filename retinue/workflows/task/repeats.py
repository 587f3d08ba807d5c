"""What a workflow does when the ledger already has a task with its id: nothing, but give that task's envelope."""

from typing import Any

from temporalio import workflow

from retinue.schemas.envelope import REPEAT_MEMO, Envelope, Error
from retinue.schemas.payloads.calls import EarlierTask
from retinue.schemas.values.value import NONE
from retinue.workflows.state.scope import Scope

UNCHECKED = "ClickHouse did not answer, so this task ran without a check that no earlier one has had its id"


def stand_in(scope: Scope, earlier: EarlierTask, task_input: Any) -> None:
    """Set the outcome, and record the repeat in a short chain that belongs to the earlier task."""
    state, chain = scope.state, scope.state.chain
    warnings = _warnings(earlier, task_input)
    if (earlier.team, earlier.tenant) != (chain.team, chain.tenant):
        owner = "tenant" if earlier.team == chain.team else "team"
        message = f"the id `{chain.trace_id}` belongs to a task of another {owner}; choose another"
        state.outcome = _failed(scope, Error(code="invalid_input", message=message))
        warnings = [f"another {owner} has tried to start a task with this id, and was refused"]
    else:
        message = "the ledger has no end of the earlier task with this id; `retinue trace` shows what it did"
        envelope = earlier.envelope or _failed(scope, Error(code="in_doubt", message=message))
        meta = envelope.meta.model_copy(update={"warnings": warnings})
        state.outcome = envelope.model_copy(update={"meta": meta})
    state.names["input"] = NONE
    state.chain = chain.model_copy(update=earlier.model_dump(include={"task_id", "team", "tenant"}))
    scope.record("warning", {"message": "; ".join(warnings)})
    scope.record("chain_ended", {"last": True, "run_id": chain.chain_id})
    workflow.upsert_memo({REPEAT_MEMO: earlier.task_id})


def _warnings(earlier: EarlierTask, task_input: Any) -> list[str]:
    warnings = [f"a task with this id began at {earlier.started_at} UTC, so none was started again"]
    # A caller who gives no input only wants to follow the task.
    if task_input is not None and earlier.has_this_input is False:
        warnings.append("that task had another input, and this one was not used")
    elif task_input is not None and earlier.has_this_input is None:
        warnings.append("that task's input is masked or erased in the ledger, so it may have been another")
    if earlier.is_partial:
        warnings.append("its result is as the ledger has it, which may be masked, erased or stored apart")
    return warnings


def _failed(scope: Scope, error: Error) -> Envelope:
    return Envelope(trace_id=scope.state.chain.trace_id, status="failed", error=error)
