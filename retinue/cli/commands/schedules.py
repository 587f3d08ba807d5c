"""`schedule` and its commands."""

from typing import TYPE_CHECKING, Annotated

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import Json, blocking, connected
from retinue.cli.output import print_json, print_rows, print_text, say

if TYPE_CHECKING:
    from retinue.client.schedules import Order

app = typer.Typer()


@app.callback(invoke_without_command=True)
@blocking
async def schedule(context: typer.Context, json: Json = False) -> None:
    """List the schedules that start tasks at set times, or add or change one."""
    if context.invoked_subcommand is not None:
        return
    async with connected() as client:
        rows = await client.schedules()
    if json:
        print_json(rows)
    else:
        print_rows(
            [{"next (UTC)" if key == "next" else key: value for key, value in row.items()} for row in rows],
            empty="No schedules.",
        )


@app.command()
@blocking
async def add(
    team: Annotated[str, typer.Argument(help="The path or name of the team to run.")],
    input: Annotated[
        str | None, typer.Argument(help="Each task's input: JSON, text, @file, or - for standard input.")
    ] = None,
    cron: Annotated[
        str | None,
        typer.Option(
            metavar="EXPR", help="When to start tasks, as a cron expression such as '0 9 * * MON-FRI'."
        ),
    ] = None,
    every: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="The interval between tasks, such as 10m. Give this or --cron."
        ),
    ] = None,
    timezone: Annotated[str, typer.Option(help="The time zone of --cron, such as Asia/Shanghai.")] = "UTC",
    id: Annotated[str | None, typer.Option(help="The schedule's id. Default: the team's name.")] = None,
    tenant: Annotated[str, typer.Option(help="The tenant that the tasks belong to.")] = "default",
) -> None:
    """Add a schedule that starts a team's tasks. It skips a time at which its last task is still running."""
    from retinue.cli.inputs import read_input_for

    target = resolve_team(team, None)
    name = target if isinstance(target, str) else target.name
    async with connected() as client:
        given = await read_input_for(client, target, input)
        id = await client.schedule(
            target, given, cron=cron, every=every, timezone=timezone, id=id, tenant=tenant
        )
        print_text(f"The schedule `{id}` is set.")
        if not await client.has_worker(name):
            say(f"No worker serves `{name}` now, so its tasks will wait for `retinue worker PATH`.", "yellow")


def _add_command(order: "Order", help_text: str, done: str) -> None:
    @app.command(order, help=help_text)
    @blocking
    async def command(id: Annotated[str, typer.Argument(help="The schedule's id.")]) -> None:
        async with connected() as client:
            await client.change_schedule(id, order)
        print_text(f"The schedule `{id}` is {done}.")


_add_command("pause", "Pause a schedule, so that it starts no tasks until it is resumed.", "paused")
_add_command("resume", "Let a paused schedule start tasks again.", "resumed")
_add_command("trigger", "Start a schedule's task now, unless its last one is still running.", "triggered")
_add_command("remove", "Delete a schedule. A task that it has started goes on.", "removed")
