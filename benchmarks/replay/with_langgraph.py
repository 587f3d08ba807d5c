"""LangGraph: the prebuilt agent with `ChatOpenAI`, and a thread in a SQLite checkpointer for each conversation."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langsmith import tracing_context
from pydantic import SecretStr

from benchmarks.replay.server import API_KEY, MODEL, ModelServer
from benchmarks.replay.system import Converse, Say
from benchmarks.replay.tools import Tool

_CHECKPOINT_BYTES = """
SELECT (SELECT total(length(checkpoint) + length(metadata)) FROM checkpoints)
    + (SELECT total(length(value)) FROM writes)
"""


class LangGraph:
    def __init__(self, folder: Path) -> None:
        self._file = str(folder / "checkpoints.db")

    @asynccontextmanager
    async def agent(self, server: ModelServer, policy: str, tools: list[Tool]) -> AsyncIterator[Converse]:
        model = ChatOpenAI(model=MODEL, base_url=server.url, api_key=SecretStr(API_KEY))
        async with AsyncSqliteSaver.from_conn_string(self._file) as saver:
            offered = [_tool(it, server) for it in tools]
            graph = create_agent(model, offered, system_prompt=policy or None, checkpointer=saver)
            # Otherwise a variable in the environment could send the conversations to LangSmith.
            with tracing_context(enabled=False):
                yield partial(_conversation, graph)

    async def stored_bytes(self) -> dict[str, int]:
        async with AsyncSqliteSaver.from_conn_string(self._file) as saver:
            await saver.setup()
            [row] = await saver.conn.execute_fetchall(_CHECKPOINT_BYTES)
        return {"checkpoint": int(row[0])}


@asynccontextmanager
async def _conversation(graph: Any) -> AsyncIterator[Say]:
    config = {"configurable": {"thread_id": uuid.uuid4().hex}}

    async def say(text: str) -> str:
        state = await graph.ainvoke({"messages": [{"role": "user", "content": text}]}, config)
        return str(state["messages"][-1].text)

    yield say


def _tool(spec: Tool, server: ModelServer) -> StructuredTool:
    async def run(**arguments: Any) -> str:
        return await server.result_of(spec.name, arguments)

    return StructuredTool(
        name=spec.name, description=spec.description, args_schema=spec.parameters, coroutine=run
    )
