"""`tasks`, `trace`, `cost`, `sql`, `verify` and `expire`."""

import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.text import Text

from retinue.cli.options import By, Json, OfTeam, OfTenant, TaskId, blocking, connected, who
from retinue.cli.output import figures, line, out, print_json, print_rows, print_text, print_tree, say

if TYPE_CHECKING:
    from retinue.analytics.reads.trace import Span

_STYLES = (
    dict.fromkeys(
        [
            "success",
            "answer",
            "chat",
            "ok",
            "approve",
            "resolve",
            "retry",
            "sent",
            "passed",
            "started",
            "signalled",
            "delivered",
            "undone",
        ],
        "green",
    )
    | dict.fromkeys(["running", "waiting", "question"], "cyan")
    | dict.fromkeys(
        [
            "skipped",
            "reused",
            "edited",
            "true",
            "false",
            "lapsed",
            "filtered",
            "muted",
            "did_nothing",
            "kept",
        ],
        "dim",
    )
)


@blocking
async def tasks(
    team: OfTeam = None,
    tenant: OfTenant = None,
    status: Annotated[
        Literal["running", "waiting", "success", "rejected", "failed", "cancelled"] | None,
        typer.Option(help="List only the tasks with this status."),
    ] = None,
    feedback: Annotated[
        Literal["good", "bad"] | None,
        typer.Option(help="List only the tasks that people have given this rating."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most tasks to list.")] = 20,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the tasks to this .jsonl file, as cases for `retinue eval`."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List tasks, the newest first."""
    filters: dict[str, Any] = {"team": team, "tenant": tenant, "feedback": feedback, "limit": limit}
    if export is not None:
        await _export(export, status=status or (None if feedback else "success"), **filters)
        return
    async with connected() as client:
        rows = await client.tasks(status=status, **filters)
    if json:
        print_json(rows)
        return
    any_waits = any(row["waits_for"] for row in rows)
    shown = [
        {key: row[key] for key in ("trace_id", "team", "tenant")}
        | {
            "status": ": ".join(filter(None, [row["status"], row["error_code"]])),
            "started_at (UTC)": row["started_at"][:19],
            "tokens": row["input_tokens"] + row["output_tokens"],
            "cost_usd": row["cost_usd"],
        }
        | ({"waits_for": "; ".join(row["waits_for"])} if any_waits else {})
        for row in rows
    ]
    print_rows(shown, empty="No tasks.")
    if len(rows) == limit:
        print(f"These are the newest {limit}; --limit shows more.", file=sys.stderr)


async def _export(file: Path, **filters: Any) -> None:
    from retinue.schemas.errors import RetinueError
    from retinue.trials.export import check_target, write_rows

    if file.suffix.lower() != ".jsonl":
        raise RetinueError("--export needs a .jsonl file, since no other format keeps the cases' types")
    check_target(file)
    async with connected() as client:
        cases = await client.cases(**filters)
    write_rows(file, cases)
    print_text(f"Wrote {len(cases):,} cases to {file}, of the newest {filters['limit']:,} tasks at most.")
    if filters["feedback"] is None:
        say("Each case expects the result that its task gave, so correct those that were wrong.")
    if lacking := sum("expected" not in case for case in cases):
        say(f"Cases with no right answer yet: {lacking:,}. Add `expected` to them, or use `eval --judge`.")
    if cases.left_out:
        say(
            f"Left out: {', '.join(f'{count:,} ({reason})' for reason, count in cases.left_out.most_common())}."
        )


@blocking
async def trace(
    id: TaskId,
    prompts: Annotated[
        bool, typer.Option("--prompts", help="Show each model call's prompt and reply.")
    ] = False,
    step: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Show the prompts and replies of one step, given by its id or path."),
    ] = None,
    json: Json = False,
) -> None:
    """Show a task as a tree of its steps and decisions, with the time, tokens and cost of each step."""
    if prompts or step:
        await _show_prompts(id, step, json=json)
        return
    async with connected() as client:
        root = await client.trace(id)
    if json:
        print_json(asdict(root))
    else:
        print_tree(root, describe_span, lambda span: span.children)


async def _show_prompts(id: str, step: str | None, *, json: bool) -> None:
    from retinue.schemas.secrets import SECRETS_SENT

    async with connected() as client:
        calls = await client.prompts(id, step=step)
    if json:
        print_json(calls)
        return
    for call in calls:
        out.print(
            line(f"{call['path']}: {call['model']}, attempt {call['attempt']}, {call['outcome']}", "bold")
        )
        if call["secrets_sent"]:
            out.print(line(f"  {SECRETS_SENT}", "yellow"))
        for message in [*call["prompt"], {"role": "reply", "text": call["reply"] or call["error"] or ""}]:
            out.print(line(f"  {message['role']}", "cyan"))
            print_text(textwrap.indent(message["text"], "    "))
    if not calls:
        say("No model calls.")


def describe_span(span: "Span") -> Text:
    measured = figures(span.latency_ms, span.tokens, span.cost_usd)
    if measured:
        measured += ", estimated" * span.estimated
        measured += f", {span.unpriced_calls:,} unpriced" * bool(span.unpriced_calls and span.cost_usd)
    if span.status == "skipped":
        return Text.assemble(line(span.name, "bold"), line(f" skipped: {span.detail}", "dim"))
    parts = [
        line(span.name, "" if span.kind.endswith("_call") else "bold"),
        line(span.worker and f"by {span.worker}", ""),
        line(span.status, _STYLES.get(span.status, "red")),
        line(measured, "dim"),
        line(span.detail, "yellow"),
    ]
    return Text("  ").join(part for part in parts if part)


@blocking
async def cost(
    by: Annotated[
        Literal["team", "agent", "model", "day", "tenant"], typer.Option(help="What to group the totals by.")
    ] = "agent",
    team: OfTeam = None,
    tenant: OfTenant = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Count only the calls of this task.")] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Count only the calls made within this time, such as 24h or 7d."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Show the total model calls, tokens and cost in USD."""
    async with connected() as client:
        rows = await client.cost(by, team=team, tenant=tenant, trace_id=task, since=since)
    if json:
        print_json(rows)
    else:
        print_rows(rows, empty="No model calls.")


@blocking
async def sql(
    query: Annotated[str, typer.Argument(help="A query, or - to read it from standard input.")],
    json: Json = False,
) -> None:
    """Run a read-only query on the ledger. `SHOW TABLES` lists the views."""
    from retinue.services import Services
    from retinue.settings import Settings

    # Not through the client, whose imports would double the time of a query.
    services = Services(Settings.from_environment())
    try:
        rows = await (await services.database()).rows(sys.stdin.read() if query == "-" else query)
    finally:
        await services.close()
    if json:
        print_json(rows)
    else:
        print_rows(rows, empty="No rows.")


@blocking
async def verify(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The id of one task to check. Default: all tasks.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Check only the tasks from within this time, such as 24h."),
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="First restore missing events from Temporal.")
    ] = False,
    json: Json = False,
) -> None:
    """Check the ledger for events that were changed, removed, inserted or reordered. Exits 1 if there are any."""
    async with connected() as client:
        report = await client.verify(id, since=since, repair=repair)
    if json:
        print_json({"ok": report.ok} | report.model_dump())
    else:
        for finding in report.findings:
            print_text(
                line(
                    f"{finding.trace_id}: event {finding.seq} of chain {finding.chain_id}: "
                    f"{finding.problem}: {finding.detail}"
                ).plain
            )
        restored = f" Restored {report.restored:,} events." if repair else ""
        verdict = "The ledger is whole" if report.ok else "The ledger is NOT whole"
        print_text(f"{verdict}: checked {report.events:,} events of {report.tasks:,} tasks.{restored}")
    if report.witnessed < report.tasks:
        say(f"Temporal has no history of {report.tasks - report.witnessed:,} of the tasks.")
    if not report.signed:
        say("RETINUE_LEDGER_KEY is not set, so no signature was checked.")
    if not repair and any(
        finding.problem in ("removed", "cut_off", "deleted", "terminated") for finding in report.findings
    ):
        say("--repair restores missing events, while Temporal has their history.")
    if not report.ok:
        raise typer.Exit(1)


@blocking
async def expire(
    older_than: Annotated[
        str, typer.Option(metavar="DURATION", help="Erase the bodies that are older than this, such as 30d.")
    ],
    by: By = None,
) -> None:
    """Permanently erase old message bodies from the ledger. Costs and the audit of tool calls stay."""
    async with connected() as client:
        print_text(f"Erased {await client.expire(older_than, by=who(by)):,} bodies.")
