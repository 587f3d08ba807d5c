"""Runs a team from a form, or chats with it."""

import secrets
from typing import Any

from fastapi import APIRouter, Request, Response

from retinue.client import Client
from retinue.client.core import ServedName
from retinue.console import service
from retinue.console.access import Caller, ClientDependency, Operator
from retinue.console.rendering import page, path_of, redirect, status_of
from retinue.console.views import forms
from retinue.console.views.fields import Field, Typed
from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.value import digest

_SEND_AGAIN = "send it again when one runs. It is taken only once"

router = APIRouter()


def input_field(definition: Definition | None, label: str) -> Field:
    return Field.of("input", label, definition.team.input_json_schema if definition else {})


@router.get("/try")
async def try_page(request: Request, caller: Operator, client: ClientDependency, team: str = "") -> Response:
    teams = await service.working_teams(client)
    chosen = await service.served(client, team) if team else next(iter(teams), None)
    return _try_form(request, teams, chosen, {"tenant": next(iter(caller.tenants), "default")})


@router.post("/try")
async def try_team(request: Request, caller: Operator, client: ClientDependency, team: str) -> Response:
    typed = await forms.typed_in(request)
    tenant = caller.tenant_for(typed.get("tenant", "").strip() or None)
    definition = await service.served(client, team)
    try:
        await service.working(client, team)
        input = await _input_in(request, client, definition, typed, "Input")
        is_chat, trial = typed.get("way") == "chat", "dry" if typed.get("dry") else None
        # The same form, sent twice, starts one task.
        id = f"{team[:150]}-try-{digest(caller.name, typed, input)[:12]}"
        if is_chat:
            _check_not_blank(input)
            await client.converse(ServedName(team), id=id, tenant=tenant, trial=trial)
            return await _say(request, client, caller, id, input, typed)
        await client.start(ServedName(team), input, id=id, tenant=tenant, trial=trial, stream=True)
    except RetinueError as refusal:
        return _try_form(request, await service.working_teams(client), definition, typed, refusal)
    return redirect(request, path_of("tasks", id, stream="1"))


@router.post("/say/{id:path}")
async def say(request: Request, id: str, caller: Operator, client: ClientDependency) -> Response:
    chat, typed = await service.conversation(client, caller, id), await forms.typed_in(request)
    if typed.get("way") == "end":
        await chat.close()
        return redirect(
            request, path_of("tasks", id), "The conversation ends once it has answered its messages."
        )
    definition = await service.pinned_definition(client, await service.start_of(client, caller, id))
    try:
        input = await _input_in(request, client, definition, typed, "Message")
        _check_not_blank(input)
        return await _say(request, client, caller, id, input, typed)
    except RetinueError as refusal:
        values: dict[str, Any] = {"id": id, "field": input_field(definition, "Message"), "typed": typed}
        return page(request, "say.html", status=status_of(refusal), problem=f"not sent: {refusal}", **values)


async def _say(
    request: Request, client: Client, caller: Caller, id: str, input: Any, typed: Typed
) -> Response:
    chat = await service.conversation(client, caller, id)
    async with service.needing_a_worker(_SEND_AGAIN):
        message_id = await chat.send(input, id=digest(typed.get("once"), input)[:32])
    return redirect(request, path_of("tasks", id, stream=message_id) + "#say")


def _check_not_blank(message: Any) -> None:
    if message is None:
        raise RetinueError("write a message first")


async def _input_in(
    request: Request, client: Client, definition: Definition | None, typed: dict[str, str], label: str
) -> Any:
    await forms.store_uploads(request, client, typed)
    schema = definition.team.input_json_schema if definition else {}
    return forms.read_valid(input_field(definition, label), typed, schema)


def _try_form(
    request: Request,
    teams: list[Definition],
    chosen: Definition | None,
    typed: Typed,
    refusal: RetinueError | None = None,
) -> Response:
    return page(
        request,
        "try.html",
        status=status_of(refusal) if refusal else 200,
        problem=f"not started: {refusal}" if refusal else "",
        teams=[definition.team.name for definition in teams],
        chosen=chosen,
        field=input_field(chosen, "Input"),
        typed=typed,
        once=typed.get("once") or secrets.token_hex(8),
    )
