"""Waiting that the cancellation of a workflow does not break off, since a task winds itself down."""

import asyncio
from collections.abc import Callable
from datetime import timedelta

from temporalio import workflow


async def wait_until(
    condition: Callable[[], bool], *, timeout: timedelta | float | None = None, summary: str | None = None
) -> None:
    """As `workflow.wait_condition`.

    Under the flag that `Runner` sets, that ends every wait which has spanned the workflow's cancellation
    with `CancelledError`, whichever coroutine was cancelled.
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
