"""How an activity shows that it is alive, and sits out an outage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from temporalio import activity
from temporalio.service import RPCStatusCode

from retinue.schemas.errors import RetinueError

Result = TypeVar("Result")

AWAY = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)
"""How Temporal's client says that the server is not there for now."""

log = logging.getLogger("retinue")


@asynccontextmanager
async def heartbeating() -> AsyncIterator[None]:
    """Heartbeats are also how an activity learns that it is cancelled."""

    async def beat() -> None:
        while True:
            await asyncio.sleep(1)
            activity.heartbeat()

    heart = asyncio.create_task(beat())
    try:
        yield
    finally:
        heart.cancel()


async def keep_trying(action: Callable[[], Awaitable[Result]], *, waiting_to: str | None) -> Result:
    """`waiting_to` goes into the log, once. Without it, nothing is held up and nothing is said."""
    pause = 0.25
    while True:
        try:
            return await action()
        except RetinueError as error:
            if waiting_to:
                log.warning("waiting to %s: %s", waiting_to, error)
        await asyncio.sleep(pause)
        waiting_to, pause = None, min(pause * 2, 4)
