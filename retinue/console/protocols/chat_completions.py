"""The routes under /v1, at which each team is a model of OpenAI's API."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse
from openai.types import CompletionUsage, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from retinue import clock
from retinue.client import TaskHandle
from retinue.console import service, sse
from retinue.console.access import ClientDependency, Reader, Starter
from retinue.console.api import STREAMS, Key, TenantHeader
from retinue.console.protocols.chat_requests import (
    NOT_ACTED_ON,
    ChatRequest,
    ChatTasks,
    outcome_text,
    waiting_reply,
)
from retinue.schemas.envelope import Envelope, Meta
from retinue.schemas.errors import RetinueError
from retinue.schemas.stream import StreamEvent

router = APIRouter()

# This API cannot take text back.
_BREAKS = {"tool_calls": "\n\n", "retry": "\n\n[That answer broke off, and does not count.]\n\n"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

RetryCount = Annotated[str | None, Header(alias="X-Stainless-Retry-Count", include_in_schema=False)]


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


@router.get("/models")
async def list_models(_caller: Reader, client: ClientDependency) -> dict[str, Any]:
    """The teams that have a worker."""
    return {"object": "list", "data": [_model(it.team.name) for it in await service.working_teams(client)]}


@router.get("/models/{team}")
async def read_model(team: str, _caller: Reader, client: ClientDependency) -> dict[str, Any]:
    await service.working(client, team)
    return _model(team)


@router.post("/chat/completions", responses=STREAMS)
async def complete(
    chat: ChatRequest,
    caller: Starter,
    client: ClientDependency,
    request: Request,
    tenant: TenantHeader = None,
    key: Key = None,
    retries: RetryCount = None,
) -> Response:
    """Run a task for the last message. The messages before it are its history."""
    chat.refuse_what_a_team_cannot_do()
    tasks = ChatTasks(client, caller, caller.tenant_for(tenant), chat)
    task = await tasks.start(key, retries)
    reply = _Reply(task, chat.model, is_for_an_earlier_message=tasks.still_waiting is not None)
    if not chat.stream:
        return await reply.whole()
    return sse.response(request, reply.chunks(bool((chat.stream_options or {}).get("include_usage"))), {})


@router.get("/chat/completions/{id}")
async def read_completion(
    id: str, caller: Starter, client: ClientDependency, tenant: TenantHeader = None
) -> Response:
    """A completion, such as after its hold has been answered. This waits while the task is at work."""
    found = await service.own_task(client, caller, id, "openai", caller.tenant_for(tenant))
    return await _Reply(await client.task(id), found.team).whole(found.result)


@dataclass
class _Reply:
    task: TaskHandle
    team: str
    is_for_an_earlier_message: bool = False

    async def whole(self, envelope: Envelope | None = None) -> Response:
        last = StreamEvent(kind="end", result=envelope) if envelope else None
        if last is None:
            async with aclosing(self.task.stream()) as events:
                last = await anext(event async for event in events if event.kind in ("hold", "end"))
        if (failure := self._failure(last)) is not None:
            return JSONResponse(failure[1], failure[0], {"X-Should-Retry": "false"})
        message = {"role": "assistant", "content": self._last_words(last, with_answer=True)}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        usage = await self._usage(last)
        return JSONResponse(
            self._as(ChatCompletion, "chat.completion", choices, usage=usage, retinue=self._state(last))
        )

    async def chunks(self, with_usage: bool) -> AsyncGenerator[bytes]:
        yield self._chunk({"role": "assistant", "content": ""})
        has_text = False
        try:
            async with aclosing(self.task.stream()) as events:
                async for event in events:
                    if event.kind == "text":
                        has_text = True
                        yield self._chunk({"content": event.text})
                    elif event.kind == "discard":
                        has_text = False
                        yield self._chunk(
                            {"content": _BREAKS[event.reason]}, retinue={"discard": event.reason}
                        )
                    elif event.kind in ("hold", "end"):
                        break
        except RetinueError as error:
            yield sse.data(error_body(503, str(error)))
            return
        if (failure := self._failure(event)) is not None:
            yield sse.data(failure[1])
            return
        is_shown = isinstance(event.result, Envelope) and isinstance(event.result.data, str)
        if words := self._last_words(event, with_answer=not is_shown):
            yield self._chunk({"content": "\n\n" * has_text + words})
        yield self._chunk({}, "stop", retinue=self._state(event))
        if with_usage:
            yield sse.data(
                self._as(ChatCompletionChunk, "chat.completion.chunk", [], usage=await self._usage(event))
            )
        yield b"data: [DONE]\n\n"

    def _last_words(self, last: StreamEvent, *, with_answer: bool) -> str:
        note = NOT_ACTED_ON if self.is_for_an_earlier_message else ""
        if not isinstance(last.result, Envelope):
            return waiting_reply(f"{last.text} {note}".strip(), self.task.id)
        return "\n\n".join(filter(None, [outcome_text(last.result) if with_answer else "", note]))

    def _failure(self, last: StreamEvent) -> tuple[int, dict[str, Any]] | None:
        if not isinstance(envelope := last.result, Envelope) or envelope.status in ("success", "rejected"):
            return None
        code, said = (envelope.error.code, envelope.error.message) if envelope.error else ("cancelled", "")
        status = 400 if code == "invalid_input" else 500
        return status, error_body(
            status, f"the task `{self.task.id}` ended as {code}: {said}".rstrip(": "), code
        )

    def _state(self, last: StreamEvent) -> dict[str, Any]:
        state: dict[str, Any] = {"status": "waiting", "repeated": self.task.attached}
        if isinstance(last.result, Envelope):
            state |= {"status": last.result.status, "warnings": last.result.meta.warnings}
            state |= {"cost_usd": last.result.meta.cost_usd}
        return state

    async def _usage(self, last: StreamEvent) -> CompletionUsage | None:
        spend: Meta | None = last.result.meta if last.result else None
        if spend is None:
            with suppress(RetinueError):
                spend = (await self.task.status(timeout=2)).spend
        if spend is None:
            return None
        return CompletionUsage(
            prompt_tokens=spend.input_tokens, completion_tokens=spend.output_tokens, total_tokens=spend.tokens
        )

    def _chunk(self, delta: dict[str, Any], finish: str | None = None, **more: Any) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return sse.data(self._as(ChatCompletionChunk, "chat.completion.chunk", choices, **more))

    def _as(self, kind: Any, name: str, choices: list[Any], **more: Any) -> Any:
        created = int(clock.now().timestamp())
        return kind(
            id=self.task.id, object=name, created=created, model=self.team, choices=choices, **more
        ).to_dict()


def _model(team: str) -> dict[str, Any]:
    return Model(id=team, object="model", created=0, owned_by="retinue").to_dict()
