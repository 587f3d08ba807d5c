"""One event of a task, such as a model call, and the values that are stored apart from it."""

from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Query, Request, Response

from retinue.analytics import store
from retinue.analytics.database import Database
from retinue.analytics.reads import overviews, queries
from retinue.analytics.reads.prompts import prompts
from retinue.client import Client
from retinue.console import service
from retinue.console.access import Caller, ClientDependency, Viewer
from retinue.console.rendering import page
from retinue.schemas.errors import Failure, NotFound
from retinue.schemas.ledger.event import EVENT_NAME_LENGTH
from retinue.schemas.limits import MIB

Stored = Annotated[str, Query(pattern="^[0-9a-f]{64}$")]

_LARGEST_SHOWN_BYTES = 2 * MIB

router = APIRouter()


@router.get("/event/{id:path}")
async def event_page(
    request: Request,
    id: str,
    name: Annotated[str, Query(pattern=f"^[0-9a-f]{{{EVENT_NAME_LENGTH}}}$")],
    caller: Viewer,
    client: ClientDependency,
) -> Response:
    start, database = await service.start_of(client, caller, id), await client.services.database()
    if (event := await overviews.event(database, start, name)) is None:
        raise NotFound(f"the task `{id}` has no such event")
    if event["kind"] != "model_call":
        return page(request, "event.html", id=id, event=event)
    [call] = await prompts(database, id, event_name=name)
    return page(
        request,
        "model_call.html",
        id=id,
        event=event,
        call=call,
        tools=[
            _tool_in(line)
            for it in call["prompt"]
            if it["role"] == "tools"
            for line in it["text"].split("\n")
        ],
        refusals=await _refusals_of(database, id, event),
    )


@router.get("/value/{id:path}")
async def value_page(
    request: Request,
    id: str,
    stored: Stored,
    caller: Viewer,
    client: ClientDependency,
    download: bool = False,
) -> Response:
    content = await _stored_for(client, caller, id, stored)
    try:
        data = orjson.loads(content)
    except orjson.JSONDecodeError:
        raise NotFound(
            "this value may hold a secret, so it is stored encrypted, and cannot be shown"
        ) from None
    if download or len(content) > _LARGEST_SHOWN_BYTES:
        headers = {"Content-Disposition": f'attachment; filename="{stored[:12]}.json"'}
        return Response(content, media_type="application/json", headers=headers)
    return page(request, "value.html", id=id, stored=stored, data=data, size_bytes=len(content))


@router.get("/image/{id:path}")
async def image(id: str, stored: Stored, caller: Viewer, client: ClientDependency) -> Response:
    await _stored_for(client, caller, id, stored)
    found = await client.get_image(stored)
    return Response(found.content, media_type=found.media_type)


async def _stored_for(client: Client, caller: Caller, id: str, stored: str) -> bytes:
    """A stored value belongs to no tenant, so it is given only through a task that refers to it."""
    start, database = await service.start_of(client, caller, id), await client.services.database()
    if not await overviews.mentions(database, start, stored):
        raise NotFound(f"the task `{id}` has no such value")
    try:
        return await store.get(database, stored, None)
    except Failure:
        raise NotFound("this value has expired") from None


async def _refusals_of(database: Database, id: str, call: dict[str, Any]) -> list[str]:
    """Why the engine or a judge did not take the call's reply. That is recorded before its step's next call."""
    reasons = []
    for event in await queries.events(database, id):
        if (event["chain_id"], event["path"]) != (call["chain_id"], call["path"]) or event["seq"] <= call[
            "seq"
        ]:
            continue
        if event["kind"] in ("model_call", "step_ended"):
            break
        facts = event["facts"]
        if event["kind"] == "answer_refused" or (event["kind"] == "verdict" and not facts["passed"]):
            reasons.append(event["reason"] or "The reason has expired.")
        elif event["kind"] == "tool_call" and facts["outcome"] == "denied":
            reasons.append(f"its call of `{facts['tool']}` was denied: {facts.get('error', '')}")
    return list(dict.fromkeys(reasons))


def _tool_in(line: str) -> dict[str, Any]:
    """A tool's definition may have expired, or been cut."""
    try:
        return {"name": "", "description": "", "parameters": None} | dict(orjson.loads(line))
    except (orjson.JSONDecodeError, TypeError, ValueError):
        return {"name": "", "description": line, "parameters": None}
