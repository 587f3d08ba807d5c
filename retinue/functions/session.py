"""One run of a function: matches its calls to the outcomes that the workflow has, and collects the new ones.

The function keeps its place between two `Advance` activities, so a healthy step runs it once. Everything
here happens on the worker's event loop.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from retinue.schemas.envelope import Error
from retinue.schemas.limits import CODE_CALLS_AT_ONCE, KIB
from retinue.schemas.payloads.functions import Advanced, ContextCall, Outcome
from retinue.schemas.value import Value

Prepare = Callable[[str], Awaitable[ContextCall]]
"""Makes the call that has this key. That may store its large parts, so it is done only for a new call."""

_BATCH_BYTES = 512 * KIB

# How long a function has to be quiet before the workflow hears of it.
_FOR_SIBLINGS_SECONDS = 0.002
_FOR_A_NEXT_CALL_SECONDS = 0.05
_FOR_EARLIER_CALLS_SECONDS = 1


@dataclass(frozen=True)
class _Waiting:
    outcome: asyncio.Future[Outcome]
    prepare: Prepare


class Session:
    def __init__(self, expected: Iterable[str], nudge: Callable[[], None]) -> None:
        """`expected` has the keys of the calls that the run before has made. `nudge` asks for an `advance`."""
        self._expected = dict.fromkeys(expected)
        self._nudge = nudge
        self._outcomes: dict[str, Outcome] = {}
        self._times_made: Counter[str] = Counter()
        self._waiting: dict[str, _Waiting] = {}
        self._open: Collection[str] = ()
        self._cancelled: set[str] = set()
        self._ending: Value | Error | None = None
        self._function: asyncio.Task[None] | None = None
        self._stirred = asyncio.Event()
        self._may_nudge = self._is_closed = False

    def begin(self, function: Coroutine[Any, Any, Value | Error]) -> asyncio.Task[None]:
        async def run() -> None:
            self._ending = await function
            self._stir(is_news=True)

        self._function = asyncio.create_task(run())
        return self._function

    def close(self) -> None:
        """Cancel the function. Any later use of its context is cancelled too."""
        self._is_closed, self._may_nudge = True, False
        for future in [self._function, *(waiting.outcome for waiting in self._waiting.values())]:
            if future is not None:
                future.cancel()

    async def call(self, content: str, prepare: Prepare) -> Outcome:
        """Make a call, or answer it with the outcome that it had before. `content` is a digest of the call."""
        if self._is_closed:
            raise asyncio.CancelledError
        self._times_made[content] += 1
        key = f"{content}-{self._times_made[content]}"
        self._expected.pop(key, None)
        self._stir(is_news=key not in self._outcomes and key not in self._open)
        if key in self._outcomes:
            return self._outcomes.pop(key)
        waiting = self._waiting[key] = _Waiting(asyncio.get_running_loop().create_future(), prepare)
        try:
            return await waiting.outcome
        finally:
            if self._waiting.pop(key, None):
                self._cancelled.add(key)
                self._stir(is_news=True)

    def take(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if (waiting := self._waiting.pop(outcome.key, None)) is None:
                self._outcomes[outcome.key] = outcome
            elif not waiting.outcome.done():
                waiting.outcome.set_result(outcome)

    async def advance(self, open: Collection[str], idle_timeout: float) -> Advanced:
        """Wait until the function has made new calls, only waits for the `open` ones, or has ended."""
        self._open, self._may_nudge = set(open), False
        while self._ending is None:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._quiet_seconds or idle_timeout):
                    await self._stirred.wait()
            if not self._stirred.is_set():
                if not (self._waiting or self._cancelled):
                    message = f"it ran for {idle_timeout:g}s without using `context`; raise `idle_timeout`"
                    self._ending = Error(code="timeout", message=message)
                break
        new = self._new if self._ending is None else []
        passed_by: list[str] = []
        if new or isinstance(self._ending, Value):
            passed_by, self._expected = list(self._expected), {}
        cancelled, self._cancelled, self._may_nudge = sorted(self._cancelled), set(), self._ending is None
        result, error = (self._ending, None) if isinstance(self._ending, Value) else (None, self._ending)
        calls, has_more = await self._prepare(new[: CODE_CALLS_AT_ONCE - len(self._open)])
        self._open = {*self._open, *calls}
        return Advanced(
            calls=calls,
            has_more=has_more,
            cancelled=cancelled,
            passed_by=passed_by,
            result=result,
            error=error,
        )

    @property
    def _new(self) -> list[str]:
        return [key for key in self._waiting if key not in self._open]

    @property
    def _quiet_seconds(self) -> float | None:
        if self._new:
            # In a rerun, one branch may reach a new call before another has repeated all of its own.
            return _FOR_EARLIER_CALLS_SECONDS if self._expected else _FOR_SIBLINGS_SECONDS
        return _FOR_A_NEXT_CALL_SECONDS if self._waiting or self._cancelled else None

    async def _prepare(self, keys: list[str]) -> tuple[dict[str, ContextCall], bool]:
        """As many of the calls as fit one payload, and whether any are left."""
        calls: dict[str, ContextCall] = {}
        size_bytes = 0
        for key in keys:
            if size_bytes > _BATCH_BYTES:
                return calls, True
            if waiting := self._waiting.get(key):
                calls[key] = await waiting.prepare(key)
                size_bytes += len(calls[key].model_dump_json().encode())
        return calls, False

    def _stir(self, *, is_news: bool) -> None:
        self._stirred.set()
        if is_news and self._may_nudge:
            self._may_nudge = False
            self._nudge()
