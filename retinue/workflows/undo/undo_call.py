"""Undoes one write: finds out whether it acted, and then calls its undo as any other write is called."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow

from retinue.schemas.errors import Failure
from retinue.schemas.hold import Answer
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.computations import Join
from retinue.schemas.payloads.journal import Write
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.undo import RESULT, UndoOutcome
from retinue.schemas.values.value import NONE, Value, digest
from retinue.workflows.calls.arguments import Arguments, arguments_for
from retinue.workflows.calls.tool_attempts import STILL_RUNNING
from retinue.workflows.calls.tool_calls import ToolCall
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_call
from retinue.workflows.state.parts import Undoing
from retinue.workflows.state.scope import Rejected, Scope
from retinue.workflows.state.values import join_values
from retinue.workflows.undo import reports

# A write that was cancelled in flight usually reports within this time, and then nobody has to be asked.
_LATE_OUTCOME_WAIT = timedelta(seconds=30)


def begin_undo(scope: Scope, write: Write) -> Scope:
    """Give the write's undo a number, unless an earlier run has. Returns the scope of its events and its hold."""
    state = scope.state
    undoing = state.undoing.setdefault(write.identity, Undoing())
    if not undoing.number:
        state.undos_begun = undoing.number = state.undos_begun + 1
    step = f"(undo #{undoing.number})"
    sub_team = "" if write.team in ("", scope.state.chain.team) else write.team
    return replace(scope, step=step, path=f"{scope.path}/{step}".removeprefix("/"), sub_team=sub_team)


async def undo_one(scope: Scope, write: Write) -> None:
    undoing = scope.state.undoing[write.identity]
    scope.run.working[scope.path] = None
    outcome: UndoOutcome
    try:
        outcome, reason = await _settle_and_undo(scope, write, undoing)
    except Exception as ending:
        holds.withdraw(scope)
        outcome, reason = _what_is_left(scope, write, undoing, ending)
    del scope.run.working[scope.path]
    reports.report(scope, write, outcome, reason)


async def _settle_and_undo(scope: Scope, write: Write, undoing: Undoing) -> tuple[UndoOutcome, str]:
    member, journal = scope.definition.member(write.team), scope.state.journal
    if member is None or not {write.tool, write.undo} <= member.tools.keys():
        raise Failure(
            "tool_error", f"the team `{write.team}` no longer has `{write.tool}` and `{write.undo}`"
        )
    # It is given the call's arguments and result, so it has the same secrets.
    spec = member.tools[write.undo]
    spec = spec.model_copy(update={"sensitive": spec.sensitive or write.is_sensitive})
    if write.shares_its_effect:
        await scope.wait(lambda: not _is_being_called(scope, write.key))
        if journal.is_shared(write):
            return "did_nothing", "another call with the same idempotency key has the same effect"
    if _is_unsettled(write, undoing):
        undoing.key = write.key
        undoing.result = await _settle(scope, write, member.tools[write.tool], RESULT in spec.parameter_names)
        undoing.key = ""
        journal.effects.note(write.tool, write.path, undoing.result is not None)
        if undoing.result is None:
            return "did_nothing", "it did not act"
    journal.retire_key(write)
    given = await arguments_for(scope, spec, write.arguments)
    if RESULT in spec.parameter_names:
        result = undoing.result if write.result is None else write.result
        given = await join_values(
            scope, Join(mappings=[given], fields={RESULT: NONE if result is None else result})
        )
    arguments = Arguments(scope, spec, given, signature=digest("undo", write.identity)[:24])
    await ToolCall(scope, undoing.call, spec, arguments, undoes=write).make()
    return "undone", f"`{write.undo}` has undone it"


def _is_being_called(scope: Scope, key: str) -> bool:
    attempts = scope.state.journal.unconfirmed.values()
    return any(it.facts["idempotency_key"] == key and not it.recorded for it in attempts)


def _is_unsettled(write: Write, undoing: Undoing) -> bool:
    return write.outcome == "in_doubt" and undoing.result is None


async def _settle(scope: Scope, write: Write, spec: ToolSpec, needs_result: bool) -> Value | None:
    """The result of a write in doubt, as its worker or a person gives it. None if it did not act."""
    journal = scope.state.journal
    own = (it for it in journal.unconfirmed.values() if it.facts["idempotency_key"] == write.key)
    attempts = [attempt for attempt in own if not attempt.retried]

    def reported() -> ToolReply | None:
        reply = journal.late_replies.get(write.key)
        fault = reply.fault if reply else None
        # Another attempt of an idempotent call may have acted, although this one has not.
        is_known = not fault or fault.completed or (spec.effect == "write" and not fault.may_have_acted)
        return reply if is_known else None

    async def close_when_reported() -> None:
        await scope.wait(lambda: reported() is not None or scope.hold is None)
        if (waiting := scope.hold) is not None and waiting.answer is None:
            note = "The worker reported the outcome."
            answer = Answer(hold_id=waiting.hold.hold_id, decision="lapsed", by=holds.ENGINE, note=note)
            holds.close(scope, waiting, answer)

    if attempts and scope.hold is None:
        until = workflow.now() + _LATE_OUTCOME_WAIT
        await scope.wait(
            lambda: write.key in journal.late_replies, until=until, why=f"{scope.path}: in doubt"
        )
    if reported() is None or scope.hold is not None:
        if scope.hold is None:
            _ask_whether_it_acted(scope, write, spec, needs_result, may_be_running=bool(attempts))
        closing = asyncio.create_task(close_when_reported())
        answer = await holds.await_answer(scope)
        await closing
        if reported() is None:
            holds.raise_if_rejected(scope, answer)
            for attempt in attempts:
                attempt.resolved = answer.decision == "resolve"
            return Value.of(answer.data) if answer.decision == "resolve" else None
    reply = journal.late_replies[write.key]
    return reply.result if reply.has_acted else None


def _ask_whether_it_acted(
    scope: Scope, write: Write, spec: ToolSpec, needs_result: bool, *, may_be_running: bool
) -> None:
    advice = [
        *([STILL_RUNNING] if may_be_running else []),
        f"Look at the other system. If it acted, `resolve`{' with its result' * needs_result}, and "
        f"`{write.undo}` undoes it.",
        "If it did not, answer `retry`. Nothing is called then.",
        "`reject` leaves it as it is.",
    ]
    holds.open_hold(
        scope,
        "in_doubt",
        f"`{write.tool}` at `{write.path}` may or may not have acted, and has to be undone if it has.",
        {"What to do": advice} | describe_call(scope, spec, write.arguments, write.undo),
        arguments=write.arguments.shown,
        data_schema=spec.returns if needs_result else None,
        is_secret=spec.sensitive,
        undo="result" if needs_result else "acted",
    )


def _what_is_left(scope: Scope, write: Write, undoing: Undoing, ending: Exception) -> tuple[UndoOutcome, str]:
    if not isinstance(ending, Rejected):
        why = Failure.of(ending).message
    elif ending.answer.decision == "timeout":
        why = "nobody answered the hold"
    else:
        why = ": ".join(filter(None, [f"{ending.answer.by} left it", ending.answer.note]))
    if _is_unsettled(write, undoing):
        return "in_doubt", f"it may or may not have acted; {why}"
    if scope.path in scope.state.journal.effects.unknown.get(write.undo, ()):
        return "undo_in_doubt", f"`{write.undo}` may or may not have undone it; {why}"
    failed = "".join(f" ({line.partition(' ')[2]})" for line in undoing.call.attempts.log[-1:])
    return "not_undone", f"`{write.undo}` has not undone it{failed}; {why}"
