"""Sends a stream as server-sent events, for as long as its caller's token is valid."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import Request
from fastapi.responses import StreamingResponse

from retinue import clock
from retinue.console.access import authenticator_of
from retinue.schemas.errors import RetinueError
from retinue.schemas.stream import StreamEvent

MEDIA_TYPE = "text/event-stream"

_KEEP_ALIVE_SECONDS = 10


def is_asked_for(request: Request) -> bool:
    return MEDIA_TYPE in request.headers.get("Accept", "")


def data(content: Any, event: str = "") -> bytes:
    return (f"event: {event}\n".encode() if event else b"") + b"data: %s\n\n" % orjson.dumps(content)


def of_events(
    request: Request, events: AsyncGenerator[StreamEvent], headers: dict[str, str]
) -> StreamingResponse:
    async def chunks() -> AsyncGenerator[bytes]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield data(event.model_dump(mode="json"), event.kind)
        except RetinueError as error:
            yield data({"kind": "error", "detail": str(error)}, "error")

    return response(request, chunks(), headers)


def response(request: Request, chunks: AsyncGenerator[bytes], headers: dict[str, str]) -> StreamingResponse:
    headers = headers | {"X-Accel-Buffering": "no"}
    return StreamingResponse(_kept_alive(request, chunks), media_type=MEDIA_TYPE, headers=headers)


async def _kept_alive(request: Request, chunks: AsyncGenerator[bytes]) -> AsyncIterator[bytes]:
    """A comment in each long silence keeps proxies from closing the connection."""
    queue, checked_at = asyncio.Queue[bytes | None](64), clock.monotonic()

    async def pump() -> None:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    await queue.put(chunk)
        finally:
            if not pumping.cancelling():
                await queue.put(None)

    pumping = asyncio.create_task(pump())
    try:
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    chunk = await queue.get()
            except TimeoutError:
                chunk = b": waiting\n\n"
            if chunk is None:
                await pumping
                return
            if clock.monotonic() - checked_at > _KEEP_ALIVE_SECONDS:
                checked_at = clock.monotonic()
                if await authenticator_of(request).caller(request) is None:
                    return
            yield chunk
    finally:
        pumping.cancel()
