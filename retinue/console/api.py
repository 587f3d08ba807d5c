"""The routes under /api."""

from collections.abc import AsyncIterator
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Body, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from retinue.client.core import ServedName
from retinue.console import event_stream, service, sse, task_ids
from retinue.console.access import (
    Approver,
    ClientDependency,
    Operator,
    Rater,
    Reader,
    Starter,
    Viewer,
    authenticator_of,
)
from retinue.console.routes import IdRoute
from retinue.schemas.base import NAME
from retinue.schemas.bus import Published
from retinue.schemas.envelope import Priority, TaskStatus
from retinue.schemas.errors import Conflict, RetinueError
from retinue.schemas.hold import Answer, Decision, Hold
from retinue.schemas.ledger.feedback import Feedback
from retinue.schemas.signal import SignalReceipt
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import canonical, digest

Tenant = Annotated[str | None, Field(min_length=1, max_length=200)]
TenantHeader = Annotated[str | None, Header(alias="Retinue-Tenant", min_length=1, max_length=200)]
StepKey = Annotated[str | None, Query(alias="key", min_length=1, max_length=200)]
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {sse.MEDIA_TYPE: {}}}}
Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=200,
        description="A second request with it does nothing.",
    ),
]


async def _refuse_inexact_numbers(request: Request) -> None:
    """FastAPI's parser would round a number that has more digits than a float."""
    try:
        exact_json.loads_strictly(await request.body())
    except exact_json.Inexact as error:
        raise RetinueError(str(error)) from None
    except ValueError:
        return  # The route's own parser says what is wrong with the body.


ExactNumbers = Depends(_refuse_inexact_numbers)

router = APIRouter(dependencies=[ExactNumbers], route_class=IdRoute)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewTask(Strict):
    team: str = Field(pattern=f"^{NAME}$")
    input: Any = None
    tenant: Tenant = None
    priority: Priority = "normal"
    private: dict[str, Any] | None = None
    """Values for the task's tools and functions, which no model or ledger is given."""


class NewAnswer(BaseModel):
    """An answer to a hold. It is recorded under the token's name, whatever the body says."""

    decision: Decision
    note: str | None = Field(None, max_length=4000)
    data: Any = None
    tokens: int | None = Field(None, ge=0, le=10**15)
    usd: float | None = Field(None, ge=0, le=10**9)
    arguments: dict[str, Any] | None = None


class NewFeedback(Strict):
    score: float = Field(ge=0, le=1)
    round: int | None = Field(None, ge=1, lt=2**32)
    note: str = Field("", max_length=4000)
    expected: Any = None
    """The answer that would have been right."""


@router.post("/tasks", status_code=201, response_model=service.Task, responses=STREAMS)
async def start_task(
    new: NewTask,
    caller: Starter,
    client: ClientDependency,
    request: Request,
    response: Response,
    key: Key = None,
) -> Any:
    """Start a task. With a key that has been used, the reply is 200 and that task, or 409 if the input differs.

    With `Accept: text/event-stream`, the reply is the task's stream.
    """
    tenant, streams = caller.tenant_for(new.tenant), sse.is_asked_for(request)
    await service.check_input(await service.served(client, new.team), new.input)
    if caller.role == "app":
        id: str | None = task_ids.make(caller.name, "api", new.team, *([tenant, key] if key else []))
    else:
        id = key and f"{new.team}-{digest(tenant, key)[:24]}"
    task = await client.start(
        ServedName(new.team),
        new.input,
        id=id,
        tenant=tenant,
        priority=new.priority,
        private=new.private,
        stream=streams,
    )
    if task.attached:
        if canonical(await task.input()) != canonical(new.input):
            raise Conflict(f"this key has started `{task.id}`, with another input")
        response.status_code = 200
    if streams:
        return sse.of_events(request, task.stream(), {"Location": quote(f"{request.url.path}/{task.id}")})
    return await service.task(client, caller, task.id)


