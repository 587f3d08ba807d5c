"""Starts a task that reuses the results of another."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from retinue.analytics.reads import queries
from retinue.client.core import Team
from retinue.client.forks.plans import plan_fork
from retinue.client.memory import Memories
from retinue.client.task import TaskHandle
from retinue.client.tasks import Tasks
from retinue.schemas.errors import NotFound, RetinueError
from retinue.schemas.memory import Access, Shelf
from retinue.schemas.secrets import MASKED
from retinue.schemas.undo import undo_id
from retinue.schemas.values.value import as_text

log = logging.getLogger("retinue")


class Forks(Tasks, Memories):
    async def fork(
        self,
        original: str,
        start: str | None = None,
        *,
        edits: Mapping[str, Any] | None = None,
        team: Team | None = None,
        id: str | None = None,
        **options: Any,
    ) -> TaskHandle:
        """Run the task `original` again as a new task, reusing the results of its earlier steps.

        `start` is the first step to run again, and `edits` maps steps to results that replace theirs. Results from
        before those steps are reused. With neither, every step that succeeded is reused.

        `team` defaults to the original's. `options` takes a new `input`, and the arguments of `Client.start`, such
        as `model` and `trial="dry"`.
        """
        database = await self.services.database()
        if await self._is_running(original):
            raise RetinueError(f"`{original}` is still running, and may yet write; wait for it, or cancel it")
        if await self._is_running(undo_id(original)):
            raise RetinueError(f"`{original}` is being undone; wait for `{undo_id(original)}`")
        first = await queries.start_of(database, original)
        team = self._resolve_team(team or first["team"])
        definition = await self.definition(team, model=options.get("model"))
        plan = await plan_fork(database, definition, original, start, edits or {})
        if "input" not in options:
            options["input"] = orjson.loads(first["payload"] or "{}").get("input", MASKED)
            if MASKED in as_text(options["input"]):
                if not await self.has_task(original):
                    raise RetinueError(
                        f"the input of `{original}` is masked or has expired; give it with --input"
                    )
                options["input"] = await (await self.task(original)).input()
        if history := orjson.loads(first["payload"] or "{}").get("history"):
            is_masked = "history" not in options and any(it["text"] == MASKED for it in history)
            options.setdefault(
                "history", await (await self.task(original)).history() if is_masked else history
            )
        if "private" not in options and await self.has_task(original):
            with suppress(NotFound):  # The first run of a long task may have left Temporal.
                options["private"] = await (await self.task(original)).private()
        if plan.lost:
            log.warning(
                "These run again, as the ledger does not have their results: %s", ", ".join(plan.lost[:10])
            )
        if plan.undone:
            log.warning("These run again, as their writes were undone: %s", ", ".join(plan.undone[:10]))
        if plan.unended:
            log.warning(
                "This fork asks before it changes anything, as these have not ended and may do the same: %s",
                ", ".join(plan.unended[:10]),
            )
        if plan.notes:
            access = Access(
                shelf=Shelf(layer="case", owner=plan.fork.case),
                tenant=first["tenant"],
                author="fork",
                trace_id=original,
            )
            async with self._committing() as committer:
                await committer.commit(access, plan.fork.case, plan.notes)
        id = f"{original}-fork-{uuid.uuid4().hex[:6]}" if id is None else id
        return await self.start(
            team,
            id=id,
            fork=plan.fork,
            **{"tenant": first["tenant"], "trial": first["facts"].get("trial")} | options,
        )

    async def _is_running(self, id: str) -> bool:
        return await self.has_task(id) and await (await self.task(id)).is_running()
