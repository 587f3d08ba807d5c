"""`serve` and `token`."""

import getpass
import socket
from contextlib import nullcontext
from typing import Annotated, Literal

import typer

from retinue.cli.commands.teams import load
from retinue.cli.options import Json, Model, blocking, connected
from retinue.cli.output import print_json, print_rows, print_text, say

token_app = typer.Typer()


@blocking
async def serve(
    teams: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEAM...]",
            help="Paths of teams to run a worker for as well, so that you can try them out.",
        ),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks any free port.")
    ] = 8400,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Put a TLS proxy in front of any but loopback.")
    ] = "127.0.0.1",
    model: Model = None,
) -> None:
    """Serve the console, and the HTTP API under /api."""
    import uvicorn

    from retinue.analytics import tokens
    from retinue.console.app import console
    from retinue.links import Links
    from retinue.schemas.errors import RetinueError

    loaded = [load(team, model) for team in teams or ()]
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise RetinueError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port"
        ) from None
    async with connected() as client:
        settings, database = client.services.settings, await client.services.database()
        local = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        address = (settings.console_url or f"http://{local}:{listener.getsockname()[1]}").rstrip("/")
        Links(settings).announce(address)
        # On one machine, messages go out even when no team is served.
        async with client.worker(*loaded) if loaded or not settings.deployed else nullcontext():
            start = "/try" if loaded else ""
            if await tokens.was_any_made(database):
                say("`retinue token create NAME` gives a token to sign in with.")
                print_text(f"The console is at {address}{start}")
            else:
                secret = await client.create_token(getpass.getuser().replace("retinue", "admin"), "operator")
                say("This link holds an operator's token, and is shown only once.", "yellow")
                print_text(f"Sign in: {address}/login?token={secret}" + (start and f"&next={start}"))
            # uvicorn's log of requests would contain the keys of links.
            config = uvicorn.Config(
                console(client),
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=2,
                server_header=False,
            )
            await uvicorn.Server(config).serve([listener])


@token_app.callback(invoke_without_command=True)
@blocking
async def token(context: typer.Context, json: Json = False) -> None:
    """List the access tokens of the console and the API, or create or revoke one."""
    if context.invoked_subcommand is None:
        async with connected() as client:
            rows = await client.tokens()
        if json:
            print_json(rows)
        else:
            print_rows(
                [row | {"tenants": ", ".join(row["tenants"]) or "all"} for row in rows], empty="No tokens."
            )


@token_app.command()
@blocking
async def create(
    name: Annotated[
        str,
        typer.Argument(help="The name of the token's owner. Their answers to holds are recorded under it."),
    ],
    role: Annotated[
        Literal["app", "viewer", "approver", "operator"],
        typer.Option(
            help="What the token allows. An app starts tasks and follows its own. A viewer reads everything. "
            "An approver also answers holds. An operator also starts, cancels and undoes tasks."
        ),
    ] = "viewer",
    tenant: Annotated[
        list[str] | None,
        typer.Option(help="Limit the token to this tenant. Repeatable. Default: all tenants."),
    ] = None,
) -> None:
    """Create an access token and print it. It is never shown again."""
    async with connected() as client:
        print_text(await client.create_token(name, role, tenants=tenant or ()))


@token_app.command()
@blocking
async def revoke(
    name: Annotated[str, typer.Argument(help="The name that the token was created with.")],
) -> None:
    """Revoke a token at once, and end the sessions that signed in with it."""
    async with connected() as client:
        await client.revoke_token(name)
    print_text(f"The token of `{name}` is revoked.")