@router.get("/tasks")
async def list_tasks(
    caller: Viewer,
    client: ClientDependency,
    team: str | None = None,
    tenant: str | None = None,
    status: TaskStatus | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> list[dict[str, Any]]:
    """Rows of the view `tasks`, the newest first."""
    return await client.tasks(
        team=team, tenant=tenant, status=status, limit=limit, offset=offset, tenants=caller.tenants
    )


@router.get(
    "/tasks/{id:path}/events",
    response_class=StreamingResponse,
    responses={204: {"description": "The caller has had every event"}},
)
async def follow_task(
    id: str,
    caller: Viewer,
    client: ClientDependency,
    request: Request,
    last: Annotated[str, Header(alias="Last-Event-ID", max_length=50_000)] = "",
) -> Response:
    """The task's events from the ledger, as server-sent events. The stream ends with `task_ended`."""
    task = await service.task(client, caller, id, with_result=False)
    # A browser's EventSource connects again until it gets this status.
    if last and await event_stream.is_over(client, task, last):
        return Response(status_code=204)

    async def still_admitted() -> AsyncIterator[bytes]:
        async for chunk in event_stream.stream_events(client, caller, task, last):
            if await authenticator_of(request).caller(request) is None:
                return
            yield chunk

    return StreamingResponse(still_admitted(), media_type=sse.MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})


# It comes before the others, since a signal may be named `cancel`.
@router.post("/tasks/{id:path}/signals/{name}")
async def signal_task(
    id: str,
    name: str,
    caller: Starter,
    client: ClientDependency,
    data: Annotated[Any, Body()] = None,
    step_key: StepKey = None,
    key: Key = None,
) -> SignalReceipt:
    """Send the body to the task as a signal. Without an Idempotency-Key, a repeat counts once."""
    await service.task(client, caller, id, with_result=False)
    return await (await client.task(id)).signal(name, _as_json(data), id=key, key=step_key)


@router.post("/tasks/{id:path}/cancel", status_code=202)
async def cancel_task(id: str, caller: Starter, client: ClientDependency) -> service.Task:
    """Ask a task to stop. It still undoes its writes, and runs its `finally`."""
    found = await service.task(client, caller, id, with_result=False)
    await (await client.task(id)).cancel()
    return found


@router.post("/tasks/{id:path}/feedback", status_code=201)
async def give_feedback(id: str, new: NewFeedback, caller: Rater, client: ClientDependency) -> Feedback:
    """Score a task, or one round of a conversation. It is recorded under the token's name."""
    await service.start_of(client, caller, id)
    return await client.feedback(id, by=caller.name, **new.model_dump())


@router.get("/tasks/{id:path}", response_model=service.Task, responses=STREAMS)
async def read_task(id: str, caller: Reader, client: ClientDependency, request: Request) -> Any:
    """With `Accept: text/event-stream`, a token that may start tasks gets the task's stream, from its start."""
    found = await service.task(client, caller, id)
    if sse.is_asked_for(request) and caller.role in ("operator", "app"):
        return sse.of_events(request, (await client.task(id)).stream(), {})
    return found


@router.get("/holds")
async def list_holds(
    caller: Viewer, client: ClientDependency, team: str | None = None, tenant: str | None = None
) -> list[Hold]:
    """The open holds, the oldest first."""
    return await service.holds(client, caller, team, tenant)


@router.post("/holds/{hold_id:path}/answer")
async def answer_hold(hold_id: str, answer: NewAnswer, caller: Approver, client: ClientDependency) -> Answer:
    """An answer that the task refuses, such as a second one, is a 409."""
    return await service.answer(client, caller, hold_id, **answer.model_dump())


@router.get("/holds/{hold_id:path}")
async def read_hold(hold_id: str, caller: Viewer, client: ClientDependency) -> Hold:
    return await service.hold(client, caller, hold_id)


@router.post("/topics/{topic}", status_code=202)
async def publish(
    topic: str,
    message: Annotated[Any, Body()],
    caller: Operator,
    client: ClientDependency,
    tenant: Annotated[Tenant, Query()] = None,
    step_key: StepKey = None,
    key: Key = None,
) -> Published:
    """Send the body to every team that subscribes to the topic. With `key`, also to the tasks that wait for it."""
    sent = await client.publish(
        topic, _as_json(message), id=key, tenant=caller.tenant_for(tenant), sender=caller.name, key=step_key
    )
    if sent.refusal:
        raise RetinueError(sent.refusal)
    return sent


def _as_json(body: Any) -> Any:
    if isinstance(body, bytes):
        raise RetinueError("send JSON, with the header Content-Type: application/json")
    return body
