"""Background tasks that outlive the activity that started them, and end with the worker. None fails unseen."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_LONGEST_PAUSE_SECONDS = 60

log = logging.getLogger("retinue")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run the work once. If it fails, that is logged."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    def keep_running(self, loop: Callable[[], Awaitable[None]], name: str) -> asyncio.Task[None]:
        """Run a loop until it returns. Each time that it fails, that is logged and it starts again."""
        return self.start(_restarting(loop, name))

    async def close(self, grace_seconds: float = 0) -> None:
        if self._tasks and grace_seconds:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        # A task may start another as it ends.
        while tasks := [task for task in self._tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task has failed.", exc_info=error)


async def _restarting(loop: Callable[[], Awaitable[None]], name: str) -> None:
    task, pause = asyncio.current_task(), 0.25
    assert task is not None
    while True:
        try:
            return await loop()
        # Awaiting something that another has cancelled raises `CancelledError` too.
        except (Exception, asyncio.CancelledError):
            if task.cancelling():
                raise
            log.exception("The loop for %s has failed, and starts again in %g s.", name, pause)
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
