"""The activities for memory, anchors and the cache of answers. Calls to memory wait out an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.analytics.database import Database, LedgerUnavailable
from retinue.memory import answers, log
from retinue.memory.calls import Call, Refused
from retinue.memory.commits import Committer
from retinue.memory.embedders import Embedder
from retinue.memory.files import read_files
from retinue.memory.imports import import_files
from retinue.memory.index import Index
from retinue.schemas.base import Mistake
from retinue.schemas.errors import RetinueError
from retinue.schemas.memory import (
    ALL_TENANTS,
    Access,
    CachedAnswer,
    Seen,
    Shelf,
)
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.payloads.memory_calls import (
    Bookmark,
    KeepAnswer,
    ReadAnchors,
    RecallAnswer,
    StoreAnchors,
)
from retinue.schemas.team_file.contract import Anchor
from retinue.schemas.team_file.definition import Embedding
from retinue.teams.load import LoadedTeam

logger = logging.getLogger("retinue")


class Memory:
    def __init__(
        self,
        database: Database,
        committer: Committer,
        folder: Path,
        is_frozen: Callable[[str, str], Awaitable[bool]],
    ) -> None:
        self._database = database
        self._committer = committer
        self._folder = folder
        self._is_frozen = is_frozen
        self._indexes: dict[Embedding, Index] = {}
        self.importing: asyncio.Task[None] | None = None

    async def import_knowledge(self, top: LoadedTeam) -> None:
        """Import the files that each team names, for all tenants.

        No task reads knowledge until this has ended.
        """
        for team in (
            member
            for member in top.family()
            if member.definition.reads_knowledge or member.definition.team.memory.imports
        ):
            try:
                await _wait_out_outages(lambda: self._import(team))  # noqa: B023
            except RetinueError as error:
                logger.warning("The knowledge of `%s` was not imported: %s", team.name, error)
            except Exception:
                logger.exception("The knowledge of `%s` was not imported.", team.name)

    @activity.defn
    async def bookmark(self, request: Bookmark) -> dict[str, int]:
        async def last_commits() -> dict[str, int]:
            shelves = [Shelf(layer="knowledge", owner=base) for base in request.bases]
            return {shelf.owner: await log.last_commit(self._database, shelf) for shelf in shelves}

        async with heartbeating():
            if self.importing is not None:
                await asyncio.shield(self.importing)
            return await keep_trying(last_commits, waiting_to="read memory")

    @activity.defn
    async def store_anchors(self, request: StoreAnchors) -> None:
        async with heartbeating():
            commit = partial(self._committer.commit, request.access, request.batch, request.drafts)
            await keep_trying(commit, waiting_to="store anchors")

    @activity.defn
    async def read_anchors(self, request: ReadAnchors) -> list[Anchor]:
        async with heartbeating():
            found = await keep_trying(
                partial(log.read, self._database, request.access, request.ids), waiting_to="read anchors"
            )
        return [Anchor(id=entry.key, text=entry.text) for entry in found.values()]

    @activity.defn
    async def recall_answer(self, request: RecallAnswer) -> list[CachedAnswer]:
        question = request.question
        if await self._is_frozen(question.agent, question.tenant):
            return []
        with _failing_quietly():
            found = await answers.recall(self._database, self._index(question.embedding).embedder, question)
        return [found] if found else []

    @activity.defn
    async def keep_answer(self, request: KeepAnswer) -> None:
        with _failing_quietly():
            embedder = self._index(request.question.embedding).embedder
            await answers.keep(self._database, embedder, request.question, request.answer)

    async def call(self, request: ToolRequest, arguments: dict[str, Any]) -> tuple[Any, ToolReply]:
        """Run a memory tool. Returns its result, and a reply that is complete except for that result."""
        assert request.access is not None and request.embedding is not None
        call = Call(self._index(request.embedding), self._committer, request.access, request.idempotency_key)
        result, fault = None, None
        try:
            result, shown = await _wait_out_outages(
                lambda: getattr(call, request.tool.partition(".")[2])(**arguments)
            )
        except (Refused, Mistake, RetinueError) as error:
            kind: Any = "transient" if isinstance(error, RetinueError) else "permanent"
            fault, shown = (
                Fault(kind=kind, message=str(error), may_have_acted=False),
                getattr(error, "shown", ()),
            )
        saw = [Seen(key=entry.key, version=entry.version, shared=entry.shared) for entry in shown]
        return result, ToolReply(fault=fault, saw=list(dict.fromkeys(saw)))

    def _index(self, embedding: Embedding) -> Index:
        if embedding not in self._indexes:
            self._indexes[embedding] = Index(self._database, Embedder(embedding, self._folder))
        return self._indexes[embedding]

    async def _import(self, team: LoadedTeam) -> None:
        definition, source = team.definition, f"the team {team.name}"
        paths = {team.folder / path: source for path in definition.team.memory.imports}
        access = Access(
            shelf=Shelf(layer="knowledge", owner=definition.knowledge_base), tenant=ALL_TENANTS, author=source
        )
        index = Index(self._database, Embedder(definition.embedding, team.folder))

        def progress(doing: str, done: int, total: int) -> None:
            if done < total:
                logger.info("Knowledge of `%s`: %s, %s of %s.", team.name, doing, f"{done:,}", f"{total:,}")

        files = await asyncio.to_thread(read_files, paths)
        report = await import_files(self._committer, index, access, files, {source}, progress=progress)
        if report.removed:
            logger.info(
                "Knowledge of `%s`: removed %s entries that have left its files.", team.name, report.removed
            )
        for problem in report.problems:
            logger.warning("Not imported: %s", problem)
        for part in [*report.left_out, *report.skipped]:
            logger.info("Left out of knowledge: %s", part)


async def _wait_out_outages(action: Callable[[], Any]) -> Any:
    return await keep_trying(action, waiting_to="reach memory", through=LedgerUnavailable)


@contextmanager
def _failing_quietly() -> Iterator[None]:
    """Fail the activity without logging an error. The workflow treats a failed cache as a miss."""
    try:
        yield
    except RetinueError as error:
        raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
