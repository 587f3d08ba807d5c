"""The Python API. The command line and the console are built on it."""

import asyncio
from typing import Any

from retinue.client.access import Tokens
from retinue.client.agents import Agents
from retinue.client.bus import Bus
from retinue.client.core import TeamOf
from retinue.client.feedback import Feedbacks
from retinue.client.files import Files
from retinue.client.forks.start import Forks
from retinue.client.holds import Holds
from retinue.client.memory import Memories
from retinue.client.schedules import Schedules
from retinue.client.task import TaskHandle
from retinue.client.tasks import Tasks
from retinue.client.undo import Undos
from retinue.schemas.envelope import Envelope, Output

__all__ = ["Client", "TaskHandle", "run"]


class Client(Forks, Undos, Tasks, Holds, Agents, Bus, Schedules, Feedbacks, Memories, Files, Tokens):
    """Starts tasks, answers holds and reads the ledger. Use it as `async with Client() as client`."""


def run(team: TeamOf[Output], input: Any = None, **options: Any) -> Envelope[Output]:
    """Run one task and return its envelope, from code that is not async.

    It takes the same arguments as `Client.run`, such as `model`, `id`, `tenant`, `priority` and `private`.
    """

    async def once() -> Envelope[Output]:
        async with Client() as client:
            return await client.run(team, input, **options)

    return asyncio.run(once())
