"""Keeps what a team's tasks share: breakers, budgets, provider caps and queues.

Each team has one such workflow, which never ends by itself. Its workflow type is `Steward`.
"""

import asyncio
import base64
import zlib
from collections import deque
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Literal, Self, get_args

from pydantic import Field
from temporalio import workflow
from temporalio.exceptions import ActivityError

from retinue.schemas.base import Mutable
from retinue.schemas.ledger.event import Event, EventKind
from retinue.schemas.ledger.facts import Facts, Ordered, RecoveryFacts, ToppedUp
from retinue.schemas.payloads.breaker import Breaker, breaker_key
from retinue.schemas.payloads.calls import FindEnded, ReadLedger, ReadPreviousRun
from retinue.schemas.payloads.coordination import (
    AGENTS_MEMO,
    BREAKER_MEMO,
    COORDINATOR_TYPE,
    PREVIOUS_RUN_MEMO,
    TOOLS_MEMO,
    Claim,
    CoordinatorReply,
    CoordinatorRequest,
    Handover,
    Lease,
    Order,
    Probe,
    Queue,
    Recovered,
    RegisterAgents,
    Report,
    breakers_in,
    coordinator_id,
)
from retinue.schemas.team_file.budget import Period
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
_MOST_TOOLS = 1000
_SWEEP_SECONDS = 5
_EVENTS_HANDED_OVER = 20
# How long all requests wait for the ledger. After that, only leases do.
_LEDGER_SECONDS = 5
_READING_SECONDS = 600
# A worker that takes the coordinator over has to replay its history within one workflow task of 10 s, and is then
# replaying every task too. Temporal would suggest continue-as-new only at 4,096 events.
_LONG_EVENTS = 400


class CoordinatorState(Mutable):
    format: Literal[1] = 1
    agents: list[str] = Field(default_factory=list)
    tools: list[str] = Field(default_factory=list)
    """Of all the workers so far, since tasks may still call a tool that the newest worker lacks."""
    breakers: dict[str, Breaker] = Field(default_factory=dict)
    accounts: TeamBudgets = Field(default_factory=TeamBudgets)
    turnstiles: dict[str, RateLimiter] = Field(default_factory=dict)
    queues: dict[str, list[str]] = Field(default_factory=dict)
    """For each value of `exclusive`, the workflow whose turn it is, and then those that wait."""

    @classmethod
    def unpack(cls, packed: str) -> Self:
        return cls.model_validate_json(zlib.decompress(base64.b64decode(packed)) if packed else "{}")

    def pack(self) -> str:
        return base64.b64encode(zlib.compress(self.model_dump_json(exclude_defaults=True).encode())).decode()

    def memos(self) -> dict[str, Any]:
        breakers = {BREAKER_MEMO + key: breaker for key, breaker in self.breakers.items()}
        return {**breakers, AGENTS_MEMO: self.agents, TOOLS_MEMO: self.tools}


