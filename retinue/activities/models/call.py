"""The activity."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from pydantic_ai.direct import model_request
from pydantic_ai.models import Model as Connection
from temporalio import activity

from retinue.activities.ledger import Ledger
from retinue.activities.models import prompted_tools
from retinue.activities.models.endpoints import Endpoint
from retinue.activities.models.faults import fault_of
from retinue.activities.models.messages import (
    constrained_to,
    messages_of,
    parameters_of,
    reply_of,
    settings_of,
)
from retinue.activities.models.prompts import FullPrompt, Prompts
from retinue.activities.steward import StewardLine
from retinue.activities.throttle import Busy, Throttle
from retinue.activities.transcripts import Transcripts
from retinue.activities.values import Values
from retinue.schemas.calls import Fault, ModelReply, ModelRequest
from retinue.schemas.definition import Model
from retinue.schemas.errors import Failure, RetinueError, clip
from retinue.schemas.limits import KIB, MODEL_REPLY_BYTES, in_units
from retinue.schemas.revision1 import ShortRequest
from retinue.schemas.steward import Caps
from retinue.schemas.value import encode
from retinue.teams.variables import redacted

# Ordinary text takes 2 to 5 bytes a token. Far fewer tokens than that, and the server dropped some of it.
_TRIMMED_BYTES_PER_TOKEN = 8
_LONG_PROMPT_BYTES = 8 * KIB


class Models:
    def __init__(
        self,
        serve_locally: Callable[[str], Awaitable[Endpoint]],
        ledger: Ledger,
        values: Values,
        transcripts: Transcripts,
        steward: StewardLine,
        throttle: Throttle,
    ) -> None:
        self._steward = steward
        self._throttle = throttle
        self._serve_locally = serve_locally
        self._ledger = ledger
        self._transcripts = transcripts
        self._prompts = Prompts(values, transcripts)
        self._local: dict[str, Endpoint] = {}
        self._connections: dict[Endpoint, Connection] = {}
        self._open = AsyncExitStack()

    async def prepare(self, model: Model) -> Endpoint:
        """Do the slow part of a first call: importing an SDK, or starting the local model."""
        if model.provider is not None:
            endpoint = Endpoint.of(model.provider_name, model.provider, model.name)
        else:
            endpoint = self._local[model.name] = self._local.get(model.name) or await self._serve_locally(
                model.name
            )
        if endpoint not in self._connections:
            self._connections[endpoint] = endpoint.connect()
            await self._open.enter_async_context(self._connections[endpoint])
            # The workflow decides on retries. As a setting of each request, this would copy the client.
            self._connections[endpoint].client.max_retries = 0  # type: ignore[attr-defined]
        return endpoint

    async def close(self) -> None:
        await self._open.aclose()

    @activity.defn
    async def call_model(self, request: ModelRequest | ShortRequest) -> ModelReply:
        return await self._ledger.alongside(request, self._while_storing(request))

    async def _while_storing(self, request: ModelRequest | ShortRequest) -> ModelReply:
        if isinstance(request, ShortRequest):
            return await self._if_admitted(request)
        async with self._transcripts.storing(request) as stored:
            reply = await self._if_admitted(request)
        return reply.model_copy(update={"stored": dict(stored)})

    async def _if_admitted(self, request: ModelRequest | ShortRequest) -> ModelReply:
        try:
            if breaker := await self._steward.breaker_against(request):
                return ModelReply(barred_by=breaker)
        except asyncio.CancelledError:
            return ModelReply(busy=True)
        try:
            async with self._throttle.slot(
                f"provider {request.model.provider_name}", _caps_of(request.model)
            ):
                started = time.monotonic()
                reply = await self._attempt(request)
                latency_ms = round((time.monotonic() - started) * 1000)
        except Busy:
            return ModelReply(busy=True)
        return reply.model_copy(
            update={"latency_ms": latency_ms, "suspect": self._steward.counts_against(request)}
        )

    async def _attempt(self, request: ModelRequest | ShortRequest) -> ModelReply:
        try:
            endpoint = await self.prepare(request.model)
            prompt = await self._prompts.full(request)
        except (RetinueError, Failure) as error:
            return ModelReply(fault=Fault(kind="permanent", message=str(error), may_have_acted=False))
        try:
            async with asyncio.timeout(request.timeout):
                return _checked(prompt, await self._ask(endpoint, request, prompt))
        except TimeoutError:
            fault = Fault(
                kind="timeout", message=f"no reply within {request.timeout:g}s", may_have_acted=True
            )
        except Exception as error:
            fault = fault_of(error)
            # The local server may have died. The next attempt starts it again if so.
            self._local.pop(request.model.name, None)
        return ModelReply(
            fault=fault.model_copy(update={"message": clip(redacted(fault.message, endpoint.secrets), 1000)})
        )

    async def _ask(
        self, endpoint: Endpoint, request: ModelRequest | ShortRequest, prompt: FullPrompt
    ) -> ModelReply:
        tools = prompt.head.tools
        prompted = bool(tools) and not endpoint.calls_tools
        if prompted:
            messages = prompted_tools.messages_of(prompt)
            parameters = constrained_to(prompted_tools.schema_of(request, tools))
        else:
            messages, parameters = messages_of(prompt), parameters_of(request, tools, endpoint)
        response = await model_request(
            self._connections[endpoint],
            messages,
            model_settings=settings_of(request, prompt, endpoint),
            model_request_parameters=parameters,
        )
        return prompted_tools.unwrapped(reply_of(response)) if prompted else reply_of(response)


def _caps_of(model: Model) -> Caps:
    if (provider := model.provider) is None:
        return Caps()
    per_minute = provider.requests_per_minute
    return Caps(concurrency=provider.concurrency, rates=[(per_minute, 60)] if per_minute else [])


def _checked(prompt: FullPrompt, reply: ModelReply) -> ModelReply:
    if (size_bytes := len(encode(reply.message))) > MODEL_REPLY_BYTES:
        message = f"the reply is {in_units(size_bytes)}, and the limit is {in_units(MODEL_REPLY_BYTES)}"
        return ModelReply(
            fault=Fault(kind="too_large", message=message, may_have_acted=True), usage=reply.usage
        )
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
