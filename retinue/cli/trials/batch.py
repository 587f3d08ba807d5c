"""`batch`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import (
    Column,
    Concurrency,
    Encoding,
    Json,
    Model,
    TeamOrName,
    Tenant,
    Tokens,
    Usd,
    blocking,
    connected,
)
from retinue.cli.output import (
    MOST_LISTED,
    complain,
    figures,
    print_json,
    print_rows,
    progress_bar,
    protect_stdout,
    say,
)
from retinue.cli.trials.files import AsIs, DateOrder, DecimalMark, Sheet, options_of, say_what_was_read

if TYPE_CHECKING:
    from retinue.trials.cases import Case
    from retinue.trials.runner import Outcome


@blocking
async def batch(
    team: TeamOrName,
    file: Annotated[
        Path, typer.Argument(help="A CSV, TSV, Excel or JSON Lines file with one task's input in each row.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the results to this .csv, .tsv, .xlsx or .jsonl file."),
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(
            help="The batch's id. Each row runs only once under it, so a new id runs them all again. Default: "
            "TEAM-FILE."
        ),
    ] = None,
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
    preview: Annotated[
        bool, typer.Option("--preview", help="Show how each row is read, and run nothing.")
    ] = False,
    retry_failed: Annotated[
        bool,
        typer.Option(
            "--retry-failed",
            help="Run the rows that failed before again, reusing their steps that succeeded.",
        ),
    ] = False,
    model: Model = None,
    json: Json = False,
) -> None:
    """Run a task for each row of a file. If you run it again, it does only the rows that are left."""
    from retinue.schemas.errors import RetinueError
    from retinue.schemas.team_file.budget import Budget
    from retinue.trials.cases import read_cases
    from retinue.trials.export import check_target, write_rows
    from retinue.trials.runner import Batch

    if out is not None:
        check_target(out, file)
    target = resolve_team(team, model)
    async with connected() as client:
        definition = await client.definition(target)
        options = options_of(encoding, sheet, decimal, dates, as_is)
        read = read_cases(file, definition.team, options, column=column)
        cases = read.cases
        say_what_was_read(read.table)
        _complain_of_bad_rows(file, cases)
        if preview:
            _print_preview(cases, as_json=json)
        if definition.can_write and (unclear := sum(case.is_unclear for case in cases)):
            raise RetinueError(
                f"no row was run, because the team can write and {unclear:,} of the file's rows could not be read"
            )
        id = id or f"{definition.team.name}-{file.stem}"
        with protect_stdout():
            async with client.serving(target):
                with progress_bar() as progress:
                    runner = Batch(
                        client,
                        target,
                        id,
                        concurrency,
                        Budget(tokens=tokens, usd=usd),
                        retry_failed,
                        {"tenant": tenant},
                        progress,
                    )
                    outcomes = await runner.run(cases)
    rows = [outcome.row() for outcome in outcomes]
    if out is not None:
        write_rows(out, rows)
    if json:
        print_json(rows)
    elif out is None:
        print_rows(
            [{name: row[name] for name in ("line", "trace_id", "status", "data")} for row in rows], empty=""
        )
    _print_summary(file, id, outcomes)


def _complain_of_bad_rows(file: Path, cases: "list[Case]") -> None:
    bad = [case for case in cases if case.problem]
    for case in bad[:MOST_LISTED]:
        complain(f"{file}:{case.line}: {case.problem}")
    if len(bad) > MOST_LISTED:
        complain(f"{len(bad) - MOST_LISTED:,} more rows are bad; --preview lists them all.")


def _print_preview(cases: "list[Case]", *, as_json: bool) -> NoReturn:
    rows = [{"line": case.line, "input": case.input, "error": case.problem or None} for case in cases]
    if as_json:
        print_json(rows)
    else:
        print_rows(rows, empty="")
    raise typer.Exit(int(any(case.problem for case in cases)))


def _print_summary(file: Path, id: str, outcomes: "list[Outcome]") -> None:
    from retinue.schemas.envelope import Spend

    for outcome in [outcome for outcome in outcomes if outcome.status == "failed" and not outcome.ran_out][
        :MOST_LISTED
    ]:
        complain(f"{file}:{outcome.case.line}: {outcome.error}")
    counts = Counter("not_run" if outcome.ran_out else outcome.status for outcome in outcomes)
    spend = sum(
        (Spend(**outcome.envelope.meta.model_dump()) for outcome in outcomes if outcome.envelope), Spend()
    )
    told = [f"{count:,} {status.replace('_', ' ')}" for status, count in counts.items()]
    say(", ".join(filter(None, [*told, figures(None, spend.tokens, spend.cost_usd)])), "bold")
    if earlier := sum(outcome.is_earlier for outcome in outcomes):
        say(
            f"{earlier:,} had ended before, in the batch `{id}`. Another --id would run them again.", "yellow"
        )
    if counts["not_run"]:
        say("The budget ran out. Run it again with a larger one to go on.", "yellow")
    if counts["waiting"]:
        say("Some rows wait for a person: `retinue holds`. Run it again to collect their results.", "yellow")
    if set(counts) != {"success"}:
        raise typer.Exit(3 if set(counts) <= {"success", "waiting"} else 1)
