"""Turns an MCP server's tools into Retinue's.

The server's hints are ignored: only the team file can declare a tool safe.
"""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, MCPError, SessionNotFoundError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from retinue.http_limits import limited
from retinue.schemas.base import Effect, Mistake
from retinue.schemas.errors import RetinueError, clip, suggest
from retinue.schemas.limits import TOOL_RESULT_BYTES
from retinue.schemas.team_file.definition import ToolSpec, defaults_in
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.mcp import McpServer
from retinue.teams.tools.decorator import Conversion, Tool, ToolContext, ToolError
from retinue.teams.tools.event_loop import tool_loop
from retinue.teams.validation import check_schema, mismatch, without_references
from retinue.teams.variables import filled, variables

_CONNECT_SECONDS = 30
_MOST_PAGES = 100
# A server may send a result twice, as data and as escaped text.
_BODY_BYTES = 4 * TOOL_RESULT_BYTES

log = logging.getLogger("retinue")


class ServerError(Exception):
    """A call failed on the server, which does not say whether it had any effect."""


class Connection:
    """One session, on the tools' loop. It opens on first use, and again after it breaks."""

    def __init__(self, name: str, server: McpServer, folder: Path) -> None:
        self._name, self._server, self._folder = name, server, folder
        self._session: tuple[asyncio.Task[None], asyncio.Future[Client]] | None = None

    async def list_tools(self) -> list[types.Tool]:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                client, found, cursor = await self._client(), [], None
                for _ in range(_MOST_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    found += page.tools
                    if not (cursor := page.next_cursor):
                        break
                return found
        except Exception as error:
            raise Mistake(self._unreachable(error), "start it, or correct its entry") from None
        finally:
            await self.close()

    async def call(self, name: str, effect: Effect, /, *, arguments: dict[str, Any], meta: Any) -> Any:
        client = await self._client() if effect == "read" else await self._live_client()
        try:
            result = await client.call_tool(name, arguments, meta=meta)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS and effect == "read":
                raise ToolError(self._redacted(error)) from None
            if _ends_session(error):
                await self._drop(client)
            raise ServerError(self._redacted(error)) from None
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise (ToolError if effect == "read" else ServerError)(text or "the server reports an error")
        return text if result.structured_content is None else result.structured_content

    async def close(self) -> None:
        if (session := self._session) is not None:
            self._session = None
            session[0].cancel()
            await asyncio.wait([session[0]], timeout=10)

    async def _live_client(self) -> Client:
        """A client whose session has just been tested, since a write sent to a dead session would be in doubt."""
        for is_last in (False, True):
            client = None
            try:
                client = await self._client()
                await client.list_tools(cache_mode="bypass")
            except Exception as error:
                await self._drop(client)
                if is_last:
                    raise ToolError(self._unreachable(error)) from None
            else:
                break
        assert client is not None
        return client

    async def _drop(self, client: Client | None) -> None:
        """Close this client's session, unless another call has already opened a new one."""
        ready = self._session[1] if self._session else None
        if ready is not None and ready.done() and not ready.exception() and ready.result() is client:
            await self.close()

    async def _client(self) -> Client:
        if self._session is None or self._session[0].done():
            ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._keep_open(ready)), ready
            self._session[0].add_done_callback(lambda _: _fail_if_pending(ready))
        return await asyncio.shield(self._session[1])

    async def _keep_open(self, ready: asyncio.Future[Client]) -> None:
        """Hold a session open until cancelled. The SDK requires the same task to open and close it."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS) as limit, AsyncExitStack() as stack:
                client = Client(await self._transport(stack), validate_tool_results=False)
                ready.set_result(await stack.enter_async_context(client))
                limit.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(ServerError(self._redacted(error)))
            elif self._session is not None and self._session[1] is ready:
                log.warning(
                    "The session with the MCP server `%s` broke: %s", self._name, self._redacted(error)
                )

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        fill = partial(filled, values=variables(server.variables(), "it"))
        if server.url:
            headers = {key: fill(text) for key, text in server.headers.items()}
            http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None))
            await stack.enter_async_context(limited(http, _BODY_BYTES))
            return streamable_http_client(fill(server.url), http_client=http)
        program, *arguments = map(fill, server.command)
        parameters = StdioServerParameters(
            command=sys.executable if program == "python" else program,
            args=arguments,
            env={key: fill(text) for key, text in server.env.items()},
            cwd=self._folder,
        )
        return stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)

    def _unreachable(self, error: BaseException) -> str:
        return f"the MCP server `{self._name}` does not answer ({self._redacted(error)})"

    def _redacted(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        said = str(error) or type(error).__name__
        with suppress(RetinueError):
            for name, value in variables(self._server.variables(), "").items():
                said = said.replace(value, f"${{{name}}}")
        return clip(said, 500)


def _fail_if_pending(ready: asyncio.Future[Client]) -> None:
    if not ready.done():
        ready.set_exception(ServerError("the session was closed before it had opened"))


def _ends_session(error: Exception) -> bool:
    """Whether an error means that the session is over.

    A server that has restarted, or let a session expire, refuses every call until a new one is opened.
    """
    if isinstance(error, SessionNotFoundError) or not isinstance(error, MCPError):
        return True
    return error.code == types.CONNECTION_CLOSED


def _text_of(part: types.ContentBlock) -> str:
    match part:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{part.type}]"


@dataclass(frozen=True)
class McpTool(Tool):
    connection: Connection
    argument_schema: JsonSchema

    def keywords(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        self.normalize_arguments(arguments)
        meta = {f"retinue/{key}": value for key, value in vars(context).items()}
        return {"arguments": arguments, "meta": meta}

    def normalize_arguments(self, arguments: dict[str, Any]) -> Any:
        if reason := mismatch(arguments, self.argument_schema):
            raise ValueError(reason)
        return defaults_in(self.spec.parameters) | arguments

    def conversion_of(self, parameter: str) -> Conversion:
        is_left_to_the_server = self.argument_schema["properties"][parameter] is True
        return "own" if is_left_to_the_server else "none"

    async def close(self) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.connection.close(), tool_loop()))


def tools_of(name: str, server: McpServer, folder: Path) -> list[Tool]:
    connection = Connection(name, server, folder)
    offered = asyncio.run_coroutine_threadsafe(connection.list_tools(), tool_loop()).result()
    names = [offer.name for offer in offered]
    for key, listed in (("effects", server.effects), ("sensitive", server.sensitive)):
        if unknown := [name for name in listed if name not in names]:
            raise Mistake(
                f"`{name}` has no tool `{unknown[0]}`", suggest(unknown[0], names), (key, unknown[0])
            )
    return [_tool(f"{name}.{offer.name}", offer, server, connection) for offer in offered]


def _tool(name: str, offered: types.Tool, server: McpServer, connection: Connection) -> Tool:
    effect = server.effects.get(offered.name, "write")
    properties = offered.input_schema.get("properties") or {}
    parameters = offered.input_schema | {
        "properties": {key: part if isinstance(part, dict) else {} for key, part in properties.items()}
    }
    returns = _checkable_schema(offered.output_schema or {})
    # The official SDK wraps a result that is not an object.
    is_wrapped = list(returns.get("properties", ())) == ["result"]

    async def function(**keywords: Any) -> Any:
        result = await connection.call(offered.name, effect, **keywords)
        return result.get("result") if is_wrapped and isinstance(result, dict) else result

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
        _checkable_schema(parameters) or {"properties": dict.fromkeys(properties, True)}
    )
    return McpTool(spec, function, connection, argument_schema)


def _checkable_schema(schema: JsonSchema) -> JsonSchema:
    """The schema with its references expanded, or `{}` if it could recurse, fetch or run for ever.

    The server is then left to check.
    """
    try:
        check_schema(plain := without_references(schema))
    except Mistake:
        return {}
    return plain
