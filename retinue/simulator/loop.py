"""An event loop whose clock skips ahead whenever nothing is left to do, and whose processes can be frozen."""

import asyncio
import selectors
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")

# 2030-01-01, so that a seed gives the same events on any day.
_SEEDED_EPOCH = 1_893_456_000


@dataclass(eq=False)
class Process:
    """The coroutines of one worker process. They inherit it through their context."""

    is_frozen: bool = False
    parked: list[tuple[asyncio.Handle, Callable[..., Any], tuple[Any, ...], Context]] = field(
        default_factory=list
    )

    def context(self) -> Context:
        context = copy_context()
        context.run(PROCESS.set, self)
        return context


PROCESS: ContextVar[Process | None] = ContextVar("process", default=None)


class VirtualLoop(asyncio.SelectorEventLoop):
    """With `is_sealed`, nothing waits for a thread or a socket, so a seed fixes all that happens.

    Otherwise real tools and a model on loopback may take part, and the clock runs at its real rate for as long
    as one of them may be at work.
    """

    _ready: deque[asyncio.Handle]
    """The base class's queue of callbacks."""

    def __init__(self, *, is_sealed: bool = False) -> None:
        self.is_sealed = is_sealed
        self._epoch = _SEEDED_EPOCH if is_sealed else time.time()
        self._now = 0.0
        self._outside_work = 0
        super().__init__(_Selector(self._wait))
        # The real clock's nanosecond is lost in a float once months have passed.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._now

    def wall_time(self) -> float:
        return self._epoch + self._now

    @contextmanager
    def real_time(self) -> Iterator[None]:
        """Skip no time during the block, since something outside this loop is at work."""
        self._outside_work += not self.is_sealed
        try:
            yield
        finally:
            self._outside_work -= not self.is_sealed

    def keep_real_time_until(self, future: asyncio.Future[Any]) -> None:
        block = self.real_time()
        block.__enter__()
        future.add_done_callback(lambda _: block.__exit__(None, None, None))

    def thaw(self, process: Process) -> None:
        parked, process.parked, process.is_frozen = process.parked, [], False
        for handle, callback, arguments, context in parked:
            if not handle.cancelled():
                self.call_soon(callback, *arguments, context=context)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        """Each step of a coroutine passes through here, so a frozen process stops wherever it is."""
        handle = asyncio.Handle(callback, args, self, context)
        if context is not None and (process := context.get(PROCESS)) is not None and process.is_frozen:
            process.parked.append((handle, callback, args, context))
        else:
            self._ready.append(handle)
        return handle

    def run_in_executor(self, executor: Executor | None, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if not self.is_sealed:
            self.keep_real_time_until(future := super().run_in_executor(executor, func, *args))
            return future
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _wait(self, select: Callable[[float | None], Any], timeout: float | None) -> Any:
        """Wait for sockets and threads if they may be at work. Otherwise move the clock on by the timeout."""
        if self.is_sealed and timeout is None:
            waits = sorted(map(_where_it_waits, asyncio.all_tasks(self)))
            raise RuntimeError(f"nothing can happen any more, and these still wait: {'; '.join(waits)}")
        if self._outside_work or timeout is None:
            started = time.monotonic()
            ready = select(timeout)
            self._now += 0 if self.is_sealed else time.monotonic() - started
            return ready
        if not (ready := [] if self.is_sealed else select(0)):
            self._now += timeout
        return ready


def _where_it_waits(task: asyncio.Task[Any]) -> str:
    names, waiting = [], task.get_coro()
    while code := getattr(waiting, "cr_code", None):
        names.append(code.co_qualname)
        waiting = waiting.cr_await  # type: ignore[union-attr]
    return " > ".join(names)


class _Selector(selectors.DefaultSelector):
    """Hands each of the loop's waits to `wait`, with the real `select`."""

    def __init__(self, wait: Callable[[Callable[[float | None], Any], float | None], Any]) -> None:
        super().__init__()
        self.select = partial(wait, super().select)  # type: ignore[method-assign]


def run_virtually(main: Coroutine[Any, Any, Result], *, is_sealed: bool = False) -> Result:
    """As `asyncio.run`, on a `VirtualLoop`."""
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(is_sealed=is_sealed)) as runner:
        return runner.run(main)
