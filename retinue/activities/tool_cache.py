"""Keeps the results of the `read` tools that ask for it, for a short time, in one worker's memory."""

import time
from collections import OrderedDict
from typing import Any

from retinue.schemas.calls import ToolReply, ToolRequest
from retinue.schemas.limits import MIB
from retinue.schemas.value import digest

_MOST_BYTES = 32 * MIB
_BYTES_PER_RESULT = 500


class ToolCache:
    def __init__(self) -> None:
        self._results: OrderedDict[str, tuple[float, ToolReply]] = OrderedDict()
        self._size_bytes = 0

    @staticmethod
    def key(request: ToolRequest, arguments: Any) -> str:
        return digest(request.tenant, request.tool, arguments)

    def get(self, key: str, seconds: float) -> ToolReply | None:
        began, reply = self._results.get(key, (float("-inf"), None))
        return reply if time.monotonic() - began < seconds else None

    def put(self, key: str, began: float, reply: ToolReply) -> None:
        """A reading is as old as the start of its call."""
        if key in self._results:
            self._size_bytes -= _size_of(self._results.pop(key)[1])
        self._results[key] = began, reply
        self._size_bytes += _size_of(reply)
        while self._size_bytes > _MOST_BYTES:
            self._size_bytes -= _size_of(self._results.popitem(last=False)[1][1])


def _size_of(reply: ToolReply) -> int:
    return reply.result.carried_bytes + len(reply.excerpt) + _BYTES_PER_RESULT
