"""Moves messages from a task's state to the store, so that the rest fit in a payload.

A worker stores most messages during a model call, and the task does not wait for that. This module handles
those that still pile up: in an outage of ClickHouse, or in a round of many large results.
"""

from retinue.schemas.limits import KIB
from retinue.schemas.payloads.computations import StoreMessages
from retinue.schemas.payloads.history import Log
from retinue.schemas.values.value import Value
from retinue.workflows.state.scope import Scope

_CARRIED_BYTES = 256 * KIB


async def spill(scope: Scope, log: Log, limit_bytes: int = _CARRIED_BYTES) -> None:
    """Store the log's oldest messages until it is within the limit. Others may append to it meanwhile."""
    spilling = scope.run.spilling
    if log.carried_bytes <= limit_bytes or id(log) in spilling:
        return
    spilling.add(id(log))
    try:
        while log.carried_bytes > limit_bytes:
            parts = log.first_parts(2 * _CARRIED_BYTES)
            log.note_stored(parts, await scope.compute(StoreMessages(parts=parts), Value, "store messages"))
    finally:
        spilling.remove(id(log))
