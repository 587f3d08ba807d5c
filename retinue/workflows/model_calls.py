"""Gets one reply from an agent's model: inside the budget, with bounded retries, all recorded."""

from temporalio import workflow

from retinue.schemas.calls import ModelReply, ModelRequest, Usage
from retinue.schemas.envelope import Spend
from retinue.schemas.errors import ErrorCode, Failure, clip
from retinue.schemas.limits import INLINE_BYTES
from retinue.workflows.budget import Purse, charge_for, most_input_tokens, reservation_for
from retinue.workflows.scope import Scope, Stopped, load_of
from retinue.workflows.state import Turn

_CODES: dict[str, ErrorCode] = {"timeout": "timeout", "too_large": "too_large"}


async def ask(scope: Scope, turn: Turn, request: ModelRequest) -> ModelReply:
    """Raises a `Failure` once this model's attempts are spent."""
    retries = scope.definition.agents[request.agent].retries
    while True:
        await scope.sleep_until(turn.attempts.not_before, f"{scope.path}: waiting to retry")
        reply = await _attempt(scope, turn, request)
        if (fault := reply.fault) is None:
            return reply
        if scope.stopped:
            raise Stopped
        if not turn.attempts.retry_after_fault(fault, retries, workflow.now(), workflow.random().random()):
            tries = turn.attempts.errors + turn.attempts.lost
            after = f" {tries} times" if tries > 1 else ""
            message = f"`{request.model}` failed `{request.agent}`{after}: {fault.message}"
            raise Failure(_CODES.get(fault.kind, "model_error"), message)


async def _attempt(scope: Scope, turn: Turn, request: ModelRequest) -> ModelReply:
    model = request.model
    purses = [scope.state.agent_purses[request.agent], scope.state.purse]
    load = load_of(request, f"the instructions and rounds of `{request.agent}`")
    reservation = reservation_for(model, most_input_tokens(request))
    await scope.checkpoint(load, until=lambda: _is_decided(purses, reservation))
    for purse in purses:
        if not purse.reserved and (shortfall := purse.shortfall(reservation)):
            raise Failure("budget_exceeded", shortfall)
    for purse in purses:
        purse.reserve(reservation)

    turn.attempts.made += 1
    number = turn.attempts.made
    reply = await scope.attempt(
        request, ModelReply, f"{scope.path}: {request.agent} asks {model} (#{number})"
    )

    estimated = reply.usage is None and (reply.fault is None or reply.fault.may_have_acted)
    usage = reply.usage or Usage()
    charge = reservation if estimated else charge_for(model, usage)
    for purse in purses:
        purse.settle(reservation, charge)
    for frame in scope.frames:
        frame.spend += charge
    facts = {"attempt": number, "model": model.name, "provider": model.provider_name, "estimated": estimated}
    facts |= usage.model_dump() | charge.model_dump()
    _record(scope, reply, facts)
    if reply.warning:
        scope.warn(f"`{model}`: {reply.warning}")
    if charge.tokens > reservation.tokens:
        scope.warn(f"`{model}` reported more tokens than a call can take, so a budget may have been passed")
    return reply


def _is_decided(purses: list[Purse], need: Spend) -> bool:
    """A call that does not fit waits for those in flight, which may cost less than they reserved."""
    short = [purse for purse in purses if purse.shortfall(need)]
    return not short or any(not purse.reserved for purse in short)


def _record(scope: Scope, reply: ModelReply, facts: dict[str, object]) -> None:
    facts["latency_ms"] = reply.latency_ms
    if fault := reply.fault:
        outcome = fault.kind if fault.kind in ("timeout", "lost", "cancelled") else "error"
        scope.record("model_call", facts | {"outcome": outcome, "error": fault.message})
    else:
        said = {"text": clip(reply.text, INLINE_BYTES), "calls": [call.name for call in reply.calls[:100]]}
        scope.record("model_call", facts | {"outcome": "ok", "finish": reply.finish}, said)
