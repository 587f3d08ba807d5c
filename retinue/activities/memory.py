"""Carries out agents' calls to memory, and keeps their answers. Memory waits through an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue.activities.patience import heartbeating, keep_trying
from retinue.analytics.database import Database, LedgerUnavailable
from retinue.memory import answers, log, search
from retinue.memory.commits import Committer
from retinue.memory.documents import read_files
from retinue.memory.embedders import Embedder
from retinue.memory.imports import import_reading
from retinue.memory.index import Index
from retinue.memory.marks import says_the_same
from retinue.schemas.base import Mistake, seconds
from retinue.schemas.calls import (
    AppendDrafts,
    Bookmark,
    Fault,
    KeepAnswer,
    ReadAnchors,
    RecallAnswer,
    StoreAnchors,
    SurveyDrafts,
    ToolReply,
    ToolRequest,
)
from retinue.schemas.contract import Anchor, anchors_in
from retinue.schemas.definition import Embedding
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.memory import (
    ALL_TENANTS,
    Access,
    CachedAnswer,
    Draft,
    Entry,
    Hit,
    Link,
    Seen,
    Shelf,
    Survey,
    Written,
    text_part,
)
from retinue.teams.load import LoadedTeam
from retinue.teams.memory_tools import SUMMARY_CHARACTERS

_SIMILAR = 0.7

logger = logging.getLogger("retinue")

Sight = Sequence[Entry | Link]
"""The versions that a call has shown."""


class Refused(Exception):
    def __init__(self, reason: str, sight: Sight = ()) -> None:
        super().__init__(reason)
        self.sight = sight


class Registry:
    """The registrars' two activities."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @activity.defn
    async def survey_drafts(self, request: SurveyDrafts) -> Survey:
        async with heartbeating():
            return await keep_trying(
                lambda: log.survey(self._database, request.shelf, request.batches), waiting_to="read memory"
            )

    @activity.defn
    async def append_drafts(self, request: AppendDrafts) -> None:
        async with heartbeating():
            await keep_trying(
                lambda: log.append(self._database, request.shelf, request.batches, request.commit),
                waiting_to="write to memory",
            )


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

    async def import_for(self, top: LoadedTeam) -> None:
        """Publish what each team's file names, for all tenants. No task looks before this has ended."""
        for team in (
            it for it in top.family() if it.definition.reads_knowledge or it.definition.team.memory.imports
        ):
            try:
                await _through_outages(lambda: self._import(team))  # noqa: B023
            except RetinueError as error:
                logger.warning("The knowledge of `%s` was not imported: %s", team.name, error)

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
        return [Anchor(id=it.key, text=it.text) for it in found.values()]

    @activity.defn
    async def recall_answer(self, request: RecallAnswer) -> list[CachedAnswer]:
        question = request.question
        if await self._is_frozen(question.agent, question.tenant):
            return []
        with _as_a_miss():
            found = await answers.recall(self._database, self._index(question.embedding).embedder, question)
        return [found] if found else []

    @activity.defn
    async def keep_answer(self, request: KeepAnswer) -> None:
        with _as_a_miss():
            embedder = self._index(request.question.embedding).embedder
            await answers.keep(self._database, embedder, request.question, request.answer)

    async def call(self, request: ToolRequest, arguments: dict[str, Any]) -> tuple[Any, ToolReply]:
        """The result, and a reply that lacks only that."""
        assert request.access is not None and request.embedding is not None
        call = _Call(self._index(request.embedding), self._committer, request.access, request.idempotency_key)
        result, fault = None, None
        try:
            result, sight = await _through_outages(
                lambda: getattr(call, request.tool.partition(".")[2])(**arguments)
            )
        except (Refused, Mistake, RetinueError) as error:
            kind: Any = "transient" if isinstance(error, RetinueError) else "permanent"
            fault, sight = (
                Fault(kind=kind, message=str(error), may_have_acted=False),
                getattr(error, "sight", ()),
            )
        saw = [Seen(key=it.key, version=it.version, shared=it.shared) for it in sight]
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

        reading = await asyncio.to_thread(read_files, paths)
        report = await import_reading(self._committer, index, access, reading, {source}, progress=progress)
        if report.removed:
            logger.info(
                "Knowledge of `%s`: removed %s entries that have left its files.", team.name, report.removed
            )
        for problem in report.problems:
            logger.warning("Not imported: %s", problem)


