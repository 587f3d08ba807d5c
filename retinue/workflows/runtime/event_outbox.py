"""Delivers a task's events to the ledger without making the task wait for ClickHouse.

Most events are attached to the task's next model or tool call. `EventOutbox` sends those that no call has
taken within a second. What it cannot deliver goes to a `Delivery` workflow, which outlives the task.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError

from retinue.schemas.limits import KIB, PAYLOAD_BYTES
from retinue.schemas.payloads.calls import Deliver
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.runtime.scheduler import ONCE, RETRY_FOREVER, Scheduler
from retinue.workflows.runtime.waiting import wait_until

ATTACHED_EVENTS_BYTES = 256 * KIB

_LINGER_SECONDS = 1
_LINGER_IN_OUTAGE_SECONDS = 10
_FULL_EVENTS = 200
_TIMEOUT_SECONDS = 4


@workflow.defn(name="Delivery", sandboxed=False)
class Delivery:
    """Inserts one batch of events, retrying for as long as ClickHouse is unavailable."""

    @workflow.run
    async def run(self, batch: Deliver) -> None:
        await workflow.execute_activity(
            batch.activity, batch, start_to_close_timeout=timedelta(seconds=15), retry_policy=RETRY_FOREVER
        )


class EventOutbox:
    def __init__(
        self, chain: Chain, scheduler: Scheduler, is_due: Callable[[], bool] = lambda: False
    ) -> None:
        """`is_due` says that the events are to go at once."""
        self._is_due = is_due
        self._chain = chain
        self._scheduler = scheduler
        self._outage = False

    async def work(self, until: Callable[[], bool], chases: Callable[[], bool] = lambda: True) -> None:
        """Deliver in the background. It returns when `until` holds, and may leave some for `flush`.

        If it `chases`, it sends events that came during a delivery as soon as that ends. That is not safe in a
        workflow with updates. After two workflow tasks with no commands, a worker that replays gives the workflow
        the delivery's end together with a new update, and a later replay gives it the two apart.
        """
        while not until():
            await wait_until(lambda: self._count_undelivered() > 0 or until())
            if not until():
                with suppress(TimeoutError):
                    await wait_until(
                        lambda: (
                            not 0 < self._count_undelivered() < _FULL_EVENTS
                            or until()
                            or (self._is_due() and not self._outage)
                        ),
                        timeout=_LINGER_IN_OUTAGE_SECONDS if self._outage else _LINGER_SECONDS,
                        summary="gathering events for the ledger",
                    )
            if self._count_undelivered() and not until():
                await self.flush(chases=chases())

    def _count_undelivered(self) -> int:
        """Count the events in the outbox or, if it is empty, the unconfirmed batches.

        Batches do not count while a call is in flight, because the call's reply can confirm them.
        """
        return len(self._chain.outbox) or (0 if self._scheduler.in_flight else len(self._chain.unconfirmed))

    async def flush(self, *, chases: bool = True) -> None:
        self._chain.put_back()
        self._outage = False
        left = len(self._chain.outbox)
        while self._chain.outbox and (chases or left > 0):
            batch = Deliver(events=self._chain.take(PAYLOAD_BYTES))
            left -= len(batch.events)
            load = sum(event.carried_bytes for event in batch.events)
            if not self._outage:
                await self._scheduler.make_room(load)
                await self._deliver(batch)
            if self._outage:
                await self._scheduler.make_room(load)
                first, last = batch.events[0], batch.events[-1]
                name = f"retinue-delivery-{first.chain_id}-{first.seq}-{len(batch.events)}-{last.hash[:16]}"
                await self._scheduler.spawn("Delivery", batch, name)

    async def _deliver(self, batch: Deliver) -> None:
        summary = f"{len(batch.events)} events to the ledger"
        try:
            await self._scheduler.execute(
                batch, type(None), seconds=_TIMEOUT_SECONDS, summary=summary, retry=ONCE
            )
        except ActivityError:
            self._outage = True
