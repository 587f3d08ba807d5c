"""`mcp`."""

from typing import Annotated

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import Model, Tenant, blocking, connected, who


@blocking
async def mcp(
    teams: Annotated[
        list[str],
        typer.Argument(
            metavar="TEAM...", help="The paths of teams, or the names of teams that workers serve."
        ),
    ],
    tenant: Tenant = "default",
    model: Model = None,
) -> None:
    """Offer teams as tools to an MCP client, on standard input and output."""
    from contextlib import AsyncExitStack

    from mcp.server.stdio import stdio_server

    from retinue.console.access import Caller
    from retinue.console.protocols.mcp_server import TeamTools
    from retinue.schemas.team_file.definition import Definition

    async with AsyncExitStack() as stack:
        # First, since the SDK then keeps whatever tools print out of the protocol's stream.
        reader, writer = await stack.enter_async_context(stdio_server())
        targets, client = (
            [resolve_team(team, model) for team in teams],
            await stack.enter_async_context(connected()),
        )
        for target in targets:
            await stack.enter_async_context(client.serving(target))

        async def definitions() -> list[Definition]:
            return [await client.definition(target) for target in targets]

        server = TeamTools(client, Caller(who(None), "app", [tenant]), tenant, definitions).server()
        await server.run(reader, writer, server.create_initialization_options())
