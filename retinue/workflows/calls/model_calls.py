"""Gets one reply from an agent's model: inside the budget, with bounded retries, all recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from temporalio import workflow

from retinue.schemas.envelope import Spend
from retinue.schemas.errors import ErrorCode, Failure
from retinue.schemas.ledger.facts import ModelCalled
from retinue.schemas.payloads.calls import Fault, ModelCall, ModelReply, Usage
from retinue.schemas.team_file.triage import Cause
from retinue.workflows.budget.funding import reserve
from retinue.workflows.budget.leases import give_back
from retinue.workflows.calls import breakers
from retinue.workflows.policy.attribution import cause_of, is_refusal
from retinue.workflows.policy.budget import charge_for, reservation_for
from retinue.workflows.policy.output_parsing import without_thoughts
from retinue.workflows.policy.retry import RATE_LIMIT_WAIT_SECONDS, most_lost_attempts, next_poll_time
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.journal import PendingCall
from retinue.workflows.state.scope import Scope, Stopped, load_of

_CODES: dict[str, ErrorCode] = {"timeout": "timeout", "too_large": "too_large"}
_SHORT_DELAY_SECONDS = 5


class AttemptsSpent(Failure):
    def __init__(self, code: ErrorCode, message: str, cause: Cause, fault: Fault | None = None) -> None:
        super().__init__(code, message)
        self.cause, self.fault = cause, fault


@dataclass(frozen=True)
class Prompt:
    request: ModelCall
    most_input_tokens: int
    record: Callable[[ModelReply, ModelCalled], None]
    """Records one attempt, given its reply and its facts."""
    adapt: Callable[[Fault], bool] = lambda _: False
    """Adapts to a fault that a shorter request would avoid, and says whether it did. That uses no attempt."""


async def call_model(scope: Scope, turn: Turn, prompt: Prompt) -> ModelReply | None:
    """Call the model, with retries. Returns None if `prompt.adapt` took a fault and needs a new request."""
    request, since = prompt.request, workflow.now()
    retries = scope.definition.agents[request.agent].retries
    most_lost = most_lost_attempts(scope.state.revision)
    while True:
        await scope.sleep_until(turn.attempts.not_before, f"{scope.path}: waiting to retry")
        reply = await _attempt(scope, turn, prompt)
        if reply.barred_by is not None:
            await breakers.wait_out(scope, turn, reply.barred_by)
            continue
        if reply.busy:
            turn.attempts.not_before = next_poll_time(since, workflow.now(), 30, workflow.random().random())
            continue
        turn.barred_since = None
        if await _waits_out_limit(scope, turn, request, reply.fault):
            continue
        if reply.fault is not None and prompt.adapt(reply.fault):
            turn.attempts.note(f"{request.model}: {reply.fault.message}")
            scope.attribute("transient", "retry", reply.fault.message)
            return None
        await breakers.observe(scope, turn, reply)
        if (fault := reply.fault) is None:
            return reply
        if scope.stopped:
            raise Stopped
        turn.attempts.note(f"{request.model}: {fault.message}")
        if _would_wait_too_long(scope, turn, request, fault) or not turn.attempts.retry_after_fault(
            fault, retries, workflow.now(), workflow.random().random(), most_lost
        ):
            tries = turn.attempts.errors + turn.attempts.lost
            after = f" {tries} times" if tries > 1 else ""
            message = f"`{request.model}` failed `{request.agent}`{after}: {fault.message}"
            raise AttemptsSpent(_CODES.get(fault.kind, "model_error"), message, cause_of(fault), fault)
        scope.attribute(cause_of(fault), "retry", fault.message)


async def _waits_out_limit(scope: Scope, turn: Turn, request: ModelCall, fault: Fault | None) -> bool:
    """If the provider is at a limit and the work may wait for it, schedule the next attempt."""
    attempts, model = turn.attempts, request.model
    if fault is None or not fault.rate_limited or scope.state.revision == 1:
        attempts.limited_since = None
        return False
    longest_seconds = model.rate_limit_wait or (0 if _has_fallback(scope, turn) else RATE_LIMIT_WAIT_SECONDS)
    is_first = attempts.limited_since is None
    if not attempts.wait_out_limit(fault, longest_seconds, workflow.now(), workflow.random().random()):
        return False
    if scope.stopped:
        raise Stopped
    if is_first:
        scope.record("waiting", {"why": f"`{model}` is at its limit: {fault.message}"})
    else:
        await give_back(scope)
    return True


def _would_wait_too_long(scope: Scope, turn: Turn, request: ModelCall, fault: Fault) -> bool:
    """Whether a retry would wait for a limit that the team has a fallback for, or has bounded the wait for."""
    is_bounded = _has_fallback(scope, turn) or request.model.rate_limit_wait is not None
    is_long = fault.rate_limited and (fault.retry_after or 0) > _SHORT_DELAY_SECONDS
    return is_bounded and is_long and scope.state.revision > 1


def _has_fallback(scope: Scope, turn: Turn) -> bool:
    return turn.model_index + 1 < len(scope.definition.models[scope.agent])


async def _attempt(scope: Scope, turn: Turn, prompt: Prompt) -> ModelReply:
    request = prompt.request.model_copy(update={"troubled": turn.troubled})
    model = request.model
    accounts = [scope.state.agent_accounts[request.agent], scope.state.account]
    reservation = reservation_for(model, prompt.most_input_tokens)
    await reserve(
        scope, accounts, reservation, load_of(request, f"the instructions and rounds of `{request.agent}`")
    )

    number = turn.attempts.made + 1
    request_id = f"{request.caller}-{number}"
    facts = ModelCalled(
        attempt=number,
        model=model.name,
        provider=model.provider_name,
        request_id=request_id,
        estimated=True,
        input_tokens=reservation.input_tokens,
        output_tokens=reservation.output_tokens,
        cost_usd=reservation.cost_usd,
    )
    scope.state.asking[scope.path] = PendingCall(
        step=scope.step, path=scope.path, agent=scope.agent, facts=facts
    )
    if request.streaming is not None:
        asked_at = round(workflow.now().timestamp() * 1e6)
        request = request.model_copy(
            update={"streaming": request.streaming.model_copy(update={"asked_at": asked_at})}
        )
    summary = f"{scope.path}: {request.agent} asks {model} (#{number})"
    reply = await scope.attempt(request, ModelReply, summary, request_id=request_id)
    del scope.state.asking[scope.path]
    if reply.barred_by or reply.busy:
        for account in accounts:
            account.settle(reservation, Spend())
        return reply

    turn.attempts.made = number
    if not reply.calls and is_refusal(without_thoughts(reply.text)):
        reply = reply.model_copy(update={"finish": "declined"})
    estimated = reply.usage is None and (reply.fault is None or reply.fault.may_have_acted)
    usage = reply.usage or Usage()
    charge = reservation if estimated else charge_for(model, usage)
    for account in accounts:
        account.settle(reservation, charge)
    turn.spend += charge
    for frame in scope.frames:
        frame.spend += charge
    prompt.record(reply, _with_outcome(facts | {"estimated": estimated}, reply, charge))
    if reply.warning:
        scope.warn(f"`{model}`: {reply.warning}")
    if charge.tokens > reservation.tokens:
        scope.warn(f"`{model}` reported more tokens than a call can take, so a budget may have been passed")
    elif usage.cost_usd is not None and usage.cost_usd > (reservation.cost_usd or inf):
        scope.warn(f"`{model}` billed more than its price allows for, so a budget may have been passed")
    return reply


def _with_outcome(facts: ModelCalled, reply: ModelReply, charge: Spend) -> ModelCalled:
    usage = reply.usage or Usage()
    facts = facts | {
        "input_tokens": charge.input_tokens,
        "output_tokens": charge.output_tokens,
        "cost_usd": charge.cost_usd,
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "latency_ms": reply.latency_ms,
    }
    if (fault := reply.fault) is None:
        return facts | {"outcome": "ok", "finish": reply.finish}
    return facts | {"outcome": fault.kind if fault.may_be_running else "error", "error": fault.message}
