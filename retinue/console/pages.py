"""The pages, and the forms on them."""

import asyncio
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote, urlencode

import orjson
from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from retinue.analytics import definitions, overviews, queries
from retinue.console import service, spending, task_view
from retinue.console.access import Bearer, Caller, ClientDependency, Operator, Viewer, authenticator_of
from retinue.console.rendering import page
from retinue.schemas import exact_json
from retinue.schemas.envelope import TaskStatus
from retinue.schemas.errors import Conflict, RetinueError
from retinue.schemas.hold import Decision, Hold

_PAGE_ROWS = 25

router = APIRouter()


async def _reader_of_a_hold(request: Request, hold_id: str, bearer: Bearer, key: str = "") -> Caller:
    """The caller of a hold's page: the holder of a link signed for this hold, or else whoever is signed in."""
    authenticator = authenticator_of(request)
    if (caller := await authenticator.link_holder(key, hold_id)) is None:
        caller = await authenticator.caller(request, bearer.credentials if bearer else None)
    request.state.caller = caller
    return await authenticator.admit(request, caller, "viewer" if request.method == "GET" else "approver")


Reader = Annotated[Caller, Depends(_reader_of_a_hold)]
Text = Annotated[str, Form()]


@router.get("/")
async def inbox(request: Request, caller: Viewer, client: ClientDependency) -> Response:
    holds = sorted(
        await service.holds(client, caller, None, None), key=lambda hold: not service.may_answer(caller, hold)
    )
    return page(request, "inbox.html", holds=holds[:200], count=len(holds), may_answer=service.may_answer)


@router.get("/holds/{hold_id:path}")
async def hold_page(request: Request, hold_id: str, caller: Reader, client: ClientDependency) -> Response:
    """Show a hold. This changes nothing, since chat programs fetch a link to preview it."""
    try:
        return _form(request, caller, await service.hold(client, caller, hold_id))
    except Conflict:
        closed = await service.closed_hold(client, caller, hold_id)
    task = closed and await service.task(client, caller, closed["trace_id"])
    return page(request, "closed.html", closed=closed, task=task)


@router.post("/holds/{hold_id:path}")
async def answer_hold(
    request: Request,
    hold_id: str,
    caller: Reader,
    client: ClientDependency,
    decision: Annotated[Decision, Form()],
    note: Text = "",
    data: Text = "",
    tokens: Text = "",
    usd: Text = "",
    arguments: Text = "",
) -> Response:
    own_page = f"/holds/{quote(hold_id, safe='')}" + (caller.link_key and f"?key={caller.link_key}")
    hold = await service.hold(client, caller, hold_id)
    details: dict[str, Any] = {"note": note.strip() or None}
    if decision == "approve":
        details |= {"tokens": tokens or None, "usd": usd or None}
    try:
        if decision == "approve" and arguments.strip():
            details["arguments"] = _json_in(arguments, "the correction")
        if decision == "resolve" and hold.needs_data:
            details["data"] = _data_in(data.replace("\r\n", "\n").strip(), hold)
        await service.answer(client, caller, hold_id, decision, **details)
    except RetinueError as refusal:
        typed = {"note": note, "data": data, "tokens": tokens, "usd": usd, "arguments": arguments}
        return _form(request, caller, hold, str(refusal), typed)
    return RedirectResponse(own_page, 303)


def _form(
    request: Request, caller: Caller, hold: Hold, problem: str = "", typed: dict[str, str] | None = None
) -> Response:
    values: dict[str, Any] = {
        "hold": hold,
        "may_answer": service.may_answer,
        "problem": problem,
        "typed": typed or {},
    }
    return page(request, "hold.html", status=409 if problem else 200, **values)


def _data_in(text: str, hold: Hold) -> Any:
    if not text:
        raise RetinueError("write the answer first")
    if hold.kind == "question" or (hold.data_schema or {}).get("type") == "string":
        return text
    return _json_in(text, "the result")


def _json_in(text: str, described: str) -> Any:
    try:
        return exact_json.loads_strictly(text)
    except exact_json.Inexact as error:
        raise RetinueError(str(error)) from None
    except orjson.JSONDecodeError as error:
        raise RetinueError(f"{described} has to be JSON, with quotes around text ({error})") from None


