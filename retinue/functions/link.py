"""How a function's context reaches its session, from whichever thread or event loop the function uses."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar

import orjson

from retinue.functions.loops import on_loop
from retinue.functions.session import Prepare, Session
from retinue.schemas.payloads.functions import Outcome
from retinue.schemas.values.value import Value, digest, encode

AnyError = TypeVar("AnyError", bound=BaseException)

CALL_HEADER = "x-retinue-call"
_CALL_ATTRIBUTE = "__retinue_call__"
_MOST_REFUSALS = 100

_halted: list[asyncio.Future[None]] = []

log = logging.getLogger("retinue")


class Store(Protocol):
    """The worker's store of large values."""

    async def data_of(self, value: Value) -> Any: ...
    async def to_value(self, data: Any) -> Value: ...
    async def seal(self, data: Any) -> Value: ...
    async def try_to_seal(self, data: Any) -> Value | None: ...
    async def load_files(self, data: Any) -> None: ...
    async def store_files(self, data: Any) -> None: ...


@dataclass(frozen=True)
class Link:
    loop: asyncio.AbstractEventLoop
    session: Session
    store: Store
    _refusals: Iterator[int] = field(default_factory=count)

    async def call(self, content: Any, prepare: Prepare, *, with_files: bool = False) -> tuple[Outcome, Any]:
        """Returns the call's outcome, and a copy of its result."""
        if self.session.is_closed:
            await self._refuse()
        name, keys = digest(content)[:20], list[str]()

        async def call() -> tuple[Outcome, Any]:
            keys.append(self.session.key_for(name))
            outcome = await self.session.call(keys[0], prepare)
            data = orjson.loads(encode(await self.store.data_of(outcome.result)))
            if with_files:
                await self.store.load_files(data)
            return outcome, data

        def give_up() -> None:
            for key in keys:
                self.session.note_cancelled(key)

        try:
            return await on_loop(self.loop, call())
        except asyncio.CancelledError:
            # Only here is it certain that the function does not get the outcome, even if that is on its way.
            if not self.loop.is_closed():
                self.loop.call_soon_threadsafe(give_up)
            raise

    async def value_of(self, data: Any) -> Value:
        await self.store.store_files(data)
        return await self.store.to_value(data)

    async def _refuse(self) -> None:
        """Cancel a call of a function that has been closed. One that catches this in a loop is halted for good."""
        if next(self._refusals) >= _MOST_REFUSALS:
            log.warning("A function keeps catching its cancellation, so it is left waiting.")
            # If it were collected as garbage, it would catch that too.
            _halted.append(never := asyncio.Future[None]())
            await never
        raise asyncio.CancelledError


def raised_for(outcome: Outcome, error: AnyError) -> AnyError:
    """Mark an exception with the call that it stands for."""
    setattr(error, _CALL_ATTRIBUTE, outcome.key)
    return error


def calls_behind(error: BaseException | None, depth: int = 20) -> Iterator[str]:
    """The keys of the failed calls that have led to an exception."""
    if error is None or not depth:
        return
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    yield from filter(None, [getattr(error, _CALL_ATTRIBUTE, None), headers.get(CALL_HEADER)])
    for cause in [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]:
        yield from calls_behind(cause, depth - 1)
