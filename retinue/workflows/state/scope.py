"""`Scope` gives a step its path, its variables and the task's state. `Run` is what all scopes share."""

import asyncio
from collections import ChainMap
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal, TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError, CancelledError, TimeoutType
from temporalio.exceptions import TimeoutError as ActivityTimeout

from retinue.schemas.base import Frozen
from retinue.schemas.errors import Failure, clip
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.ledger.event import Event, EventKind
from retinue.schemas.ledger.facts import Facts
from retinue.schemas.limits import MIB, PAYLOAD_BYTES, in_units
from retinue.schemas.payloads.calls import AskCoordinator, Attempt, Fault, Reply, Request
from retinue.schemas.payloads.coordination import CoordinatorReply, CoordinatorRequest
from retinue.schemas.signal import Wait
from retinue.schemas.team_file.definition import Definition, served_name, task_queue
from retinue.schemas.team_file.steps import Step
from retinue.schemas.team_file.triage import Cause, Remedy
from retinue.schemas.values.value import Value
from retinue.workflows.runtime.event_outbox import ATTACHED_EVENTS_BYTES
from retinue.workflows.runtime.scheduler import ONCE, Scheduler
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.children import Child
from retinue.workflows.state.frames import FanOut, Frame, Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.task_state import TaskState

AnyReply = TypeVar("AnyReply", bound=Reply)

_LOAD_OF_AN_EVENT = 1500
# An activity enforces its own timeout. Temporal's only has to outlast the storing of a result in an outage.
OUTAGE_SECONDS = 30 * 86400
# Half of what Temporal allows a run.
_LONG_HISTORY_EVENTS = 25_000
_LONG_HISTORY_BYTES = 25 * MIB


class Stopped(Exception):
    """The task was cancelled, or a sibling branch has failed the step that this one is part of."""


class Rejected(Stopped):
    """A person has rejected a hold, or nobody answered it in time, so the task may not go on."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


@dataclass
class Run:
    """What the coroutines of one Temporal run share. Only `state` passes to the next run."""

    state: TaskState
    scheduler: Scheduler
    perform: Callable[[Step, "Scope", Track], Awaitable[Value]]
    """`flow.perform`, passed in so that the modules below the interpreter can run a step of their own."""
    restored_bytes: int = 0
    """The size of this run's history once its state was restored."""
    halt: Exception | None = None
    """What is ending the task from outside its flow: `Stopped` for a cancellation, or a `Failure`."""
    branches: int = 0
    leasing: bool = False
    borrowing: bool = False
    confirming: bool = False
    """Each of these three says that a branch is waiting: for a lease, for a loan, or for a person after a reset."""
    is_too_large: bool = False
    """The state could not be stored for the next run."""
    has_ended: bool = False
    """The task's last event is recorded."""
    is_continuing: bool = False
    """The run has asked to continue as new. Other coroutines may still run until its workflow task ends."""
    nudges: int = 0
    """Counts the signals that tell the task to ask the coordinator again."""
    children: dict[str, Child] = field(default_factory=dict)
    background: set[asyncio.Task[None]] = field(default_factory=set)
    spilling: set[int] = field(default_factory=set)
    """The `id` of each log of messages, or of the journal, while its oldest part is being stored."""
    working: dict[str, None] = field(default_factory=dict)
    """The paths of the running steps that contain no other steps."""

    @property
    def interrupted(self) -> bool:
        """Whether a halt is stopping the flow. It does not stop `finally`."""
        return self.halt is not None and self.state.outcome is None

    @property
    def draining(self) -> bool:
        """Whether it is time to continue as new.

        A halt would not pass to the next run, so a halted task ends in this one, unless it has writes to undo.
        """
        info = workflow.info()
        return self.is_continuing or (
            info.is_continue_as_new_suggested()
            and info.get_current_history_size() > 1.5 * self.restored_bytes
            and (
                self.halt is None
                or (bool(self.state.outcome and self.state.undoing) and not self.is_too_large)
            )
            # That would keep other branches waiting for the person too, or cut a caller off, so it is put off.
            and not (
                (any(child.last.is_waiting for child in self.children.values()) or self._owes_a_reply)
                and info.get_current_history_length() < _LONG_HISTORY_EVENTS
                and info.get_current_history_size() < _LONG_HISTORY_BYTES
            )
        )

    @property
    def _owes_a_reply(self) -> bool:
        conversation = self.state.conversation
        return conversation is not None and bool(
            conversation.message or conversation.inbox or not workflow.all_handlers_finished()
        )

    @property
    def open_holds(self) -> list[Hold]:
        own = [waiting.listed for waiting in self.state.holds.values() if waiting.is_open]
        return own + [hold for child in self.children.values() for hold in child.last.holds]

    @property
    def open_waits(self) -> list[Wait]:
        return [
            *self.state.waits.values(),
            *(wait for child in self.children.values() for wait in child.last.waits),
        ]

    @property
    def is_busy(self) -> bool:
        """Whether any work is in flight. A child that has a hold or a wait, or needs a top-up here, is idle."""
        topping_up = any(it.is_open and it.hold.kind == "budget" for it in self.state.holds.values())
        idle = [it for it in self.children.values() if it.last.is_waiting or (topping_up and it.last.need)]
        return self.scheduler.in_flight > len(idle)

    @property
    def is_at_rest(self) -> bool:
        return not self.is_busy and bool(self.open_holds or self.open_waits)


