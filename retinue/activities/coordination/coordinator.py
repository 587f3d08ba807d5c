"""A worker's client for its team's coordinator, with a local copy of the breakers."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.schemas.payloads.breaker import Breaker, breaker_key
from retinue.schemas.payloads.calls import (
    AskCoordinator,
    Fault,
    FindEnded,
    FindFreeze,
    ModelCall,
    ToolReply,
    ToolRequest,
)
from retinue.schemas.payloads.coordination import (
    AGENTS_MEMO,
    COPY_SECONDS,
    TOOLS_MEMO,
    CoordinatorReply,
    CoordinatorRequest,
    Probe,
    RegisterAgents,
    breakers_in,
    coordinator_id,
)
from retinue.schemas.team_file.definition import HUMAN_ASK, Definition, top_team_of
from retinue.temporal.coordinator import consult
from retinue.temporal.rpc import NOT_ENDED, describe
from retinue.waiters import answering

_MAX_BATCH = 200
_PROBE_GRACE_SECONDS = 30


class CoordinatorClient:
    """Sends a worker's requests in batches, because Temporal lets a workflow have only ten updates in flight."""

    def __init__(self, client: Client, name: str, definition: Definition, background: Background) -> None:
        self._client = client
        self._team = name
        self._background = background
        self._queue: list[tuple[CoordinatorRequest, asyncio.Future[CoordinatorReply]]] = []
        self._sending: asyncio.Task[None] | None = None
        self._breakers: dict[str, Breaker] = {}
        self._top_teams_freezes: dict[str, Breaker] = {}
        self._copied_at = float("-inf")
        self._copying = asyncio.Lock()
        self._breaker_updates = 0
        tools = dict.fromkeys(
            tool for team in definition.family() for tool in team.tools if tool != HUMAN_ASK
        )
        self._registration = RegisterAgents(agents=list(definition.agents), tools=list(tools))
        self._registered = asyncio.Event()
        background.keep_running(self._keep_registered, "the team's coordinator")

    @activity.defn(name="consult")
    async def ask_coordinator(self, request: AskCoordinator) -> CoordinatorReply:
        async with heartbeating():
            return await self.ask(request.matter)

    @activity.defn
    async def find_ended(self, request: FindEnded) -> list[str]:
        async def has_ended(workflow_id: str) -> bool:
            found = await describe(self._client, workflow_id)
            return found is None or found.status not in NOT_ENDED

        return [workflow_id for workflow_id in request.workflow_ids if await has_ended(workflow_id)]

    @activity.defn
    async def find_freeze(self, request: FindFreeze) -> bool:
        async with heartbeating():
            await self._refresh(COPY_SECONDS)
        return self._freeze_of(request.tenant, tool=request.tool) is not None

    async def ask(self, request: CoordinatorRequest) -> CoordinatorReply:
        """Send a request, waiting out any outage of Temporal. Every kind of request is safe to repeat."""
        reply: asyncio.Future[CoordinatorReply] = asyncio.get_running_loop().create_future()
        self._queue.append((request, reply))
        if self._sending is None or self._sending.done():
            self._sending = self._background.start(self._send_all())
        return await reply

    async def blocking_breaker(self, request: ModelCall) -> Breaker | None:
        """The breaker that bars a request, if one does. A pause does not bar a fallback model."""
        await self._refresh(0 if request.troubled else COPY_SECONDS)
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

    async def refusal_of(self, request: ToolRequest) -> ToolReply | None:
        """The reply to a call that may not start, because its tool is frozen."""
        await self._refresh(COPY_SECONDS)
        if (breaker := self._freeze_of(request.tenant, tool=request.tool)) is None:
            return None
        fault = Fault(kind="permanent", message=breaker.description, may_have_acted=False)
        return ToolReply(fault=fault, barred_by=breaker)

    async def is_frozen(self, agent: str, tenant: str) -> bool:
        await self._copy_breakers(COPY_SECONDS)
        return self._freeze_of(tenant, agent=agent) is not None

    def has_failures(self, request: ModelCall) -> bool:
        return breaker_key(request.agent, request.tenant) in self._breakers

    def _freeze_of(self, tenant: str, *, agent: str = "", tool: str = "") -> Breaker | None:
        keys = [breaker_key(agent, whose, tool) for whose in (None, tenant)]
        breakers = (known.get(key) for known in (self._breakers, self._top_teams_freezes) for key in keys)
        return next((breaker for breaker in breakers if breaker and breaker.frozen), None)

    async def _keep_registered(self) -> None:
        """Register, and again whenever somebody has ended the coordinator. That starts the next one."""
        while True:
            await self.ask(self._registration)
            self._registered.set()
            with suppress(WorkflowFailureError, RPCError):
                await self._client.get_workflow_handle(coordinator_id(self._team)).result()
            await asyncio.sleep(1)

    async def _refresh(self, older_than: float) -> None:
        await self._registered.wait()
        await self._copy_breakers(older_than)
        if clock.monotonic() - self._copied_at > COPY_SECONDS / 4:
            # Refresh the copy early, so that the next call does not wait for it.
            self._background.start(self._copy_breakers(COPY_SECONDS / 4))

    async def _copy_breakers(self, older_than: float) -> None:
        asked_at = clock.monotonic()
        if asked_at - self._copied_at <= older_than:
            return
        async with self._copying:
            if asked_at - self._copied_at <= older_than:
                return
            began, updates = clock.monotonic(), self._breaker_updates
            with suppress(RPCError):
                memos = await self._memos_of(self._team)
                # A reply that arrived in the meantime may be newer than this copy. So may the copy before, if a
                # new coordinator has yet to read the ledger.
                is_ready = AGENTS_MEMO in memos or TOOLS_MEMO in memos
                newer = self._breakers if updates != self._breaker_updates or not is_ready else {}
                self._breakers = {breaker.key: breaker for breaker in breakers_in(memos)} | newer
            await self._copy_top_teams_freezes()
            self._copied_at = began

    async def _copy_top_teams_freezes(self) -> None:
        """An operator who stops a team's tool means its sub-teams' calls of that tool too."""
        if (top := top_team_of(self._team)) != self._team:
            with suppress(RPCError):
                self._top_teams_freezes = {
                    breaker.key: breaker.model_copy(update={"is_inherited": True})
                    for breaker in breakers_in(await self._memos_of(top))
                    if breaker.tool
                }

    async def _memos_of(self, team: str) -> Mapping[str, Any]:
        coordinator = self._client.get_workflow_handle(coordinator_id(team))
        return await (await coordinator.describe(rpc_timeout=timedelta(seconds=2))).memo()

    async def _send_all(self) -> None:
        while self._queue:
            batch, self._queue = self._queue[:_MAX_BATCH], self._queue[_MAX_BATCH:]
            with answering([future for _, future in batch], "requests to the team's coordinator"):
                replies = await self._send([request for request, _ in batch])
                for (_, future), reply in zip(batch, replies, strict=True):
                    if reply.breaker is not None:
                        self._note(reply.breaker)
                    if not future.done():
                        future.set_result(reply)

    def _note(self, breaker: Breaker) -> None:
        self._breaker_updates += 1
        self._breakers[breaker.key] = breaker
        if breaker.is_clean:
            del self._breakers[breaker.key]

    async def _send(self, requests: list[CoordinatorRequest]) -> list[CoordinatorReply]:
        return await keep_trying(
            lambda: consult(self._client, self._team, requests), waiting_to="reach the team's coordinator"
        )
