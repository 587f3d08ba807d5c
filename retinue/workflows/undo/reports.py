"""Tells the ledger, the caller and people what was undone and what still stands."""

from retinue.schemas.errors import clip
from retinue.schemas.ledger.facts import Undone
from retinue.schemas.payloads.journal import Write
from retinue.schemas.secrets import MASKED
from retinue.schemas.undo import UndoOutcome, WriteReport
from retinue.workflows.holds.summaries import one_line
from retinue.workflows.shared.notices import notify
from retinue.workflows.state.scope import Scope

_IN_A_NOTICE = 10

_AFTER_A_RESET = (
    "the workflow was reset, so the writes that the run before made after that point were not undone; "
    "`retinue trace` shows them"
)


def report(scope: Scope, write: Write, outcome: UndoOutcome, reason: str) -> None:
    _note(scope, write, outcome)
    facts = Undone(
        tool=write.tool,
        write_path=write.path,
        arguments=MASKED if write.is_sensitive else write.arguments.shown,
        idempotency_key=write.key,
        undo=write.undo,
        outcome=outcome,
        reason=(reason := clip(reason, 600)),
    )
    scope.record("undo", facts)
    if outcome != "did_nothing":
        scope.state.list_write(_described(write, outcome, reason))


def report_no_undo(scope: Scope, write: Write) -> None:
    """Beyond those that the envelope lists, such a write gets no further event. Its call's own event has it."""
    outcome: UndoOutcome = "in_doubt" if write.outcome == "in_doubt" else "no_undo"
    reason = "it may or may not have acted, and has no undo" if outcome == "in_doubt" else "it has no undo"
    if scope.state.can_list_standing:
        report(scope, write, outcome, reason)
    else:
        _note(scope, write, outcome)
        scope.state.list_write(_described(write, outcome, reason))


async def tell_what_stands(scope: Scope, ending: str, *, has_failed: bool) -> None:
    """Send one notice for a task or a round. A sub-team leaves that to its parent."""
    state, chain = scope.state, scope.state.chain
    lines = [one_line(scope.masked(str(write))) for write in state.standing[:_IN_A_NOTICE]]
    if more := len(state.standing) + state.more_standing - len(lines):
        lines.append(f"and {more:,} more")
    if state.more_standing and state.parent is None:
        scope.warn(
            f"{state.more_standing:,} more writes stand than are listed; the view `tool_calls` has every call"
        )
    if has_failed and state.was_reset and scope.definition.has_undo:
        scope.warn(_AFTER_A_RESET)
        lines.append(_AFTER_A_RESET)
    if lines and state.parent is None:
        body = "\n- ".join([f"Task {chain.trace_id} {ending}. These writes still stand:", *lines])
        await notify(scope, topic="standing", title=f"{chain.team} has left writes standing", body=body)


def _note(scope: Scope, write: Write, outcome: UndoOutcome) -> None:
    scope.state.journal.note_undo(write, outcome)
    del scope.state.undoing[write.identity]


def _described(write: Write, outcome: UndoOutcome, reason: str) -> WriteReport:
    call = write.summarize().call
    return WriteReport(step=write.path, tool=write.tool, call=call, outcome=outcome, reason=reason)
