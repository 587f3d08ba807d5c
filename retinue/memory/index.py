"""Keeps an embedder's index of a shelf up to date with the log. The first to search indexes what is missing."""

import asyncio
import base64
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from retinue.analytics.database import Database
from retinue.bulk import OnProgress
from retinue.memory.embedders import Embedder, Vectors, unit
from retinue.memory.log import EXPIRED, FOR_TENANT, ON_SHELF, query_parameters
from retinue.memory.relations import aliases_of
from retinue.memory.words import passages_of, plain, spaced, terms_of
from retinue.schemas.limits import KIB
from retinue.schemas.memory import Access
from retinue.schemas.values.value import digest

_HEADING_WEIGHT = 0.35
_ENTRIES_AT_ONCE = 1000
_BYTES_AT_ONCE = 256 * KIB
_REMEMBERED_SHELVES = 200

_UNINDEXED = f"""
SELECT DISTINCT key, entry, length(text) + length(key) AS bytes FROM memory_log
WHERE {ON_SHELF} AND {FOR_TENANT} AND commit > {{after:UInt64}} AND state = 'live' AND NOT {EXPIRED}
    AND entry NOT IN (SELECT entry FROM memory_passages WHERE shelf = {{shelf:UInt64}})
ORDER BY key
"""
_COUNTS = f"""
SELECT term, count() AS passages FROM memory_terms WHERE shelf = {{shelf:UInt64}} AND {FOR_TENANT}
GROUP BY term HAVING passages > 1 OR term = '' ORDER BY passages DESC LIMIT 10000
"""
_TEXTS = f"""
SELECT tenant, key, entry, text, heading, entities FROM memory_log
WHERE {ON_SHELF} AND {FOR_TENANT} AND key BETWEEN {{first:String}} AND {{last:String}}
    AND entry IN {{entries:Array(UInt64)}}
LIMIT 1 BY entry
"""


def signs_of(vector: Vectors) -> str:
    """A vector's signs, as one bit for each dimension. Similar vectors agree in most bits."""
    return base64.b16encode(np.packbits(vector > 0).tobytes()).decode()


@dataclass
class _IndexedPart:
    """How far one tenant's part of a shelf is indexed."""

    commit: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """About how many passages have each common term. The empty term counts them all."""
    counted_at: int = 0


class Index:
    def __init__(self, database: Database, embedder: Embedder) -> None:
        self.database = database
        self.embedder = embedder
        self._parts = LRUCache[tuple[int, str], _IndexedPart](_REMEMBERED_SHELVES)
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def query_parameters(self, access: Access) -> dict[str, Any]:
        shelf = int(digest(access.shelf.layer, access.shelf.owner, self.embedder.id)[:15], 16)
        return query_parameters(access) | {"shelf": shelf}

    async def catch_up(self, access: Access, progress: OnProgress | None = None) -> Counter[str]:
        """Index the missing entries, and return the counts of terms.

        Terms are counted again once the commits have grown by a twentieth.
        """
        view = self.query_parameters(access)
        newest = f"SELECT max(commit) AS commit FROM memory_log WHERE {ON_SHELF} AND {FOR_TENANT}"
        commit, place = (await self.database.rows(newest, view))[0]["commit"], (view["shelf"], access.tenant)
        part = self._parts.setdefault(place, _IndexedPart())
        async with (
            self._locks.setdefault(view["shelf"], asyncio.Lock()) if commit > part.commit else nullcontext()
        ):
            if commit > part.commit:
                missing = await self.database.rows(_UNINDEXED, view | {"after": part.commit})
                await self._add_all(view, missing, progress)
                if commit > 1.05 * part.counted_at or len(missing) > part.counts[""] / 20:
                    rows = await self.database.rows(_COUNTS, view)
                    part.counts, part.counted_at = (
                        Counter({row["term"]: row["passages"] for row in rows}),
                        commit,
                    )
                part.commit = commit
        return part.counts

    async def _add_all(
        self, view: dict[str, Any], missing: list[dict[str, Any]], progress: OnProgress | None
    ) -> None:
        start = size_bytes = 0
        for end, row in enumerate(missing, 1):
            size_bytes += row["bytes"]
            if end == len(missing) or end - start == _ENTRIES_AT_ONCE or size_bytes >= _BYTES_AT_ONCE:
                entries = [entry["entry"] for entry in missing[start:end]]
                span = {"first": missing[start]["key"], "last": row["key"], "entries": entries}
                await self._add(view["shelf"], await self.database.rows(_TEXTS, view | span))
                start, size_bytes = end, 0
                if progress is not None:
                    progress("indexing", end, len(missing))

    async def _add(self, shelf: int, entries: list[dict[str, Any]]) -> None:
        if not (passages := await asyncio.to_thread(_passages, shelf, entries)):
            return
        headings = list(dict.fromkeys(passage["heading"] for passage in passages if passage["heading"]))
        vectors = await self.embedder.vectors(
            [plain(passage["text"]) for passage in passages] + list(map(spaced, headings))
        )
        of_heading = dict(zip(headings, vectors[len(passages) :], strict=True))
        # Mix in the vector of each passage's title or row label, which also says what the passage is about.
        heading_vectors = np.array(
            [of_heading.get(passage["heading"], vectors[0] * 0) for passage in passages]
        )
        terms = []
        for passage, vector in zip(
            passages, unit(vectors[: len(passages)] + _HEADING_WEIGHT * heading_vectors), strict=True
        ):
            passage["vector"] = vector.astype(float).round(5).tolist()
            ids = {name: passage[name] for name in ("shelf", "tenant", "passage", "entry")}
            terms.append(ids | {"term": "", "hex_signs": signs_of(vector)})
            terms += [ids | {"term": term} for term in passage["terms"] + passage.pop("entities")]
        # An entry counts as indexed once it has passages, so they go last.
        await self.database.insert("memory_terms", terms)
        await self.database.insert("memory_passages", passages)


def _passages(shelf: int, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {name: entry[name] for name in ("tenant", "key", "entry", "heading")}
        | {"shelf": shelf, "passage": int(digest(entry["entry"], number)[:15], 16), "text": text}
        | {"terms": terms_of(f"{text} {entry['heading']} {_name_in(entry['key'])}")}
        | {
            "entities": []
            if number
            else [f"@{alias}" for name in entry["entities"] for alias in aliases_of(name)]
        }
        for entry in entries
        for number, text in enumerate(passages_of(entry["text"]))
    ]


def _name_in(key: str) -> str:
    """The last part of a key, without its folders or the file of a row."""
    return key.rpartition("#")[2].rpartition("/")[2]
