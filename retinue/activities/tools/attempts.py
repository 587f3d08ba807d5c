"""Asks Temporal whether it still waits for an attempt.

A worker that was paused or cut off may hold an attempt that its task gave up long ago, and is not told.
"""

import asyncio
from datetime import timedelta

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.service import RPCError

from retinue import clock
from retinue.temporal.rpc import AWAY

# Half of the shortest heartbeat timeout, which is that of release 0.1.0.
_CURRENT_SECONDS = 4


class Attempt:
    """The attempt in whose activity it is made."""

    def __init__(self) -> None:
        self.client, self.info = activity.client(), activity.info()
        self.is_cancelled = False
        self._confirmed_at = float("-inf")

    @property
    def is_current(self) -> bool:
        """Temporal has confirmed it so lately that it cannot have timed out."""
        return clock.monotonic() - self._confirmed_at < _CURRENT_SECONDS

    async def confirm(self) -> bool:
        """Whether the attempt may start, which it has to do at once. This waits out an outage of Temporal."""
        while not self.is_current:
            if (answer := await self.renew()) is False:
                return False
            if answer is None:
                await asyncio.sleep(1)
        return True

    async def renew(self) -> bool | None:
        """Send a heartbeat. Returns whether the attempt is still wanted, or None if Temporal is away."""
        asked_at, handle = (
            clock.monotonic(),
            self.client.get_async_activity_handle(task_token=self.info.task_token),
        )
        try:
            await handle.heartbeat(rpc_timeout=timedelta(seconds=_CURRENT_SECONDS))
        except AsyncActivityCancelledError:
            self.is_cancelled = True
        except RPCError as error:
            if error.status in AWAY:
                return None
        else:
            self._confirmed_at = asked_at
            return True
        return False
