"""Opens, escalates and closes holds. A hold is a wait for a person.

A step opens a hold, which puts it in the task's state, and then calls `await_decision`. So a coroutine that
is rebuilt after continue-as-new finds `scope.hold`, and goes straight back to waiting.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, cast

from temporalio import workflow

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure
from retinue.schemas.hold import DECISIONS, HOLD_MEMO, HOLD_SECONDS, Answer, Hold, HoldKind
from retinue.schemas.ledger.facts import HoldClosed, HoldShown
from retinue.schemas.limits import SUMMARY_BYTES
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.steps import HoldSettings
from retinue.schemas.values.value import Value, as_text, digest
from retinue.workflows.holds.summaries import one_line, summary_of
from retinue.workflows.shared.notices import notify
from retinue.workflows.state.assignments import ask_aside
from retinue.workflows.state.frames import FanOut
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.scope import Rejected, Scope, Stopped

ENGINE = "retinue"
"""The `by` of an answer with which the engine itself closes a hold."""

ANY_ANSWER = {"type": ["string", "number", "boolean", "array", "object"]}

_CLOSED_REMEMBERED = 200
_PROSE_TIME = timedelta(seconds=4)
_TITLES: dict[HoldKind, str] = {
    "approval": "needs an approval",
    "budget": "has run out of budget",
    "failure": "has a failed step",
    "in_doubt": "has a write in doubt",
    "question": "has a question",
}


def open_hold(
    scope: Scope,
    kind: HoldKind,
    headline: str,
    sections: dict[str, list[str]],
    *,
    settings: HoldSettings | None = None,
    subject: str = "",
    is_secret: bool = False,
    **details: Any,
) -> None:
    """Add a hold for this step. `settings` override the team's, and `details` are fields of the `Hold`."""
    state, chain = scope.state, scope.state.chain
    state.holds_opened += 1
    hold = Hold(
        hold_id=f"{workflow.info().workflow_id}:{digest(chain.chain_id, state.holds_opened)[:8]}",
        **chain.model_dump(include={"trace_id", "team", "tenant"}),
        under=state.parent.under if state.parent else [],
        kind=kind,
        step=scope.path,
        summary=summary_of(scope, headline, sections),
        approvers=[],
        opened_at=workflow.now(),
        deadline=workflow.now(),
        **{"decisions": DECISIONS[kind]} | details,
    )
    overrides = {key: getattr(settings, key, None) for key in HoldSettings.model_fields}
    merged = scope.definition.team.holds.model_copy(
        update={k: v for k, v in overrides.items() if v is not None}
    )
    state.holds[scope.path] = HoldState(
        hold=hold, settings=merged, subject=subject, step=scope.step, agent=scope.agent, is_secret=is_secret
    )


async def await_decision(scope: Scope) -> Answer:
    """Wait for the answer to this step's hold. A timeout or `reject` ends the task."""
    return raise_if_rejected(scope, await await_answer(scope))


def raise_if_rejected(scope: Scope, given: Answer) -> Answer:
    if given.decision not in ("reject", "timeout"):
        return given
    _note_rejection(scope, given)
    raise Rejected(given)


def _note_rejection(scope: Scope, given: Answer) -> None:
    if scope.state.outcome is None and not scope.is_undo:
        scope.state.rejection = scope.state.rejection or given


async def await_answer(scope: Scope) -> Answer:
    """Wait for any answer, even a rejection. A hold that times out gives the decision `timeout`."""
    given = await await_answer_before(scope, None)
    assert given is not None
    return given


async def await_answer_before(scope: Scope, moment: datetime | None) -> Answer | None:
    waiting = scope.state.holds[scope.path]
    async with _run_summarizer(scope, waiting):
        await _wait(scope, waiting, moment)
    if waiting.answer is not None:
        del scope.state.holds[scope.path]
    return waiting.answer


async def _wait(scope: Scope, waiting: HoldState, moment: datetime | None) -> None:
    def is_moot() -> bool:
        # Somebody has to look into a write in doubt, even if a sibling branch has doomed the task.
        is_halted = scope.run.halt is not None and not scope.is_undo
        return is_halted or (scope.stopped and waiting.hold.kind != "in_doubt")

    while waiting.answer is None:
        if is_moot():
            withdraw(scope)
            raise Stopped
        if scope.state.mode.trial:
            nobody = Answer(
                hold_id=waiting.hold.hold_id, decision="timeout", by=ENGINE, note="A trial asks nobody."
            )
            close(scope, waiting, nobody)
            _note_rejection(scope, nobody)
        elif waiting.tier is None or workflow.now() >= waiting.hold.deadline:
            await _ask_next_tier(scope, waiting)
        elif moment is not None and workflow.now() >= moment:
            return
        else:
            await scope.wait(
                lambda: waiting.answer is not None or is_moot(),
                until=min(waiting.hold.deadline, moment or waiting.hold.deadline),
                why=f"{scope.path}: waiting for a person ({waiting.hold.kind})",
                is_stoppable=False,
            )


