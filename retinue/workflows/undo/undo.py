"""Undoes the writes of a task, a branch or a round, the newest first.

Each outcome goes into the journal, so after continue-as-new the walk starts again and skips what is settled.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import datetime

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.computations import NewestWrites
from retinue.schemas.payloads.journal import Batch, Write, newest_first
from retinue.schemas.undo import GONE
from retinue.workflows.policy.dependence import given_by, used_by
from retinue.workflows.state.scope import Scope
from retinue.workflows.undo import reports
from retinue.workflows.undo.undo_call import begin_undo, undo_one

# Each may have a hold, and the memos that list holds are limited in size.
_MOST_UNSETTLED = 20


async def undo_part(scope: Scope, paths: Sequence[str] | None = None) -> None:
    """Undo the writes at or below some paths, or all so far, and list those that have no undo."""
    if scope.definition.has_undo:
        await _Walk(scope, paths).run()


async def undo_all(scope: Scope) -> None:
    """Undo the writes of a task or a round that has failed. A top task lists them even if none has an undo."""
    if scope.state.revision > 1 and (scope.definition.has_undo or scope.state.parent is None):
        await _Walk(scope, None).run()


class _Walk:
    def __init__(self, scope: Scope, paths: Sequence[str] | None) -> None:
        self._scope = replace(scope, is_undo=True, agent="", approval="", plan=None, is_moot=None)
        self._paths = None if paths is None else list(paths)
        self._outcomes = scope.state.journal.undone
        self._running: dict[str, asyncio.Task[None]] = {}
        self._left: list[tuple[Write, set[str]]] = []
        """The newer writes whose undo has not succeeded, each with the identifiers that it was given."""

    async def run(self) -> None:
        scope = self._scope
        try:
            async for write in self._writes():
                await self._visit(write)
        except Failure as failure:
            scope.warn(f"some writes could not be read, so they were not undone: {failure.message}")
        await scope.wait(lambda: not self._running)

    async def _writes(self) -> AsyncIterator[Write]:
        scope, ended = self._scope, self._scope.state.journal.ended
        since = scope.frames[-1].started_at if self._paths and scope.frames else None
        pages = [page.entries for page in ended.pages if since is None or page.stored_at >= since]
        carried, before = newest_first(ended.entries, self._paths, None), None
        while pages:
            request = NewestWrites(pages=pages, paths=self._paths, before=before)
            batch: Batch = await scope.compute(request, Batch, "look up the writes to undo")
            before = batch.writes[-1].began_at if batch.has_more else None
            due = [write for write in carried if _is_not_before(write, before)]
            for write in sorted([*due, *batch.writes], key=lambda it: it.began_at, reverse=True):
                yield write
            carried, pages = carried[len(due) :], pages if batch.has_more else []
        for write in carried:
            yield write

    async def _visit(self, write: Write) -> None:
        scope, id = self._scope, write.identity
        if id in self._running:
            return
        if id not in self._outcomes and write.undo:
            await self._start(write)
        elif id not in self._outcomes:
            await scope.checkpoint()
            reports.report_no_undo(begin_undo(scope, write), write)
        if write.undo and self._outcomes.get(id) not in GONE:
            self._left.append((write, used_by(write)))

    async def _start(self, write: Write) -> None:
        """Returns when the undo has ended, or waits for a person or for another undo."""
        own, given, id = begin_undo(self._scope, write), given_by(write), write.identity
        await own.wait(lambda: len(self._running) < _MOST_UNSETTLED)
        builders = [later for later, used in self._left if not given.isdisjoint(used)]

        def may_begin() -> bool:
            return all(later.identity in self._outcomes for later in builders)

        async def undo() -> None:
            await own.wait(may_begin)
            standing = next((it for it in builders if self._outcomes[it.identity] not in GONE), None)
            if standing is None:
                await undo_one(own, write)
            else:
                reason = f"`{standing.tool}` at `{standing.path}` has used its result, and still stands"
                reports.report(own, write, "not_undone", reason)
            if self._outcomes[id] in (*GONE, "undo_in_doubt"):
                _forget_results(self._scope, write)
            del self._running[id]

        self._running[id] = asyncio.create_task(undo())
        await own.wait(lambda: id not in self._running or own.hold is not None or not may_begin())


def _is_not_before(write: Write, moment: datetime | None) -> bool:
    return moment is None or write.began_at >= moment


def _forget_results(scope: Scope, write: Write) -> None:
    """Drop the result of each step that the write was part of, so that no later expression reads it."""
    steps = {step.id: step for _, step in scope.definition.team.steps()}
    if scope.step in steps and not any(steps[scope.step].bodies()):
        return
    below = re.sub(r"^round\[\d+]", "", write.path.removeprefix(scope.path))
    for part in below.removeprefix("/").split("/"):
        if (step := steps.get(re.sub(r"\[\d+]$", "", part))) is None:
            return
        for name in step.names:
            scope.names.pop(name, None)
        if not any(step.bodies()):
            return
