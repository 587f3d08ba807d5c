"""The `Task` workflow: one run of one task, from its start or from where the last run left it."""

import asyncio
from collections import ChainMap
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from retinue.schemas.bus import Message
from retinue.schemas.conversation import MessageStatus, Response
from retinue.schemas.envelope import OUTCOME_MEMO, WORKFLOW_TYPE, Envelope, Error, Progress
from retinue.schemas.errors import Failure
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.ledger.facts import TaskStarted, TeamStarted
from retinue.schemas.payloads.calls import CancelSelf, Errand, LateOutcome
from retinue.schemas.payloads.child_protocol import ChildReport, LoanReply
from retinue.schemas.payloads.journal import Leftovers
from retinue.schemas.secrets import MASKED
from retinue.schemas.signal import Pending, Signal, SignalReceipt
from retinue.schemas.values.value import NONE, Value, digest
from retinue.workflows.budget.leases import give_back_at_rest
from retinue.workflows.budget.parent_link import ParentLink, take_loan_reply
from retinue.workflows.calls.late_outcomes import errands_for, take_late_outcome
from retinue.workflows.functions import sessions
from retinue.workflows.holds import hold_validation, holds
from retinue.workflows.policy.output_parsing import json_within
from retinue.workflows.runtime.event_outbox import EventOutbox
from retinue.workflows.runtime.scheduler import Scheduler
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.scope import Run, Scope, Stopped
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.state.values import make_value
from retinue.workflows.steps.flow import perform
from retinue.workflows.steps.publishing import apply_cancel_on
from retinue.workflows.subteams import take_report
from retinue.workflows.task import ending, repeats
from retinue.workflows.task.callers import Callers
from retinue.workflows.task.conversation import respond, status_of, validate_message
from retinue.workflows.task.deadline import enforce_deadline
from retinue.workflows.task.lifecycle import conclude, run_task
from retinue.workflows.task.start import NewTask, create_child_state, create_state, restore_state
from retinue.workflows.undo.leftovers import leftovers_of
from retinue.workflows.waits import relay, signals

_ABANDON = workflow.HandlerUnfinishedPolicy.ABANDON


