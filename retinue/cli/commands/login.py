"""`login`: a person signs in to an MCP server, for this machine's workers."""

import asyncio
from typing import Annotated

import typer

from retinue.cli.options import TeamPath
from retinue.cli.output import print_text, protect_stdout


def login(
    team: TeamPath,
    server: Annotated[str, typer.Argument(help="The server's name under `mcp` in the team file.")],
) -> None:
    """Sign in to an MCP server in a browser. This machine's workers then use that account."""
    from mcp.client import oauth

    from retinue.schemas.errors import RetinueError, suggest
    from retinue.teams.load import mcp_servers_of
    from retinue.teams.tools.mcp.auth import auth_for

    with protect_stdout():
        servers = mcp_servers_of(team)
    if server not in servers:
        raise RetinueError(
            f"the team has no MCP server `{server}`; {suggest(server, servers, 'add it under `mcp`')}"
        )
    try:
        if not isinstance(auth := auth_for(servers[server], oauth.authorize_in_browser), oauth.UserAuth):
            raise RetinueError(f"`{server}` is not set up for a person to sign in; give it `oauth: true`")
        asyncio.run(auth.authorize())
    except (oauth.OAuthError, ValueError) as error:
        raise RetinueError(f"signing in to `{server}` failed: {error}") from None
    print_text(f"Signed in to `{server}`.")