@dataclass(frozen=True)
class Scope:
    run: Run
    names: ChainMap[str, Value]
    step: str = ""
    path: str = ""
    """The instance of the step, such as `answers[2]/pick`."""
    agent: str = ""
    frames: tuple[Frame, ...] = ()
    fan_outs: tuple[FanOut, ...] = ()
    approval: str = ""
    caution: str = ""
    """If set, each write made here needs an approval, for this reason."""
    is_aside: bool = False
    is_item: bool = False
    """True inside an item of a `for_each` or a subtask, which take no part in a conversation's history."""
    is_answer: bool = False
    """True if the step's result is the team's, and no guard can refuse it."""
    is_undo: bool = False
    """True while writes are being undone. Nothing stops that, and a failure always asks a person."""
    sub_team: str = ""
    """While a sub-team's write is being undone, its name. Only its own workers have its tools."""
    works: tuple[Work, ...] = ()
    """The pieces of work that a write made here is part of."""
    plan: Work | None = None
    """Inside a subtask, the work of all the supervisor's subtasks."""
    is_moot: Callable[[], bool] | None = None
    """Replaces the usual stop condition while budget is reserved for a child.

    Lending goes on until the child ends, even if this task is stopping.
    """

    @property
    def args(self) -> Value:
        """The current step's input. Until it has one, this is the enclosing step's input, or the task's."""
        return self.frames[-1].args if self.frames else self.names["input"]

    @property
    def state(self) -> TaskState:
        return self.run.state

    @property
    def definition(self) -> Definition:
        return self.run.state.definition

    @property
    def stopped(self) -> bool:
        return not self.is_undo and (self.is_moot() if self.is_moot else self._is_ending)

    @property
    def _is_interrupted(self) -> bool:
        return self.run.interrupted and not self.is_undo

    @property
    def _queue(self) -> str | None:
        return task_queue(served_name(self.state.top_team, self.sub_team)) if self.sub_team else None

    @property
    def _is_ending(self) -> bool:
        state = self.state
        called_off = (state.rejection is not None or state.recalled) and state.outcome is None
        return self.run.interrupted or called_off or any(fan_out.error for fan_out in self.fan_outs)

    @property
    def is_urgent(self) -> bool:
        return self.state.priority == "urgent" or any(
            it.dispatch and it.dispatch.urgent for it in self.frames
        )

    @property
    def stream(self) -> str:
        """The stream that this step's text goes to, or "" if it is not to be shown early."""
        return self.state.stream if self.is_answer and not self.state.chain.secrets else ""

    @property
    def hold(self) -> HoldState | None:
        return self.state.holds.get(self.path)

    @property
    def may_hold(self) -> bool:
        """Whether a failure or a spent budget may open a hold. Not in `finally`, where the outcome is fixed."""
        unattended = self.is_aside or self.state.outcome is not None or (self.is_moot and self._is_ending)
        return self.definition.team.on_failure == "hold" and not (unattended or self.is_undo)

    @property
    def holds_failures(self) -> bool:
        tolerated = any(len(it.failures) < it.tolerate for it in self.fan_outs)
        falls_back = self.definition.team.fallback is not None and self.state.failure is None
        # In a conversation, the person to ask is the one who waits for the reply.
        return self.is_undo or (self.may_hold and not (tolerated or falls_back or self.state.conversation))

    def within(self, work: Work) -> "Scope":
        return replace(self, works=(*self.works, work))

    def at(self, number: int) -> "Scope":
        """The scope of one item or round."""
        return replace(self, path=f"{self.path}[{number}]")

    def record(self, kind: EventKind, facts: Facts, payload: dict[str, Any] | None = None) -> Event:
        self.run.scheduler.add_load(_LOAD_OF_AN_EVENT)
        return self.state.chain.append(
            kind, workflow.now(), facts, payload, step=self.step, path=self.path, agent=self.agent
        )

    def masked(self, text: str) -> str:
        """Mask the secrets in text that leaves the task other than in its events."""
        return self.state.chain.secrets.text(text)

    def learn_from(self, name: str, value: Value, *, is_secret: bool = False) -> None:
        """Collect the secrets in the task's input or a step's result. `name` says which of them `value` is."""
        secrets, is_whole = (
            self.state.chain.secrets,
            True if is_secret else self.definition.secret_names.get(name),
        )
        if value.ref is not None and is_whole is not None:
            secrets.note_unseen()
        secrets.learn_marked(value.data)
        if is_whole:
            secrets.learn(value.data)

    def attribute(self, cause: Cause, action: Remedy, reason: str, by: str = "rules") -> None:
        """Record why something failed, and what is done about it."""
        self.record("attribution", {"cause": cause, "action": action, "by": by}, {"reason": reason})

    def record_wait(self, awaits: Literal["release", "worker"], why: str) -> None:
        self.record("waiting", {"why": why} if self.state.revision == 1 else {"why": why, "awaits": awaits})

    def warn(self, message: str) -> None:
        """Record a warning in the ledger and in the task's envelope."""
        message = clip(message, 1000)
        self.record("warning", {"message": message})
        self.state.list_warning(message)

    async def checkpoint(self, load: int = 0, until: Callable[[], bool] = lambda: True) -> None:
        """Return at a moment when new work of this load may start, and `until` holds.

        This is where coroutines rest while the task continues as new, and where they learn to stop.
        """
        run = self.run

        def is_ready() -> bool:
            return (self.is_moot is not None or not run.draining) and until()

        while not self.stopped:
            if not is_ready():
                await wait_until(lambda: self.stopped or is_ready())
            elif not run.scheduler.has_room(load):
                await run.scheduler.yield_workflow_task()
            else:
                run.scheduler.add_load(load)
                return
        raise Stopped

    async def wait(
        self,
        condition: Callable[[], bool],
        *,
        until: datetime | None = None,
        why: str | None = None,
        is_stoppable: bool = True,
    ) -> bool:
        """Wait for a condition, for a moment to come, or for the step to be stopped. Returns the condition.

        This is how a step waits for a person, a message, a turn in a queue, a loan, or the time of a retry.
        `why` labels its timer in Temporal's UI.
        """
        timeout = None if until is None else until - workflow.now()
        if timeout is None or timeout > timedelta(0):
            with suppress(TimeoutError):
                await wait_until(
                    lambda: condition() or (is_stoppable and self.stopped),
                    timeout=timeout,
                    summary=why and clip(why, 190),
                )
        return condition()

    async def sleep_until(self, moment: datetime | None, why: str) -> None:
        if moment is not None:
            await self.wait(lambda: False, until=moment, why=why)

    async def attempt(
        self, request: Attempt, reply_type: type[AnyReply], summary: str, **more: str
    ) -> AnyReply:
        """Make one model or tool attempt, with undelivered events attached. Call `checkpoint` first."""
        scheduler, chain = self.run.scheduler, self.state.chain
        attached, awaited = chain.take(ATTACHED_EVENTS_BYTES), list(chain.unconfirmed)
        scheduler.add_load(sum(event.carried_bytes for event in attached))
        started_at = workflow.now()
        try:
            reply = await scheduler.execute(
                request.model_copy(update={"events": attached, "awaited": awaited, **more}),
                reply_type,
                seconds=request.timeout + OUTAGE_SECONDS,
                summary=summary,
                retry=ONCE,
                urgent=self.is_urgent,
                cancel_when=lambda: self._is_interrupted,
                queue=self._queue,
            )
        except ActivityError as error:
            latency_ms = round((workflow.now() - started_at).total_seconds() * 1000)
            reply = reply_type(fault=_fault_of(error), latency_ms=latency_ms)
        chain.note_batch(attached, awaited, reply.delivered)
        if reply.fault is not None and reply.fault.kind == "lost":
            chain.put_back()
        return reply

    async def ask_coordinator(self, request: CoordinatorRequest, summary: str) -> CoordinatorReply:
        """Ask the team's coordinator. A cancellation waits for the reply, so that no lease is lost."""
        return await self.run.scheduler.execute(
            AskCoordinator(matter=request),
            CoordinatorReply,
            seconds=OUTAGE_SECONDS,
            summary=f"{self.path or 'task'}: {summary}",
            cancel_when=lambda: False,
        )

    async def compute(
        self, request: Request, result_type: type[Any], summary: str = "", *, is_stoppable: bool = False
    ) -> Any:
        """Have an activity work on values that are stored, or too much for a workflow task.

        A halt of the task cancels it. With `is_stoppable`, so does whatever else stops the step.
        """
        await self.run.scheduler.make_room(load_of(request, "the values that this step reads"))
        try:
            return await self.run.scheduler.execute(
                request,
                result_type,
                seconds=OUTAGE_SECONDS,
                summary=f"{self.path or 'task'}: {summary or f'{request.activity} a large value'}",
                cancel_when=lambda: self._is_interrupted or (is_stoppable and self.stopped),
                queue=self._queue,
            )
        except ActivityError as error:
            if isinstance(error.cause, CancelledError) or self._is_interrupted:
                raise Stopped from None
            raise Failure.of(error.cause) from None

    async def compute_locally(self, request: Request, result_type: type[Any]) -> Any:
        """Have this worker answer a quick request in a local activity, with no round trip through Temporal."""
        await self.run.scheduler.make_room(load_of(request, "the values that this step reads"))
        try:
            return await self.run.scheduler.execute_locally(request, result_type)
        except ActivityError as error:
            raise Failure.of(error.cause) from None


def load_of(request: Frozen, described: str) -> int:
    size_bytes = len(request.__pydantic_serializer__.to_json(request))
    if size_bytes > PAYLOAD_BYTES:
        limit = in_units(PAYLOAD_BYTES)
        raise Failure("too_large", f"{described} come to {in_units(size_bytes)}, and the limit is {limit}")
    return size_bytes


def _fault_of(error: ActivityError) -> Fault:
    """Turn an activity's failure into a fault.

    An activity returns its own faults as data, so one that fails was cancelled or lost with its worker.
    """
    if isinstance(error.cause, CancelledError):
        return Fault(kind="cancelled", message="it was cancelled", may_have_acted=True)
    silent = isinstance(error.cause, ActivityTimeout) and error.cause.type == TimeoutType.HEARTBEAT
    message = "its worker stopped answering" if silent else f"its worker dropped it ({error.cause})"
    return Fault(kind="lost", message=clip(message, 500), may_have_acted=True)
