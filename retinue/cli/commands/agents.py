"""`agents` and `tools`, each with `freeze` and `release`."""

from typing import Annotated, Any

import typer

from retinue.cli.options import By, Json, Note, OfTeam, blocking, connected, who
from retinue.cli.output import print_json, print_rows, print_text

app = typer.Typer()
tools_app = typer.Typer()

TeamName = Annotated[str, typer.Argument(metavar="TEAM", help="The team's name.")]
AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")]
ToolName = Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name.")]
ForTenant = Annotated[
    str | None,
    typer.Option("--tenant", metavar="NAME", help="Apply this to one tenant only. Default: all tenants."),
]


@app.callback(invoke_without_command=True)
@blocking
async def agents(context: typer.Context, team: OfTeam = None, json: Json = False) -> None:
    """List agents and whether each is paused or frozen, or freeze or release one."""
    if context.invoked_subcommand is not None:
        return
    async with connected() as client:
        rows = await client.agents(team=team)
    _show(rows, json=json, empty="No team with agents has been served.")


@app.command()
@blocking
async def freeze(
    team: TeamName, agent: AgentName, tenant: ForTenant = None, by: By = None, note: Note = None
) -> None:
    """Stop giving an agent work until a person releases it. Model requests in flight finish."""
    async with connected() as client:
        done = await client.freeze(team, agent, tenant=tenant, by=who(by), note=note or "")
    _confirm(agent, "frozen", done=done)


@app.command()
@blocking
async def release(team: TeamName, agent: AgentName, tenant: ForTenant = None, by: By = None) -> None:
    """Let a frozen or paused agent work again."""
    async with connected() as client:
        done = await client.release(team, agent, tenant=tenant, by=who(by))
    _confirm(agent, "released", done=done)


@tools_app.callback(invoke_without_command=True)
@blocking
async def tools(context: typer.Context, team: OfTeam = None, json: Json = False) -> None:
    """List tools and whether each is frozen, or freeze or release one."""
    if context.invoked_subcommand is not None:
        return
    async with connected() as client:
        rows = await client.tools(team=team)
    _show(rows, json=json, empty="No team with tools has been served.")


@tools_app.command("freeze")
@blocking
async def freeze_tool(
    team: TeamName, tool: ToolName, tenant: ForTenant = None, by: By = None, note: Note = None
) -> None:
    """Stop all new calls of a tool, even in running tasks, until a person releases it. Calls in flight finish."""
    async with connected() as client:
        done = await client.freeze_tool(team, tool, tenant=tenant, by=who(by), note=note or "")
    _confirm(tool, "frozen", done=done)


@tools_app.command("release")
@blocking
async def release_tool(team: TeamName, tool: ToolName, tenant: ForTenant = None, by: By = None) -> None:
    """Let a frozen tool be called again."""
    async with connected() as client:
        done = await client.release_tool(team, tool, tenant=tenant, by=who(by))
    _confirm(tool, "released", done=done)


def _show(rows: list[dict[str, Any]], *, json: bool, empty: str) -> None:
    if json:
        print_json(rows)
    else:
        print_rows([row | {"tenant": row["tenant"] or "all"} for row in rows], empty=empty)


def _confirm(name: str, state: str, *, done: bool) -> None:
    print_text(f"`{name}` is {state}." if done else f"`{name}` will be {state} as soon as a worker starts.")
