"""Runs a tool's function once, in a thread or in a process of its own, and waits for it up to its timeout."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from temporalio import activity

from retinue.activities.background import Background
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.tools.attempts import Attempt
from retinue.activities.tools.late_outcomes import is_abandoned, report_unless_taken
from retinue.activities.tools.processes import Job, ToolProcess
from retinue.activities.tools.results import Results, fault
from retinue.activities.tools.threads import Crash, Running, StartTool
from retinue.activities.values import Values
from retinue.schemas.errors import clip
from retinue.schemas.limits import EXCERPT_BYTES
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.values.value import as_text
from retinue.teams.tools.decorator import Tool, ToolContext

_PROCESSES_AT_ONCE = 16
_NOT_STARTED = "it never started, since its task had given it up"
_KEEPS_LOSING = "it keeps losing its worker, and only a tool in `tool_files` can run in a process of its own"


@dataclass(frozen=True)
class Call:
    request: ToolRequest
    tool: Tool
    arguments: dict[str, Any]
    context: ToolContext
    keywords: dict[str, Any]


class Runs:
    def __init__(
        self,
        start_tool: StartTool,
        results: Results,
        values: Values,
        writes: Background,
        coordinator: CoordinatorClient,
    ) -> None:
        self._coordinator = coordinator
        self._start_tool, self._results, self._values, self._writes = start_tool, results, values, writes
        self._processes = asyncio.Semaphore(_PROCESSES_AT_ONCE)

    async def run(self, call: Call) -> ToolReply:
        request, tool = call.request, call.tool
        if request.spares_the_worker and tool.can_end_the_worker:
            return ToolReply(fault=fault("permanent", _KEEPS_LOSING, acted=True))
        if tool.file is None or not (tool.is_isolated or request.is_suspect):
            return await self._attempt(
                request,
                lambda: self._start_tool(lambda: tool.function(**call.keywords), self._results.of_return),
            )
        async with self._processes:
            process = ToolProcess()
            try:
                job = Job(
                    tool.file,
                    tool.spec.name,
                    call.arguments,
                    call.context,
                    self._results.hiding(request.private),
                )
                if refusal := await asyncio.to_thread(process.load, job):
                    return ToolReply(fault=refusal)
                # The tool may have been frozen while the call waited for its process.
                if barred := await self._coordinator.refusal_of(request):
                    return barred
                return await self._attempt(
                    request, lambda: self._start_tool(process.call, lambda outcome: outcome), process.kill
                )
            finally:
                process.close()

    async def reply_with(self, data: Any, reply: ToolReply) -> ToolReply:
        """Add a tool's result to the reply, storing it if it is large."""
        if isinstance(data, Fault):
            return ToolReply(fault=data)
        result = await self._values.to_value(data)
        excerpt = clip(as_text(data), EXCERPT_BYTES) if result.ref else ""
        return reply.model_copy(update={"result": result, "excerpt": excerpt})

    async def _attempt(
        self, request: ToolRequest, start: Callable[[], Running], kill: Callable[[], None] = lambda: None
    ) -> ToolReply:
        if request.effect != "read":
            return await self._write(request, start, kill)
        running = start()
        try:
            await asyncio.wait([running.result], timeout=request.timeout)
        finally:
            if not (is_done := running.result.done()):
                running.abandon()
                kill()
        return await self._outcome(request, running) if is_done else _timed_out(request)

    async def _write(
        self, request: ToolRequest, start: Callable[[], Running], kill: Callable[[], None]
    ) -> ToolReply:
        """Make a call that changes something. The task hears its outcome even if this activity ends without it."""
        attempt, loop = Attempt(), asyncio.get_running_loop()
        is_returned, running = loop.create_future(), None

        def report(outcome: Awaitable[ToolReply]) -> None:
            self._writes.start(report_unless_taken(attempt, request, outcome, is_returned))

        try:
            if await is_abandoned(attempt, request):
                return ToolReply(fault=fault("cancelled", _NOT_STARTED), is_abandoned=True)
            if not await attempt.confirm():
                return _not_started(attempt)
            running = start()
            report(outcome := asyncio.create_task(self._outcome(request, running)))
            await asyncio.wait([running.result], timeout=request.timeout)
            if not running.result.done():
                return _timed_out(request)
            reply = await asyncio.shield(outcome)
            if await is_abandoned(attempt, request):
                reply = reply.model_copy(update={"is_abandoned": True})
            if not attempt.is_current:
                await attempt.renew()
            is_returned.set_result(True)
            return reply
        except asyncio.CancelledError:
            if running and (details := activity.cancellation_details()) and details.cancel_requested:
                attempt.is_cancelled = True
                running.abandon()
            raise
        finally:
            if running is None:
                report(asyncio.sleep(0, _not_started(attempt)))
            elif not running.result.done():
                kill()
                if request.effect == "idempotent":
                    running.abandon()
            if not is_returned.done():
                is_returned.set_result(False)

    async def _outcome(self, request: ToolRequest, running: Running) -> ToolReply:
        try:
            data = await asyncio.shield(running.result)
        except Crash as crash:
            return ToolReply(fault=self._results.hiding(request.private).of_error(request.tool, crash.error))
        await self._values.store_files(data)
        return await self.reply_with(data, ToolReply())


def _not_started(attempt: Attempt) -> ToolReply:
    return ToolReply(fault=fault("cancelled" if attempt.is_cancelled else "lost", _NOT_STARTED))


def _timed_out(request: ToolRequest) -> ToolReply:
    return ToolReply(fault=fault("timeout", f"it gave no result within {request.timeout:g}s", acted=True))
