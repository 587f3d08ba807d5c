"""A task's side of the team's daily and monthly budgets."""

from temporalio import workflow

from retinue.schemas.envelope import Spend
from retinue.schemas.steward import Amount, Lease, Leased
from retinue.workflows.scope import Scope


def covers(scope: Scope, need: Spend) -> bool:
    state, lease = scope.state, scope.state.lease
    if not scope.definition.team.budget.periods:
        return True
    # After a reset, the run before may have returned the lease.
    valid = lease.day == workflow.now().date() and lease.holder == state.chain.chain_id
    left = lease.booked + lease.held - Amount.of(state.purse.spent, *state.purse.reserved, need)
    # Sums of prices are rounded, each in its own order.
    return valid and not scope.run.leasing and left.tokens >= 0 and left.usd > -1e-9


async def renew(scope: Scope, need: Amount, top_ups: dict[str, Amount]) -> Leased:
    """Only one renewal may be under way, so the caller first sees that `run.leasing` is false."""
    state, lease = scope.state, scope.state.lease
    spent = Amount.of(state.purse.spent)
    lease.number += 1
    asked = Lease(
        holder=state.chain.chain_id,
        number=lease.number,
        trace_id=state.chain.trace_id,
        tenant=state.chain.tenant,
        budgets=scope.definition.team.budget.periods,
        spent=spent - lease.booked,
        in_flight=Amount.of(*state.purse.reserved),
        need=need,
        top_ups=top_ups,
    )
    scope.run.leasing = True
    try:
        leased = (
            await scope.consult(asked, "lease from the team's budget" if need else "return the lease")
        ).leased
    finally:
        scope.run.leasing = False
    assert leased is not None
    lease.holder, lease.booked, lease.held, lease.day = asked.holder, spent, leased.held, leased.day
    return leased


async def give_back(scope: Scope) -> None:
    """A task that waits or ends keeps nothing that others could use."""
    if scope.state.lease.held and not scope.run.leasing:
        await renew(scope, Amount(), {})
