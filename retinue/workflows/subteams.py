"""Runs a sub-team or a repair as a child workflow, lends it budget, and collects its result.

Temporal would cancel the child if its parent continued as new, so a running child counts as in flight, and
nothing about it has to be in the task's state.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field, InstanceOf
from temporalio import workflow
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from retinue.schemas.envelope import WORKFLOW_TYPE, Error, Spend
from retinue.schemas.errors import Failure, clip
from retinue.schemas.ledger.facts import TeamReturned
from retinue.schemas.limits import WORKFLOW_ID_BYTES
from retinue.schemas.payloads.child_protocol import (
    CHILD_MEMO,
    WAITING_MEMO,
    ChildContext,
    ChildInput,
    ChildReport,
    ChildResult,
    LoanReply,
    Rework,
)
from retinue.schemas.payloads.computations import Match
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.signal import Pending
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Definition, served_name, task_queue
from retinue.schemas.team_file.steps import TeamStep
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.value import Value, digest, fitted
from retinue.teams.validation import mismatch
from retinue.workflows.budget import leases
from retinue.workflows.budget.funding import reserve
from retinue.workflows.calls import earlier_writes, resets, revision1
from retinue.workflows.context import history
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import handles_secrets
from retinue.workflows.memory import anchors
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.children import Child
from retinue.workflows.state.frames import Frame
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope, Stopped, load_of
from retinue.workflows.waits.relay import relay_signals
from retinue.workflows.waits.waits import update_memo

_CALLS_PER_LOAN = (256, 64, 16, 4)
# A loan is at most this part of what is left, so that siblings seldom wait for what a child does not need.
_SHARES = 8


class Delegation(TeamStep):
    """A `team` step that the engine makes up: a subtask, or a repair."""

    takes_over: list[InstanceOf[Work]] = Field(default_factory=list)
    rework: Rework | None = None


async def delegate(step: TeamStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    while (result := await _run_child(step, scope, frame)) is None:
        pass
    return result


async def _run_child(step: TeamStep, scope: Scope, frame: Frame) -> Value | None:
    """None if a reset has cut this task off from the child, so that another has to do the work."""
    rework = step.rework if isinstance(step, Delegation) else None
    await earlier_writes.spill_journal(scope)
    if _inherited_works(scope, step):
        await earlier_writes.spill_for_handover(scope)
    state, run, chain_id = scope.state, scope.run, scope.state.chain.chain_id
    child_input = _build_child_input(scope, step, frame.args, rework)
    team = child_input.definition.team
    await _check_input(scope, team, frame.args)
    await anchors.store(scope)
    await scope.checkpoint(load_of(child_input, f"the definition and input of `{team.name}`"))

    def is_cut_off() -> bool:
        """After a reset, a child still reports to the run that started it, which has ended."""
        return state.revision > 1 and state.chain.chain_id != chain_id

    if is_cut_off():
        return None
    child = Child(
        id=fitted(
            f"{state.chain.trace_id}.{team.name}.{digest(state.chain.chain_id, scope.path)[:12]}",
            WORKFLOW_ID_BYTES,
        ),
        accounts=[*([state.agent_accounts[rework.agent]] if rework else []), state.account],
        frames=scope.frames,
    )
    run.children[child.id] = child
    run.scheduler.in_flight += 1
    try:
        handle = await workflow.start_child_workflow(
            WORKFLOW_TYPE,
            args=[{"input": frame.args.shown, "tenant": child_input.tenant}, child_input],
            id=child.id,
            task_queue=task_queue(served_name(state.top_team, team.name)),
            memo={CHILD_MEMO: state.chain.trace_id},
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            cancellation_type=workflow.ChildWorkflowCancellationType.WAIT_CANCELLATION_COMPLETED,
            static_summary=clip(
                f"{scope.path}: {'a repair by' if rework else 'the sub-team'} {team.name}", 190
            ),
        )
        attending = [_lend(scope, child, handle), _relay_stop(scope, child, handle, is_cut_off)]
        if child_input.definition.signal_schemas or child_input.definition.lets_agents_wait:
            attending.append(
                relay_signals(scope, child, partial(_signal_child, handle, "relay"), handle.done)
            )
        await asyncio.gather(*attending)
    except WorkflowAlreadyStartedError:
        if not is_cut_off():
            raise
        await _cancel_by_id(child)
    finally:
        del run.children[child.id]
        run.scheduler.in_flight -= 1
        forfeited = child.close()
    _update_waiting_memo(scope)
    _record_return(scope, child_input.definition, child, forfeited)
    ending = child.last.ending
    if is_cut_off() and not scope.stopped and (ending is None or ending.envelope.status == "cancelled"):
        return None
    return _result_of(scope, team.name, child, is_repair=rework is not None)


def take_report(scope: Scope, report: ChildReport) -> None:
    if (child := scope.run.children.get(report.child)) is not None:
        child.take(report)
        _update_waiting_memo(scope)


def _build_child_input(scope: Scope, step: TeamStep, args: Value, rework: Rework | None) -> ChildInput:
    state, parent = scope.state, scope.definition.team
    definition = _for_repair(scope.definition, rework) if rework else scope.definition.teams[step.team]
    own = definition.team.holds
    inherited = {key: getattr(parent.holds, key) for key in ("approvers", "notify", "timeout")}
    changes = {
        "holds": own.model_copy(
            update={key: it for key, it in inherited.items() if getattr(own, key) is None}
        ),
        # Where the parent would not wait for a person, nor does the child.
        "on_failure": definition.team.on_failure if scope.holds_failures else "fail",
    }
    under, works = state.parent.under if state.parent else [], _inherited_works(scope, step)
    has_keys = any(spec.key for spec in definition.acting_tools())
    return ChildInput(
        definition=definition.with_team(definition.team.model_copy(update=changes)),
        version=state.version if rework else scope.definition.teams[step.team].version,
        input=args,
        context=ChildContext(
            path=scope.path,
            under=under if rework else [*under, parent.name],
            approval=scope.approval,
            secretive=handles_secrets(scope),
            rework=rework,
            stream=scope.stream,
            ancestors=resets.ancestors_of(scope),
            smallest_budget=state.smallest_budget(rework.agent if rework else "")
            if state.revision > 1
            else None,
            **_earlier_work(scope, step),
        ),
        **state.chain.model_dump(include={"trace_id", "task_id", "tenant"}),
        secret=digest(state.chain.secret, scope.path),
        priority="urgent" if scope.is_urgent else "normal",
        was_reset=state.was_reset,
        parent_run_id=workflow.info().run_id if state.revision > 1 else "",
        private=state.private,
        header=state.header,
        as_of=state.as_of,
        tool_use=state.tool_use,
        secrets=state.chain.secrets,
        mode=state.mode,
        revision=state.revision,
        history=history.for_sub_team(scope, definition),
        earlier_writes=earlier_writes.select_writes(scope, works) if works else None,
        undone=state.journal.undone if works or has_keys else {},
        sharers=state.journal.sharers if has_keys else {},
    )


def _earlier_tries(scope: Scope, step: TeamStep) -> list[Work]:
    above = scope.state.parent.earlier_tries if scope.state.parent else []
    return [*(step.takes_over if isinstance(step, Delegation) else ()), *map(Work, above)]


def _inherited_works(scope: Scope, step: TeamStep) -> list[Work]:
    """The pieces of work whose entries of the journal the child is given."""
    if scope.state.revision == 1:
        return []
    repaired = [Work(step.rework.work)] if isinstance(step, Delegation) and step.rework else []
    return [*_earlier_tries(scope, step), *repaired]


def _earlier_work(scope: Scope, step: TeamStep) -> dict[str, Any]:
    """The fields of a `ChildContext` that concern writes."""
    tries, parent = _earlier_tries(scope, step), scope.state.parent
    if scope.state.revision == 1:
        made = [write.signature for write in revision1.writes_of(tries)] + (parent.made if parent else [])
        return {"made": made[-revision1.MOST_WRITES :]}
    return {
        "made": [],
        "works": [work.name for work in scope.works],
        "earlier_tries": [work.name for work in tries],
    }


def _for_repair(definition: Definition, rework: Rework) -> Definition:
    """Define a team of only the author of the work to repair.

    The flow has moved on, so a person approves each new call that changes something.
    """
    author: Agent = definition.agents[rework.agent]
    grants = [
        grant.model_copy(update={"approval": "{{ true }}"}) if definition.tools[grant.tool].acts else grant
        for grant in author.tools
    ]
    agent = author.model_copy(
        update={"tools": grants, "budget": Budget(), "accepts_from": [], "evidence": None}
    )
    team = Team.model_validate(
        {
            "team": definition.team.name,
            "agents": [agent],
            "flow": [{"agent": agent.name}],
            "memory": definition.team.memory,
        }
    )
    return definition.with_team(team, teams={})


async def _check_input(scope: Scope, team: Team, args: Value) -> None:
    if team.input_schema is None:
        return
    if args.ref is None:
        reason = mismatch(args.data, team.input_json_schema)
    else:
        reason = await scope.compute(Match(value=args, json_schema=team.input_json_schema), str)
    if reason:
        raise Failure(
            "invalid_input", f"the input of `{team.name}` does not match its `input_schema`: {reason}"
        )


async def _lend(scope: Scope, child: Child, handle: workflow.ChildWorkflowHandle[None, None]) -> None:
    """Answer the child's requests for budget. Like this task's own calls, each may wait, hold or be refused."""
    answered = 0
    while True:
        await wait_until(lambda: handle.done() or child.last.asked > answered)  # noqa: B023
        if handle.done():
            return
        answered, need, refusal = child.last.asked, child.last.need, None
        if need is None:
            continue
        lending = replace(scope, is_moot=lambda: handle.done() or child.last.asked != answered)  # noqa: B023
        try:
            await reserve(lending, child.accounts, need, 0)
            child.grant(need, _calls_to_lend(scope, child, need))
        except Failure as failure:
            refusal = Error.of(failure)
        except Stopped:
            refusal = Error(code="budget_exceeded", message="the budget was not topped up")
        holds.withdraw(scope)
        await _signal_child(
            handle, "allowance", LoanReply(answered=answered, granted=child.granted, refusal=refusal)
        )


def _calls_to_lend(scope: Scope, child: Child, need: Spend) -> int:
    def fits(calls: int) -> bool:
        ample = (Amount.of(need) * calls * _SHARES).as_spend()
        within_accounts = not any(account.shortfall(ample) for account in child.accounts)
        return within_accounts and leases.covers(scope, (Amount.of(need) * (calls - 1)).as_spend())

    return next(filter(fits, _CALLS_PER_LOAN), 1)


async def _relay_stop(
    scope: Scope,
    child: Child,
    handle: workflow.ChildWorkflowHandle[None, None],
    is_cut_off: Callable[[], bool],
) -> None:
    """Pass a stop on to the child.

    A cancellation also cancels the child's calls in flight. After a sibling's failure, they may finish.
    """
    run = scope.run

    def is_over() -> bool:
        has_no_end = bool(child.last.holds) or any(wait.until is None for wait in child.last.waits)
        is_halted_at_a_hold = run.halt is not None and has_no_end
        return handle.done() or run.interrupted or is_halted_at_a_hold or is_cut_off()

    await wait_until(lambda: is_over() or scope.stopped)
    if not is_over():
        await _signal_child(handle, "recall", None)
        await wait_until(is_over)
    if is_cut_off() and not handle.done():
        await _cancel_by_id(child)
    else:
        handle.cancel()
    with suppress(FailureError, asyncio.CancelledError):
        await handle


async def _cancel_by_id(child: Child) -> None:
    """Temporal lets a child's handle reach it only from the run that started it."""
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(child.id).cancel()


