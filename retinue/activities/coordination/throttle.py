"""Keeps a worker's calls within the caps that the team's coordinator shares out."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.schemas.payloads.coordination import Caps, Claim

# After this, the wait continues in the workflow, where it takes up none of the worker's activity slots.
_LONGEST_WAIT_SECONDS = 20


class Busy(Exception):
    """The caps left no room for the call, and nothing was sent."""


@dataclass
class _CappedQueue:
    caps: Caps
    waiting: dict[asyncio.Event, float] = field(default_factory=dict)
    running: set[asyncio.Event] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Throttle:
    def __init__(self, coordinator: CoordinatorClient, background: Background) -> None:
        self._coordinator = coordinator
        self._background = background
        self._worker = uuid.uuid4().hex
        self._queues: dict[str, _CappedQueue] = {}

    @asynccontextmanager
    async def slot(self, name: str, caps: Caps) -> AsyncIterator[None]:
        if caps == Caps():
            yield
            return
        if name not in self._queues:
            self._queues[name] = _CappedQueue(caps)
            self._background.keep_running(partial(self._admit_waiting, name), f"the caps of {name}")
        queue, admitted = self._queues[name], asyncio.Event()
        queue.caps, queue.waiting[admitted] = caps, clock.monotonic()
        queue.changed.set()
        try:
            try:
                await asyncio.wait_for(admitted.wait(), _LONGEST_WAIT_SECONDS)
            except (TimeoutError, asyncio.CancelledError):
                raise Busy from None
            yield
        finally:
            queue.waiting.pop(admitted, None)
            queue.running.discard(admitted)
            queue.changed.set()

    async def _admit_waiting(self, name: str) -> None:
        queue = self._queues[name]
        while True:
            queue.changed.clear()
            now = clock.monotonic()
            claim = Claim(
                name=name,
                caps=queue.caps,
                worker=self._worker,
                running=len(queue.running),
                waiting=len(queue.waiting),
                waited_seconds=now - next(iter(queue.waiting.values()), now),
            )
            reply = await self._coordinator.ask(claim)
            # Some of those that the claim counted may have given up while it was under way.
            for admitted in list(queue.waiting)[: reply.admitted]:
                del queue.waiting[admitted]
                queue.running.add(admitted)
                admitted.set()
            if not (queue.waiting or queue.running or queue.changed.is_set()):
                del self._queues[name]
                return
            with suppress(TimeoutError):
                # In Python 3.11, `wait_for` loses a cancellation that comes just as its wait ends.
                async with asyncio.timeout(0.5 if queue.waiting else 4):
                    await queue.changed.wait()
