"""Five agents in a chain, in each system. Each yields a function that runs one task to its end."""

import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

from temporalio import activity, workflow
from temporalio.client import Client as TemporalClient
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

Run = Callable[[], Awaitable[Any]]

NAMES = [f"agent{number}" for number in range(5)]
INPUT = "A short question of about ten words, as a user asks."


def team(name: str, flow: Any, *, seconds: float = 0, **keys: Any) -> Any:
    from retinue import Team

    return Team(
        name,
        flow,
        providers={"bench": {"base_url": "${BENCH_MODEL_URL}"}},
        llm={
            "provider": "bench",
            "model": str(seconds),
            "max_tokens": 100,
            "price": {"input": 1, "output": 2},
        },
        **keys,
    )


def chain_team(seconds: float = 0) -> Any:
    from retinue import Agent

    return team(f"chain{seconds}", [Agent(name) for name in NAMES], seconds=seconds)


@asynccontextmanager
async def retinue(_folder: Path, seconds: float = 0) -> AsyncIterator[Run]:
    from retinue import Client

    async with Client() as client, client.worker(loaded := client.load(chain_team(seconds))):

        async def run() -> None:
            envelope = await (await client.start(loaded, INPUT)).result()
            assert envelope.meta.tokens == 5 * 42, envelope

        yield run


@asynccontextmanager
async def _on_temporal(kind: type, *, client_plugins: Any = (), **options: Any) -> AsyncIterator[Run]:
    """With the advantages that Retinue takes: eager starts, and no sandbox."""
    client = await TemporalClient.connect(os.environ["BENCH_TEMPORAL"], plugins=client_plugins)
    queue = uuid.uuid4().hex
    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client,
        task_queue=queue,
        workflows=[kind],
        workflow_runner=runner,
        max_concurrent_activities=500,
        **options,
    ):
        yield lambda: client.execute_workflow(
            kind.__name__, INPUT, id=uuid.uuid4().hex, task_queue=queue, request_eager_start=True
        )


@activity.defn
async def nothing(text: str) -> str:
    return text


@workflow.defn
class Empty:
    @workflow.run
    async def run(self, text: str) -> str:
        for _ in NAMES:
            text = await workflow.execute_activity(nothing, text, start_to_close_timeout=timedelta(minutes=1))
        return text


def empty(_folder: Path) -> Any:
    return _on_temporal(Empty, activities=[nothing])


_AGENTS: list[Any] = []


@workflow.defn
class Agents:
    @workflow.run
    async def run(self, text: str) -> str:
        for agent in _AGENTS:
            text = (await agent.run(text)).output
        return text


def pydantic_ai(_folder: Path) -> Any:
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(
        "0", provider=OpenAIProvider(base_url=os.environ["BENCH_MODEL_URL"], api_key="none")
    )
    _AGENTS[:] = [
        Agent(model, name=it, instructions=f"You are {it}.", capabilities=[TemporalDurability()])
        for it in NAMES
    ]
    return _on_temporal(
        Agents, client_plugins=[PydanticAIPlugin()], plugins=[AgentPlugin(it) for it in _AGENTS]
    )


def _asker() -> Callable[[str, str], Awaitable[str]]:
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=os.environ["BENCH_MODEL_URL"], api_key="none")

    async def ask(name: str, text: str) -> str:
        messages: Any = [{"role": "system", "content": f"You are {name}."}, {"role": "user", "content": text}]
        return str(
            (await client.chat.completions.create(model="0", messages=messages)).choices[0].message.content
        )

    return ask


@asynccontextmanager
async def dbos(folder: Path) -> AsyncIterator[Run]:
    from dbos import DBOS

    DBOS(
        config={
            "name": "bench",
            "system_database_url": f"sqlite:///{folder}/{uuid.uuid4().hex}.db",
            "log_level": "ERROR",
        }
    )
    ask = DBOS.step()(_asker())

    @DBOS.workflow()
    async def agents(text: str) -> str:
        for name in NAMES:
            text = await ask(name, text)
        return text

    DBOS.launch()
    yield lambda: agents(INPUT)


@asynccontextmanager
async def langgraph(folder: Path) -> AsyncIterator[Run]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import StateGraph

    class State(TypedDict):
        text: str

    ask = _asker()

    def node(name: str) -> Any:
        async def work(state: State) -> State:
            return {"text": await ask(name, state["text"])}

        return name, work

    graph = StateGraph(State).add_sequence([node(name) for name in NAMES]).set_entry_point(NAMES[0])
    async with AsyncSqliteSaver.from_conn_string(f"{folder}/{uuid.uuid4().hex}.db") as saver:
        app = graph.compile(checkpointer=saver)
        yield lambda: app.ainvoke(
            {"text": INPUT}, {"configurable": {"thread_id": uuid.uuid4().hex}}, durability="sync"
        )


SYSTEMS: dict[str, tuple[str, Any]] = {
    "retinue": ("Retinue, with its ledger", retinue),
    "pydantic_ai": ("Pydantic AI + Temporal", pydantic_ai),
    "empty": ("Five empty Temporal activities", empty),
    "dbos": ("DBOS on SQLite, in process", dbos),
    "langgraph": ('LangGraph on SQLite, `durability="sync"`, in process', langgraph),
}
