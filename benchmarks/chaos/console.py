"""Makes requests of `retinue serve`, wherever it listens now."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp

from retinue import RetinueError

TOKEN_NAME = "ann"

_PATIENCE = aiohttp.ClientTimeout(total=None, sock_read=60)


@dataclass
class Console:
    token: str
    url: str | None = None
    """None while the process is dead, when its port may be another's."""
    crashes: list[str] = field(default_factory=list)
    """The requests that got a 500. An outage is to be a 503."""

    async def call(self, method: str, path: str, **options: Any) -> tuple[int, Any]:
        """The status and the body."""
        async with self._request(method, path, **options) as response:
            return response.status, await response.json()

    async def answer(self, hold_id: str, decision: str, **details: Any) -> None:
        path = f"/holds/{quote(hold_id, safe='')}/answer"
        await self.call("POST", path, json={"decision": decision, **details})

    async def events(self, id: str, cursor: str) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        """Each with its cursor."""
        async with self._request("GET", f"/tasks/{id}/events", headers={"Last-Event-ID": cursor}) as response:
            async for fields in _events_in(response):
                yield fields["id"], json.loads(fields["data"])

    async def stream(self, path: str, body: Any) -> AsyncIterator[dict[str, Any]]:
        async with self._request(
            "POST", path, json=body, headers={"Accept": "text/event-stream"}
        ) as response:
            async for fields in _events_in(response):
                yield json.loads(fields["data"])

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Whatever is no success is a `RetinueError`, as it is with the Python client."""
        if self.url is None:
            raise RetinueError("the console is down")
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=_PATIENCE, raise_for_status=True) as session,
                session.request(method, f"{self.url}/api{path}", **options) as response,
            ):
                yield response
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientResponseError) and error.status == 500:
                self.crashes.append(f"{method} {path}")
            raise RetinueError(f"{method} {path}: {error}") from error


async def _events_in(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, str]]:
    """As in a browser, an event counts only once the blank line after it has come."""
    fields: dict[str, str] = {}
    async for line in response.content:
        name, _, text = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = text
        elif line == b"\n" and "data" in fields:
            yield fields
            fields = {}
