"""Stores large values, and computes on them for the workflow, which cannot hold them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import orjson
from cachetools import LRUCache
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.analytics import store
from retinue.analytics.database import Database
from retinue.documents.document import Document
from retinue.schemas.errors import Failure, RetinueError
from retinue.schemas.limits import INLINE_BYTES, KIB, VALUE_BYTES, in_units
from retinue.schemas.payloads.computations import Adapt, Evaluate, Fetch, Join, Match, Page, Slice, Store
from retinue.schemas.values.document import document_mappings
from retinue.schemas.values.image import Image, image_mappings
from retinue.schemas.values.value import Value, encode
from retinue.teams.expressions.evaluator import WORK_LIMIT
from retinue.teams.expressions.explanation import evaluator_for
from retinue.teams.validation import mismatch

_PAGE_BYTES = 128 * KIB


class Values:
    def __init__(self, database: Database, *, seal: bool) -> None:
        self._seal = seal
        self._database = database
        self._cache = LRUCache[str, tuple[Any, int]](VALUE_BYTES, lambda kept: min(kept[1], VALUE_BYTES))
        self._reading = asyncio.Lock()

    async def data_of(self, value: Value) -> Any:
        """Load a value's data. It is cached and shared with other tasks, so it must not be changed."""
        if (ref := value.ref) is None:
            return value.data
        if ref not in self._cache:
            # The branches of a `for_each` all want the same value at the same moment.
            async with self._reading:
                if ref not in self._cache:
                    encoded = await keep_trying(
                        lambda: store.get(self._database, ref, value.key), waiting_to="read a large value"
                    )
                    self._cache[ref] = orjson.loads(encoded), len(encoded)
        return self._cache[ref][0]

    async def to_value(self, data: Any) -> Value:
        """Wrap data in a `Value`, storing it first if it is too large to travel inline."""
        encoded = encode(data)
        return (
            Value(data=data, size_bytes=len(encoded))
            if len(encoded) <= INLINE_BYTES
            else await self._put(encoded)
        )

    async def seal(self, data: Any) -> Value:
        """Store a value, encrypted with a key that only its reference has. Waits out an outage."""
        return await keep_trying(lambda: self._put_sealed(data), waiting_to="store an encrypted value")

    async def try_to_seal(self, data: Any) -> Value | None:
        try:
            return await self._put_sealed(data)
        except RetinueError:
            return None

    async def _put_sealed(self, data: Any) -> Value:
        value = await store.put(self._database, encode(data), seal=True)
        assert value.ref is not None
        # The next request needs this value, and must not depend on ClickHouse for it.
        self._cache[value.ref] = data, value.size_bytes
        return value

    async def image(self, ref: str) -> Image:
        return await keep_trying(lambda: store.get_image(self._database, ref), waiting_to="read an image")

    async def document(self, reference: dict[str, Any]) -> Document:
        get = partial(store.get_document, self._database, reference["stored"])
        document = await keep_trying(get, waiting_to="read a document")
        if store.reference_to(document, reference["stored"]) != reference:
            raise Failure("invalid_input", f"the reference to the document {reference['stored']} was altered")
        return document

    async def load_files(self, data: Any) -> None:
        """Replace each reference to an image or a document with its content, in place."""
        for mapping in list(document_mappings(data, "stored")):
            _replace(mapping, (await self.document(mapping)).inline())
        for mapping in list(image_mappings(data, "stored")):
            mapping.update((await self.image(mapping.pop("stored"))).inline())

    async def store_files(self, data: Any) -> None:
        for mapping in list(document_mappings(data, "base64")):
            try:
                document = Document.from_inline(mapping)
            except ValueError:
                continue  # It is the tool's own data, which only has the same keys.
            keep = partial(store.put_document, self._database, document)
            _replace(mapping, await keep_trying(keep, waiting_to="store a document"))
        for mapping in list(image_mappings(data, "base64")):
            put = partial(store.put_image, self._database, mapping["image"], mapping.pop("base64"))
            mapping.update(await keep_trying(put, waiting_to="store an image"))

    @activity.defn
    async def store(self, request: Store) -> Value:
        async with computing():
            return await (self.seal(request.data) if request.seals else self._put(encode(request.data)))

    @activity.defn
    async def fetch(self, request: Fetch) -> Value:
        async with computing():
            return Value(data=await self.data_of(request.value), size_bytes=request.value.size_bytes)

    @activity.defn
    async def evaluate(self, request: Evaluate) -> Value:
        async with computing():
            names = {name: await self.data_of(value) for name, value in request.names.items()}
            evaluator = evaluator_for(request, names, WORK_LIMIT)
            return await self.to_value(await asyncio.to_thread(evaluator.evaluate, request.template))

    @activity.defn
    async def join(self, request: Join) -> Value:
        async with computing():
            fetched = {part.ref: await self.data_of(part) for part in request.parts if part.ref}
            return await self.to_value(
                request.apply(lambda part: fetched[part.ref] if part.ref else part.data)
            )

    @activity.defn
    async def adapt(self, request: Adapt) -> Value:
        async with computing():
            return await self.to_value(request.spec.arguments_from(await self.data_of(request.value)))

    @activity.defn
    async def match(self, request: Match) -> str:
        async with computing():
            return (
                await asyncio.to_thread(mismatch, await self.data_of(request.value), request.json_schema)
                or ""
            )

    @activity.defn
    async def slice(self, request: Slice) -> Page:
        async with computing():
            data = await self.data_of(request.value)
            if not isinstance(data, list):
                return Page(total=None, items=[])
            items, size_bytes = [], 0
            for item in data[request.start : request.start + 256]:
                items.append(await self.to_value(item))
                if (size_bytes := size_bytes + items[-1].carried_bytes) > _PAGE_BYTES:
                    break
            return Page(total=len(data), items=items)

    async def _put(self, encoded: bytes) -> Value:
        if len(encoded) > VALUE_BYTES:
            raise Failure(
                "too_large", f"a value is {in_units(len(encoded))}, and the limit is {in_units(VALUE_BYTES)}"
            )
        return await keep_trying(
            lambda: store.put(self._database, encoded, seal=self._seal), waiting_to="store a large value"
        )


def _replace(mapping: dict[str, Any], content: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(content)


@asynccontextmanager
async def computing() -> AsyncIterator[None]:
    """Heartbeat, and make any error final. Temporal then repeats a computation only if its worker is lost."""
    try:
        async with heartbeating():
            yield
    except Exception as error:
        failure = Failure.of(error)
        raise ApplicationError(
            failure.message, type=failure.code, non_retryable=True, category=ApplicationErrorCategory.BENIGN
        ) from None
