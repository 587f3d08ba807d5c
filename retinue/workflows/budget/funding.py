"""Reserves the cost of one call in the budgets of the agent, the task, its parent and the team."""

from datetime import datetime, timedelta

from temporalio import workflow

from retinue.schemas.envelope import Spend
from retinue.schemas.errors import Failure
from retinue.schemas.hold import Answer
from retinue.schemas.payloads.coordination import Amount, Shortfall
from retinue.workflows.budget import leases
from retinue.workflows.budget.parent_link import borrow
from retinue.workflows.holds import holds
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.policy.retry import next_poll_time
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.scope import Scope

_TEAM = "the team"
_LONGEST_POLL_SECONDS = 60


async def reserve(scope: Scope, accounts: list[BudgetAccount], need: Spend, load: int) -> None:
    """Wait until the call may start, and reserve `need` in each of the accounts."""
    since = workflow.now()
    while True:
        if (waiting := scope.hold) is not None and waiting.subject == _TEAM:
            await _wait_for_the_team(scope, need)
        elif waiting is not None:
            topped_up = next(account for account in accounts if account.owner == waiting.subject)
            topped_up.top_up(_amount_in(await holds.await_decision(scope)))
        await scope.checkpoint(load, until=lambda: _is_decided(scope, accounts, need))
        if short := [
            (it, shortfall) for it in accounts if not it.reserved and (shortfall := it.shortfall(need))
        ]:
            _hold_or_fail(scope, short[0][0].owner, short[0][1])
        elif leases.covers(scope, need):
            break
        elif not leases.loan_covers(scope, need):
            await borrow(scope, need)
        else:
            await _lease(scope, need, since)
    for account in accounts:
        account.reserve(need)


def _is_decided(scope: Scope, accounts: list[BudgetAccount], need: Spend) -> bool:
    """Whether `reserve` can act now.

    A call that does not fit first waits for the calls in flight, and for a budget hold that another branch
    has opened.
    """
    held = {waiting.subject for waiting in scope.state.holds.values()}
    if short := [account for account in accounts if account.shortfall(need)]:
        return any(not it.reserved for it in short) and not any(it.owner in held for it in short)
    if not leases.loan_covers(scope, need):
        return not scope.run.borrowing and scope.state.loan.need is None
    return leases.covers(scope, need) or not (scope.run.leasing or _TEAM in held)


async def _lease(scope: Scope, need: Spend, since: datetime) -> None:
    run, nudges = scope.run, scope.run.nudges
    leased = await leases.renew(scope, Amount.of(need), {}, queues=scope.state.revision > 1)
    if leased.shortfall is not None:
        _hold_or_fail(scope, _TEAM, leased.shortfall)
    elif not leases.lease_covers(scope, need):
        now, jitter = workflow.now(), workflow.random().random()
        why = f"{scope.path}: other tasks hold the rest of the team's budget"
        if scope.state.revision == 1:
            await scope.sleep_until(next_poll_time(since, now, 5, jitter), why)
        else:
            # A holder that is terminated returns nothing, and the coordinator looks for such only when asked.
            moment = next_poll_time(since, now, _LONGEST_POLL_SECONDS, jitter, slowness=20)
            await scope.wait(lambda: run.nudges > nudges, until=moment, why=why)


async def _wait_for_the_team(scope: Scope, need: Spend) -> None:
    """Wait in a hold on the team's budget. It lapses if a new day, or another task's top-up, makes room."""
    while (waiting := scope.hold) is not None:
        moment = next_poll_time(waiting.hold.opened_at, workflow.now(), 300, workflow.random().random())
        answer = await holds.await_answer_before(scope, moment + timedelta(seconds=2))
        if answer is None:
            await scope.checkpoint(until=lambda: not scope.run.leasing)
            if (await leases.renew(scope, Amount.of(need), {})).shortfall is None and waiting.answer is None:
                holds.withdraw(scope, "lapsed")
        else:
            top_up = {holds.raise_if_rejected(scope, answer).hold_id: _amount_in(answer)}
            await wait_until(lambda: not scope.run.leasing)
            await leases.renew(scope, Amount.of(need), top_up)


def _hold_or_fail(scope: Scope, owner: str, shortfall: Shortfall) -> None:
    if not (scope.may_hold and shortfall.top_up):
        raise Failure("budget_exceeded", shortfall.message)
    headline = f"`{scope.agent or scope.step}` cannot go on: {shortfall.message}."
    by_agent = [
        f"{name}: {account.spent.tokens:,} tokens"
        for name, account in scope.state.agent_accounts.items()
        if account.spent.tokens
    ]
    sections = {
        "Spent by": by_agent,
        "A top-up": ["The amount below covers only the next call, so give more."],
    }
    holds.open_hold(scope, "budget", headline, sections, subject=owner, top_up=shortfall.top_up)


def _amount_in(answer: Answer) -> Amount:
    return Amount(tokens=answer.tokens or 0, usd=answer.usd or 0)
