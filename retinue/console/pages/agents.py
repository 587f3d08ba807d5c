"""The page of agents and tools, with their freezes."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from retinue.console.access import ClientDependency, Operator, Viewer
from retinue.console.rendering import page, redirect
from retinue.schemas.errors import RetinueError

Text = Annotated[str, Form()]

router = APIRouter()


@router.get("/agents")
async def agents_page(request: Request, caller: Viewer, client: ClientDependency) -> Response:
    agents, tools = await asyncio.gather(
        client.agents(tenants=caller.tenants), client.tools(tenants=caller.tenants)
    )
    return page(request, "agents.html", agents=agents, tools=tools)


@router.post("/agents")
async def order_agent(
    request: Request,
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
    send, name = freeze if order == "freeze" else release, agent or tool
    tenants: list[str | None] = [caller.tenant_for(tenant)] if tenant else [*caller.tenants] or [None]
    state = "frozen" if order == "freeze" else "released"
    outcome = f"`{name}` of `{team}` is {state}."
    if not all(await asyncio.gather(*(send(team, name, by=caller.name, tenant=whose) for whose in tenants))):
        outcome = (
            f"No worker serves `{team}`. The order is recorded, and `{name}` is {state} when one starts."
        )
    return redirect(request, "/agents", outcome)
