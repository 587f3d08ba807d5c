"""One task's page."""

import asyncio
import secrets
from typing import Any

from fastapi import APIRouter, Request, Response

from retinue.analytics.reads import overviews, queries, task_list
from retinue.client import Client
from retinue.console import service
from retinue.console.access import ClientDependency, Viewer
from retinue.console.pages.trying import input_field
from retinue.console.rendering import page
from retinue.console.views import task_view
from retinue.console.views.hold_view import Summary
from retinue.console.views.paging import Paging
from retinue.schemas.errors import Unavailable
from retinue.schemas.stream import in_place_of_an_answer

_STEP_ROWS = 200
_LIST_ROWS = 50
_ROUNDS = 30
_LISTS = ("undos", "messages", "tool_calls", "decisions")

router = APIRouter()


@router.get("/tasks/{id:path}")
async def task_page(
    request: Request, id: str, caller: Viewer, client: ClientDependency, stream: str = ""
) -> Response:
    """With `stream`, an operator sees the answer as it is written. In a conversation it is a message's id."""
    task = await service.task(client, caller, id, with_result=False)
    is_running = task.status in ("running", "waiting")
    values: dict[str, Any] = {
        "task": task,
        "is_running": is_running,
        "awaits_worker": is_running and await (await client.task(id)).awaits_worker(),
        "summary_of": Summary.of,
        "stream": stream if caller.has("operator") else "",
        "key": secrets.token_hex(8),
        "root": None,
    }
    try:
        values |= await _recorded(request, client, task, is_running=is_running)
    except Unavailable as error:
        return page(request, "task.html", status=503, problem=f"its steps cannot be shown: {error}", **values)
    return page(request, "task.html", **values)


async def _recorded(
    request: Request, client: Client, task: service.Task, *, is_running: bool
) -> dict[str, Any]:
    """What the ledger has of the task. An earlier task of another tenant may have had its id."""
    id, database = task.trace_id, await client.services.database()
    events = [event for event in await queries.events(database, id) if event["tenant"] == task.tenant]
    if not events:
        return {}
    first = next((event for event in events if event["kind"] == "task_started"), events[0])
    start: dict[str, Any] = {**first, "trace_id": id}
    end = next((event for event in reversed(events) if event["kind"] == "task_ended"), None)
    names = {(event["at"], event["seq"]): event["name"] for event in events}

    async def page_of(view: str) -> Any:
        paging = Paging(request, _LIST_ROWS, view)
        rows = await overviews.listed(database, view, start, _LIST_ROWS, paging.offset)
        named = [row | {"event": names.get((row["at"], row["seq"]), "")} for row in rows]
        return paging.of(named, rows[0]["total"] if rows else 0)

    async def body_of(event: dict[str, Any] | None) -> dict[str, Any]:
        found = event and await overviews.event(database, start, event["name"])
        return dict(found["payload"] or {}) if found else {}

    definition, feedback, undo, started, ended = await asyncio.gather(
        service.pinned_definition(client, start),
        overviews.feedback_on(database, start),
        queries.undo_of(database, id),
        body_of(start),
        body_of(None if is_running else end),
    )
    root, bars = task_view.waterfall(id, events, has_ended=not is_running)
    waits = await task_list.waits_of(database, [id]) if is_running else []
    values: dict[str, Any] = {
        "root": root,
        "is_recorded": end is not None and not is_running,
        "started": started,
        "ended": ended,
        "blocks": [
            it["why"]
            for it in waits
            if it["task_id"] == start["task_id"] and it["awaits"] in ("release", "worker")
        ],
        "spend": task_view.spend_in(events),
        "failures": Paging(request, 10, "failures").of_all(task_view.failures_in(root)),
        "diagram": task_view.diagram(definition, events, has_ended=not is_running) if definition else [],
        "steps": Paging(request, _STEP_ROWS, "steps").of_all(bars),
        "lists": dict(zip(_LISTS, await asyncio.gather(*map(page_of, _LISTS)), strict=True)),
        "undo": undo,
        "may_undo": bool(
            definition and definition.has_undo and any(it["facts"].get("undo") for it in events)
        ),
        "feedback": feedback,
        "trial": start["facts"].get("trial"),
        "rounds": None,
    }
    if start["facts"].get("conversation"):
        newest_first = (await service.rounds(client, id, task.tenant))[::-1]
        values["rounds"] = Paging(request, _ROUNDS, "rounds").of_all(newest_first)
        values["message_field"] = input_field(definition, "Message")
        values["in_place_of_an_answer"] = in_place_of_an_answer
    return values
