"""`memory` and its commands."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retinue.cli.commands.teams import load
from retinue.cli.options import By, Encoding, Json, Note, blocking, connected, who
from retinue.cli.output import complain, print_json, print_rows, print_text, progress_bar, say

if TYPE_CHECKING:
    from retinue.client.memory import Memory

app = typer.Typer(
    no_args_is_help=True, help="Add, search and retract a team's knowledge, or erase a tenant's memory."
)

Team = Annotated[
    str, typer.Argument(metavar="TEAM", help="The path of a team, or the name of one that a worker serves.")
]
Tenant = Annotated[
    str | None,
    typer.Option("--tenant", metavar="NAME", help="The tenant whose memory to use. Default: `default`."),
]
AllTenants = Annotated[bool, typer.Option("--all-tenants", help="Use the knowledge that all tenants share.")]
Agent = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Use this agent's private memory instead of the team's knowledge."),
]
Task = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Use this task's case memory instead of the team's knowledge."),
]


@asynccontextmanager
async def _open_memory(team: str, by: str | None = None, **options: Any) -> "AsyncIterator[Memory]":
    from retinue.teams.load import is_path

    target = load(team, None, quietly=True) if is_path(team) else team
    async with connected() as client:
        yield await client.memory(target, by=who(by), **options)


@app.command()
@blocking
async def add(
    team: Team,
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="The text files, documents and tables to import, or folders of them.",
        ),
    ],
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    encoding: Encoding = None,
    restore: Annotated[bool, typer.Option("--restore", help="Bring retracted entries back.")] = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Import files into a team's knowledge. Importing them again stores only what has changed."""
    async with _open_memory(team, by, tenant=tenant, all_tenants=all_tenants) as memory:
        with progress_bar() as progress:
            report = await memory.add(*paths, encoding=encoding, restore=restore, progress=progress)
    counts = report.model_dump(include={"added", "replaced", "unchanged", "removed"})
    if json:
        print_json(report.model_dump())
    else:
        print_text(", ".join(f"{count:,} {name}" for name, count in counts.items()) + ".")
    for name, columns in list(report.columns.items())[:20]:
        say(f"The columns of {name}: {', '.join(columns)}")
    if report.kept:
        say(f"{report.kept:,} earlier entries are kept until their files can be read whole.", "yellow")
    if report.retracted:
        say(
            f"{report.retracted:,} stay retracted, since they have not changed; --restore brings them back.",
            "yellow",
        )
    if report.skipped:
        some = ", ".join(report.skipped[:3]) + (", …" if len(report.skipped) > 3 else "")
        say(
            f"Skipped {len(report.skipped):,} files of other kinds: {some}",
            "yellow",
        )
    for part in report.left_out[:100]:
        say(f"Left out: {part}", "yellow")
    for problem in report.problems[:100]:
        complain(problem)
    if max(len(report.left_out), len(report.problems)) > 100:
        say("There are more; --json lists them all.", "yellow")
    nothing = not (any(counts.values()) or report.retracted)
    if nothing and not report.problems:
        complain("There was nothing to import.")
    if nothing or report.problems:
        raise typer.Exit(2 if nothing else 1)


@app.command()
@blocking
async def search(
    team: Team,
    query: Annotated[
        str, typer.Argument(help="What to search for. Without it, the newest entries are listed.")
    ] = "",
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The most entries to list.")] = 5,
    prefix: Annotated[str, typer.Option(help="Find only entries whose key starts with this.")] = "",
    entity: Annotated[str, typer.Option(help="Find only entries about this entity.")] = "",
    within: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Find only entries written within this time, such as 7d."),
    ] = None,
    agent: Agent = None,
    task: Task = None,
    json: Json = False,
) -> None:
    """Search a team's memory by keywords and meaning together."""
    async with _open_memory(team, tenant=tenant, agent=agent, task=task) as memory:
        with progress_bar() as progress:
            hits = await memory.search(
                query, limit=limit, prefix=prefix, entity=entity, within=within, progress=progress
            )
    if json:
        print_json([hit.model_dump() for hit in hits])
    else:
        rows = [
            hit.model_dump(include={"key", "version", "score"}) | {"text": _start_of(hit.text)}
            for hit in hits
        ]
        print_rows(rows, empty="Nothing was found.")


@app.command()
@blocking
async def related(
    team: Team,
    question: Annotated[str, typer.Argument(help="A text that names the entities to start from.")],
    tenant: Tenant = None,
    hops: Annotated[int, typer.Option(min=1, max=4, help="The most relations to follow in a row.")] = 3,
    agent: Agent = None,
    task: Task = None,
    json: Json = False,
) -> None:
    """List the entities that relations in memory connect to those that a question names."""
    async with _open_memory(team, tenant=tenant, agent=agent, task=task) as memory:
        leads = await memory.related(question, hops=hops)
    if json:
        print_json([lead.model_dump() for lead in leads])
    else:
        paths = [
            "; ".join(f"{link.subject} {link.verb} {link.object}" for link in lead.path) for lead in leads
        ]
        rows = [{"entity": lead.entity, "path": path} for lead, path in zip(leads, paths, strict=True)]
        print_rows(rows, empty="No relation starts from anything that the question names.")


@app.command()
@blocking
async def history(
    team: Team,
    key: Annotated[
        str | None,
        typer.Argument(help="An entry's key. Without it, the latest changes to all entries are shown."),
    ] = None,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most versions to list.")] = 100,
    agent: Agent = None,
    task: Task = None,
    json: Json = False,
) -> None:
    """Show the versions of an entry, each with its author and the task that it came from."""
    async with _open_memory(team, tenant=tenant, agent=agent, task=task) as memory:
        rows = await memory.history(key, limit=limit)
    if json:
        print_json(rows)
        return
    shown = [
        {name: row[name] for name in ("key", "version", "status", "author")}
        | {"task": row["source_trace_id"] or None, "at (UTC)": row["at"][:19], "text": _start_of(row["text"])}
        for row in rows
    ]
    print_rows(shown, empty="No versions.")


@app.command()
@blocking
async def retract(
    team: Team,
    key: Annotated[str, typer.Argument(help="The key of the entry to withdraw.")],
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    agent: Agent = None,
    note: Note = None,
    by: By = None,
) -> None:
    """Withdraw an entry at once, even from tasks that are running."""
    async with _open_memory(team, by, tenant=tenant, all_tenants=all_tenants, agent=agent) as memory:
        await memory.retract(key, note or "")
    print_text(f"`{key}` is retracted{' for all tenants' * all_tenants}.")
    say("The view `memory_reads` has the tasks that saw it.")


@app.command()
@blocking
async def erase(
    tenant: Annotated[str, typer.Argument(help="The tenant whose memory to erase.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    by: By = None,
) -> None:
    """Delete all of a tenant's memory and cached answers, in every team. It cannot be undone."""
    if not yes:
        typer.confirm(f"Erase all memory of the tenant {tenant!r}, in every team?", abort=True, err=True)
    async with connected() as client:
        versions = await client.erase(tenant, by=who(by))
    print_text(f"Erased {versions:,} versions of `{tenant}`.")


def _start_of(text: str) -> str:
    from retinue.schemas.errors import clip

    return clip(" ".join(text[:400].split()), 120)
