"""A worker's client for its team's coordinator, with a local copy of the breakers."""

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

_MAX_BATCH = 200
_PROBE_GRACE_SECONDS = 30
_NOT_ENDED = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class CoordinatorClient:
    """Sends a worker's requests in batches, because Temporal lets a workflow have only ten updates in flight."""

    def __init__(self, client: Client, name: str, definition: Definition, background: Background) -> None:
        self._client = client
        self._team = name
        self._background = background
        self._queue: list[tuple[CoordinatorRequest, asyncio.Future[CoordinatorReply]]] = []
        self._sending: asyncio.Task[None] | None = None
        self._breakers: dict[str, Breaker] = {}
        self._copied_at = float("-inf")
        self._copying = asyncio.Lock()
        self._breaker_updates = 0
        registration = RegisterAgents(agents=list(definition.agents))
        self._registered = background.start(self.ask(registration)) if registration.agents else None

    @activity.defn(name="consult")
    async def ask_coordinator(self, request: AskCoordinator) -> CoordinatorReply:
        async with heartbeating():
            return await self.ask(request.matter)

    @activity.defn
    async def find_ended(self, request: FindEnded) -> list[str]:
        async def has_ended(workflow_id: str) -> bool:
            found = await describe(self._client, workflow_id)
            return found is None or found.status not in _NOT_ENDED

        return [workflow_id for workflow_id in request.workflow_ids if await has_ended(workflow_id)]

    async def ask(self, request: CoordinatorRequest) -> CoordinatorReply:
        """Send a request, waiting out any outage of Temporal. Every kind of request is safe to repeat."""
        reply: asyncio.Future[CoordinatorReply] = asyncio.get_running_loop().create_future()
        self._queue.append((request, reply))
        if self._sending is None or self._sending.done():
            self._sending = self._background.start(self._send_all())
        return await reply

    async def blocking_breaker(self, request: ModelCall) -> Breaker | None:
        """The breaker that bars a request, if one does. A pause does not bar a fallback model."""
        if self._registered is not None:
            await asyncio.shield(self._registered)
        await self._copy_breakers(0 if request.troubled else COPY_SECONDS)
        if clock.monotonic() - self._copied_at > COPY_SECONDS / 4:
            # Refresh the copy early, so that the next call does not wait for it.
            self._background.start(self._copy_breakers(COPY_SECONDS / 4))
        for tenant in (None, request.tenant):
            breaker = self._breakers.get(breaker_key(request.agent, tenant))
            if breaker is None or (request.is_fallback and not breaker.frozen):
                continue
            if breaker.probe_is_due(request.caller, clock.now()):
                seconds = request.timeout + _PROBE_GRACE_SECONDS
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
            (breaker := self._breakers.get(breaker_key(agent, whose))) and breaker.frozen
            for whose in (None, tenant)
        )

    def has_failures(self, request: ModelCall) -> bool:
        return breaker_key(request.agent, request.tenant) in self._breakers

    async def _copy_breakers(self, older_than: float) -> None:
        asked_at = clock.monotonic()
        if asked_at - self._copied_at <= older_than:
            return
        async with self._copying:
            if asked_at - self._copied_at <= older_than:
                return
            began, updates = clock.monotonic(), self._breaker_updates
            with suppress(RPCError):
                coordinator = self._client.get_workflow_handle(coordinator_id(self._team))
                memos = await (await coordinator.describe(rpc_timeout=timedelta(seconds=2))).memo()
                # A reply that arrived in the meantime may be newer than this copy.
                newer = self._breakers if updates != self._breaker_updates else {}
                self._breakers = {breaker.key: breaker for breaker in breakers_in(memos)} | newer
            self._copied_at = began

    async def _send_all(self) -> None:
        while self._queue:
            batch, self._queue = self._queue[:_MAX_BATCH], self._queue[_MAX_BATCH:]
            for (_, future), reply in zip(
                batch, await self._send([request for request, _ in batch]), strict=True
            ):
                if (breaker := reply.breaker) is not None:
                    self._breaker_updates += 1
                    self._breakers[breaker.key] = breaker
                    if breaker.is_clean:
                        del self._breakers[breaker.key]
                if not future.done():
                    future.set_result(reply)

    async def _send(self, requests: list[CoordinatorRequest]) -> list[CoordinatorReply]:
        place = {"id": coordinator_id(self._team), "task_queue": task_queue(self._team)}
        replies: list[CoordinatorReply] = await keep_trying(
            lambda: update_with_start(
                self._client, "consult", requests, list[CoordinatorReply], (COORDINATOR_TYPE, ""), **place
            ),
            waiting_to="reach the team's coordinator",
        )
        return replies
