"""Runs users' code away from the worker's event loop, so that no tool can stop the heartbeats."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Protocol


class Running(Protocol):
    """A tool call in progress. If the tool raises, `result` fails with a `Crash`."""

    result: asyncio.Future[Any]

    def abandon(self) -> None: ...


StartTool = Callable[[Callable[[], Any], Callable[[Any], Any]], Running]
"""Starts a tool. Takes the call, and a function that converts its result."""


class InThread:
    """One call, sync or async, in a daemon thread: a tool that hangs cannot keep a worker alive."""

    def __init__(
        self,
        call: Callable[[], Any],
        convert: Callable[[Any], Any],
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        self._loop = loop
        self._coroutine: Future[Any] | None = None
        self._abandoned = False
        self._result: Future[Any] = Future()
        self._result.set_running_or_notify_cancel()
        self.result = asyncio.wrap_future(self._result)
        # Nobody may await a call that has timed out, so retrieve its exception here, or asyncio would log it.
        self.result.add_done_callback(lambda result: result.cancelled() or result.exception())
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._run, call, convert), daemon=True).start()

    def abandon(self) -> None:
        """Cancel an async function. Python cannot stop a sync one."""
        self._abandoned = True
        if self._coroutine is not None:
            self._coroutine.cancel()

    def _run(self, call: Callable[[], Any], convert: Callable[[Any], Any]) -> None:
        try:
            returned = call()
            if inspect.isawaitable(returned):
                self._coroutine = asyncio.run_coroutine_threadsafe(_wrap_exits(returned), self._loop())
                if self._abandoned:
                    self._coroutine.cancel()
                returned = self._coroutine.result()
            self._result.set_result(convert(returned))
        except BaseException as error:
            self._result.set_exception(Crash(error))


class Crash(Exception):
    """Carries whatever a tool raised, `SystemExit` and `StopIteration` included."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException = error.error if isinstance(error, Crash) else error


async def _wrap_exits(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise Crash(error) from None
