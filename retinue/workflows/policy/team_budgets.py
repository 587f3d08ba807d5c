"""A team's daily, monthly and batch budgets. Tasks lease from them, so most calls need no request."""

from collections import defaultdict
from datetime import date, datetime, timedelta

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.payloads.coordination import BATCH_OWNER, Amount, Lease, Leased, Recovered, Shortfall
from retinue.schemas.team_file.budget import Budget, PeriodBudget

MOST_ACCOUNTS = 20_000

_BATCH = "batch"
_BATCH_KEPT = timedelta(days=366)
_CALLS_PER_LEASE = 4
# Near the limit, a lease covers one call, or tasks would wait for what others hold and do not need.
_AMPLE_CALLS = 100
# The others only poll. Each workflow task goes through them all, and may signal them all.
_MOST_WAITERS = 200


class PeriodAccount(Mutable):
    """What is spent and leased of one budget, in one day, month or batch."""

    spent: Amount = Amount()
    held: Amount = Amount()
    top_ups: dict[str, Amount] = Field(default_factory=dict)
    kept_until: date | None = None

    def topped_up(self, budget: Budget) -> Budget:
        return sum(self.top_ups.values(), Amount()).added_to(budget)

    def excess(self, budget: Budget, more: Amount) -> dict[str, int | float]:
        return (self.spent + more).over(self.topped_up(budget))


class HeldLease(Mutable):
    workflow_id: str
    number: int
    held: Amount
    accounts: list[str]


class Waiter(Mutable):
    """A task whose call would fit the budgets, but for what other tasks hold."""

    need: Amount
    budgets: dict[str, Budget]
    """By the name of the account."""


