"""Keeps what a team's tasks share: breakers, budgets, provider caps and queues.

Each team has one such workflow, which never ends. Its workflow type is `Steward`.
"""

import asyncio
import base64
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal

from pydantic import Field
from temporalio import workflow
from temporalio.exceptions import ActivityError

from retinue.schemas.base import Mutable
from retinue.schemas.errors import clip
from retinue.schemas.facts import Ordered
from retinue.schemas.payloads.breaker import Breaker, breaker_key
from retinue.schemas.payloads.calls import FindEnded
from retinue.schemas.payloads.coordination import (
    AGENTS_MEMO,
    BREAKER_MEMO,
    COORDINATOR_TYPE,
    Claim,
    CoordinatorReply,
    CoordinatorRequest,
    Lease,
    Order,
    Probe,
    Queue,
    RegisterAgents,
    Report,
    coordinator_id,
)
from retinue.workflows.policy.breaker import record_outcome, start_probe
from retinue.workflows.policy.rate_limiter import RateLimiter
from retinue.workflows.policy.team_budgets import TeamBudgets
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.runtime.event_outbox import EventOutbox
from retinue.workflows.runtime.scheduler import ONCE, Scheduler
from retinue.workflows.runtime.waiting import nudge, wait_until

# Temporal caps a workflow's memos at 2 MiB.
_MOST_BREAKERS = 1000
_MOST_QUEUED = 20_000
_SWEEP_SECONDS = 5


class CoordinatorState(Mutable):
    format: Literal[1] = 1
    agents: list[str] = Field(default_factory=list)
    breakers: dict[str, Breaker] = Field(default_factory=dict)
    accounts: TeamBudgets = Field(default_factory=TeamBudgets)
    turnstiles: dict[str, RateLimiter] = Field(default_factory=dict)
    queues: dict[str, list[str]] = Field(default_factory=dict)
    """For each value of `exclusive`, the workflow whose turn it is, and then those that wait."""


