"""Delivers events to the ledger, on their own or attached to a model or tool call."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue import clock
from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.analytics.writer import Writer
from retinue.schemas.errors import RetinueError
from retinue.schemas.payloads.calls import Attempt, Deliver, Reply

AnyReply = TypeVar("AnyReply", bound=Reply)


class Ledger:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    @activity.defn
    async def deliver(self, batch: Deliver) -> None:
        try:
            await self._writer.write(batch.events, at_once=True)
        except RetinueError as error:
            raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None

    async def deliver_during(
        self, request: Attempt, call: Awaitable[AnyReply], *, at_once: bool = False
    ) -> AnyReply:
        """Make a call while the events attached to its request are inserted.

        The call never waits for the insert.
        """
        inserting = asyncio.create_task(
            keep_trying(lambda: self._writer.write(request.events, at_once=at_once), waiting_to=None)
        )
        started = clock.monotonic()
        try:
            async with heartbeating():
                reply = await call
        finally:
            inserting.cancel()
        latency_ms = reply.latency_ms or round((clock.monotonic() - started) * 1000)
        batches = [*request.awaited, *(event.hash for event in request.events[-1:])]
        delivered = [index for index, batch in enumerate(batches) if self._writer.has_written(batch)]
        return reply.model_copy(update={"latency_ms": latency_ms, "delivered": delivered})
