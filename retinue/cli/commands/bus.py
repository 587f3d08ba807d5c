"""`publish` and `routes`."""

from typing import Annotated

import typer

from retinue.cli.options import By, Json, blocking, connected, who
from retinue.cli.output import complain, print_json, print_rows, say

routes_app = typer.Typer()

Pattern = Annotated[
    str,
    typer.Argument(
        metavar="TOPIC", help="A topic or a pattern. `*` matches one word, and a final `**` matches more."
    ),
]


@blocking
async def publish(
    topic: Annotated[str, typer.Argument(help="The topic: words joined by dots, such as orders.paid.")],
    message: Annotated[
        str | None, typer.Argument(help="The message: JSON, text, @file, or - for standard input.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="The message's id. If an earlier message had it, nothing is sent.")
    ] = None,
    tenant: Annotated[
        str, typer.Option(help="The tenant whose tasks the message starts or cancels.")
    ] = "default",
    kind: Annotated[
        str, typer.Option(help="A label for the sort of message, which goes in its header.")
    ] = "event",
    context: Annotated[
        list[str] | None,
        typer.Option(help="A reference for the receivers, such as a ticket's id. Repeatable."),
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="A time limit, such as 10m, for the tasks that the message starts."
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(
            help="Also send the message as a signal to the tasks that wait for its topic and this key."
        ),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sender's name. Default: your login name.")
    ] = None,
    json: Json = False,
) -> None:
    """Send a message to every team that subscribes to its topic."""
    from retinue.cli.inputs import read_input

    payload = read_input(message)
    async with connected() as client:
        sent = await client.publish(
            topic,
            payload,
            id=id,
            tenant=tenant,
            sender=who(by),
            kind=kind,
            context=context or (),
            deadline=deadline,
            key=key,
        )
    if json:
        print_json(sent.model_dump())
    elif sent.receipts:
        print_rows([receipt.model_dump(exclude={"has_secrets"}) for receipt in sent.receipts], empty="")
    if sent.refusal:
        complain(sent.refusal)
        raise typer.Exit(2)
    if sent.duplicate:
        say(f"An earlier message had the id `{sent.id}`, so nothing was sent again.", "yellow")
    elif sent.receipts is None:
        say(f"The message `{sent.id}` is kept, and goes out when a worker of any team starts.", "yellow")
    elif sent.receipts[0].outcome == "kept":
        say(
            f"No task waits for `{topic}` with the key `{key}` yet. "
            f"The first that does will get the message `{sent.id}`.",
            "yellow",
        )
    elif sent.receipts[0].outcome == "unmatched":
        say(f"The message `{sent.id}` reached nobody; `retinue routes` shows who listens.", "yellow")
    else:
        say(f"The message's id is `{sent.id}`.")


@routes_app.callback(invoke_without_command=True)
@blocking
async def routes(context: typer.Context, json: Json = False) -> None:
    """List which teams get which messages, or change that without a restart."""
    if context.invoked_subcommand is None:
        await _show(json)


@routes_app.command("set")
@blocking
async def set_route(
    topic: Pattern,
    teams: Annotated[
        list[str],
        typer.Argument(
            metavar="TEAM[=WEIGHT]...", help="The teams that share the messages, such as old=90 new=10."
        ),
    ],
    when: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Use the route only when this expression over `message` is true."),
    ] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Send each message on a topic to one of these teams, by weight. A weight of 0 mutes a team."""
    from retinue.schemas.errors import RetinueError

    weights = {}
    for given in teams:
        team, equals, weight = given.partition("=")
        try:
            weights[team] = float(weight.removesuffix("%")) if equals else 1
        except ValueError:
            raise RetinueError(f"`{given}` has no usable weight; write it like {team}=90") from None
    async with connected() as client:
        await client.set_route(topic, weights, when=when, by=who(by))
        for team in weights:
            if weights[team] and not await client.has_worker(team):
                say(f"No worker serves `{team}` now, so its tasks will wait for one.", "yellow")
    await _show(json)


@routes_app.command()
@blocking
async def remove(topic: Pattern, json: Json = False) -> None:
    """Drop the route that was set for a topic. Teams' own subscriptions apply again."""
    async with connected() as client:
        await client.remove_route(topic)
    await _show(json)


@routes_app.command()
@blocking
async def forget(
    team: Annotated[str, typer.Argument(help="The name of the retired team.")], json: Json = False
) -> None:
    """Drop a retired team's subscriptions. They come back if one of its workers starts."""
    async with connected() as client:
        await client.forget_subscriptions(team)
    await _show(json)


async def _show(json: bool) -> None:
    async with connected() as client:
        rows = await client.routes()
    if json:
        print_json(rows)
    else:
        print_rows(
            [row | {"share": f"{row['share'] * 100:.4g}%"} for row in rows],
            empty="No team listens to any topic.",
        )
