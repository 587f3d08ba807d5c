"""Ceilings on tokens and money."""

from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from retinue.schemas.base import (
    Mistake,
    Section,
)


class Budget(Section):
    tokens: int | None = Field(None, ge=1)
    """The most tokens to spend, input and output together."""
    usd: float | None = Field(None, gt=0)
    """The most to spend in US dollars. The models need known prices."""


def smallest(budgets: list[Budget]) -> Budget:
    return Budget(
        tokens=min((budget.tokens for budget in budgets if budget.tokens), default=None),
        usd=min((budget.usd for budget in budgets if budget.usd), default=None),
    )


class PeriodBudget(Budget):
    per: Literal["team", "tenant"] = "team"
    """Whether all tenants share the budget, or each has its own."""

    @model_validator(mode="after")
    def _check_has_a_limit(self) -> Self:
        if self.tokens is None and self.usd is None:
            raise Mistake("this budget has no limit", "give `tokens` or `usd`")
        return self


Period = Literal["daily", "monthly"]


class TeamBudget(Budget):
    """`tokens` and `usd` are for one task."""

    daily: PeriodBudget | None = None
    """The budget for all tasks of a UTC day."""
    monthly: PeriodBudget | None = None
    """The budget for all tasks of a UTC month."""

    @property
    def periods(self) -> dict[Period, PeriodBudget]:
        return {period: budget for period in get_args(Period) if (budget := getattr(self, period))}
