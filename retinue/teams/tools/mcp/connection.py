"""A session with an MCP server, and what each way for a call to fail says about its effect."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, MCPError, SessionNotFoundError, StdioServerParameters, types
from mcp.client.oauth import OAuthError, OAuthUnavailableError
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from retinue.http_limits import limited
from retinue.schemas.base import Effect, Mistake
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.limits import TOOL_RESULT_BYTES
from retinue.schemas.payloads.calls import Answered
from retinue.schemas.team_file.mcp import McpServer
from retinue.teams.tools.decorator import ToolError
from retinue.teams.tools.mcp.auth import auth_for, raise_if_refused, remedy_for
from retinue.teams.tools.mcp.elicitation import KeepsAsking, OpenCall, OpenCalls, call_in_rounds
from retinue.teams.tools.mcp.results import error_text_of
from retinue.teams.variables import filled, variables

_CONNECT_SECONDS = 30
_MOST_PAGES = 100
# A server may send a result twice, as data and as escaped text.
_BODY_BYTES = 4 * TOOL_RESULT_BYTES

log = logging.getLogger("retinue")


class ServerError(Exception):
    """A call failed on the server, which does not say whether it had any effect."""


class Refused(ToolError):
    """The server has refused the credentials, so it has done nothing."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}; {remedy}")
        self.mistake = Mistake(problem, remedy)


class Connection:
    """One session, on the tools' loop. It opens on first use, and again after it breaks."""

    def __init__(self, name: str, server: McpServer, folder: Path) -> None:
        self._name, self._server, self._folder = name, server, folder
        self._session: tuple[asyncio.Task[None], asyncio.Future[Client]] | None = None
        self._open_calls = OpenCalls()

    async def list_tools(self) -> list[types.Tool]:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await _tools_of(await self._client())
        except Exception as error:
            if refused := self._refusal(error):
                raise refused.mistake from None
            raise Mistake(self._unreachable(error), "start it, or correct its entry") from None
        finally:
            await self.close()

    async def call(
        self, name: str, effect: Effect, /, *, answered: Answered | None = None, **call: Any
    ) -> types.CallToolResult:
        answered = answered or Answered()
        # With half of the timeout, a call that never began is known not to have acted.
        async with self._open_calls.opened(answered, self._server.timeout / 2) as open_call:
            try:
                return await self._call(name, effect, answered, open_call, call)
            except KeepsAsking as error:
                raise (ToolError if effect == "read" else ServerError)(str(error)) from None

    async def _call(
        self, name: str, effect: Effect, answered: Answered, open_call: OpenCall, call: dict[str, Any]
    ) -> types.CallToolResult:
        client = await self._client() if effect == "read" else await self._live_client()
        try:
            result = await call_in_rounds(client, name, answered, **call)
        except ToolError:
            raise
        except Exception as error:
            if refused := self._refusal(error):
                raise refused from None
            if isinstance(error, MCPError) and not _ends_session(error):
                open_call.raise_if_stopped_by_a_question(error)
                if error.code == types.INVALID_PARAMS and effect == "read":
                    raise ToolError(self._redacted(error)) from None
            else:
                await self._drop(client)
            raise ServerError(self._redacted(error)) from None
        if result.is_error:
            open_call.raise_if_stopped_by_a_question(said := error_text_of(result))
            raise (ToolError if effect == "read" else ServerError)(said)
        return result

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
                if refused := self._refusal(error):
                    raise refused from None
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
                client = Client(
                    await self._transport(stack),
                    validate_tool_results=False,
                    elicitation_callback=self._open_calls.on_question,
                )
                if (await stack.enter_async_context(client)).protocol_version >= "2026":
                    # The SDK learns from the list which arguments such a server wants as headers too.
                    await _tools_of(client)
                ready.set_result(client)
                limit.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(self._refusal(error) or ServerError(self._redacted(error)))
            elif self._session is not None and self._session[1] is ready:
                log.warning(
                    "The session with the MCP server `%s` broke: %s", self._name, self._redacted(error)
                )

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        fill = partial(filled, values=variables(server.variables(), "it"))
        if server.url:
            headers = {key: fill(text) for key, text in server.headers.items()}
            http = httpx2.AsyncClient(
                headers=headers,
                auth=auth_for(server),
                timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
                event_hooks={"response": [] if server.oauth else [raise_if_refused]},
            )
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

    def _refusal(self, error: BaseException) -> Refused | None:
        if isinstance(error := _first_of(error), Refused):
            return error
        if not isinstance(error, OAuthError) or isinstance(error, OAuthUnavailableError):
            return None
        problem = f"the MCP server `{self._name}` refuses access ({self._redacted(error)})"
        return Refused(problem, remedy_for(self._name, self._server))

    def _unreachable(self, error: BaseException) -> str:
        return f"the MCP server `{self._name}` does not answer ({self._redacted(error)})"

    def _redacted(self, error: BaseException) -> str:
        said = str(error := _first_of(error)) or type(error).__name__
        with suppress(RetinueError):
            for name, value in variables(self._server.variables(), "").items():
                said = said.replace(value, f"${{{name}}}")
        return clip(said, 500)


async def _tools_of(client: Client) -> list[types.Tool]:
    found, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        found += page.tools
        if not (cursor := page.next_cursor):
            break
    return found


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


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
