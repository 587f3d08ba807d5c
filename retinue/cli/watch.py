"""Shows a task while it runs: its finished steps from the ledger, and its current ones from Temporal."""

import asyncio
import os
import signal
from contextlib import suppress

from rich.status import Status

from retinue.analytics import queries
from retinue.analytics.trace import Span
from retinue.cli.ledger import described
from retinue.cli.output import err, figures, line, say
from retinue.client import Client, TaskHandle
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import RetinueError, clip

_POLL_SECONDS = 0.4


async def watch(client: Client, task: TaskHandle) -> Envelope:
    steps = _FinishedSteps(client, task.id)
    loop = asyncio.get_running_loop()
    if not task.attached:
        loop.add_signal_handler(signal.SIGINT, _Canceller(task))
    with err.status("starting") as spinner:
        showing = [asyncio.create_task(steps.follow())]
        if err.is_terminal:
            showing.append(asyncio.create_task(_show_progress(task, spinner)))
        try:
            envelope = await task.result()
        finally:
            for display in showing:
                display.cancel()
            loop.remove_signal_handler(signal.SIGINT)
    await steps.show_new()
    return envelope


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
        self._seq = 0

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.show_new()

    async def show_new(self) -> None:
        """A task runs without ClickHouse, so its display does too."""
        with suppress(RetinueError, TimeoutError):
            async with asyncio.timeout(3):
                database = await self._client.services.database()
                events = await queries.events(database, self._trace_id, after_seq=self._seq)
            for event in events:
                if event["seq"] != self._seq + 1:
                    break
                self._seq += 1
                if event["kind"] == "step_ended" and event["facts"]["kind"] in ("agent", "tool"):
                    err.print(described(Span("step", event["path"]).take(event["facts"])))


async def _show_progress(task: TaskHandle, spinner: Status) -> None:
    while True:
        try:
            progress = await task.status(timeout=5)
        except RetinueError:
            spinner.update("waiting for a worker")
        else:
            spend = figures(progress.spend.latency_ms, progress.spend.tokens, progress.spend.cost_usd)
            spinner.update(line(f"{clip(', '.join(progress.steps), 100) or progress.state}  ({spend})"))
        await asyncio.sleep(_POLL_SECONDS)
