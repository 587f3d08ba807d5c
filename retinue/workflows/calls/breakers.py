"""Reports the health of model calls to an agent's breaker, and waits while an agent or a tool is barred."""

from datetime import timedelta

from temporalio import workflow

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.breaker import Breaker, Health
from retinue.schemas.payloads.calls import FindFreeze, ModelReply, ToolReply
from retinue.schemas.payloads.coordination import Report
from retinue.schemas.team_file.definition import served_name
from retinue.schemas.values.value import digest
from retinue.workflows.budget.leases import give_back
from retinue.workflows.holds.summaries import one_line
from retinue.workflows.policy.retry import next_poll_time
from retinue.workflows.shared.notices import notify
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.scope import Scope

_LONGEST_POLL_SECONDS = 30


class Paused(Failure):
    """The agent's own model is paused, and a fallback may do the work."""


def caller_of(scope: Scope) -> str:
    return digest(scope.state.chain.chain_id, scope.path)[:16]


async def observe(scope: Scope, turn: Turn, reply: ModelReply) -> None:
    """Report a reply to the agent's breaker. A success is reported only if it has a count to clear."""
    if turn.model_index > 0:
        return
    if (fault := reply.fault) is not None:
        # A rate limit or a lost worker says nothing about the agent.
        if fault.kind in ("permanent", "transient", "timeout") and not fault.rate_limited:
            await report(scope, turn, "error", fault.message)
    elif reply.finish == "declined" and scope.definition.agents[scope.agent].breaker.refusals:
        await report(scope, turn, "refusal", "the model declined")
    elif turn.troubled or reply.suspect:
        await report(scope, turn, "ok", "")


async def report(scope: Scope, turn: Turn, health: Health, said: str) -> None:
    if scope.state.mode.trial:
        return
    chain, caller = scope.state.chain, caller_of(scope)
    # One user who keeps asking for what the agent declines must not pause it for the others.
    is_once = health == "refusal" and scope.state.revision > 1
    request = Report(
        agent=scope.agent,
        tenant=chain.tenant,
        caller=caller,
        attempt=digest(chain.task_id)[:16] if is_once else f"{caller}#{turn.attempts.made}",
        health=health,
        said=one_line(scope.masked(said), 200),
        settings=scope.definition.agents[scope.agent].breaker,
    )
    turn.troubled = health != "ok"
    breaker = (await scope.ask_coordinator(request, f"tell the breaker of {scope.agent}: {health}")).breaker
    if breaker is not None and breaker.tripped_by == request.attempt:
        scope.record("breaker_tripped", {"state": breaker.state, "reason": breaker.reason})
        footer = _how_to_release(scope, breaker)
        title = f"{chain.team}: {scope.agent} is {breaker.state}"
        await notify(scope, topic="breaker", title=title, body=breaker.description, footer=footer)


async def wait_out(scope: Scope, turn: Turn, breaker: Breaker) -> None:
    """Schedule the next attempt for a paused agent, or raise if the work should not wait for it."""
    if not breaker.frozen and len(scope.definition.models[scope.agent]) > 1:
        raise Paused("agent_paused", breaker.description)
    if not scope.may_hold or scope.state.mode.trial:
        raise Failure("agent_paused", breaker.description)
    now = workflow.now()
    if turn.barred_since is None:
        turn.barred_since = now
        _record_wait(scope, breaker)
    # A person may release it at any moment.
    moment = next_poll_time(turn.barred_since, now, _LONGEST_POLL_SECONDS, workflow.random().random())
    if (until := breaker.paused_until) and now < until <= moment:
        # The work that tripped the breaker would probably fail the trial too, so any other goes first.
        moment = until + timedelta(seconds=2 if breaker.tripped_by.startswith(caller_of(scope)) else 0)
    turn.attempts.not_before = moment
    await give_back(scope)


async def wait_for_release(scope: Scope, reply: ToolReply) -> bool:
    """If a freeze has barred a tool's attempt and the work may wait, wait for the release. Says whether it did."""
    if (breaker := reply.barred_by) is None:
        return False
    if not scope.may_hold or scope.state.mode.trial:
        scope.warn(f"a call at `{scope.path}` was not made: {breaker.description}")
        return False
    _record_wait(scope, breaker)
    await give_back(scope)
    since, is_frozen = workflow.now(), True
    request = FindFreeze(tool=breaker.tool, tenant=scope.state.chain.tenant)
    while is_frozen:
        moment = next_poll_time(since, workflow.now(), _LONGEST_POLL_SECONDS, workflow.random().random())
        await scope.sleep_until(moment, f"{scope.path}: {breaker.tool} is frozen")
        await scope.checkpoint()
        is_frozen = await scope.compute(request, bool, f"is {breaker.tool} still frozen?")
    return True


def _record_wait(scope: Scope, breaker: Breaker) -> None:
    scope.warn(f"`{scope.path}` had to wait: {breaker.description}")
    scope.record_wait("release", f"{breaker.description}; `{_how_to_release(scope, breaker)}` ends that")


def _how_to_release(scope: Scope, breaker: Breaker) -> str:
    top = scope.state.top_team
    team = top if breaker.is_inherited else served_name(top, scope.state.chain.team)
    return f"retinue {breaker.kind}s release {team} {breaker.name}"
