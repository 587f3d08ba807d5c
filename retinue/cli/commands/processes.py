"""`signal` and `undo`."""

import shlex
import sys
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from retinue.cli.commands.tasks import Detach, Wait, start_and_follow, team_of_task
from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import By, Json, TaskId, blocking, connected, who
from retinue.cli.output import print_json, print_rows, print_text, protect_stdout, say


@blocking
async def signal(
    task_id: TaskId,
    name: Annotated[str, typer.Argument(help="The signal's name, as in the `wait_for` step.")],
    data: Annotated[
        str | None, typer.Argument(help="The signal's data: JSON, text, @file, or - for standard input.")
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(
            help="The signal's id. The task ignores a repeat of an id. Without an id, it ignores a repeat of the same "
            "data."
        ),
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="Deliver the signal only to a step that waits with this key.")
    ] = None,
    json: Json = False,
) -> None:
    """Send a task a signal, with the data that one of its steps waits for or will wait for."""
    from retinue.cli.inputs import read_input

    payload = read_input(data)
    async with connected() as client:
        receipt = await (await client.task(task_id)).signal(name, payload, id=id, key=key)
    if json:
        print_json(receipt.model_dump())
    elif receipt.duplicate:
        say("The task has had this signal before. To send it as a new one, give it a new --id.", "yellow")
    else:
        print_text(f"The task has the signal `{name}`.")


@blocking
async def undo(
    id: TaskId,
    plan: Annotated[bool, typer.Option("--plan", help="Show what would be undone, and do nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    team: Annotated[
        str | None,
        typer.Option(
            help="The path or name of the team to use. Default: the current version of the task's team."
        ),
    ] = None,
    by: By = None,
    detach: Detach = False,
    wait: Wait = False,
    json: Json = False,
) -> None:
    """Undo the writes of a task that has ended, the newest first. It first shows the plan and asks you to confirm."""
    from retinue.schemas.errors import RetinueError

    async with connected() as client:
        team = team or await team_of_task(client, id)
        target = resolve_team(team, None)
        with protect_stdout():
            async with client.serving(target):
                planned = await client.undo_plan(id)
        if plan and json:
            print_json([asdict(it) for it in planned])
        elif not json:
            rows = [
                {"step": it.step, "call": it.call, "undo": it.undo or "none: it stays"}
                | {"note": "in doubt, so a person is asked first" if it.is_in_doubt else ""}
                for it in planned
            ]
            print_rows(rows, empty="The task has no writes left to undo.")
        if plan:
            return
        if (count := sum(bool(it.undo) for it in planned)) and not yes:
            if not sys.stdin.isatty():
                raise RetinueError(
                    f"nothing was undone; to go ahead, run `retinue undo {shlex.quote(id)} --yes`"
                )
            typer.confirm(f"Undo {count} of {len(planned)}?", abort=True, err=True)
        begin = partial(client.undo, id, by=who(by))
        await start_and_follow(client, team, target, begin, None, detach=detach, json=json, wait=wait)
