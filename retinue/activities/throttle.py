"""Keeps a worker's calls within the caps that the steward shares out."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.coordinator import CoordinatorClient
from retinue.schemas.payloads.coordination import Caps, Claim

# After this, the wait goes on in the workflow, where it takes none of the worker's room for activities.
_LONGEST_WAIT_SECONDS = 20


class Busy(Exception):
    """The call was not let through, and nothing was sent."""


@dataclass
class _Lane:
    caps: Caps
    waiting: dict[asyncio.Event, float] = field(default_factory=dict)
    running: set[asyncio.Event] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Throttle:
    def __init__(self, steward: CoordinatorClient, background: Background) -> None:
        self._steward = steward
        self._background = background
        self._worker = uuid.uuid4().hex
        self._lanes: dict[str, _Lane] = {}

    @asynccontextmanager
    async def slot(self, name: str, caps: Caps) -> AsyncIterator[None]:
        if caps == Caps():
            yield
            return
        if name not in self._lanes:
            self._lanes[name] = _Lane(caps)
            self._background.start(self._serve(name))
        lane, admitted = self._lanes[name], asyncio.Event()
        lane.caps, lane.waiting[admitted] = caps, clock.monotonic()
        lane.changed.set()
        try:
            try:
                await asyncio.wait_for(admitted.wait(), _LONGEST_WAIT_SECONDS)
            except (TimeoutError, asyncio.CancelledError):
                raise Busy from None
            yield
        finally:
            lane.waiting.pop(admitted, None)
            lane.running.discard(admitted)
            lane.changed.set()

    async def _serve(self, name: str) -> None:
        lane = self._lanes[name]
        while True:
            lane.changed.clear()
            now = clock.monotonic()
            claim = Claim(
                name=name,
                caps=lane.caps,
                worker=self._worker,
                running=len(lane.running),
                waiting=len(lane.waiting),
                waited_seconds=now - next(iter(lane.waiting.values()), now),
            )
            for admitted in list(lane.waiting)[: (await self._steward.ask(claim)).admitted]:
                del lane.waiting[admitted]
                lane.running.add(admitted)
                admitted.set()
            if not (lane.waiting or lane.running or lane.changed.is_set()):
                del self._lanes[name]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(lane.changed.wait(), 0.5 if lane.waiting else 4)
