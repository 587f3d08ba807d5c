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
        metavar="PROVIDER:NAME", help="Serves the agents that name no model. Default: RETINUE_MODEL."
    ),
]
TeamPath = Annotated[str, typer.Argument(metavar="TEAM", help="A team's file, or its folder.")]
TeamOrName = Annotated[
    str, typer.Argument(metavar="TEAM", help="A path, which brings its own worker, or a served team's name.")
]
TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id, which is its trace_id.")]
OfTeam = Annotated[str | None, typer.Option("--team", metavar="NAME", help="Only this team's.")]
OfTenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Only this tenant's.")]
By = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who decides. Default: the login name.")]
Note = Annotated[str | None, typer.Option("--note", metavar="TEXT", help="Why, for the record.")]
Tenant = Annotated[str, typer.Option(help="Whose tasks these are.")]
TenantIfNew = Annotated[str | None, typer.Option(help="Whose task this is. A new one's default: default.")]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of the files, such as cp1252 or gb18030. Default: UTF-8.")
]
Concurrency = Annotated[int, typer.Option(min=1, max=1000, help="How many tasks run at once.")]
Tokens = Annotated[int | None, typer.Option(min=1, help="A budget for all the rows together.")]
Usd = Annotated[float | None, typer.Option(min=1e-9, max=1e9, help="The same in USD.")]
Column = Annotated[str | None, typer.Option(metavar="NAME", help="The one column that is the whole input.")]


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
