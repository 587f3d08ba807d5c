"""Lists agents' breakers, and sends an operator's orders to a team's coordinator."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from retinue.client.core import Core
from retinue.client.errors import explaining
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.payloads.breaker import Breaker
from retinue.schemas.payloads.coordination import (
    AGENTS_MEMO,
    COORDINATOR_TYPE,
    COPY_SECONDS,
    Order,
    breakers_in,
    coordinator_id,
)
from retinue.schemas.team_file.definition import team_of
from retinue.temporal.rpc import describe, running

_CONFIRM_SECONDS = 6


class Agents(Core):
    async def agents(self, *, team: str | None = None, tenants: Sequence[str] = ()) -> list[dict[str, Any]]:
        """A row for each agent, or one for each of its breakers that is open or has counted failures."""
        rows = []
        for name in [team] if team else await self._teams():
            names, breakers = await self._agents_and_breakers(name)
            breakers = [breaker for breaker in breakers if not tenants or breaker.tenant in (None, *tenants)]
            for agent in dict.fromkeys([*names, *(breaker.agent for breaker in breakers)]):
                own = sorted(
                    (breaker for breaker in breakers if breaker.agent == agent),
                    key=lambda breaker: breaker.tenant or "",
                )
                rows += [_row(name, breaker) for breaker in own or [Breaker(agent=agent)]]
        return rows

    async def freeze(
        self, team: str, agent: str, *, by: str, tenant: str | None = None, note: str = ""
    ) -> bool:
        """Keep work from an agent until it is released. False if the order awaits a worker."""
        order = Order(action="freeze", agent=agent, tenant=tenant, by=by, note=note)
        return await self._send_order(team, order)

    async def release(self, team: str, agent: str, *, by: str, tenant: str | None = None) -> bool:
        """End a freeze or a pause. False if the order awaits a worker."""
        order = Order(action="release", agent=agent, tenant=tenant, by=by)
        return await self._send_order(team, order)

    async def _send_order(self, team: str, order: Order) -> bool:
        """Send an order.

        False if no worker has carried it out yet; the next one to start does so before its first request.
        """
        names, breakers = await self._agents_and_breakers(team)
        if order.agent not in names and not any(breaker.agent == order.agent for breaker in breakers):
            raise RetinueError(f"`{team}` has no agent `{order.agent}`; {suggest(order.agent, names)}")
        frozen_for_all = any(breaker.agent == order.agent and breaker.tenant is None for breaker in breakers)
        if order.action == "release" and order.tenant is not None and frozen_for_all:
            raise RetinueError(f"`{order.agent}` is frozen for all tenants, so release it for all")
        with explaining(team):
            await (
                (await self.services.temporal())
                .get_workflow_handle(coordinator_id(team))
                .signal("order", order)
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                while not order.is_applied_to((await self._agents_and_breakers(team))[1]):  # noqa: ASYNC110  (no event to wait on)
                    await asyncio.sleep(0.1)
            await asyncio.sleep(COPY_SECONDS)
            return True
        return False

    async def _teams(self) -> list[str]:
        temporal = await self.services.temporal()
        with explaining():
            return sorted(
                {team_of(run.task_queue) async for run in temporal.list_workflows(running(COORDINATOR_TYPE))}
            )

    async def _agents_and_breakers(self, team: str) -> tuple[list[str], list[Breaker]]:
        with explaining(team):
            coordinator = await describe(await self.services.temporal(), coordinator_id(team))
        if coordinator is None:
            remedy = suggest(team, teams) if (teams := await self._teams()) else "start one"
            raise RetinueError(f"no worker has served a team named `{team}` that has agents; {remedy}")
        with explaining(team):
            memos = await coordinator.memo()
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
