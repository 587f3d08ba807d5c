"""Sends drafts to a shelf's `MemoryCommitter`. ClickHouse has no compare-and-set, so a workflow has to decide."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from temporalio.client import (
    Client,
)

from retinue.analytics.database import Database
from retinue.memory.log import draft_rows
from retinue.schemas.bus import BUS_QUEUE
from retinue.schemas.errors import RetinueError
from retinue.schemas.memory import COMMITTER_TYPE, Access, CommitOutcome, Draft, Shelf, committer_id
from retinue.temporal.rpc import update_with_start
from retinue.waiters import answering

MOST_DRAFTS = 1000
"""The most drafts in one commit."""

_Outcomes = dict[str, list[CommitOutcome]]
_Waiting = tuple[str, int, asyncio.Future[list[CommitOutcome]]]


class Committer:
    """Batches a process's writes to each shelf, because Temporal lets a workflow have only ten updates in flight."""

    def __init__(self, temporal: Client, database: Database) -> None:
        self._temporal = temporal
        self._database = database
        self._queues: dict[Shelf, list[_Waiting]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    async def commit(self, access: Access, batch: str, drafts: Sequence[Draft]) -> list[CommitOutcome]:
        """Commit drafts, waiting for a worker and through an outage of Temporal.

        A repeated `batch` is stored once.
        """
        await self._database.insert(
            "memory_drafts", await asyncio.to_thread(draft_rows, access, batch, drafts)
        )
        outcome: asyncio.Future[list[CommitOutcome]] = asyncio.get_running_loop().create_future()
        if access.shelf not in self._queues:
            self._senders.add(sender := asyncio.create_task(self._send_all(access.shelf)))
            sender.add_done_callback(self._senders.discard)
        self._queues.setdefault(access.shelf, []).append((batch, len(drafts), outcome))
        return await outcome

    async def close(self) -> None:
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
        while self._queues:
            for _, _, outcome in self._queues.popitem()[1]:
                outcome.cancel()

    async def _send_all(self, shelf: Shelf) -> None:
        queue = self._queues[shelf]
        while queue:
            taken = [queue.pop(0)]
            while queue and sum(size for _, size, _ in taken) + queue[0][1] <= MOST_DRAFTS:
                taken.append(queue.pop(0))
            with answering([outcome for _, _, outcome in taken], "writes to memory"):
                outcomes = await self._send(shelf, list(dict.fromkeys(batch for batch, _, _ in taken)))
                for batch, size, outcome in taken:
                    if not outcome.done():
                        # The tenant may have been erased in the meantime, together with its drafts.
                        outcome.set_result(
                            outcomes.get(batch) or [CommitOutcome(outcome="absent", version=0)] * size
                        )
        del self._queues[shelf]

    async def _send(self, shelf: Shelf, batches: list[str]) -> _Outcomes:
        place, pause = {"id": committer_id(shelf), "task_queue": BUS_QUEUE}, 0.05
        while True:
            # A workflow that is ending refuses the update, and the next try starts another.
            with suppress(RetinueError):
                outcomes: _Outcomes = await update_with_start(
                    self._temporal, "commit", batches, _Outcomes, (COMMITTER_TYPE, shelf), **place
                )
                return outcomes
            await asyncio.sleep(pause)
            pause = min(pause * 2, 2)
