"""`stress`."""

from pathlib import Path
from typing import Annotated

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import Column, Encoding, Json, Model, TeamOrName, blocking, connected
from retinue.cli.output import (
    progress_bar,
    protect_stdout,
)
from retinue.cli.trials.files import AsIs, DateOrder, DecimalMark, Sheet, options_of, say_what_was_read
from retinue.cli.trials.reports import Html, check_report, show


@blocking
async def stress(
    team: TeamOrName,
    rounds: Annotated[
        int, typer.Option(min=1, max=10_000, help="The number of rounds in each conversation.")
    ] = 10,
    copies: Annotated[
        int,
        typer.Option(
            min=1,
            max=100,
            help="How many conversations the `breadth` suite runs at once, on one shared memory.",
        ),
    ] = 5,
    chaos: Annotated[
        float,
        typer.Option(
            min=0, max=1, help="The share of rounds in which the `chaos` suite tries to derail the team."
        ),
    ] = 0.4,
    suite: Annotated[
        list[str] | None,
        typer.Option(help="A suite to run: depth, breadth or chaos. Repeatable. Default: all three."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed for the test's random choices.")] = 0,
    messages: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file of requests to send, one in each row, as for `batch`."),
    ] = None,
    guards: Annotated[
        bool,
        typer.Option(
            help="Keep the engine's checks of roles on. Turn them off to see which violations the test detects."
        ),
    ] = True,
    report: Html = None,
    column: Column = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    decimal: DecimalMark = None,
    dates: DateOrder = None,
    as_is: AsIs = False,
    model: Model = None,
    json: Json = False,
) -> None:
    """Measure how well a team keeps its roles over long, parallel and disturbed conversations."""
    from retinue.schemas.errors import RetinueError, suggest
    from retinue.trials.cases import read_cases
    from retinue.trials.stress import Stress

    check_report(report)
    if unknown := [it for it in suite or () if it not in Stress.suites]:
        raise RetinueError(f"there is no suite `{unknown[0]}`; {suggest(unknown[0], Stress.suites)}")
    target = resolve_team(team, model)
    async with connected() as client:
        harness = Stress(
            client, target, rounds, copies, chaos, seed, guards, tuple(dict.fromkeys(suite or Stress.suites))
        )
        with protect_stdout():
            async with client.serving(target):
                if messages is not None:
                    options = options_of(encoding, sheet, decimal, dates, as_is)
                    read = read_cases(
                        messages, (await client.definition(target)).team, options, column=column
                    )
                    say_what_was_read(read.table)
                    if bad := next((case for case in read.cases if case.problem), None):
                        raise RetinueError(f"{messages}:{bad.line}: {bad.problem}")
                    harness.messages = [case.input for case in read.cases]
                with progress_bar() as harness.progress:
                    await harness.run()
    show(harness.report(), report or Path(f"{harness.id}.html"), harness.as_json() if json else None)
    raise typer.Exit(int(not harness.has_passed))
