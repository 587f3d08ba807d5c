"""Lists agents' breakers, and takes an operator's orders to a team's steward."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from temporalio.service import RPCError, RPCStatusCode

from retinue.client.rpc import explained, explaining
from retinue.schemas.breaker import Breaker
from retinue.schemas.definition import team_of
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.steward import AGENTS_MEMO, COPY_SECONDS, STEWARD_TYPE, Order, breakers_in, steward_id
from retinue.services import Services

_CONFIRM_SECONDS = 6


async def agents(services: Services, team: str | None, tenants: Sequence[str]) -> list[dict[str, Any]]:
    rows = []
    for name in [team] if team else await _teams(services):
        names, breakers = await _roll(services, name)
        breakers = [it for it in breakers if not tenants or it.tenant in (None, *tenants)]
        for agent in dict.fromkeys([*names, *(breaker.agent for breaker in breakers)]):
            own = sorted((it for it in breakers if it.agent == agent), key=lambda it: it.tenant or "")
            rows += [_row(name, breaker) for breaker in own or [Breaker(agent=agent)]]
    return rows


async def give(services: Services, team: str, order: Order) -> bool:
    """False if no worker has carried it out yet. The next to start does so before its first request."""
    names, breakers = await _roll(services, team)
    if order.agent not in names and not any(breaker.agent == order.agent for breaker in breakers):
        raise RetinueError(f"`{team}` has no agent `{order.agent}`; {suggest(order.agent, names)}")
    frozen_for_all = any(it.agent == order.agent and it.tenant is None for it in breakers)
    if order.action == "release" and order.tenant is not None and frozen_for_all:
        raise RetinueError(f"`{order.agent}` is frozen for all tenants, so release it for all")
    with explaining(team):
        await (await services.temporal()).get_workflow_handle(steward_id(team)).signal("order", order)
    with suppress(TimeoutError):
        async with asyncio.timeout(_CONFIRM_SECONDS):
            while not order.shows_in((await _roll(services, team))[1]):  # noqa: ASYNC110  (no event to wait on)
                await asyncio.sleep(0.1)
        await asyncio.sleep(COPY_SECONDS)
        return True
    return False


async def _teams(services: Services) -> list[str]:
    temporal = await services.temporal()
    running = temporal.list_workflows(f"WorkflowType = '{STEWARD_TYPE}' AND ExecutionStatus = 'Running'")
    with explaining(""):
        return sorted({team_of(steward.task_queue) async for steward in running})


async def _roll(services: Services, team: str) -> tuple[list[str], list[Breaker]]:
    try:
        steward = await (await services.temporal()).get_workflow_handle(steward_id(team)).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise explained(error, team) from error
        remedy = suggest(team, teams) if (teams := await _teams(services)) else "start one"
        raise RetinueError(f"no worker has served a team named `{team}` that has agents; {remedy}") from None
    memos = await steward.memo()
    return memos.get(AGENTS_MEMO, []), breakers_in(memos)


def _row(team: str, breaker: Breaker) -> dict[str, Any]:
    until = None if breaker.frozen else breaker.paused_until
    return {
        "team": team,
        "agent": breaker.agent,
        "tenant": breaker.tenant,
        "state": breaker.state,
        "refusals": len(breaker.refusals),
        "errors": len(breaker.errors),
        "paused_until": until and f"{until:%Y-%m-%d %H:%M:%S}",
        "reason": breaker.reason or None,
    }
