"""A worker's connections to the servers of its models."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from pydantic_ai.direct import model_request
from pydantic_ai.models import Model as Connection

from retinue.activities.models import prompted_tools
from retinue.activities.models.endpoints import Endpoint
from retinue.activities.models.messages import (
    constrained_to,
    messages_of,
    parameters_of,
    reply_of,
    settings_of,
)
from retinue.activities.models.prompts import FullPrompt
from retinue.schemas.payloads.calls import ModelCall, ModelReply
from retinue.schemas.team_file.definition import Model

ServeLocally = Callable[[str], Awaitable[Endpoint]]


class Providers:
    def __init__(self, serve_locally: ServeLocally) -> None:
        self._serve_locally = serve_locally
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
            client = self._connections[endpoint].client  # type: ignore[attr-defined]
            self._open.push_async_callback(client.close)
            # The workflow decides on retries. As a setting of each request, this would copy the client.
            client.max_retries = 0
        return endpoint

    async def close(self) -> None:
        await self._open.aclose()

    def note_failure(self, model: Model) -> None:
        """Forget a local model's endpoint, since its server may have died. The next attempt restarts it if so."""
        self._local.pop(model.name, None)

    async def ask(self, endpoint: Endpoint, request: ModelCall, prompt: FullPrompt) -> ModelReply:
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
        return prompted_tools.unwrap_reply(reply_of(response)) if prompted else reply_of(response)
