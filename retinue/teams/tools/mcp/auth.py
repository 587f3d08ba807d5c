"""Signs in to an MCP server, with the SDK's OAuth."""

from collections.abc import Callable
from functools import partial

import httpx2
from mcp.client import oauth

from retinue.schemas.team_file.mcp import McpServer
from retinue.settings import Settings
from retinue.teams.variables import filled, variables


def auth_for(
    server: McpServer, on_sign_in: oauth.AuthorizationHandler | None = None
) -> oauth.UserAuth | oauth.ClientCredentialsAuth | None:
    """Without `on_sign_in`, a server that wants a person to sign in is an error. A worker has no browser."""
    if (entry := server.oauth) is None:
        return None
    fill: Callable[[str], str] = partial(filled, values=variables(server.variables(), "it"))
    url, issuer = fill(server.url), fill(entry.issuer)
    client_id, secret = fill(entry.client_id), fill(entry.client_secret) or None
    if not entry.is_a_persons:
        return oauth.ClientCredentialsAuth(
            url, issuer=issuer, client_id=client_id, client_secret=secret, scopes=entry.scopes
        )
    settings = oauth.ServerSettings(
        client=oauth.RegisteredClient(issuer=issuer, client_id=client_id, client_secret=secret)
        if client_id
        else None,
        issuer=issuer or None,
        scopes=entry.scopes or None,
        redirect_uri=entry.redirect_uri or None,
        allow_fixed_redirect_uri=bool(entry.redirect_uri),
    )
    # Only its owner can read the file, and the processes of one machine share it.
    store = oauth.FileOAuthStore(Settings.from_environment().home / "oauth", encryption_key=None)
    app = oauth.OAuthApp(
        "Retinue", store=store, server_settings={url: settings}, authorization_handler=on_sign_in
    )
    return app.auth(url, user_id="retinue")


async def raise_if_refused(response: httpx2.Response) -> None:
    """A hook for a client without OAuth. The SDK would report a refusal as any other error of the server."""
    if response.status_code in (401, 403) and response.request.method == "POST":
        raise oauth.OAuthError(f"HTTP {response.status_code}")


def remedy_for(name: str, server: McpServer) -> str:
    if server.oauth is None:
        return "correct its `headers`" if server.headers else "give it `oauth`, or a token in `headers`"
    return f"sign in with: retinue login TEAM {name}" if server.oauth.is_a_persons else "correct its `oauth`"
