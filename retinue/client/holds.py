"""Lists holds and answers them. Listing needs only Temporal; answering needs a worker too."""

import asyncio
import logging
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError

from retinue import clock
from retinue.analytics.reads import overviews
from retinue.client.core import WORKER_WAIT_SECONDS, Core
from retinue.client.errors import UPDATE_ERRORS, explaining, refusal_in, validating
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable
from retinue.schemas.hold import (
    CLOSED,
    Answer,
    Decision,
    Hold,
    holds_in,
    task_id_of,
    unescape_hold_id,
    why_closed,
)
from retinue.schemas.values.instances import as_data
from retinue.services import Services
from retinue.temporal.rpc import describe, running

log = logging.getLogger("retinue")


class Holds(Core):
    async def holds(self, *, team: str | None = None, tenant: str | None = None) -> list[Hold]:
        """List the open holds, the oldest first. The list comes from Temporal, and may be a moment behind."""
        temporal, found = await self.services.temporal(), list[Hold]()
        with explaining():
            async for task in temporal.list_workflows(running(WORKFLOW_TYPE)):
                held = holds_in(await task.memo())
                found += [
                    hold
                    for hold in held
                    if team in (None, hold.team, *hold.under) and tenant in (None, hold.tenant)
                ]
        return sorted(found, key=lambda hold: hold.opened_at)

    async def hold(self, hold_id: str) -> Hold:
        """Return one open hold. Its `arguments` and `data_schema` are set only if a worker of its team is running."""
        return await (await HoldHandle.of(self.services, hold_id)).read()

    async def answer(self, hold_id: str, decision: Decision, *, by: str, **details: Any) -> Answer:
        """Answer a hold with `approve`, `reject`, `retry` or `resolve`, as the person `by`. This needs a worker.

        `details` takes a `note` with any decision, and the answer or result as `data` with `resolve`. With
        `approve`, it takes `arguments` that correct the tool call, or `tokens` and `usd` to add to a budget.

        If the task refuses the answer, this raises a `RetinueError` with the reason.
        """
        with validating():
            answer = Answer(hold_id=hold_id, decision=decision, by=by, **as_data(details)).within_limits()
        return await (await HoldHandle.of(self.services, hold_id)).answer(answer)


async def holds_of(task: WorkflowExecutionDescription) -> list[Hold]:
    """A workflow's open holds. A terminated one has none, although it keeps its memos."""
    return holds_in(await task.memo()) if task.status == WorkflowExecutionStatus.RUNNING else []


class HoldHandle:
    def __init__(self, services: Services, task: WorkflowHandle[Any, Any], hold_id: str) -> None:
        self._services = services
        self._task = task
        self._id = hold_id

    @classmethod
    async def of(cls, services: Services, hold_id: str) -> "HoldHandle":
        """Find a hold.

        A task's id is not accepted for it, since the task's hold may no longer be the one that was read.
        """
        temporal = await services.temporal()
        hold_id = unescape_hold_id(hold_id)
        with explaining(hold_id):
            if (task_id := task_id_of(hold_id)) and await describe(temporal, task_id):
                return cls(services, temporal.get_workflow_handle(task_id), hold_id)
            if task := await describe(temporal, hold_id):
                listed = ", ".join(f"`{hold.hold_id}`" for hold in await holds_of(task)) or "none"
                raise NotFound(f"`{hold_id}` is a task, not a hold; its open holds: {listed}")
        raise NotFound(f"there is no hold `{hold_id}`; `retinue holds` lists the open ones")

    async def read(self) -> Hold:
        """The hold in full, if a worker answers soon. Otherwise, as it is in the memo."""
        listed, whole = await self.read_both(seconds=4)
        return whole or listed

    async def read_both(self, seconds: float) -> tuple[Hold, Hold | None]:
        """The hold as it is in the memo, and in full. The second is None if no worker answers in time."""
        return await self._from_memo(), await self._from_worker(seconds)

    async def answer(self, answer: Answer) -> Answer:
        team = (await self._from_memo()).team
        # Check for a worker first. Temporal would keep an update for the next one, which could apply it after
        # we had given up.
        if await self._from_worker(seconds=WORKER_WAIT_SECONDS) is None:
            raise Unavailable(
                f"no worker serves the team `{team}`, so the answer was not taken; "
                "start one with `retinue worker PATH`, and answer again"
            )
        try:
            async with asyncio.timeout(2 * WORKER_WAIT_SECONDS):
                taken: Answer = await self._task.execute_update(
                    "answer", answer, id=uuid.uuid4().hex, result_type=Answer
                )
        except UPDATE_ERRORS as error:
            if reason := refusal_in(error):
                raise Conflict(reason) from None
            await self._from_memo()
            raise Unavailable(
                "the task did not confirm the answer, and may yet take it; look at `retinue holds`"
            ) from error
        return taken

    async def _from_memo(self) -> Hold:
        with explaining(self._task.id):
            description = await self._task.describe()
        for hold in await holds_of(description):
            if hold.hold_id == self._id:
                return hold
        if description.status == WorkflowExecutionStatus.RUNNING and (hold_now := await self._from_worker(4)):
            return hold_now
        raise await self._why_not_open()

    async def _from_worker(self, seconds: float) -> Hold | None:
        """Query the hold from its task. None if no worker answers in time."""
        give_up_at = clock.monotonic() + seconds
        waiting = asyncio.get_running_loop().call_later(5, log.info, "Waiting for a worker of the team.")
        try:
            while (left := give_up_at - clock.monotonic()) > 0:
                with suppress(RPCError, WorkflowQueryFailedError):
                    found = await self._task.query("hold", self._id, rpc_timeout=timedelta(seconds=left + 1))
                    if isinstance(found, str):
                        raise Conflict(found) if found.startswith(CLOSED) else await self._why_not_open()
                    if found is not None:
                        return Hold.model_validate(found)
                await asyncio.sleep(0.25)
        finally:
            waiting.cancel()
        return None

    async def _why_not_open(self) -> RetinueError:
        """The error that says why the hold is not open, as far as the ledger can tell."""
        remedy = "`retinue holds` lists the open ones"
        with suppress(RetinueError, TimeoutError):
            rows = await asyncio.wait_for(overviews.hold(await self._services.database(), self._id), 3)
            if not rows:
                return NotFound(f"there is no hold `{self._id}`; {remedy}")
            if rows[0]["decision"]:
                return Conflict(why_closed(rows[0]["decision"], rows[0]["decided_by"]))
        return Conflict(f"the hold `{self._id}` is not open; {remedy}")
