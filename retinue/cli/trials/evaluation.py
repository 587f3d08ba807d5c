"""`eval`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import (
    Column,
    Concurrency,
    Encoding,
    Json,
    Model,
    Tenant,
    Tokens,
    Usd,
    blocking,
    connected,
)
from retinue.cli.output import (
    MOST_LISTED,
    complain,
    progress_bar,
    protect_stdout,
    say,
)
from retinue.cli.trials.files import AsIs, DateOrder, DecimalMark, Sheet, options_of, say_what_was_read
from retinue.cli.trials.reports import Html, check_report, show


@blocking
async def eval(
    teams: Annotated[
        list[str],
        typer.Argument(
            metavar="TEAM...",
            help="The teams to compare. The first is the baseline. Write TEAM@provider:name to run a team with another"
            " model.",
        ),
    ],
    cases: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A file with one case in each row: an input and the expected answer."
        ),
    ],
    expected: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column that has the expected answer. Default: `expected`."),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The field of the result that has to match the expected answer."),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            metavar="EXPR",
            help="An expression over `input`, `output` and `expected` that is true for a right answer.",
        ),
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="TEAM",
            help="A team that judges each answer. It is given `input`, `output` and `expected`, and returns `passed`.",
        ),
    ] = None,
    to_person: Annotated[
        str | None,
        typer.Option(
            metavar="EXPR",
            help="An expression that is true of a result that leaves the case to a person. Such a case counts as not "
            "right.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit 1 if the last team's accuracy is below this.")
    ] = None,
    live: Annotated[
        bool,
        typer.Option(
            "--live", help="Really call tools that write, and publish messages. Default: a dry run."
        ),
    ] = False,
    report: Html = None,
    id: Annotated[str | None, typer.Option(help="The id of an earlier evaluation to continue.")] = None,
    tenant: Tenant = "default",
    concurrency: Concurrency = 8,
    tokens: Tokens = None,
    usd: Usd = None,
    column: Column = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    decimal: DecimalMark = None,
    dates: DateOrder = None,
    as_is: AsIs = False,
    model: Model = None,
    json: Json = False,
) -> None:
    """Run teams on the same cases, and compare their accuracy, latency and cost."""
    from retinue.schemas.errors import RetinueError
    from retinue.schemas.team_file.budget import Budget
    from retinue.trials.comparison import Comparison
    from retinue.trials.evaluation import Contestant, Evaluation

    if sum(option is not None for option in (field, score, judge)) > 1:
        raise RetinueError("give only one of --field, --score and --judge")
    check_report(report)
    contestants = []
    for number, given in enumerate(teams):
        path, swapped = (
            parts.groups() if (parts := re.fullmatch(r"(.+?)@([\w.-]+:.+)", given)) else (given, None)
        )
        label = f"{given} #{number + 1}" if given in teams[:number] else given
        contestants.append(Contestant(label, resolve_team(path, model or swapped), swapped))
    async with connected() as client:
        evaluation = Evaluation(
            client,
            cases,
            expected=expected,
            column=column,
            options=options_of(encoding, sheet, decimal, dates, as_is),
            on_read=say_what_was_read,
            field_name=field,
            score=score,
            judge=judge and resolve_team(judge, model),
            to_person=to_person,
            live=live,
            tenant=tenant,
            concurrency=concurrency,
            budget=Budget(tokens=tokens, usd=usd),
        )
        evaluation.id = id or evaluation.id
        say(f"If this is interrupted, --id {evaluation.id} goes on with it.")
        with protect_stdout(), progress_bar() as evaluation.progress:
            comparison = Comparison(await evaluation.run(contestants), evaluation.problems)
    for line, problem in sorted(evaluation.problems.items())[:MOST_LISTED]:
        complain(f"{cases}:{line}: left out: {problem}")
    if evaluation.judge_tokens:
        say(f"The judge took {evaluation.judge_tokens:,} tokens.")
    data: dict[str, Any] = {
        "eval_id": evaluation.id,
        "left_out": len(evaluation.problems),
    } | comparison.as_json()
    show(
        comparison.report(f"Evaluation {evaluation.id}"),
        report or Path(f"{evaluation.id}.html"),
        data if json else None,
    )
    last, figures_of_last = list(comparison.teams.items())[-1]
    # A case that was left out counts as wrong.
    reached = figures_of_last["accuracy"].value * data["cases"] / (data["cases"] + len(evaluation.problems))
    if threshold is not None and reached < threshold - 1e-9:
        complain(f"{last} is right in {reached:.1%} of all cases, below the threshold of {threshold:.1%}")
        raise typer.Exit(1)
