"""Lists the breakers of agents and tools, and sends an operator's orders to a team's coordinator."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from retinue.client.core import Core
from retinue.client.errors import explaining
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.payloads.breaker import Breaker
from retinue.schemas.payloads.coordination import (
    AGENTS_MEMO,
    COORDINATOR_TYPE,
    COPY_SECONDS,
    TOOLS_MEMO,
    Order,
    breakers_in,
    coordinator_id,
)
from retinue.schemas.team_file.definition import team_of
from retinue.temporal.coordinator import start_coordinator
from retinue.temporal.rpc import describe, running

_Kind = Literal["agent", "tool"]

_CONFIRM_SECONDS = 6


class Agents(Core):
    async def agents(self, *, team: str | None = None, tenants: Sequence[str] = ()) -> list[dict[str, Any]]:
        """List the agents and their state, optionally for one `team` or some `tenants`.

        An agent has one row for each of its circuit breakers that is open or has counted failures, and otherwise a
        single row.
        """
        return await self._rows("agent", team, tenants)

    async def tools(self, *, team: str | None = None, tenants: Sequence[str] = ()) -> list[dict[str, Any]]:
        """List the tools and their state. A tool has one row for each of its freezes, and otherwise a single row."""
        return await self._rows("tool", team, tenants)

    async def freeze(
        self, team: str, agent: str, *, by: str, tenant: str | None = None, note: str = ""
    ) -> bool:
        """Stop giving an agent work until it is released, for one `tenant` or for all.

        `by` names who gave the order. Returns False if no worker has applied it yet; the next one to start will.
        """
        order = Order(action="freeze", agent=agent, tenant=tenant, by=by, note=note)
        return await self._send_order(team, order)

    async def release(self, team: str, agent: str, *, by: str, tenant: str | None = None) -> bool:
        """Let a frozen or paused agent work again. Returns False if no worker has applied the order yet."""
        order = Order(action="release", agent=agent, tenant=tenant, by=by)
        return await self._send_order(team, order)

    async def freeze_tool(
        self, team: str, tool: str, *, by: str, tenant: str | None = None, note: str = ""
    ) -> bool:
        """Stop all new calls of a tool, even in running tasks, until it is released.

        `by` names who gave the order. Returns False if no worker has applied it yet; the next one to start will.
        """
        return await self._send_order(
            team, Order(action="freeze", tool=tool, tenant=tenant, by=by, note=note)
        )

    async def release_tool(self, team: str, tool: str, *, by: str, tenant: str | None = None) -> bool:
        """Let a frozen tool be called again. Returns False if no worker has applied the order yet."""
        return await self._send_order(team, Order(action="release", tool=tool, tenant=tenant, by=by))

    async def _rows(self, kind: _Kind, team: str | None, tenants: Sequence[str]) -> list[dict[str, Any]]:
        rows = []
        for served in [team] if team else await self.served_teams():
            names, breakers = await self._names_and_breakers(served, kind)
            breakers = [breaker for breaker in breakers if not tenants or breaker.tenant in (None, *tenants)]
            for name in dict.fromkeys([*names, *(breaker.name for breaker in breakers)]):
                own = sorted((it for it in breakers if it.name == name), key=lambda it: it.tenant or "")
                clean = Breaker(agent=name) if kind == "agent" else Breaker(agent="", tool=name)
                rows += [_row(served, breaker) for breaker in own or [clean]]
        return rows

    async def _send_order(self, team: str, order: Order) -> bool:
        """Send an order.

        False if no worker has carried it out yet; the next one to start does so before its first request.
        """
        kind, name = order.breaker.kind, order.breaker.name
        names, breakers = await self._names_and_breakers(team, kind)
        if name not in names and not any(breaker.name == name for breaker in breakers):
            raise RetinueError(f"`{team}` has no {kind} `{name}`; {suggest(name, names)}")
        frozen_for_all = any(breaker.name == name and breaker.tenant is None for breaker in breakers)
        if order.action == "release" and order.tenant is not None and frozen_for_all:
            raise RetinueError(f"`{name}` is frozen for all tenants, so release it for all")
        temporal = await self.services.temporal()
        with explaining(team):
            await start_coordinator(temporal, team)
            await temporal.get_workflow_handle(coordinator_id(team)).signal("order", order)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                while not order.is_applied_to((await self._names_and_breakers(team, kind))[1]):  # noqa: ASYNC110  (no event to wait on)
                    await asyncio.sleep(0.1)
            await asyncio.sleep(COPY_SECONDS)
            return True
        return False

    async def served_teams(self) -> list[str]:
        """List the names of the teams that have ever had a worker. A sub-team is named `top/sub`."""
        temporal = await self.services.temporal()
        with explaining():
            return sorted(
                {team_of(run.task_queue) async for run in temporal.list_workflows(running(COORDINATOR_TYPE))}
            )

    async def _names_and_breakers(self, team: str, kind: _Kind) -> tuple[list[str], list[Breaker]]:
        with explaining(team):
            coordinator = await describe(await self.services.temporal(), coordinator_id(team))
        if coordinator is None:
            remedy = suggest(team, teams) if (teams := await self.served_teams()) else "start one"
            raise RetinueError(f"no worker has served a team named `{team}`; {remedy}")
        with explaining(team):
            memos = await coordinator.memo()
        names = memos.get(AGENTS_MEMO if kind == "agent" else TOOLS_MEMO, [])
        return names, [breaker for breaker in breakers_in(memos) if breaker.kind == kind]


def _row(team: str, breaker: Breaker) -> dict[str, Any]:
    row = {"team": team, breaker.kind: breaker.name, "tenant": breaker.tenant, "state": breaker.state}
    if breaker.tool:
        return row | {"reason": breaker.reason or None}
    until = None if breaker.frozen else breaker.paused_until
    return {
        **row,
        "refusals": len(breaker.refusals),
        "errors": len(breaker.errors),
        "paused_until": until and f"{until:%Y-%m-%d %H:%M:%S}",
        "reason": breaker.reason or None,
    }