@router.get("/tasks")
async def tasks_page(
    request: Request,
    caller: Viewer,
    client: ClientDependency,
    team: str = "",
    tenant: str = "",
    status: Literal[TaskStatus, ""] = "",
    search: str = "",
    number: Annotated[int, Query(alias="page", ge=1, le=10**6)] = 1,
) -> Response:
    filters = {"team": team, "tenant": tenant.strip(), "status": status, "search": search.strip()}
    given: dict[str, Any] = {name: text for name, text in filters.items() if text}
    rows = await client.tasks(
        **given, limit=_PAGE_ROWS + 1, offset=(number - 1) * _PAGE_ROWS, tenants=caller.tenants
    )
    newer, older = (f"/tasks?{urlencode(given | {'page': number + step})}" for step in (-1, 1))
    return page(
        request,
        "tasks.html",
        rows=rows[:_PAGE_ROWS],
        filters=filters,
        teams=await definitions.teams(await client.services.database()),
        statuses=get_args(TaskStatus),
        newer=newer if number > 1 else "",
        older=older if len(rows) > _PAGE_ROWS else "",
    )


@router.post("/tasks/{id:path}/cancel")
async def cancel_task(id: str, caller: Operator, client: ClientDependency) -> Response:
    await service.task(client, caller, id)
    await (await client.task(id)).cancel()
    return RedirectResponse(f"/tasks/{quote(id, safe='')}", 303)


@router.get("/tasks/{id:path}")
async def task_page(request: Request, id: str, caller: Viewer, client: ClientDependency) -> Response:
    task, database = await service.task(client, caller, id), await client.services.database()
    events = [event for event in await queries.events(database, id) if event["tenant"] == task.tenant]
    values: dict[str, Any] = {
        "task": task,
        "has_events": bool(events),
        "most": task_view.MOST_ROWS,
        "may_answer": service.may_answer,
    }
    if events:
        first = next((event for event in events if event["kind"] == "task_started"), events[0])
        definition = await definitions.find(database, task.team, first["facts"].get("team_version", ""))
        definition = definition or await definitions.find(database, task.team)
        root, bars = task_view.waterfall(id, events)
        calls = [event["facts"] for event in events if event["kind"] == "model_call"]
        priced = [call["cost_usd"] for call in calls if call["cost_usd"] is not None]
        values |= await overviews.lists_of(database, id, first["task_id"], task_view.MOST_ROWS) | {
            "diagram": task_view.diagram(definition, events) if definition else [],
            "root": root,
            "undo": await queries.undo_of(database, id),
            "bars": bars,
            "tokens": sum(call["input_tokens"] + call["output_tokens"] for call in calls),
            "cost_usd": sum(priced) if priced or not calls else None,
        }
    return page(request, "task.html", **values)


@router.get("/cost")
async def cost_page(
    request: Request,
    caller: Viewer,
    client: ClientDependency,
    by: Literal["team", "agent", "model", "tenant"] = "team",
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    unit: Literal["usd", "tokens", ""] = "",
) -> Response:
    database = await client.services.database()
    chart = await spending.chart(database, by, days, unit or None, caller.tenants)
    return page(
        request,
        "cost.html",
        chart=chart,
        by=by,
        days=days,
        budgets=await spending.budgets(database, caller.tenants),
    )


@router.get("/agents")
async def agents_page(request: Request, caller: Viewer, client: ClientDependency) -> Response:
    agents, tools = await asyncio.gather(
        client.agents(tenants=caller.tenants), client.tools(tenants=caller.tenants)
    )
    return page(request, "agents.html", agents=agents, tools=tools)


@router.post("/agents")
async def order_agent(
    caller: Operator,
    client: ClientDependency,
    team: Text,
    order: Annotated[Literal["freeze", "release"], Form()],
    agent: Text = "",
    tool: Text = "",
    tenant: Text = "",
) -> Response:
    """Freeze or release an agent or a tool. With no tenant, the order is for all that the token covers."""
    if bool(agent) == bool(tool):
        raise RetinueError("give either `agent` or `tool`")
    freeze, release = (client.freeze_tool, client.release_tool) if tool else (client.freeze, client.release)
    send = freeze if order == "freeze" else release
    tenants: list[str | None] = [caller.tenant_for(tenant)] if tenant else [*caller.tenants] or [None]
    await asyncio.gather(*(send(team, agent or tool, by=caller.name, tenant=whose) for whose in tenants))
    return RedirectResponse("/agents", 303)
