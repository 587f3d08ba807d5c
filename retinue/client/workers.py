"""The workers of one process. Each is shared by all who need it, and stops when the last one leaves."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from retinue.schemas.bus import BUS_QUEUE
from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.definition import served_name, task_queue
from retinue.services import Services
from retinue.teams.load import LoadedTeam

if TYPE_CHECKING:
    from retinue.worker import Platform


@dataclass
class _Running:
    source: Path | None
    stack: AsyncExitStack
    users: int = 0


class Workers:
    def __init__(
        self, services: Services, platform: "Platform | None" = None, *, share_loop: bool = False
    ) -> None:
        self._platform, self._share_loop = platform, share_loop
        self._services = services
        self._running: dict[str, _Running] = {}
        self._changing = asyncio.Lock()

    def new_secret(self) -> str:
        """The secret of a new chain of events. In a simulation it follows from the seed."""
        return self._platform.new_secret() if self._platform else secrets.token_hex(16)

    def serves(self, team: str) -> bool:
        return task_queue(team) in self._running

    @asynccontextmanager
    async def serving(self, *teams: LoadedTeam) -> AsyncIterator[None]:
        """Serve the teams, their sub-teams and the bus for the length of a block."""
        from retinue import worker

        platform = self._platform or worker.Platform()
        if self._share_loop:
            platform.shared_loop = asyncio.get_running_loop()
        family = [(top, team) for top in teams for team in top.family()]
        for _, team in family:
            await worker.check_ready(team, self._services)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(
                self._shared(BUS_QUEUE, None, partial(worker.serving_bus, self._services, platform))
            )
            for top, team in reversed(family):
                name = served_name(top.name, team.name)
                start = partial(
                    worker.serving,
                    team,
                    name,
                    self._services,
                    platform,
                    has_secrets=top.definition.has_secrets,
                )
                await stack.enter_async_context(self._shared(task_queue(name), team.file, start))
            yield

    @asynccontextmanager
    async def _shared(
        self, queue: str, source: Path | None, start: Callable[[], AbstractAsyncContextManager[None]]
    ) -> AsyncIterator[None]:
        async with self._changing:
            if queue not in self._running:
                stack = AsyncExitStack()
                await stack.enter_async_context(start())
                self._running[queue] = _Running(source, stack)
            running = self._running[queue]
            if running.source != source:
                raise RetinueError(
                    f"two teams have the same name, in {running.source} and {source}; rename one"
                )
            running.users += 1
        try:
            yield
        finally:
            async with self._changing:
                running.users -= 1
                if not running.users:
                    await self._running.pop(queue).stack.aclose()
