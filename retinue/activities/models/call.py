"""The activity that makes one attempt at a model call."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from temporalio import activity
from typing_extensions import TypeAliasType

from retinue import clock
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.coordination.throttle import Busy, Throttle
from retinue.activities.ledger import Ledger
from retinue.activities.models.drafts import Draft
from retinue.activities.models.faults import fault_of
from retinue.activities.models.prompts import FullPrompt, Prompts
from retinue.activities.models.providers import Providers
from retinue.activities.transcripts import Transcripts
from retinue.activities.values import Values
from retinue.analytics.streams import PieceWriter
from retinue.endpoints import Endpoint
from retinue.functions.model_requests import unpack
from retinue.schemas.errors import Failure, RetinueError, clip
from retinue.schemas.limits import KIB, MODEL_REPLY_BYTES, in_units
from retinue.schemas.payloads.calls import Fault, ModelCall, ModelReply, ModelRequest
from retinue.schemas.payloads.coordination import Caps
from retinue.schemas.payloads.functions import RelayedCall
from retinue.schemas.payloads.revision1 import ShortRequest
from retinue.schemas.team_file.definition import Model
from retinue.schemas.values.value import Value, encode
from retinue.teams.variables import redacted

# Ordinary text takes 2 to 5 bytes a token. Far fewer tokens than that, and the server dropped some of it.
_TRIMMED_BYTES_PER_TOKEN = 8
_LONG_PROMPT_BYTES = 8 * KIB

# Pydantic would otherwise validate each request, with its events, as both kinds. The SDK strips a bare `Annotated`.
_EitherRequest = TypeAliasType(
    "_EitherRequest", Annotated[ModelRequest | ShortRequest, Field(union_mode="left_to_right")]
)


class Models:
    def __init__(
        self,
        providers: Providers,
        ledger: Ledger,
        values: Values,
        transcripts: Transcripts,
        coordinator: CoordinatorClient,
        throttle: Throttle,
        pieces: PieceWriter,
    ) -> None:
        self._pieces = pieces
        self._cannot_stream: set[str] = set()
        self._coordinator = coordinator
        self._throttle = throttle
        self._providers = providers
        self._ledger, self._values = ledger, values
        self._transcripts = transcripts
        self._prompts = Prompts(values, transcripts)

    @activity.defn
    async def call_model(self, request: _EitherRequest) -> ModelReply:
        is_followed = request.streaming is not None
        return await self._ledger.deliver_during(request, self._while_storing(request), at_once=is_followed)

    @activity.defn
    async def relay_model(self, request: RelayedCall) -> ModelReply:
        return await self._ledger.deliver_during(
            request, self._if_admitted(request, partial(self._relay, request))
        )

    async def _while_storing(self, request: ModelRequest | ShortRequest) -> ModelReply:
        send = partial(self._while_streaming, request)
        if isinstance(request, ShortRequest):
            return await self._if_admitted(request, send)
        async with self._transcripts.storing(request) as stored:
            reply = await self._if_admitted(request, send)
        return reply.model_copy(update={"stored": dict(stored)})

    async def _if_admitted(self, request: ModelCall, send: Callable[[], Awaitable[ModelReply]]) -> ModelReply:
        try:
            if breaker := await self._coordinator.blocking_breaker(request):
                return ModelReply(barred_by=breaker)
        except asyncio.CancelledError:
            return ModelReply(busy=True)
        try:
            async with self._throttle.slot(
                f"provider {request.model.provider_name}", _caps_of(request.model)
            ):
                started = clock.monotonic()
                reply = await send()
                latency_ms = round((clock.monotonic() - started) * 1000)
        except Busy:
            return ModelReply(busy=True)
        return reply.model_copy(
            update={"latency_ms": latency_ms, "suspect": self._coordinator.has_failures(request)}
        )

    async def _while_streaming(self, request: ModelRequest | ShortRequest) -> ModelReply:
        provider, name = request.model.provider, str(request.model)
        if (
            request.streaming is None
            or name in self._cannot_stream
            or (provider and provider.stream is False)
        ):
            return await self._attempt(request, None)
        draft, reply = Draft(self._pieces, request.streaming, request.request_id), None
        try:
            reply = await self._attempt(request, draft)
        finally:
            draft.close(reply)
        fault = reply.fault
        if (
            fault
            and fault.kind == "permanent"
            and not fault.may_have_acted
            and "stream" in fault.message.lower()
        ):
            # The server has refused to stream, and has billed nothing. Following a task must not make it fail.
            self._cannot_stream.add(name)
            return await self._attempt(request, None)
        return reply

    async def _attempt(self, request: ModelRequest | ShortRequest, draft: Draft | None) -> ModelReply:
        try:
            endpoint = await self._providers.prepare(request.model, streams=draft is not None)
            prompt = await self._prompts.full(request)
        except (RetinueError, Failure) as error:
            return ModelReply(fault=Fault(kind="permanent", message=str(error), may_have_acted=False))
        try:
            async with asyncio.timeout(request.timeout):
                return _checked(prompt, await self._providers.ask(endpoint, request, prompt, draft))
        except Exception as error:
            return ModelReply(fault=self._fault_of(error, request, endpoint))

    async def _relay(self, request: RelayedCall) -> ModelReply:
        try:
            _check_speaks(request)
            parts = await unpack(request.body, self._values.data_of)
            endpoint = await self._providers.prepare(request.model, streams=bool(parts[0].get("stream")))
        except (RetinueError, Failure) as error:
            fault = Fault(kind="permanent", message=str(error), may_have_acted=False, http_status=400)
            return ModelReply(fault=fault)
        try:
            async with asyncio.timeout(request.timeout):
                reply, body = await self._providers.relay(endpoint, request, parts)
        except Exception as error:
            status = {"http_status": getattr(error, "status_code", None)}
            return ModelReply(fault=self._fault_of(error, request, endpoint).model_copy(update=status))
        if too_large := _too_large(reply, reply.model_dump(include={"text", "calls"})):
            return too_large
        response = Value.of(body)
        return reply.model_copy(
            update={"response": await self._values.seal(body) if response.needs_storing else response}
        )

    def _fault_of(self, error: Exception, request: ModelCall, endpoint: Endpoint) -> Fault:
        if isinstance(error, TimeoutError):
            return Fault(kind="timeout", message=f"no reply within {request.timeout:g}s", may_have_acted=True)
        fault = fault_of(error, endpoint.vendor)
        self._providers.note_failure(request.model)
        return fault.model_copy(update={"message": clip(redacted(fault.message, endpoint.secrets), 1000)})


def _check_speaks(request: RelayedCall) -> None:
    if not request.model.takes(request.operation):
        clients = {"messages": "use `context.anthropic()`", "responses": "use `context.openai()`"}
        remedy = next(
            (it for api, it in clients.items() if request.model.takes(api)), "ask an agent that uses it"
        )
        raise RetinueError(
            f"the step's model `{request.model}` does not take this client's requests; {remedy}"
        )


def _caps_of(model: Model) -> Caps:
    if (provider := model.provider) is None:
        return Caps()
    per_minute = provider.requests_per_minute
    return Caps(concurrency=provider.concurrency, rates=[(per_minute, 60)] if per_minute else [])


def _too_large(reply: ModelReply, message: Any) -> ModelReply | None:
    if (size_bytes := len(encode(message))) <= MODEL_REPLY_BYTES:
        return None
    said = f"the reply is {in_units(size_bytes)}, and the limit is {in_units(MODEL_REPLY_BYTES)}"
    return ModelReply(fault=Fault(kind="too_large", message=said, may_have_acted=True), usage=reply.usage)


def _checked(prompt: FullPrompt, reply: ModelReply) -> ModelReply:
    if too_large := _too_large(reply, reply.message):
        return too_large
    sent_bytes = prompt.text_bytes
    if reply.usage and sent_bytes > max(
        _LONG_PROMPT_BYTES, reply.usage.input_tokens * _TRIMMED_BYTES_PER_TOKEN
    ):
        warning = (
            f"it counted only {reply.usage.input_tokens:,} tokens in a prompt of {in_units(sent_bytes)}, "
            "so the server has probably trimmed the prompt; set `llm.context_tokens` to its window"
        )
        return reply.model_copy(update={"warning": warning})
    return reply
