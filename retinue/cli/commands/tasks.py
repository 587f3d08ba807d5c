"""`run`, `fork` and `cancel`."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from retinue.cli.commands.holds import describe_hold
from retinue.cli.commands.teams import mention_the_model, resolve_team
from retinue.cli.options import Json, Model, TaskId, TeamOrName, TenantIfNew, blocking, connected
from retinue.cli.output import complain, err, figures, print_json, print_text, protect_stdout, say

if TYPE_CHECKING:
    from retinue.client import Client, TaskHandle
    from retinue.schemas.envelope import Envelope
    from retinue.schemas.hold import Hold
    from retinue.teams.load import LoadedTeam

Detach = Annotated[
    bool,
    typer.Option("--detach", help="Start the task, print its id and exit. A separate worker has to run it."),
]
Wait = Annotated[
    bool,
    typer.Option("--wait", help="When the task opens a hold, keep waiting until someone else answers it."),
]


@blocking
async def run(
    team: TeamOrName,
    input: Annotated[
        str | None, typer.Argument(help="The task's input: JSON, text, @file, or - for standard input.")
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(
            help="The task's id. If a task already has it, follow that task instead of starting one."
        ),
    ] = None,
    tenant: TenantIfNew = None,
    priority: Annotated[
        Literal["normal", "urgent"], typer.Option(help="The task's priority. Urgent work goes first.")
    ] = "normal",
    detach: Detach = False,
    wait: Wait = False,
    model: Model = None,
    json: Json = False,
) -> None:
    """Run one task, and show its steps, its spend and its result."""
    from retinue.cli.inputs import read_input_for
    from retinue.client.core import task_request

    target = resolve_team(team, model)
    async with connected() as client:
        request = task_request(await read_input_for(client, target, input), tenant or "default", priority)
        if id is not None and input is None:
            await _check_it_can_be_followed(client, target, id)
        if model and (detach or not client.brings_worker(target)):
            say("--model has no effect here: the worker chooses the model.", "yellow")
        streams = err.is_terminal and not detach
        start = partial(
            client.start, target, request.input, id=id, tenant=tenant, priority=priority, stream=streams
        )
        await start_and_follow(client, team, target, start, id, detach=detach, json=json, wait=wait)


async def _check_it_can_be_followed(client: "Client", target: "str | LoadedTeam", id: str) -> None:
    """Refuse an unknown id, which would otherwise start a task with no input, fail, and use the id up."""
    from retinue.analytics.reads import earlier_tasks
    from retinue.client.core import checked_id
    from retinue.schemas.errors import NotFound, RetinueError
    from retinue.teams.validation import input_refusal

    if await client.has_task(checked_id(id)):
        return
    with suppress(RetinueError):
        if await earlier_tasks.find(await client.services.database(), id, None):
            return
    try:
        definition = await client.definition(target)
    except RetinueError:
        return
    if input_refusal(definition.team, None):
        raise NotFound(f"there is no task `{id}` to follow; to start one, give its input")


@blocking
async def fork(
    original: TaskId,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="STEP", help="The id or path of the first step to run again."),
    ] = None,
    edits: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="STEP=DATA",
            help="Replace a step's result with DATA: JSON, text or @file. Repeatable.",
        ),
    ] = None,
    team: Annotated[
        str | None,
        typer.Option(
            help="The path or name of the team to use. Default: the current version of the original's team."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="A model that replaces every agent's own.")
    ] = None,
    input: Annotated[
        str | None, typer.Option(help="An input that replaces the original's: JSON, text or @file.")
    ] = None,
    id: Annotated[str | None, typer.Option(help="The id of the new task.")] = None,
    dry: Annotated[
        bool,
        typer.Option("--dry", help="Make a dry run, which calls no tool that writes and asks no person."),
    ] = False,
    detach: Detach = False,
    wait: Wait = False,
    json: Json = False,
) -> None:
    """Run a task again from one step on, reusing the earlier steps' results. It asks before repeating a write."""
    from retinue.cli.inputs import read_input, read_input_for
    from retinue.schemas.errors import RetinueError

    if not (start or edits) or any("=" not in edit for edit in edits or ()):
        raise RetinueError("say where to fork, with --from STEP or --set STEP=DATA")
    options: dict[str, Any] = {"model": model, "id": id} | ({"trial": "dry"} if dry else {})
    options |= {
        "edits": {path: read_input(data) for path, _, data in (edit.partition("=") for edit in edits or ())}
    }
    async with connected() as client:
        team = team or await team_of_task(client, original)
        target = resolve_team(team, model)
        if input is not None:
            options["input"] = await read_input_for(client, target, input)
        begin = partial(client.fork, original, start, team=target, **options)
        await start_and_follow(client, team, target, begin, id, detach=detach, json=json, wait=wait)


