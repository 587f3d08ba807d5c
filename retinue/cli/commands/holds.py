"""`holds`, and the four commands that answer one."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from retinue.cli.options import By, Json, Note, OfTeam, OfTenant, blocking, connected, who
from retinue.cli.output import print_json, print_rows, print_text

if TYPE_CHECKING:
    from retinue.schemas.hold import Decision, Hold

HoldId = Annotated[str, typer.Argument(metavar="HOLD", help="A hold's id, as `retinue holds` lists it.")]


@blocking
async def holds(
    hold_id: Annotated[
        str | None, typer.Argument(metavar="[HOLD]", help="The id of one hold to show in full.")
    ] = None,
    team: OfTeam = None,
    tenant: OfTenant = None,
    json: Json = False,
) -> None:
    """List the open holds, the oldest first. A hold is a point at which a task waits for a person."""
    from retinue.schemas.errors import clip

    async with connected() as client:
        found = [await client.hold(hold_id)] if hold_id else await client.holds(team=team, tenant=tenant)
    if json:
        print_json([hold.model_dump(mode="json") for hold in found])
    elif hold_id or len(found) == 1:
        print_text(f"{describe_hold(found[0])}\n\n{found[0].how_to_answer}")
    else:
        rows = [
            {"hold_id": hold.hold_id, "team": hold.team, "kind": hold.kind}
            | {"approvers": ", ".join(hold.approvers) or "anyone"}
            | {"until (UTC)": f"{hold.deadline:%Y-%m-%d %H:%M}"}
            | {"summary": clip(hold.summary.partition("\n")[0], 100)}
            for hold in found
        ]
        print_rows(rows, empty="Nothing waits for a person.")


def describe_hold(hold: "Hold") -> str:
    from retinue.schemas.values.value import as_text

    parts = [f"Hold {hold.hold_id} ({hold.kind}, team {hold.team})", hold.summary]
    if hold.arguments is not None and hold.kind != "question":
        parts.append(f"The arguments, whole: {as_text(hold.arguments)}")
    if hold.data_schema and hold.kind != "question":
        parts.append(f"`resolve` takes data of this schema: {as_text(hold.data_schema)}")
    if hold.correctable and (names := ", ".join(hold.correctable["properties"])):
        parts.append(f"`approve --arguments JSON` can correct: {names}")
    return "\n\n".join(parts)


@blocking
async def approve(
    hold_id: HoldId,
    tokens: Annotated[int | None, typer.Option(min=1, help="Tokens to add to a spent budget.")] = None,
    usd: Annotated[float | None, typer.Option(help="USD to add to a spent budget.")] = None,
    arguments: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help='Arguments that replace those of the tool call, such as {"amount": 5}. JSON or @file.',
        ),
    ] = None,
    by: By = None,
    note: Note = None,
    json: Json = False,
) -> None:
    """Approve what a hold asks for, or add to a budget that has run out."""
    from retinue.cli.inputs import read_input

    await _answer(
        hold_id, "approve", by, json, note=note, tokens=tokens, usd=usd, arguments=read_input(arguments)
    )


@blocking
async def reject(hold_id: HoldId, by: By = None, note: Note = None, json: Json = False) -> None:
    """Reject a hold, which ends its task.

    If the hold is about a call that an agent can do without, the agent is told instead, and the task goes on.
    """
    await _answer(hold_id, "reject", by, json, note=note)


@blocking
async def retry(hold_id: HoldId, by: By = None, note: Note = None, json: Json = False) -> None:
    """Run a failed step again, or repeat a write in doubt once you have found that it did not happen."""
    await _answer(hold_id, "retry", by, json, note=note)


@blocking
async def resolve(
    hold_id: HoldId,
    data: Annotated[
        str | None, typer.Option(help="The answer or the result: JSON, text, @file, or - for standard input.")
    ] = None,
    by: By = None,
    note: Note = None,
    json: Json = False,
) -> None:
    """Answer a question, or give the result of a step that failed or is in doubt."""
    from retinue.cli.inputs import read_data
    from retinue.schemas.errors import RetinueError

    async with connected() as client:
        hold = await client.hold(hold_id)
    if data is None and hold.needs_data:
        raise RetinueError("give the result with --data")
    await _answer(
        hold_id, "resolve", by, json, note=note, data=None if data is None else read_data(data, hold)
    )


async def _answer(hold_id: str, decision: "Decision", by: str | None, json: bool, **more: Any) -> None:
    async with connected() as client:
        taken = await client.answer(hold_id, decision, by=who(by), **more)
    if json:
        print_json(taken.model_dump(mode="json"))
    else:
        print_text(f"The task has taken `{taken.decision}` from {taken.by}.")
