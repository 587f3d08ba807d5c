"""Retinue: a team of one agent, with default settings, as a conversation."""

import asyncio
import inspect
import json
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from benchmarks.replay.server import MODEL, ModelServer
from benchmarks.replay.system import Converse, Say
from benchmarks.replay.tools import Tool
from retinue import Agent, Client, Team, ToolError, tool
from retinue.audit.histories import read_runs
from retinue.client.conversations import Conversation
from retinue.teams.expressions.syntax import is_template
from retinue.teams.load import LoadedTeam

_HOLD_POLL_SECONDS = 1
# Every table, so that bytes cannot leave the figure by moving out of the event log.
_LEDGER_BYTES = """
SELECT sum(data_uncompressed_bytes) AS bytes FROM system.parts WHERE database = 'retinue' AND active
"""


class NoAnswer(Exception):
    pass


class Retinue:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._task_ids: list[str] = []

    @asynccontextmanager
    async def agent(self, server: ModelServer, policy: str, tools: list[Tool]) -> AsyncIterator[Converse]:
        agent = Agent("agent", instructions=_literal(policy), tools=[_function(it, server) for it in tools])
        team = Team(
            f"replay-{uuid.uuid4().hex[:8]}",
            agent,
            providers={"recorded": {"base_url": server.url}},
            llm=f"recorded:{MODEL}",
        )
        async with self._client.worker(loaded := self._client.load(team)):
            yield partial(self._conversation, loaded)

    async def stored_bytes(self) -> dict[str, int]:
        temporal, history_bytes = await self._client.services.temporal(), 0
        for id in self._task_ids:
            runs = await read_runs(temporal, [(id, None)])
            history_bytes += sum(event.ByteSize() for run in runs for event in run.history.events)
        [ledger] = await self._client.sql(_LEDGER_BYTES)
        return {"history": history_bytes, "ledger": int(ledger["bytes"])}

    @asynccontextmanager
    async def _conversation(self, team: LoadedTeam) -> AsyncIterator[Say]:
        # Breakers are kept by tenant, so one conversation's failures cannot pause the next.
        chat = await self._client.converse(team, tenant=f"customer-{len(self._task_ids)}")
        self._task_ids.append(chat.id)
        try:
            yield partial(self._say, chat)
        finally:
            await chat.end()

    async def _say(self, chat: Conversation, text: str) -> Any:
        """No person is there to answer a hold, so each is rejected."""
        saying, held = asyncio.create_task(chat.say(text)), list[str]()
        try:
            while not (await asyncio.wait([saying], timeout=_HOLD_POLL_SECONDS))[0]:
                for hold in await chat.holds():
                    held.append(f"a hold of the kind `{hold.kind}`: {hold.summary}")
                    await self._client.answer(hold.hold_id, "reject", by="replay")
        except asyncio.CancelledError:
            # Or `end` would wait for the round that was given up.
            await chat.cancel()
            raise
        finally:
            saying.cancel()
        if held:
            raise NoAnswer(held[0]) from saying.exception()
        if (response := saying.result()).kind != "answer":
            raise NoAnswer(f"{response.kind}: {response.error.message if response.error else response.data}")
        return response.data


def _literal(text: str) -> str:
    """`instructions` is a template, so a text that looks like one goes in as a string constant."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if is_template(text) else text


def _function(spec: Tool, server: ModelServer) -> Callable[..., Any]:
    """Retinue reads a tool's schema from its signature, so this makes the signature that gives the schema."""

    async def run(**arguments: Any) -> str:
        if (result := await server.result_of(spec.name, arguments)).startswith("Error"):
            # The engine starts what it tells the model with this word.
            raise ToolError(result.removeprefix("Error: "))
        return result

    hints = {key: Annotated[Any, WithJsonSchema(it)] for key, it in spec.parameters["properties"].items()}
    # Unlike a plain default, a factory adds nothing to the schema.
    optional, empty = Field(default_factory=lambda: None), inspect.Parameter.empty
    parameters = [
        inspect.Parameter(
            key,
            inspect.Parameter.KEYWORD_ONLY,
            default=empty if key in spec.parameters["required"] else optional,
        )
        for key in hints
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__, run.__doc__ = hints | {"return": str}, spec.description
    return tool(spec.name, effect="write" if spec.is_write else "read")(run)
