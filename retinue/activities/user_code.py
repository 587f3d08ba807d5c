"""Where a worker runs users' async code, and the resources that it keeps open there."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field

from retinue.functions.loops import on_loop
from retinue.teams.tools.resources import OpenResources, Resource

_CLOSING_SECONDS = 30

log = logging.getLogger("retinue")


@dataclass(frozen=True)
class UserCode:
    loop: Callable[[], asyncio.AbstractEventLoop]
    waiting: Callable[[], AbstractContextManager[None]]
    """Marks a wait for that loop."""
    resources: OpenResources = field(default_factory=OpenResources)

    @asynccontextmanager
    async def opening(self, resources: Iterable[Resource]) -> AsyncIterator[None]:
        """Keep the resources open for the length of a block."""
        if not (wanted := list(resources)):
            yield
            return
        opened, closing = Future[None](), Future[None]()

        async def keep_open() -> None:
            # One task opens and closes them, since AnyIO's scopes have to end in the task that began them.
            async with self.resources:
                await self.resources.open(wanted)
                opened.set_result(None)
                await asyncio.wrap_future(closing)

        keeping = asyncio.create_task(on_loop(self.loop(), keep_open()))
        try:
            await asyncio.wait([keeping, asyncio.wrap_future(opened)], return_when=asyncio.FIRST_COMPLETED)
            if keeping.done():
                keeping.result()
            yield
        finally:
            if not keeping.done():
                closing.set_result(None)
                try:
                    with self.waiting():
                        await asyncio.wait_for(keeping, _CLOSING_SECONDS)
                except Exception:
                    log.exception("A resource did not close.")
