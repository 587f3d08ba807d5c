"""Makes one attempt at a tool call and records its outcome."""

from typing import Any, Literal, cast

from temporalio import workflow

from retinue.schemas.ledger.facts import ToolCalled
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import ToolSpec, defaults_in
from retinue.schemas.values.value import Value
from retinue.workflows.calls.resets import ancestors_of
from retinue.workflows.policy.writes import leaves_in_doubt
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import UnconfirmedWrite
from retinue.workflows.state.scope import Scope, Stopped

STILL_RUNNING = "The call may still be running. If its worker reports an outcome, this hold closes by itself."
RAN_ABANDONED = (
    "was still running when its task was reset or terminated. "
    "If a person had it retried after a reset, it may have been made twice"
)

_WAS_RESET = "the workflow was reset, and the run before may have made this call"
_LEFT_IN_DOUBT = "an earlier try at this work ended without knowing whether this call had acted"


def call_facts(spec: ToolSpec, arguments: Value) -> ToolCalled:
    shown = MASKED if spec.sensitive else arguments.shown
    return {"tool": spec.name, "effect": spec.effect, "sensitive": spec.sensitive, "arguments": shown}


async def attempt(
    scope: Scope, call: Call, spec: ToolSpec, request: ToolRequest, more: dict[str, Any], *, is_in_doubt: bool
) -> tuple[ToolReply, str]:
    """Make one attempt, or only record one if the call is in doubt already. Call `checkpoint` first.

    `more` has further facts for the ledger.
    Returns the reply, and the id under which a write's late outcome would arrive.
    """
    state = scope.state
    call.attempts.made += 1
    facts = call_facts(spec, _as_shown(spec, request)) | {
        "attempt": call.attempts.made,
        "idempotency_key": request.idempotency_key,
        "hold_id": call.hold_id or ("" if spec.effect == "read" else scope.approval),
    }
    facts |= cast(ToolCalled, more)
    if request.access is not None:
        facts["shelf"] = request.access.shelf.model_dump()
    call.attempted_in = state.chain.chain_id
    attempt_id = f"{state.chain.chain_id}:{state.chain.seq}"
    is_abandoned = False
    if is_in_doubt:
        message = _LEFT_IN_DOUBT if call.may_have_acted else _WAS_RESET
        reply = ToolReply(fault=Fault(kind="lost", message=message, may_have_acted=True))
    else:
        if spec.effect != "read":
            scope.record("tool_started", facts)
        unconfirmed = UnconfirmedWrite(
            step=scope.step,
            path=scope.path,
            agent=scope.agent,
            tool=spec.name,
            sub_team=scope.sub_team,
            facts=facts,
            is_awaited=state.revision > 1,
        )
        if spec.effect == "write" or (spec.acts and not spec.layer and state.revision > 1):
            if spec.effect == "write" and state.revision > 1:
                state.journal.note_retry(request.idempotency_key)
            state.journal.unconfirmed[attempt_id] = unconfirmed
        # An abandoned sub-team still undoes its writes, and runs its `finally`.
        is_of_the_flow = spec.acts and not scope.is_undo and state.outcome is None
        request = request.model_copy(
            update={"run_id": workflow.info().run_id, "attempt_id": attempt_id}
            | ({"ancestors": ancestors_of(scope)} if is_of_the_flow else {})
        )
        summary = f"{scope.path}: {spec.name} ({spec.effect}, #{call.attempts.made})"
        reply = await scope.attempt(request, ToolReply, summary)
        is_abandoned = reply.is_abandoned
        reply, unconfirmed.recorded = unconfirmed.outcome or reply, True
        # A read records no start, so a write that begins just after it has the same id.
        is_own = spec.effect != "read" or state.revision == 1
        if is_own and not (reply.fault and reply.fault.may_be_running and reply.fault.may_have_acted):
            state.journal.unconfirmed.pop(attempt_id, None)
    call.result_event = record(scope, spec, facts, reply)
    if is_abandoned:
        scope.run.halt = scope.run.halt or Stopped()
        if spec.effect == "write" and (reply.fault is None or reply.fault.may_have_acted):
            scope.warn(f"`{spec.name}` at `{scope.path}` {RAN_ABANDONED}")
    return reply, attempt_id


def _as_shown(spec: ToolSpec, request: ToolRequest) -> Value:
    """The arguments with the defaults that an approval has shown."""
    given = request.arguments
    if request.is_covered and request.approved is None and given.ref is None:
        return Value.of(defaults_in(spec.parameters) | given.data)
    return request.approved or given


def record(scope: Scope, spec: ToolSpec, facts: ToolCalled, reply: ToolReply) -> str:
    """Record an attempt's `tool_call` event. Returns the event's name if it holds a result, or else ""."""
    facts, payload = outcome_of(scope, spec, facts, reply)
    if reply.cached_from is not None:
        scope.record("cache_hit", {"cache": "tool", "match": "exact", "source_trace_id": reply.cached_from})
    if spec.acts and (reply.has_acted or (reply.fault and reply.fault.may_have_acted)):
        scope.state.journal.effects.note(spec.name, scope.path, True if reply.has_acted else None)
    event = scope.record("tool_call", facts, payload)
    return event.name if payload else ""


def record_turned_down(
    scope: Scope,
    name: str,
    spec: ToolSpec | None,
    arguments: Any,
    outcome: Literal["denied", "error"],
    reason: str,
) -> None:
    """Record a call that gets no attempt. `spec` is None if the team has no tool of that name."""
    sensitive = bool(spec and spec.sensitive)
    if sensitive:
        arguments = reason = MASKED
    facts = ToolCalled(tool=name, arguments=arguments, sensitive=sensitive, attempt=1, outcome=outcome)
    scope.record("tool_call", facts | {"error": reason})


def outcome_of(
    scope: Scope, spec: ToolSpec, facts: ToolCalled, reply: ToolReply
) -> tuple[ToolCalled, dict[str, Any] | None]:
    """The facts and the payload of a `tool_call` event. The task learns the reply's secrets."""
    facts = facts | {"latency_ms": reply.latency_ms}
    if reply.saw:
        facts["saw"] = [seen.model_dump(exclude_defaults=True) for seen in reply.saw]
    scope.learn_from("" if scope.agent else scope.step, reply.result, is_secret=spec.sensitive)
    if (fault := reply.fault) is None:
        facts |= {"outcome": "ok", "result_bytes": reply.result.size_bytes}
        return facts, {"result": MASKED if spec.sensitive else reply.result.shown}
    if spec.sensitive and fault_message(spec, fault) == MASKED:
        scope.state.chain.secrets.learn(fault.message)
    acted = fault.completed and spec.effect != "read"
    facts["outcome"] = "in_doubt" if leaves_in_doubt(spec, fault) else "ok" if acted else "error"
    return facts | {"error": fault_message(spec, fault)}, None


def fault_message(spec: ToolSpec, fault: Fault) -> str:
    """A fault's message for the ledger. A sensitive tool's own is masked, as it may quote the arguments."""
    return MASKED if spec.sensitive and fault.kind in ("permanent", "transient") else fault.message