# A dynamic workflow gets its arguments undecoded. A typed one, given arguments of the wrong number or
# shape, would fail its first workflow task for ever. The import contracts do the sandbox's job.
@workflow.defn(dynamic=True, sandboxed=False)
class Task:
    def __init__(self) -> None:
        self._scope: Scope | None = None
        self._halt: Exception | None = None
        self._ended = False
        self._callers = Callers()

    @property
    def state(self) -> TaskState | None:
        return None if self._scope is None else self._scope.state

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Envelope:
        if (kind := workflow.info().workflow_type) != WORKFLOW_TYPE:
            message = f"there is no workflow type `{kind}`; use `{WORKFLOW_TYPE}`"
            raise ApplicationError(message, type="invalid_input", non_retryable=True)
        main = asyncio.create_task(self._run_to_end(arguments))
        while not main.done():
            try:
                await workflow.wait_condition(main.done)  # noqa: TID251
            except asyncio.CancelledError:
                # Cancelling coroutines would lose the record of calls in flight, so they are asked to stop.
                self._halt = Stopped()
                if self._scope is not None:
                    self._scope.run.halt = self._halt
        try:
            envelope = main.result()
        except Exception as error:
            failure = Failure.of(error)
            envelope = Envelope(
                trace_id=workflow.info().workflow_id, status="failed", error=Error.of(failure)
            )
        if envelope.status == "failed":
            raise ending.as_failure(envelope)
        if envelope.status == "cancelled":
            workflow.upsert_memo({OUTCOME_MEMO: envelope})
            raise asyncio.CancelledError
        return envelope

    @workflow.query
    def status(self) -> Progress:
        if self._scope is None:
            return Progress(busy=True)
        run, state = self._scope.run, self._scope.state
        state_now: Any = "waiting" if run.open_holds or run.open_waits else "running"
        return Progress(
            state=state.outcome.status if self._ended and state.outcome else state_now,
            steps=list(run.working),
            spend=state.meta(),
            holds=run.open_holds,
            waits=run.open_waits,
            busy=run.is_busy or bool(state.chain.outbox or state.chain.unconfirmed),
        )

    @workflow.query
    def hold(self, hold_id: str) -> Hold | str | None:
        """An open hold in full, or why there is none. None while the state is being restored."""
        if self._scope is None:
            return None
        try:
            return hold_validation.find_open_hold(self._scope.state, hold_id).hold
        except hold_validation.Refused as refused:
            return refused.message

    @workflow.update(unfinished_policy=_ABANDON)
    async def answer(self, argument: Any) -> Answer:
        scope = await self._await_scope()
        if hold_validation.is_for_a_child(scope, argument):
            return await hold_validation.forward(scope, hold_validation.parse_answer(argument))
        waiting, answer = hold_validation.validate_answer(scope.state, argument)
        holds.close(scope, waiting, answer)
        return answer

    @answer.validator
    def _refuse_early(self, argument: Any) -> None:
        """Validate an answer before Temporal accepts it, so that a refused one leaves nothing in the history."""
        if self._scope is not None and not hold_validation.is_for_a_child(self._scope, argument):
            hold_validation.validate_answer(self._scope.state, argument)

    @workflow.update(unfinished_policy=_ABANDON)
    async def say(self, argument: Any) -> Response:
        with self._callers.counting():
            return await respond(await self._await_scope(), argument)

    @say.validator
    def _refuse_a_message_early(self, argument: Any) -> None:
        if (state := self.state) is None:
            self._callers.check_room_before_start()
        else:
            message = validate_message(state, argument)
            assert state.conversation is not None
            self._callers.check_room(state.conversation, message)

    @workflow.query
    def message_status(self, id: str) -> MessageStatus | str | None:
        """What is known of a message, or why nothing is. None while the state is being restored."""
        return None if self.state is None else status_of(self.state, id)

    @workflow.update(name="signal", unfinished_policy=_ABANDON)
    async def signal_with_receipt(self, argument: Any) -> SignalReceipt:
        return signals.accept_signal(await self._await_scope(), argument)

    @signal_with_receipt.validator
    def _refuse_a_signal_early(self, argument: Any) -> None:
        if self._scope is not None:
            signals.validate_signal(self._scope.state, argument)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def signal(self, argument: Any) -> None:
        signals.accept_or_warn(await self._await_scope(), argument)

    @workflow.signal(dynamic=True, unfinished_policy=_ABANDON)
    async def signal_by_name(self, name: str, arguments: Sequence[RawValue]) -> None:
        """A plain client sends a signal under the name that the step waits for."""
        signals.accept_by_name(await self._await_scope(), name, arguments)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def relay(self, pending: Pending) -> None:
        """The parent passes down a signal that this child waits for."""
        relay.take_relayed(await self._await_scope(), pending)

    @workflow.query
    def has_had(self, signal: Signal) -> bool:
        return self.state is not None and signals.has_had(self.state, signal)

    @workflow.query
    def leftovers(self) -> Leftovers | str:
        return "the task never began" if self.state is None else leftovers_of(self.state)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def end(self) -> None:
        if (conversation := (await self._await_scope()).state.conversation) is not None:
            conversation.is_ending = True

    @workflow.signal(unfinished_policy=_ABANDON)
    async def late_outcome(self, late: LateOutcome) -> None:
        take_late_outcome(await self._await_scope(), late)

    @workflow.query
    def errands(self, late: LateOutcome) -> list[Errand] | None:
        """What a worker has to start for a write's late outcome. None while the state is being restored."""
        return None if self._scope is None else errands_for(self._scope, late)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def message(self, message: Message) -> None:
        await apply_cancel_on(await self._await_scope(), message)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def nudge(self, session: str = "") -> None:
        """Wakes a code step whose function has news. With no `session`, has the task ask the coordinator again."""
        if session:
            sessions.take_nudge(await self._await_scope(), session)
        elif self._scope is not None:
            self._scope.run.nudges += 1

    @workflow.signal
    def statement(self, statement: ChildReport) -> None:
        """A child reports its spend, its holds or its result."""
        if self._scope is not None:
            take_report(self._scope, statement)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def allowance(self, allowance: LoanReply) -> None:
        """The parent answers this child's request for budget."""
        take_loan_reply(await self._await_scope(), allowance)

    @workflow.signal(unfinished_policy=_ABANDON)
    async def recall(self) -> None:
        """Stop this child, because its parent no longer needs the result."""
        (await self._await_scope()).state.recalled = True

    async def _await_scope(self) -> Scope:
        # A wait yields even if its condition holds, which would let other coroutines run before a handler.
        if self._scope is None:
            await wait_until(lambda: self._scope is not None)
        assert self._scope is not None
        return self._scope

    async def _run_to_end(self, arguments: Sequence[RawValue]) -> Envelope:
        scope = await self._start(arguments)
        run, state = scope.run, scope.state
        outbox = EventOutbox(state.chain, run.scheduler, is_due=partial(_has_ended_a_round, state))
        parent_link = ParentLink(scope) if state.parent else None
        if run.has_ended:
            assert state.outcome is not None
            envelope, data = state.outcome, state.outcome.data
        else:
            await _work(scope, outbox, parent_link)
            envelope, data = await ending.end(scope)
        await outbox.flush()
        if parent_link:
            await parent_link.report(ending.for_parent(state, envelope))
        if envelope.status == "cancelled" and self._halt is None:
            await run.scheduler.execute(CancelSelf(), type(None), seconds=30)
            await wait_until(lambda: self._halt is not None)
        self._ended = True
        return envelope.model_copy(update={"data": data})

    async def _start(self, arguments: Sequence[RawValue]) -> Scope:
        # Only Temporal can continue a run, so no client can pass a state of its own making.
        info = workflow.info()
        if info.continued_run_id and len(arguments) == 2:
            return self._enter(await restore_state(arguments[1]))
        if info.parent and len(arguments) == 2:
            scope = self._enter(await create_child_state(arguments[1]))
            facts = TeamStarted(
                team_version=scope.state.version, workflow_id=info.workflow_id, sender=scope.state.employer
            )
            scope.learn_from("input", scope.state.track.previous)
            scope.record("team_started", facts, {"input": scope.state.track.previous.shown})
            return scope
        new = await create_state(arguments)
        scope = self._enter(new.state)
        if new.pinned.earlier is None:
            await _begin(scope, new)
        else:
            repeats.stand_in(scope, new.pinned.earlier, new.input)
            scope.run.has_ended = True
        return scope

    def _enter(self, state: TaskState) -> Scope:
        run = Run(
            state,
            # In a conversation, the priority is one message's, and must not last for the whole run.
            Scheduler(urgent=state.priority == "urgent" and state.conversation is None),
            perform,
            restored_bytes=workflow.info().get_current_history_size(),
            halt=self._halt or (Stopped() if state.was_halted else None),
        )

        loop = asyncio.get_running_loop()

        def on_reset(seed: int) -> None:
            if run.has_ended:
                return
            state.was_reset = True
            # The SDK calls this outside the workflow's loop, where `workflow.now` and `uuid4` do not work.
            state.chain.branch(digest(str(seed))[:32], datetime.fromtimestamp(loop.time(), UTC))

        # Temporal gives a run a new seed at the point to which it was reset, and at no other time.
        workflow.register_random_seed_callback(on_reset)
        parent = state.parent
        self._scope = Scope(
            run,
            ChainMap(state.names),
            path=parent.path if parent else "",
            approval=parent.approval if parent else "",
            works=(*state.outer_works, state.flow_work),
        )
        return self._scope


