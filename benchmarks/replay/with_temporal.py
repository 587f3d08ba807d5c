"""Pydantic AI on Temporal: a workflow for each conversation, and an update for each message."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import pydantic_ai
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.messages import ModelMessage
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.replay.server import ModelServer
from benchmarks.replay.system import Converse, Say
from benchmarks.replay.tools import Tool
from benchmarks.replay.with_pydantic_ai import agent_for

_AGENTS: dict[str, pydantic_ai.Agent[Any, str]] = {}
"""By task queue."""


@workflow.defn
class Chat:
    def __init__(self) -> None:
        self._history: list[ModelMessage] = []
        self._has_ended = False

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: self._has_ended)

    @workflow.update
    async def say(self, text: str) -> str:
        result = await _AGENTS[workflow.info().task_queue].run(text, message_history=self._history)
        self._history += result.new_messages()
        return result.output

    @workflow.signal
    def end(self) -> None:
        self._has_ended = True


class PydanticAIOnTemporal:
    """With the advantages that Retinue takes: the same tuned server, eager starts, and no sandbox."""

    def __init__(self, address: str) -> None:
        self._address, self._history_bytes = address, 0

    @asynccontextmanager
    async def agent(self, server: ModelServer, policy: str, tools: list[Tool]) -> AsyncIterator[Converse]:
        client, queue = await Client.connect(self._address, plugins=[PydanticAIPlugin()]), uuid.uuid4().hex
        agent = _AGENTS[queue] = agent_for(
            server, policy, tools, name="agent", capabilities=[TemporalDurability()]
        )
        runner, plugins = UnsandboxedWorkflowRunner(), [AgentPlugin(agent)]
        async with Worker(
            client, task_queue=queue, workflows=[Chat], workflow_runner=runner, plugins=plugins
        ):
            yield partial(self._conversation, client, queue)

    async def stored_bytes(self) -> dict[str, int]:
        return {"history": self._history_bytes}

    @asynccontextmanager
    async def _conversation(self, client: Client, queue: str) -> AsyncIterator[Say]:
        chat = await client.start_workflow(
            Chat.run, id=uuid.uuid4().hex, task_queue=queue, request_eager_start=True
        )
        yield partial(chat.execute_update, "say")
        await chat.signal(Chat.end)
        await chat.result()
        self._history_bytes += sum(event.ByteSize() for event in (await chat.fetch_history()).events)
