"""Stores the older entries of a task's write journal, and searches them."""

from temporalio import activity

from retinue.activities.values import Values, computing
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.computations import FindWrites, NewestWrites, StoreWrites
from retinue.schemas.payloads.journal import Batch, Found, Write, WriteSummary, matching, newest_first
from retinue.schemas.values.value import Value

# A reply has up to `MOST_FOUND` results, and has to fit a payload.
_CARRIED_RESULT_BYTES = 4 * KIB
_BATCH_WRITES = 64


class JournalPages:
    def __init__(self, values: Values) -> None:
        self._values = values

    @activity.defn
    async def store_writes(self, request: StoreWrites) -> Value:
        async with computing():
            return await self._values.seal([write.model_dump(mode="json") for write in request.entries])

    @activity.defn
    async def find_writes(self, request: FindWrites) -> Found:
        async with computing():
            found = Found()
            for page in request.pages:
                entries = map(Write.model_validate, await self._values.data_of(page))
                found = found.followed_by(matching(entries, request.works, request.signature))
            writes = [await self._drop_or_store_result(write, request) for write in found.writes]
            return found.model_copy(update={"writes": writes})

    @activity.defn
    async def newest_writes(self, request: NewestWrites) -> Batch:
        async with computing():
            newest, has_more = list[Write](), False
            for page in request.pages:
                entries = [Write.model_validate(entry) for entry in await self._values.data_of(page)]
                newest = newest_first([*reversed(newest), *entries], request.paths, request.before)
                oldest = newest[:_BATCH_WRITES][-1].began_at if newest else None
                kept = [write for write in newest if oldest is None or write.began_at >= oldest]
                newest, has_more = kept, has_more or len(kept) < len(newest)
            for write in newest:
                write.arguments = await self._lightened(write.arguments)
                write.result = None if write.result is None else await self._lightened(write.result)
            return Batch(writes=newest, has_more=has_more)

    async def _lightened(self, value: Value) -> Value:
        return await self._values.seal(value.data) if value.carried_bytes > _CARRIED_RESULT_BYTES else value

    async def _drop_or_store_result(self, write: WriteSummary, request: FindWrites) -> WriteSummary:
        """Only a search for one call needs results, and it gets the large ones by reference."""
        result = write.result if request.signature else None
        return write.model_copy(update={"result": None if result is None else await self._lightened(result)})
