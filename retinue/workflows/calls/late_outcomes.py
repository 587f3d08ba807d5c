"""Takes the outcome of a write that was given up, and tells people if it is not what they were counting on."""

from dataclasses import replace
from functools import partial

from retinue.schemas.hold import Answer
from retinue.schemas.notice import NOTICE_TYPE
from retinue.schemas.payloads.calls import Deliver, Errand, LateOutcome, ToolReply, late_delivery_id
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import digest
from retinue.workflows.calls.tool_attempts import (
    RAN_ABANDONED,
    STILL_RUNNING,
    fault_message,
    outcome_of,
    record,
)
from retinue.workflows.holds import holds
from retinue.workflows.policy.writes import leaves_in_doubt
from retinue.workflows.shared.notices import notice_input
from retinue.workflows.state.journal import UnconfirmedWrite
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.scope import Scope


def take_late_outcome(task: Scope, late: LateOutcome) -> None:
    journal = task.state.journal
    if (attempt := journal.unconfirmed.get(late.attempt_id)) is None:
        return
    attempt.outcome = late.reply
    if not attempt.recorded:
        return
    del journal.unconfirmed[late.attempt_id]
    scope = _scope_of(task, attempt)
    spec, fault, waiting = _spec_of(task, attempt), late.reply.fault, scope.hold
    record(scope, spec, attempt.facts | {"late": True}, late.reply)
    if (key := attempt.facts["idempotency_key"]) and "undo" in attempt.facts and not attempt.is_awaited:
        if _says_most(attempt, late.reply, journal.late_replies.get(key)):
            journal.late_replies[key] = late.reply
        # Its undo is waiting for this very outcome.
        if any(undoing.key == key for undoing in task.state.undoing.values()) and not attempt.retried:
            return
    said = "it succeeded" if fault is None else fault_message(spec, fault)
    if waiting is None or waiting.answer is not None or not _settles(waiting, late, attempt, spec):
        answer = waiting.answer if waiting else None
        if waiting and answer and waiting.subject == late.attempt_id:
            attempt.note_decision(answer.decision)
        is_given_up = scope.stopped or (answer is not None and answer.decision in ("reject", "timeout"))
        if is_taken := attempt.is_awaited and fault is None and not is_given_up:
            journal.late_results[attempt.path] = late.reply
        is_expected = is_taken and spec.effect == "idempotent"
        is_a_surprise = not is_expected and _surprise(spec, attempt, late.reply) is not None
        if is_a_surprise and task.state.revision > 1:
            journal.late[late.attempt_id] = attempt.model_copy(update={"outcome": ToolReply()})
        if is_a_surprise or task.state.revision == 1:
            scope.warn(
                f"attempt {attempt.facts['attempt']} of `{spec.name}` ended after its hold had closed: {said}"
            )
    elif fault is not None and leaves_in_doubt(spec, fault):
        ended = f"The call has since crashed: {' '.join(scope.masked(said).split())[:300]}"
        holds.update_hold(waiting, summary=waiting.hold.summary.replace(STILL_RUNNING, ended))
    else:
        waiting.late = late.reply
        journal.effects.note(spec.name, attempt.path, late.reply.has_acted)
        note = f"The worker reported the outcome: {said}"
        holds.close(
            scope,
            waiting,
            Answer(hold_id=waiting.hold.hold_id, decision="resolve", by=holds.ENGINE, note=note),
        )


def _says_most(attempt: UnconfirmedWrite, reply: ToolReply, known: ToolReply | None) -> bool:
    """That one attempt has done nothing does not show that the write has not acted, if it has had others."""
    return reply.has_acted or not (attempt.retried or (known and known.has_acted))


def _settles(waiting: HoldState, late: LateOutcome, attempt: UnconfirmedWrite, spec: ToolSpec) -> bool:
    """Whether the outcome bears on this hold. Any attempt of an idempotent call can give the call's result."""
    if spec.effect == "idempotent":
        return attempt.is_awaited and waiting.hold.kind == "failure" and late.reply.fault is None
    return waiting.subject == late.attempt_id


def errands_for(task: Scope, late: LateOutcome) -> list[Errand]:
    """What the worker still has to start, once it has signalled this outcome. This changes nothing in the task.

    A task that has ended cannot add to its chain, so the outcome then gets a chain of its own.
    """
    journal, name = task.state.journal, digest("late", late.attempt_id)[:32]
    # A run that was terminated or reset has not heard the signal, and still counts the attempt as unconfirmed.
    unheard = {id: it for id, it in journal.unconfirmed.items() if it.outcome is None}
    if (attempt := (unheard | journal.late).get(late.attempt_id)) is None:
        return []
    chain = task.state.chain.model_copy(update={"secrets": task.state.chain.secrets.model_copy(deep=True)})
    copy = replace(task.run, state=task.state.model_copy(update={"chain": chain}))
    scope, spec = _scope_of(replace(task, run=copy), attempt), _spec_of(task, attempt)
    facts, payload = outcome_of(scope, spec, attempt.facts | {"late": True}, late.reply)
    surprise, errands = _surprise(spec, attempt, late.reply), []
    if attempt.outcome is None and late.ended_at is not None:
        own = chain.beside(name).model_copy(update={"chain_id": name})
        append = partial(own.append, step=scope.step, path=scope.path, agent=scope.agent)
        append("tool_call", late.ended_at, facts, payload)
        if surprise:
            append("warning", late.ended_at, {"message": surprise})
        append("chain_ended", late.ended_at, {"last": True, "run_id": ""})
        errands.append(
            Errand(workflow_type="Delivery", id=late_delivery_id(name), argument=Deliver(events=own.outbox))
        )
    channels = task.definition.team.holds.notify if surprise and not task.state.mode.trial else None
    for number, channel in enumerate(channels or ()):
        title, body = f"{chain.team}: check a call of {spec.name}", f"Task {chain.trace_id}: {surprise}."
        notice_id = digest(name, number)[:32]
        argument = notice_input(scope, channel, notice_id, topic="late_write", title=title, body=body)
        errands.append(Errand(workflow_type=NOTICE_TYPE, id=f"retinue-notice-{notice_id}", argument=argument))
    return errands


def _surprise(spec: ToolSpec, attempt: UnconfirmedWrite, reply: ToolReply) -> str | None:
    """How the outcome differs from what the task went on with, if it does."""
    call, fault = f"`{spec.name}` at `{attempt.path}`", reply.fault
    if fault is not None and not fault.may_have_acted:
        return f"{call} did nothing, though a person resolved it as done" if attempt.resolved else None
    if attempt.resolved:
        return None
    acted = "has acted" if reply.has_acted else "may have acted"
    if reply.is_abandoned and spec.effect == "write" and not attempt.retried:
        return f"{call} {RAN_ABANDONED}"
    if attempt.retried:
        return f"{call} {acted} after a person had it retried, so it may have been made twice"
    return f"{call} {acted} after its task had been rejected, cancelled or otherwise stopped"


def _scope_of(task: Scope, attempt: UnconfirmedWrite) -> Scope:
    return replace(task, step=attempt.step, path=attempt.path, agent=attempt.agent)


def _spec_of(task: Scope, attempt: UnconfirmedWrite) -> ToolSpec:
    spec = attempt.tool_in(task.definition)
    assert spec is not None
    return spec.model_copy(update={"sensitive": attempt.facts["sensitive"]})
