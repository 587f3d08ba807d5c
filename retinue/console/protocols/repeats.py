"""Recognises a request that is sent again, for protocols in which a request has no id of its own."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from retinue import clock
from retinue.client import Client, TaskHandle
from retinue.client.core import ServedName
from retinue.console import task_ids
from retinue.schemas.errors import RetinueError

Repeats = Literal["never", "running", "wrote", "always"]
"""Which equal, earlier task a request stands for: none, one that still runs, also one that wrote, or any."""

_RECENT = timedelta(minutes=10)
_WROTE = """
SELECT 1 FROM events WHERE kind IN ('tool_started', 'step_ended') AND trace_id = {id:String}
    AND (kind = 'tool_started' OR JSONExtractString(facts, 'kind') = 'publish') LIMIT 1
"""


@dataclass(frozen=True)
class EqualRequests:
    """The tasks of equal requests are numbered within each day, so the newest can be found by its id alone."""

    client: Client
    caller: str
    route: task_ids.Route
    team: str
    content: str
    """A digest of all that tells one request from another."""

    async def start(self, repeats: Repeats, input: Any, **options: Any) -> TaskHandle:
        while True:
            task = await self.client.start(
                ServedName(self.team), input, id=await self._id_for(repeats), **options
            )
            # Another request may have taken the next number meanwhile.
            if not (task.attached and repeats == "never"):
                return task

    async def _id_for(self, repeats: Repeats) -> str:
        today, yesterday = (str(clock.now().date() - timedelta(days=days)) for days in (0, 1))
        count = await self._count(today)
        if repeats != "never":
            day, number = (today, count) if count else (yesterday, await self._count(yesterday))
            if number and await self._is_repeated(self._id(day, number), repeats):
                return self._id(day, number)
        return self._id(today, count + 1)

    async def _count(self, day: str) -> int:
        """How many such tasks a day has, by a binary search."""
        low, high = 0, 1
        while await self.client.has_task(self._id(day, high)):
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if await self.client.has_task(self._id(day, middle)) else (low, middle)
        return low

    async def _is_repeated(self, id: str, repeats: Repeats) -> bool:
        task = await self.client.task(id)
        if await task.is_running():
            return True
        if repeats == "running" or clock.now() - (await task.ended_at() or clock.now()) > _RECENT:
            return False
        with suppress(RetinueError):
            return repeats == "always" or bool(await self.client.sql(_WROTE, {"id": id}))
        return True

    def _id(self, day: str, number: int) -> str:
        return task_ids.make(self.caller, self.route, self.team, self.content, day, number)
