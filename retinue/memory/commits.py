"""Takes drafts to a shelf's registrar. ClickHouse has no compare-and-set, so a workflow has to decide."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from temporalio.client import (
    Client,
)

from retinue.analytics.database import Database
from retinue.memory.log import drafted
from retinue.schemas.bus import BUS_QUEUE
from retinue.schemas.errors import RetinueError
from retinue.schemas.memory import REGISTRAR_TYPE, Access, Draft, Registered, Shelf, registrar_id
from retinue.temporal.rpc import update_with_start

MOST_DRAFTS = 1000
"""In one commit."""

_Outcomes = dict[str, list[Registered]]
_Waiting = tuple[str, int, asyncio.Future[list[Registered]]]


class Committer:
    """Temporal lets a workflow have ten updates in flight, so a process's writes to one shelf share one."""

    def __init__(self, temporal: Client, database: Database) -> None:
        self._temporal = temporal
        self._database = database
        self._queues: dict[Shelf, list[_Waiting]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    async def commit(self, access: Access, batch: str, drafts: Sequence[Draft]) -> list[Registered]:
        """Waits for a worker, and through an outage of Temporal. A `batch` that comes again is stored once."""
        await self._database.insert("memory_drafts", await asyncio.to_thread(drafted, access, batch, drafts))
        outcome: asyncio.Future[list[Registered]] = asyncio.get_running_loop().create_future()
        if access.shelf not in self._queues:
            self._senders.add(sender := asyncio.create_task(self._send_all(access.shelf)))
            sender.add_done_callback(self._senders.discard)
        self._queues.setdefault(access.shelf, []).append((batch, len(drafts), outcome))
        return await outcome

    async def close(self) -> None:
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)

    async def _send_all(self, shelf: Shelf) -> None:
        queue = self._queues[shelf]
        while queue:
            taken = [queue.pop(0)]
            while queue and sum(size for _, size, _ in taken) + queue[0][1] <= MOST_DRAFTS:
                taken.append(queue.pop(0))
            outcomes = await self._send(shelf, list(dict.fromkeys(batch for batch, _, _ in taken)))
            for batch, size, outcome in taken:
                if not outcome.done():
                    # Its tenant may have been erased meanwhile, drafts and all.
                    outcome.set_result(
                        outcomes.get(batch) or [Registered(outcome="absent", version=0)] * size
                    )
        del self._queues[shelf]

    async def _send(self, shelf: Shelf, batches: list[str]) -> _Outcomes:
        place, pause = {"id": registrar_id(shelf), "task_queue": BUS_QUEUE}, 0.05
        while True:
            # A registrar that is ending refuses, and the next try starts another.
            with suppress(RetinueError):
                outcomes: _Outcomes = await update_with_start(
                    self._temporal, "commit", batches, _Outcomes, (REGISTRAR_TYPE, shelf), **place
                )
                return outcomes
            await asyncio.sleep(pause)
            pause = min(pause * 2, 2)
