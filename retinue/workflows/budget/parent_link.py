"""A child task's link to its parent: it borrows budget, and reports its spend, holds and result."""

from collections.abc import Callable
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from retinue.schemas.envelope import Error, Spend
from retinue.schemas.errors import Failure
from retinue.schemas.payloads.child_protocol import ChildReport, ChildResult, LoanReply
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.scope import Scope, Stopped

_HOLDS_SHOWN = 20


async def borrow(scope: Scope, need: Spend) -> None:
    """Ask the parent for enough budget for one call, and wait. The parent may lend more."""
    loan = scope.state.loan
    loan.asked, loan.need, loan.refusal = loan.asked + 1, need, None
    scope.run.borrowing = True
    try:
        await scope.wait(lambda: loan.need is None)
    finally:
        scope.run.borrowing = False
    if loan.need is not None:
        loan.asked, loan.need = loan.asked + 1, None
        raise Stopped
    if loan.refusal is not None:
        raise Failure(loan.refusal.code, loan.refusal.message)


def take_loan_reply(scope: Scope, reply: LoanReply) -> None:
    loan = scope.state.loan
    loan.granted = reply.granted
    if reply.answered == loan.asked:
        loan.need, loan.refusal = None, reply.refusal


class ParentLink:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._reported: Any = None if workflow.info().continued_run_id else self._reportable_state()
        self._orphaned = False

    async def work(self, until: Callable[[], bool]) -> None:
        while True:
            await wait_until(lambda: until() or self._reportable_state() != self._reported)
            if until():
                return
            await self.report()

    async def report(self, ending: ChildResult | None = None) -> None:
        run, state, info = self._scope.run, self._scope.state, workflow.info()
        loan, self._reported = state.loan, self._reportable_state()
        if self._keeps_nothing():
            loan.give_back(state.account)
            self._reported = self._reportable_state()
        report = ChildReport(
            child=info.workflow_id,
            spent=state.account.spent,
            returned=loan.returned,
            asked=loan.asked,
            need=loan.need,
            holds=run.open_holds[:_HOLDS_SHOWN],
            waits=run.open_waits,
            ending=ending,
        )
        assert info.parent is not None
        parent = workflow.get_external_workflow_handle(info.parent.workflow_id, run_id=info.parent.run_id)
        try:
            if not self._orphaned:
                with run.scheduler.counting():
                    await parent.signal("statement", report)
        except FailureError:
            self._orphaned, run.halt = True, run.halt or Stopped()
        if self._orphaned and loan.need is not None:
            loan.need, loan.refusal = None, Error(code="budget_exceeded", message="its parent has ended")

    def _keeps_nothing(self) -> bool:
        """Whether to return the unused loan: others may need it while the child waits for budget or a person."""
        run = self._scope.run
        return self._scope.state.loan.need is not None or (run.is_at_rest and not run.borrowing)

    def _reportable_state(self) -> Any:
        """A value that changes whenever the parent needs a new report."""
        state, loan = self._scope.state, self._scope.state.loan
        holds = [(hold.hold_id, hold.deadline) for hold in self._scope.run.open_holds[:_HOLDS_SHOWN]]
        unsettled = self._keeps_nothing() and not loan.is_settled(state.account)
        waits = [wait.wait_id for wait in self._scope.run.open_waits]
        return loan.asked, loan.returned, loan.settled_tokens, holds, waits, unsettled
