"""Turns an MCP server's tools into Retinue's.

Only the team file can declare a tool safe. The server's hints are never more than advice from `check`.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcp import types

from retinue.schemas.base import Effect, Mistake
from retinue.schemas.errors import clip, suggest
from retinue.schemas.payloads.calls import ToolRequest
from retinue.schemas.team_file.definition import ToolSpec, defaults_in
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.mcp import McpServer
from retinue.teams.tools.decorator import Conversion, Tool, ToolContext
from retinue.teams.tools.event_loop import tool_loop
from retinue.teams.tools.mcp.connection import Connection
from retinue.teams.tools.mcp.results import data_of, without_binary_schemas
from retinue.teams.validation import checkable_schema, mismatch


@dataclass(frozen=True)
class McpTool(Tool):
    connection: Connection
    argument_schema: JsonSchema
    hinted_effect: Effect

    def keywords(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        self.normalize_arguments(arguments)
        meta = {f"retinue/{key}": value for key, value in vars(context).items()}
        return {"arguments": arguments, "meta": meta}

    def attempt_keywords(self, request: ToolRequest) -> dict[str, Any]:
        return {"is_for_an_agent": request.is_for_an_agent, "answered": request.answered}

    def normalize_arguments(self, arguments: dict[str, Any]) -> Any:
        if reason := mismatch(arguments, self.argument_schema):
            raise ValueError(reason)
        return defaults_in(self.spec.parameters) | arguments

    def conversion_of(self, parameter: str) -> Conversion:
        is_left_to_the_server = self.argument_schema["properties"][parameter] is True
        return "own" if is_left_to_the_server else "none"

    async def close(self) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.connection.close(), tool_loop()))


def tools_of(name: str, server: McpServer, folder: Path) -> list[McpTool]:
    connection = Connection(name, server, folder)
    offered = asyncio.run_coroutine_threadsafe(connection.list_tools(), tool_loop()).result()
    names = [offer.name for offer in offered]
    for key, listed in (("effects", server.effects), ("sensitive", server.sensitive)):
        if unknown := [name for name in listed if name not in names]:
            raise Mistake(
                f"`{name}` has no tool `{unknown[0]}`", suggest(unknown[0], names), (key, unknown[0])
            )
    return [_tool(f"{name}.{offer.name}", offer, server, connection) for offer in offered]


def suggested_effects(server: McpServer, tools: Iterable[McpTool]) -> str:
    """Entries for `effects`, for the tools that it lacks and that the server says are safe to call again."""
    hinted = {tool.spec.name.partition(".")[2]: tool.hinted_effect for tool in tools}
    return ", ".join(
        f"{name}: {it}" for name, it in hinted.items() if it != "write" and name not in server.effects
    )


def _tool(name: str, offered: types.Tool, server: McpServer, connection: Connection) -> McpTool:
    effect = server.effects.get(offered.name, "write")
    properties = offered.input_schema.get("properties") or {}
    parameters = offered.input_schema | {
        "properties": {key: part if isinstance(part, dict) else {} for key, part in properties.items()}
    }
    returns = without_binary_schemas(checkable_schema(offered.output_schema or {}))
    # The official SDK wraps a result that is not an object.
    is_wrapped = list(returns.get("properties", ())) == ["result"]

    async def function(*, is_for_an_agent: bool = False, **keywords: Any) -> Any:
        result = await connection.call(offered.name, effect, **keywords)
        return data_of(result, is_wrapped=is_wrapped, is_for_an_agent=is_for_an_agent)

    spec = ToolSpec(
        name=name,
        description=clip(offered.description or "", 4000),
        effect=effect,
        parameters=parameters,
        returns=returns["properties"]["result"] if is_wrapped else returns,
        timeout=server.timeout,
        retries=2,
        sensitive=offered.name in server.sensitive,
        key=None,
    )
    # Unless the server says otherwise, an argument that it does not name could slip past `bind`.
    argument_schema = {"additionalProperties": False} | (
        checkable_schema(parameters) or {"properties": dict.fromkeys(properties, True)}
    )
    return McpTool(spec, function, connection, argument_schema, _hinted_effect(offered.annotations))


def _hinted_effect(hints: types.ToolAnnotations | None) -> Effect:
    if hints and hints.read_only_hint:
        return "read"
    return "idempotent" if hints and hints.idempotent_hint else "write"