@workflow.defn(name=COORDINATOR_TYPE, sandboxed=False)
class TeamCoordinator:
    """Serves a team's tasks and workers. Once it has started no handler awaits, so requests are atomic."""

    @workflow.init
    def __init__(self, packed: str) -> None:
        self._state = CoordinatorState.unpack(packed)
        self._is_starting = not packed and workflow.patched("recovers")
        self._newest_events = deque[Event](maxlen=_EVENTS_HANDED_OVER)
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
        has_short_runs = workflow.patched("short-runs")

        def is_long() -> bool:
            info = workflow.info()
            return info.is_continue_as_new_suggested() or (
                has_short_runs and info.get_current_history_length() > _LONG_EVENTS
            )

        recording = asyncio.create_task(EventOutbox(self._chain, Scheduler(urgent=False)).work(until=is_long))
        if self._is_starting:
            await self._take_over()
        if (before := self._state.accounts.unknown_before) is not None:
            reading = asyncio.create_task(self._read_ledger(before))
            if self._is_starting:
                with suppress(TimeoutError):
                    await wait_until(reading.done, timeout=_LEDGER_SECONDS)
        self._is_starting = False
        while not is_long():
            await wait_until(lambda: self._needs_sweep or is_long())
            if self._needs_sweep:
                await self._sweep()
                with suppress(TimeoutError):
                    await wait_until(is_long, timeout=_SWEEP_SECONDS)
        await recording
        while True:
            await EventOutbox(self._chain, Scheduler(urgent=False)).flush()
            await wait_until(lambda: not self._nudging and workflow.all_handlers_finished())
            if not self._chain.outbox:
                workflow.continue_as_new(self._state.pack(), memo=self._state.memos())

    @workflow.query
    def handover(self) -> Handover:
        return Handover(packed=self._state.pack(), events=list(self._newest_events))

    @workflow.update
    async def consult(self, matters: list[CoordinatorRequest]) -> list[CoordinatorReply]:
        await self._await_start()
        replies = [self._handle(matter) for matter in matters]
        if any(isinstance(matter, Lease) for matter in matters):
            self._nudge_waiters()
        return replies

    @workflow.signal
    async def order(self, order: Order) -> None:
        await self._await_start()
        facts = Ordered(
            action=order.action,
            agent=order.agent,
            tenant=order.tenant,
            by=order.by,
            note=order.note,
            last=True,
        )
        if order.tool:
            facts["tool"] = order.tool
        self._record("order", facts, agent=order.agent)
        if order.action == "freeze":
            self._save_breaker(order.breaker)
            return
        for breaker in list(self._state.breakers.values()):
            if order.covers(breaker):
                self._save_breaker(breaker.cleared())

    async def _await_start(self) -> None:
        if self._is_starting:
            await wait_until(lambda: not self._is_starting)

    async def _take_over(self) -> None:
        """Take the state of the coordinator before this one. If that cannot be had, the ledger is to be read."""
        memos, handover = dict(workflow.memo()), Handover()
        if run_id := memos.get(PREVIOUS_RUN_MEMO):
            handover = await Scheduler(urgent=True).execute(
                ReadPreviousRun(run_id=run_id), Handover, seconds=_READING_SECONDS, cancel_when=lambda: False
            )
        if handover.packed:
            self._state = CoordinatorState.unpack(handover.packed)
            self._chain.outbox += handover.events
            self._newest_events += handover.events
            self._record_recovery("temporal")
        else:
            self._state = CoordinatorState(
                agents=memos.get(AGENTS_MEMO, []),
                tools=memos.get(TOOLS_MEMO, []),
                breakers={breaker.key: breaker for breaker in breakers_in(memos)},
                accounts=TeamBudgets(unknown_before=workflow.now()),
            )
        if run_id:
            workflow.upsert_memo(dict.fromkeys(memos) | self._state.memos())

    async def _read_ledger(self, before: datetime) -> None:
        found = await Scheduler(urgent=True).execute(
            ReadLedger(before=before), Recovered, seconds=_READING_SECONDS, cancel_when=lambda: False
        )
        self._state.accounts.recover(found)
        for breaker in found.freezes:
            self._save_breaker(breaker)
        if any(found.spent.values()) or found.top_ups or found.freezes:
            self._record_recovery("ledger")
        self._nudge_waiters()

    def _record_recovery(self, source: Literal["temporal", "ledger"]) -> None:
        budgets, today = self._state.accounts, workflow.now().date()
        facts = RecoveryFacts(
            source=source,
            spent={period: budgets.spent_in(period, today).model_dump() for period in get_args(Period)},
            leases=len(budgets.holdings),
            top_ups=len({hold_id for account in budgets.accounts.values() for hold_id in account.top_ups}),
            freezes=sum(breaker.frozen for breaker in self._state.breakers.values()),
            last=True,
        )
        self._record("recovery", facts)

    def _record_top_ups(self, asked: Lease) -> None:
        for hold_id, amount in asked.top_ups.items():
            if (names := self._state.accounts.raised_by(hold_id)) and workflow.patched(f"top-up-{hold_id}"):
                facts = ToppedUp(
                    hold_id=hold_id, accounts=names, tokens=amount.tokens, usd=amount.usd, last=True
                )
                self._record("top_up", facts)

    def _record(self, kind: EventKind, facts: Facts, agent: str = "") -> None:
        # This workflow never ends, so each event is a whole chain.
        self._chain.chain_id, self._chain.seq, self._chain.head = str(workflow.uuid4()), 0, ""
        self._newest_events.append(self._chain.append(kind, workflow.now(), facts, agent=agent))

    def _handle(self, matter: CoordinatorRequest) -> CoordinatorReply:
        state, now = self._state, workflow.now()
        match matter:
            case RegisterAgents():
                if matter.agents != state.agents:
                    state.agents = matter.agents
                    workflow.upsert_memo({AGENTS_MEMO: matter.agents})
                if (new := [it for it in matter.tools if it not in state.tools]) and workflow.patched(
                    "tools"
                ):
                    state.tools = [*state.tools, *new][-_MOST_TOOLS:]
                    workflow.upsert_memo({TOOLS_MEMO: state.tools})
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
                self._record_top_ups(matter)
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
            self._save_breaker(least.cleared())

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
