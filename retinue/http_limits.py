"""Cuts off the body of an HTTP reply as it arrives, so that no server can fill a worker's memory."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx2

from retinue.schemas.limits import in_units


class BodyTooLarge(httpx2.StreamError):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__(f"the server sent over {in_units(limit_bytes)}, which is the limit, and was cut off")


def limited(client: httpx2.AsyncClient, limit_bytes: int) -> httpx2.AsyncClient:
    """Limit every body that a client reads, by its size after decompression.

    Past the limit, a successful reply raises `BodyTooLarge`. Any other ends there, so its status still counts.
    """

    # A hook, since a client with a transport of its own ignores the environment's proxies.
    async def limit(response: httpx2.Response) -> None:
        response.stream = _LimitedBody(response, limit_bytes)
        response.headers.pop("Content-Encoding", None)

    client.event_hooks["response"].append(limit)
    return client


def cut_off_in(error: BaseException | None) -> BodyTooLarge | None:
    """The `BodyTooLarge` among an error's causes. An SDK may report it as a broken connection."""
    while error is not None and not isinstance(error, BodyTooLarge):
        error = error.__cause__
    return error


class _LimitedBody(httpx2.AsyncByteStream):
    """A reply's body, decompressed. httpx2 does that a MiB at a time, however far the data expands."""

    def __init__(self, response: httpx2.Response, limit_bytes: int) -> None:
        self._source = httpx2.Response(
            response.status_code, headers=response.headers, stream=response.stream, request=response.request
        )
        self._limit_bytes = limit_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size_bytes = 0
        async with aclosing(self._source.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if (size_bytes := size_bytes + len(chunk)) <= self._limit_bytes:
                    yield chunk
                elif self._source.is_success:
                    raise BodyTooLarge(self._limit_bytes)
                else:
                    return

    async def aclose(self) -> None:
        await self._source.aclose()
