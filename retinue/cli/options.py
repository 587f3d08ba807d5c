"""The options that several commands share, and the helpers that connect them to the client."""

import asyncio
import functools
import getpass
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec

import typer

if TYPE_CHECKING:
    from retinue.client import Client

Parameters = ParamSpec("Parameters")

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="PROVIDER:NAME", help="The model for the agents that do not name one. Default: RETINUE_MODEL."
    ),
]
TeamPath = Annotated[str, typer.Argument(metavar="TEAM", help="The path of a team's file, or of its folder.")]
TeamOrName = Annotated[
    str,
    typer.Argument(
        metavar="TEAM",
        help="The path of a team, or the name of one that a worker serves. With a path, this command runs the "
        "worker itself, unless TEMPORAL_ADDRESS is set.",
    ),
]
TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id, which is its trace_id.")]
OfTeam = Annotated[str | None, typer.Option("--team", metavar="NAME", help="Include only this team.")]
OfTenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Include only this tenant.")]
By = Annotated[
    str | None,
    typer.Option(
        "--by", metavar="NAME", help="The person to record as having done this. Default: your login name."
    ),
]
Note = Annotated[
    str | None, typer.Option("--note", metavar="TEXT", help="A reason, which is recorded with the action.")
]
Tenant = Annotated[str, typer.Option(help="The tenant that the tasks belong to.")]
TenantIfNew = Annotated[
    str | None, typer.Option(help="The tenant that the task belongs to. Default for a new task: `default`.")
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The text encoding of the files, such as cp1252 or gb18030. Default: UTF-8."
    ),
]
Concurrency = Annotated[int, typer.Option(min=1, max=1000, help="How many tasks run at once.")]
Tokens = Annotated[int | None, typer.Option(min=1, help="A budget in tokens for all the rows together.")]
Usd = Annotated[
    float | None, typer.Option(min=1e-9, max=1e9, help="A budget in USD for all the rows together.")
]
Column = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this one column as each task's whole input.")
]


def blocking(command: Callable[Parameters, Coroutine[Any, Any, None]]) -> Callable[Parameters, None]:
    @functools.wraps(command)
    def wait(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        asyncio.run(command(*args, **kwargs))

    return wait


def who(by: str | None) -> str:
    return getpass.getuser() if by is None else by


def connected(**settings: Any) -> "Client":
    from retinue.client import Client
    from retinue.settings import Settings

    return Client(replace(Settings.from_environment(), **settings))
