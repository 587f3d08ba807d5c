"""A task's events, as server-sent events: each once, and in its chain's order."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import orjson

from retinue.analytics.reads import overviews
from retinue.client import Client
from retinue.console import service
from retinue.console.access import Caller
from retinue.schemas.errors import Unavailable

_POLL_SECONDS = 0.4
_KEEP_ALIVE_SECONDS = 10
# With no worker, nobody delivers the last events of a task that has closed, so the stream stops waiting after
# this.
_GIVE_UP_SECONDS = 60


async def stream_events(
    client: Client, caller: Caller, task: service.Task, last_id: str
) -> AsyncIterator[bytes]:
    """The task's new events, with a keep-alive comment when there are none. It waits through an outage."""
    sent = _parse_cursor(last_id)
    database, id = await client.services.database(), task.trace_id
    waiting_since, sent_at = time.monotonic(), 0.0
    while True:
        try:
            ends = await overviews.last_seqs(database, id, task.tenant)
            if (behind := _unfinished_chains(ends, sent)) == []:
                return
            events = await overviews.events_after(database, id, task.tenant, sent)
            text = b"".join(_format_if_next(event, sent) for event in events if event["kind"] != "task_ended")
            # A client may stop at `task_ended`, so that event is sent last.
            if text := text or b"".join(
                _format_if_next(event, sent) for event in events if behind == [event["chain"]]
            ):
                waiting_since = sent_at = time.monotonic()
                yield text
                continue
            if time.monotonic() - waiting_since > _GIVE_UP_SECONDS:
                if task.status not in ("running", "waiting"):
                    return
                task, waiting_since = (
                    await service.task(client, caller, id, with_result=False),
                    time.monotonic(),
                )
        except Unavailable:
            waiting_since = time.monotonic()
        if time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
            sent_at = time.monotonic()
            yield b": waiting\n\n"
        await asyncio.sleep(_POLL_SECONDS)


async def is_over(client: Client, task: service.Task, last_id: str) -> bool:
    """Whether a client that has received `last_id` has received the whole stream."""
    with suppress(Unavailable):
        ends = await overviews.last_seqs(await client.services.database(), task.trace_id, task.tenant)
        return _unfinished_chains(ends, _parse_cursor(last_id)) == []
    return False


def _parse_cursor(last_id: str) -> dict[str, int]:
    """How far each chain has been sent.

    An event's id lists them all, since each sub-team has a chain of its own.
    """
    return {chain: int(seq) for chain, seq in re.findall(r"([0-9a-f]{8}):([0-9]{1,12})", last_id)}


def _unfinished_chains(ends: dict[str, int] | None, sent: dict[str, int]) -> list[str] | None:
    """The chains that have not been sent to their ends. None while the task runs."""
    return None if ends is None else [chain for chain, seq in ends.items() if sent.get(chain, 0) < seq]


def _format_if_next(event: dict[str, Any], sent: dict[str, int]) -> bytes:
    """Format an event if it is next in its chain.

    Events may reach the ledger out of order, so an early one waits.
    """
    if event["seq"] != sent.get(chain := event["chain"], 0) + 1:
        return b""
    sent[chain] = event["seq"]
    cursor = ",".join(f"{name}:{seq}" for name, seq in sent.items())
    data = orjson.dumps({key: value for key, value in event.items() if key != "chain"})
    return b"id: %s\nevent: %s\ndata: %s\n\n" % (cursor.encode(), event["kind"].encode(), data)
