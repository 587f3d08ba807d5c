"""What each memory tool does."""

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

Sight = Sequence[Entry | Link]
"""The versions that a call has shown."""


class Refused(Exception):
    def __init__(self, reason: str, sight: Sight = ()) -> None:
        super().__init__(reason)
        self.sight = sight


@dataclass(frozen=True)
class Call:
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
