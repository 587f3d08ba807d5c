"""Heartbeats for activities, and a retry loop that waits out an outage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from contextvars import copy_context
from itertools import chain, repeat
from typing import TypeVar

from temporalio import activity

from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import HEARTBEAT_TIMEOUT

Result = TypeVar("Result")


# Temporal writes each heartbeat to its database, and Temporal Cloud bills it as an action.
_BEATS_PER_TIMEOUT = 2
# A workflow's request to cancel reaches Temporal a moment after the workflow has made it.
_HURRIED_SECONDS = (0.1, 1, 1, 1)

log = logging.getLogger("retinue")


class _Heartbeats:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._context = seconds, copy_context()
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._beat(()))

    def hurry(self) -> None:
        """It may be called from any thread."""
        self._loop.call_soon_threadsafe(self._hurry, context=self._context)

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None

    def _hurry(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = asyncio.create_task(self._beat(_HURRIED_SECONDS))

    async def _beat(self, first_pauses: Iterable[float]) -> None:
        for pause in chain(first_pauses, repeat(self._seconds)):
            await asyncio.sleep(pause)
            try:
                activity.heartbeat()
            except Exception as error:
                log.warning("A heartbeat was not sent: %r", error)


_beating: dict[_Heartbeats, str | None] = {}
"""With the id of each one's workflow run."""


@asynccontextmanager
async def heartbeating() -> AsyncIterator[None]:
    """Send heartbeats during the block. They are also how an activity learns that it is cancelled."""
    info = activity.info()
    # A workflow that an older release has started may have set a shorter timeout.
    beats = _Heartbeats((info.heartbeat_timeout or HEARTBEAT_TIMEOUT).total_seconds() / _BEATS_PER_TIMEOUT)
    _beating[beats] = info.workflow_run_id
    try:
        yield
    finally:
        beats.stop()
        del _beating[beats]


def hurry_heartbeats(run_id: str) -> None:
    """A workflow cancels an activity. If that runs in this process, it need not wait for its next heartbeat."""
    for beats, own_run in _beating.copy().items():
        if own_run == run_id:
            beats.hurry()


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
