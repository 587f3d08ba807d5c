"""Implements the memory tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retinue.memory import log, search
from retinue.memory.commits import Committer
from retinue.memory.index import Index
from retinue.memory.marks import says_the_same
from retinue.schemas.base import seconds
from retinue.schemas.errors import clip
from retinue.schemas.memory import (
    Access,
    Draft,
    Entry,
    Hit,
    Link,
    Written,
    text_part,
)
from retinue.schemas.team_file.contract import anchors_in
from retinue.teams.tools.memory_tools import SUMMARY_CHARACTERS

_SIMILAR = 0.7

ShownVersions = Sequence[Entry | Link]
"""The versions that a call has shown to the agent."""


class Refused(Exception):
    def __init__(self, reason: str, shown: ShownVersions = ()) -> None:
        super().__init__(reason)
        self.shown = shown


@dataclass(frozen=True)
class Call:
    """The memory tools, for one caller. Each returns its result, and the versions that it has shown."""

    index: Index
    committer: Committer
    access: Access
    idempotency_key: str

    async def search(
        self, query: str, limit: int, prefix: str, entity: str, within: str
    ) -> tuple[Any, ShownVersions]:
        filters = search.SearchFilter(prefix, entity, seconds(within) if within else None)
        hits = await search.search(self.index, self.access, query, limit, filters)
        return hits, hits

    async def read(self, key: str) -> tuple[Any, ShownVersions]:
        found = list((await log.read(self.index.database, self.access, [key])).values())
        return next(iter(found), None), found

    async def related(self, question: str, hops: int) -> tuple[Any, ShownVersions]:
        leads = await search.related(self.index, self.access, question, hops)
        return leads, [link for lead in leads for link in lead.path]

    async def write(self, key: str, version: int, ttl: str, **content: Any) -> tuple[Any, ShownVersions]:
        _refuse_anchor_key(key)
        draft = Draft(key=key, expects=version, **content)
        alike: list[Hit] = []
        if self.access.shelf.layer == "knowledge":
            await self._check_knowledge(draft)
            alike = [] if version else await self._find_similar(draft)
        similar = {hit.key: clip(hit.text, 300) for hit in alike}
        if known := next((hit for hit in alike if hit.whole and says_the_same(hit.text, draft.text)), None):
            return Written(key=known.key, version=known.version, outcome="duplicate", similar=similar), alike
        lifetime = min(filter(None, [self.access.lifetime, seconds(ttl) if ttl else None]), default=None)
        access = self.access.model_copy(update={"lifetime": lifetime})
        [committed] = await self.committer.commit(access, self.idempotency_key, [draft])
        if committed.outcome == "stored":
            return Written(key=key, version=committed.version, outcome="stored", similar=similar), alike
        if committed.outcome == "retracted":
            raise Refused("this very text has been retracted")
        if (newest := await self._newest(key)) is None:
            raise Refused(f"`{key}` has no version {version} any more; leave `version` out to write it anew")
        advice = f"Nothing was stored. To replace that, write again with `version: {newest.version}`."
        raise Refused(
            f"`{key}` is at version {newest.version}, which says: {clip(newest.text, 4000)}\n{advice}",
            [newest],
        )

    async def retract(self, key: str, reason: str) -> tuple[Any, ShownVersions]:
        _refuse_anchor_key(key)
        await self._refuse_shared_key(key)
        draft = Draft(key=key, text=reason, state="retracted")
        [committed] = await self.committer.commit(self.access, self.idempotency_key, [draft])
        if committed.outcome != "stored":
            raise Refused(f"there is no entry `{key}`")
        return Written(key=key, version=committed.version, outcome="retracted"), []

    @property
    def _unpinned_access(self) -> Access:
        return self.access.model_copy(update={"as_of": None})

    async def _newest(self, key: str) -> Entry | None:
        return next(iter((await log.read(self.index.database, self._unpinned_access, [key])).values()), None)

    async def _refuse_shared_key(self, key: str) -> None:
        if (newest := await self._newest(key)) and newest.shared:
            raise Refused(f"`{key}` is published for all tenants, so only an operator can change it")

    async def _check_knowledge(self, draft: Draft) -> None:
        if len(draft.text) > SUMMARY_CHARACTERS:
            raise Refused(
                f"knowledge takes only a summary, of at most {SUMMARY_CHARACTERS} characters; shorten it"
            )
        await self._refuse_shared_key(draft.key)
        retractions = await log.retractions(self.index.database, self.access)
        if retraction := retractions.get(text_part(log.digest_of(draft))):
            raise Refused(f"{retraction['author']} has retracted this very text: {retraction['reason']}")

    async def _find_similar(self, draft: Draft) -> list[Hit]:
        """Similar entries under other keys.

        Under the draft's own key, `MemoryCommitter` tells a repeat from a conflict.
        """
        hits = await search.search(self.index, self._unpinned_access, draft.text, 3, search.SearchFilter())
        return [hit for hit in hits if hit.key != draft.key and hit.score >= _SIMILAR]


def _refuse_anchor_key(key: str) -> None:
    if anchors_in(key):
        raise Refused("only the engine gives an anchor's id; choose another key")
