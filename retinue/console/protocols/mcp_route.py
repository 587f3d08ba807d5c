"""The route /mcp. It keeps no session, so any `serve` behind a load balancer can answer any request."""

from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.types import Message, Receive, Scope, Send

from retinue.console import service
from retinue.console.access import ClientDependency, Starter
from retinue.console.api import ExactNumbers, TenantHeader

router = APIRouter(dependencies=[ExactNumbers])


@router.api_route("/mcp", methods=["GET", "POST", "DELETE"])
async def mcp(
    caller: Starter, client: ClientDependency, request: Request, tenant: TenantHeader = None
) -> Response:
    # The SDK takes half a second to import.
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    from retinue.console.protocols.mcp_server import TeamTools

    teams = partial(service.working_teams, client)
    unread: list[Message] = [{"type": "http.request", "body": await request.body()}]
    manager = StreamableHTTPSessionManager(
        TeamTools(client, caller, caller.tenant_for(tenant), teams).server(), stateless=True
    )

    class Answer(Response):
        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            async def from_the_start() -> Message:
                """The body has been read, to check its numbers."""
                return unread.pop() if unread else await receive()

            # One for each request, since an application that mounts the API does not run its lifespan.
            async with manager.run():
                await manager.handle_request(scope, from_the_start, send)

    return Answer()