class TeamBudgets(Mutable):
    today: date | None = None
    accounts: dict[str, PeriodAccount] = Field(default_factory=dict)
    holdings: dict[str, HeldLease] = Field(default_factory=dict)
    waiters: dict[str, Waiter] = Field(default_factory=dict)
    """By workflow id, in the order of their coming."""
    unknown_before: datetime | None = None
    """What was spent before this moment has yet to be read from the ledger. Until then, nothing is leased."""
    recovered_on: date | None = None
    """On this day, tasks may report on leases that an earlier coordinator gave them."""

    def lease(self, asked: Lease, today: date) -> Leased:
        """Replace a task's lease. A repeated request changes nothing.

        Spend counts for the day on which it was leased.
        """
        if (old := self.holdings.get(asked.holder)) is not None:
            if asked.number < old.number:
                return Leased(held=Amount(), day=today)
            self._close(asked.holder, asked.spent if asked.number > old.number else Amount())
        self._turn_to(today)
        budgets: dict[str, Budget] = {
            period: it for period, it in [*asked.budgets.items(), (_BATCH, asked.batch)] if it
        }
        names = {
            period: account_name(period, _owner(it, asked.tenant), today) for period, it in budgets.items()
        }
        if len(self.accounts) >= MOST_ACCOUNTS and not all(name in self.accounts for name in names.values()):
            message = f"the team keeps {MOST_ACCOUNTS:,} daily and monthly budgets, which is the limit"
            return Leased(held=Amount(), day=today, shortfall=Shortfall(message=message, top_up={}))
        accounts = {period: self.accounts.setdefault(name, PeriodAccount()) for period, name in names.items()}

        if _BATCH in accounts:
            accounts[_BATCH].kept_until = today + _BATCH_KEPT
        if old is None and (self.unknown_before or today == self.recovered_on):
            # The ledger may have had a part of this already, but nobody knows which.
            for account in accounts.values():
                account.spent += asked.spent

        def fits(calls: int) -> bool:
            if self.unknown_before:
                return False
            more = asked.in_flight + asked.need * calls
            return not any(it.excess(budgets[period], it.held + more) for period, it in accounts.items())

        shortfalls = [
            _shortfall(period, budgets[period], account, asked) for period, account in accounts.items()
        ]
        held = asked.in_flight + asked.need * (_CALLS_PER_LEASE if fits(_AMPLE_CALLS) else int(fits(1)))
        if held:
            self.holdings[asked.holder] = HeldLease(
                workflow_id=asked.workflow_id, number=asked.number, held=held, accounts=list(names.values())
            )
            for account in accounts.values():
                account.held += held
        shortfall = next(filter(None, shortfalls), None)
        if asked.queues and (held != asked.in_flight or shortfall):
            self.waiters.pop(asked.workflow_id, None)
        elif asked.queues and len(self.waiters) < _MOST_WAITERS:
            limits = {names[period]: Budget(tokens=it.tokens, usd=it.usd) for period, it in budgets.items()}
            self.waiters[asked.workflow_id] = Waiter(need=asked.need, budgets=limits)
        return Leased(held=held, day=today, shortfall=shortfall)

    def release_waiters(self) -> list[str]:
        """Take out the waiters that would now get another reply: a lease, or a shortfall."""
        if self.unknown_before:
            return []
        promised, released = defaultdict[str, Amount](Amount), []
        for workflow_id, waiter in self.waiters.items():
            need, limits = waiter.need, waiter.budgets.items()
            accounts = [(self.accounts.get(name, PeriodAccount()), name, budget) for name, budget in limits]
            if any(account.excess(budget, need) for account, _, budget in accounts):
                released.append(workflow_id)
            elif not any(it.excess(budget, it.held + promised[name] + need) for it, name, budget in accounts):
                released.append(workflow_id)
                for name in waiter.budgets:
                    promised[name] += need
        for workflow_id in released:
            del self.waiters[workflow_id]
        return released

    def superseded_by(self, asked: Lease) -> list[str]:
        """The holders that had the asking task's workflow id before it, as a run before a reset did."""
        if asked.holder in self.holdings:
            return []
        return [holder for holder, held in self.holdings.items() if held.workflow_id == asked.workflow_id]

    def forfeit(self, holder: str) -> None:
        """Charge a vanished task its whole lease, since nobody knows what it spent."""
        if holder in self.holdings:
            self._close(holder, self.holdings[holder].held)

    def recover(self, found: Recovered) -> None:
        """Add what the ledger has to what tasks have reported in the meantime."""
        assert self.unknown_before is not None
        day, self.unknown_before = self.unknown_before.date(), None
        for period, by_owner in found.spent.items():
            for owner, spent in by_owner.items():
                account = self.accounts.setdefault(account_name(period, owner, day), PeriodAccount())
                account.spent += spent
                self.recovered_on = day
                if period == _BATCH:
                    account.kept_until = day + _BATCH_KEPT
        for top_up in found.top_ups:
            for name in (name for name in top_up.accounts if name.startswith(_current(day))):
                account = self.accounts.setdefault(name, PeriodAccount())
                account.top_ups[top_up.hold_id] = Amount(tokens=top_up.tokens, usd=top_up.usd)

    def spent_in(self, period: str, today: date) -> Amount:
        """Over all tenants."""
        prefix = account_name(period, "", today)
        return sum((it.spent for name, it in self.accounts.items() if name.startswith(prefix)), Amount())

    def raised_by(self, hold_id: str) -> list[str]:
        return [name for name, account in self.accounts.items() if hold_id in account.top_ups]

    def _close(self, holder: str, spent: Amount) -> None:
        holding = self.holdings.pop(holder)
        for name in holding.accounts:
            self.accounts[name].held -= holding.held
            self.accounts[name].spent += spent

    def _turn_to(self, today: date) -> None:
        if today != self.today:
            current = _current(today)
            self.accounts = {
                name: it
                for name, it in self.accounts.items()
                if it.held or name.startswith(current) or (it.kept_until and today <= it.kept_until)
            }
            self.today = today


def account_name(period: str, owner: str, today: date) -> str:
    when = {"daily": today.isoformat(), "monthly": f"{today:%Y-%m}", _BATCH: _BATCH}[period]
    return f"{when} {owner}"


def _current(today: date) -> tuple[str, str]:
    """How the names of this day's and this month's accounts begin."""
    return account_name("daily", "", today), account_name("monthly", "", today)


def _owner(budget: Budget, tenant: str) -> str:
    if not isinstance(budget, PeriodBudget):
        return getattr(budget, "id", "")
    return tenant if budget.per == "tenant" else ""


def _shortfall(period: str, budget: Budget, account: PeriodAccount, asked: Lease) -> Shortfall | None:
    """Why the call would not fit this budget even if every lease came back unspent, or None.

    The request's top-ups are applied only to a budget that needs them.
    """
    if asked.need and account.excess(budget, asked.need):
        account.top_ups |= asked.top_ups
    if not (asked.need and (excess := account.excess(budget, asked.need))):
        return None
    if not isinstance(budget, PeriodBudget):
        # A batch is given more by running it again, so no task holds for it.
        short = Shortfall.of(BATCH_OWNER, "the remaining", budget, account.spent, asked.need, excess)
        return short.model_copy(update={"top_up": {}})
    owner = f"the tenant `{asked.tenant}`" if budget.per == "tenant" else "the team"
    return Shortfall.of(owner, f"its {period}", account.topped_up(budget), account.spent, asked.need, excess)
