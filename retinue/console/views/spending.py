"""Cost over a period, what caching has saved, and what is left of each budget."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

from retinue.analytics import definitions
from retinue.analytics.database import Database
from retinue.analytics.reads import overviews, recovery
from retinue.client import Client
from retinue.schemas.errors import RetinueError
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.team_file.definition import Definition, top_team_of
from retinue.workflows.policy.team_budgets import account_name

Unit = Literal["usd", "tokens"]

FIGURES = ("calls", "tokens", "usd", "unpriced", "estimates")

_SERIES = 6
_LISTED = 50
_MOST_DAYS = 1100
_FIRST_DAY, _LAST_DAY = date(2000, 1, 1), date(2100, 1, 1)


@dataclass(frozen=True)
class Period:
    """Whole days in UTC, the last one included."""

    first: date
    last: date

    def __post_init__(self) -> None:
        if self.last < self.first:
            raise RetinueError("the period ends before it begins")
        if self.days > _MOST_DAYS or not _FIRST_DAY <= self.first <= _LAST_DAY:
            raise RetinueError(
                f"a period may have at most {_MOST_DAYS:,} days, between the years 2000 and 2100"
            )

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1


def usual_periods(today: date) -> dict[str, Period]:
    end_of_last = today.replace(day=1) - timedelta(days=1)
    return {
        "This month": Period(today.replace(day=1), today),
        "Last month": Period(end_of_last.replace(day=1), end_of_last),
        "7 days": Period(today - timedelta(days=6), today),
        "30 days": Period(today - timedelta(days=29), today),
    }


@dataclass(frozen=True)
class Chart:
    unit: Unit
    names: list[str]
    days: dict[date, list[float]]
    """For each day, an amount for each name."""
    rows: list[dict[str, Any]]
    """The largest sums. A last row has all the others."""
    total: dict[str, Any]

    @property
    def top(self) -> float:
        return max(map(sum, self.days.values())) or 1


def chart(rows: list[dict[str, Any]], period: Period, unit: Unit | None) -> Chart:
    unit = unit or ("usd" if any(row["usd"] for row in rows) else "tokens")
    sums: dict[str, Counter[str]] = {}
    for row in rows:
        sums.setdefault(row["name"], Counter()).update({key: row[key] for key in FIGURES})
    ranked = sorted(sums, key=lambda name: -sums[name][unit])
    series = {
        name: index for index, name in enumerate(ranked if len(ranked) <= _SERIES else ranked[: _SERIES - 1])
    }
    names = [*series, *["all others"] * (len(ranked) > _SERIES)]
    amounts = {period.first + timedelta(days=n): [0.0] * len(names) for n in range(period.days)}
    for row in rows:
        amounts[date.fromisoformat(row["day"])][series.get(row["name"], -1)] += row[unit]

    def summed(title: str, parts: list[str]) -> dict[str, Any]:
        return {"name": title} | {key: sum(sums[name][key] for name in parts) for key in FIGURES}

    listed, others = [summed(name, [name]) for name in ranked[:_LISTED]], ranked[_LISTED:]
    listed += [summed(f"{len(others):,} others", others)] if others else []
    return Chart(unit, names, amounts, listed, summed("Total", ranked))


async def savings(database: Database, period: Period, tenants: Sequence[str]) -> dict[str, Any]:
    """A call records only what it has cost, so a provider's discount is worked out from the team's prices now."""
    (by_model, answers), known = await asyncio.gather(
        overviews.cache_use(database, period.first, period.last, tenants), definitions.all_newest(database)
    )
    prices = {
        (definition.team.name, str(model)): model.prices.get(0)
        for definition in known
        for models in definition.models.values()
        for model in models
    }
    prompts = {"tokens": 0, "usd": 0.0, "unpriced": 0}
    for row in by_model:
        prompts["tokens"] += row["read"]
        if (price := prices.get((row["team"], row["model"]))) is None:
            prompts["unpriced"] += row["read"]
            continue
        for tokens, rate in ((row["read"], price.cache_read), (row["written"], price.cache_write)):
            prompts["usd"] += 0 if rate is None else tokens * (price.input - rate) / 1e6
    return {"prompts": prompts, "answers": answers}


@dataclass(frozen=True)
class BudgetUse:
    team: str
    tenant: str
    period: str
    unit: Unit
    spent: float
    limit: float
    """With the top-ups."""
    topped_up: float

    @property
    def left(self) -> float:
        return max(self.limit - self.spent, 0)


async def budgets(client: Client, tenants: Sequence[str]) -> list[BudgetUse]:
    """The use of each budget, the fullest first. A sub-team has a budget under each team that uses it."""
    database = await client.services.database()
    newest = {definition.team.name: definition for definition in await definitions.all_newest(database)}
    uses = await asyncio.gather(
        *(
            _uses_of(database, served, definition, tenants)
            for served in await client.served_teams()
            if (top := newest.get(top_team_of(served)))
            and (definition := top.member(served.rpartition("/")[2]))
            and definition.team.budget.periods
        )
    )
    return sorted((use for own in uses for use in own), key=lambda use: -use.spent / use.limit)


async def _uses_of(
    database: Database, served: str, definition: Definition, tenants: Sequence[str]
) -> list[BudgetUse]:
    """A token that is limited to tenants does not see a budget that all tenants share."""
    now, uses = datetime.now(UTC), []
    found = await recovery.recover(database, served, definition, now, with_batches=False)
    for period, budget in definition.team.budget.periods.items():
        spent = {owner: it for owner, it in found.spent[period].items() if not tenants or owner in tenants}
        if budget.per == "team" and tenants:
            continue
        for owner, amount in (spent or {"": Amount()}).items():
            account = account_name(period, owner, now.date())
            added = sum((it for it in found.top_ups if account in it.accounts), Amount())
            whose = owner or ("each tenant" if budget.per == "tenant" else "")
            units: list[Unit] = ["usd", "tokens"]
            uses += [
                BudgetUse(served, whose, period, unit, getattr(amount, unit), limit, getattr(added, unit))
                for unit in units
                if (limit := getattr(added.added_to(budget), unit))
            ]
    return uses
