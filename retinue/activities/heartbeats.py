"""Heartbeats for activities, and a retry loop that waits out an outage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from temporalio import activity

from retinue.schemas.errors import RetinueError

Result = TypeVar("Result")


_BEATS_PER_SECOND = 100
# The heartbeat timeout is 8 s.
_SLOWEST_BEAT_SECONDS = 5

_heartbeat_tasks: set[asyncio.Task[None]] = set()

log = logging.getLogger("retinue")


@asynccontextmanager
async def heartbeating() -> AsyncIterator[None]:
    """Send heartbeats during the block. They are also how an activity learns that it is cancelled."""

    async def beat() -> None:
        while True:
            # Each heartbeat is a write to Temporal's database, so a worker with many calls sends them less often.
            await asyncio.sleep(min(max(len(_heartbeat_tasks) / _BEATS_PER_SECOND, 1), _SLOWEST_BEAT_SECONDS))
            try:
                activity.heartbeat()
            except Exception as error:
                log.warning("A heartbeat was not sent: %r", error)

    _heartbeat_tasks.add(task := asyncio.create_task(beat()))
    try:
        yield
    finally:
        task.cancel()
        _heartbeat_tasks.discard(task)


async def keep_trying(
    action: Callable[[], Awaitable[Result]],
    *,
    waiting_to: str | None,
    through: type[Exception] = RetinueError,
) -> Result:
    """Repeat `action` until it stops raising `through`.

    `waiting_to` names the action in one warning; with None, nothing is logged.
    """
    pause = 0.25
    while True:
        try:
            return await action()
        except through as error:
            if waiting_to:
                log.warning("waiting to %s: %s", waiting_to, error)
        await asyncio.sleep(pause)
        waiting_to, pause = None, min(pause * 2, 4)