async def _work(scope: Scope, outbox: EventOutbox, parent_link: ParentLink | None) -> None:
    """Run the task and all that goes on beside it, until it has its outcome or continues as new."""
    run, state = scope.run, scope.state
    working = asyncio.create_task(run_task(scope))
    deadline = asyncio.create_task(enforce_deadline(scope))
    beside = [
        give_back_at_rest(scope, working.done),
        *([parent_link.work(working.done)] if parent_link else []),
    ]
    chores: asyncio.Future[Any] = asyncio.gather(*beside)

    async def follow_the_definition() -> None:
        """A conversation's next definition may have another deadline, or the first budget to lease from."""
        nonlocal deadline, chores
        while True:
            await _await_other_version(state)
            deadline.cancel()
            deadline = asyncio.create_task(enforce_deadline(scope))
            if chores.done():
                chores = asyncio.gather(give_back_at_rest(scope, working.done))

    following = asyncio.create_task(follow_the_definition()) if state.conversation else None
    while not working.done():
        await outbox.work(
            until=lambda: working.done() or (run.draining and not run.scheduler.in_flight),
            chases=lambda: state.revision == 1,
        )
        if state.conversation is not None:
            # The next message would come during a delivery, and put this off again. So the next run delivers.
            state.chain.put_back()
        elif not working.done():
            await outbox.flush()
        if not working.done():
            await ending.continue_as_new(scope)
    if following is not None:
        following.cancel()
    deadline.cancel()
    await chores


def _has_ended_a_round(state: TaskState) -> bool:
    """No call will soon take a round's last events along, so a timer would be wasted on them."""
    # A delivery after each round would leave a busy conversation no moment at which to continue as new.
    if state.revision == 1 or workflow.info().is_continue_as_new_suggested():
        return False
    return bool(state.chain.outbox) and state.chain.outbox[-1].kind == "round_ended"


async def _await_other_version(state: TaskState) -> None:
    version = state.version
    await wait_until(lambda: state.version != version)


async def _begin(scope: Scope, new: NewTask) -> None:
    state, task_input, refusal, pinned, history, operator = new
    facts = TaskStarted(team_version=state.version, priority=state.priority)
    facts |= cast(TaskStarted, state.mode.model_dump(exclude_defaults=True, exclude={"acted"}))
    if state.revision > 1:
        facts["revision"] = state.revision
    if state.batch:
        facts["batch"] = state.batch.id
    if state.conversation:
        facts["conversation"] = True
    if operator:
        facts["sender"] = operator
    if state.header:
        facts["message_id"], facts["sender"] = state.header.id, state.header.sender
    scope.learn_from("input", Value(data=task_input))
    for message in (message for message in history if message.role == "user"):
        scope.learn_from("input", Value(data=next(json_within(message.text), message.text)))
    # Nothing says which parts of an earlier message were a tool's or a step's secrets.
    hidden = {"text": MASKED} if state.definition.has_secrets else {}
    earlier = {"history": [message.model_dump() | hidden for message in history]} if history else {}
    scope.record("task_started", facts, {"input": task_input} | earlier)
    if pinned.id_is_unchecked:
        scope.warn(repeats.UNCHECKED)
    try:
        given = (await make_value(scope, task_input)).model_copy(update={"is_message": bool(history)})
        state.names["input"] = state.track.previous = given
        if refusal is not None:
            raise refusal
    except (Failure, Stopped) as reason:
        state.names.setdefault("input", NONE)
        conclude(state, reason)
