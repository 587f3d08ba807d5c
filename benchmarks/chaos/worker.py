"""`retinue worker`, less the safeguards that CHAOS_WITHOUT names. That shows that the checker can fail."""

import os
from typing import Any

from retinue.cli import main
from retinue.workflows import approvals, budget, chain, holds, tool_calls


def retry_doubtful_writes() -> None:
    tool_calls.in_doubt = lambda *_: False  # type: ignore[attr-defined]


def ignore_rejections() -> None:
    approvals.holds.decision = holds.answer  # type: ignore[attr-defined]


def ignore_budgets() -> None:
    budget.Purse.shortfall = lambda *_: None  # type: ignore[method-assign]


def drop_undelivered_events() -> None:
    def note_ride(*_: Any) -> None:
        pass

    chain.Chain.note_ride = note_ride  # type: ignore[method-assign]


SABOTAGE = {
    "in_doubt": retry_doubtful_writes,
    "approvals": ignore_rejections,
    "budgets": ignore_budgets,
    "redelivery": drop_undelivered_events,
}

if __name__ == "__main__":
    for name in os.environ["CHAOS_WITHOUT"].split():
        SABOTAGE[name]()
    main()
