"""A worker's connections to the servers of its models."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from anyio.to_thread import current_default_thread_limiter
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request, model_request_stream

from retinue.activities.models import prompted_tools
from retinue.activities.models.connections import Connection, connect
from retinue.activities.models.drafts import OPENS_NO_TAG, Draft, text_in
from retinue.activities.models.faults import BrokenStream
from retinue.activities.models.messages import messages_of
from retinue.activities.models.prompts import FullPrompt
from retinue.activities.models.relay import relay
from retinue.activities.models.replies import refused_generation, reply_of
from retinue.activities.models.settings import constrained_to, parameters_of, settings_of
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import ModelCall, ModelReply
from retinue.schemas.payloads.functions import RelayedCall
from retinue.schemas.team_file.definition import Model

ServeLocally = Callable[[str], Awaitable[Endpoint]]


class Providers:
    def __init__(self, serve_locally: ServeLocally) -> None:
        self._serve_locally = serve_locally
        self._local: dict[str, Endpoint] = {}
        self._connections: dict[tuple[Endpoint, str], Connection] = {}
        self._open_no_tag: set[str] = set()
        self._connecting = asyncio.Lock()

    async def prepare(self, model: Model, *, streams: bool = False) -> Endpoint:
        """Do the slow part of a first call: importing an SDK, or starting the local model."""
        if model.provider is not None:
            endpoint = Endpoint.of_model(model)
        else:
            endpoint = self._local[model.name] = self._local.get(model.name) or await self._serve_locally(
                model.name
            )
        endpoint = replace(endpoint, streams=True) if streams else endpoint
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

    async def ask(
        self, endpoint: Endpoint, request: ModelCall, prompt: FullPrompt, draft: Draft | None = None
    ) -> ModelReply:
        connection, tools = self._connections[_key_of(endpoint, request.model)], prompt.head.tools
        prompted = bool(tools) and not endpoint.calls_tools
        if prompted:
            messages = prompted_tools.messages_of(prompt)
            parameters = constrained_to(prompted_tools.schema_of(request, tools), endpoint)
        else:
            messages, parameters = messages_of(prompt, connection), parameters_of(request, tools, endpoint)
        settings = settings_of(request, prompt, connection)
        # A model with no tools of its own writes its calls and its answer as JSON.
        draft = None if prompted else draft
        if draft is not None:
            draft.starts_in_thought = connection.family in self._open_no_tag or bool(
                OPENS_NO_TAG.search(connection.family)
            )
        options = {"model_settings": settings, "model_request_parameters": parameters}
        response = await _send(connection, messages, options, request.stream_timeout, draft)
        if draft is not None and draft.lacked_an_opening_tag:
            self._open_no_tag.add(connection.family)
        elif draft is not None and not response.tool_calls:
            self._open_no_tag.discard(connection.family)
        reply = reply_of(response, tools, endpoint)
        return prompted_tools.unwrap_reply(reply) if prompted else reply

    async def relay(
        self, endpoint: Endpoint, request: RelayedCall, parts: list[Any]
    ) -> tuple[ModelReply, str]:
        """Send a request that a function has written. Returns the reply, and the response's body."""
        return await relay(self._connections[_key_of(endpoint, request.model)], request, parts)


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


async def _send(
    connection: Connection,
    messages: list[ai.ModelMessage],
    options: dict[str, Any],
    silence_seconds: float,
    draft: Draft | None,
) -> ai.ModelResponse:
    has_begun = False
    try:
        if not connection.endpoint.streams:
            return await model_request(connection.model, messages, **options)
        # A model may reason in silence, so only the request's own timeout applies before the first text.
        async with (
            asyncio.timeout(None) as silence,
            model_request_stream(connection.model, messages, **options) as stream,
        ):
            async for event in stream:
                has_begun = True
                if silence.when() is not None or text_in(event):
                    silence.reschedule(asyncio.get_running_loop().time() + silence_seconds)
                if draft is not None:
                    draft.take(event)
            return stream.get()
    except Exception as error:
        if (response := refused_generation(error)) is not None:
            return response
        if not has_begun:
            raise
        raise BrokenStream(silence_seconds if silence.expired() else None) from error