def close(scope: Scope, waiting: HoldState, given: Answer) -> None:
    """Close a hold with its answer, and record that. `scope` may be any scope of the task."""
    if waiting.tier is None:
        _record_opening(scope, waiting)
    waiting.answer = given
    scope.learn_from(waiting.step, Value(data=given.data), is_secret=waiting.is_secret)
    if given.arguments:
        scope.learn_from("", Value(data=given.arguments), is_secret=waiting.is_secret)
    facts = cast(HoldClosed, given.model_dump(exclude={"data", "arguments"}, exclude_none=True))
    facts["kind"] = waiting.hold.kind
    payload = {} if given.data is None else {"data": given.data}
    if given.arguments:
        payload["arguments"] = MASKED if waiting.is_secret else given.arguments
    _scope_of(scope, waiting).record("hold_closed", facts, payload or None)
    workflow.upsert_memo({_memo_key(waiting.hold): None})
    closed = scope.state.closed_holds
    closed[given.hold_id] = given.model_copy(update={"data": None, "note": None, "arguments": None})
    if len(closed) > _CLOSED_REMEMBERED:
        del closed[next(iter(closed))]


def withdraw(scope: Scope, why: str = "cancelled") -> None:
    """Close the step's hold, if it has one, because there is nothing left to decide."""
    waiting = scope.state.holds.pop(scope.path, None)
    if waiting is not None and waiting.answer is None:
        close(scope, waiting, Answer(hold_id=waiting.hold.hold_id, decision=why, by=ENGINE))


def update_hold(waiting: HoldState, **changes: Any) -> None:
    """Change a hold's fields, and update the memo from which holds are listed."""
    waiting.hold = waiting.hold.model_copy(update=changes)
    if waiting.is_open:
        workflow.upsert_memo({_memo_key(waiting.hold): waiting.listed})


def memos_of(holds: dict[str, HoldState]) -> dict[str, Any]:
    return {_memo_key(waiting.hold): waiting.listed for waiting in holds.values() if waiting.is_open}


@asynccontextmanager
async def _run_summarizer(scope: Scope, waiting: HoldState) -> AsyncIterator[None]:
    """Run the hold's summarizer beside the wait.

    The hold opens without the prose if that takes more than a few seconds, and gets it when it is ready.
    """
    if waiting.settings.summarizer is None or waiting.answer is not None:
        yield
        return
    brake = FanOut(tolerate=0)
    braked = replace(scope, fan_outs=(*scope.fan_outs, brake), is_undo=False, sub_team="")
    writing = asyncio.create_task(_add_prose(braked, waiting))
    try:
        if waiting.tier is None:
            await scope.wait(writing.done, until=workflow.now() + _PROSE_TIME, is_stoppable=False)
        yield
    finally:
        brake.error = Error(code="timeout", message="the hold has closed")
        await writing


async def _add_prose(scope: Scope, waiting: HoldState) -> None:
    assert waiting.settings.summarizer is not None
    brief = (
        f"In two sentences, tell the person who has to decide what matters here.\n\n{waiting.hold.summary}"
    )
    try:
        prose = await ask_aside(scope, waiting.settings.summarizer, brief, waiting.aside)
    except Failure as failure:
        scope.warn(f"a hold's summary has no prose: {failure.message}")
    except Stopped:
        pass
    else:
        words = one_line(scope.masked(as_text(prose)), 800)
        said = f"In the words of `{waiting.settings.summarizer}`, a model: {words}"
        update_hold(waiting, summary=f"{waiting.hold.summary}\n\n{said}")
    waiting.settings = waiting.settings.model_copy(update={"summarizer": None})


async def _ask_next_tier(scope: Scope, waiting: HoldState) -> None:
    await scope.run.scheduler.make_room(3 * SUMMARY_BYTES)
    if waiting.answer is not None:
        return
    tiers = waiting.settings.approvers or [[]]
    tier = 0 if waiting.tier is None else waiting.tier + 1
    if tier == len(tiers):
        close(scope, waiting, Answer(hold_id=waiting.hold.hold_id, decision="timeout", by=ENGINE))
        return
    waiting.tier = tier
    timeout = timedelta(seconds=waiting.settings.timeout or HOLD_SECONDS)
    update_hold(waiting, approvers=tiers[tier], deadline=workflow.now() + timeout)
    hold = waiting.listed
    if tier == 0:
        _record_opening(scope, waiting)
    else:
        scope.record("hold_escalated", {"hold_id": hold.hold_id, "approvers": hold.approvers})
    matter = "cannot undo a write" if hold.undo and hold.kind == "failure" else _TITLES[hold.kind]
    title = f"{hold.team} {'still ' * bool(tier)}{matter}"
    await notify(
        scope,
        waiting.settings.notify,
        topic="hold",
        title=title,
        body=hold.summary,
        footer=hold.how_to_answer,
        hold=hold,
    )


def _record_opening(scope: Scope, waiting: HoldState) -> None:
    facts = HoldShown(hold_id=waiting.hold.hold_id, kind=waiting.hold.kind, approvers=waiting.hold.approvers)
    _scope_of(scope, waiting).record("hold_opened", facts, {"summary": waiting.hold.summary})


def _scope_of(scope: Scope, waiting: HoldState) -> Scope:
    return replace(scope, step=waiting.step, path=waiting.hold.step, agent=waiting.agent)


def _memo_key(hold: Hold) -> str:
    return HOLD_MEMO + hold.hold_id.rpartition(":")[2]
