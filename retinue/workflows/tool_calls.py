"""Makes one tool call, and retries it only as far as its effect allows."""

from typing import Any

from temporalio import workflow

from retinue.schemas.calls import Fault, ToolReply, ToolRequest, Understand
from retinue.schemas.definition import ToolSpec
from retinue.schemas.errors import ErrorCode, Failure
from retinue.schemas.value import Value, digest
from retinue.workflows.scope import Scope, Stopped, load_of
from retinue.workflows.state import Call
from retinue.workflows.values import evaluate

MASKED = "[sensitive]"


class NothingDone(Failure):
    """The call failed and is known to have changed nothing, so an agent can be told and go on."""

    def __init__(self, code: ErrorCode, spec: ToolSpec, fault: Fault) -> None:
        super().__init__(code, f"`{spec.name}` failed: {_told(spec, fault)}")
        self.for_the_agent = f"`{spec.name}` failed: {fault.message}"


async def call_tool(scope: Scope, call: Call, spec: ToolSpec, arguments: Value, position: Any) -> ToolReply:
    """`position` tells this call from the others of its step, and stays the same over retries."""
    chain = scope.state.chain
    request = ToolRequest(
        tool=spec.name,
        effect=spec.effect,
        arguments=arguments,
        timeout=spec.timeout,
        trace_id=chain.trace_id,
        tenant=chain.tenant,
        idempotency_key=await _idempotency_key(scope, spec, arguments, position),
        run_id="",
    )
    while True:
        await scope.sleep_until(call.attempts.not_before, f"{scope.path}: waiting to retry {spec.name}")
        reply = await _attempt(scope, call, spec, request)
        if (fault := reply.fault) is None:
            return reply
        if _in_doubt(spec, fault) and not scope.run.interrupted:
            raise Failure("in_doubt", f"`{spec.name}` may or may not have acted: {_told(spec, fault)}")
        if scope.stopped:
            raise Stopped
        if not call.attempts.retry_after_fault(
            fault, spec.retries, workflow.now(), workflow.random().random()
        ):
            code: ErrorCode = fault.kind if fault.kind in ("timeout", "too_large") else "tool_error"
            harmless = spec.effect == "read" or not (fault.may_have_acted or call.attempts.made > 1)
            failure = NothingDone(code, spec, fault)
            raise failure if harmless else Failure(code, failure.message)


async def understood(scope: Scope, spec: ToolSpec, arguments: Value) -> Value:
    """The arguments in one spelling, so that a call is known again however it is worded."""
    request = Understand(tool=spec.name, arguments=arguments)
    reply: ToolReply = await scope.compute(request, ToolReply, f"read the arguments of {spec.name}")
    return arguments if reply.fault else reply.result


def call_facts(spec: ToolSpec, arguments: Value) -> dict[str, Any]:
    shown = MASKED if spec.sensitive else arguments.shown
    return {"tool": spec.name, "effect": spec.effect, "sensitive": spec.sensitive, "arguments": shown}


async def _idempotency_key(scope: Scope, spec: ToolSpec, arguments: Value, position: Any) -> str:
    chain = scope.state.chain
    if spec.key is None:
        return digest(chain.task_id, scope.path, position)[:32]
    arguments = await understood(scope, spec, arguments)
    value = await evaluate(scope, "{{ args[key] | default(none) }}", args=arguments, key=Value.of(spec.key))
    # A model may write an id as a number one time and as text the next.
    return digest(chain.tenant, spec.name, str(value.shown))[:32]


async def _attempt(scope: Scope, call: Call, spec: ToolSpec, request: ToolRequest) -> ToolReply:
    await scope.checkpoint(load_of(request, f"the arguments of `{spec.name}`"))
    call.attempts.made += 1
    number = call.attempts.made
    facts = call_facts(spec, request.arguments) | {
        "attempt": number,
        "idempotency_key": request.idempotency_key,
    }
    if spec.effect == "write" and scope.state.was_reset:
        message = "the workflow was reset, and the run before may have made this call"
        reply = ToolReply(fault=Fault(kind="lost", message=message, may_have_acted=True))
    else:
        if spec.effect != "read":
            scope.record("tool_started", facts)
        request = request.model_copy(update={"run_id": workflow.info().run_id})
        reply = await scope.attempt(
            request, ToolReply, f"{scope.path}: {spec.name} ({spec.effect}, #{number})"
        )

    facts["latency_ms"] = reply.latency_ms
    if (fault := reply.fault) is None:
        result = MASKED if spec.sensitive else reply.result.shown
        scope.record(
            "tool_call",
            facts | {"outcome": "ok", "result_bytes": reply.result.size_bytes},
            {"result": result},
        )
    else:
        acted = fault.completed and spec.effect != "read"
        outcome = "in_doubt" if _in_doubt(spec, fault) else "ok" if acted else "error"
        scope.record("tool_call", facts | {"outcome": outcome, "error": _told(spec, fault)})
        if outcome == "in_doubt" and scope.stopped:
            scope.warn(f"`{spec.name}` at `{scope.path}` may or may not have acted: {_told(spec, fault)}")
    return reply


def _in_doubt(spec: ToolSpec, fault: Fault) -> bool:
    return spec.effect == "write" and fault.may_have_acted and not fault.completed


def _told(spec: ToolSpec, fault: Fault) -> str:
    """What the ledger may say of a fault. A tool's own message may quote its arguments."""
    return MASKED if spec.sensitive and fault.kind in ("permanent", "transient") else fault.message
