"""Appends events to the ledger, in batches across all of a worker's tasks."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from cachetools import FIFOCache

from retinue import clock
from retinue.analytics.database import Database
from retinue.analytics.signing import signature
from retinue.schemas.errors import Unavailable
from retinue.schemas.ledger.event import Event

_LINGER_SECONDS = 0.5
# An insert costs ClickHouse about the same for one row as for a thousand. So the more tasks a batch holds,
# the longer the writer waits for others, even when a task has ended.
_SPACING_SECONDS_PER_TASK = 0.015
_REMEMBERED = 50_000

log = logging.getLogger("retinue")


@dataclass
class _Batch:
    events: dict[str, Event] = field(default_factory=dict)
    awaited: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: BaseException | None = None


class Writer:
    """Inserts events in batches.

    It does not keep those that it fails to insert, since their workflows still have them.
    """

    def __init__(
        self,
        database: Database,
        keys: Sequence[str] = (),
        observe: Callable[[list[Event]], None] | None = None,
    ) -> None:
        self._observe = observe
        self._keys = keys
        self._database = database
        self._written = FIFOCache[str, None](_REMEMBERED)
        self._last_insert = 0.0
        self._last_error = ""
        self._open: _Batch | None = None
        self._inserting = asyncio.Lock()
        self._flushes: set[asyncio.Task[None]] = set()

    async def write(self, events: list[Event], *, at_once: bool) -> None:
        """Return when the events are on disk. Unless `at_once`, they first wait a moment for others."""
        if all(event.hash in self._written for event in events):
            return
        if self._open is None:
            self._open = _Batch()
            flush = asyncio.create_task(self._flush(self._open))
            self._flushes.add(flush)
            flush.add_done_callback(partial(self._note_end, self._open))
        batch = self._open
        batch.events |= {event.hash: event for event in events}
        if at_once:
            batch.awaited.set()
        await batch.done.wait()
        if batch.error is not None:
            raise batch.error

    def has_written(self, event_hash: str) -> bool:
        """Whether an event is in the ledger.

        If so, so are all from the same `write`, since they share an insert.
        """
        return event_hash in self._written

    async def close(self) -> None:
        for flush in self._flushes:
            flush.cancel()
        await asyncio.gather(*self._flushes, return_exceptions=True)

    @staticmethod
    def _spacing(batch: _Batch) -> float:
        others = len({event.chain_id for event in batch.events.values()}) - 1
        return min(others * _SPACING_SECONDS_PER_TASK, _LINGER_SECONDS)

    def _row(self, event: Event) -> dict[str, object]:
        return vars(event) | {"signature": signature(event.hash, self._keys[0]) if self._keys else ""}

    def _note_end(self, batch: _Batch, flush: asyncio.Task[None]) -> None:
        """However a flush has ended, those who wait for it go on, and later events get a new batch."""
        self._flushes.discard(flush)
        error = Unavailable("the insert was cancelled") if flush.cancelled() else flush.exception()
        if error is not None and not flush.cancelled():
            log.error("The ledger's writer has failed.", exc_info=error)
        if self._open is batch:
            self._open = None
        if not batch.done.is_set():
            batch.error = error
            batch.done.set()

    async def _flush(self, batch: _Batch) -> None:
        if not batch.awaited.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await batch.awaited.wait()
        async with self._inserting:
            while (wait := self._last_insert + self._spacing(batch) - clock.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(wait)
            self._open, self._last_insert = None, clock.monotonic()
            fresh = [event for event in batch.events.values() if event.hash not in self._written]
            try:
                if fresh:
                    await self._database.insert("event_log", map(self._row, fresh))
            except Exception as error:
                batch.error = error
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    log.warning("The ledger's events wait in Temporal: %s", error)
            else:
                self._last_error = ""
                self._written.update(dict.fromkeys(event.hash for event in fresh))
        batch.done.set()
        if self._observe and batch.error is None:
            self._observe(fresh)
