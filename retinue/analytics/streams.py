"""Carries the text of answers from workers to callers, through a table that keeps it for an hour or two.

A process makes one insert or one query at a time, however many streams it has. Nothing here is retried:
a stream may lose text, since the recorded answer follows it.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from retinue import clock
from retinue.analytics.database import Database
from retinue.schemas.errors import RetinueError
from retinue.schemas.stream import Piece

TABLE = "stream_pieces"
PIECES = f"""
SELECT stream, asked_at, number, request_id, text, ending FROM {TABLE}
WHERE stream IN {{streams:Array(String)}} AND (asked_at, number) >= (
    {{asked:Array(UInt64)}}[indexOf({{streams:Array(String)}}, stream)],
    {{numbers:Array(UInt32)}}[indexOf({{streams:Array(String)}}, stream)]
) ORDER BY asked_at, number
"""
EVENTS = """
SELECT hash, task_id, kind, path, facts, toUnixTimestamp64Micro(at) AS micros FROM event_log
WHERE kind IN {kinds:Array(String)} AND trace_id IN {traces:Array(String)}
    AND micros >= {since:Array(Int64)}[indexOf({traces:Array(String)}, trace_id)]
ORDER BY at, seq
"""
_KINDS = ["step_started", "step_ended", "tool_call", "model_call", "round_ended"]

_INSERT_SECONDS = 0.06
_TEXT_SECONDS = 0.04
_EVENT_SECONDS = 0.3
_IDLE_SECONDS = 1
_TIMEOUT_SECONDS = 3
# Events reach the ledger a little out of order.
_LATE_MICROS = 5_000_000
# ClickHouse takes a parameter of up to 128 KiB.
_PER_QUERY = 500


class PieceWriter:
    """A worker's side. A source gives the piece that it has gathered since it was last asked, if any."""

    def __init__(self, database: Database, start: Callable[[Any], asyncio.Task[None]]) -> None:
        self._database, self._start = database, start
        self._sources: dict[Callable[[], Piece | None], None] = {}
        self._writing: asyncio.Task[None] | None = None

    def write_soon(self, source: Callable[[], Piece | None]) -> None:
        self._sources[source] = None
        if self._writing is None or self._writing.done():
            self._writing = self._start(self._write_all())

    async def _write_all(self) -> None:
        while self._sources:
            sources, self._sources, began = self._sources, {}, clock.monotonic()
            if rows := [piece.model_dump() for source in sources if (piece := source())]:
                with suppress(RetinueError, TimeoutError):
                    async with asyncio.timeout(_TIMEOUT_SECONDS):
                        await self._database.insert(TABLE, rows)
                # Each insert makes a part, so ClickHouse gets at least as long a rest as it has worked.
                await asyncio.sleep(max(_INSERT_SECONDS, min(clock.monotonic() - began, 1)))


@dataclass(eq=False)
class Subscription:
    """What has come for one follower. The follower moves `cursor` on as it takes pieces."""

    trace_id: str
    task_id: str
    stream: str
    cursor: tuple[int, int] = (0, 0)
    since_micros: int | None = None
    """No events are read until this is known."""
    is_idle: bool = False
    """No text is to be expected soon, as during a hold."""
    pieces: list[Piece] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    seen: dict[str, int] = field(default_factory=dict)

    def take_events(self, rows: list[dict[str, Any]]) -> None:
        if self.since_micros is None:
            return
        since = self.since_micros
        for row in (it for it in rows if it["micros"] >= since and it["hash"] not in self.seen):
            self.seen[row["hash"]] = row["micros"]
            self.events.append(row)
            self.changed.set()
        self.since_micros = since = max(since, max(self.seen.values(), default=0) - _LATE_MICROS)
        self.seen = {hash: micros for hash, micros in self.seen.items() if micros >= since}


class Feed:
    """The callers' side. It polls for as long as anyone in this process follows a task."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subscriptions: dict[Subscription, None] = {}
        self._polling: list[asyncio.Task[None]] = []
        self._wanted, self._next_read = asyncio.Event(), asyncio.Event()

    @contextmanager
    def subscribed(self, subscription: Subscription) -> Iterator[None]:
        self._subscriptions[subscription] = None
        self._polling = self._polling or [asyncio.create_task(it) for it in (self._text(), self._events())]
        try:
            yield
        finally:
            del self._subscriptions[subscription]
            while self._polling and not self._subscriptions:
                self._polling.pop().cancel()

    async def read_events(self) -> None:
        """Return once the events have been read anew."""
        self._wanted.set()
        await self._next_read.wait()

    async def _text(self) -> None:
        while True:
            for some in _groups([it for it in self._subscriptions if not it.is_idle]):
                # Of several followers of one stream, the query takes the first, so the one furthest behind.
                some.sort(key=lambda it: it.cursor)
                asked, numbers = map(list, zip(*(it.cursor for it in some), strict=True))
                parameters = {"streams": [it.stream for it in some], "asked": asked, "numbers": numbers}
                found = await self._read(PIECES, parameters, by="stream")
                for subscription in (it for it in some if it.stream in found):
                    subscription.pieces = [Piece(**row) for row in found[subscription.stream]]
                    subscription.changed.set()
            await asyncio.sleep(_TEXT_SECONDS)

    async def _events(self) -> None:
        while True:
            self._wanted.clear()
            this_read, self._next_read = self._next_read, asyncio.Event()
            for some in _groups([it for it in self._subscriptions if it.since_micros is not None]):
                some.sort(key=lambda it: it.since_micros or 0)
                traces, since = [it.trace_id for it in some], [it.since_micros for it in some]
                found = await self._read(
                    EVENTS, {"kinds": _KINDS, "traces": traces, "since": since}, by="task_id"
                )
                for subscription in some:
                    subscription.take_events(found.get(subscription.task_id, []))
            this_read.set()
            await asyncio.sleep(_TEXT_SECONDS)
            is_idle = all(it.is_idle for it in self._subscriptions)
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS if is_idle else _EVENT_SECONDS):
                    await self._wanted.wait()

    async def _read(self, query: str, parameters: dict[str, Any], by: str) -> dict[str, list[dict[str, Any]]]:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                rows = await self._database.rows(query, parameters)
        except (RetinueError, TimeoutError):
            await asyncio.sleep(_IDLE_SECONDS)
            return {}
        found: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            found.setdefault(row[by], []).append(row)
        return found


def _groups(subscriptions: list[Subscription]) -> Iterator[list[Subscription]]:
    rest = iter(subscriptions)
    return iter(lambda: list(islice(rest, _PER_QUERY)), [])
