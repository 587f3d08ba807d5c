"""Reads and verifies the ledger."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from retinue.analytics.reads import queries, task_list
from retinue.analytics.reads.prompts import prompts
from retinue.analytics.reads.trace import Span, tree_of
from retinue.client.errors import explaining, validating
from retinue.schemas.base import retention, seconds

if TYPE_CHECKING:
    from retinue.audit.verify import Verification

from retinue.client.core import Core


class Ledger(Core):
    async def sql(self, query: str, parameters: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Run a read-only query in the database `retinue`. Write a parameter as `{name:String}`."""
        return await (await self.services.database()).rows(query, parameters)

    async def verify(
        self, id: str | None = None, *, since: str | None = None, repair: bool = False
    ) -> "Verification":
        """Check the ledger for events that were changed, removed, inserted or reordered.

        It checks the task `id`, or else all tasks. `since` limits it to recent ones, as in `24h`. `repair` first
        restores missing events from Temporal. The result has `ok` and `findings`.
        """
        from retinue.audit.verify import verify

        with validating():
            start = None if since is None else datetime.now(UTC) - timedelta(seconds=seconds(since))
        temporal, database = await self.services.temporal(), await self.services.database()
        with explaining(id or ""):
            return await verify(
                temporal, database, self.services.settings.ledger_keys, id, start, repair=repair
            )

    async def tasks(
        self,
        *,
        limit: int = 20,
        offset: int = 0,
        search: str = "",
        tenants: Sequence[str] = (),
        **filters: Any,
    ) -> list[dict[str, Any]]:
        """List tasks as rows of the SQL view `tasks`, the newest first.

        `filters` takes these keywords. `team`, `tenant`, `status` and `trace_id` match exactly, and `tenants` lists
        several tenants. `search` matches a part of the id, and `text` a part of the id or the input. `first_day`
        and `last_day` are dates in UTC. `feedback` is `good` or `bad`. `awaits` is `person`, `signal`, `time`,
        `release` or `worker`.
        """
        chosen = task_list.TaskFilter(search=search or None, tenants=tenants, **filters)
        return await task_list.tasks(await self.services.database(), chosen, limit, offset)

    async def cost(
        self,
        by: queries.Grouping = "agent",
        *,
        team: str | None = None,
        tenant: str | None = None,
        trace_id: str | None = None,
        since: str | None = None,
    ) -> list[dict[str, Any]]:
        """Total the model calls, tokens and USD, with a row for each `team`, `agent`, `model`, `day` or `tenant`.

        `by` chooses the grouping, and the other arguments filter the calls. `since` is a duration, such as `7d`.
        """
        with validating():
            since_seconds = None if since is None else seconds(since)
        database = await self.services.database()
        return await queries.cost(
            database, by, team=team, tenant=tenant, trace_id=trace_id, since_seconds=since_seconds
        )

    async def trace(self, id: str) -> Span:
        """Return a task's steps and calls as a tree. If several tasks had this id, the newest is used."""
        if not (events := await queries.events(await self.services.database(), id)):
            raise queries.no_task(id)
        root = tree_of(id, events)
        if undo := await queries.undo_of(await self.services.database(), id):
            root.children.append(
                Span("undo", "undo", "", detail=f"an operator has started `{undo}` to undo it")
            )
        return root

    async def prompts(self, id: str, *, step: str | None = None) -> list[dict[str, Any]]:
        """List the prompt and the reply of each of a task's model calls. `step` limits it to one step's id or path."""
        await queries.start_of(database := await self.services.database(), id)
        return await prompts(database, id, step)

    async def expire(self, older_than: str, *, by: str = "operator") -> int:
        """Permanently erase the bodies of events older than a duration such as `30d`, and return how many."""
        from retinue.audit.retention import expire

        with validating():
            age_seconds = retention(older_than)
        return await expire(
            await self.services.database(), self.services.settings.ledger_keys, age_seconds, by
        )
