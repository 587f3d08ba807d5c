"""`worker`."""

import asyncio
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from retinue.cli.commands.teams import load, mention_the_model
from retinue.cli.options import Model, blocking, connected
from retinue.cli.output import say
from retinue.schemas.errors import RetinueError


def worker(
    teams: Annotated[
        list[str], typer.Argument(metavar="TEAM...", help="The files or folders of the teams to serve.")
    ],
    model: Model = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics at this address.")
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a team's folder changes. Meant for development.")
    ] = False,
) -> None:
    """Run the tasks of these teams until stopped. Ctrl-C or SIGTERM lets the calls in flight finish."""
    if not reload:
        _serve(teams, model, metrics)
        return
    from retinue.cli.reloading import serve_and_reload

    if missing := [team for team in teams if not Path(team).exists()]:
        raise RetinueError(f"there is no team at {missing[0]}")
    options = {"--model": model, "--metrics": metrics}
    serve_and_reload(teams, [f"{flag}={value}" for flag, value in options.items() if value is not None])


@blocking
async def _serve(teams: list[str], model: str | None, metrics: str | None) -> None:
    loaded = [load(team, model) for team in teams]
    stop = asyncio.Event()
    # Each call in flight has a socket, and the usual soft limit is 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))

    def on_signal(*_signal: Any) -> None:
        if stop.is_set():
            os._exit(130)
        say("Stopping once the calls in flight have finished. Ctrl-C again stops at once.")
        stop.set()

    async with connected(metrics=metrics) as client, client.worker(*loaded):
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        for team in loaded:
            mention_the_model(team)
            say(f"Serving `{team.name}`, version {team.definition.version}.", "green")
        await stop.wait()
