"""A wait that survives the workflow's cancellation, since a cancelled task still has to wind itself down."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import FailureError


async def wait_until(
    condition: Callable[[], bool], *, timeout: timedelta | float | None = None, summary: str | None = None
) -> None:
    """Like `workflow.wait_condition`, but the workflow's cancellation does not raise here.

    Under the flag that `Runner` sets, `wait_condition` ends every wait that has spanned the workflow's
    cancellation with `CancelledError`, whichever coroutine was cancelled.
    """
    coroutine, was_met = asyncio.current_task(), False
    assert coroutine is not None
    cancellations = coroutine.cancelling()

    def is_met() -> bool:
        nonlocal was_met
        return (was_met := condition())

    try:
        await workflow.wait_condition(is_met, timeout=timeout, timeout_summary=summary)  # noqa: TID251
    except asyncio.CancelledError:
        if coroutine.cancelling() > cancellations:
            raise
        if not was_met:
            raise TimeoutError from None


async def nudge(workflow_id: str) -> None:
    """Tell a task that waits for its turn to ask the coordinator again. The task may have ended."""
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(workflow_id).signal("nudge")
