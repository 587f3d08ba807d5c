"""An operator's access to memory."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from retinue.analytics.reads import queries
from retinue.bulk import OnProgress
from retinue.client.core import Core, Team
from retinue.client.errors import validating
from retinue.memory import log, search
from retinue.memory.commits import Committer
from retinue.memory.embedders import Embedder
from retinue.memory.files import read_files
from retinue.memory.imports import Imported, import_files
from retinue.memory.index import Index
from retinue.memory.relations import MOST_HOPS
from retinue.schemas.base import seconds
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.limits import ENTRY_BYTES, in_units
from retinue.schemas.memory import (
    ALL_TENANTS,
    Access,
    CommitOutcome,
    Draft,
    Entry,
    Hit,
    Lead,
    Relation,
    Shelf,
)
from retinue.schemas.team_file.contract import anchors_in
from retinue.schemas.team_file.definition import served_name

Committing = Callable[[], AbstractAsyncContextManager[Committer]]


class Memory:
    """One part of memory: a team's knowledge, an agent's private memory, or a task's case memory."""

    def __init__(self, index: Index, access: Access, committing: Committing) -> None:
        self._index = index
        self._access = access
        self._committing = committing

    async def add(
        self,
        *paths: str | Path,
        encoding: str | None = None,
        restore: bool = False,
        progress: OnProgress | None = None,
    ) -> Imported:
        """Import files and folders. Only what has changed is stored. `restore` brings retracted entries back."""
        sources = {Path(path): str(Path(path).resolve()) for path in paths}  # noqa: ASYNC240
        files = await asyncio.to_thread(read_files, sources, encoding)
        async with self._committing() as committer:
            return await import_files(
                committer,
                self._index,
                self._access,
                files,
                set(sources.values()),
                restore=restore,
                progress=progress,
            )

    async def write(
        self,
        key: str,
        text: str,
        *,
        version: int | None = None,
        ttl: str | None = None,
        entities: Sequence[str] = (),
        relations: Sequence[tuple[str, str, str]] = (),
    ) -> int:
        """Write an entry and return its new version.

        If you give `version`, the write fails unless that is the entry's newest version; use 0 for a new key. `ttl`
        is how long the entry lasts, such as `30d`. `entities` names what it is about, and `relations` has
        `(subject, verb, object)` triples for `related` to follow.
        """
        if not 0 < len(text.strip().encode()) <= ENTRY_BYTES:
            raise RetinueError(f"an entry needs text, of at most {in_units(ENTRY_BYTES)}")
        with validating():
            triples = [
                Relation(subject=subject, verb=verb, object=target) for subject, verb, target in relations
            ]
            draft = Draft(
                key=key, text=text, expects=version, entities=list(entities), relations=triples, restores=True
            )
            access = self._access.model_copy(update={"lifetime": ttl and seconds(ttl)})
        committed = await self._commit(access, draft)
        if committed.outcome == "conflict":
            raise RetinueError(
                f"`{key}` is at version {committed.version}, not {version}; nothing was stored"
            )
        return committed.version

    async def retract(self, key: str, reason: str = "") -> int:
        """Withdraw an entry. From now on no task sees it, not even one that is running."""
        with validating():
            draft = Draft(key=key, text=reason, state="retracted")
        committed = await self._commit(self._access, draft)
        if committed.outcome != "stored":
            if await self.read(key):
                raise RetinueError(
                    f"`{key}` is published for all tenants, so retract it for all: --all-tenants"
                )
            raise RetinueError(f"there is no entry `{key}` to retract; `retinue memory search` finds keys")
        return committed.version

    async def read(self, key: str) -> Entry | None:
        """Return the entry that has this key, or None if there is none."""
        return next(iter((await log.read(self._index.database, self._access, [key])).values()), None)

    async def search(
        self,
        query: str = "",
        *,
        limit: int = 5,
        prefix: str = "",
        entity: str = "",
        within: str | None = None,
        progress: OnProgress | None = None,
    ) -> list[Hit]:
        """Search by keywords and meaning, the best match first. Without a query, list the newest entries.

        `prefix` keeps only keys that start with it, `entity` only entries about that entity, and `within` only
        entries written within a duration such as `7d`. `progress` is called during any indexing that has to come
        first.
        """
        with validating():
            filters = search.SearchFilter(prefix, entity, None if within is None else seconds(within))
        if progress is not None:
            await self._index.catch_up(self._access, progress)
        return await search.search(self._index, self._access, query, min(max(limit, 1), 1000), filters)

    async def related(self, question: str, *, hops: int = 3) -> list[Lead]:
        """Follow up to `hops` relations from the entities that a question names.

        Each result has the `entity` that was reached, and the `path` of relations to it.
        """
        return await search.related(self._index, self._access, question, min(hops, MOST_HOPS))

    async def history(self, key: str | None = None, *, limit: int = 100) -> list[dict[str, Any]]:
        """List the versions of one key, or of all keys, the newest first."""
        return await log.history(self._index.database, self._access, key, limit)

    async def _commit(self, access: Access, draft: Draft) -> CommitOutcome:
        async with self._committing() as committer:
            return (await committer.commit(access, uuid.uuid4().hex, [draft]))[0]


