"""Cost over time, and how much of each budget is spent."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

from retinue.analytics import definitions, overviews, queries
from retinue.analytics.database import Database

Unit = Literal["usd", "tokens"]

_SERIES = 6
_OTHERS = "all others"


@dataclass(frozen=True)
class Chart:
    unit: Unit
    names: list[str]
    days: dict[date, list[float]]
    """For each day, an amount for each name."""
    totals: list[dict[str, Any]]

    @property
    def top(self) -> float:
        return max(map(sum, self.days.values())) or 1


async def chart(
    database: Database, by: queries.Grouping, days: int, unit: Unit | None, tenants: Sequence[str]
) -> Chart:
    first = datetime.now(UTC).date() - timedelta(days=days - 1)
    rows = await overviews.cost_by_day(database, by, first, tenants)
    unit = unit or ("usd" if any(row["usd"] for row in rows) else "tokens")
    sums: dict[str, Counter[str]] = {}
    for row in rows:
        sums.setdefault(row["name"], Counter()).update(
            {key: row[key] for key in ("calls", "tokens", "usd", "unpriced")}
        )
    ranked = sorted(sums, key=lambda name: -sums[name][unit])
    names = ranked if len(ranked) <= _SERIES else [*ranked[: _SERIES - 1], _OTHERS]
    amounts = {first + timedelta(days=n): [0.0] * len(names) for n in range(days)}
    for row in (row for row in rows if date.fromisoformat(row["day"]) in amounts):
        amounts[date.fromisoformat(row["day"])][names.index(row["name"]) if row["name"] in names else -1] += (
            row[unit]
        )
    return Chart(unit, names, amounts, [{"name": name, **sums[name]} for name in ranked[:100]])


async def budgets(database: Database, tenants: Sequence[str]) -> list[dict[str, Any]]:
    """The use of each budget, the fullest first.

    A token that is limited to tenants does not see a budget that all tenants share.
    """
    today, found = datetime.now(UTC).date(), []
    for name in await definitions.teams(database):
        for period, budget in (await definitions.newest(database, name)).team.budget.periods.items():
            if budget.per == "team" and tenants:
                continue
            since = today if period == "daily" else today.replace(day=1)
            spent = await overviews.spend_of_team(
                database, name, since, tenants, per_tenant=budget.per == "tenant"
            )
            found += [
                {
                    "team": name,
                    "tenant": row["whose"],
                    "period": period,
                    "unit": unit,
                    "spent": row[unit],
                    "limit": limit,
                }
                for row in spent or [{"whose": "", "tokens": 0, "usd": 0}]
                for unit, limit in (("usd", budget.usd), ("tokens", budget.tokens))
                if limit is not None
            ]
    return sorted(found, key=lambda row: -row["spent"] / row["limit"])[:50]
