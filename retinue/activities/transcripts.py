"""Stores, loads and compacts transcripts' messages for the workflow, which holds only references to them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from pydantic import TypeAdapter
from temporalio import activity

from retinue.activities.values import Values, computing
from retinue.schemas.payloads.calls import Messages, ModelRequest
from retinue.schemas.payloads.computations import PlanCompaction, ReadResult, StoreMessages
from retinue.schemas.payloads.transcript import Compaction, Message, Part, Stored, after, count_of
from retinue.schemas.values.value import Value, as_text
from retinue.transcripts import planning, wording
from retinue.transcripts.views import start_of, without_withheld

_PARTS = TypeAdapter(list[Part])

# How long a model's reply waits for ClickHouse. Anything not stored by then is sent again with the next request.
_STORING_SECONDS = 1


class Transcripts:
    def __init__(self, values: Values) -> None:
        self._values = values

    async def load(self, messages: Messages, start: int | None = None) -> list[Message]:
        """Load the messages from position `start`: by default, the first that the view needs."""
        start = messages.view.people_from if start is None else start
        found, pending = [], after([*messages.earlier, *messages.own], start)[::-1]
        while pending:
            if isinstance(part := pending.pop(), Stored):
                pending += after(_PARTS.validate_python(await self._values.data_of(part.value)), part.skip)[
                    ::-1
                ]
            else:
                found.append(part)
        return without_withheld(found, start, messages.view)

    @asynccontextmanager
    async def storing(self, request: ModelRequest) -> AsyncIterator[dict[str, Value]]:
        """Store what the request asks for while the block runs.

        Afterwards the mapping holds what was stored in time.
        """
        stored: dict[str, Value] = {}

        async def store(name: str) -> None:
            data = request.head.data if name == "head" else _as_data(getattr(request.messages, name))
            if (value := await self._values.try_to_seal(data)) is not None:
                stored[name] = value

        inserts = [asyncio.create_task(store(name)) for name in request.store]
        try:
            yield stored
            if inserts:
                await asyncio.wait(inserts, timeout=_STORING_SECONDS)
        finally:
            for insert in inserts:
                insert.cancel()

    @activity.defn
    async def store_messages(self, request: StoreMessages) -> Value:
        async with computing():
            return await self._values.seal(_as_data(request.parts))

    @activity.defn
    async def plan_compaction(self, request: PlanCompaction) -> Compaction:
        async with computing():
            return await asyncio.to_thread(
                planning.plan,
                await self.load(request.messages),
                request.messages.view,
                turn_start=count_of(request.messages.earlier),
                room_bytes=request.room_bytes,
                material_bytes=request.material_bytes,
            )

    @activity.defn
    async def read_result(self, request: ReadResult) -> str:
        async with computing():
            for message in await self.load(request.messages, start=0):
                if message.role == "tool" and message.result_id == request.result_id:
                    return message.label + _page_of(await self.text_of(message), request)
            return "Error: no result has this id"

    async def text_of(self, message: Message) -> str:
        return as_text(await self._values.data_of(message.stored)) if message.stored else message.text


def _as_data(parts: Sequence[Part]) -> list[dict[str, Any]]:
    return [part.model_dump() for part in parts]


def _page_of(text: str, request: ReadResult) -> str:
    if request.offset >= max(len(text), 1):
        return f"Error: the result has only {len(text):,} characters"
    page = start_of(text[request.offset :], request.limit_bytes)
    end = request.offset + len(page)
    return page if end == len(text) else page + wording.shortened(request.result_id, len(text.encode()), end)
