"""Makes one attempt at a tool call and records its outcome, whether that comes on time or late."""

from dataclasses import replace

from temporalio import workflow

from retinue.schemas.facts import ToolCalled
from retinue.schemas.hold import Answer
from retinue.schemas.payloads.calls import Fault, LateOutcome, ToolReply, ToolRequest
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.value import Value
from retinue.workflows.holds import holds
from retinue.workflows.policy.writes import leaves_in_doubt
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import UnconfirmedWrite
from retinue.workflows.state.scope import Scope

STILL_RUNNING = "The call may still be running. If its worker reports an outcome, this hold closes by itself."

_WAS_RESET = "the workflow was reset, and the run before may have made this call"
_LEFT_IN_DOUBT = "an earlier try at this work ended without knowing whether this call had acted"


def call_facts(spec: ToolSpec, arguments: Value) -> ToolCalled:
    shown = MASKED if spec.sensitive else arguments.shown
    return {"tool": spec.name, "effect": spec.effect, "sensitive": spec.sensitive, "arguments": shown}


async def attempt(
    scope: Scope, call: Call, spec: ToolSpec, request: ToolRequest, *, is_in_doubt: bool
) -> tuple[ToolReply, str]:
    """Make one attempt, or only record one if the call is in doubt already. Call `checkpoint` first.

    Returns the reply, and the id under which a write's late outcome would arrive.
    """
    state = scope.state
    call.attempts.made += 1
    facts = call_facts(spec, request.arguments) | {
        "attempt": call.attempts.made,
        "idempotency_key": request.idempotency_key,
        "hold_id": call.hold_id or ("" if spec.effect == "read" else scope.approval),
    }
    if request.access is not None:
        facts["shelf"] = request.access.shelf.model_dump()
    call.attempted_in = state.chain.chain_id
    attempt_id = f"{state.chain.chain_id}:{state.chain.seq}"
    if is_in_doubt:
        message = _LEFT_IN_DOUBT if call.may_have_acted else _WAS_RESET
        reply = ToolReply(fault=Fault(kind="lost", message=message, may_have_acted=True))
    else:
        if spec.effect != "read":
            scope.record("tool_started", facts)
        unconfirmed = UnconfirmedWrite(
            step=scope.step, path=scope.path, agent=scope.agent, tool=spec.name, facts=facts
        )
        if spec.effect == "write":
            state.journal.unconfirmed[attempt_id] = unconfirmed
        request = request.model_copy(update={"run_id": workflow.info().run_id, "attempt_id": attempt_id})
        summary = f"{scope.path}: {spec.name} ({spec.effect}, #{call.attempts.made})"
        reply = await scope.attempt(request, ToolReply, summary)
        reply, unconfirmed.recorded = unconfirmed.outcome or reply, True
        if not (reply.fault and reply.fault.may_be_running):
            state.journal.unconfirmed.pop(attempt_id, None)
    call.result_event = record(scope, spec, facts, reply)
    return reply, attempt_id


def take_late_outcome(task: Scope, late: LateOutcome) -> None:
    if (unconfirmed := task.state.journal.unconfirmed.get(late.attempt_id)) is None:
        return
    unconfirmed.outcome = late.reply
    if not unconfirmed.recorded:
        return
    del task.state.journal.unconfirmed[late.attempt_id]
    scope = replace(task, step=unconfirmed.step, path=unconfirmed.path, agent=unconfirmed.agent)
    spec, fault, waiting = task.definition.tools[unconfirmed.tool], late.reply.fault, scope.hold
    record(scope, spec, unconfirmed.facts | {"late": True}, late.reply)
    said = "it succeeded" if fault is None else fault_message(spec, fault)
    if waiting is None or waiting.subject != late.attempt_id or waiting.answer is not None:
        scope.warn(
            f"attempt {unconfirmed.facts['attempt']} of `{spec.name}` ended after its hold had closed: {said}"
        )
    elif fault is not None and leaves_in_doubt(spec, fault):
        ended = f"The call has since crashed: {' '.join(said.split())[:300]}"
        holds.update_hold(waiting, summary=waiting.hold.summary.replace(STILL_RUNNING, ended))
    else:
        waiting.late = late.reply
        task.state.journal.effects.note(spec.name, unconfirmed.path, fault is None or fault.completed)
        note = f"The worker reported the outcome: {said}"
        holds.close(
            scope,
            waiting,
            Answer(hold_id=waiting.hold.hold_id, decision="resolve", by=holds.ENGINE, note=note),
        )


def record(scope: Scope, spec: ToolSpec, facts: ToolCalled, reply: ToolReply) -> str:
    """Record an attempt's `tool_call` event. Returns the event's name if it holds a result, or else ""."""
    facts = facts | {"latency_ms": reply.latency_ms}
    if reply.saw:
        facts["saw"] = [seen.model_dump(exclude_defaults=True) for seen in reply.saw]
    scope.learn_from("" if scope.agent else scope.step, reply.result, is_secret=spec.sensitive)
    if spec.sensitive and reply.fault and fault_message(spec, reply.fault) == MASKED:
        scope.state.chain.secrets.learn(reply.fault.message)
    if reply.cached_from is not None:
        scope.record("cache_hit", {"cache": "tool", "match": "exact", "source_trace_id": reply.cached_from})
    fault = reply.fault
    if spec.acts and (fault is None or fault.may_have_acted or fault.completed):
        scope.state.journal.effects.note(
            spec.name, scope.path, True if fault is None or fault.completed else None
        )
    if fault is None:
        result = MASKED if spec.sensitive else reply.result.shown
        facts |= {"outcome": "ok", "result_bytes": reply.result.size_bytes}
        return scope.record("tool_call", facts, {"result": result}).name
    acted = fault.completed and spec.effect != "read"
    facts["outcome"] = "in_doubt" if leaves_in_doubt(spec, fault) else "ok" if acted else "error"
    scope.record("tool_call", facts | {"error": fault_message(spec, fault)})
    return ""


def fault_message(spec: ToolSpec, fault: Fault) -> str:
    """A fault's message for the ledger. A sensitive tool's own is masked, as it may quote the arguments."""
    return MASKED if spec.sensitive and fault.kind in ("permanent", "transient") else fault.message
