"""Keeps the messages that a task carries within a payload.

A worker stores most messages during a model call, and the task does not wait for that. This is for those
that pile up all the same: in an outage of ClickHouse, or in a round of many large results.
"""

from retinue.schemas.computations import StoreMessages
from retinue.schemas.history import Log
from retinue.schemas.limits import KIB
from retinue.schemas.value import Value
from retinue.workflows.state.scope import Scope

_CARRIED_BYTES = 256 * KIB


async def spill(scope: Scope, log: Log, limit_bytes: int = _CARRIED_BYTES) -> None:
    """Others may append to the log meanwhile."""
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
