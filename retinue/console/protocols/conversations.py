"""The routes under /api/conversations."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import Field

from retinue.analytics.reads.rounds import Round
from retinue.client import Client
from retinue.client.core import ServedName
from retinue.console import service, sse, task_ids
from retinue.console.access import Caller, ClientDependency, Reader, Starter
from retinue.console.api import STREAMS, ExactNumbers, Key, Strict, Tenant
from retinue.console.routes import IdRoute
from retinue.schemas import conversation
from retinue.schemas.base import NAME, Frozen
from retinue.schemas.envelope import Priority
from retinue.schemas.stream import StreamEvent

router = APIRouter(prefix="/conversations", dependencies=[ExactNumbers], route_class=IdRoute)

_WAITS: dict[int | str, dict[str, Any]] = {**STREAMS, 202: {"description": "The message waits for a person"}}


class NewConversation(Strict):
    team: str = Field(pattern=f"^{NAME}$")
    tenant: Tenant = None
    private: dict[str, Any] | None = None
    """Values for the conversation's tools and functions, which no model or ledger is given."""


class NewMessage(Strict):
    input: Any
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:~-]{0,99}$")] | None = None
    """A message that is sent again with its id is not processed again. `Idempotency-Key` does the same."""
    priority: Priority = "normal"


class ConversationView(Frozen):
    id: str
    team: str
    tenant: str
    status: Literal["open", "waiting", "ended"]
    rounds: list[Round] = Field(default_factory=list)


class MessageView(Frozen):
    id: str
    status: Literal["answered", "waiting", "queued"]
    text: str | None = None
    """What to tell the customer, while the message waits, or if its round gave no answer."""
    response: conversation.Response | None = None


@router.post("", status_code=201)
async def start_conversation(
    new: NewConversation, caller: Starter, client: ClientDependency, response: Response, key: Key = None
) -> ConversationView:
    """Begin a conversation. With a key that this token has used, the reply is 200 and that conversation."""
    tenant = caller.tenant_for(new.tenant)
    await service.working(client, new.team)
    id = task_ids.make(caller.name, "chat", new.team, *([tenant, key] if key else []))
    if (await client.converse(ServedName(new.team), id=id, tenant=tenant, private=new.private)).attached:
        response.status_code = 200
    return await _view(client, caller, id)


@router.post("/{id:path}/messages", response_model=MessageView, responses=_WAITS)
async def say(
    id: str, new: NewMessage, caller: Starter, client: ClientDependency, request: Request, key: Key = None
) -> Response:
    """Send a message. The reply comes when it is answered, or at once when it has to wait for a person."""
    chat = await service.conversation(client, caller, id)
    message_id = new.id or (uuid.uuid5(uuid.NAMESPACE_OID, key) if key else uuid.uuid4()).hex
    is_live = sse.is_asked_for(request)
    async with service.needing_a_worker(
        f"the message may yet be taken, so send it again with the id `{message_id}`"
    ):
        await chat.send(new.input, priority=new.priority, id=message_id, stream=is_live)
    events = chat.stream(new.input, priority=new.priority, id=message_id, live=is_live)
    return await _reply(request, events, message_id, f"{quote(request.url.path)}/{message_id}")


@router.get("/{id:path}/messages/{message_id}", response_model=MessageView, responses=_WAITS)
async def read_message(
    id: str, message_id: str, caller: Starter, client: ClientDependency, request: Request
) -> Response:
    """The reply to a message that was sent before. A stream begins again at the round's start."""
    chat = await service.conversation(client, caller, id)
    async with service.needing_a_worker("the conversation's `rounds` have what is recorded"):
        await chat.status_of(message_id)
    return await _reply(
        request,
        chat.stream(id=message_id, live=sse.is_asked_for(request)),
        message_id,
        quote(request.url.path),
    )


@router.post("/{id:path}/end", status_code=202)
async def end_conversation(id: str, caller: Starter, client: ClientDependency) -> ConversationView:
    """End a conversation, once it has answered the messages that it has."""
    await (await service.conversation(client, caller, id)).close()
    return await _view(client, caller, id)


@router.get("/{id:path}")
async def read_conversation(id: str, caller: Reader, client: ClientDependency) -> ConversationView:
    """The conversation's messages and responses, from the ledger. Secrets are masked."""
    view = await _view(client, caller, id)
    return view.model_copy(update={"rounds": await service.rounds(client, id, view.tenant)})


async def _view(client: Client, caller: Caller, id: str) -> ConversationView:
    task = await service.task(client, caller, id, with_result=False)
    status: Any = {"running": "open", "waiting": "waiting"}.get(task.status, "ended")
    return ConversationView(id=id, team=task.team, tenant=task.tenant, status=status)


async def _reply(request: Request, events: AsyncGenerator[StreamEvent], id: str, location: str) -> Response:
    headers = {"Location": location}
    if sse.is_asked_for(request):
        return sse.of_events(request, events, headers)
    async with aclosing(events):
        last = await anext(event async for event in events if event.kind in ("hold", "queued", "end"))
    if isinstance(last.result, conversation.Response):
        view = MessageView(id=id, status="answered", text=last.text or None, response=last.result)
    else:
        view = MessageView(id=id, status="waiting" if last.kind == "hold" else "queued", text=last.text)
    return Response(view.model_dump_json(), 200 if view.response else 202, headers, "application/json")
