"""A task's share of outside budgets: a lease on the team's budgets, and a loan from its parent."""

from collections.abc import Callable

from temporalio import workflow

from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.coordination import Amount, Lease, Leased
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.scope import Scope


def covers(scope: Scope, need: Spend) -> bool:
    return lease_covers(scope, need) and loan_covers(scope, need)


def loan_covers(scope: Scope, need: Spend) -> bool:
    state = scope.state
    return state.parent is None or _is_enough(state.loan.unused(state.account), need)


def _is_enough(amount: Amount, need: Spend) -> bool:
    left = amount - Amount.of(need)
    # Sums of prices are rounded, each in its own order.
    return left.tokens >= 0 and left.usd > -1e-9


def lease_covers(scope: Scope, need: Spend) -> bool:
    state, lease = scope.state, scope.state.lease
    if not state.shares_a_budget:
        return True
    # After a reset, the run before may have returned the lease.
    valid = lease.day == workflow.now().date() and lease.holder == state.chain.chain_id
    left = lease.booked + lease.held - Amount.of(state.account.spent, *state.account.reserved)
    return valid and not scope.run.leasing and _is_enough(left, need)


async def renew(scope: Scope, need: Amount, top_ups: dict[str, Amount], *, queues: bool = False) -> Leased:
    """Report the spend so far and take a new lease.

    Only one renewal may be under way, so the caller first checks that `run.leasing` is false.
    """
    state, lease = scope.state, scope.state.lease
    spent = Amount.of(state.account.spent)
    lease.number += 1
    asked = Lease(
        holder=state.chain.chain_id,
        number=lease.number,
        workflow_id=workflow.info().workflow_id,
        tenant=state.chain.tenant,
        budgets=scope.definition.team.budget.periods,
        batch=state.batch,
        spent=spent - lease.booked,
        in_flight=Amount.of(*state.account.reserved),
        need=need,
        top_ups=top_ups,
        queues=queues,
    )
    scope.run.leasing = True
    try:
        leased = (
            await scope.ask_coordinator(asked, "lease from the team's budget" if need else "return the lease")
        ).leased
    finally:
        scope.run.leasing = False
    assert leased is not None
    lease.holder, lease.booked, lease.held, lease.day = asked.holder, spent, leased.held, leased.day
    return leased


async def give_back_at_rest(scope: Scope, until: Callable[[], bool]) -> None:
    """Return the spare lease whenever the task only waits for people, signals or time, which may last days.

    This runs beside the flow.
    """
    run, lease, account = scope.run, scope.state.lease, scope.state.account

    def has_spare() -> bool:
        spare = (
            lease.held.tokens > Amount.of(*account.reserved).tokens
            or lease.booked.tokens < account.spent.tokens
        )
        return (bool(lease.held) and spare) or _has_an_unreported_reset(scope)

    while scope.state.shares_a_budget:
        await wait_until(lambda: until() or (run.is_at_rest and has_spare()))
        if until():
            return
        await give_back(scope)


async def give_back(scope: Scope) -> None:
    """Return the unused loan and lease, so that others can use them while this task waits or after it ends."""
    if scope.state.parent is not None and not scope.run.borrowing:
        scope.state.loan.give_back(scope.state.account)
    if (scope.state.lease.held or _has_an_unreported_reset(scope)) and not scope.run.leasing:
        await renew(scope, Amount(), {})


def _has_an_unreported_reset(scope: Scope) -> bool:
    """The run before a reset may have taken a lease. Any request from the new run has that one forfeited."""
    state = scope.state
    is_unreported = state.was_reset and state.lease.holder != state.chain.chain_id
    return is_unreported and state.shares_a_budget and state.revision > 1
