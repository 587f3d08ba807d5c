"""Merges a task's text, steps, holds and result into one stream of events.

The text and the steps come from ClickHouse, and may be lost. The holds and the result come from Temporal.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from retinue.analytics import definitions
from retinue.analytics.streams import Feed, Subscription
from retinue.client.streams.answer_text import AnswerText
from retinue.schemas.conversation import MessageStatus, Response
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import RetinueError
from retinue.schemas.hold import Hold
from retinue.schemas.stream import QUEUED_TEXT, WAITING_TEXT, StreamEvent, in_place_of_an_answer, stream_id
from retinue.services import Services

_POLL_SECONDS = 0.3
_LONGEST_POLL_SECONDS = 2
# The result does not wait longer than this for the last steps to be read from the ledger.
_LAST_EVENTS_SECONDS = 0.5


@dataclass(frozen=True)
class Followed:
    """A task, or one message of a conversation."""

    trace_id: str
    task_id: str
    team: str
    result: Callable[[], Awaitable[Envelope | Response]]
    holds: Callable[[], Awaitable[list[Hold]]]
    is_live: bool = True
    """If not, the caller wants only the holds and the result, so the result waits for no step."""
    message_id: str = ""
    message_status: Callable[[], Awaitable[MessageStatus | None]] | None = None


async def follow(services: Services, followed: Followed) -> AsyncGenerator[StreamEvent]:
    feed = await services.feed()
    follower = _Follower(services, feed, followed)
    with feed.subscribed(follower.subscription):
        ending = asyncio.ensure_future(followed.result())
        watching = asyncio.create_task(follower.watch_holds())
        for task in (ending, watching):
            task.add_done_callback(lambda _: follower.subscription.changed.set())
        try:
            while not ending.done():
                await follower.subscription.changed.wait()
                if watching.done():
                    watching.result()
                for event in follower.take_news():
                    yield event
            result = ending.result()
            watching.cancel()
            for event in follower.finish_text(result):
                yield event
            if followed.is_live:
                await follower.await_last_events(result)
            for event in follower.take_news():
                yield event
            yield StreamEvent(kind="end", text=in_place_of_an_answer(result), result=result)
        finally:
            ending.cancel()
            watching.cancel()


class _Follower:
    def __init__(self, services: Services, feed: Feed, followed: Followed) -> None:
        self._services, self._feed, self._followed = services, feed, followed
        self.subscription = Subscription(
            followed.trace_id,
            followed.task_id,
            stream_id(followed.task_id, followed.message_id),
            since_micros=None if followed.message_id else 0,
        )
        self._text: AnswerText | None = AnswerText()
        self._round: int | None = None if followed.message_id else 0
        self._told: set[str] = set()
        self._notices: list[StreamEvent] = []
        self._has_round_ended = False

    def take_news(self) -> list[StreamEvent]:
        subscription = self.subscription
        subscription.changed.clear()
        news = [event for row in subscription.events for event in self._of_the_ledger(row)]
        if self._text is not None:
            news += self._text.take(subscription.pieces)
            subscription.cursor = self._text.cursor
        news += self._notices
        subscription.events, subscription.pieces, self._notices = [], [], []
        return news

    def finish_text(self, result: Envelope | Response) -> list[StreamEvent]:
        assert self._text is not None
        news = [*self.take_news(), *self._text.finish(None if in_place_of_an_answer(result) else result.data)]
        self._text, self.subscription.is_idle = None, True
        return news

    async def await_last_events(self, result: Envelope | Response) -> None:
        subscription = self.subscription
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_EVENTS_SECONDS):
                if self._round is None:
                    await self._find_round()
                await self._feed.read_events()
                while isinstance(result, Response) and not self._has_the_end(subscription.events):
                    await self._feed.read_events()

    async def watch_holds(self) -> None:
        pause = _POLL_SECONDS
        while True:
            if self._round is None:
                await self._find_round()
            await asyncio.sleep(pause)
            with suppress(RetinueError):
                holds = await self._followed.holds()
                # The holds that are open may be those of an earlier round, which has ended meanwhile.
                if holds and self._round is None:
                    await self._find_round()
                    holds = await self._followed.holds()
                await self._tell_of(holds)
                self.subscription.is_idle = bool(holds)
                pause = min(pause * 1.1, _LONGEST_POLL_SECONDS) if holds else _POLL_SECONDS

    async def _find_round(self) -> None:
        assert self._followed.message_status is not None
        with suppress(RetinueError):
            if (status := await self._followed.message_status()) and status.round:
                self._round = status.round
                self.subscription.since_micros = round(status.since.timestamp() * 1e6) - 1000

    async def _tell_of(self, holds: list[Hold]) -> None:
        is_queued = self._round is None
        for hold in holds[:1] if is_queued else holds:
            if (key := "queued" if is_queued else hold.hold_id) not in self._told:
                self._told.add(key)
                text = await self._waiting_text() or (QUEUED_TEXT if is_queued else WAITING_TEXT)
                self._notices.append(
                    StreamEvent(kind="queued" if is_queued else "hold", text=text, hold_id=hold.hold_id)
                )
                self.subscription.changed.set()

    async def _waiting_text(self) -> str | None:
        with suppress(RetinueError, TimeoutError):
            async with asyncio.timeout(1):
                definition = await definitions.find(await self._services.database(), self._followed.team)
                return definition.team.conversation.waiting_text if definition else None
        return None

    def _has_the_end(self, rows: list[dict[str, Any]]) -> bool:
        return self._has_round_ended or any(
            row["kind"] == "round_ended" and row["path"] == f"round[{self._round}]" for row in rows
        )

    def _of_the_ledger(self, row: dict[str, Any]) -> Iterator[StreamEvent]:
        """An event has no inputs, arguments or results, so that an application can pass it on to its user."""
        round, kind, facts = (
            f"round[{self._round}]/" if self._round else "",
            row["kind"],
            orjson.loads(row["facts"]),
        )
        self._has_round_ended = self._has_the_end([row])
        if not row["path"].startswith(round):
            return
        step = row["path"].removeprefix(round)
        if kind == "model_call" and facts["outcome"] != "ok" and self._text is not None:
            yield from self._text.note_failure(facts["request_id"])
        elif kind == "tool_call":
            yield StreamEvent(kind=kind, step=step, tool=facts["tool"], status=facts["outcome"])
        elif kind in ("step_started", "step_ended"):
            yield StreamEvent(kind=kind, step=step, status=facts.get("status", ""))