@dataclass(frozen=True)
class _Call:
    """The memory tools, for one caller. Each gives its result, and the versions that it has shown."""

    index: Index
    committer: Committer
    access: Access
    idempotency_key: str

    async def search(
        self, query: str, limit: int, prefix: str, entity: str, within: str
    ) -> tuple[Any, Sight]:
        narrowing = search.Narrowing(prefix, entity, seconds(within) if within else None)
        hits = await search.search(self.index, self.access, query, limit, narrowing)
        return hits, hits

    async def read(self, key: str) -> tuple[Any, Sight]:
        found = list((await log.read(self.index.database, self.access, [key])).values())
        return next(iter(found), None), found

    async def related(self, question: str, hops: int) -> tuple[Any, Sight]:
        leads = await search.related(self.index, self.access, question, hops)
        return leads, [link for lead in leads for link in lead.path]

    async def write(self, key: str, version: int, ttl: str, **content: Any) -> tuple[Any, Sight]:
        _leave_anchors_alone(key)
        draft = Draft(key=key, expects=version, **content)
        alike: list[Hit] = []
        if self.access.shelf.layer == "knowledge":
            await self._vet(draft)
            alike = [] if version else await self._like(draft)
        similar = {it.key: clip(it.text, 300) for it in alike}
        if known := next((it for it in alike if it.whole and says_the_same(it.text, draft.text)), None):
            return Written(key=known.key, version=known.version, outcome="duplicate", similar=similar), alike
        lifetime = min(filter(None, [self.access.lifetime, seconds(ttl) if ttl else None]), default=None)
        access = self.access.model_copy(update={"lifetime": lifetime})
        [registered] = await self.committer.commit(access, self.idempotency_key, [draft])
        if registered.outcome == "stored":
            return Written(key=key, version=registered.version, outcome="stored", similar=similar), alike
        if registered.outcome == "retracted":
            raise Refused("this very text has been retracted")
        if (now := await self._newest(key)) is None:
            raise Refused(f"`{key}` has no version {version} any more; leave `version` out to write it anew")
        advice = f"Nothing was stored. To replace that, write again with `version: {now.version}`."
        raise Refused(
            f"`{key}` is at version {now.version}, which says: {clip(now.text, 4000)}\n{advice}", [now]
        )

    async def retract(self, key: str, reason: str) -> tuple[Any, Sight]:
        _leave_anchors_alone(key)
        await self._leave_shared_alone(key)
        draft = Draft(key=key, text=reason, state="retracted")
        [registered] = await self.committer.commit(self.access, self.idempotency_key, [draft])
        if registered.outcome != "stored":
            raise Refused(f"there is no entry `{key}`")
        return Written(key=key, version=registered.version, outcome="retracted"), []

    @property
    def _present(self) -> Access:
        return self.access.model_copy(update={"as_of": None})

    async def _newest(self, key: str) -> Entry | None:
        return next(iter((await log.read(self.index.database, self._present, [key])).values()), None)

    async def _leave_shared_alone(self, key: str) -> None:
        if (now := await self._newest(key)) and now.shared:
            raise Refused(f"`{key}` is published for all tenants, so only an operator can change it")

    async def _vet(self, draft: Draft) -> None:
        if len(draft.text) > SUMMARY_CHARACTERS:
            raise Refused(
                f"knowledge takes only a summary, of at most {SUMMARY_CHARACTERS} characters; shorten it"
            )
        await self._leave_shared_alone(draft.key)
        retractions = await log.retractions(self.index.database, self.access)
        if retraction := retractions.get(text_part(log.digest_of(draft))):
            raise Refused(f"{retraction['author']} has retracted this very text: {retraction['reason']}")

    async def _like(self, draft: Draft) -> list[Hit]:
        """Under its own key, it is for the registrar to say whether this is a repeat or a conflict."""
        hits = await search.search(self.index, self._present, draft.text, 3, search.Narrowing())
        return [it for it in hits if it.key != draft.key and it.score >= _SIMILAR]


def _leave_anchors_alone(key: str) -> None:
    if anchors_in(key):
        raise Refused("only the engine gives an anchor's id; choose another key")


async def _through_outages(action: Callable[[], Any]) -> Any:
    return await keep_trying(action, waiting_to="reach memory", through=LedgerUnavailable)


@contextmanager
def _as_a_miss() -> Iterator[None]:
    try:
        yield
    except RetinueError as error:
        raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
