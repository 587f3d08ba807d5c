"""The page of cost and budgets, and its CSV."""

import asyncio
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from retinue.analytics.reads import overviews
from retinue.console.access import ClientDependency, Viewer
from retinue.console.pages.task_list import Day
from retinue.console.rendering import page, with_query
from retinue.console.views import spending
from retinue.console.views.paging import Paging
from retinue.trials.export import as_csv

Grouping = Literal["team", "agent", "model", "tenant"]

router = APIRouter()


def today() -> date:
    return datetime.now(UTC).date()


Today = Annotated[date, Depends(today)]


async def _period(
    now: Today,
    first_day: Day = None,
    last_day: Day = None,
    days: Annotated[int | None, Query(ge=1, le=366)] = None,
) -> spending.Period:
    """By default, this month. `days` counts back from today."""
    last = last_day or now
    return spending.Period(
        first_day or (now - timedelta(days=days - 1) if days else last.replace(day=1)), last
    )


Period = Annotated[spending.Period, Depends(_period)]


@router.get("/cost")
async def cost_page(
    request: Request,
    caller: Viewer,
    client: ClientDependency,
    period: Period,
    now: Today,
    by: Grouping = "team",
    unit: Literal["usd", "tokens", ""] = "",
) -> Response:
    database = await client.services.database()
    rows, savings, budgets = await asyncio.gather(
        overviews.cost_by_day(database, by, period.first, period.last, caller.tenants),
        spending.savings(database, period, caller.tenants),
        spending.budgets(client, caller.tenants),
    )
    return page(
        request,
        "cost.html",
        chart=spending.chart(rows, period, unit or None),
        by=by,
        period=period,
        periods={
            title: (it == period, with_query(request, first_day=it.first, last_day=it.last, days=None))
            for title, it in spending.usual_periods(now).items()
        },
        savings=savings,
        budgets=Paging(request, 20, "budgets").of_all(budgets),
    )


@router.get("/cost.csv")
async def cost_file(
    caller: Viewer, client: ClientDependency, period: Period, by: Grouping = "team"
) -> Response:
    """A row for each day and name."""
    database = await client.services.database()
    rows: list[dict[str, Any]] = [
        {
            "day": row["day"],
            by: row["name"],
            "calls": row["calls"],
            "tokens": row["tokens"],
            "cost_usd": None if row["unpriced"] == row["calls"] else Decimal(f"{row['usd']:.9f}"),
            "unpriced_calls": row["unpriced"],
            "estimated_calls": row["estimates"],
        }
        for row in await overviews.cost_by_day(database, by, period.first, period.last, caller.tenants)
    ]
    names = ["day", by, "calls", "tokens", "cost_usd", "unpriced_calls", "estimated_calls"]
    headers = {"Content-Disposition": f'attachment; filename="cost-by-{by}-{period.first}-{period.last}.csv"'}
    return Response(as_csv(names, rows), media_type="text/csv", headers=headers)
