"""Appends events to the ledger, in batches across all of a worker's tasks."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from retinue.analytics.database import Database
from retinue.analytics.signing import signature
from retinue.schemas.event import Event

_LINGER_SECONDS = 0.05
_REMEMBERED = 50_000
_TYPES = {"format": "UInt8", "seq": "UInt64", "at": "DateTime64(6, 'UTC')"}
_COLUMNS = {name: _TYPES.get(name, "String") for name in Event.model_fields}


@dataclass
class _Batch:
    events: dict[str, Event] = field(default_factory=dict)
    awaited: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class Writer:
    """It keeps nothing that it fails to insert: the events are still in their workflows' histories."""

    def __init__(self, database: Database, keys: Sequence[str] = ()) -> None:
        self._keys = keys
        self._database = database
        self._written: OrderedDict[str, None] = OrderedDict()
        self._open: _Batch | None = None
        self._inserting = asyncio.Lock()
        self._flushes: set[asyncio.Task[None]] = set()

    async def write(self, events: list[Event], *, at_once: bool) -> None:
        """Return when the events are on disk. Unless `at_once`, they first wait a moment for others."""
        if self.written(events) == len(events):
            return
        if self._open is None:
            self._open = _Batch()
            flush = asyncio.create_task(self._flush(self._open))
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        batch = self._open
        batch.events |= {event.hash: event for event in events}
        if at_once:
            batch.awaited.set()
        await batch.done.wait()
        if batch.error is not None:
            raise batch.error

    def written(self, events: list[Event]) -> int:
        """How many of these, counted from the first, are known to be in the ledger."""
        return sum(1 for _ in takewhile(lambda event: event.hash in self._written, events))

    async def close(self) -> None:
        for flush in self._flushes:
            flush.cancel()
        await asyncio.gather(*self._flushes, return_exceptions=True)

    def _row(self, event: Event) -> list[object]:
        return [
            *(getattr(event, name) for name in _COLUMNS),
            signature(event.hash, self._keys[0]) if self._keys else "",
        ]

    async def _flush(self, batch: _Batch) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.awaited.wait(), _LINGER_SECONDS)
        async with self._inserting:
            self._open = None
            fresh = [event for event in batch.events.values() if event.hash not in self._written]
            try:
                if fresh:
                    columns = _COLUMNS | {"signature": "String"}
                    await self._database.insert("event_log", columns, list(map(self._row, fresh)))
            except Exception as error:
                batch.error = error
            else:
                self._written |= dict.fromkeys(event.hash for event in fresh)
                while len(self._written) > _REMEMBERED:
                    self._written.popitem(last=False)
        batch.done.set()
