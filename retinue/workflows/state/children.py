"""A parent's record of the budget lent to one running child.

Whatever is lent, and not yet reported as spent or returned, stays reserved in the parent's accounts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.child_protocol import ChildReport
from retinue.schemas.payloads.coordination import Amount
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.state.frames import Frame


@dataclass
class Child:
    id: str
    accounts: list[BudgetAccount]
    frames: Sequence[Frame]
    granted: Amount = field(default_factory=Amount)
    last: ChildReport = field(default_factory=lambda: ChildReport(child=""))
    _reserved: Spend | None = None

    def grant(self, need: Spend, calls: int) -> None:
        """Lend the child `calls` times `need`. The caller's reservation of `need` becomes part of the loan."""
        for account in self.accounts:
            account.settle(need, Spend())
        self.granted += Amount.of(need) * calls
        self._book(Spend(), self._outstanding)

    def take(self, report: ChildReport) -> None:
        charge, self.last = report.spent.since(self.last.spent), report
        self._book(charge, self._outstanding)

    def close(self) -> Amount:
        """End the loan. A child that sent no final report is charged all that it held; returns that amount."""
        forfeited = Amount() if self.last.ending else self._outstanding
        self._book(forfeited.as_spend(), Amount())
        return forfeited

    @property
    def _outstanding(self) -> Amount:
        return (self.granted - self.last.returned - Amount.of(self.last.spent)).at_least_zero()

    def _book(self, charge: Spend, outstanding: Amount) -> None:
        before, self._reserved = self._reserved, outstanding.as_spend() if outstanding.tokens else None
        for account in self.accounts:
            if before is not None:
                account.settle(before, Spend())
            if self._reserved is not None:
                account.reserve(self._reserved)
            account.spent += charge
        for frame in self.frames:
            frame.spend += charge
