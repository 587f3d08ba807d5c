"""The stages of a task: the queue for `exclusive`, the flow, the fallback, the reviews, the undo and `finally`."""

from dataclasses import replace

from retinue.schemas.envelope import Envelope, Error, Status
from retinue.schemas.errors import Failure
from retinue.schemas.payloads.computations import Join
from retinue.schemas.values.value import NONE, Value
from retinue.transcripts import wording
from retinue.workflows.agent import reviews, roles
from retinue.workflows.calls.earlier_writes import describe_writes, spill_for_handover
from retinue.workflows.context import history
from retinue.workflows.memory import anchors
from retinue.workflows.memory.access import pin_knowledge_version
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope, Stopped
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.state.values import join_values
from retinue.workflows.steps.flow import perform, run_flow, run_steps
from retinue.workflows.task import exclusive
from retinue.workflows.task.conversation import converse
from retinue.workflows.undo import reports
from retinue.workflows.undo.leftovers import undo_the_original
from retinue.workflows.undo.undo import undo_all, undo_part

# No other agent can mend bad input, and an author's `fail` is meant.
_FINAL_CODES = ("invalid_input", "flow_failed")


async def run_task(scope: Scope) -> None:
    state = scope.state
    for path in state.samples:
        reviews.start(scope.run, path)
    if state.outcome is None:
        try:
            if not state.flow_has_ended:
                await _run_flow_or_fallback(scope)
            await reviews.await_all(scope)
            # A deadline that passes now ends only the reviews. The work itself was done in time.
            if scope.stopped and state.failure is None and not isinstance(scope.run.halt, Failure):
                raise Stopped
            conclude(
                state, Failure(state.failure.code, state.failure.message) if state.failure else state.result
            )
        except Exception as ending:
            await reviews.await_all(scope)
            conclude(state, scope.run.halt or ending)
    if not state.has_undone:
        await _undo(scope)
    if scope.definition.team.finally_ and not state.mode.undo_of:
        await _run_finally(scope)
        await reviews.await_all(scope)
    await anchors.store(scope)
    if state.parent is not None:
        await history.spill_turns(scope)
        await spill_for_handover(scope)


async def _undo(scope: Scope) -> None:
    state = scope.state
    assert state.outcome is not None
    if has_failed := state.outcome.status != "success":
        await undo_all(scope)
    await reports.tell_what_stands(scope, f"has ended as {state.outcome.status}", has_failed=has_failed)
    meta = state.outcome.meta.model_copy(update={"undone": state.undone, "standing": state.standing})
    state.outcome, state.has_undone = state.outcome.model_copy(update={"meta": meta}), state.revision > 1


def conclude(state: TaskState, ending: Value | Exception) -> None:
    """Set the task's outcome, and reset its track so that `finally` can run."""
    status: Status = "success"
    error = None
    if isinstance(ending, Stopped):
        status = "cancelled" if state.rejection is None else "rejected"
    elif isinstance(ending, Exception):
        status, error = "failed", Error.of(Failure.of(ending))
    state.result = ending if isinstance(ending, Value) else NONE
    meta = state.meta(rejection=state.rejection, warnings=state.warnings)
    state.outcome = Envelope(trace_id=state.chain.trace_id, status=status, error=error, meta=meta)
    state.track = Track(previous=NONE)


async def _run_flow_or_fallback(scope: Scope) -> None:
    """Run the flow, and the fallback if the flow fails. Sets `state.result` or `state.failure`."""
    state, team = scope.state, scope.definition.team
    if state.mode.undo_of:
        state.result = await undo_the_original(scope)
        return
    if state.failure is None:
        try:
            state.result = await _run_flow(scope)
        except Failure as failure:
            if scope.run.halt is not None:
                raise
            state.failure, state.track = Error.of(failure), Track(previous=state.names["input"])
    its_turn = team.exclusive is None or (state.place is not None and state.place.is_first)
    if state.failure and team.fallback and its_turn and state.failure.code not in _FINAL_CODES:
        await reviews.await_all(scope)
        if state.track.frame is None and state.track.index == 0:
            await undo_part(scope)
        await _fall_back(scope, team.fallback, state.failure)
    state.flow_has_ended = True


async def _run_flow(scope: Scope) -> Value:
    state, team = scope.state, scope.definition.team
    if state.parent and (rework := state.parent.rework):
        visible = {name: rework.names[name] for name in ("args", "previous")}
        earlier = Work(rework.work, listed=rework.writes)
        repair = Assignment(
            id=rework.agent, agent=rework.agent, note=rework.note, takes_over=[earlier], visible=visible
        )
        return await perform(repair, scope, state.track)
    if team.exclusive is not None:
        await exclusive.await_turn(scope, team.exclusive)
    if state.conversation is not None:
        return await converse(scope, state.conversation)
    if not state.dispatches:
        dispatch = roles.sign(scope, state.sender, urgent=state.priority == "urgent")
        state.names["dispatch"] = Value.of(dispatch.model_dump())
        if state.has_anchors:
            anchors.add(scope, "EVENT", state.sender, state.names["input"], state.sender)
    await pin_knowledge_version(scope)
    return await run_flow(scope)


async def _fall_back(scope: Scope, agent: str, error: Error) -> None:
    state, why = scope.state, f"{error.code}: {error.message}"
    flow = state.flow_work
    own = replace(scope, works=(*state.outer_works, Work("fallback", listed=flow.listed)))
    try:
        made = "\n\n".join(filter(None, [await describe_writes(scope, [flow]), wording.undone(state.undone)]))
        note = f"You take this task over from a team that has failed with {why}\n\n{made}"
        assignment = Assignment(
            id=f"({agent})", agent=agent, note=note.strip(), takes_over=[flow], is_internal=True
        )
        state.result, state.failure = await perform(assignment, own, state.track), None
        scope.warn(f"the fallback `{agent}` answered, because the flow failed with {why}")
    except Failure as failure:
        scope.warn(f"the fallback `{agent}` failed too, with {failure.code}: {failure.message}")


async def _run_finally(scope: Scope) -> None:
    state = scope.state
    assert state.outcome is not None
    try:
        if "outcome" not in state.names:
            # A dump leaves out the empty fields, which an expression may still read.
            meta = dict(state.outcome.meta) | state.outcome.meta.model_dump()
            envelope = Value.of(state.outcome.model_dump() | {"meta": meta} | state.all_effects().for_outcome)
            outcome = await join_values(scope, Join(mappings=[envelope], fields={"data": state.result}))
            state.names["outcome"] = state.track.previous = outcome
        await run_steps(scope.definition.team.finally_ or (), scope, state.track)
    except Stopped:
        scope.warn("`finally` stopped at a hold that was rejected, or that could not wait")
    except Exception as ending:
        failure = Failure.of(ending)
        scope.warn(f"`finally` failed with {failure.code}: {failure.message}")
