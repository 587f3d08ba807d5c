"""A short-lived cache, in one worker's memory, for the results of the `read` tools that ask for it."""

from typing import Any

from cachetools import LRUCache

from retinue import clock
from retinue.schemas.limits import MIB
from retinue.schemas.payloads.calls import ToolReply, ToolRequest
from retinue.schemas.values.value import digest

_MOST_BYTES = 32 * MIB
_BYTES_PER_RESULT = 500


class ToolCache:
    def __init__(self) -> None:
        self._results = LRUCache[str, tuple[float, ToolReply]](_MOST_BYTES, _size_of)

    @staticmethod
    def key(request: ToolRequest, arguments: Any) -> str:
        return digest(request.tenant, request.tool, arguments, request.private)

    def get(self, key: str, seconds: float) -> ToolReply | None:
        began, reply = self._results.get(key, (float("-inf"), None))
        return reply if clock.monotonic() - began < seconds else None

    def put(self, key: str, began: float, reply: ToolReply) -> None:
        """Store a result. Its age counts from the start of its call."""
        self._results[key] = began, reply


def _size_of(kept: tuple[float, ToolReply]) -> int:
    return kept[1].result.carried_bytes + len(kept[1].excerpt) + _BYTES_PER_RESULT
