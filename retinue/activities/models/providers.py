"""A worker's connections to the servers of its models."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from anyio.to_thread import current_default_thread_limiter
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request, model_request_stream

from retinue.activities.models import prompted_tools
from retinue.activities.models.connections import Connection, connect
from retinue.activities.models.messages import messages_of
from retinue.activities.models.prompts import FullPrompt
from retinue.activities.models.replies import refused_generation, reply_of
from retinue.activities.models.settings import constrained_to, parameters_of, settings_of
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import ModelCall, ModelReply
from retinue.schemas.team_file.definition import Model

ServeLocally = Callable[[str], Awaitable[Endpoint]]


class Providers:
    def __init__(self, serve_locally: ServeLocally) -> None:
        self._serve_locally = serve_locally
        self._local: dict[str, Endpoint] = {}
        self._connections: dict[tuple[Endpoint, str], Connection] = {}
        self._connecting = asyncio.Lock()

    async def prepare(self, model: Model) -> Endpoint:
        """Do the slow part of a first call: importing an SDK, or starting the local model."""
        if model.provider is not None:
            endpoint = Endpoint.of_model(model)
        else:
            endpoint = self._local[model.name] = self._local.get(model.name) or await self._serve_locally(
                model.name
            )
        if (key := _key_of(endpoint, model)) not in self._connections:
            async with self._connecting:
                self._connections[key] = self._connections.get(key) or await _connect(endpoint, model)
        return endpoint

    async def close(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].close()

    def note_failure(self, model: Model) -> None:
        """Forget a local model's endpoint, since its server may have died. The next attempt restarts it if so."""
        self._local.pop(model.name, None)

    async def ask(self, endpoint: Endpoint, request: ModelCall, prompt: FullPrompt) -> ModelReply:
        connection, tools = self._connections[_key_of(endpoint, request.model)], prompt.head.tools
        prompted = bool(tools) and not endpoint.calls_tools
        if prompted:
            messages = prompted_tools.messages_of(prompt)
            parameters = constrained_to(prompted_tools.schema_of(request, tools))
        else:
            messages, parameters = messages_of(prompt, connection), parameters_of(request, tools, endpoint)
        settings = settings_of(request, prompt, connection)
        response = await _send(
            connection, messages, model_settings=settings, model_request_parameters=parameters
        )
        reply = reply_of(response, tools, endpoint)
        return prompted_tools.unwrap_reply(reply) if prompted else reply


def _key_of(endpoint: Endpoint, model: Model) -> tuple[Endpoint, str]:
    return endpoint, repr((model.base_model, model.reasoning, model.extra_body))


async def _connect(endpoint: Endpoint, model: Model) -> Connection:
    if endpoint.api not in ("bedrock", "google-cloud"):
        return connect(endpoint, model)
    # These look for the machine's credentials, which may take a request.
    connection = await asyncio.to_thread(connect, endpoint, model)
    if endpoint.api == "bedrock":
        from retinue.activities.models.bedrock import CALLS_AT_ONCE

        # Each call takes one of AnyIO's threads, of which there are 40.
        current_default_thread_limiter().total_tokens = CALLS_AT_ONCE
    return connection


async def _send(connection: Connection, messages: list[ai.ModelMessage], **options: Any) -> ai.ModelResponse:
    try:
        if not connection.endpoint.streams:
            return await model_request(connection.model, messages, **options)
        async with model_request_stream(connection.model, messages, **options) as stream:
            async for _ in stream:
                pass
            return stream.get()
    except Exception as error:
        if (response := refused_generation(error)) is None:
            raise
        return response
