"""The list of tasks."""

import asyncio
from collections import defaultdict
from datetime import date
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator

from retinue.analytics import definitions
from retinue.analytics.reads import task_list
from retinue.client import Client
from retinue.client.errors import explaining
from retinue.console.access import Caller, ClientDependency, Viewer
from retinue.console.rendering import page
from retinue.console.views.paging import Paging
from retinue.schemas.envelope import WORKFLOW_TYPE, TaskStatus
from retinue.schemas.hold import holds_in
from retinue.schemas.ledger.feedback import Rating
from retinue.schemas.payloads.child_protocol import CHILD_MEMO, WAITING_MEMO
from retinue.schemas.signal import WAITS_MEMO
from retinue.schemas.team_file.definition import team_of
from retinue.temporal.rpc import running

Day = Annotated[date | None, BeforeValidator(lambda text: text or None)]
"""A date field that is left blank is sent as an empty text."""

AWAITED = {
    "person": "a person",
    "signal": "a signal",
    "time": "a time",
    "release": "a frozen agent or tool",
    "worker": "a worker",
}

_PAGE_ROWS = 25
_MOST_ASKED = 200

router = APIRouter()


@router.get("/tasks")
async def tasks_page(
    request: Request,
    caller: Viewer,
    client: ClientDependency,
    search: str = "",
    team: str = "",
    tenant: str = "",
    status: Literal[TaskStatus, ""] = "",
    awaits: Literal[task_list.Awaited, ""] = "",
    feedback: Literal[Rating, ""] = "",
    first_day: Day = None,
    last_day: Day = None,
) -> Response:
    filters = {"text": search.strip(), "team": team, "tenant": tenant.strip(), "status": status}
    filters |= {"awaits": awaits, "feedback": feedback}
    given: dict[str, Any] = filters | {"first_day": first_day, "last_day": last_day}
    given = {name: value for name, value in given.items() if value}
    untaken, is_cut = await _untaken(client, caller, given) if awaits == "worker" else ({}, False)
    paging, database = Paging(request, _PAGE_ROWS), await client.services.database()
    rows = await client.tasks(
        **given,
        limit=_PAGE_ROWS + 1,
        offset=paging.offset,
        tenants=caller.tenants,
        known_to_wait=list(untaken),
    )
    waits = defaultdict[str, list[str]](list)
    for wait in await task_list.waits_of(database, [row["trace_id"] for row in rows if not row["ended_at"]]):
        is_named = wait["awaits"] in ("signal", "time")
        waits[wait["task_id"]].append(wait["why"] if is_named else f"for {AWAITED[wait['awaits']]}")
    for row in (row for row in rows if row["trace_id"] in untaken):
        waits[row["task_id"]] = ["for a worker"]
    return page(
        request,
        "tasks.html",
        tasks=paging.of(rows, None),
        waits=waits,
        estimates=await task_list.estimates_of(database, [row["trace_id"] for row in rows]),
        unstarted=[untaken[id] for id in await task_list.unknown_among(database, list(untaken))],
        most_asked=_MOST_ASKED if is_cut else 0,
        filters=given,
        teams=await definitions.teams(database),
        statuses=get_args(TaskStatus),
        awaited=AWAITED,
    )


async def _untaken(
    client: Client, caller: Caller, filters: dict[str, Any]
) -> tuple[dict[str, dict[str, Any]], bool]:
    """The tasks whose work no worker has taken, by id, and whether there were too many to ask about.

    Only Temporal knows them, and it has to be asked about each.
    """
    busy: list[dict[str, Any]] = []
    with explaining():
        async for run in (await client.services.temporal()).list_workflows(running(WORKFLOW_TYPE)):
            memos, team = await run.memo(), team_of(run.task_queue)
            is_idle = holds_in(memos) or memos.get(WAITS_MEMO) or memos.get(WAITING_MEMO)
            if not (is_idle or CHILD_MEMO in memos) and filters.get("team", team) == team:
                busy.append({"trace_id": run.id, "team": team, "at": run.start_time})
            if len(busy) > _MOST_ASKED:
                break

    async def is_shown(task: dict[str, Any]) -> bool:
        if not await (handle := await client.task(task["trace_id"])).awaits_worker():
            return False
        tenant = task["tenant"] = await handle.tenant()
        return caller.can_access(tenant) and filters.get("tenant", tenant) == tenant

    shown = await asyncio.gather(*map(is_shown, busy))
    found = {task["trace_id"]: task for task, is_one in zip(busy, shown, strict=True) if is_one}
    return found, len(busy) > _MOST_ASKED