class Memories(Core):
    _committer: Committer | None = None

    async def memory(
        self,
        team: Team,
        *,
        tenant: str | None = None,
        all_tenants: bool = False,
        agent: str | None = None,
        task: str | None = None,
        by: str = "operator",
    ) -> Memory:
        """Open a team's knowledge, or else an `agent`'s private memory or a `task`'s case memory.

        `all_tenants` opens the knowledge that all tenants share. `by` is recorded as the author of what you write.
        """
        if all_tenants and (tenant is not None or agent or task):
            raise RetinueError(
                "only knowledge is shared by all tenants; leave out the tenant, the agent and the task"
            )
        if tenant == ALL_TENANTS:
            raise RetinueError("the tenant's name is empty")
        team = self._resolve_team(team)
        definition, database = await self.definition(team), await self.services.database()
        shelf = Shelf(layer="knowledge", owner=definition.knowledge_base)
        if agent is not None:
            owners = {
                name: served_name(definition.team.name, member.team.name)
                for member in reversed(list(definition.family()))
                for name in member.agents
            }
            if agent not in owners:
                raise RetinueError(f"the team has no agent `{agent}`; {suggest(agent, owners)}")
            shelf = Shelf(layer="private", owner=f"{owners[agent]}/{agent}")
        if task is not None:
            start = await queries.start_of(database, task)
            shelf, tenant = (
                Shelf(layer="case", owner=start["facts"].get("case") or start["task_id"]),
                tenant or start["tenant"],
            )
        embedder = Embedder(definition.embedding, Path.cwd() if isinstance(team, str) else team.folder)
        access = Access(shelf=shelf, tenant=ALL_TENANTS if all_tenants else tenant or "default", author=by)
        return Memory(Index(database, embedder), access, self._committing)

    async def anchors(self, id: str, query: str = "") -> list[dict[str, Any]]:
        """List a task's anchors, the ids that its agents cite, in order. With a query, list the ten best matches."""
        memory = await self.memory(
            (await queries.start_of(await self.services.database(), id))["team"], task=id
        )
        if query:
            named = [await memory.read(anchor) for anchor in anchors_in(query)]
            found = [
                entry.model_dump() for entry in filter(None, named or await memory.search(query, limit=10))
            ]
        else:
            order = {
                anchor: place
                for place, anchor in enumerate(await queries.anchors(await self.services.database(), id))
            }
            found = sorted(await memory.history(limit=10**7), key=lambda entry: order.get(entry["key"], 0))
        return [
            {"id": entry["key"], "at": entry["at"][:19], "text": entry["text"]}
            for entry in found
            if anchors_in(entry["key"])
        ]

    async def erase(self, tenant: str, *, by: str = "operator") -> int:
        """Delete a tenant's memory and cached answers, in every team. Returns how many versions it deleted."""
        if tenant == ALL_TENANTS:
            raise RetinueError("name the tenant to erase")
        database = await self.services.database()
        holdings = await log.count_versions(database, tenant)
        # An expired entry records the erasure. It also keeps a base's last commit number from being used again.
        record = Draft(key=f"(erasure {uuid.uuid4().hex[:8]})", text="A tenant was erased.")
        async with self._committing() as committer:
            for shelf in (shelf for shelf in holdings if shelf.owner):
                access = Access(shelf=shelf, tenant=ALL_TENANTS, author=by, lifetime=-86400)
                await committer.commit(access, uuid.uuid4().hex, [record])
        await log.erase(database, tenant)
        return sum(holdings.values())

    @asynccontextmanager
    async def _committing(self) -> AsyncIterator[Committer]:
        temporal, database = await self.services.temporal(), await self.services.database()
        self._committer = self._committer or Committer(temporal, database)
        async with self._bus():
            yield self._committer

    async def __aexit__(self, *error: object) -> None:
        if self._committer is not None:
            await self._committer.close()
            self._committer = None
        await super().__aexit__(*error)
