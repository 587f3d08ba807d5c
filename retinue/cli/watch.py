"""Shows a task while it runs: its finished steps from the ledger, and its current ones from Temporal."""

import asyncio
import os
import signal
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from rich.spinner import Spinner

from retinue.analytics.reads import queries
from retinue.analytics.reads.trace import Span
from retinue.cli.commands.ledger import describe_span
from retinue.cli.live_text import LiveText
from retinue.cli.output import err, figures, line, say
from retinue.cli.prompt import Later, ask_about, at_a_terminal
from retinue.client import Client, TaskHandle
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.hold import Hold

Result = TypeVar("Result")

_POLL_SECONDS = 0.4


async def watch(
    client: Client, task: TaskHandle, *, own_worker: bool, wait: bool = False, may_ask: bool = True
) -> Envelope | list[Hold]:
    """Show a task until it ends, and return its envelope.

    If nobody here answers its holds, return those, unless `wait` is set.
    """
    steps, known = _FinishedSteps(client, task.id), set[str]()
    loop = asyncio.get_running_loop()
    if not task.attached:
        loop.add_signal_handler(signal.SIGINT, _Canceller(task))
    try:
        while isinstance(outcome := await _show_while(task, steps, task.result_or_holds(known)), list):
            if wait:
                for hold in (new_hold for new_hold in outcome if new_hold.hold_id not in known):
                    known.add(hold.hold_id)
                    say(f"{hold.summary}\n\n{hold.how_to_answer}", "yellow")
                continue
            if may_ask and at_a_terminal():
                with suppress(Later):
                    await ask_about(client, task, outcome[0])
                    continue
            if not own_worker or (outcome := await _show_while(task, steps, _holds_once_idle(task))):
                break
    finally:
        loop.remove_signal_handler(signal.SIGINT)
    if own_worker:
        await task.await_outgoing()
    return outcome


async def _show_while(task: TaskHandle, steps: "_FinishedSteps", waiting: Awaitable[Result]) -> Result:
    live = LiveText()
    with live.shown(task.stream()):
        showing = [asyncio.create_task(steps.follow())]
        if err.is_terminal:
            showing.append(asyncio.create_task(_show_progress(task, live.spinner)))
        try:
            result = await waiting
        finally:
            for display in showing:
                display.cancel()
    await steps.show_new()
    return result


async def _holds_once_idle(task: TaskHandle) -> list[Hold]:
    """The open holds, once the other branches have got as far as they can. The worker stops after this."""
    while await task.holds():
        with suppress(RetinueError):
            if not await task.is_busy():
                return await task.holds()
        await asyncio.sleep(_POLL_SECONDS)
    return []


class _Canceller:
    def __init__(self, task: TaskHandle) -> None:
        self._task = task
        self._cancelling: asyncio.Task[None] | None = None

    def __call__(self) -> None:
        if self._cancelling is not None:
            err.show_cursor()
            os._exit(130)
        say("Cancelling the task. Ctrl-C again leaves at once.", "yellow")
        self._cancelling = asyncio.create_task(self._cancel())

    async def _cancel(self) -> None:
        with suppress(RetinueError):
            await self._task.cancel()


class _FinishedSteps:
    def __init__(self, client: Client, trace_id: str) -> None:
        self._client = client
        self._trace_id = trace_id
        self._seen: dict[str, int] = {}

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.show_new()

    async def show_new(self) -> None:
        """Print the steps that have ended. A task runs without ClickHouse, so this ignores an outage."""
        with suppress(RetinueError, TimeoutError):
            async with asyncio.timeout(3):
                database = await self._client.services.database()
                events = await queries.progress(database, self._trace_id, self._seen)
            for event in events:
                if event["seq"] > self._seen.get(event["chain_id"], 0):
                    self._seen[event["chain_id"]] = event["seq"]
                    if event["kind"] == "waiting":
                        say(
                            f"Waiting{'' if 'wait_id' in event['facts'] else ':'} {event['facts']['why']}.",
                            "yellow",
                        )
                    elif event["facts"]["kind"] in ("agent", "tool", "team", "publish", "wait_for"):
                        err.print(describe_span(Span("step", event["path"]).apply_facts(event["facts"])))


async def _show_progress(task: TaskHandle, spinner: Spinner) -> None:
    while True:
        try:
            progress = await task.status(timeout=5)
        except RetinueError:
            spinner.update(text="waiting for a worker")
        else:
            spend = figures(progress.spend.latency_ms, progress.spend.tokens, progress.spend.cost_usd)
            spinner.update(text=line(f"{clip(', '.join(progress.steps), 100) or progress.state}  ({spend})"))
        await asyncio.sleep(_POLL_SECONDS)
