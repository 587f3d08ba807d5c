"""Works out the events that a terminated workflow had no chance to deliver, and ends its chain."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from temporalio import workflow
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
    WorkflowInstance,
    WorkflowInstanceDetails,
)

from retinue.audit.histories import RunHistory
from retinue.schemas.envelope import WORKFLOW_TYPE, Envelope, Error, Meta
from retinue.schemas.errors import RetinueError
from retinue.schemas.ledger.event import Event
from retinue.schemas.ledger.facts import HoldClosed
from retinue.temporal.build import BUILD_ID
from retinue.workflows.holds.holds import ENGINE
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.task import Task

_DEADLOCK = "TMPRL1101"


async def owed_by(run: RunHistory, family: Sequence[RunHistory]) -> list[Event]:
    """The same for whoever works it out, so two that do so at once insert the same rows."""
    own = [it for it in family if it.history.workflow_id == run.history.workflow_id]
    known = {key: event for it in own for key, event in it.events.items()}
    owed = [event for key, event in run.events.items() if key not in run.confirmed]
    if run.workflow_type == "Delivery":
        return owed
    state = await _last_state(run) if run.workflow_type == WORKFLOW_TYPE else None
    chain = state.chain if state else _chain_after(list((run.events or known).values()))
    if chain is None or any(
        it.is_seal and it.chain_id == chain.chain_id for it in [*known.values(), *chain.outbox]
    ):
        return owed + (chain.outbox if chain else [])
    _close(chain, state, run, run.history.events[-1].event_time.ToDatetime(UTC))
    return owed + chain.outbox


def _chain_after(events: list[Event]) -> Chain | None:
    if not events:
        return None
    last = max(events, key=lambda event: (event.at, event.seq))
    ids = last.model_dump(include={"trace_id", "task_id", "team", "tenant", "chain_id", "seq"})
    return Chain(**ids, head=last.hash, secret=last.salt)


def _close(chain: Chain, state: TaskState | None, run: RunHistory, at: datetime) -> None:
    lost = "its workflow was terminated"
    for call in state.asking.values() if state else ():
        facts = call.facts | {"outcome": "lost", "error": lost}
        chain.append("model_call", at, facts, step=call.step, path=call.path, agent=call.agent)
    # After a reset, the new run goes on with the task, its holds and its writes.
    if run.state == "reset" or run.workflow_type != WORKFLOW_TYPE:
        chain.append("chain_ended", at, {"last": True, "run_id": run.run_id})
        return
    for unconfirmed in (it for it in state.journal.unconfirmed.values() if not it.recorded) if state else ():
        facts = unconfirmed.facts | {"outcome": "in_doubt", "error": lost}
        chain.append(
            "tool_call", at, facts, step=unconfirmed.step, path=unconfirmed.path, agent=unconfirmed.agent
        )
    for waiting in (it for it in state.holds.values() if it.is_open) if state else ():
        closed = HoldClosed(
            hold_id=waiting.hold.hold_id, kind=waiting.hold.kind, decision="cancelled", by=ENGINE
        )
        chain.append(
            "hold_closed", at, closed, step=waiting.step, path=waiting.hold.step, agent=waiting.agent
        )
    meta = Meta.of(state.account.spent, (at - state.started_at).total_seconds()) if state else Meta()
    envelope = Envelope(
        trace_id=chain.trace_id, status="failed", error=Error(code="flow_failed", message=lost), meta=meta
    )
    is_child = chain.trace_id != run.history.workflow_id
    facts = envelope.facts | {"run_id": run.run_id}
    chain.append("team_ended" if is_child else "task_ended", at, facts, envelope.model_dump())


async def _last_state(run: RunHistory) -> TaskState | None:
    """None if the run never began, or its history does not replay."""
    # The replayer would wait for ever on a run that no worker has begun.
    if not any(event.HasField("workflow_task_completed_event_attributes") for event in run.history.events):
        return None
    watcher = _Watcher()
    replayer = Replayer(
        workflows=[Task],
        build_id=BUILD_ID,
        data_converter=run.converter,
        interceptors=[watcher],
        unsandboxed_workflow_runner=watcher,
    )
    replay = await asyncio.wait_for(replayer.replay_workflow(run.history, raise_on_replay_failure=False), 300)
    # The SDK takes two slow seconds for a deadlock. To go on would end the chain without its open calls.
    if _DEADLOCK in str(replay.replay_failure):
        raise RetinueError(f"This machine was too busy to replay `{run.history.workflow_id}`. Try again.")
    return None if replay.replay_failure else watcher.state


class _Watcher(Interceptor, UnsandboxedWorkflowRunner):
    """Copies the task's state just before the replayer tears the task down."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self.state: TaskState | None = None

    def workflow_interceptor_class(self, input: Any) -> type[WorkflowInboundInterceptor]:
        watcher = self

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                watcher.task = workflow.instance()
                return await super().execute_workflow(input)

        return Inbound

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        activate = instance.activate

        def watched(act: Any) -> Any:
            if self.task and self.task.state and any(job.HasField("remove_from_cache") for job in act.jobs):
                self.state = self.state or self.task.state.model_copy(deep=True)
            return activate(act)

        instance.activate = watched  # type: ignore[method-assign]
        return instance
