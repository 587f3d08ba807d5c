"""Sends a signal to a task."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio.client import (
    WorkflowExecutionStatus,
    WorkflowHandle,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError

from retinue.client.core import WORKER_WAIT_SECONDS
from retinue.client.errors import UPDATE_ERRORS, explaining, refusal_in
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable
from retinue.schemas.signal import Signal, SignalReceipt


async def send_signal(task: WorkflowHandle[Any, Any], signal: Signal) -> SignalReceipt:
    try:
        return await _send(task, signal)
    except Conflict:
        # A sender who tries again must not get an error because its first try has ended the task.
        with suppress(RPCError, WorkflowQueryFailedError):
            if await task.query("has_had", signal, rpc_timeout=timedelta(seconds=4)):
                return SignalReceipt(duplicate=True)
        raise


async def _send(task: WorkflowHandle[Any, Any], signal: Signal) -> SignalReceipt:
    await _check_running(task)
    try:
        async with asyncio.timeout(WORKER_WAIT_SECONDS):
            receipt: SignalReceipt = await task.execute_update(
                "signal",
                signal,
                id=uuid.uuid4().hex,
                result_type=SignalReceipt,
                rpc_timeout=timedelta(seconds=WORKER_WAIT_SECONDS),
            )
    except UPDATE_ERRORS as error:
        await _check_running(task)
        if reason := refusal_in(error):
            raise RetinueError(reason) from None
        raise Unavailable(
            "no worker has confirmed the signal; start one with `retinue worker PATH`, and send it again. "
            "The task ignores a repeat"
        ) from error
    return receipt


async def _check_running(task: WorkflowHandle[Any, Any]) -> None:
    with explaining(task.id):
        description = await task.describe()
    if description.workflow_type != WORKFLOW_TYPE:
        raise NotFound(f"`{task.id}` is not a task; `retinue tasks` lists the tasks")
    if description.status != WorkflowExecutionStatus.RUNNING:
        raise Conflict(f"the task `{task.id}` has ended, so it takes no signal")
