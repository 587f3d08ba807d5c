"""`retinue worker`, less the safeguards that CHAOS_WITHOUT names. That shows that the checker can fail."""

import os
from itertools import count
from typing import Any

from retinue.analytics.database import Database
from retinue.cli import main
from retinue.workflows import approvals, budget, holds, tool_calls


def retry_doubtful_writes() -> None:
    tool_calls.in_doubt = lambda *_: False  # type: ignore[attr-defined]


def ignore_rejections() -> None:
    approvals.holds.decision = holds.answer  # type: ignore[attr-defined]


def ignore_budgets() -> None:
    budget.Purse.shortfall = lambda *_: None  # type: ignore[method-assign]


def trust_failed_inserts() -> None:
    insert, numbers = Database.insert, count(1)

    async def careless(*arguments: Any) -> None:
        if next(numbers) % 3:
            await insert(*arguments)

    Database.insert = careless  # type: ignore[method-assign, assignment]


SABOTAGE = {
    "in_doubt": retry_doubtful_writes,
    "approvals": ignore_rejections,
    "budgets": ignore_budgets,
    "inserts": trust_failed_inserts,
}

if __name__ == "__main__":
    for name in os.environ["CHAOS_WITHOUT"].split():
        SABOTAGE[name]()
    main()
