"""`agents`, `agents freeze` and `agents release`."""

from typing import Annotated

import typer

from retinue.cli.options import By, Json, Note, OfTeam, blocking, connected, who
from retinue.cli.output import print_json, print_rows, print_text

app = typer.Typer()

TeamName = Annotated[str, typer.Argument(metavar="TEAM", help="The team's name.")]
AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")]
ForTenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Only for this tenant.")]


@app.callback(invoke_without_command=True)
@blocking
async def agents(context: typer.Context, team: OfTeam = None, json: Json = False) -> None:
    """List agents and their breakers; freeze or release one."""
    if context.invoked_subcommand is not None:
        return
    async with connected() as client:
        rows = await client.agents(team=team)
    if json:
        print_json(rows)
    else:
        print_rows(
            [row | {"tenant": row["tenant"] or "all"} for row in rows], empty="No team has been served."
        )


@app.command()
@blocking
async def freeze(
    team: TeamName, agent: AgentName, tenant: ForTenant = None, by: By = None, note: Note = None
) -> None:
    """Keep work from an agent until a person releases it. Requests in flight finish."""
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


def _confirm(agent: str, state: str, *, done: bool) -> None:
    print_text(f"`{agent}` is {state}." if done else f"`{agent}` will be {state} as soon as a worker starts.")
