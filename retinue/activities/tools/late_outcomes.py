"""Signals the outcome of a slow write to its task, which may have given up on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from temporalio.client import Client
from temporalio.service import RPCError

from retinue import clock
from retinue.schemas.payloads.calls import LateOutcome, ToolReply, ToolRequest
from retinue.temporal.rpc import AWAY

# Half the heartbeat timeout. An outcome that could reach Temporal within this time was not lost.
_IN_TIME_SECONDS = 4

log = logging.getLogger("retinue")


async def report_if_late(
    client: Client, workflow_id: str, request: ToolRequest, outcome: Awaitable[ToolReply]
) -> None:
    """Signal the outcome if it came late.

    A worker is not told when Temporal refuses a result, so it goes by the clock.
    """
    started = clock.monotonic()
    reply = await outcome
    latency_ms = round((clock.monotonic() - started) * 1000)
    await _send_when_reachable(client.service_client.check_health)
    if clock.monotonic() - started < min(_IN_TIME_SECONDS, 0.9 * request.timeout):
        return
    late = LateOutcome(
        attempt_id=request.attempt_id, reply=reply.model_copy(update={"latency_ms": latency_ms})
    )
    delivered = await _send_when_reachable(
        lambda: client.get_workflow_handle(workflow_id).signal("late_outcome", late)
    )
    if not delivered and latency_ms > request.timeout * 1000:
        ending = "failed" if reply.fault else "succeeded"
        log.warning("`%s` %s after its task, `%s`, had ended.", request.tool, ending, request.trace_id)


async def _send_when_reachable(request: Callable[[], Awaitable[object]]) -> bool:
    while True:
        try:
            await request()
        except RPCError as error:
            if error.status not in AWAY:
                return False
            await asyncio.sleep(1)
        else:
            return True
