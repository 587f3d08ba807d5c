"""The `Task` workflow: one run of one task, from its start or from where the last run left it."""

import asyncio
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from retinue.schemas.calls import Join, LateOutcome
from retinue.schemas.envelope import OUTCOME_MEMO, WORKFLOW_TYPE, Envelope, Error, Meta, Progress, Status
from retinue.schemas.errors import Failure
from retinue.schemas.hold import HOLD_MEMO, Answer, Hold
from retinue.schemas.limits import PAYLOAD_BYTES
from retinue.schemas.value import NONE, Value
from retinue.workflows import holds, verdicts
from retinue.workflows.courier import Courier
from retinue.workflows.deadline import keep_deadline
from retinue.workflows.dispatch import Dispatcher
from retinue.workflows.flow import follow
from retinue.workflows.leases import give_back
from retinue.workflows.notices import notify
from retinue.workflows.scope import Run, Scope, Stopped
from retinue.workflows.start import fresh_state, packed, resumed_state
from retinue.workflows.state import TaskState, Track
from retinue.workflows.tool_attempts import take_late_outcome
from retinue.workflows.values import carried, data_of, evaluate, joined


# A dynamic workflow gets its arguments undecoded. A typed one, given arguments of the wrong number or
# shape, would fail its first workflow task for ever. The import contracts do the sandbox's job.
@workflow.defn(dynamic=True, sandboxed=False)
class Task:
    def __init__(self) -> None:
        self._scope: Scope | None = None
        self._halt: Exception | None = None
        self._ended = False

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Envelope:
        if (kind := workflow.info().workflow_type) != WORKFLOW_TYPE:
            message = f"there is no workflow type `{kind}`; use `{WORKFLOW_TYPE}`"
            raise ApplicationError(message, type="invalid_input", non_retryable=True)
        life = asyncio.create_task(self._live(arguments))
        while not life.done():
            try:
                await workflow.wait_condition(life.done)
            except asyncio.CancelledError:
                # Cancelling coroutines would lose the record of calls in flight, so they are asked to stop.
                self._halt = Stopped()
                if self._scope is not None:
                    self._scope.run.halt = self._halt
        try:
            envelope = life.result()
        except Exception as error:
            failure = Failure.of(error)
            ending = Envelope(trace_id=workflow.info().workflow_id, status="failed", error=Error.of(failure))
            raise _as_failure(ending) from None
        if envelope.status == "failed":
            raise _as_failure(envelope)
        if envelope.status == "cancelled":
            workflow.upsert_memo({OUTCOME_MEMO: envelope})
            raise asyncio.CancelledError
        return envelope

    @workflow.query
    def status(self) -> Progress:
        if self._scope is None:
            return Progress(busy=True)
        run, state = self._scope.run, self._scope.state
        waits = [waiting.listed for waiting in state.holds.values() if waiting.is_open]
        return Progress(
            state=state.outcome.status
            if self._ended and state.outcome
            else "waiting"
            if waits
            else "running",
            steps=list(run.working),
            spend=_meta_of(state),
            holds=waits,
            busy=bool(run.dispatcher.in_flight or state.chain.outbox),
        )

    @workflow.query
    def hold(self, hold_id: str) -> Hold | str | None:
        """An open hold in full, or why there is none. None while the state is being restored."""
        if self._scope is None:
            return None
        try:
            return verdicts.open_hold_named(self._scope.state, hold_id).hold
        except verdicts.Refused as refused:
            return refused.message

    @workflow.update(unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def answer(self, argument: Any) -> Answer:
        scope = self._scope or await self._restored()
        waiting, answer = verdicts.judged(scope.state, argument)
        holds.close(scope, waiting, answer)
        return answer

    @answer.validator
    def _refuse_early(self, argument: Any) -> None:
        """An answer that is refused here leaves nothing in the history."""
        if self._scope is not None:
            verdicts.judged(self._scope.state, argument)

    @workflow.signal(unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def late_outcome(self, late: LateOutcome) -> None:
        take_late_outcome(self._scope or await self._restored(), late)

    async def _restored(self) -> Scope:
        await workflow.wait_condition(lambda: self._scope is not None)
        assert self._scope is not None
        return self._scope

    async def _live(self, arguments: Sequence[RawValue]) -> Envelope:
        # Only Temporal can continue a run, so no caller can pass a state of its own making.
        if workflow.info().continued_run_id and len(arguments) == 2:
            scope = self._enter(await resumed_state(arguments[1]))
        else:
            state, task_input, refusal = await fresh_state(arguments)
            scope = self._enter(state)
            await _begin(scope, task_input, refusal)

        run = scope.run
        courier = Courier(run.state.chain, run.dispatcher)
        work = asyncio.create_task(_work(scope))
        seconds = scope.definition.team.deadline
        deadline = asyncio.create_task(keep_deadline(scope, seconds)) if seconds else None
        while not work.done():
            await courier.work(until=lambda: work.done() or (run.draining and not run.dispatcher.in_flight))
            if not work.done():
                await _continue_as_new(scope)
        if deadline is not None:
            deadline.cancel()
        envelope = await _end(scope)
        await courier.flush()
        self._ended = True
        return envelope

    def _enter(self, state: TaskState) -> Scope:
        run = Run(
            state,
            Dispatcher(urgent=state.priority == "urgent"),
            follow,
            restored_bytes=workflow.info().get_current_history_size(),
            halt=self._halt,
        )

        loop = asyncio.get_running_loop()

        def on_reset(_seed: int) -> None:
            state.was_reset = True
            # The SDK calls this outside the workflow's loop, where there is no clock.
            loop.call_soon(lambda: state.chain.branch(str(workflow.uuid4()), workflow.now()))

        # Temporal gives a run a new seed at the point to which it was reset, and at no other time.
        workflow.register_random_seed_callback(on_reset)
        self._scope = Scope(run, ChainMap(state.names))
        return self._scope


async def _begin(scope: Scope, task_input: Any, refusal: Failure | None) -> None:
    state = scope.state
    facts = {"team_version": state.version, "priority": state.priority}
    scope.record("task_started", facts, {"input": task_input})
    state.names["input"] = NONE
    try:
        state.names["input"] = state.track.previous = await carried(scope, task_input)
        if refusal is not None:
            raise refusal
    except (Failure, Stopped) as ending:
        _conclude(state, ending)


async def _work(scope: Scope) -> None:
    state, team = scope.state, scope.definition.team
    if state.outcome is None:
        try:
            result = await follow(team.flow, scope, state.track)
            if team.output is not None:
                result = await evaluate(scope, team.output, previous=result, args=state.names["input"])
            _conclude(state, result)
        except Exception as ending:
            _conclude(state, scope.run.halt or ending)
        if state.outcome and (error := state.outcome.error) and error.code == "loop_limit":
            title = f"{team.name} was stopped in a loop"
            await notify(
                scope, topic="loop_limit", title=title, body=f"Task {state.chain.trace_id}: {error.message}"
            )
    assert state.outcome is not None
    if team.finally_:
        try:
            if "outcome" not in state.names:
                envelope = Value.of(state.outcome.model_dump())
                outcome = await joined(scope, Join(mappings=[envelope], fields={"data": state.result}))
                state.names["outcome"] = state.track.previous = outcome
            await follow(team.finally_, scope, state.track)
        except Stopped:
            scope.warn("`finally` stopped at a hold that was rejected, or that could not wait")
        except Exception as ending:
            failure = Failure.of(ending)
            scope.warn(f"`finally` failed with {failure.code}: {failure.message}")


def _conclude(state: TaskState, ending: Value | Exception) -> None:
    """Fix the task's status, and turn its track to `finally`."""
    status: Status = "success"
    error = None
    if isinstance(ending, Value):
        state.result = ending
    elif isinstance(ending, Stopped):
        status = "cancelled" if state.rejection is None else "rejected"
    else:
        status, error = "failed", Error.of(Failure.of(ending))
    state.outcome = Envelope(trace_id=state.chain.trace_id, status=status, error=error, meta=_meta_of(state))
    state.track = Track(previous=NONE)


async def _continue_as_new(scope: Scope) -> None:
    """Returns only if something happened while the state was being stored."""
    run = scope.run
    snapshot = scope.state.model_dump_json().encode()
    try:
        resume = await packed(scope, snapshot)
    except (Failure, Stopped) as ending:
        run.halt = run.halt or ending
        return
    if run.draining and not run.dispatcher.in_flight and scope.state.model_dump_json().encode() == snapshot:
        request = {"input": scope.names["input"].shown, "tenant": scope.state.chain.tenant}
        # Given no memos at all, Temporal would pass on those with which this run started.
        own = {key: memo for key, memo in workflow.memo().items() if not key.startswith(HOLD_MEMO)}
        memos = own | holds.memos_of(scope.state.holds) | {"team_version": scope.state.version}
        workflow.continue_as_new(args=[request, resume], memo=memos)


async def _end(scope: Scope) -> Envelope:
    state = scope.state
    assert state.outcome is not None
    await give_back(scope)
    too_large = state.result.size_bytes > PAYLOAD_BYTES
    data = state.result.shown if too_large else await data_of(scope, state.result, "the result")
    state.doubts.clear()  # Nothing may follow the last event.
    meta = _meta_of(state, rejection=state.rejection, warnings=state.warnings, stored=too_large)
    envelope = state.outcome.model_copy(update={"data": state.result.shown, "meta": meta})
    scope.record("task_ended", envelope.facts, envelope.model_dump())
    return envelope.model_copy(update={"data": data})


def _meta_of(state: TaskState, **others: Any) -> Meta:
    return Meta.of(state.purse.spent, (workflow.now() - state.started_at).total_seconds(), **others)


def _as_failure(envelope: Envelope) -> ApplicationError:
    assert envelope.error is not None
    return ApplicationError(envelope.error.message, envelope, type=envelope.error.code, non_retryable=True)