async def team_of_task(client: "Client", id: str) -> str:
    """The file of a task's team, if this process may serve it, and otherwise its name."""
    from retinue.analytics import definitions
    from retinue.analytics.reads import queries

    database = await client.services.database()
    team = str((await queries.start_of(database, id))["team"])
    file = None if client.services.settings.deployed else await definitions.file_of(database, team)
    return str(file) if file and file.suffix != ".py" and file.is_file() else team


async def start_and_follow(
    client: "Client",
    team: str,
    target: "str | LoadedTeam",
    start: "Callable[[], Awaitable[TaskHandle]]",
    id: str | None,
    *,
    detach: bool,
    json: bool,
    wait: bool,
) -> None:
    from retinue.cli.watch import watch
    from retinue.schemas.errors import RetinueError
    from retinue.schemas.undo import undo_id

    if wait and detach:
        raise RetinueError("--wait and --detach cannot be used together; give one of them")
    own_worker = client.brings_worker(target) and not detach
    if own_worker and not isinstance(target, str):
        mention_the_model(target)
    with protect_stdout():
        async with nullcontext() if detach else client.serving(target, id):
            task = await start()
            if task.attached:
                say(f"A task with the id `{task.id}` exists, so none was started.")
                if await client.has_task(undo := undo_id(task.id)):
                    say(f"After it ended, an undo was started: retinue trace {shlex.quote(undo)}", "yellow")
            outcome = (
                None
                if detach
                else await watch(client, task, own_worker=own_worker, wait=wait, may_ask=not json)
            )
    if outcome is None:
        await _report_detached(client, task, team, json=json)
    elif isinstance(outcome, list):
        _report_waiting(task, outcome, team, json=json, own_worker=own_worker)
    else:
        _report(task, outcome, json=json)


async def _report_detached(client: "Client", task: "TaskHandle", team: str, *, json: bool) -> None:
    if json:
        print_json({"trace_id": task.id, "url": task.url})
    else:
        print_text(task.id)
    if not await client.has_worker(await task.team(), within_seconds=2):
        say("No worker serves this team yet. The task waits for `retinue worker PATH`.", "yellow")
    say(f"Follow it: retinue run {shlex.quote(team)} --id {shlex.quote(task.id)}")


def _report_waiting(
    task: "TaskHandle", holds: "list[Hold]", team: str, *, json: bool, own_worker: bool
) -> None:
    if json:
        listed = [hold.model_dump(mode="json") for hold in holds]
        print_json({"trace_id": task.id, "status": "waiting", "holds": listed})
    else:
        print_text("\n\n\n".join(f"{describe_hold(hold)}\n\n{hold.how_to_answer}" for hold in holds))
    say("\nThe task waits for a person.", "yellow")
    if own_worker:
        say(f"An answer needs a running worker: retinue worker {shlex.quote(team)}")
    say(f"Follow it, or answer at a terminal: retinue run {shlex.quote(team)} --id {shlex.quote(task.id)}")
    raise typer.Exit(3)


def _report(task: "TaskHandle", envelope: "Envelope", *, json: bool) -> None:
    meta, error = envelope.meta, envelope.error
    if json:
        print_json(envelope.model_dump(mode="json"))
    elif envelope.status == "success" and not (meta.undone and envelope.data is None):
        (print_text if isinstance(envelope.data, str) else print_json)(envelope.data)
    _report_writes(envelope)
    for warning in meta.warnings:
        say(f"warning: {warning}", "yellow")
    if error:
        complain(f"{error.code}: {error.message}")
    if answer := meta.rejection:
        who = "nobody answered" if answer.decision == "timeout" else f"{answer.by} rejected"
        complain(": ".join(filter(None, [f"{who} the hold `{answer.hold_id}`", answer.note])))
    spend = figures(meta.latency_ms, meta.tokens, meta.cost_usd)
    say(f"\n{envelope.status}: {spend}", "green" if envelope.status == "success" else "red")
    say(f"retinue trace {shlex.quote(task.id)}")
    if task.url:
        say(task.url)
    if envelope.status != "success":
        raise typer.Exit(2 if error and error.code == "invalid_input" else 1)


def _report_writes(envelope: "Envelope") -> None:
    for write in envelope.meta.undone:
        say(f"undone: {write.call}")
    for write in envelope.meta.standing:
        say(f"still stands: {write}", "yellow")


@blocking
async def cancel(id: TaskId) -> None:
    """Stop a task. Calls in flight are cancelled and recorded, its writes are undone, and `finally` runs."""
    async with connected() as client:
        task = await client.task(id)
        await task.cancel()
        try:
            envelope = await asyncio.wait_for(task.result(), 10)
        except TimeoutError:
            say(
                f"`{id}` is asked to stop. It ends once a worker of its team has undone its writes and run `finally`."
            )
            for hold in await task.holds():
                say(f"It waits for a person: retinue holds {shlex.quote(hold.hold_id)}", "yellow")
        else:
            _report_writes(envelope)
            say(f"`{id}` has ended: {envelope.status}.")
