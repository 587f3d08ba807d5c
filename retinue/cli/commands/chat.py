"""`chat` and `anchors`."""

import asyncio
import io
import shlex
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retinue.cli.commands.teams import resolve_team
from retinue.cli.options import Json, Model, TaskId, TeamOrName, TenantIfNew, blocking, connected
from retinue.cli.output import (
    complain,
    err,
    figures,
    inert,
    print_json,
    print_rows,
    protect_stdout,
    say,
)

if TYPE_CHECKING:
    from retinue.client import Client
    from retinue.client.conversations import Conversation
    from retinue.schemas.conversation import Response
    from retinue.schemas.hold import Hold


@blocking
async def chat(
    team: TeamOrName,
    id: Annotated[
        str | None, typer.Option(help="Continue the conversation that has this id, or start one with it.")
    ] = None,
    tenant: TenantIfNew = None,
    model: Model = None,
    json: Json = False,
) -> None:
    """Talk to a team, one line at a time.

    `/urgent TEXT` sends a message that goes first. `/end` ends the conversation. Ctrl-D quits and leaves it open.
    """
    from retinue.cli.inputs import read_line
    from retinue.schemas.errors import RetinueError

    target, has_failed = resolve_team(team, model), False
    with protect_stdout() as results:
        async with connected() as client, client.serving(target, id):
            takes_text = (await client.definition(target)).team.input_schema in (None, "string")
            conversation = await client.converse(target, id=id, tenant=tenant)
            say(f"To come back to it: retinue chat {shlex.quote(team)} --id {shlex.quote(conversation.id)}")
            while (line := await _next_line()) is not None:
                if line == "/end":
                    await conversation.end()
                    break
                try:
                    urgency: Any = "urgent" if line.startswith("/urgent ") else "normal"
                    given = read_line(line.removeprefix("/urgent "), as_text=takes_text)
                    response = await _await_reply(client, conversation, given, urgency)
                except RetinueError as error:
                    if not await conversation.is_running():
                        raise
                    complain(str(error))
                    has_failed = True
                else:
                    print(
                        inert(response.model_dump_json() if json else _reply_text(response)),
                        file=results,
                        flush=True,
                    )
                    spend = figures(response.meta.latency_ms, response.meta.tokens, response.meta.cost_usd)
                    say(", ".join(filter(None, [response.anchor, *response.meta.warnings, spend])))
                    has_failed |= response.kind in ("failed", "rejected")
    raise typer.Exit(int(has_failed and not sys.stdin.isatty()))


async def _next_line() -> str | None:
    """Read a line in a thread of its own, so that the worker keeps running and Ctrl-C need not wait for the read."""
    typed: Future[str | None] = Future()
    typed.set_running_or_notify_cancel()

    def read() -> None:
        # Unbuffered, since a buffer's lock would stop Python from exiting while this waits.
        with io.FileIO(0, closefd=False) as typing:
            lines = (
                raw.decode(errors="replace").strip("\ufeff \t\r\n") for raw in iter(typing.readline, b"")
            )
            typed.set_result(next(filter(None, lines), None))

    if sys.stdin.isatty():
        err.print("> ", end="", style="bold")
    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(typed)


async def _await_reply(
    client: "Client", conversation: "Conversation", given: Any, priority: Any
) -> "Response":
    from retinue.cli.commands.holds import describe_hold
    from retinue.cli.live_text import LiveText
    from retinue.cli.prompt import Later, ask_about, at_a_terminal

    id, known = await conversation.send(given, priority=priority, stream=err.is_terminal), set[str]()
    reply = asyncio.create_task(conversation.response(id))
    while not reply.done():
        new: list[Hold] = []
        with LiveText().shown(conversation.stream(id=id)):
            while not (new or (await asyncio.wait([reply], timeout=0.5))[0]):
                new = [hold for hold in await conversation.holds() if hold.hold_id not in known]
        for hold in new:
            known.add(hold.hold_id)
            if at_a_terminal():
                with suppress(Later):
                    await ask_about(client, conversation, hold)
                    continue
            say(f"{describe_hold(hold)}\n\n{hold.how_to_answer}", "yellow")
    response: Response = reply.result()
    return response


def _reply_text(response: "Response") -> str:
    from retinue.schemas.values.value import as_text

    return f"{response.error.code}: {response.error.message}" if response.error else as_text(response.data)


@blocking
async def anchors(
    id: TaskId,
    query: Annotated[
        str, typer.Argument(help="What to search for. Without it, all anchors are listed in order.")
    ] = "",
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the anchors to this .csv, .tsv, .xlsx or .jsonl file."),
    ] = None,
    json: Json = False,
) -> None:
    """List, search or export a task's anchors: the ids by which agents cite its events, data and states."""
    from retinue.trials.export import check_target, write_rows

    if out is not None:
        check_target(out)
    async with connected() as client:
        rows = await client.anchors(id, query)
    if out is not None:
        write_rows(out, rows)
        say(f"Wrote {len(rows):,} anchors to {out}.")
    if json:
        print_json(rows)
    elif out is None:
        print_rows(rows, empty="No anchors.")
