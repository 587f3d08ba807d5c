"""Removes one safeguard at a time, to show that the simulation's checks can fail."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count
from typing import Any
from unittest.mock import AsyncMock, patch

from temporalio import workflow

from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.tools import call as tool_activities
from retinue.activities.tools import late_outcomes
from retinue.activities.tools.attempts import Attempt
from retinue.analytics.reads import earlier_tasks
from retinue.schemas.team_file.agent import Grant
from retinue.simulator.database import MemoryDatabase
from retinue.temporal import sdk
from retinue.workflows.agent.tool_round import ToolRound
from retinue.workflows.calls import tool_calls
from retinue.workflows.functions import code_step
from retinue.workflows.holds import holds
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.policy.team_budgets import PeriodAccount
from retinue.workflows.policy.writes import Situation, Verdict, decide_call
from retinue.workflows.shared.team_coordinator import TeamCoordinator
from retinue.workflows.state.journal import Journal
from retinue.workflows.task import conversation, definitions, lifecycle
from retinue.workflows.waits import signals

Patch = AbstractContextManager[Any]


def retry_doubtful_writes() -> Patch:
    return patch.object(tool_calls, "leaves_in_doubt", lambda *_: False)


def forget_earlier_writes() -> Patch:
    return patch.object(Journal, "close", lambda journal, path: journal.open.pop(path))


def ignore_resets() -> Patch:
    def unaware(situation: Situation) -> Verdict:
        return decide_call(replace(situation, may_have_acted=False))

    return patch.object(tool_calls, "decide_call", unaware)


def act_on_updates_first() -> Patch:
    return patch.object(sdk, "with_all_jobs_at_once", lambda details: details)


def ignore_rejections() -> Patch:
    return patch.object(holds, "raise_if_rejected", lambda _scope, answer: answer)


def grant_every_tool() -> Patch:
    call = ToolRound._call

    async def generous(it: ToolRound, requested: Any) -> Any:
        if requested.name == "pay" and "pay" in it.scope.definition.tools:
            return await it._call_granted(Grant(tool="pay"), requested)
        return await call(it, requested)

    return patch.object(ToolRound, "_call", generous)


def ignore_task_budgets() -> Patch:
    return patch.object(BudgetAccount, "shortfall", lambda *_: None)


def ignore_team_budgets() -> Patch:
    return patch.object(PeriodAccount, "excess", lambda *_: {})


def trust_failed_inserts() -> Patch:
    insert, numbers = MemoryDatabase.insert, count(1)

    async def careless(database: MemoryDatabase, table: str, rows: Any) -> None:
        if table != "event_log" or next(numbers) % 10:
            await insert(database, table, rows)

    return patch.object(MemoryDatabase, "insert", careless)


def ignore_message_ids() -> Patch:
    validate = conversation.validate_message

    def known_only_to_this_run(*given: Any) -> Any:
        message = validate(*given)
        return message.model_copy(update={"id": f"{message.id} {workflow.info().run_id}"})

    return patch.object(conversation, "validate_message", known_only_to_this_run)


def start_given_up_writes() -> Patch:
    return patch.object(Attempt, "confirm", AsyncMock(return_value=True))


def drop_late_outcomes() -> Patch:
    return patch.object(late_outcomes, "_ask_for_errands", AsyncMock(return_value=[]))


def take_the_workers_defaults() -> Patch:
    return patch.object(tool_activities, "with_pinned_defaults", lambda _tool, _pinned, given: given)


def start_coordinators_empty() -> Patch:
    return patch.object(TeamCoordinator, "_take_over", AsyncMock())


def ignore_freezes() -> Patch:
    return patch.object(CoordinatorClient, "refusal_of", AsyncMock(return_value=None))


def take_each_id_for_new() -> Patch:
    return patch.object(earlier_tasks, "find", AsyncMock(return_value=None))


def keep_the_first_definition() -> Patch:
    return patch.object(definitions, "take_up_current", AsyncMock(return_value=None))


def undo_nothing() -> Patch:
    return patch.object(lifecycle, "undo_all", AsyncMock())


def take_each_signal_for_new() -> Patch:
    accept = signals.accept_signal

    def forgetful(scope: Any, argument: Any) -> Any:
        scope.state.signals_seen.clear()
        return accept(scope, argument)

    return patch.object(signals, "accept_signal", forgetful)


def overlook_other_ways() -> Patch:
    return patch.object(code_step._CodeStep, "_note_divergence", lambda *_: None)


SABOTAGE: dict[str, Callable[[], Patch]] = {
    "in_doubt": retry_doubtful_writes,
    "reuse": forget_earlier_writes,
    "resets": ignore_resets,
    "job_order": act_on_updates_first,
    "approvals": ignore_rejections,
    "grants": grant_every_tool,
    "task_budgets": ignore_task_budgets,
    "team_budgets": ignore_team_budgets,
    "inserts": trust_failed_inserts,
    "message_ids": ignore_message_ids,
    "given_up": start_given_up_writes,
    "late_outcomes": drop_late_outcomes,
    "defaults": take_the_workers_defaults,
    "recovery": start_coordinators_empty,
    "freezes": ignore_freezes,
    "task_ids": take_each_id_for_new,
    "definitions": keep_the_first_definition,
    "undo": undo_nothing,
    "signal_ids": take_each_signal_for_new,
    "reruns": overlook_other_ways,
}
