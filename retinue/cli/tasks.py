"""`run`, `worker` and `cancel`."""

import asyncio
import os
import resource
import shlex
import signal
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from retinue.cli.holds import described
from retinue.cli.options import Json, Model, TaskId, blocking, connected
from retinue.cli.output import complain, figures, print_json, print_text, say, stdout_kept_clean
from retinue.cli.teams import load

if TYPE_CHECKING:
    from retinue.client import Client, TaskHandle
    from retinue.schemas.envelope import Envelope
    from retinue.schemas.hold import Hold
    from retinue.teams.load import LoadedTeam


@blocking
async def run(
    team: Annotated[
        str, typer.Argument(help="A path, which brings its own worker, or a served team's name.")
    ],
    input: Annotated[str | None, typer.Argument(help="JSON, text, @file, or - for standard input.")] = None,
    id: Annotated[
        str | None, typer.Option(help="If a task has this id, attach to it and start none.")
    ] = None,
    tenant: Annotated[str, typer.Option(help="Whose task this is.")] = "default",
    priority: Annotated[Literal["normal", "urgent"], typer.Option(help="Urgent work goes first.")] = "normal",
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the id and leave it to the workers.")
    ] = False,
    model: Model = None,
    json: Json = False,
) -> None:
    """Run one task, and show its steps, its spend and its result."""
    from retinue.cli.inputs import read_input
    from retinue.cli.watch import watch
    from retinue.client.core import task_request
    from retinue.teams.load import is_path

    target = load(team, model) if is_path(team) else team
    takes_text = not isinstance(target, str) and target.definition.team.input_schema == "string"
    request = task_request(read_input(input, as_text=takes_text), tenant, priority)
    async with connected() as client:
        with stdout_kept_clean():
            async with AsyncExitStack() as stack:
                known = id is not None and await client.has_task(id)
                own_worker = client.brings_worker(target) and not detach
                if own_worker and not isinstance(target, str):
                    _mention_the_model(target)
                    await stack.enter_async_context(client.worker(target))
                else:
                    if model:
                        say("--model has no effect here: the worker chooses the model.", "yellow")
                    if not (detach or known):
                        await client.await_worker(target if isinstance(target, str) else target.name)
                task = await client.start(target, request.input, id=id, tenant=tenant, priority=priority)
                if task.attached:
                    say(f"A task with the id `{task.id}` exists, so none was started.")
                outcome = None if detach else await watch(client, task, own_worker=own_worker)
        if outcome is None:
            await _leave(client, task, team, json=json)
        elif isinstance(outcome, list):
            _leave_waiting(task, outcome, team, json=json, own_worker=own_worker)
        else:
            _report(task, outcome, json=json)


def _mention_the_model(team: "LoadedTeam") -> None:
    if team.defaulted:
        say("The smallest local model serves. For a better one: --model openai:gpt-5-mini, or RETINUE_MODEL.")


async def _leave(client: "Client", task: "TaskHandle", team: str, *, json: bool) -> None:
    if json:
        print_json({"trace_id": task.id, "url": task.url})
    else:
        print_text(task.id)
    if not await client.has_worker(await task.team()):
        say("No worker serves this team yet. The task waits for `retinue worker PATH`.", "yellow")
    say(f"Follow it: retinue run {shlex.quote(team)} --id {shlex.quote(task.id)}")


def _leave_waiting(
    task: "TaskHandle", holds: "list[Hold]", team: str, *, json: bool, own_worker: bool
) -> None:
    if json:
        listed = [hold.model_dump(mode="json") for hold in holds]
        print_json({"trace_id": task.id, "status": "waiting", "holds": listed})
    else:
        print_text("\n\n\n".join(f"{described(hold)}\n\n{hold.how_to_answer}" for hold in holds))
    say("\nThe task waits for a person.", "yellow")
    if own_worker:
        say(f"An answer needs a running worker: retinue worker {shlex.quote(team)}")
    say(f"Follow it, or answer at a terminal: retinue run {shlex.quote(team)} --id {shlex.quote(task.id)}")
    raise typer.Exit(3)


def _report(task: "TaskHandle", envelope: "Envelope", *, json: bool) -> None:
    meta, error = envelope.meta, envelope.error
    if json:
        print_json(envelope.model_dump(mode="json"))
    elif envelope.status == "success":
        (print_text if isinstance(envelope.data, str) else print_json)(envelope.data)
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


@blocking
async def worker(
    teams: Annotated[list[str], typer.Argument(metavar="TEAM...", help="Teams' files or folders.")],
    model: Model = None,
) -> None:
    """Serve teams until stopped. Ctrl-C or SIGTERM lets the calls in flight finish."""
    loaded = [load(team, model) for team in teams]
    stop = asyncio.Event()
    # Each call in flight has a socket, and the usual soft limit is 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))

    def on_signal(*_signal: Any) -> None:
        if stop.is_set():
            os._exit(130)
        say("Stopping once the calls in flight have finished. Ctrl-C again stops at once.")
        stop.set()

    async with connected() as client, client.worker(*loaded):
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        for team in loaded:
            _mention_the_model(team)
            say(f"Serving `{team.name}`, version {team.definition.version}.", "green")
        await stop.wait()


@blocking
async def cancel(id: TaskId) -> None:
    """Stop a task. Calls in flight are cancelled and recorded, and `finally` runs."""
    async with connected() as client:
        task = await client.task(id)
        await task.cancel()
        try:
            envelope = await asyncio.wait_for(task.result(), 10)
        except TimeoutError:
            say(f"`{id}` is asked to stop. It ends once a worker of its team has run its `finally`.")
        else:
            say(f"`{id}` has ended: {envelope.status}.")
