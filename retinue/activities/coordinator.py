"""A worker's line to its team's steward."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
)
from temporalio.service import RPCError

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.schemas.payloads.breaker import Breaker, breaker_key
from retinue.schemas.payloads.calls import AskCoordinator, FindEnded, ModelCall
from retinue.schemas.payloads.coordination import (
    COORDINATOR_TYPE,
    COPY_SECONDS,
    CoordinatorReply,
    CoordinatorRequest,
    Probe,
    RegisterAgents,
    breakers_in,
    coordinator_id,
)
from retinue.schemas.team_file.definition import Definition, task_queue
from retinue.temporal.rpc import describe, update_with_start

_MOST_MATTERS = 200
_TRIAL_GRACE_SECONDS = 30
_GOING_ON = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class CoordinatorClient:
    """Temporal lets a workflow have ten updates in flight, so all of a worker's matters share one."""

    def __init__(self, client: Client, name: str, definition: Definition, background: Background) -> None:
        self._client = client
        self._team = name
        self._background = background
        self._queue: list[tuple[CoordinatorRequest, asyncio.Future[CoordinatorReply]]] = []
        self._sending: asyncio.Task[None] | None = None
        self._breakers: dict[str, Breaker] = {}
        self._copied_at = float("-inf")
        self._copying = asyncio.Lock()
        self._rulings = 0
        roll = RegisterAgents(agents=list(definition.agents))
        self._rolled = background.start(self.ask(roll)) if roll.agents else None

    @activity.defn
    async def consult(self, request: AskCoordinator) -> CoordinatorReply:
        async with heartbeating():
            return await self.ask(request.matter)

    @activity.defn
    async def find_ended(self, request: FindEnded) -> list[str]:
        async def has_ended(workflow_id: str) -> bool:
            found = await describe(self._client, workflow_id)
            return found is None or found.status not in _GOING_ON

        return [workflow_id for workflow_id in request.workflow_ids if await has_ended(workflow_id)]

    async def ask(self, matter: CoordinatorRequest) -> CoordinatorReply:
        """Waits out an outage of Temporal. Each kind of matter is safe to repeat."""
        ruling: asyncio.Future[CoordinatorReply] = asyncio.get_running_loop().create_future()
        self._queue.append((matter, ruling))
        if self._sending is None or self._sending.done():
            self._sending = self._background.start(self._send_all())
        return await ruling

    async def breaker_against(self, request: ModelCall) -> Breaker | None:
        """The breaker that bars a request, if one does. A pause does not bar a fallback model."""
        if self._rolled is not None:
            await asyncio.shield(self._rolled)
        await self._copy_breakers(0 if request.troubled else COPY_SECONDS)
        if clock.monotonic() - self._copied_at > COPY_SECONDS / 4:
            # Ahead of need, so that the next call does not wait for it.
            self._background.start(self._copy_breakers(COPY_SECONDS / 4))
        for tenant in (None, request.tenant):
            breaker = self._breakers.get(breaker_key(request.agent, tenant))
            if breaker is None or (request.is_fallback and not breaker.frozen):
                continue
            if breaker.probe_is_due(request.caller, clock.now()):
                seconds = request.timeout + _TRIAL_GRACE_SECONDS
                probe = Probe(
                    agent=request.agent, tenant=request.tenant, caller=request.caller, seconds=seconds
                )
                breaker = (await self.ask(probe)).breaker
                assert breaker is not None
            if breaker.frozen or (breaker.state == "paused" and breaker.probe != request.caller):
                return breaker
        return None

    async def is_frozen(self, agent: str, tenant: str) -> bool:
        await self._copy_breakers(COPY_SECONDS)
        return any(
            (it := self._breakers.get(breaker_key(agent, whose))) and it.frozen for whose in (None, tenant)
        )

    def counts_against(self, request: ModelCall) -> bool:
        return breaker_key(request.agent, request.tenant) in self._breakers

    async def _copy_breakers(self, older_than: float) -> None:
        asked_at = clock.monotonic()
        if asked_at - self._copied_at <= older_than:
            return
        async with self._copying:
            if asked_at - self._copied_at <= older_than:
                return
            began, rulings = clock.monotonic(), self._rulings
            with suppress(RPCError):
                steward = self._client.get_workflow_handle(coordinator_id(self._team))
                memos = await (await steward.describe(rpc_timeout=timedelta(seconds=2))).memo()
                # A ruling that came in the meantime may be newer than this copy.
                newer = self._breakers if rulings != self._rulings else {}
                self._breakers = {breaker.key: breaker for breaker in breakers_in(memos)} | newer
            self._copied_at = began

    async def _send_all(self) -> None:
        while self._queue:
            batch, self._queue = self._queue[:_MOST_MATTERS], self._queue[_MOST_MATTERS:]
            for (_, future), ruling in zip(batch, await self._send([it for it, _ in batch]), strict=True):
                if (breaker := ruling.breaker) is not None:
                    self._rulings += 1
                    self._breakers[breaker.key] = breaker
                    if breaker.is_clean:
                        del self._breakers[breaker.key]
                if not future.done():
                    future.set_result(ruling)

    async def _send(self, matters: list[CoordinatorRequest]) -> list[CoordinatorReply]:
        place = {"id": coordinator_id(self._team), "task_queue": task_queue(self._team)}
        rulings: list[CoordinatorReply] = await keep_trying(
            lambda: update_with_start(
                self._client, "consult", matters, list[CoordinatorReply], (COORDINATOR_TYPE, ""), **place
            ),
            waiting_to="reach the team's steward",
        )
        return rulings
