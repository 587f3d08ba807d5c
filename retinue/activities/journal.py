"""Stores the older entries of a task's write journal, and searches them."""

from temporalio import activity

from retinue.activities.values import Values, computing
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.computations import FindWrites, StoreWrites
from retinue.schemas.payloads.journal import Found, Write, WriteSummary, matching
from retinue.schemas.value import Value

# A reply has up to `MOST_FOUND` results, and has to fit a payload.
_CARRIED_RESULT_BYTES = 4 * KIB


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

    async def _drop_or_store_result(self, write: WriteSummary, request: FindWrites) -> WriteSummary:
        """Only a search for one call needs results, and it gets the large ones by reference."""
        result = write.result if request.signature else None
        if result is not None and result.carried_bytes > _CARRIED_RESULT_BYTES:
            result = await self._values.seal(result.data)
        return write.model_copy(update={"result": result})
