"""The route /mcp. It keeps no session, so any `serve` behind a load balancer can answer any request."""

from functools import partial

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from retinue.analytics import definitions
from retinue.console.access import ClientDependency, Starter
from retinue.console.api import TenantHeader

router = APIRouter()


@router.api_route("/mcp", methods=["GET", "POST", "DELETE"])
async def mcp(caller: Starter, client: ClientDependency, tenant: TenantHeader = None) -> Response:
    # The SDK takes half a second to import.
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    from retinue.console.protocols.mcp_server import TeamTools

    teams = partial(definitions.all_newest, await client.services.database())
    manager = StreamableHTTPSessionManager(
        TeamTools(client, caller, caller.tenant_for(tenant), teams).server(), stateless=True
    )

    class Answer(Response):
        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            # One for each request, since an application that mounts the API does not run its lifespan.
            async with manager.run():
                await manager.handle_request(scope, receive, send)

    return Answer()
