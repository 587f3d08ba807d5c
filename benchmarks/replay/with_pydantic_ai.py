"""Pydantic AI: one agent, given the earlier messages as `message_history`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import pydantic_ai
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.replay.server import API_KEY, MODEL, ModelServer
from benchmarks.replay.system import Converse, Say
from benchmarks.replay.tools import Tool


class PydanticAI:
    @asynccontextmanager
    async def agent(self, server: ModelServer, policy: str, tools: list[Tool]) -> AsyncIterator[Converse]:
        async with (agent := agent_for(server, policy, tools)):
            yield partial(_conversation, agent)

    async def stored_bytes(self) -> dict[str, int]:
        return {}


def agent_for(
    server: ModelServer, policy: str, tools: list[Tool], **options: Any
) -> pydantic_ai.Agent[Any, str]:
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=server.url, api_key=API_KEY))
    return pydantic_ai.Agent(model, instructions=policy, tools=[_tool(it, server) for it in tools], **options)


@asynccontextmanager
async def _conversation(agent: pydantic_ai.Agent[Any, str]) -> AsyncIterator[Say]:
    history: list[ModelMessage] = []

    async def say(text: str) -> str:
        result = await agent.run(text, message_history=history)
        history.extend(result.new_messages())
        return result.output

    yield say


def _tool(spec: Tool, server: ModelServer) -> pydantic_ai.Tool[Any]:
    async def run(**arguments: Any) -> str:
        return await server.result_of(spec.name, arguments)

    return pydantic_ai.Tool.from_schema(run, spec.name, spec.description, spec.parameters)
