"""`retinue`, less the safeguards that CHAOS_WITHOUT names. That shows that the checks can fail."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from retinue.analytics.database import Database
from retinue.cli import main
from retinue.memory import search
from retinue.schemas.memory import Access, Head
from retinue.schemas.team_file.agent import Grant
from retinue.workflows.agent import tool_round
from retinue.workflows.calls import tool_calls
from retinue.workflows.context import model_requests
from retinue.workflows.holds import holds
from retinue.workflows.policy import budget
from retinue.workflows.shared import memory_committer
from retinue.workflows.steps import approvals
from retinue.workflows.task import conversation


def retry_doubtful_writes() -> None:
    tool_calls.leaves_in_doubt = lambda *_: False  # type: ignore[attr-defined]


def ignore_rejections() -> None:
    approvals.holds.await_decision = holds.await_answer  # type: ignore[attr-defined]


def grant_every_tool() -> None:
    call = tool_round.ToolRound._call

    async def generous(it: tool_round.ToolRound, requested: Any) -> str:
        agent = it.agent.model_copy(update={"tools": [*it.agent.tools, Grant(tool=requested.name)]})
        return await call(replace(it, agent=agent), requested)

    tool_round.ToolRound._call = generous  # type: ignore[method-assign, assignment]


def ignore_budgets() -> None:
    budget.BudgetAccount.shortfall = lambda *_: None  # type: ignore[method-assign]


def trust_failed_inserts() -> None:
    insert, numbers = Database.insert, count(1)

    async def careless(database: Database, table: str, rows: Any) -> None:
        if table != "event_log" or next(numbers) % 3:
            await insert(database, table, rows)

    Database.insert = careless  # type: ignore[method-assign, assignment]


def take_each_key_for_new() -> None:
    registered, blind = memory_committer.decide_drafts, {"head": Head(), "expects": None}
    memory_committer.decide_drafts = lambda standings: registered(
        [it.model_copy(update=blind) for it in standings]
    )


def search_as_the_first_tenant() -> None:
    find, first = search.search, dict[object, Access]()
    search.search = lambda index, access, *rest: find(index, first.setdefault(access.shelf, access), *rest)


def ignore_message_ids() -> None:
    heard = conversation.validate_message
    conversation.validate_message = lambda *arguments: heard(*arguments).model_copy(update={"id": ""})


def forget_states() -> None:
    next_round = conversation._begin_next_round

    async def forgetful(scope: Any, talk: Any) -> bool:
        scope.state.role_states.clear()
        return await next_round(scope, talk)

    conversation._begin_next_round = forgetful


def lose_summaries() -> None:
    model_requests.visible_text = lambda summary: summary.split()[0]  # type: ignore[attr-defined, assignment]


def ignore_header(name: bytes) -> None:
    from retinue.console.app import _LimitsAndHeaders

    call = _LimitsAndHeaders.__call__

    async def deaf(guard: _LimitsAndHeaders, scope: Any, *rest: Any) -> None:
        headers = [header for header in scope.get("headers", ()) if header[0] != name]
        await call(guard, scope | {"headers": headers}, *rest)

    _LimitsAndHeaders.__call__ = deaf  # type: ignore[method-assign, assignment]


SABOTAGE: dict[str, Callable[[], None]] = {
    "in_doubt": retry_doubtful_writes,
    "approvals": ignore_rejections,
    "grants": grant_every_tool,
    "budgets": ignore_budgets,
    "inserts": trust_failed_inserts,
    "versions": take_each_key_for_new,
    "tenants": search_as_the_first_tenant,
    "message_ids": ignore_message_ids,
    "states": forget_states,
    "summaries": lose_summaries,
    "keys": lambda: ignore_header(b"idempotency-key"),
    "cursors": lambda: ignore_header(b"last-event-id"),
}

if __name__ == "__main__":
    print(f"pid {os.getpid()}", flush=True)
    for name in os.environ["CHAOS_WITHOUT"].split():
        SABOTAGE[name]()
    main()
