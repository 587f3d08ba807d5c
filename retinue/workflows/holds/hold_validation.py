"""Validates a person's answer to a hold. The first valid answer closes the hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory

from retinue.schemas.base import Mistake, first_fault
from retinue.schemas.errors import Failure, clip, suggest
from retinue.schemas.hold import REFUSED, Answer, Hold, why_closed
from retinue.schemas.payloads.calls import Forward
from retinue.teams.validation import mismatch
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.task_state import TaskState


class Refused(ApplicationError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason, type=REFUSED, non_retryable=True, category=ApplicationErrorCategory.BENIGN)


@contextmanager
def refusing(described: str) -> Iterator[None]:
    """Raise `Refused` if the block finds an update's argument malformed, or over a limit."""
    try:
        yield
    except ValidationError as invalid:
        raise Refused(f"{described} is malformed: {first_fault(invalid)}") from None
    except Failure as failure:
        raise Refused(failure.message) from None


def find_open_hold(state: TaskState, hold_id: str) -> HoldState:
    for waiting in state.holds.values():
        if waiting.is_open and waiting.hold.hold_id == hold_id:
            return waiting
    if (earlier := state.closed_holds.get(hold_id)) is None:
        raise Refused(f"the task has no open hold `{hold_id}`; `retinue holds` lists the open ones")
    raise Refused(why_closed(earlier.decision, earlier.by))


def parse_answer(argument: Any) -> Answer:
    with refusing("the answer"):
        return Answer.model_validate(argument).within_limits()


def validate_answer(state: TaskState, argument: Any) -> tuple[HoldState, Answer]:
    answer = parse_answer(argument)
    waiting = find_open_hold(state, answer.hold_id)
    if reason := _objection(waiting.hold, answer):
        raise Refused(reason)
    return waiting, answer


def _objection(hold: Hold, answer: Answer) -> str | None:
    # With no worker running, a hold's timer may be overdue and not yet have fired.
    if workflow.now() >= hold.deadline:
        return f"the time to answer ran out at {hold.deadline:%Y-%m-%d %H:%M:%S} UTC"
    if not hold.asks(answer.by):
        return f"`{answer.by}` may not answer this hold; it waits for {' or '.join(hold.approvers)}"
    if answer.decision not in hold.decisions:
        return (
            f"a hold of the kind `{hold.kind}` takes {' or '.join(hold.decisions)}, not `{answer.decision}`"
        )
    tops_up = hold.kind == "budget" and answer.decision == "approve"
    if tops_up and (missing := [unit for unit in hold.top_up if not getattr(answer, unit)]):
        return f"give a top-up in `{missing[0]}`; the next call needs at least {hold.top_up[missing[0]]}"
    if (answer.tokens or answer.usd) and not tops_up:
        return "only the approval of a budget takes a top-up"
    if answer.arguments and (reason := _objection_to_correction(hold, answer.decision, answer.arguments)):
        return reason
    if answer.decision == "resolve":
        return _schema_objection(hold, answer.data)
    return None if answer.data is None else "only `resolve` takes `data`"


def _objection_to_correction(hold: Hold, decision: str, arguments: dict[str, Any]) -> str | None:
    if decision != "approve" or hold.correctable is None:
        return "only the approval of one call, before its first attempt, takes `arguments`"
    free = hold.correctable["properties"]
    if (name := next((name for name in arguments if name not in free), None)) is not None:
        if name in hold.arguments:
            return f"`{name}` is bound by the team, so it cannot be corrected"
        return f"the tool has no parameter `{clip(name, 100)}`; {suggest(name, free)}"
    reason = mismatch(arguments, hold.correctable)
    return reason and f"`arguments` do not match the tool's parameters: {reason}"


def _schema_objection(hold: Hold, data: Any) -> str | None:
    try:
        reason = mismatch(data, hold.data_schema or {})
    except (Failure, Mistake) as error:
        reason = str(error)
    return reason and f"`data` does not match the step's schema: {reason}"


def is_for_a_child(scope: Scope, argument: Any) -> bool:
    shown = [hold.hold_id for child in scope.run.children.values() for hold in child.last.holds]
    return isinstance(argument, dict) and argument.get("hold_id") in shown


async def forward(scope: Scope, answer: Answer) -> Answer:
    update = workflow.current_update_info()
    assert update is not None
    request = Forward(answer=answer, update_id=update.id)
    try:
        return await scope.run.scheduler.execute(
            request, Answer, seconds=60, summary="answer a sub-team's hold"
        )
    except ActivityError as error:
        raise Refused(getattr(error.cause, "message", str(error))) from None
