"""What a person can do to a task: cancel it, send it a signal, undo it, and rate it."""

import asyncio
import secrets
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response

from retinue.client import Client, TaskHandle
from retinue.console import service
from retinue.console.access import Approver, Caller, ClientDependency, Operator
from retinue.console.rendering import page, path_of, redirect, status_of
from retinue.console.views import forms
from retinue.console.views.fields import EXPECTED, Field, Typed
from retinue.schemas.errors import Conflict, RetinueError
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import digest

_WORKER_SECONDS = 5

router = APIRouter()


@router.post("/tasks/{id:path}/cancel")
async def cancel_task(request: Request, id: str, caller: Operator, client: ClientDependency) -> Response:
    task, handle = await service.task(client, caller, id, with_result=False), await client.task(id)
    try:
        await handle.cancel()
    except Conflict:
        return redirect(request, path_of("tasks", id), "The task has already ended.")
    outcome = "The task is being cancelled. It first undoes its writes, and runs its `finally`."
    if not await _is_taken_up(handle):
        outcome = f"No worker serves `{task.team}`. The cancel is recorded, and takes effect when one starts."
    return redirect(request, path_of("tasks", id), outcome)


async def _is_taken_up(task: TaskHandle) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_WORKER_SECONDS):
            while await task.awaits_worker(seconds=0):  # noqa: ASYNC110  (no event to wait on)
                await asyncio.sleep(0.1)
        return True
    return False


@router.get("/signal/{id:path}")
async def signal_page(
    request: Request, id: str, name: str, caller: Operator, client: ClientDependency, key: str = ""
) -> Response:
    return _signal_form(request, id, name, key, await _signal_schema(client, caller, id, name), {})


@router.post("/signal/{id:path}")
async def send_signal(
    request: Request, id: str, name: str, caller: Operator, client: ClientDependency, key: str = ""
) -> Response:
    schema, typed = await _signal_schema(client, caller, id, name), await forms.typed_in(request)
    try:
        await forms.store_uploads(request, client, typed)
        data = forms.read_valid(_signal_field(schema), typed, schema)
        # The same form, sent twice, is one signal.
        await (await client.task(id)).signal(name, data, id=digest(typed.get("once"), data), key=key or None)
    except RetinueError as refusal:
        return _signal_form(request, id, name, key, schema, typed, refusal)
    return redirect(request, path_of("tasks", id), f"The task has taken the signal `{name}`.")


async def _signal_schema(client: Client, caller: Caller, id: str, name: str) -> JsonSchema:
    await service.task(client, caller, id, with_result=False)
    definition = await service.pinned_definition(client, await service.start_of(client, caller, id))
    schemas = [schema for schema in definition.signal_schemas.get(name, ()) if schema] if definition else []
    if len(schemas) < 2:
        return schemas[0] if schemas else {}
    # A signal has to fit every step that waits for its name, so the form has the fields of them all.
    fields = {key: part for schema in schemas for key, part in schema.get("properties", {}).items()}
    required = [*dict.fromkeys(key for schema in schemas for key in schema.get("required", ()))]
    return schemas[0] | {"allOf": schemas} | ({"properties": fields, "required": required} if fields else {})


def _signal_field(schema: JsonSchema) -> Field:
    return Field.of("data", "Its data", schema)


def _signal_form(
    request: Request,
    id: str,
    name: str,
    key: str,
    schema: JsonSchema,
    typed: Typed,
    refusal: RetinueError | None = None,
) -> Response:
    values: dict[str, Any] = {
        "id": id,
        "name": name,
        "key": key,
        "field": _signal_field(schema),
        "typed": typed,
    }
    if refusal:
        values |= {"status": status_of(refusal), "problem": f"not sent: {refusal}"}
    return page(request, "signal.html", once=typed.get("once") or secrets.token_hex(8), **values)


@router.get("/undo/{id:path}")
async def undo_page(request: Request, id: str, caller: Operator, client: ClientDependency) -> Response:
    await service.task(client, caller, id, with_result=False)
    return page(request, "undo.html", id=id, plan=await client.undo_plan(id))


@router.post("/undo/{id:path}")
async def undo_task(request: Request, id: str, caller: Operator, client: ClientDependency) -> Response:
    await service.task(client, caller, id, with_result=False)
    try:
        undoing = await client.undo(id, by=caller.name)
    except Conflict as refusal:
        return redirect(request, path_of("tasks", id), f"Nothing more was started: {refusal}.")
    return redirect(request, path_of("tasks", undoing.id), f"This task undoes `{id}`.")


@router.post("/feedback/{id:path}")
async def give_feedback(
    request: Request,
    id: str,
    caller: Approver,
    client: ClientDependency,
    score: Annotated[float, Form()],
    round: Annotated[int | None, Form()] = None,
) -> Response:
    await service.start_of(client, caller, id)
    typed = await forms.typed_in(request)
    try:
        note, expected = typed.get("note", "").strip(), EXPECTED.read(typed)
        await client.feedback(id, score, by=caller.name, note=note, round=round, expected=expected)
    except RetinueError as refusal:
        values: dict[str, Any] = {"id": id, "round": round, "typed": typed}
        return page(
            request, "feedback.html", status=status_of(refusal), problem=f"not recorded: {refusal}", **values
        )
    return redirect(
        request, path_of("tasks", id), f"Your feedback{f' on round {round}' * bool(round)} is recorded."
    )