@workflow.defn(name=COORDINATOR_TYPE, sandboxed=False)
class TeamCoordinator:
    """Serves a team's tasks and workers. No handler awaits, so requests are atomic and handled in order."""

    @workflow.init
    def __init__(self, packed: str) -> None:
        self._state = CoordinatorState.model_validate_json(
            zlib.decompress(base64.b64decode(packed)) if packed else "{}"
        )
        self._needs_sweep = False
        self._nudging: set[asyncio.Task[None]] = set()
        info = workflow.info()
        self._chain = Chain(
            trace_id=info.workflow_id,
            task_id=info.workflow_id,
            team=info.workflow_id.removeprefix(coordinator_id("")),
            tenant="",
            chain_id="",
            secret="",
        )

    @workflow.run
    async def run(self, packed: str) -> None:
        def is_long() -> bool:
            return workflow.info().is_continue_as_new_suggested()

        recording = asyncio.create_task(EventOutbox(self._chain, Scheduler(urgent=False)).work(until=is_long))
        while not is_long():
            await wait_until(lambda: self._needs_sweep or is_long())
            if self._needs_sweep:
                await self._sweep()
                with suppress(TimeoutError):
                    await wait_until(is_long, timeout=_SWEEP_SECONDS)
        await recording
        await EventOutbox(self._chain, Scheduler(urgent=False)).flush()
        await wait_until(lambda: not self._nudging)
        state = self._state
        memos: dict[str, Any] = {BREAKER_MEMO + key: breaker for key, breaker in state.breakers.items()}
        packed = base64.b64encode(
            zlib.compress(state.model_dump_json(exclude_defaults=True).encode())
        ).decode()
        workflow.continue_as_new(packed, memo=memos | {AGENTS_MEMO: state.agents})

    @workflow.update
    def consult(self, matters: list[CoordinatorRequest]) -> list[CoordinatorReply]:
        replies = [self._handle(matter) for matter in matters]
        if any(isinstance(matter, Lease) for matter in matters):
            self._nudge_waiters()
        return replies

    @workflow.signal
    def order(self, order: Order) -> None:
        # This workflow never ends, so each order is a whole chain.
        self._chain.chain_id, self._chain.seq, self._chain.head = str(workflow.uuid4()), 0, ""
        facts = Ordered(
            action=order.action,
            agent=order.agent,
            tenant=order.tenant,
            by=order.by,
            note=order.note,
            last=True,
        )
        self._chain.append("order", workflow.now(), facts, agent=order.agent)
        if order.action == "freeze":
            reason = ": ".join(filter(None, [f"{order.by} froze it", order.note]))
            self._save_breaker(
                Breaker(agent=order.agent, tenant=order.tenant, frozen=True, reason=clip(reason, 300))
            )
            return
        for breaker in list(self._state.breakers.values()):
            if order.covers(breaker):
                self._save_breaker(Breaker(agent=breaker.agent, tenant=breaker.tenant))

    def _handle(self, matter: CoordinatorRequest) -> CoordinatorReply:
        state, now = self._state, workflow.now()
        match matter:
            case RegisterAgents():
                if matter.agents != state.agents:
                    state.agents = matter.agents
                    workflow.upsert_memo({AGENTS_MEMO: matter.agents})
                return CoordinatorReply()
            case Report() | Probe():
                known = state.breakers.get(breaker_key(matter.agent, matter.tenant))
                breaker = (known or Breaker(agent=matter.agent, tenant=matter.tenant)).model_copy(deep=True)
                if isinstance(matter, Probe):
                    start_probe(breaker, matter.caller, matter.seconds, now)
                else:
                    record_outcome(
                        breaker,
                        matter.caller,
                        matter.attempt,
                        matter.health,
                        matter.said,
                        matter.settings,
                        now,
                    )
                self._save_breaker(breaker)
                return CoordinatorReply(breaker=breaker)
            case Claim():
                limiter = state.turnstiles.setdefault(matter.name, RateLimiter())
                return CoordinatorReply(admitted=limiter.admit(matter, now.timestamp()))
            case Lease():
                self._forfeit_superseded(matter)
                new_day = state.accounts.today not in (None, now.date())
                leased = state.accounts.lease(matter, now.date())
                must_wait = bool(matter.need) and leased.held == matter.in_flight and not leased.shortfall
                self._needs_sweep |= must_wait or new_day
                return CoordinatorReply(leased=leased)
            case Queue():
                first = self._queue(matter)
                self._needs_sweep |= not matter.leave and first != matter.workflow_id
                return CoordinatorReply(first=first)

    def _forfeit_superseded(self, asked: Lease) -> None:
        """No sweep would clear the lease of a run before a reset, since its workflow is still running."""
        accounts = self._state.accounts
        for holder in accounts.superseded_by(asked):
            # The SDK remembers its first answer for a patch's id, so each request asks under an id of its own.
            if workflow.patched(f"forfeit-for-{asked.holder}-{asked.number}"):
                accounts.forfeit(holder)

    def _queue(self, matter: Queue) -> str | None:
        queues = self._state.queues
        queue = queues.get(matter.key, [])
        if matter.leave:
            queue = [it for it in queue if it != matter.workflow_id]
        elif matter.workflow_id not in queue:
            if sum(map(len, queues.values())) >= _MOST_QUEUED:
                return None
            queue.append(matter.workflow_id)
        queues[matter.key] = queue
        if not queue:
            del queues[matter.key]
        return queue[0] if queue else None

    def _save_breaker(self, breaker: Breaker) -> None:
        breakers = self._state.breakers
        known = breakers.pop(breaker.key, None)
        kept = None if breaker.is_clean else breaker
        if kept is not None:
            breakers[breaker.key] = kept
        if kept != known:
            workflow.upsert_memo({BREAKER_MEMO + breaker.key: kept})
        if len(breakers) > _MOST_BREAKERS:
            least = min(breakers.values(), key=lambda it: (it.frozen, it.tenant is None, it.state != "ok"))
            self._save_breaker(Breaker(agent=least.agent, tenant=least.tenant))

    async def _sweep(self) -> None:
        """Clear the leases and queue places of ended tasks, since a terminated task cannot do that itself."""
        self._needs_sweep = False
        holders = {holder: holding.workflow_id for holder, holding in self._state.accounts.holdings.items()}
        heads = [(key, it) for key, queue in self._state.queues.items() for it in queue[:10]]
        request = FindEnded(workflow_ids=sorted({*holders.values(), *(it for _, it in heads)})[:5000])
        with suppress(ActivityError):
            ended = await workflow.execute_activity(
                request.activity,
                request,
                result_type=set[str],
                start_to_close_timeout=timedelta(seconds=60),
                retry_policy=ONCE,
                summary="look for tasks that have vanished",
            )
            for holder, workflow_id in holders.items():
                if workflow_id in ended:
                    self._state.accounts.forfeit(holder)
            for key, workflow_id in heads:
                if workflow_id in ended:
                    self._queue(Queue(key=key, workflow_id=workflow_id, leave=True))
            self._nudge_waiters()

    def _nudge_waiters(self) -> None:
        for workflow_id in self._state.accounts.release_waiters():
            self._nudging.add(nudging := asyncio.create_task(nudge(workflow_id)))
            nudging.add_done_callback(self._nudging.discard)