async def _signal_child(
    handle: workflow.ChildWorkflowHandle[None, None], signal: str, news: LoanReply | Pending | None
) -> None:
    with suppress(FailureError):
        if not handle.done():
            await handle.signal(signal, args=[news] if news else [])


def _update_waiting_memo(scope: Scope) -> None:
    update_memo(scope)
    waiting = [child.id for child in scope.run.children.values() if child.last.holds]
    if waiting != workflow.memo_value(WAITING_MEMO, []):
        workflow.upsert_memo({WAITING_MEMO: waiting or None})


def _record_return(scope: Scope, below: Definition, child: Child, forfeited: Amount) -> None:
    if child.last.ending is not None:
        _merge_ending(scope, child, child.last.ending)
        return
    scope.record("team_returned", {"workflow_id": child.id, "forfeited": forfeited.model_dump()})
    for spec in below.acting_tools():
        scope.state.journal.effects.note(spec.name, scope.path, None)


def _result_of(scope: Scope, name: str, child: Child, *, is_repair: bool) -> Value:
    if (ending := child.last.ending) is None:
        if scope.stopped:
            raise Stopped
        raise Failure(
            "flow_failed", f"the workflow `{child.id}` of `{name}` ended without a word; was it terminated?"
        )
    envelope = ending.envelope
    if envelope.status == "success":
        return ending.result
    if envelope.meta.rejection is not None and not is_repair:
        holds.raise_if_rejected(scope, envelope.meta.rejection)
    if scope.stopped:
        raise Stopped
    if envelope.error is None:
        raise Failure("flow_failed", f"the sub-team `{name}` was {envelope.status}")
    failure = Failure(envelope.error.code, f"`{name}`: {envelope.error.message}")
    if envelope.error.message in ending.loops_told:
        scope.state.note_loop_told(failure.message)
    raise failure


def _merge_ending(scope: Scope, child: Child, ending: ChildResult) -> None:
    scope.state.chain.secrets.adopt(ending.secrets)
    facts = TeamReturned(
        workflow_id=child.id,
        status=ending.envelope.status,
        chain_id=ending.chain_id,
        seq=ending.seq,
        head=ending.head,
    )
    scope.record("team_returned", facts)
    for write in ending.writes:
        revision1.add_to_lists(scope, write)
    scope.state.journal.adopt(ending, workflow.now())
    scope.state.list_writes_of(ending)
    for warning in ending.envelope.meta.warnings:
        scope.state.list_warning(warning)
    for repair in ending.envelope.meta.repairs:
        scope.state.list_repair(repair)
    scope.state.note_use(*ending.tool_use)
    if scope.state.history is not None:
        history.add_turns(scope.state.history, ending.turns)
