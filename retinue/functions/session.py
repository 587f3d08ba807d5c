"""One run of a function: matches its calls to the outcomes that the workflow has, and collects the new ones.

The function keeps its place between two `Advance` activities, so a healthy step runs it once. Everything
here happens on the worker's event loop.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress

from retinue.schemas.envelope import Error
from retinue.schemas.limits import CODE_CALLS_AT_ONCE, KIB
from retinue.schemas.payloads.functions import Advanced, ContextCall, Outcome

Prepare = Callable[[], Awaitable[ContextCall]]
"""Makes a call's record. That may store its large parts, so it is done only for a new call."""

_BATCH_BYTES = 512 * KIB

# How long a function has to be quiet before the session acts.
_FOR_SIBLINGS_SECONDS = 0.002
_FOR_A_NEXT_CALL_SECONDS = 0.05
_FOR_EARLIER_CALLS_SECONDS = 1


class Session:
    def __init__(self, expected: Iterable[str], retried: Collection[str], nudge: Callable[[], None]) -> None:
        """`expected` has the keys of the calls that the run before has made, and `retried` those of the calls
        that a person has had made anew. `nudge` asks the workflow for an `advance`.
        """
        self._expected, self._retried, self._nudge = dict.fromkeys(expected), retried, nudge
        self._times_made: Counter[str] = Counter()
        self._waiting: dict[str, asyncio.Future[Outcome]] = {}
        self._prepare: dict[str, Prepare] = {}
        self._in_order: dict[str, Outcome] = {}
        """The outcomes that the function has yet to be given, in the order in which the calls ended."""
        self._passed: dict[str, Outcome] = {}
        """Those that have no place in that order any more. They still answer their calls."""
        self._open: Collection[str] = ()
        self._cancelled: set[str] = set()
        self._ending: Advanced | None = None
        self._function: asyncio.Task[None] | None = None
        self._stirred = asyncio.Event()
        self._may_nudge = self.is_closed = False

    def begin(self, function: Coroutine[object, object, Advanced]) -> None:
        async def run() -> None:
            self._ending = await function
            self._stir(is_news=True)

        self._function = asyncio.create_task(run())

    def close(self) -> None:
        """Cancel the function. Any later use of its context is cancelled too."""
        self.is_closed, self._may_nudge = True, False
        for future in filter(None, [self._function, *self._waiting.values()]):
            future.cancel()

    def key_for(self, content: str) -> str:
        """The key of the function's next call with this digest."""
        self._times_made[content] += 1
        return f"{content}-{self._times_made[content]}"

    async def call(self, key: str, prepare: Prepare) -> Outcome:
        """Make a call, or answer it with the outcome that it had before."""
        outcome = asyncio.Future[Outcome]()
        if self.is_closed:
            outcome.cancel()
        elif key in self._passed:
            self._expected.pop(key, None)
            self._stir(is_news=False)
            outcome.set_result(self._passed.pop(key))
        else:
            self._expected.pop(key, None)
            self._waiting[key], self._prepare[key] = outcome, prepare
            self._answer_in_order()
            self._stir(is_news=key in self._waiting and key not in self._open)
        return await outcome

    def note_cancelled(self, key: str) -> None:
        """The function has given up on a call, and will not learn its outcome."""
        self._forget(key)
        self._in_order.pop(key, None)
        self._cancelled.add(key)
        self._answer_in_order()
        self._stir(is_news=True)

    def take(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            is_due = outcome.key in self._waiting or outcome.key in self._expected
            (self._in_order if is_due else self._passed)[outcome.key] = outcome
        self._answer_in_order()

    async def advance(self, open: Collection[str], idle_timeout: float) -> Advanced:
        """Wait until the function has made new calls, only waits for the `open` ones, or has ended."""
        self._open, self._may_nudge = set(open), False
        await self._await_quiet(idle_timeout)
        ending = self._ending or Advanced()
        new = [] if self._ending else self._new
        passed_by: list[str] = []
        if ending.result is not None or any(key not in self._retried for key in new):
            passed_by, self._expected = list(self._expected), {}
            self._passed, self._in_order = self._passed | self._in_order, {}
        cancelled, self._cancelled, self._may_nudge = sorted(self._cancelled), set(), self._ending is None
        calls, has_more = await self._prepared(new[: CODE_CALLS_AT_ONCE - len(self._open)])
        self._open = {*self._open, *calls}
        news = {"calls": calls, "has_more": has_more, "cancelled": cancelled, "passed_by": passed_by}
        return ending.model_copy(update=news)

    async def _await_quiet(self, idle_timeout: float) -> None:
        while self._ending is None:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._quiet_seconds or idle_timeout):
                    await self._stirred.wait()
            if self._stirred.is_set():
                continue
            if self._is_held_back:
                self._pass_unclaimed()
            elif self._waiting or self._cancelled:
                return
            else:
                message = f"it ran for {idle_timeout:g}s without using `context`; raise `idle_timeout`"
                self._ending = Advanced(error=Error(code="timeout", message=message))

    @property
    def _new(self) -> list[str]:
        return [key for key in self._waiting if key not in self._open and key not in self._in_order]

    @property
    def _is_held_back(self) -> bool:
        """Whether a call has its outcome, and waits for an earlier one that the function has not made again."""
        return any(key in self._in_order for key in self._waiting)

    @property
    def _quiet_seconds(self) -> float | None:
        # In a rerun, one branch may be ahead of another that has yet to repeat its calls.
        if self._is_held_back or (self._new and self._expected):
            return _FOR_EARLIER_CALLS_SECONDS
        if self._new:
            return _FOR_SIBLINGS_SECONDS
        return _FOR_A_NEXT_CALL_SECONDS if self._waiting or self._cancelled else None

    def _answer_in_order(self) -> None:
        while (key := next(iter(self._in_order), "")) in self._waiting:
            if not (future := self._waiting[key]).done():
                future.set_result(self._in_order[key])
            del self._in_order[key]
            self._forget(key)

    def _pass_unclaimed(self) -> None:
        while (key := next(iter(self._in_order))) not in self._waiting:
            self._passed[key] = self._in_order.pop(key)
        self._answer_in_order()

    def _forget(self, key: str) -> None:
        self._waiting.pop(key, None)
        self._prepare.pop(key, None)

    async def _prepared(self, keys: list[str]) -> tuple[dict[str, ContextCall], bool]:
        """As many of the calls as fit one payload, and whether any are left."""
        calls: dict[str, ContextCall] = {}
        size_bytes = 0
        for key in keys:
            if size_bytes > _BATCH_BYTES:
                return calls, True
            if prepare := self._prepare.get(key):
                calls[key] = await prepare()
                size_bytes += len(calls[key].model_dump_json().encode())
        return calls, False

    def _stir(self, *, is_news: bool) -> None:
        self._stirred.set()
        if is_news and self._may_nudge:
            self._may_nudge = False
            self._nudge()
