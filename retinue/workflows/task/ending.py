"""How a run ends: with an envelope, or by handing its state to the next run."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import Failure
from retinue.schemas.hold import HOLD_MEMO
from retinue.schemas.limits import PAYLOAD_BYTES
from retinue.schemas.payloads.child_protocol import ChildResult
from retinue.workflows.budget.leases import give_back
from retinue.workflows.holds import holds
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.scope import Scope, Stopped
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.state.values import load_data
from retinue.workflows.task import exclusive
from retinue.workflows.task.start import pack_state
from retinue.workflows.waits import signals


async def continue_as_new(scope: Scope) -> None:
    """Continue as new, or return if the task moved on or was halted while its state was being stored."""
    run = scope.run
    scope.state.was_halted = (
        run.halt is not None and scope.state.outcome is not None and scope.state.revision > 1
    )
    snapshot = scope.state.model_dump_json().encode()
    try:
        resume = await pack_state(scope, snapshot)
    except (Failure, Stopped) as ending:
        run.halt, run.is_too_large = run.halt or ending, True
        return
    if scope.state.revision > 1:
        # A cancellation that has come in this very workflow task has to be seen first, or it would be lost.
        await wait_until(lambda: True)
    if run.draining and not run.scheduler.in_flight and scope.state.model_dump_json().encode() == snapshot:
        request = {"input": scope.names["input"].shown, "tenant": scope.state.chain.tenant}
        # Given no memos at all, Temporal would pass on those with which this run started.
        own = {key: memo for key, memo in workflow.memo().items() if not key.startswith(HOLD_MEMO)}
        memos = own | holds.memos_of(scope.state.holds) | {"team_version": scope.state.version}
        run.is_continuing = scope.state.revision > 1
        workflow.continue_as_new(args=[request, resume], memo=memos)


async def end(scope: Scope) -> tuple[Envelope, Any]:
    """Release what the task holds and record its last event.

    Returns the envelope as the ledger has it, and the data for the caller.
    """
    state = scope.state
    assert state.outcome is not None
    await give_back(scope)
    await exclusive.leave(scope)
    by_reference = state.result.size_bytes > PAYLOAD_BYTES or bool(state.parent and state.result.ref)
    data = state.result.for_caller if by_reference else await load_data(scope, state.result, "the result")
    for write in state.journal.unconfirmed.values():
        if write.retried:
            scope.warn(
                f"`{write.tool}` at `{write.path}` was retried, and its earlier attempt may have acted too"
            )
    signals.warn_of_unused(scope)
    scope.run.has_ended = True
    state.journal.finish(state.all_effects())
    meta = state.meta(
        rejection=state.rejection, warnings=state.warnings, repairs=state.repairs, stored=by_reference
    )
    envelope = state.outcome.model_copy(update={"data": state.result.shown, "meta": meta})
    if state.parent is None:
        scope.record("task_ended", envelope.facts, envelope.model_dump())
    else:
        scope.record("team_ended", envelope.facts | {"receiver": state.employer}, envelope.model_dump())
    return envelope, data


def as_failure(envelope: Envelope) -> ApplicationError:
    assert envelope.error is not None
    return ApplicationError(envelope.error.message, envelope, type=envelope.error.code, non_retryable=True)


def for_parent(state: TaskState, envelope: Envelope) -> ChildResult:
    return ChildResult(
        envelope=envelope.model_copy(update={"data": None}),
        result=state.result,
        writes=state.writes,
        journal=state.journal.ended,
        effects=state.journal.effects,
        undone=state.journal.undone,
        sharers=state.journal.sharers,
        more_standing=state.more_standing,
        signals_taken=state.signals_taken,
        loops_told=state.loops_told,
        tool_use=state.tool_use,
        secrets=state.chain.secrets,
        turns=state.history.turns if state.history else {},
        **state.chain.model_dump(include={"chain_id", "seq", "head"}),
    )
